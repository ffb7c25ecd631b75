"""The tutorials' commands work. tutorials.py says what stands in for their downloads."""

import shutil
from pathlib import Path

import pytest
from checkout import BUILD, ROOT, SANITIZER, TOOLCHAIN
from tutorials import follow_language_tutorial, follow_vision_tutorial, run_blocks

pytestmark = pytest.mark.skipif(bool(SANITIZER), reason="they run without the sanitizer's settings")

PROGRAMS = [BUILD, TOOLCHAIN / "bin"]  # as docs/installing.md has it
LLAMA_CLI = shutil.which("llama-cli")


def test_the_vision_tutorial(tmp_path):
    follow_vision_tutorial(ROOT / "docs", tmp_path, PROGRAMS)


def test_the_language_tutorial(tmp_path):
    follow_language_tutorial(ROOT / "docs", tmp_path, PROGRAMS)


@pytest.mark.skipif(LLAMA_CLI is None, reason="llama.cpp's programs are not on the PATH")
def test_the_language_tutorials_chat(tmp_path):
    chats = follow_language_tutorial(ROOT / "docs", tmp_path, PROGRAMS)
    output = run_blocks(chats, tmp_path, [Path(LLAMA_CLI).parent], LLAMA_ARG_TOP_K="1")
    assert "Generation:" in output
