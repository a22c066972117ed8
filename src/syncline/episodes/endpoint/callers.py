"""What a key opens: one episode of a run, or a model that is only served."""

import asyncio
import hashlib
import itertools
import secrets
from abc import ABC, abstractmethod
from array import array
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from syncline.config.secrets import scrub_keys
from syncline.episodes.endpoint.history import History
from syncline.episodes.endpoint.question import ApiError, Choice, Json, Question
from syncline.episodes.endpoint.queue import SamplerQueue, Sessions, cancel_all
from syncline.episodes.endpoint.tokens import Opening, ServedModel
from syncline.episodes.parsing import Turn
from syncline.errors import InputError
from syncline.packed import joined
from syncline.processes.values import scrubbed
from syncline.samples import Completion
from syncline.sampling import Request, Sampling, noise_key, noise_key_after

MOST_CALLS = 1_000  # of one episode, unless the config says otherwise
MOST_AT_ONCE = 4_096  # completions that a served model has under way
_HISTORY_BYTES = 2**28
_LEAST_TEMPERATURE = 1e-4  # below it, a request is greedy: logits divided by it would overflow
_LEAST_PIECE = 4  # tokens of a live stream. Later pieces are longer, as each sends all that came before
_HELD_BACK = 24  # characters at the end of a live stream, which may yet turn out to be a tag
_REFUSED = " Its last request was refused: "

OnText = Callable[[int, Turn], Awaitable[None]]
_Tell = Callable[[Turn], Awaitable[None]] | None  # the same, for one choice


@dataclass(eq=False)
class Attempt:
    """One HTTP request. It is lost if the client never had its reply."""

    digest: bytes  # of its path and body
    task: asyncio.Task[Any]
    owner: str = ""
    is_retry: bool = False  # by the client's own word
    noise_keys: list[int] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    is_lost: bool = False


class Caller(ABC):
    """For use on the endpoint's loop. `max_tokens` is for a request that gives none."""

    def __init__(
        self, model: ServedModel, queue: SamplerQueue, sampling: Sampling, max_tokens: int, sessions: int
    ) -> None:
        self.model, self._queue, self._sampling, self._max_tokens = model, queue, sampling, max_tokens
        self._sessions, self._history = Sessions(queue, sessions), History()

    async def answer(
        self, question: Question, attempt: Attempt, on_text: OnText | None = None
    ) -> list[Choice]:
        """`on_text` may be given what each choice has said so far."""
        question = await self.model.pictures.read(question)
        with self._admitted(question, attempt) as question, ExitStack() as stack:
            openings = [
                self.model.opening(each, question, self._history, attempt.owner) for each in question.prompts
            ]
            sampling = replace(self._sampling, **question.settings, stop=self._sampling.stop + question.stop)
            tasks = []
            for index, opening in enumerate(each for each in openings for _ in range(question.n)):
                room = min(
                    question.max_tokens or self._max_tokens, self.model.max_length - len(opening.token_ids)
                )
                attempt.noise_keys.append(noise := self._noise(opening, question, index))
                session = stack.enter_context(self._sessions.taken(opening.path))
                known = opening.parent.computed_tokens if opening.parent else 0
                request = Request(opening.token_ids, room, noise, sampling, session, known, opening.pictures)
                told = partial(on_text, index) if on_text else None
                tasks.append(asyncio.create_task(self._choice(opening, question, request, told)))
            try:
                attempt.choices = await asyncio.gather(*tasks)
            except BaseException:
                await cancel_all(tasks)  # their requests must end before their sessions may
                raise
        for each in attempt.choices:
            if each.key is not None:
                self._history.add(each.key, each.exchange, len(each.prompt_ids))
        return attempt.choices

    def lose(self, attempt: Attempt) -> None:
        """For one that was cut off or refused, or whose reply the client didn't read."""
        attempt.is_lost = True
        for each in attempt.choices:
            self._history.remove(each.exchange)

    async def _choice(self, opening: Opening, question: Question, request: Request, tell: _Tell) -> Choice:
        return self.model.choice(opening, question, await self._queue.sample(request), request.noise_key)

    @abstractmethod
    @contextmanager
    def _admitted(self, question: Question, attempt: Attempt) -> Iterator[Question]:
        """While it is answered, the question as it will be. Raises ApiError past a limit."""

    @abstractmethod
    def _noise(self, opening: Opening, question: Question, index: int) -> int: ...


