"""The manual stays short, and its links lead somewhere."""

import re

from checkout import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "bench/README.md", *ROOT.glob("configs/**/*.md")]
MOST_WORDS = 28_000


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    return re.findall(r"\]\((?!https?://)([^)]*)\)", prose(page))


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_manual_is_short():
    written = [page for page in MANUAL if page.name != "keys.md"]
    assert 10_000 < sum(len(page.read_text().split()) for page in written) < MOST_WORDS


def test_every_link_has_its_file_and_heading():
    found = [(link, page) for page in PAGES for link in links(page)]
    assert len(found) > 200
    assert [(link, page.name) for link, page in found if not resolves(link, page)] == []


def test_a_broken_link_is_noticed():
    page = ROOT / "docs/recipes.md"
    assert resolves("#exit-status", page) and resolves("../README.md#limits", page)
    assert not any(resolves(link, page) for link in ("#exit", "keys.md#terms", "absent.md"))


def test_every_page_that_a_recipe_or_script_names_exists():
    patterns = ("configs/**/*.yaml", "launch/**/*", "bench/**/*.py", "cmake/*")
    files = [path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()]
    named = {
        link for path in files for link in re.findall(r"docs/[\w-]+\.md[#\w-]*", path.read_text())
    }
    assert named
    assert [link for link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in MANUAL[1:]} <= set(links(ROOT / "README.md"))
