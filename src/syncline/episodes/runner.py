"""Plays episodes on any sampler, to which each turn is one more request."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from syncline.episodes.episode import Episode, EpisodeSettings
from syncline.rollout.engine import Advance, Request
from syncline.rollout.sampling import Sampling, noise_key
from syncline.samples import Completion, Prompt

_WAIT_S = 0.05  # a publish waits for the call to end


class StreamingSampler(Protocol):
    def advance(self, requests: Mapping[Hashable, Request], sampling: Sampling, passes: int) -> Advance: ...


@dataclass(frozen=True)
class EpisodeRequest:
    """An episode to play. Its noise, and the seeds of its calls, follow from its coordinates alone."""

    prompt: Prompt
    coordinates: tuple[int | str, ...]  # the last is its index in the group

    def play(self, stage: EpisodeSettings) -> Episode:
        return Episode(stage, self.prompt, noise_key(*self.coordinates[:-1]), noise_key(*self.coordinates))

    def request(self, play: Episode) -> Request:
        key = noise_key(*self.coordinates, *([play.turns] if play.turns else []))
        return Request([*play.completion.token_ids], play.room, key)


class EpisodeRunner:
    """Stands in for a sampler, with whole episodes as its completions. One thread uses it at a time.

    Tools run while other turns are sampled. Unless it `overlaps`, the next turns wait for all of both
    and then start together, so that what is decoded together never depends on how long a tool took.
    """

    def __init__(self, stage: EpisodeSettings, sampler: StreamingSampler, *, overlaps: bool) -> None:
        self._stage, self._sampler, self._overlaps = stage, sampler, overlaps
        self._threads = ThreadPoolExecutor(stage.max_concurrency, "syncline_tools")
        self._waiting: dict[Hashable, EpisodeRequest] = {}  # for an environment
        self._playing: dict[
            Hashable, tuple[EpisodeRequest, Episode]
        ] = {}  # each is either acting or being sampled
        self._acting: dict[Hashable, Future[bool]] = {}

    def advance(self, requests: Mapping[Hashable, Any], sampling: Sampling, passes: int) -> Advance:
        """`requests` are Openings."""
        self._waiting |= requests
        finished, turns = self._collect()
        if turns or self._being_sampled():
            advance = self._sampler.advance(turns, sampling, passes)
            for ticket, turn in advance.finished.items():
                self._act(ticket, self._playing[ticket][1].hear, turn)
            if not advance.unfinished:  # the caller asks again for those whose answers were lost
                for ticket in self._being_sampled():
                    self._playing.pop(ticket)[1].close()
        return Advance(finished, len(self._waiting) + len(self._playing))

    def clear(self) -> None:
        """Gives up the unfinished episodes."""
        for ticket, (_, play) in self._playing.items():
            if acting := self._acting.get(ticket):
                acting.cancel()
                acting.add_done_callback(lambda _, play=play: play.close())  # type: ignore[misc]
            else:
                play.close()
        self._waiting, self._playing, self._acting = {}, {}, {}

    def close(self) -> None:
        self.clear()
        self._threads.shutdown(wait=False)

    def _being_sampled(self) -> list[Hashable]:
        return [ticket for ticket in self._playing if ticket not in self._acting]

    def _act(self, ticket: Hashable, method: Callable[..., bool], *arguments: Completion) -> None:
        self._acting[ticket] = self._threads.submit(method, *arguments)

    def _collect(self) -> tuple[dict[Hashable, Completion], dict[Hashable, Request]]:
        """The episodes that have ended, and the requests of those that are ready for their next turn."""
        is_sampling = bool(self._being_sampled())
        if is_sampling and not self._overlaps:
            return {}, {}
        stage = self._stage
        room = stage.max_concurrency - len(self._playing) if stage.has_environment else None
        for ticket in list(islice(self._waiting, room)):
            opening = self._waiting.pop(ticket)
            self._playing[ticket] = opening, opening.play(stage)
            self._act(ticket, self._playing[ticket][1].begin)
        if not self._overlaps:
            if wait(self._acting.values(), _WAIT_S).not_done:
                return {}, {}
        elif not is_sampling:
            wait(self._acting.values(), _WAIT_S, FIRST_COMPLETED)
        finished, turns = {}, {}
        for ticket, (opening, play) in list(self._playing.items()):
            if ticket in self._acting and self._acting[ticket].done():
                if self._acting.pop(ticket).result():
                    turns[ticket] = opening.request(play)
                else:
                    finished[ticket] = self._playing.pop(ticket)[1].completion
        return finished, turns


@dataclass(frozen=True)
class Whole:
    """Samples each set of turns to its end, apart from the training run's unfinished ones."""

    generate: Callable[[list[Request], Sampling], list[Completion]]

    def advance(self, requests: Mapping[Hashable, Request], sampling: Sampling, passes: int) -> Advance:
        return Advance(dict(zip(requests, self.generate(list(requests.values()), sampling), strict=True)), 0)
