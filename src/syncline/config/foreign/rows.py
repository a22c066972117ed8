"""The four kinds of row in the table of other frameworks' keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

OMIT = object()  # their value means what our default does


@dataclass(frozen=True)
class Row:
    kind: Literal["copied", "derived", "lacking", "moot"]
    names: tuple[str, ...]
    """One key's spellings, of which the first that a file has wins. `lacking` and `moot` take any keys, and `*`."""
    ours: str
    note: str
    """How our key's meaning differs, or why there is none. Both a hint and `syncline migrate` show it."""
    default: Any = None
    """Theirs, where we need it. A dict gives it by trainer or algorithm, with "" for the rest."""
    values: Mapping[Any, Any] = field(default_factory=dict)
    """Their values that we spell otherwise."""
    off: tuple[Any, ...] = ()
    only: tuple[str, ...] = ()
    """The algorithms that read it, if not all."""

    def default_for(self, *trainers: str) -> Any:
        """That of the first of these which has one of its own."""
        if not isinstance(self.default, dict):
            return self.default
        return next(
            (self.default[name] for name in (*filter(None, trainers), "") if name in self.default), None
        )


def copied(names: str, ours: str, note: str = "", **more: Any) -> Row:
    """Its value is that of our key."""
    return Row("copied", tuple(names.split()), ours, note, **more)


def same(section: str, names: str, **more: Any) -> list[Row]:
    """Keys that keep their names, in a section of ours."""
    return [copied(name, f"{section}.{name}", **more) for name in names.split()]


def derived(names: str, ours: str, note: str = "", **more: Any) -> Row:
    """A rule in migration/ works out our key from it and others."""
    return Row("derived", tuple(names.split()), ours, note, **more)


def lacking(names: str, why: str, *off: Any, ours: str = "") -> Row:
    """Not carried over, which changes the run unless its value is one of `off`: by default false or 0."""
    return Row("lacking", tuple(names.split()), ours, why, off=off or (False,))


def moot(names: str, why: str, ours: str = "") -> Row:
    """Not carried over, and the model learns the same without it."""
    return Row("moot", tuple(names.split()), ours, why)


# What both frameworks' rows say.
BUILT_IN_SAMPLER = "The built-in sampler needs nothing installed. For vLLM, set rollout.engine=vllm."
LAYOUT = "No layout changes the update, and `syncline plan CONFIG --gpus N` picks one."
MICRO_BATCH = "trainer.micro_batch_tokens bounds memory, in tokens, and never changes the update."
PROMPT_LENGTH = (
    "data.max_length counts prompt and completion together, so add the two. No prompt is cut: a long one leaves "
    "its completion less room, and one that leaves none is skipped."
)
NO_EFFECT = "It tunes speed, memory or logging in ways that have no key here."
NO_CODE = "No code is plugged in by a key. Convert the rows first, or write a flow (docs/extending.md)."
NO_MODEL_CONFIG = "The model's own config.json and tokenizer are used. Edit a copy of its folder."
NO_SUCH_SAMPLING = "The sampler has only temperature, top_p, top_k and stop."
RUN_NAME = "A run is named after output_dir. For W&B, set WANDB_PROJECT and WANDB_ENTITY."
