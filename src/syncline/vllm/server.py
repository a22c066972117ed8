"""One vLLM server, as the controller sees it: calls, retries, and the watch that notices its loss."""

import asyncio
import json
import logging
import os
import re
import ssl
import threading
import time
from collections.abc import Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from syncline.config.secrets import scrub
from syncline.errors import InputError, RunError
from syncline.processes.command import Command
from syncline.processes.tree import how_it_ended
from syncline.sampling import SamplerLost

logger = logging.getLogger(__name__)
T = TypeVar("T")

_TICK_S = 0.25
_HEALTH_TIMEOUT_S = 5.0
_RETRY_DELAYS_S = (0.25, 1.0)
_REMINDER_S = 600.0
_SHOWN_LINES = 12
_SHOWN_CHARACTERS = 1000
# The second kind is why vLLM refuses its options, which pydantic gives on a line after its own error.
_ERROR = re.compile(r"\b\w*(Error|Exception|error): .*|Value error, .*?(?= \[type=|$)")
_NO_ANSWER = (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError)


class Refusal(RunError):
    """A server that is alive answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One thread makes all of this process's calls."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="syncline_vllm", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_event_loop.cache_clear)


class Server:
    """Any thread may call it. A call takes as long as it needs while the server lives, and ends with it."""

    def __init__(self, address: str | Path, timeout_s: float, process: Command | None = None) -> None:
        """`address` is a URL, or the path of a Unix socket. `process` runs the server, if it is the run's own."""
        self._socket_path = str(address) if isinstance(address, Path) else None
        self._url = urlsplit("http://localhost" if self._socket_path else str(address))
        # A gateway may take a key as part of the path.
        shown = self._socket_path or f"{self._url.scheme}://{self._url.netloc}{'/...' * bool(self._url.path)}"
        self.name = f"vLLM at {shown}"
        self._timeout_s, self._process = timeout_s, process
        self._for_too_long = f"for {timeout_s:g} s (cluster.timeout_s)"
        self._lock = threading.Lock()
        self._loop, self._tls = _event_loop(), ssl.create_default_context()  # the system's certificates
        self.calls: set[Future[Any]] = set()  # those that it owes an answer
        self._ended = threading.Event()
        self._fate = ""
        self._progressed_at = time.monotonic()

    def wait_until_up(self, is_restart: bool) -> None:
        """The run's own server may take as long as it lives. Another must be there, or soon be back."""
        started = reminded = time.monotonic()
        stopped_s = 0.0
        while (status := self._await_health()) != HTTPStatus.OK:
            if self._process is None:
                self._give_up_if_due(status, is_restart, time.monotonic() - started)
            elif (exit_status := self._process.exit_status()) is not None:
                text = f"{self.name} {how_it_ended(exit_status)} while starting.{self._last_words()}"
                if is_restart or exit_status < 0:
                    raise SamplerLost(text)
                raise InputError(f"{text}\nCheck rollout.vllm.executable and rollout.vllm.args.")
            else:
                stopped_s = stopped_s + _TICK_S if self._process.is_stopped() else 0.0
                if stopped_s >= self._timeout_s:
                    raise SamplerLost(f"{self.name} has been stopped {self._for_too_long} while starting.")
                if time.monotonic() - reminded > _REMINDER_S:
                    reminded = time.monotonic()
                    logger.warning("%s is still starting.%s", self.name, self._last_words())
            time.sleep(_TICK_S)
        threading.Thread(target=self._watch, name="syncline_vllm_watch", daemon=True).start()

    def call(self, route: str, body: Any = None, method: str = "POST") -> Any:
        return self.result(self.start(self.request(route, body, method)))

    def start(self, call: Coroutine[Any, Any, T]) -> Future[T]:
        """Runs it in the background. Cancelling the future closes its connection, and vLLM drops the request."""
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        if not self.calls:
            self._progressed_at = time.monotonic()
        self.calls.add(future)
        future.add_done_callback(self.calls.discard)
        if self._ended.is_set():
            future.cancel()
        return future

    def result(self, future: Future[T]) -> T:
        try:
            return future.result()
        except CancelledError:
            raise SamplerLost(self._fate) from None

    async def request(self, route: str, body: Any = None, method: str = "POST") -> Any:
        """Every route that is used can safely be called twice, so a fault that may pass is retried."""
        for delay_s in (*_RETRY_DELAYS_S, None):
            try:
                status, answer = await self._exchange(method, route, body, None)
                if status == HTTPStatus.OK:
                    self._progressed_at = time.monotonic()
                    return json.loads(answer or "null")
                fault = f"answered {route} with status {status} ({self._scrubbed(_reason(answer))[:_SHOWN_CHARACTERS]})"
            except _NO_ANSWER as error:
                status, fault = 0, f"gave no answer to {route} ({self._scrubbed(str(error) or repr(error))})"
            if 0 < status < HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.TOO_MANY_REQUESTS:
                raise Refusal(f"{self.name} {fault}.", status)
            if delay_s is not None:
                await asyncio.sleep(delay_s)
        fault += f", {len(_RETRY_DELAYS_S) + 1} times"
        is_error = status == HTTPStatus.INTERNAL_SERVER_ERROR
        if is_error and await self._health() == HTTPStatus.OK:
            raise Refusal(f"{self.name} {fault}.{self._last_words()}", status)
        raise self.lose(fault)

    def lose(self, what: str) -> SamplerLost:
        """Ends every call, now and later, with the first loss. `what` follows the server's name."""
        with self._lock:
            if not self._ended.is_set():
                self._fate = f"{self.name} {what}.{self._last_words(only_errors=True)}"
                self._ended.set()
        for future in list(self.calls):
            future.cancel()
        return SamplerLost(self._fate)

    def has_said(self, texts: Iterable[str]) -> str | None:
        """The last line of its output that has one of these, from there on."""
        pattern = f"(?:{'|'.join(map(re.escape, texts))}).*?(?= \\[type=|$)"
        found = re.findall(pattern, self._process.output(), re.MULTILINE) if self._process else []
        return scrub(found[-1]) if found else None

    def close(self) -> None:
        self.lose("has been closed")
        if self._process is not None:
            self._process.close()

    def _give_up_if_due(self, status: int | None, is_restart: bool, waited_s: float) -> None:
        if is_restart and waited_s > self._timeout_s:
            raise SamplerLost(f"{self.name} was waited for {self._for_too_long}, and did not come back.")
        if not is_restart and waited_s > sum(_RETRY_DELAYS_S):
            what = "doesn't answer" if status is None else f"answers /health with status {status}"
            raise InputError(
                f"rollout.vllm.urls: {self.name} {what}. Start the server first, and give its address "
                "with no route such as /v1."
            )

    async def _exchange(
        self, method: str, route: str, body: Any, timeout_s: float | None
    ) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"}
        if key := os.getenv("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = httpx.Request(
            method,
            self._url.geturl().rstrip("/") + route,
            content=None if body is None else json.dumps(body),
            headers=headers,
            extensions={"timeout": httpx.Timeout(timeout_s, connect=timeout_s or self._timeout_s).as_dict()},
        )
        # A transport for each call: a shared pool scans all its connections whenever one starts or ends.
        # And no client, which would look for proxies, and log the URL with any key in it.
        async with httpx.AsyncHTTPTransport(self._tls, uds=self._socket_path) as transport:
            response = await transport.handle_async_request(request)
            return response.status_code, await response.aread()

    async def _health(self) -> int | None:
        with suppress(*_NO_ANSWER):
            return (await self._exchange("GET", "/health", None, min(self._timeout_s, _HEALTH_TIMEOUT_S)))[0]
        return None

    def _await_health(self) -> int | None:
        return asyncio.run_coroutine_threadsafe(self._health(), self._loop).result()

    def _watch(self) -> None:
        troubled_s, looked_at = 0.0, time.monotonic()
        while not self._ended.wait(_TICK_S):
            trouble = self._trouble()
            # Capped, so that a job that was suspended as a whole goes on when it is resumed.
            step_s, looked_at = min(time.monotonic() - looked_at, _HEALTH_TIMEOUT_S + 1), time.monotonic()
            troubled_s = troubled_s + step_s if trouble else 0.0
            if troubled_s >= self._timeout_s:
                self.lose(f"{trouble} {self._for_too_long}")
            elif self.calls and looked_at - self._progressed_at > _REMINDER_S:
                self._progressed_at = looked_at
                logger.warning(
                    "No answer for %d minutes from %s, which is alive.", _REMINDER_S // 60, self.name
                )

    def _trouble(self) -> str | None:
        """What is wrong and may pass. What can't pass loses the server."""
        if self._process and (exit_status := self._process.exit_status()) is not None:
            self.lose(how_it_ended(exit_status))
        elif self._process and self._process.is_stopped():  # /health doesn't ask the engine's process
            return "has been stopped"
        elif (status := self._await_health()) == HTTPStatus.SERVICE_UNAVAILABLE:
            self.lose("says that its engine has died")
        elif status != HTTPStatus.OK:
            return "has not answered"
        return None

    def _scrubbed(self, text: str) -> str:
        """An error page may quote the request's path or its key."""
        return scrub(text.replace(self._url.path, "/...") if self._url.path else text)

    def _last_words(self, only_errors: bool = False) -> str:
        """The cause of a fault in one of vLLM's inner processes is far from the end of its output."""
        lines = [*filter(str.strip, self._process.output().splitlines())] if self._process else []
        errors = [found[0] for line in lines if "WARNING" not in line and (found := _ERROR.search(line))]
        shown = list(dict.fromkeys(errors or ([] if only_errors else lines)))[-_SHOWN_LINES:]
        return scrub("\n  ".join([" It said:", *shown])) if shown else ""


def _reason(answer: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(answer)["error"]["message"])
    return answer.decode(errors="replace").strip()
