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
    weight: Number = 1.0
    args: dict[str, Any] = {}
    timeout_s: Positive = 60.0

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value
