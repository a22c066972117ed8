"""The `lora` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from syncline.config.fields import Count, Positive, Section, Text


def _sorted_names(value: Any) -> Any:
    """Their order means nothing, so it mustn't make a run look like another."""
    if isinstance(value, str) and value != "all-linear":
        return [value]
    is_names = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return sorted(set(value)) if is_names else value


class LoraConfig(Section):
    rank: Count = 16
    alpha: Positive = 32.0
    target_modules: Annotated[
        Literal["all-linear"] | Annotated[tuple[Text, ...], Field(min_length=1)],
        BeforeValidator(_sorted_names),
    ] = "all-linear"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
