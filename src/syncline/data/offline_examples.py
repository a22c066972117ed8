"""Rows that carry their own answers. Every row is checked at the start, and tokenised only when drawn."""

import logging
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from syncline.data.forms.arguments import template_arguments
from syncline.data.forms.defaults import NO_DEFAULTS, Defaults
from syncline.data.forms.offline import (
    compared_ids,
    demonstrated_ids,
    demonstration_of,
    has_classes,
    label_of,
    labelled_ids,
    labelled_of,
    margin_of,
    pair_of,
)
from syncline.data.forms.token_ids import Ids, check_source, may_have_ids, which_is_learnt
from syncline.data.mixture import Mixture
from syncline.data.placing import with_pictures
from syncline.data.rows import Rows
from syncline.data.stored_pictures import Stored
from syncline.data.table import Row, RowError
from syncline.data.tokenised import Tokenised
from syncline.data.tokens.answers import Answers, answers_of, as_context, sequence_of
from syncline.data.tokens.chat import Chat
from syncline.data.tokens.parts import Processor
from syncline.errors import InputError
from syncline.pictures import Picture
from syncline.placeholders import Pictures
from syncline.samples import Messages, OfflineExample, TokenSequence, common_prefix

logger = logging.getLogger(__name__)

_SAMPLE = 63  # rows from which to tell whether most fit
_PICTURE_SAMPLE = 9  # the processor runs once for each size of picture
_TEXT_SAMPLE = 8  # rows whose ids are compared with the text beside them
_NO_TOKEN = "the row has no token to learn. Check it and model.chat_template."


