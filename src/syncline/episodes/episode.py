"""One episode, from its prompt to its last turn. Its methods block while the user's code runs."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from syncline.config.inputs import EpisodesConfig
from syncline.data.table import RowError
from syncline.episodes.call_format import ToolCallFormat, about_a_result
from syncline.episodes.content import Content, appended
from syncline.episodes.parsing import Call, Turn
from syncline.episodes.record import Exchange, as_completion
from syncline.episodes.session import EnvironmentLost, Session, ToolPool
from syncline.errors import InputError, RunError
from syncline.pictures import as_images
from syncline.placeholders import Pictures
from syncline.samples import Completion, EpisodeRecord, FinishReason, Messages, Prompt

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EpisodeSettings:
    """What all of a run's episodes share."""

    config: EpisodesConfig
    pool: ToolPool
    call_format: ToolCallFormat
    max_length: int
    unshown: set[str] = field(default_factory=set)  # the tools whose pictures have been warned of

    @property
    def has_environment(self) -> bool:
        return self.pool.contents.environment is not None

    @property
    def max_concurrency(self) -> int:
        given = self.config.max_concurrency
        return (64 if self.has_environment else 16) if given == "auto" else given


class Episode:
    """`token_ids` is the whole sequence, the prompt too: an environment may give each episode its own."""

    def __init__(self, settings: EpisodeSettings, prompt: Prompt, group_seed: int, seed: int) -> None:
        assert not isinstance(prompt.content, str)
        self._settings, self._prompt, self._group_seed, self._seed = settings, prompt, group_seed, seed
        self._chat, self._hooks = settings.call_format.chat(prompt.columns), settings.pool.contents.hooks
        self._session = Session(settings.pool, settings.config.timeout_s, prompt.place)
        # A message that the model goes on from belongs to its first turn, which may be in the middle of a call.
        self._begun = prompt.content[-1:] if prompt.continues else []
        self._record = EpisodeRecord(prompt.content[: len(prompt.content) - len(self._begun)])
        self.token_ids: list[int] = []
        self.pictures: Pictures = ()
        self.turns: list[Exchange] = []
        self._given: tuple[list[int], Messages, Pictures] = [], [], ()  # since the last turn
        self._finish_reason: FinishReason = "length"
        self._limit = 0  # of the whole sequence's tokens

    @property
    def room(self) -> int:
        return self._limit - len(self.token_ids)

    def begin(self) -> bool:
        """Resets the environment. Like `add_turn`, it says whether the model is to take a turn."""
        token_ids, settings = self._prompt.token_ids, self._settings
        if settings.has_environment and (observation := self._reset()):
            *earlier, last = self._record.prompt or [{"role": "user"}]
            self._record.prompt = [*earlier, {**last, "content": appended(last.get("content"), observation)}]
            token_ids = self._rendered(
                self._chat.prompt, self._record.prompt + self._begun, bool(self._begun)
            )
        self._limit = min(len(token_ids) + self._prompt.max_new_tokens, settings.max_length)
        if self._limit <= len(token_ids):
            raise InputError(
                f"{self._prompt.place}: with what the environment's reset returned, the prompt has "
                f"{len(token_ids)} tokens, and data.max_length={settings.max_length} leaves no room to answer. "
                "Raise that, or return less."
            )
        self._give(token_ids, self._record.prompt)
        return True

    def add_turn(self, sampled: Completion) -> bool:
        """Adds the model's turn, and the results of its tool calls or the environment's reply."""
        begun = self._begun.pop() if self._begun else {}
        turn_ids = sampled.token_ids.tolist()
        turn = self._settings.call_format.read(self.token_ids, turn_ids, begun.get("content") or "")
        (given_ids, asked, pictures), parent = self._given, self.turns[-1] if self.turns else None
        self.turns.append(
            Exchange(
                parent,
                np.array(given_ids, np.int32),
                asked,
                sampled,
                begun | turn.message,
                self._chat.arguments,
                pictures,
            )
        )
        self.token_ids += turn_ids
        self._finish_reason = sampled.finish_reason
        try:
            if sampled.finish_reason == "stop" and self._answer(turn, turn_ids):
                return True
            if "get_reward" in self._hooks:
                self._record.environment_reward = self._session.hook("get_reward", self._next_seed())
            if self._settings.has_environment:
                self._record.environment = self._session.hook("attributes", self._next_seed())
        except EnvironmentLost as loss:
            self._record.fault = str(loss)
            logger.warning(
                "The environment on %s: %s. The episode counts as failed.", self._prompt.place, loss
            )
        self._session.finish()
        return False

    def completion(self) -> Completion:
        """Once it has ended."""
        return replace(as_completion(self.turns, self._record), finish_reason=self._finish_reason)

    def close(self) -> None:
        self._session.close()

    def _reset(self) -> Content | None:
        row = as_images({**self._prompt.columns, "prompt": self._prompt.content})
        for _ in range(2):
            try:
                return self._session.hook("reset", self._group_seed, row)
            except EnvironmentLost as loss:
                reason = loss
        raise RunError(
            f"The environment on {self._prompt.place}: {reason}, twice. Mend it, or raise episodes.timeout_s."
        )

    def _answer(self, turn: Turn, turn_ids: list[int]) -> bool:
        limit, call_format = self._settings.config.max_tool_calling_iterations, self._settings.call_format
        is_last = limit is not None and len(self.turns) > limit
        replies: Messages = []
        if turn.calls and not is_last:
            replies = call_format.fitted(self._chat, [self._result(call) for call in turn.calls])
        elif not turn.calls and "get_reply" in self._hooks:  # it gets the last turn too, to judge it
            reply = self._session.hook("get_reply", self._next_seed(), turn.content)
            replies = [] if reply is None or is_last else [{"role": "user", "content": reply}]
        if not replies:
            return False
        token_ids = self._rendered(
            call_format.between_turns, self._chat, replies, is_closed=call_format.is_closed(turn_ids)
        )
        if len(token_ids) >= self.room:
            self._finish_reason = "length"
            return False
        self._give(token_ids, replies)
        return True

    def _give(self, token_ids: list[int], messages: Messages) -> None:
        pictures = self._rendered(self._chat.pictures, messages, token_ids)
        self.token_ids += token_ids
        self.pictures += pictures
        self._given = token_ids, messages, pictures

    def _result(self, call: Call) -> dict[str, Any]:
        fault, seed = self._settings.call_format.fault(call), self._next_seed
        worked, content = (
            (False, fault) if fault is not None else self._session.call(call.name, call.arguments, seed())
        )
        if isinstance(content, list) and (fault := self._why_unshown(call, content)):
            worked, content = False, fault
        self._record.tool_calls += 1
        self._record.tool_failures += not worked
        return call.result(content if worked else str({"error": content}))

    def _why_unshown(self, call: Call, content: Content) -> str | None:
        """The user hears the whole reason, which may have paths that the model shouldn't learn."""
        try:
            self._settings.call_format.try_result(self._chat, call.result(content))
        except RowError as error:
            if call.name not in self._settings.unshown:
                self._settings.unshown.add(call.name)
                message = 'On %s, the model read an error for a result of the tool "%s": %s'
                logger.warning(message, self._prompt.place, call.name, about_a_result(error))
            return f"{call.name} returned a picture that can't be shown."
        return None

    def _next_seed(self) -> int:
        self._seed += 1
        return self._seed

    def _rendered(self, render: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return render(*arguments, **options)
        except RowError as error:
            raise InputError(f"{self._prompt.place}: {error}") from None
