"""The manual's links lead somewhere, and the names in its configs and tables exist."""

import ast
import dataclasses
import inspect
import re

import pytest
import yaml

from syncline.config.keys import all_keys, dotted
from syncline.config.load import load_config
from syncline.config.schema import Config
from syncline.errors import InputError
from tests.manual import PAGES, ROOT, blocks

KEYS = set(map(dotted, all_keys(Config)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def relative_links(text):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if not re.match(r"\w+:", link)]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in relative_links(prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_parses_and_configs_have_no_unknown_key(page):
    for code in blocks(page, "python"):
        ast.parse(code)
    for values in map(yaml.safe_load, blocks(page, "yaml")):
        if isinstance(values, dict) and values.keys() & KEYS:
            try:
                load_config({"model": "a/b", **values})
            except InputError as error:  # a fragment may lack a key that goes with its own
                assert not re.search("unknown key|must be", str(error))


def migrating_rows(heading):
    """The names in each cell of each row of the tables under a heading."""
    section = prose(ROOT / "docs/migrating.md").split(f"### {heading}\n")[1].partition("\n#")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| ") and "`" in line]
    return [[re.findall(r"`(.*?)`", cell) for cell in row] for row in rows]


def test_the_names_that_migrating_gives_are_ours_and_trl_s():
    import trl

    configs = trl.GRPOConfig, trl.RLOOConfig, trl.SFTConfig, trl.ModelConfig
    known = {field.name for config in configs for field in dataclasses.fields(config)}
    known |= set(inspect.signature(trl.GRPOTrainer).parameters)
    theirs, ours = set(), {name for _, names, _ in migrating_rows("verl's names") for name in names}
    for first, second, *notes in migrating_rows("TRL's names"):
        theirs.update(first if notes else second)
        ours.update(second if notes else (dotted((*first, name)) for name in second))
    assert len(theirs) > 50 and theirs - known == set()
    assert ours - KEYS == set()
