"""The sections that name what a run is given: `model`, `lora`, `data`, `rewards` and `episodes`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
    model_serializer,
    model_validator,
)

from syncline.config.fields import Auto, Count, Function, Number, Positive, Section, Text, listed


class ModelConfig(Section):
    path: Text
    """A hub id or a folder. `model: NAME` is short for it. See [models](models.md)."""
    revision: Text | None = None
    """A hub branch, tag or commit."""
    chat_template: Text | None = None
    """Jinja text or a file, in place of the tokenizer's."""
    add_tokens: Annotated[tuple[Text, ...], BeforeValidator(listed)] = ()
    """Texts to make [tokens of their own](tokens.md#adding-tokens), such as `["<think>", "</think>"]`."""
    eos_token: Text | None = None
    """The token that ends a text, in place of the tokenizer's. It is added if it is new."""
    trust_remote_code: bool = False
    """Run the [model's own code](models.md#remote-code), from its folder. Read that code first."""
    processor: dict[str, Any] = {}
    """Arguments of a [vision model's](pictures.md) image processor, such as `{do_image_splitting: false}`."""
    tower: Literal["frozen", "full", "lora"] = "frozen"
    """Whether its [vision tower](pictures.md#the-tower) stays as it is, trains whole, or gets `lora`'s adapters."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @property
    def tokens(self) -> tuple[str, ...]:
        """In the order in which new ones get their ids."""
        return tuple(dict.fromkeys(filter(None, (*self.add_tokens, self.eos_token))))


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
    modules_to_save: Annotated[tuple[Text, ...], BeforeValidator(_sorted_names)] = ()
    """Modules that [train whole](lora.md#whole-modules), by the ends of their names, such as `[lm_head]`."""
    adapter: Text | None = None
    """A PEFT adapter's folder or hub id, to [go on training](lora.md#going-on-from-an-adapter). It sets `rank`,
    `alpha` and `target_modules`."""

    @model_serializer(mode="wrap")
    def _without_defaults_that_an_adapter_replaces(self, dump: Any) -> Any:
        return {k: v for k, v in dump(self).items() if self.adapter is None or k in self.model_fields_set}

    def saves(self, name: str) -> bool:
        """Whether the module or tensor of that name is, or is in, one of `modules_to_save`."""
        return any(f".{module}." in f".{name}." for module in self.modules_to_save)

    def adapts(self, module: str) -> bool:
        return module.rpartition(".")[2] in self.target_modules and not self.saves(module)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class PassRateConfig(Section):
    min: Annotated[Number, Field(ge=0, le=1)] = 0.0
    """A row is passed over if less than this share of its last group was right."""
    max: Annotated[Number, Field(ge=0, le=1)] = 1.0
    """And if more than this share was."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"data.pass_rate.min={self.min:g} is above its max, {self.max:g}. Swap them.")
        return self


class DataConfig(Section):
    train: Text | None = None
    """A file, a glob, a folder or a hub dataset. See [data](data.md)."""
    revision: Text | None = None
    """A branch, tag or commit of `train`, if that is on the hub."""
    eval: Text | None = None
    """Held-out rows, in the same form."""
    eval_revision: Text | None = None
    """A branch, tag or commit of `eval`, if that is on the hub."""
    encoding: Text | None = None
    """A code page, such as `cp1252`, for local JSON and CSV files that aren't Unicode."""
    columns: dict[str, str] = {}
    """The name that syncline or a reward expects, mapped to the name in the file."""
    chat: bool | None = None
    """`true` makes each text prompt a user's turn in the chat template, and its answer the assistant's.
    `false` leaves text as it is. So does `null`, with a warning if the model has a template, but for Alpaca's rows
    and those with a `system` column, which are chats."""
    shuffle: bool = True
    """Shuffle the rows anew in each epoch."""
    max_length: Count | None = None
    """Tokens of prompt and completion together. By default, and at most, the model's context."""
    pass_rate: PassRateConfig | None = None
    """In RL, draw only the rows [last seen in this range](training.md#pass-rates), and those not yet seen."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        try:
            b"a".decode(name or "utf-8", "ignore")
        except (LookupError, UnicodeError):
            raise ValueError(
                "is not a known encoding. Use a name such as cp1252, cp1254 or gb18030"
            ) from None
        return name

    @model_validator(mode="after")
    def _no_idle_revision(self) -> Self:
        if self.eval_revision is not None and self.eval is None:
            raise ValueError("data.eval_revision has no effect without data.eval. Remove it.")
        return self


def names_model(name: str, folder: Path) -> bool:
    """Whether an entry written in `folder` is a model's path or hub id, and not a function."""
    if os.path.isfile(folder / name / "config.json"):
        return True
    return "/" in name and ":" not in name and not name.endswith(".py")


class RewardConfig(Section):
    name: Text
    """A built-in, `FILE.py:FUNCTION`, `MODULE:FUNCTION`, or a reward model's folder or hub id."""
    weight: Number = 1.0
    """Multiplies the score."""
    args: dict[str, Any] = {}
    """The function's keyword arguments, with `${NAME}` from the environment. A model takes `label`, `revision`
    and `trust_remote_code`."""
    timeout_s: Positive = 60.0
    """The deadline of one call. `code` has none by default, as each test has its own."""
    workers: Count | Auto = "auto"
    """Processes that make its calls [side by side](rewards.md#workers). `auto` is 1, or for `code` one a core."""
    failure_score: Number | None = None
    """For a sample that it [fails on](rewards.md#failures). Without it, the worst of 0 and the group's scores."""
    accuracy: bool | None = None
    """Whether a score of 1 or more means a right answer. Without it, that is [worked out](rewards.md#accuracy)."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class EpisodesConfig(Section):
    tools: Annotated[tuple[Function, ...], BeforeValidator(listed)] = ()
    """Functions that the model may call, each `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    environment_factory: Function | None = None
    """A class, or a function that returns an environment, named like a tool. Its public methods are tools."""
    agent: Function | None = None
    """In place of those, a function that calls the model through [an OpenAI-compatible endpoint](agents.md)."""
    host: Text = "127.0.0.1"
    """The address on which the agent's endpoint listens."""
    max_tool_calling_iterations: Count | None = None
    """How many of the model's turns get an answer. Without it, `rollout.max_completion_length` is the limit, and
    an agent may make 1,000 calls."""
    timeout_s: Positive = 60.0
    """The deadline of one call of a tool, or of an environment's method. For an agent, the longest between two calls
    of the model."""
    max_concurrency: Count | Auto = "auto"
    """Tool calls at once, or with an environment or an agent, episodes at once. `auto` is 16 calls, 64 environments,
    or up to 256 agents."""
