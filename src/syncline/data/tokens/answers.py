"""A conversation as sequences that between them score each of its answers once.

An answer follows the history that the model would see when writing it. That takes one sequence, unless the
template rewrites a turn once another follows, or the conversation is too long for one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from syncline.data.tokens.chat import Chat, Conversation
from syncline.data.tokens.encoder import Rendered
from syncline.data.tokens.fitting import SYSTEM_ROLES
from syncline.data.tokens.turns import Turn
from syncline.messages import Message
from syncline.samples import Messages, TokenSequence, common_prefix

_WINDOW = 8  # answers that are rendered together at first

Write = Callable[[Messages, Message], Turn]  # an answer after its history


class Answers(NamedTuple):
    sequences: list[TokenSequence]
    is_split: bool  # whether it was too long, so that some answers have less history or are left out


def as_context(messages: Messages) -> Messages:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]


def sequence_of(token_ids: list[int], scored: list[int]) -> TokenSequence | None:
    """`scored` are positions in `token_ids`, in order. Nothing predicts the first token."""
    if not (scored := [position for position in scored if position]):
        return None
    start, stop = scored[0], scored[-1] + 1
    offsets = None if len(scored) == stop - start else [position - start for position in scored]
    return TokenSequence(token_ids[:start], token_ids[start:stop], scored=offsets)


def answers_of(chat: Chat, messages: Messages, *, is_compared: bool) -> Answers:
    """An answer that doesn't fit starts a new sequence, after the system messages and half of the history.

    It ends at one that doesn't fit even after its own question, as later ones would build on what is missing.
    A side of a pair, which `is_compared`, is never split, and its answers are all that the template writes.
    """
    answers = [index for index, message in enumerate(messages) if index and _is_learnt(message)]
    if not answers:
        return Answers([], False)
    talk = chat.conversation(messages[: answers[-1] + 1])
    messages = talk.messages
    write = talk.turns.written if is_compared else talk.turns.learnt
    if not is_compared and len(answers) > 1 and _marks_only_last(talk, answers[-2]):
        answers = answers[-1:]
    head = next(index for index, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES)
    roles = [message["role"] for message in messages]
    questions = [at for at in range(head + 1, len(roles)) if roles[at] == "user" != roles[at - 1]]
    sequences: list[TokenSequence] = []
    start, done, is_split = head, 0, False
    while True:
        part = messages[:head] + as_context(messages[start : answers[done]]) + messages[answers[done] :]
        builder = _fill(chat, write, talk.arrange(part), talk.rendered.is_escaped)
        sequences += (
            each._replace(pictures=chat.pictures(part, each.prompt_ids + each.completion_ids))
            for each in builder.sequences()
        )
        done += builder.count
        if done == len(answers):
            return Answers(sequences, is_split)
        later = questions[bisect_right(questions, start) : bisect_left(questions, answers[done])]
        if is_compared or not later:
            return Answers(sequences, True)
        start, is_split = later[len(later) // 2], True


def _marks_only_last(talk: Conversation, earlier: int) -> bool:
    """Whether the template has one generation block, which goes to whichever answer is last."""
    whole = talk.turns.generation_blocks(talk.arrange(talk.messages))
    if whole is None or len(whole) != 3:
        return False
    part = talk.turns.generation_blocks(talk.arrange(talk.messages[: earlier + 1])) or []
    return len(part) == 3 and part[0] != whole[0]


class _Cut(NamedTuple):
    """A place just after a marker or an answer. No token crosses it, so what comes before is tokenised only once."""

    characters: int
    tokens: int
    token: str  # the last before it


class _SequenceBuilder:
    def __init__(self, chat: Chat, is_escaped: bool) -> None:
        self.count = 0
        self._chat, self._is_escaped = chat, is_escaped
        self._text, self._cuts = "", [_Cut(0, 0, "")]
        self._token_ids: list[int] = []
        self._scored: list[int] = []
        self._finished: list[TokenSequence | None] = []

    def sequences(self) -> list[TokenSequence]:
        return list(filter(None, [*self._finished, sequence_of(self._token_ids, self._scored)]))

    def add(self, turn: Turn) -> bool:
        """False if it doesn't fit, after which no more can be added."""
        text, cuts = turn.text, self._cuts
        while (end := cuts[-1].characters) > len(turn.prompt) or not text.startswith(self._text[:end]):
            cuts.pop()
        kept, history = cuts[-1], []
        if found := list(self._chat.encoder.boundary.finditer(turn.prompt, kept.characters)):
            history = self._encode(text[kept.characters : found[-1].end()])
            cuts.append(_Cut(found[-1].end(), kept.tokens + len(history), found[-1][0]))
        last = self._encode(text[cuts[-1].characters :])
        if cuts[-1].tokens + len(last) > self._chat.max_length:
            return False
        scored = self._scored_in(turn, text, last)
        self._replace(kept.tokens, history + last)
        self._scored += scored
        if closing := self._chat.ends.last_of(text):
            cuts.append(_Cut(len(text), len(self._token_ids), closing))
        self._text, self.count = text, self.count + 1
        return True

    def _replace(self, start: int, token_ids: list[int]) -> None:
        """The sequence goes on if it only grows, or gets another end token, as in OLMo's template."""
        old = self._token_ids[start:]
        new = token_ids[: len(old)]
        is_closed = len(new) == len(old) > 0 and new[-1] in self._chat.end_token_ids
        if new != old and not (is_closed and new[:-1] == old[:-1]):
            self._finished.append(sequence_of(self._token_ids, self._scored))
            self._scored = []
        self._token_ids[start:] = token_ids

    def _scored_in(self, turn: Turn, text: str, token_ids: list[int]) -> list[int]:
        cut = self._cuts[-1]

        def position(back: int) -> int:
            before = self._encode(text[cut.characters : len(text) - back])
            return cut.tokens + self._chat.covered(before, token_ids)

        start, stop = position(len(turn.answer)), cut.tokens + len(token_ids)
        scored = set(range(start, stop))
        for first, last in turn.unmarked:
            if first > 0:
                scored -= set(range(position(first), position(max(0, last))))
        # Some templates leave the closing token unmarked, and the model would never learn to stop.
        is_unmarked = any(first >= len(turn.answer) and last <= 0 for first, last in turn.unmarked)
        return [] if is_unmarked else sorted(scored | {stop - 1} if start < stop else scored)

    def _encode(self, text: str) -> list[int]:
        return self._chat.closed(Rendered(text, self._is_escaped), after=self._cuts[-1].token)


