"""The sections that name what a run is given: `model`, `lora`, `data`, `rewards` and `episodes`."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    field_validator,
    model_serializer,
    model_validator,
)

from syncline.config.credentials import HIDDEN
from syncline.config.fields import Auto, Count, Function, Number, Positive, Section, Text, listed
from syncline.config.template import THINKING_SWITCHES, reserved

SOURCE_NAME = re.compile(r"[\w.+ -]{1,100}")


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
    """Keyword arguments of the function or its [factory](rewards.md#factories-and-classes), with `${NAME}` from the
    environment. A model takes `label`, `revision` and `trust_remote_code`."""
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


class _WithDefaults(Section):
    """The checks of `system_prompt` and `chat_template_kwargs`, which the data and each source have."""

    @field_validator("system_prompt", "chat_template_kwargs", check_fields=False)
    @classmethod
    def _is_whole(cls, given: Any) -> Any:
        if HIDDEN in str(given):
            raise ValueError(f"has {HIDDEN}, which a run stores in place of a key. Give the whole text again")
        return given

    @field_validator("chat_template_kwargs", check_fields=False)
    @classmethod
    def _are_for_the_template(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if "tools" in given:
            raise ValueError('may not set "tools". Give the rows a "tools" column, or set episodes.tools')
        if taken := reserved(given):
            raise ValueError(
                f'may not set "{taken[0]}", which is not the template\'s to be given. Remove that'
            )
        for key in THINKING_SWITCHES:
            if isinstance(given.get(key), str):
                raise ValueError(f'has text for "{key}", which a template takes for true. Use true or false')
        return given


class SourceConfig(_WithDefaults):
    path: Text
    """A file, a glob, a folder or a hub dataset. An entry that is only text is short for it."""
    name: Text | None = None
    """For its metrics and samples. By default the file's stem, or the folder's or dataset's name."""
    weight: Positive | None = None
    """Its [share of the rows](data.md#mixtures) that training draws: 1 if only others have one. If none has, each
    row is drawn once an epoch."""
    columns: dict[str, str] = {}
    """Added to `data.columns`, for its rows."""
    rewards: Annotated[tuple[RewardConfig, ...] | None, BeforeValidator(listed)] = None
    """In place of `rewards`, for its rows."""
    chat: bool | None = None
    """In place of `data.chat`, for its rows."""
    system_prompt: Text | None = None
    """In place of `data.system_prompt`, for its rows."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Added to `data.chat_template_kwargs`, for its rows."""
    revision: Text | None = None
    """A branch, tag or commit, if it is on the hub."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @field_validator("name")
    @classmethod
    def _suits_a_metric(cls, name: str | None) -> str | None:
        if name is not None and not SOURCE_NAME.fullmatch(name):
            raise ValueError("must be up to 100 letters, digits, spaces, dots, hyphens and underscores")
        return name


def _as_sources(value: Any) -> Any:
    if value in ("", [], ()):
        raise ValueError("is empty. Name a file, or list some")
    return [value] if isinstance(value, dict) else value


Sources = Annotated[
    Annotated[Text, Tag("one")] | Annotated[tuple[SourceConfig, ...], Tag("list")],
    Discriminator(lambda value: "list" if isinstance(value, list | tuple) else "one"),
    BeforeValidator(_as_sources),
]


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


class DataConfig(_WithDefaults):
    train: Sources | None = None
    """A file, a glob, a folder or a hub dataset, or a list of sources to mix. See [data](data.md)."""
    revision: Text | None = None
    """A branch, tag or commit of `train`, if that is on the hub."""
    eval: Sources | None = None
    """Held-out rows, or a list of sets that are reported apart and together, with no weights."""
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
    system_prompt: Text | None = None
    """The system message of [each row that has none](rows.md#a-system-prompt-for-the-run)."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Given to the chat template, as in `{enable_thinking: false}`. A row's own keys win."""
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
        for split, key in {"train": "revision", "eval": "eval_revision"}.items():
            if getattr(self, key) is not None and isinstance(getattr(self, split), tuple):
                raise ValueError(
                    f"data.{key} has no effect, as data.{split} is a list. Give an entry its own `revision`."
                )
        return self

    @model_validator(mode="after")
    def _no_held_out_weight(self) -> Self:
        for key, entry in self.entries.items():
            if key.startswith("data.eval") and entry.weight is not None:
                raise ValueError(
                    f"{key}.weight has no effect, as each held-out row is scored once. Remove it."
                )
        return self

    @property
    def entries(self) -> dict[str, SourceConfig]:
        """Those of `train` and `eval`, where these are lists, by their keys."""
        lists = {
            split: each for split in ("train", "eval") if isinstance(each := getattr(self, split), tuple)
        }
        return {f"data.{split}.{at}": entry for split, each in lists.items() for at, entry in enumerate(each)}

    @property
    def paths(self) -> dict[str, str]:
        """Of every source and held-out set, by their keys."""
        alone = {"data.train": self.train, "data.eval": self.eval}
        return {key: path for key, path in alone.items() if isinstance(path, str)} | {
            key: entry.path for key, entry in self.entries.items()
        }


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
