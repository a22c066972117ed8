"""The `model` and `data` sections."""

from typing import Any

from pydantic import model_validator

from syncline.config.fields import Count, Section, Text


class ModelConfig(Section):
    path: Text
    """A hub id or a folder. `model: NAME` is short for it. See [models](models.md)."""
    revision: Text | None = None
    """A hub branch, tag or commit."""
    chat_template: Text | None = None
    """Jinja text or a file, in place of the tokenizer's."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class DataConfig(Section):
    train: Text | None = None
    """A file, a glob or a hub dataset. See [data](data.md)."""
    eval: Text | None = None
    """Held-out rows, in the same form."""
    columns: dict[str, str] = {}
    """The name that syncline or a reward expects, mapped to the name in the file."""
    chat: bool | None = None
    """`true` makes each text prompt a user's turn in the chat template, and its answer the assistant's.
    `false` leaves text as it is, and so does `null`, with a warning if the model has a template."""
    shuffle: bool = True
    """Shuffle the rows anew in each epoch."""
    max_length: Count | None = None
    """Tokens of prompt and completion together. By default, and at most, the model's context."""
