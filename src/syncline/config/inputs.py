"""The `model` and `data` sections."""

from typing import Any

from pydantic import model_validator

from syncline.config.fields import (
    Count,
    Section,
    Text,
)


class ModelConfig(Section):
    path: Text
    revision: Text | None = None
    chat_template: Text | None = None  # Jinja text, or a file that holds it

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class DataConfig(Section):
    train: Text | None = None
    eval: Text | None = None
    columns: dict[str, str] = {}  # the name syncline or a reward expects -> the name in the file
    shuffle: bool = True
    max_length: Count | None = None
