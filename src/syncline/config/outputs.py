"""The `export`, `eval` and `log` sections."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from syncline.config.checkpoint import KeepBest
from syncline.config.fields import Count, NonNegative, Positive, Section, Text, Whole, listed


def _repository(text: str) -> str:
    part = r"\w([\w.-]{0,94}\w)?"
    if not re.fullmatch(f"{part}/{part}", text, re.ASCII) or re.search(r"--|\.\.|\.git$", text):
        raise ValueError("must be OWNER/NAME, such as ada/tiny-sft")
    return text


class ExportConfig(Section):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is the compute dtype, or with `lora` float32."""
    push_to_hub: Annotated[Text, AfterValidator(_repository)] | None = None
    """`OWNER/NAME`: [upload `final/`](exports.md#pushing-to-the-hub) there, with a model card."""
    private: bool = True
    """Whether that repository is private."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.push_to_hub is None and self.changed("private"):
            raise ValueError("export.private has no effect without export.push_to_hub. Remove it.")
        return self


class EarlyStopping(KeepBest):
    patience: Count = 1
    """Evaluations in a row with no improvement, after which the run ends."""
    threshold: NonNegative = 0.0
    """An improvement beats the best so far by more than this."""


class EvalConfig(Section):
    every: Count | Literal["epoch"] | None = None
    """Steps between evaluations, or `epoch`, beside the first and last."""
    early_stopping: EarlyStopping | None = None
    """[End the run](training.md#early-stopping) once a metric stops improving. `early_stopping: NAME` is short
    for its `metric`."""
    temperature: NonNegative = 0.0
    """0 is greedy."""
    num_generations: Count = 1
    """Completions for each row, for pass@k."""
    top_p: Annotated[Positive, Field(le=1)] | None = None
    """By default `rollout.top_p`. 1 is off."""
    top_k: Whole | None = None
    """By default `rollout.top_k`. 0 is off."""
    max_completion_length: Count | None = None
    """In tokens. By default `rollout.max_completion_length`."""

    @model_validator(mode="after")
    def _samples_can_differ(self) -> Self:
        if self.temperature == 0 and self.num_generations > 1:
            raise ValueError(
                f"eval.num_generations={self.num_generations} at eval.temperature=0 would give the same answer "
                "every time. Set eval.temperature above 0, or eval.num_generations=1."
            )
        if self.temperature == 0 and (self.top_k or (self.top_p or 1) < 1):
            raise ValueError(
                f"eval.{'top_k' if self.top_k else 'top_p'} has no effect at eval.temperature=0, which is greedy. "
                "Set eval.temperature above 0, or remove it."
            )
        return self


class LogConfig(Section):
    samples_per_step: Whole | Literal["all"] = 16
    """Completions of each step that go to `samples.jsonl`."""
    samples_per_eval: Whole | Literal["all"] = 2000
    """Completions of each held-out set that an evaluation adds to `eval_samples.jsonl`, rounded up to whole rows."""
    to: Annotated[
        tuple[Literal["tensorboard", "wandb"], ...],
        BeforeValidator(listed),
        AfterValidator(lambda names: tuple(dict.fromkeys(names))),
    ] = ()
    """Also send the metrics to `tensorboard`, `wandb` or both. See [monitoring](monitoring.md)."""