class EpisodeCaller(Caller):
    """The run's sampling settings and noise hold, and `max_tokens` is also the most that a request gets."""

    def __init__(
        self,
        model: ServedModel,
        queue: SamplerQueue,
        sampling: Sampling,
        max_tokens: int,
        *,
        coordinates: tuple[int | str, ...],
        template_arguments: Json,
        most_calls: int,
    ) -> None:
        super().__init__(model, queue, sampling, max_tokens, sessions=4)
        self._coordinates, self._template_arguments = coordinates, template_arguments
        self._calls_left = self._most_calls = most_calls
        self._attempts: list[Attempt] = []
        self._unretried: dict[bytes, list[Attempt]] = {}
        self._noise_keys: set[int] = set()  # of the attempts that aren't lost
        self._is_closed = False
        self.waiting: set[Attempt] = set()
        self.answered = 0
        self.refusal = ""  # a sentence on why its last request was refused, if it was
        self.on_change: Callable[[], None] = lambda: None  # of `waiting`

    @property
    def delivered(self) -> list[Choice]:
        """In the order of their requests. Of one request's, the first comes last, as it is the likeliest answer."""
        kept = {
            each.exchange for attempt in self._attempts if not attempt.is_lost for each in attempt.choices
        }
        for exchange in list(kept):  # a reply that a later request has in it was had after all
            while exchange.parent is not None and exchange.parent not in kept:
                kept.add(exchange := exchange.parent)
        return [each for attempt in self._attempts for each in attempt.choices[::-1] if each.exchange in kept]

    async def close(self) -> None:
        self._is_closed = True
        self._sessions.close()  # first, as the wait may be cancelled
        await cancel_all([attempt.task for attempt in self.waiting])

    def lose(self, attempt: Attempt) -> None:
        had = {each.exchange for each in attempt.choices}
        is_continued = had and any(each.exchange.parent in had for a in self._attempts for each in a.choices)
        if not attempt.is_lost and not is_continued:
            self._noise_keys -= set(attempt.noise_keys)
            super().lose(attempt)

    @contextmanager
    def _admitted(self, question: Question, attempt: Attempt) -> Iterator[Question]:
        if self._is_closed:
            raise ApiError("The episode of this API key has ended.", code="invalid_api_key", status=401)
        if (count := question.n * len(question.prompts)) > self._calls_left:
            message = (
                f"An episode may call the model {self._most_calls:,} times, counting each choice. Make fewer calls, "
                "or raise episodes.max_tool_calling_iterations."
            )
            self.refusal = _REFUSED + message
            raise ApiError(message, code="episode_limit_exceeded")
        self._calls_left -= count
        self._note(attempt)
        self.waiting.add(attempt)
        self.on_change()
        try:
            # The tokens are written to the run's folder.
            prompts, tools = scrubbed([question.prompts, question.tools], scrub_keys)
            yield replace(
                question,
                prompts=prompts,
                tools=tools,
                settings={},
                max_tokens=min(question.max_tokens or self._max_tokens, self._max_tokens),
                template_arguments=self._template_arguments | question.template_arguments,
            )
            self.answered, self.refusal = self.answered + 1, ""
        except ApiError as error:
            self.refusal = _REFUSED + str(error)
            self._calls_left += count
            self._attempts.remove(attempt)
            self._unretried.pop(attempt.digest, None)
            raise
        finally:
            self.waiting.remove(attempt)
            self.on_change()

    def _note(self, attempt: Attempt) -> None:
        """A retry says that an earlier try is lost, even one that seemed to arrive, as behind a proxy."""
        twins = self._unretried.setdefault(attempt.digest, [])
        if attempt.is_retry and twins:
            twins.remove(tried := max(twins[::-1], key=lambda each: each.is_lost))
            self.lose(tried)
            if tried in self.waiting:
                tried.task.cancel()
        twins.append(attempt)
        self._attempts.append(attempt)

    def _noise(self, opening: Opening, question: Question, index: int) -> int:
        """By the prompt, and how often it has been answered. So it doesn't matter in which order calls arrive."""
        prompt = hashlib.blake2b(array("i", opening.path)).hexdigest()
        keys = (noise_key(*self._coordinates, prompt, count) for count in itertools.count())
        self._noise_keys.add(key := next(each for each in keys if each not in self._noise_keys))
        return key


