"""Assertions that the product did not say something, which a rewording cannot leave vacuous."""

from functools import cache

from checkout import ROOT

FOLDERS = ["compression", "coordinator", "core", "distill", "prune", "quant", "search", "worker"]


@cache
def source_lines():
    paths = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.cpp"))
    return [line for path in paths for line in path.read_text().splitlines() if '"' in line]


def lacks(text, phrase):
    """Whether `text` is without `phrase`, which must be something that wring can say."""
    literals = (part for line in source_lines() for part in line.split('"')[1::2])
    assert any(phrase in literal for literal in literals), f"wring never says '{phrase}'"
    return phrase not in text
