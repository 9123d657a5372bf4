"""The documentation's relative links, heading anchors and source paths resolve."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCE_PATH = re.compile(r"(?:slimsweep|slimcore|sweeps|tracking|tests|benchmarks|infra|examples)/\w[\w/.-]*")
PARSER = MarkdownIt().enable("table")


def list_inline_tokens(page):
    return [child for token in PARSER.parse(page.read_text()) for child in token.children or ()]


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = PARSER.parse(page.read_text())
    headings = [
        tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(page):
    broken_links = []
    for token in list_inline_tokens(page):
        link = unquote(token.attrs.get("href") or token.attrs.get("src") or "")
        url = urlsplit(link)
        if not link or url.scheme:
            continue
        target = page.parent / url.path if url.path else page
        if not target.exists() or (url.fragment and url.fragment not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    code_spans = [token.content for token in list_inline_tokens(page) if token.type == "code_inline"]
    assert [path for path in code_spans if SOURCE_PATH.fullmatch(path) and not (ROOT / path).exists()] == []


def test_link_check_detects_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `a.csv` file\n\n[a](#the-acsv-file) [b](page.md#missing) ![c](missing.png)\n")
    assert find_broken_links(page) == ["page.md#missing", "missing.png"]
