"""docs/config.md is what the config classes say."""

from typing import Literal

import pytest

from docs.make_config import PAGE, page
from syncline.config.fields import Section


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), "Run `python docs/make_config.py`."


class Oven(Section):
    heat: Literal["low", "high"] = "low"
    """How hot."""
    trays: tuple[int, ...] = (1, 2)
    """Top | bottom."""


class Van(Section):
    oven: Oven | None = None
    """On wheels."""


class Bakery(Section):
    loaves: int | Literal["all"] = 3
    """How many,
    each day."""
    vans: dict[str, Van] = {}
    """By driver."""
    oven: Oven = Oven()
    """In the shop."""


class Cellar(Section):
    depth: int = 1


class House(Section):
    cellar: Cellar = Cellar()
    """Downstairs."""


def test_every_key_has_a_row_with_its_default_and_choices():
    assert [line for line in page(Bakery).splitlines() if line.startswith(("| `", "## "))] == [
        "| `loaves` | `3` | How many, each day. Or `all`. |",
        "## `vans`",
        "| `vans.NAME.oven` | `null` | On wheels. It takes the keys of `oven`. |",
        "## `oven`",
        "| `oven.heat` | `low` | How hot. One of `low`, `high`. |",
        r"| `oven.trays` | `[1, 2]` | Top \| bottom. |",
    ]


def test_a_key_without_a_description_is_refused():
    with pytest.raises(ValueError, match="cellar.depth has no description"):
        page(House)
