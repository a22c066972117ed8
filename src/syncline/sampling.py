"""The interface of every sampler: requests go in by `submit`, and their completions come out of `poll`."""

import hashlib
import heapq
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from syncline.errors import WorkerLost
from syncline.placeholders import Pictures
from syncline.samples import Completion
from syncline.stopping import raise_if_overdue

R_contra = TypeVar("R_contra", contravariant=True)

_PASSES = 16  # between two looks at a request to stop
_calls = itertools.count()
NOISE_STRIDE = 0x9E3779B97F4A7C15  # from one token's noise to the next's


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    # What a completion's `replay` is to have. With the kept tokens, its log-probs are normalised over those.
    reports_kept: bool = False
    reports_experts: bool = False

    @property
    def cuts(self) -> bool:
        """Whether it draws from only some tokens."""
        return bool(self.temperature and (self.top_k or self.top_p < 1))


@dataclass(frozen=True)
class Request:
    """One completion to sample.

    Requests with one `session` key are turns of a conversation. They go to one replica, which keeps what it
    computed for the last of them, and uses as much of that as the next prompt begins with. That changes no result
    but for rounding. The session lasts until its key is cancelled.
    """

    prompt_ids: list[int]
    max_new_tokens: int
    noise_key: int
    sampling: Sampling = Sampling()
    session: Hashable | None = None
    experts_from: int = 0  # the position from which they are reported. An earlier turn has those before it
    pictures: Pictures = ()  # of the prompt


class SamplerLost(WorkerLost):
    """A sampler with ranks or servers of its own was lost, and the trainer was not."""


class SamplerOf(Protocol[R_contra]):
    """Turns requests into completions. One thread at a time may call it, and several callers may take turns."""

    def submit(self, requests: Mapping[Hashable, R_contra]) -> None:
        """Queues requests, by ids that the caller chooses: strings, numbers or tuples that are not in use."""

    def poll(self, request_ids: Collection[Hashable], passes: int) -> dict[Hashable, Completion]:
        """Works on these requests for about `passes` forward passes, and gives the completions that are ready.

        A sampler that decodes on its own goes on between polls, and waits about that long for a first completion.
        Each is given once. Other requests are kept for whoever polls them, and may stand still meanwhile.
        """

    def cancel(self, request_ids: Collection[Hashable]) -> None:
        """Drops the requests and ends the sessions of these keys, and frees what they hold. Others are ignored."""

    def wake(self) -> None:
        """Ends the wait of the poll under way, or else of the next. Any thread may call this at any time."""


Sampler = SamplerOf[Request]


class Router:
    """Chooses replicas, so that each has as many sessions and other unfinished requests as the rest."""

    def __init__(self, replicas: int) -> None:
        self._loads = [0] * replicas
        self.sessions: dict[Hashable, int] = {}  # the replica of each
        self._requests: dict[Hashable, int] = {}  # and of those with no session

    def route(self, requests: Mapping[Hashable, Request]) -> list[int]:
        """A replica for each. Newcomers are dealt in stretches, which keeps those that share a prompt together."""
        places = [
            (self._requests, key) if each.session is None else (self.sessions, each.session)
            for key, each in requests.items()
        ]
        new = {(id(table), key): (table, key) for table, key in places if key not in table}
        for (table, key), replica in zip(new.values(), sorted(self._idlest(len(new))), strict=True):
            table[key] = replica
        return [table[key] for table, key in places]

    def finish(self, request_ids: Collection[Hashable]) -> None:
        self._drop(self._requests, request_ids)

    def cancel(self, keys: Collection[Hashable]) -> None:
        self._drop(self._requests, keys)
        self._drop(self.sessions, keys)

    def _idlest(self, count: int) -> list[int]:
        """Adds one to the least load, that many times, and gives the replicas."""
        levels = (zip(itertools.count(load), itertools.repeat(i)) for i, load in enumerate(self._loads))
        chosen = [replica for _, replica in itertools.islice(heapq.merge(*levels), count)]
        for replica in chosen:
            self._loads[replica] += 1
        return chosen

    def _drop(self, table: dict[Hashable, int], keys: Collection[Hashable]) -> None:
        for key in keys:
            if key in table:
                self._loads[table.pop(key)] -= 1


def noise_key(*coordinates: int | str) -> int:
    """A sample's 64-bit key, from whatever names it: (seed, purpose, draw, sample)."""
    return int.from_bytes(hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest(), "little")


def noise_key_after(key: int, tokens: int) -> int:
    """For a request that goes on from that many tokens of one with this key, as if it had never ended."""
    return (key + tokens * NOISE_STRIDE) % 2**64


def generate(sampler: SamplerOf[R_contra], requests: Sequence[R_contra]) -> list[Completion]:
    """Samples these to their ends. An error, or a stop that has waited long enough, cancels the rest."""
    call = next(_calls)
    unfinished: dict[Hashable, R_contra] = {("generate", call, i): each for i, each in enumerate(requests)}
    request_ids, finished = list(unfinished), {}
    try:
        sampler.submit(unfinished)
        while unfinished:
            for request_id, completion in sampler.poll(unfinished, _PASSES).items():
                finished[request_id] = completion
                del unfinished[request_id]
            if unfinished:
                raise_if_overdue()
    except BaseException:
        sampler.cancel(unfinished)
        raise
    return [finished[request_id] for request_id in request_ids]
