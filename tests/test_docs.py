"""The manual's links lead somewhere, and its command reference is current."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
RENEW = 'typer tapwise.cli utils docs --name tapwise --title "Command reference" --output docs/commands.md'


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    headings = (found[place + 1].content for place, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    inline = (child for token in tokens(page) for child in token.children or [])
    addresses = (token.attrGet("href") or token.attrGet("src") for token in inline)
    return [link for link in map(urlsplit, filter(None, addresses)) if not link.scheme]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_resolves(page):
    def resolves(link):
        target = page.parent / link.path if link.path else page
        return target.exists() and (not link.fragment or link.fragment in anchors(target))

    assert [link.geturl() for link in relative_links(page) if not resolves(link)] == []


def test_the_readme_links_to_every_page():
    linked = {link.path for link in relative_links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - linked == set()


def test_the_command_reference_is_current(tmp_path):
    (tmp_path / "docs").mkdir()
    subprocess.run([sys.executable, "-m", *shlex.split(RENEW)], cwd=tmp_path, check=True)
    current, committed = ((folder / "docs/commands.md").read_text() for folder in (tmp_path, ROOT))
    assert committed == current, f"docs/commands.md is stale. Renew it with: {RENEW}"
