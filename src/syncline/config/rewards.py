"""An entry of `rewards`."""

from typing import Any

from pydantic import model_validator

from syncline.config.fields import (
    Number,
    Positive,
    Section,
    Text,
)


class RewardConfig(Section):
    name: Text
    """A built-in, `FILE.py:FUNCTION` or `MODULE:FUNCTION`. An entry that is only text is its name."""
    weight: Number = 1.0
    """Multiplies the score."""
    args: dict[str, Any] = {}
    """Keyword arguments for the function. They win over a column of the same name."""
    timeout_s: Positive = 60.0
    """The deadline of one call."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value
