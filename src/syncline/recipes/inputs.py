"""Everything a run reads before it loads weights, so that a fault in any of it shows early."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from syncline.config.schema import Config
from syncline.data.plain_prompts import suggest_chat
from syncline.data.prompts import Prompts
from syncline.data.rows import Rows, load_rows
from syncline.data.sources.reading import has_text_files
from syncline.data.table import Reading
from syncline.episodes.toolbox import Toolbox
from syncline.errors import InputError
from syncline.models.spec import find_model
from syncline.models.templates import pin_templates
from syncline.rewards.scorer import Scorer
from syncline.run.provenance import pins_of, stored_run_state
from syncline.topology.topology import Setup, make_setup

Dataset = Iterable[Mapping[str, Any]]


@dataclass
class Inputs:
    setup: Setup
    tokenizer: Any
    started: datetime  # what `strftime_now` gives in every chat template of the run
    _suggested_chat: bool = False

    @property
    def max_length(self) -> int:
        context = self.setup.spec.context_length
        max_length = self.setup.config.data.max_length or context
        if max_length > context:
            raise InputError(
                f"data.max_length={max_length}, but the model's context is {context}. Use that or less."
            )
        return max_length

    def prompts(self, rows: Rows) -> Prompts:
        room, vocab_size = self.setup.config.rollout.max_completion_length, self.setup.spec.config.vocab_size
        return Prompts(rows, self.tokenizer, self.max_length, room, vocab_size)

    def suggest_chat(self, rows: Rows) -> None:
        config = self.setup.config
        if config.data.chat is None and not self._suggested_chat:
            self._suggested_chat = suggest_chat(rows, self.tokenizer, is_online=config.algorithm.is_online)


def read_model(
    config: Config, *, trains: bool = True, needs_device: bool = True, started: datetime | None = None
) -> Inputs:
    spec, started = find_model(config.model), started or datetime.now()
    tokenizer = spec.load_tokenizer()
    pin_templates(tokenizer, started)
    setup = make_setup(config, spec, spec.end_token_ids(tokenizer), trains=trains, needs_device=needs_device)
    return Inputs(setup, tokenizer, started)


def read_rows(
    config: Config,
    split: str,
    scorer: Scorer | None,
    dataset: Dataset | None = None,
    *,
    first: int | None = None,
) -> Rows:
    """The rows of `dataset` if one is given, and otherwise of data.train or data.eval. With `first`, only so many."""
    data = config.data
    key, source = (f"data.{split}", getattr(data, split)) if dataset is None else ("dataset", dataset)
    if source is None:
        raise InputError(f"{key} is not set. Name a file, such as {key}={split}.jsonl.")
    if data.encoding is not None and first is None:
        _require_text_files(data.encoding, data.train if dataset is None else None, data.eval)
    state = stored_run_state(config)
    if isinstance(source, Iterator) and "fingerprints" in state:
        source = list(source)  # to check a checkpoint of the first release, it is read twice
    rows = load_rows(
        source,
        data.columns,
        key,
        chat=data.chat,
        revision=data.eval_revision if split == "eval" else data.revision,
        encoding=data.encoding,
        held_out=None if split == "eval" else data.eval,
        first=first,
        keeps_every_row=pins_of(state).first_release,
    )
    if scorer is not None and "prompt" in rows.column_names:  # a missing prompt gets its own message
        scorer.check_columns(rows.column_names, key)
    return rows


def _require_text_files(encoding: str, train: str | None, held_out: str | None) -> None:
    named = {"data.train": train, "data.eval": held_out}
    if not any(has_text_files(each, Reading(key, encoding=encoding)) for key, each in named.items() if each):
        raise InputError(
            f"data.encoding={encoding} has no effect, as the data has no local JSON or CSV file. Remove it."
        )


def read_prompts(inputs: Inputs, rows: Rows, toolbox: Toolbox) -> Prompts:
    prompts = toolbox.offer(inputs.prompts(rows), inputs.setup.end_token_ids)
    if toolbox.stage is None:  # episodes are always chats
        inputs.suggest_chat(rows)
    for name, classifier in inputs.setup.classifiers.items():
        transcriber = classifier.transcriber(name)
        for prompt in prompts.examples():
            transcriber.check(prompt, toolbox.stage is not None)
    return prompts
