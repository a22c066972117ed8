"""Everything a run reads before it loads weights, so that a fault in any of it shows early."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from syncline.config.schema import Config
from syncline.data.prompts import Prompts
from syncline.data.rows import Rows, load_rows
from syncline.driver.setup import Setup, make_setup
from syncline.errors import InputError
from syncline.models.spec import find_model
from syncline.rewards.scorer import Scorer

logger = logging.getLogger(__name__)

Dataset = Iterable[Mapping[str, Any]]


@dataclass
class Inputs:
    setup: Setup
    tokenizer: Any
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
        prompts = Prompts(
            rows, self.tokenizer, self.max_length, self.setup.config.rollout.max_completion_length
        )
        self._refuse_unknown_tokens(prompts)
        self.suggest_chat(rows)
        return prompts

    def suggest_chat(self, rows: Rows) -> None:
        """An instruct model that is given bare text often ends at once, and a run then learns nothing."""
        if (
            self._suggested_chat
            or self.setup.config.data.chat is not None
            or not self.tokenizer.chat_template
        ):
            return
        row = rows[0]
        if not isinstance(row.get("prompt"), str) or isinstance(
            row.get("completion", row.get("chosen")), list
        ):
            return
        if row.get("messages") and not self.setup.config.algorithm.is_online and "completion" not in row:
            return  # the prompt only repeats the conversation
        if any(token in row["prompt"] for token in self.tokenizer.get_added_vocab() if token.strip()):
            return  # the template has been applied by hand
        self._suggested_chat = True
        logger.warning(
            "%s: the prompt is plain text, so the model's chat template is not used, and a chat model may "
            "answer with nothing. Set data.chat=true to use it, or data.chat=false to keep plain text.",
            rows.place(0),
        )

    def _refuse_unknown_tokens(self, prompts: Prompts) -> None:
        """A token added to the tokenizer alone would be embedded as zeros. Unused, it does no harm."""
        size = self.setup.spec.config.vocab_size
        if max(self.tokenizer.get_vocab().values()) < size:
            return
        for row in range(len(prompts)):
            if (prompt := prompts[row]) is not None and (token := max(prompt.token_ids)) >= size:
                raise InputError(
                    f"{prompt.place}: the prompt has the token {self.tokenizer.decode([token])!r} (id {token}), "
                    f"but the model has embeddings for {size} tokens. Use the model's own tokenizer, or call "
                    "resize_token_embeddings and save the model again."
                )


def read_model(config: Config, *, trains: bool = True) -> Inputs:
    spec = find_model(config.model)
    tokenizer = spec.load_tokenizer()
    return Inputs(make_setup(config, spec, spec.end_token_ids(tokenizer), trains=trains), tokenizer)


def read_rows(config: Config, split: str, scorer: Scorer | None, dataset: Dataset | None = None) -> Rows:
    """The rows of `dataset` if one is given, and otherwise of data.train or data.eval."""
    key, source = (f"data.{split}", getattr(config.data, split)) if dataset is None else ("dataset", dataset)
    if source is None:
        raise InputError(f"{key} is not set. Name a file, such as {key}={split}.jsonl.")
    rows = load_rows(source, config.data.columns, key, chat=bool(config.data.chat))
    if scorer is not None and "prompt" in rows.column_names:  # a missing prompt gets its own message
        scorer.check_columns(rows.column_names, key)
    return rows