class OpenCaller(Caller):
    """A request's own settings and seed hold. `check` refuses settings whose log-probs the sampler can't give.

    With `streams_live`, a stream's text is sent as it is sampled.
    """

    def __init__(
        self,
        model: ServedModel,
        queue: SamplerQueue,
        sampling: Sampling,
        max_tokens: int,
        *,
        check: Callable[[Sampling], None],
        streams_live: bool,
    ) -> None:
        super().__init__(model, queue, sampling, max_tokens, sessions=32)
        self._history, self._check, self._streams_live = History(_HISTORY_BYTES), check, streams_live
        self._under_way = 0

    @contextmanager
    def _admitted(self, question: Question, attempt: Attempt) -> Iterator[Question]:
        if self._under_way + (count := question.n * len(question.prompts)) > MOST_AT_ONCE:
            message = f"{MOST_AT_ONCE:,} completions are under way, which is the limit. Try again soon."
            raise ApiError(message, code="rate_limit_exceeded", status=429)
        if question.settings.get("temperature", 1) < _LEAST_TEMPERATURE:
            question = replace(question, settings=question.settings | {"temperature": 0})
        self._under_way += count
        param = "logprobs"
        try:
            if question.wants_logprobs:
                self._check(replace(self._sampling, **question.settings, stop=()))
            param = question.param
            yield question
        except InputError as error:
            raise ApiError.of(error, param) from None
        finally:
            self._under_way -= count

    def _noise(self, opening: Opening, question: Question, index: int) -> int:
        return secrets.randbits(64) if question.seed is None else noise_key("serve", question.seed, index)

    async def _choice(self, opening: Opening, question: Question, request: Request, tell: _Tell) -> Choice:
        """A live one is sampled in pieces. Calls can't be told from text until they end, so those are sent whole."""
        if tell is None or not self._streams_live or (question.tools and question.most_calls != 0):
            return await super()._choice(opening, question, request, tell)
        stop, key, pieces, token_ids = (
            request.sampling.stop,
            request.noise_key,
            list[Completion](),
            list[int](),
        )
        held_back = max(_HELD_BACK * (opening.reader is not None), *map(len, stop), 1)
        while True:
            done = len(token_ids)
            count = min(max(_LEAST_PIECE, done // 32), request.max_new_tokens - done)
            onward = replace(request, prompt_ids=request.prompt_ids + token_ids, max_new_tokens=count)
            piece = await self._queue.sample(replace(onward, noise_key=noise_key_after(key, done)))
            pieces.append(piece)
            token_ids += piece.token_ids.tolist()
            # A stop string may lie across two pieces.
            ends = range(done + 1, len(token_ids) + 1) if stop else ()
            reaches = partial(self.model.detokenizer.reaches, stop, request.prompt_ids)
            end = next((end for end in ends if reaches(token_ids[:end])), None)
            if end or piece.finish_reason == "stop" or len(token_ids) == request.max_new_tokens:
                break
            turn = self.model.turn(opening, question, token_ids, key)[0]
            reasoning = (
                (turn.reasoning or "") if turn.content else (turn.reasoning or "")[:-held_back].rstrip()
            )
            await tell(
                Turn(turn.content[:-held_back] if turn.content[:-held_back].strip() else "", [], reasoning)
            )
        logprobs = joined([each.logprobs for each in pieces])[:end]
        whole = replace(piece, token_ids=joined([token_ids[:end]], int), logprobs=logprobs)
        whole.finish_reason = "stop" if end else piece.finish_reason
        return self.model.choice(opening, question, whole, key)
