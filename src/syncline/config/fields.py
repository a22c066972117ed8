"""The base of every config section, and the kinds of value that keys take."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from syncline.config.limits import within_limit
from syncline.config.secrets import redacted


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _no_nul(text: str) -> str:
    if "\0" in text:  # no path or argument can hold one
        raise ValueError("has a NUL character, which is what \\0 means in double quotes. Use single quotes")
    return text


def _names_a_function(text: str) -> str:
    if not all(text.rpartition(":")):
        raise ValueError("must be FILE.py:NAME or MODULE:NAME")
    return text


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Number = Annotated[float, BeforeValidator(_not_a_switch)]
Whole = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Decay = Annotated[Number, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_no_nul)]
Function = Annotated[Text, AfterValidator(_names_a_function)]
Auto = Literal["auto"]
Dtype = Literal["auto", "float32", "bfloat16"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @field_validator("*")
    @classmethod
    def _within_limit(cls, value: Any, field: ValidationInfo) -> Any:
        return within_limit(field.field_name or "", value)

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        for name, value in super().__repr_args__():
            yield name, redacted(value) if name == "args" or isinstance(value, str) else value

    def changed(self, *keys: str) -> list[str]:
        """Those of `keys` whose value is not the default."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]
