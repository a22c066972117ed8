"""`syncline chat`: one conversation with a served model, in this thread and with no endpoint."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from syncline.config.schema import Config
from syncline.data.forms.messages import turn
from syncline.episodes.endpoint.callers import Attempt, Caller
from syncline.episodes.endpoint.question import ApiError, Choice, Question
from syncline.episodes.endpoint.queue import SamplerQueue
from syncline.episodes.parsing import Turn
from syncline.errors import InputError
from syncline.recipes.serve import open_caller, read_served
from syncline.runtime.loading import starting_weights
from syncline.runtime.runtime import Runtime
from syncline.samples import Completion, Messages
from syncline.sampling import Request

_PASSES = 4  # between two looks at Ctrl-C
_REPLY = ("reply",)


@dataclass
class Conversation:
    """`settings` are those of `Sampling` that replace the config's."""

    caller: Caller
    settings: Mapping[str, Any]
    max_tokens: int | None
    seed: int | None
    messages: Messages = field(default_factory=list)

    def reply(self, text: str, show: Callable[[Turn], None]) -> Choice:
        """`show` gets each new piece. After an error or a KeyboardInterrupt, the conversation is as it was."""
        asked = [*self.messages, turn("user", text)]
        seed = None if self.seed is None else hash((self.seed, len(asked)))
        question = Question(
            [asked], "the conversation", 1, self.max_tokens, settings=dict(self.settings), seed=seed
        )
        try:
            choice = asyncio.run(self._answer(question, show))
        except ApiError as error:
            raise InputError(str(error)) from None
        self.messages = [*asked, choice.turn.message]
        return choice

    async def _answer(self, question: Question, show: Callable[[Turn], None]) -> Choice:
        shown: Turn | None = None

        async def on_text(_: int, so_far: Turn) -> None:
            nonlocal shown
            more = so_far.beyond(shown)
            if more.content or more.reasoning:
                shown = so_far
                show(more)

        task = asyncio.current_task()
        assert task is not None
        (choice,) = await self.caller.answer(question, attempt := Attempt(b"", task), on_text)
        # So the next turn follows the history as the template writes it, and not this reply's own ids.
        self.caller.lose(attempt)
        await on_text(0, choice.turn)
        return choice


class _OwnThread(SamplerQueue):
    """Whoever waits for a completion polls for it."""

    async def sample(self, request: Request) -> Completion:
        self.flush()
        try:
            self._sampler.submit({_REPLY: request})
            while not (found := self._sampler.poll([_REPLY], _PASSES)):
                await asyncio.sleep(0)
        except BaseException:
            self._sampler.cancel([_REPLY])
            raise
        await asyncio.sleep(0)
        return found[_REPLY]


@contextmanager
def conversation(
    config: Config, settings: Mapping[str, Any], max_tokens: int | None, seed: int | None
) -> Iterator[Conversation]:
    inputs, model = read_served(config)
    model.require_chat()
    with Runtime.open(inputs, starting_weights(inputs)) as runtime:
        yield Conversation(open_caller(runtime, model, _OwnThread(runtime)), settings, max_tokens, seed)
