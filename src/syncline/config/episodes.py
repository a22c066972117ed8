"""The `episodes` section."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from syncline.config.fields import Auto, Count, Positive, Section, Text, listed


def _names_a_function(text: str) -> str:
    if not all(text.rpartition(":")):
        raise ValueError("must be FILE.py:NAME or MODULE:NAME")
    return text


_Function = Annotated[Text, AfterValidator(_names_a_function)]


class EpisodesConfig(Section):
    tools: Annotated[tuple[_Function, ...], BeforeValidator(listed)] = ()
    """Functions that the model may call, each `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    environment_factory: _Function | None = None
    """A class, or a function that returns an environment, named like a tool. Its public methods are tools."""
    max_tool_calling_iterations: Count | None = None
    """How many of the model's turns get an answer. Without it, `rollout.max_completion_length` is the limit."""
    timeout_s: Positive = 60.0
    """The deadline of one call of a tool, or of an environment's method."""
    max_concurrency: Count | Auto = "auto"
    """Tool calls at once, or with an environment, episodes at once. `auto` is 16 calls, or 64 episodes."""