def _fill(chat: Chat, write: Write, messages: Messages, is_escaped: bool) -> _SequenceBuilder:
    """With as many of the answers as fit. The last text is checked against the template's own."""
    window = _WINDOW
    while True:
        builder = _SequenceBuilder(chat, is_escaped)
        for index, turn, is_pieced in _each_turn(write, messages, window):  # noqa: B007
            if not builder.add(turn):
                break
        if not is_pieced or turn.text == write(messages[:index], messages[index]).text:
            return builder
        window *= _WINDOW


def _each_turn(write: Write, messages: Messages, window: int) -> Iterator[tuple[int, Turn, bool]]:
    """Each answer's index and turn, and whether its text was pieced together.

    To render every answer after its whole history would take quadratic time. So it is rendered after the
    conversation's opening and the last few answers, and what it changes there is changed in the whole text.
    A template may rewrite a whole tool loop once it is over, so only a step inside one is rendered with less.
    """
    said: list[int] = []  # the indices of the assistant's messages
    text = near = ""  # through the answer before: in full, and without messages[said[0] : start]
    start = before = 0
    question = question_before = 0  # the user's last message, and the last before `before`

    def turn_at(index: int) -> Turn:
        history = messages[: said[0]] + messages[start:index] if start else messages[:index]
        return write(history, messages[index])

    for index, message in enumerate(messages):
        if message["role"] == "user":
            question = index
        if not index or message["role"] != "assistant":
            continue
        said.append(index)
        if not _is_learnt(message):
            continue
        wanted, count = start, bisect_right(said, before)
        if count - bisect_left(said, start) > window:
            wanted = said[count - window // 4]
        if wanted and (question > before or not message.get("tool_calls")):
            wanted = min(wanted, said[bisect_left(said, question_before)])
        if wanted != start:
            start = wanted
            near = turn_at(before).text
        turn = turn_at(index)
        same = common_prefix(near, turn.text)
        text = text[: max(0, len(text) - len(near) + same)] + turn.text[same:]
        near, before, question_before = turn.text, index, question
        yield index, replace(turn, prompt=text[: len(text) - len(turn.answer)]), bool(start)


def _is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0
