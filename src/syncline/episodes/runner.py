"""Runs episodes on any sampler, to which each turn is one more request."""

from collections.abc import Callable, Collection, Hashable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from syncline.episodes.episode import Episode, EpisodeSettings
from syncline.samples import Completion, Prompt
from syncline.sampling import Request, Sampler, Sampling, noise_key

_WAIT_S = 0.05  # a publish waits for the poll to end


@dataclass(frozen=True)
class EpisodeRequest:
    """An episode to run. Its noise, and the seeds of its calls, follow from its coordinates alone."""

    prompt: Prompt
    coordinates: tuple[int | str, ...]  # the last is its index in the group
    sampling: Sampling


@dataclass
class _Running:
    request: EpisodeRequest
    episode: Episode
    acting: Future[bool] | None  # its tools or environment at work; None while the model takes a turn

    def next_turn(self, session: Hashable) -> Request:
        episode = self.episode
        key = noise_key(*self.request.coordinates, *([len(episode.turns)] if episode.turns else []))
        known = episode.turns[-1].computed_tokens if episode.turns else 0
        sampling = self.request.sampling
        return Request([*episode.token_ids], episode.room, key, sampling, session, known, episode.pictures)

    def close(self) -> None:
        if self.acting is None:
            self.episode.close()
        else:
            self.acting.cancel()
            self.acting.add_done_callback(lambda _: self.episode.close())


class EpisodeRunner:
    """A `SamplerOf[EpisodeRequest]`: its completions are whole episodes. An episode's request id is also that of
    its turns, and their session key.

    Tools run while other turns are sampled. Unless it `overlaps`, the next turns wait for all of both
    and then start together, so that what is decoded together never depends on how long a tool took.
    """

    def __init__(self, settings: EpisodeSettings, sampler: Sampler, *, overlaps: bool) -> None:
        self._settings, self._sampler, self._overlaps = settings, sampler, overlaps
        self._threads = ThreadPoolExecutor(settings.max_concurrency, "syncline_tools")
        self._waiting: dict[Hashable, EpisodeRequest] = {}  # for an environment
        self._running: dict[Hashable, _Running] = {}
        self._ended: list[Hashable] = []  # they keep their sessions and places until the next turns start

    def submit(self, requests: Mapping[Hashable, EpisodeRequest]) -> None:
        self._waiting |= requests

    def poll(self, request_ids: Collection[Hashable], passes: int) -> dict[Hashable, Completion]:
        running = {each: state for each, state in self._running.items() if each in request_ids}
        if self._overlaps or all(state.acting for state in running.values()):
            running |= self._start(request_ids, len(running) + len(self._ended))
            finished = self._collect(running)
        else:
            finished = self._take_ended(running)  # to be scored while the others finish their turns
        if in_turn := {each for each, state in running.items() if state.acting is None}:
            # A poll may wait long, while ended episodes could be scored and their environments used again.
            for request_id, turn in self._sampler.poll(in_turn, 0 if finished else passes).items():
                state = running[request_id]
                state.acting = self._act(state.episode.add_turn, turn)
        return finished

    def cancel(self, request_ids: Collection[Hashable]) -> None:
        for request_id in request_ids:
            self._waiting.pop(request_id, None)
            if state := self._running.pop(request_id, None):
                state.close()
        self._sampler.cancel(request_ids)
        if not self._running:
            self._end_sessions()

    def wake(self) -> None:
        self._sampler.wake()

    def close(self) -> None:
        self.cancel([*self._waiting, *self._running])
        self._threads.shutdown(wait=False)

    def _act(self, action: Callable[..., bool], *arguments: Completion) -> Future[bool]:
        acting = self._threads.submit(action, *arguments)
        if self._overlaps:  # its next turn needn't wait for another's to end
            acting.add_done_callback(lambda _: self.wake())
        return acting

    def _start(self, request_ids: Collection[Hashable], busy: int) -> dict[Hashable, _Running]:
        """Begins as many waiting episodes as there are environments for."""
        settings, started = self._settings, {}
        room = max(0, settings.max_concurrency - busy) if settings.has_environment else None
        for request_id in [each for each in self._waiting if each in request_ids][:room]:
            request = self._waiting.pop(request_id)
            seeds = noise_key(*request.coordinates[:-1]), noise_key(*request.coordinates)
            episode = Episode(settings, request.prompt, *seeds)
            state = _Running(request, episode, self._act(episode.begin))
            started[request_id] = self._running[request_id] = state
        return started

    def _collect(self, running: Mapping[Hashable, _Running]) -> dict[Hashable, Completion]:
        """Submits the next turn of each episode whose tools have answered, and gives those that have ended."""
        acting = [state.acting for state in running.values() if state.acting]
        if not self._overlaps:
            if wait(acting, _WAIT_S).not_done:
                return {}
        elif len(acting) == len(running):
            wait(acting, _WAIT_S, FIRST_COMPLETED)
        done = {each: state for each, state in running.items() if state.acting and state.acting.done()}
        finished, turns = self._take_ended(done), {}
        for request_id, state in done.items():
            if request_id not in finished:
                state.acting, turns[request_id] = None, state.next_turn(request_id)
        self._end_sessions()
        self._sampler.submit(turns)
        return finished

    def _take_ended(self, running: Mapping[Hashable, _Running]) -> dict[Hashable, Completion]:
        ended = [
            each
            for each, state in running.items()
            if state.acting and state.acting.done() and not state.acting.result()
        ]
        self._ended += ended
        return {each: self._running.pop(each).episode.completion() for each in ended}

    def _end_sessions(self) -> None:
        if self._ended:
            self._sampler.cancel(self._ended)
            self._ended = []
