"""The manual's links and paths lead somewhere, and so do the code's references to the manual."""

import re
from pathlib import Path

import pytest
from support.program import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_FOLDERS = [".ci", "bench", "examples", "include", "packaging", "src", "tests", "tools"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    """The text of a page without its code blocks, where `#` and brackets are not Markdown."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor, which may be empty, of each relative link."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / path).resolve() if path else page, anchor


def resolves(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(*link)] == []


@each_page
def test_named_paths_exist(page):
    paths = re.findall(r"(?<![\w/.-])(?:src|tests|tools|bench)/[\w/.-]*[\w/]", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {target for target, _ in links(readme)} - {readme} == set()


def test_pages_named_in_code_exist():
    files = [ROOT / "Makefile", ROOT / "CMakeLists.txt"]
    files += [path for folder in CODE_FOLDERS for path in (ROOT / folder).rglob("*")]
    named = {
        (path.relative_to(ROOT), Path(page), anchor)
        for path in files
        if path.is_file() and "__pycache__" not in path.parts
        for page, anchor in re.findall(
            r"\b(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text(errors="replace")
        )
    }
    assert named, "the search found no reference at all"
    assert [entry for entry in named if not resolves(ROOT / entry[1], entry[2])] == []
