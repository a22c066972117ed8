"""The `checkpoint` section, and the rules that remap tensors as they are loaded."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from syncline.config.duration import Duration
from syncline.config.fields import Auto, Count, Section, Text, Whole, listed

Format = Literal["flex", "hf", "dcp"]
Quantize = Literal["none", "int8", "int4"]
WILDCARD = re.compile(r"\{\w+\}|\*")  # {name} stands for one part of a dotted name, and * for any text
# In an evaluation's metrics, once a resume has changed what it measures. Figures compare only where it is equal.
SETUP_CHANGES = "eval/setup_changes"


def _same_wildcards(*patterns: str) -> None:
    first, *others = patterns
    for other in others:
        if sorted(WILDCARD.findall(other)) != sorted(WILDCARD.findall(first)):
            raise ValueError(f'"{first}" and "{other}" must have the same wildcards')


class Rename(Section):
    rename: Text
    """The tensors to rename."""
    to: Text
    """What the rule gives: a name, the parts' names for `split`, or a dtype for `cast`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _same_wildcards(self.rename, self.to)
        return self


class Split(Section):
    split: Text
    """The tensors to split."""
    to: list[Text] = Field(min_length=2)
    dim: Whole = 0
    """The axis to split or merge along."""
    sizes: list[Count] | None = None
    """The parts' lengths, or numbers in their proportion such as head counts. By default equal."""
    groups: Count = 1
    """The parts alternate this many times, as in a QKV that is fused by KV head."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _same_wildcards(self.split, *self.to)
        if self.sizes is not None and len(self.sizes) != len(self.to):
            raise ValueError(f"sizes has {len(self.sizes)} numbers, but there are {len(self.to)} parts")
        return self


class Merge(Section):
    merge: list[Text] = Field(min_length=2)
    """The tensors to join."""
    to: Text
    dim: Whole = 0
    groups: Count = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        _same_wildcards(self.to, *self.merge)
        if len(set(self.merge)) < len(self.merge):
            raise ValueError("merge names a tensor twice")
        return self


class Transpose(Section):
    transpose: Text
    """The tensors to transpose."""
    dims: tuple[Whole, Whole] = (0, 1)
    """The two axes to swap."""


class Cast(Section):
    cast: Text
    """The tensors to give another dtype."""
    to: Literal["float32", "bfloat16", "float16"]


class Drop(Section):
    drop: Text
    """The tensors to leave out."""


class Keep(Section):
    keep: Text
    """The tensors that keep their initial value."""


VERBS = ("rename", "split", "merge", "transpose", "cast", "drop", "keep")


def verb_of(rule: Any) -> str | None:
    keys = rule if isinstance(rule, dict) else getattr(type(rule), "model_fields", ())
    return next((verb for verb in VERBS if verb in keys), None)


Rule = Annotated[
    Annotated[Rename, Tag("rename")]
    | Annotated[Split, Tag("split")]
    | Annotated[Merge, Tag("merge")]
    | Annotated[Transpose, Tag("transpose")]
    | Annotated[Cast, Tag("cast")]
    | Annotated[Drop, Tag("drop")]
    | Annotated[Keep, Tag("keep")],
    Discriminator(
        verb_of,
        custom_error_type="remap_rule",
        custom_error_message=f"a rule has one of the keys {', '.join(VERBS)}",
    ),
]


class KeepBest(Section):
    metric: Text
    """As in `metrics.jsonl`, such as `eval/reward`."""
    mode: Literal["max", "min"]
    """By default `min` for a name that ends in `loss` or `divergence`, and otherwise `max`."""

    @model_validator(mode="before")
    @classmethod
    def _default_mode(cls, value: Any) -> Any:
        value = {"metric": value} if isinstance(value, str) else value
        if isinstance(value, dict):
            return {
                "mode": "min" if str(value.get("metric")).endswith(("loss", "divergence")) else "max",
                **value,
            }
        return value

    @field_validator("metric")
    @classmethod
    def _from_evaluation(cls, metric: str) -> str:
        if not metric.startswith("eval/"):
            raise ValueError(f"must be an evaluation metric, such as eval/reward or eval/loss, not {metric}")
        return metric

    def alternatives(self, given: Collection[str]) -> str:
        """The fix for a metric that evaluations don't give. Each held-out set has much the same ones."""
        sets = dict.fromkeys(name.split("/")[2] for name in given if name.startswith("eval/sources/"))
        whole = sorted(name for name in given if not name.startswith("eval/sources/"))
        short = {name.replace("/sources/", "/"): name for name in given}  # that part is easily left out
        near = get_close_matches(self.metric.replace("/sources/", "/"), short, n=1, cutoff=0.8)
        guess = f"Did you mean {short[near[0]]}? " if near else ""
        apart = f", or one under eval/sources/NAME/ for {' or '.join(sets)}" if sets else ""
        return f"{guess}Use one of {', '.join(whole)}{apart}."


def _formats(value: Any) -> Any:
    return ["flex", "hf"] if listed(value) == ["both"] else listed(value)


class CheckpointConfig(Section):
    every: Count | Literal["auto", "epoch"] | Duration = "auto"
    """Optimizer steps between saves, a time such as `5m`, or `epoch`. `auto` is `10m`. A run always saves at its
    end."""
    keep: Count = 2
    """How many of the newest checkpoints stay."""
    keep_best: KeepBest | None = None
    """Also save and keep the best by an evaluation metric. `keep_best: NAME` is short for its `metric`."""
    save_formats: Annotated[tuple[Literal["flex", "hf"], ...], BeforeValidator(_formats)] = ("flex",)
    """`flex`, `hf` or both. Without `flex` the run can't resume."""
    load_from: Text | None = None
    """The folder that a new run starts from."""
    load_format: Format | Auto = "auto"
    """In a folder with both `flex` and `hf`, `auto` takes `flex`."""
    load_state: Literal["weights", "all"] = "weights"
    """`all` also takes the optimizer, the counters and the data position."""
    quantize: Quantize = "none"
    """Of the optimizer's moments. Weights are never quantised."""
    remap: tuple[Rule, ...] = ()
    """[Rules](checkpoints.md#remap) applied to `load_from`, in order."""

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        if not self.save_formats:
            raise ValueError("save_formats is empty. Use flex, hf or both")
        if self.load_from is None and (keys := self.changed("load_format", "load_state", "remap")):
            raise ValueError(f"{keys[0]} has no effect without checkpoint.load_from")
        if self.load_format == "hf" and self.load_state == "all":
            raise ValueError("load_state=all needs optimizer state, and the hf format holds only weights")
        if self.quantize != "none" and "flex" not in self.save_formats:
            raise ValueError("quantize applies to optimizer moments, so it needs flex in save_formats")
        return self