class OfflineExamples(Tokenised[OfflineExample]):
    """Rows as tokenised examples for SFT, DPO, KTO or a reward model."""

    unwanted = 'says not to learn it, with "label": false, "weight": 0 on every answer, or labels or a mask'
    _compared_with_text = 0
    _choice: str | None = None  # between the text and the ids of the first row that has both

    def __init__(
        self,
        rows: Rows,
        tokenizer: Any,
        max_length: int,
        end_token_ids: frozenset[int],
        vocab_size: int,
        processor: Processor | None = None,
        defaults: Defaults = NO_DEFAULTS,
    ) -> None:
        super().__init__(rows, tokenizer, max_length, vocab_size, processor, defaults)
        self._end_token_ids = end_token_ids
        if self._choice and rows.reads_ids:
            logger.warning("%s has both text and token ids: %s", rows.key, self._choice)
        for index in self._trials:
            self._tried(index)
        if not any(map(self.is_wanted, rows)):
            raise InputError(f"every row of {rows.key} {self.unwanted}. Check those columns.")
        if all(self._tried(index) is None for index in range(len(self))):
            raise InputError(
                f"data.max_length={max_length} leaves no row of {rows.key} anything to learn from. "
                "Raise data.max_length, or shorten the rows."
            )

    def __getitem__(self, index: int) -> OfflineExample | None:
        return self._tried(index, Stored.load)

    def _tried(self, index: int, load: Callable[[Stored], Picture] = Stored.outline) -> OfflineExample | None:
        try:
            row = self.rows.loaded(index, load)
            if (given := self.ids(row)) is not None:
                example = self._of_ids(row, given) if given else None
            elif parts := self._shown(row):
                chat = self._chat(parts[-1], template_arguments(self.defaults.with_arguments(row)))
                example = self._example(row, chat, *parts)
            else:
                return None
            return example and replace(example, row=row)
        except RowError as error:
            raise self.rows.fault(index, error) from None

    def why_skipped(self, index: int) -> str:
        if not self.is_wanted(self.rows[index]):
            return f"the row {self.unwanted}. Such rows are skipped and counted."
        return super().why_skipped(index)

    def check_most_fit(self) -> None:
        """For a `max_length` that nobody chose. It tries rows from all over the data."""
        size = _PICTURE_SAMPLE if self.rows.has_pictures else _SAMPLE
        spread = sorted({step * len(self) // size for step in range(size)})
        tried = {index: row for index in spread if self.is_wanted(row := self.rows[index])}
        # A text alone is split into windows, and so always fits.
        whole = (
            at for at, row in tried.items() if self.ids(row) or self.read(row) != (None, row.get("text"))
        )
        unfit = [index for index in whole if self._tried(index) is None]
        if len(unfit) > len(tried) / 2:
            raise InputError(
                f"most rows of {self.rows.key} would be skipped: {len(unfit)} of {len(tried)} that were tried "
                f"don't fit the model's context of {self.max_length} tokens, such as {self.rows.place(unfit[0])}. "
                f"Shorten them, or set data.max_length={self.max_length} to use only the rest."
            )

    def is_wanted(self, row: Row) -> bool:
        return bool(self.read(row) if (given := self.ids(row)) is None else given)

    def ids(self, row: Row) -> list[Ids] | None:
        """The sequences of a row that is already tokenised: none if it is to be skipped. Raises RowError."""
        return self._read_ids(row) if self.rows.reads_ids and may_have_ids(row) else None

    @abstractmethod
    def _read_ids(self, row: Row) -> list[Ids] | None: ...

    @abstractmethod
    def _of_ids(self, row: Row, given: list[Ids]) -> OfflineExample | None: ...

    @abstractmethod
    def read(self, row: Row) -> tuple[Any, ...] | None:
        """The row's prompt, or None, and then its whole texts or conversations. Raises RowError."""

    @abstractmethod
    def _example(self, row: Row, chat: Chat, prompt: Any, *wholes: Any) -> OfflineExample | None: ...

    def _contents(self, row: Row) -> tuple[Any, ...]:
        given = self.ids(row)
        if not self._choice and may_have_ids(row):
            self._choice = which_is_learnt(row, reads_ids=given is not None)
        if given is None:
            return (self._shown(row) or ())[1:]
        for each in given:
            self._check_ids(row, each.token_ids)
        if given and self._compared_with_text < _TEXT_SAMPLE:
            self._compared_with_text += 1
            check_source(row, self.tokenizer.decode(given[0].token_ids, skip_special_tokens=True))
        return ()

    def _shown(self, row: Row) -> tuple[Any, ...] | None:
        """What is `read`, with the run's system prompt and the row's pictures in their places."""
        if (parts := self.read(row)) is None:
            return None
        parts = self.defaults.shown(row, *parts)
        prompt, wholes = parts[0], [with_pictures(row, whole) for whole in parts[1:]]
        return wholes[0][: len(prompt)] if isinstance(prompt, list) else prompt, *wholes

    def _answers(self, chat: Chat, prompt: Messages | None, whole: Messages, *, is_compared: bool) -> Answers:
        start = len(prompt or [])
        messages = as_context(whole[:start]) + whole[start:]
        answers = answers_of(chat, messages, is_compared=is_compared)
        if not answers.sequences and not answers.is_split:
            raise RowError(
                "the row has an answer with no turn of the assistant's to learn. Check it and model.chat_template."
            )
        for each in answers.sequences:
            self._checked(each.prompt_ids + each.completion_ids)
            if each.pictures and each.pictures[0].token_id in each.scored_ids:
                raise RowError("the chat template writes a picture into an answer. Set model.chat_template.")
        return answers

    def _fitting(self, given: list[Ids]) -> list[TokenSequence]:
        """All of them, each up to its last learnt token, or none."""
        found = []
        for each in given:
            if (sequence := sequence_of(each.token_ids, each.learnt or [])) is None:
                raise RowError("the row has an answer with no token to learn. Check its labels and masks.")
            found.append(sequence)
        fits = all(len(each.prompt_ids) + len(each.completion_ids) <= self.max_length for each in found)
        return found if fits else []

    def _text(self, chat: Chat, text: str) -> list[int]:
        token_ids = self._checked(chat.finished(text))
        chat.pictures(text, token_ids)  # which refuses a placeholder
        return token_ids

    def _checked(self, token_ids: list[int]) -> list[int]:
        if not token_ids:
            raise RowError(_NO_TOKEN)
        self._check_vocabulary(token_ids)
        return token_ids


class Demonstrations(OfflineExamples):
    """For SFT: `prompt` and `completion`, or `messages`, or `text`."""

    too_long = "the row's first answer doesn't fit"

    def read(self, row: Row) -> tuple[Any, ...] | None:
        return demonstration_of(row, "label" in row and self._has_classes)

    def _read_ids(self, row: Row) -> list[Ids] | None:
        return demonstrated_ids(row, "label" in row and self._has_classes)

    def _of_ids(self, row: Row, given: list[Ids]) -> OfflineExample | None:
        """A sequence that is learnt whole is split as a text is. Any other that is too long is left out."""
        parts = [
            self._windows(each.token_ids)
            if each.learnt is None or len(set(each.learnt) - {0}) == len(each.token_ids) - 1
            else self._fitting([each])
            for each in given
        ]
        sequences = [each for part in parts for each in part]
        return OfflineExample(sequences, is_split=set(map(len, parts)) != {1}) if sequences else None

    @cached_property
    def _has_classes(self) -> bool:
        return has_classes(self.rows)

    def _example(self, row: Row, chat: Chat, prompt: Any, *wholes: Any) -> OfflineExample | None:
        (whole,) = wholes
        if isinstance(whole, list):
            sequences, is_split = self._answers(chat, prompt, whole, is_compared=False)
            return OfflineExample(sequences, is_split=is_split) if sequences else None
        if prompt is None:
            windows = self._windows(self._text(replace(chat, max_length=math.inf), whole))
            return OfflineExample(windows, is_split=len(windows) > 1) if windows else None
        token_ids = self._text(chat, _with_one_bos(chat, prompt, whole))
        start = max(1, min(chat.covered(chat.prompt(prompt), token_ids), len(token_ids) - 1))
        if len(token_ids) <= start:
            raise RowError(_NO_TOKEN)
        sequence = TokenSequence(token_ids[:start], token_ids[start:])
        return OfflineExample([sequence]) if len(token_ids) <= self.max_length else None

    def _windows(self, token_ids: list[int]) -> list[TokenSequence]:
        """A later window starts with the text's BOS, which many models depend on, and the token before its own."""
        if len(token_ids) < 2:
            raise RowError(_NO_TOKEN)
        if self.max_length < 2:
            return []
        has_bos = token_ids[0] in (self.tokenizer.bos_token_id, *self._encoder.first_ids)
        bos = token_ids[:1] if has_bos and self.max_length > 2 else []
        size = self.max_length - len(bos) - 1
        return [TokenSequence(token_ids[:1], token_ids[1 : self.max_length])] + [
            TokenSequence([*bos, token_ids[start - 1]], token_ids[start : start + size])
            for start in range(self.max_length, len(token_ids), size)
        ]


class _Pairs(OfflineExamples):
    """`chosen` and `rejected`, with or without `prompt`. A cut would change which is better, so none is made."""

    too_long = "the pair doesn't fit"

    def read(self, row: Row) -> tuple[Any, ...] | None:
        return pair_of(row)

    def _read_ids(self, row: Row) -> list[Ids] | None:
        return compared_ids(row)


class Preferences(_Pairs):
    """For DPO: each side's answers, given the prompt."""

    def _example(self, row: Row, chat: Chat, prompt: Any, *wholes: Any) -> OfflineExample | None:
        if isinstance(wholes[0], str):
            return self._of_texts(chat, prompt, wholes)
        answers = [self._answers(chat, prompt, side, is_compared=True) for side in wholes]
        if any(side.is_split for side in answers):
            return None
        sequences = [each for side in answers for each in side.sequences]
        if prompt and all([each["role"] for each in side[len(prompt) :]] == ["assistant"] for side in wholes):
            sides = [each.prompt_ids + each.completion_ids for each in sequences]
            alike = zip(_from_one_start(chat.prompt(prompt), sides), sequences, strict=True)
            sequences = [new._replace(pictures=old.pictures) for new, old in alike]
        return OfflineExample(sequences, chosen_count=len(answers[0].sequences))

    def _of_ids(self, row: Row, given: list[Ids]) -> OfflineExample | None:
        if given[0].learnt is None:
            return self._of_sides(None, [each.token_ids for each in given])
        return OfflineExample(sequences) if (sequences := self._fitting(given)) else None

    def _of_texts(self, chat: Chat, prompt: str | None, wholes: tuple[str, ...]) -> OfflineExample | None:
        sides = [self._text(chat, _with_one_bos(chat, prompt or "", side)) for side in wholes]
        return self._of_sides(None if prompt is None else chat.prompt(prompt), sides)

    def _of_sides(self, prompt_ids: list[int] | None, sides: list[list[int]]) -> OfflineExample | None:
        if min(map(len, sides)) < 2:
            raise RowError(_NO_TOKEN)
        if max(map(len, sides)) > self.max_length:
            return None
        # With no prompt it is all that the two share, which would cancel in the loss anyway.
        return OfflineExample(_from_one_start(sides[0] if prompt_ids is None else prompt_ids, sides))


class LabelledAnswers(Preferences):
    """For KTO: an answer with a `label`, or a pair as one answer of each kind."""

    too_long = "the row doesn't fit"
    unwanted = 'says not to learn it, with "weight": 0'

    def read(self, row: Row) -> tuple[Any, ...] | None:
        return labelled_of(row)

    def _read_ids(self, row: Row) -> list[Ids] | None:
        return labelled_ids(row)

    def _of_ids(self, row: Row, given: list[Ids]) -> OfflineExample | None:
        example = super()._of_ids(row, given)
        return example and replace(example, chosen_count=int(label_of(row) is not False))

    def label_counts(self) -> tuple[int, int]:
        """Of its desirable answers, and of its undesirable ones."""
        counts = Counter(label_of(row) for row in self.rows if self.is_wanted(row))
        return counts[True] + counts[None], counts[False] + counts[None]

    def _example(self, row: Row, chat: Chat, prompt: Any, *wholes: Any) -> OfflineExample | None:
        if prompt is None:  # it is what the two sides share
            return super()._example(row, chat, prompt, *wholes)
        sides = []
        for whole in wholes:
            if (alone := super()._example(row, chat, prompt, whole)) is None:
                return None
            sides.append(alone.sequences)
        desirable = 0 if label_of(row) is False else len(sides[0])
        return OfflineExample([each for side in sides for each in side], chosen_count=desirable)


def warn_if_unbalanced(data: Mixture[Any], desirable_weight: float, undesirable_weight: float) -> None:
    """For `LabelledAnswers`, as an epoch draws them."""
    weights, good, bad = data.weights or [*map(len, data.parts)], 0, 0
    for part, weight in zip(data.parts, weights, strict=True):
        assert isinstance(part, LabelledAnswers)
        passes, counts = weight * len(data) / (sum(weights) * len(part)), part.label_counts()
        good, bad = good + math.ceil(passes * counts[0]), bad + math.ceil(passes * counts[1])
    if not (good and bad):
        fix = 'Check the "label" column, unless that is meant'
    elif (ratio := good * desirable_weight / (bad * undesirable_weight)) < 2 / 3:
        fix = f"To balance them, set algorithm.desirable_weight={desirable_weight / ratio:.3g}"
    elif ratio > 2:
        fix = f"To balance them, set algorithm.undesirable_weight={undesirable_weight * ratio:.3g}"
    else:
        return
    logger.warning("%s has %d desirable and %d undesirable answers. %s.", data.key, good, bad, fix)


def _with_one_bos(chat: Chat, prompt: str, whole: str) -> str:
    """An answer that was tokenised on its own, and decoded, starts with a BOS."""
    return prompt + whole[len(prompt) :].removeprefix(chat.tokenizer.bos_token or "") if prompt else whole


def _from_one_start(prompt_ids: list[int], sides: list[list[int]]) -> list[TokenSequence]:
    """As in TRL, both are scored from the first token that either has otherwise than the prompt alone."""
    start = max(1, min(common_prefix(prompt_ids, side[:-1]) for side in sides))
    return [TokenSequence(side[:start], side[start:]) for side in sides]


class Rankings(_Pairs):
    """For a reward model: each whole sequence, whose score is at its end."""

    def read(self, row: Row) -> tuple[Any, ...] | None:
        margin_of(row)
        return super().read(row)

    def _example(self, row: Row, chat: Chat, prompt: Any, *wholes: Any) -> OfflineExample | None:
        sides = [self._checked(chat.finished(side)) for side in wholes]
        return self._scored(row, sides, lambda at: chat.pictures(wholes[at], sides[at]))

    def _read_ids(self, row: Row) -> list[Ids] | None:
        margin_of(row)
        return compared_ids(row, is_scored_whole=True)

    def _of_ids(self, row: Row, given: list[Ids]) -> OfflineExample | None:
        return self._scored(row, [each.token_ids for each in given], lambda _: ())

    def _scored(
        self, row: Row, sides: list[list[int]], pictures: Callable[[int], Pictures]
    ) -> OfflineExample | None:
        if max(map(len, sides)) > self.max_length:
            return None
        # transformers' classifiers score the last token that isn't padding, even if that is the end token.
        pad = self.tokenizer.eos_token_id if self.tokenizer.pad_token is None else self.tokenizer.pad_token_id
        for token_ids in sides:
            while len(token_ids) > 1 and token_ids[-1] == pad:
                token_ids.pop()
        sequences = [TokenSequence(ids, [0], None, pictures(at)) for at, ids in enumerate(sides)]
        return OfflineExample(sequences, margin_of(row))
