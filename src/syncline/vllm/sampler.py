"""Sampling from vLLM servers: one request for each completion, with token ids in and out."""

import asyncio
import io
import resource
import threading
import uuid
from base64 import b64decode
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import numpy as np

from syncline.errors import InputError, RunError
from syncline.models.sizes import expert_count, expert_layers
from syncline.replay import Replay, expert_dtype, kept_set
from syncline.samples import Completion
from syncline.sampling import Request, Router
from syncline.vllm.launch import open_servers
from syncline.vllm.server import Refusal, Server
from syncline.vllm.settings import VllmSettings
from syncline.vllm.support import PROCESSED, read_settings, refused_report, without_reports

T = TypeVar("T")

_GENERATE = "/inference/v1/generate"
_MAX_IN_FLIGHT = 1024  # on one replica: as many as vLLM decodes at once on a large GPU
_SPARE_FILES = 256
_PASS_S = 0.02
_ATTEMPTS = 3
_NOT_FINITE = -9999.0  # what vLLM sends for NaN and -inf
_ADVICE = {
    HTTPStatus.NOT_FOUND: "Start it with --enable-scale-out.",
    HTTPStatus.UNAUTHORIZED: "Put its key in VLLM_API_KEY.",
}


class Replica:
    """One server, and the translation between its API and requests and completions."""

    def __init__(self, server: Server, settings: VllmSettings, connections: int) -> None:
        self.server, self.settings = server, read_settings(server, settings)
        self._end_token_ids = sorted(settings.sampler.end_token_ids)
        model = settings.sampler.spec.config
        self._vocab_size, self._expert_layers = model.vocab_size, expert_layers(model)
        self._expert_dtype = expert_dtype(expert_count(model))
        # A server that was restarted, or that another run has synced, doesn't label its tokens with this.
        self._tag = f"syncline-{uuid.uuid4().hex}-"
        self._connections = asyncio.Semaphore(connections)

    def label(self, version: int) -> str:
        return f"{self._tag}{version}"

    def submit(self, request: Request) -> Future[Completion]:
        if (length := len(request.prompt_ids) + request.max_new_tokens) > self.settings.max_length:
            raise InputError(
                f"{self.server.name} takes {self.settings.max_length} tokens, but one prompt and its completion "
                f"may need {length}. Raise its --max-model-len, or set data.max_length={self.settings.max_length}."
            )
        return self.server.start(self._sample(request))

    async def _sample(self, request: Request) -> Completion:
        body = {"token_ids": request.prompt_ids, "sampling_params": self._parameters(request)}
        for _ in range(_ATTEMPTS):
            try:
                async with self._connections:
                    choice = (await self.server.request(_GENERATE, body))["choices"][0]
                if choice["finish_reason"] in ("stop", "length"):
                    return self._completion(choice, request)
            except Refusal as error:
                if error.status in _ADVICE:
                    raise InputError(f"{error} {_ADVICE[HTTPStatus(error.status)]}") from error
                raise
            except (LookupError, TypeError, ValueError) as error:
                raise RunError(f"{self.server.name} doesn't answer as vLLM 0.33 does ({error!r}).") from error
        raise self.server.lose(f"broke off a completion ({choice['finish_reason']}), {_ATTEMPTS} times")

    def _parameters(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        temperature, top_k = sampling.temperature, sampling.top_k
        if self.settings.reports_kept:  # it then takes neither as 0
            temperature, top_k = (temperature, top_k or self._vocab_size) if temperature else (1.0, 1)
        return {
            "n": 1,  # with more, the samples' seeds are consecutive
            "seed": request.noise_key >> 1,  # a signed 64-bit number
            "max_tokens": request.max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": sampling.top_p,
            "logprobs": 0,
            "flat_logprobs": True,  # or it keeps objects for each token, and stalls in collecting them
            "ignore_eos": True,  # the server's idea of the end tokens gives way to ours
            "stop_token_ids": self._end_token_ids,
            "stop": list(sampling.stop),
            "detokenize": bool(sampling.stop),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            **(
                {"routed_experts_prompt_start": request.experts_from} if self.settings.reports_experts else {}
            ),
        }

    def _completion(self, choice: dict[str, Any], request: Request) -> Completion:
        token_ids, versions, sampling = choice["token_ids"], [], request.sampling
        for span in choice["weight_versions"]:
            if not span["version"].startswith(self._tag):
                raise self.server.lose(
                    f"sampled from weights labelled {span['version']!r}: it was restarted, or another run uses it"
                )
            versions += [int(span["version"].removeprefix(self._tag))] * (span["end"] - span["start"])
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"][: len(token_ids)]]
        if not 0 < len(token_ids) == len(logprobs) == len(versions):
            raise ValueError(
                f"{len(token_ids)} tokens, {len(logprobs)} log-probs and {len(versions)} versions"
            )
        if min(logprobs) <= _NOT_FINITE:
            raise RunError(
                f"The logits of {self.server.name} are not finite with the weights of version {versions[-1]}. If "
                "training made them so, lower optimizer.learning_rate; at version 0, check the model's files."
            )
        # vLLM gives no entropies. For a token drawn from the whole distribution, -log p is a fair estimate.
        is_scaled = sampling.temperature == 1 or self.settings.logprob_mode == PROCESSED
        is_fair = is_scaled and sampling.temperature > 0 and not sampling.cuts
        entropies = np.negative(logprobs if is_fair else [])
        return Completion(
            token_ids,
            np.array(logprobs),
            entropies,
            np.array(versions),
            choice["finish_reason"],
            replay=self._replay(choice, request) or None,
        )

    def _replay(self, choice: dict[str, Any], request: Request) -> Replay:
        count, sampling = len(choice["token_ids"]), request.sampling
        kept: tuple[bytes, ...] = ()
        if sampling.reports_kept and self.settings.reports_kept:
            kept = tuple(map(kept_set, choice["sampling_mask"][:count]))
            if len(kept) < count:
                raise ValueError(f"{count} tokens, and {len(kept)} sets of kept tokens")
        if not (sampling.reports_experts and self.settings.reports_experts):
            return Replay(kept)
        # It has a row for every token but the last, and a column for every layer.
        rows, of_prompt = (
            np.load(io.BytesIO(b64decode(choice["routed_experts"]))),
            len(request.prompt_ids) - request.experts_from,
        )
        if len(rows) < (computed := of_prompt + count - 1):
            raise ValueError(f"{computed} tokens were computed, and {len(rows)} have experts")
        parts = (part for part in (rows[:of_prompt], rows[of_prompt:computed]) if len(part))
        return Replay(kept, tuple(part[:, self._expert_layers].astype(self._expert_dtype) for part in parts))


class VllmSampler:
    """A `Sampler`. The servers decode on their own, between calls too."""

    def __init__(self, settings: VllmSettings) -> None:
        self._settings = settings
        self._calls: dict[Hashable, tuple[Server, Future[Completion]]] = {}  # by request id
        self._answered: set[Hashable] = set()
        self._changed, self._is_woken = threading.Condition(), False
        self._refused: list[str] = []  # reports, which later starts don't ask for
        self._start(is_restart=False)
        self._router = Router(len(self.replicas))

    def restart(self, settings: VllmSettings) -> None:
        """As with any group of ranks, one lost replica ends them all. They are left in need of a sync."""
        self.close()
        self._settings = settings
        self._start(is_restart=True)

    def close(self) -> None:
        self._stack.close()

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        """A session's turns go to one server, whose prefix cache has the earlier ones."""
        for (request_id, request), index in zip(requests.items(), self._router.route(requests), strict=True):
            future = self.replicas[index].submit(request)
            self._calls[request_id] = self.replicas[index].server, future
            future.add_done_callback(partial(self._note_answer, request_id))

    def poll(self, request_ids: Collection[Hashable], passes: int) -> dict[Hashable, Completion]:
        """Returns once one of these has finished, or after about as long as `passes` would take."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._is_woken or any(each in request_ids for each in self._answered),
                passes * _PASS_S,
            )
            ready, self._is_woken = [each for each in self._answered if each in request_ids], False
        finished = {each: Server.result(*self._calls[each]) for each in ready}
        self._router.finish(finished)
        self._drop(finished)
        return finished

    def cancel(self, request_ids: Collection[Hashable]) -> None:
        self._router.cancel(request_ids)
        self._drop(request_ids)

    def wake(self) -> None:
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    def _drop(self, request_ids: Collection[Hashable]) -> None:
        with self._changed:
            for request_id in request_ids:
                self._answered.discard(request_id)
                if call := self._calls.pop(request_id, None):
                    call[1].cancel()

    def _note_answer(self, request_id: Hashable, future: Future[Completion]) -> None:
        with self._changed:
            if future in self._calls.get(request_id, ()):
                self._answered.add(request_id)
                self._changed.notify()

    def _start(self, is_restart: bool) -> None:
        while report := self._try_to_start(without_reports(self._settings, self._refused), is_restart):
            self._refused.append(report)

    def _try_to_start(self, settings: VllmSettings, is_restart: bool) -> str | None:
        """Gives the report to do without, if the servers refuse one."""
        with ExitStack() as stack:
            servers = open_servers(settings, stack)
            connections = _connections_each(len(servers))
            try:
                for server in servers:
                    server.wait_until_up(is_restart)
            except InputError:
                if report := refused_report(servers, settings):
                    return report
                raise
            self.replicas: list[Replica] = on_each(
                servers, lambda server: Replica(server, settings, connections)
            )
            self._stack: ExitStack = stack.pop_all()
        return None


def on_each(items: Sequence[Any], action: Callable[[Any], T]) -> list[T]:
    """At once. The first error doesn't wait for the others, whose calls end when their servers are closed."""
    pool = ThreadPoolExecutor(len(items), "syncline_vllm")
    try:
        futures = [pool.submit(action, item) for item in items]
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False)


def _connections_each(replicas: int) -> int:
    """Each request in flight holds a socket, and the usual limit on open files is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = replicas * _MAX_IN_FLIGHT + _SPARE_FILES
    if 0 <= soft < wanted:
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return _MAX_IN_FLIGHT if soft < 0 else max(1, min(_MAX_IN_FLIGHT, (soft - _SPARE_FILES) // replicas))
