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
    """The inner size of an adapter's two matrices."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by `alpha / rank`."""
    target_modules: Annotated[
        Literal["all-linear"] | Annotated[tuple[Text, ...], Field(min_length=1)],
        BeforeValidator(_sorted_names),
    ] = "all-linear"
    """Every linear module in the layers, or some by name, such as `[q_proj, v_proj]`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
