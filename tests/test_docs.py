"""The manual names every config key, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from syncline.config.keys import all_keys
from syncline.config.schema import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
KEYS = {".".join(part for part in key if isinstance(part, str)) for key in all_keys(Config)}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def relative_links(text):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if not re.match(r"\w+:", link)]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def table_rows(page):
    """Each row of the page's tables, by each name in its first cell."""
    rows = [line for line in prose(page).splitlines() if line.startswith("| `")]
    return {name: row for row in rows for name in re.findall(r"`([\w.]+)[`:]", row.split("|")[1])}


def is_documented(key, rows):
    """It has a row, or its keys have, or its section's row links to a page with a row for it."""
    if any(name == key or name.startswith(f"{key}.") for name in rows):
        return True
    for section in (name for name in rows if key.startswith(f"{name}.")):
        name, *deeper = key.removeprefix(f"{section}.").split(".")
        for link in relative_links(rows[section]):
            linked = table_rows(ROOT / "docs" / link.partition("#")[0])
            code = " ".join(re.findall(r"`[^`]+`", " ".join(linked.values())))
            if name in linked and set(deeper) <= set(re.findall(r"\w+", code)):
                return True
    return False


def test_every_config_key_is_documented():
    rows = table_rows(ROOT / "docs/config.md")
    assert sorted(key for key in KEYS if not is_documented(key, rows)) == []


def test_every_documented_key_exists():
    assert table_rows(ROOT / "docs/config.md").keys() - KEYS == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in relative_links(prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
