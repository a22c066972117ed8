"""Looks keys up in the table, and tells whose config a file is."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from functools import cached_property, reduce
from typing import Any

from syncline.config.foreign.rows import MICRO_BATCH, Row, copied, moot
from syncline.config.foreign.trl import TRL as _TRL
from syncline.config.foreign.verl import VERL as _VERL
from syncline.config.keys import child
from syncline.config.schema import Config

_LONGEST_NAME = 100  # a section's name is repeated for each key under it


class Framework:
    def __init__(self, name: str, rows: list[Row]) -> None:
        self.name, self.rows = name, rows
        self.by_name = {name: row for row in rows for name in row.names if "*" not in name}

    @cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], Row]]:
        globs = (([name for name in row.names if "*" in name], row) for row in self.rows)
        return [(re.compile("|".join(map(fnmatch.translate, names))), row) for names, row in globs if names]

    def row(self, key: str) -> Row | None:
        """The one that names the key, or else the first with a pattern for it."""
        return self.by_name.get(key) or next((row for glob, row in self._patterns if glob.match(key)), None)

    def leaves(self, values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Each dotted key with its value. A mapping stays whole where the table takes it so."""
        for name, value in values.items():
            key = prefix + str(name)[:_LONGEST_NAME]
            if isinstance(value, dict) and value and key not in self.by_name:
                yield from self.leaves(value, f"{key}.")
            else:
                yield key, value


TRL, VERL = Framework("TRL", _TRL), Framework("verl", _VERL)
# Only for hints: the arguments of TRL's trainers and of PEFT, and what people guess.
OTHERS = Framework(
    "others",
    [
        copied("model_id", "model"),
        copied("special_tokens new_tokens added_tokens", "model.add_tokens"),
        copied("peft_config", "lora"),
        copied("r", "lora.rank"),
        copied("dataset train_dataset train_file", "data.train"),
        copied("eval_dataset validation test", "data.eval"),
        copied("apply_chat_template", "data.chat"),
        copied("enable_thinking", "data.chat_template_kwargs", "Write {enable_thinking: false}."),
        copied("split subset", "data.train", "Write owner/name:subset@split."),
        copied("fraction", "data.train.0.weight", "It is a source's share of the rows drawn."),
        moot("eval_batch_size", MICRO_BATCH),
        copied("max_model_len", "data.max_length", "It counts prompt and completion together."),
        copied("max_tokens", "rollout.max_completion_length"),
        copied("custom_reward_function", "rewards", "Write FILE.py:FUNCTION."),
        copied("filter_groups", "driver.dynamic_sampling"),
        copied("steps", "max_steps"),
        copied("num_epochs", "epochs"),
        copied("max_time wall_time walltime time_budget", "time_limit"),
        copied("context_parallel_size cp_size sp_size", "trainer.cp"),
        copied("teacher teacher_model", "roles.teacher.model"),
    ],
)
TABLE = (TRL, VERL, OTHERS)
# These share many keys with TRL, and hold the batch, the adapters and the method in others.
_STRANGERS = {
    "accelerate": ("compute_environment",),
    "axolotl": ("base_model", "sequence_len"),
    "LLaMA-Factory": ("stage", "finetuning_type"),
}


def is_ours(key: str) -> bool:
    return reduce(child, key.split(".", 32), Config) is not None


def stranger(values: Mapping[str, Any]) -> str | None:
    """The tool that a file is for, if it only looks like TRL's."""
    return next((name for name, keys in _STRANGERS.items() if all(key in values for key in keys)), None)


def whose(values: Mapping[str, Any]) -> tuple[Framework, int, int]:
    """The framework that knows most of these keys, how many are only its, and how many only ours."""

    def counted(framework: Framework) -> tuple[Framework, int, int]:
        owners = [(framework.row(key) is not None, is_ours(key)) for key, _ in framework.leaves(values)]
        return framework, owners.count((True, False)), owners.count((False, True))

    return max(map(counted, (TRL, VERL)), key=lambda count: count[1])
