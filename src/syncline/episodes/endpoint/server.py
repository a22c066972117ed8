"""The HTTP server, on aiohttp and in a thread of its own: routes, keys, limits, and whether a reply arrived."""

import asyncio
import hashlib
import ipaddress
import json
import logging
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from aiohttp import hdrs, web
from pydantic_core import from_json

from syncline.episodes.endpoint.callers import Attempt, Caller
from syncline.episodes.endpoint.completions import ChatBody, TextBody
from syncline.episodes.endpoint.question import ApiError, Body, Json
from syncline.episodes.endpoint.queue import cancel_all
from syncline.episodes.endpoint.responses import ResponsesBody
from syncline.episodes.parsing import Turn

logger = logging.getLogger(__name__)

T = TypeVar("T")

MOST_BODY_BYTES = 16 * 2**20  # besides its pictures. Parsed, JSON may take thirty times its size
MOST_BYTES_WITH_PICTURES = 96 * 2**20  # enough for the largest one, in base64
_DATA_URL = re.compile(rb'"data:[^"]{1024,}+')
_BACKLOG = 4096  # agents start together
_APIS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": TextBody,
    "/v1/responses": ResponsesBody,
}
_MODELS = "/v1/models"
_STREAM = {hdrs.CONTENT_TYPE: "text/event-stream; charset=utf-8", hdrs.CACHE_CONTROL: "no-cache"}


class _Connections(web.Server):
    """A socket that is closed with data unread is reset, which tells that its last reply was not read."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.if_unread: dict[object, Callable[[], None]] = {}  # by connection

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        if (lose := self.if_unread.pop(handler, None)) and exc is not None:
            lose()
        super().connection_lost(handler, exc)


def listen(host: str, port: int) -> socket.socket:
    """Raises OSError."""
    family, *_, address = min(
        socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda each: each[0]
    )
    return socket.create_server(address[:2], family=family, backlog=_BACKLOG)


def local_host(listening: socket.socket) -> str:
    """At which this machine reaches it."""
    host = listening.getsockname()[0]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


class Endpoint:
    """Serves on a socket that listens. `find` gives the caller that a key opens, or None.

    `is_keyless` says that any key will do. It then refuses what a web page may have had a browser send.
    """

    def __init__(
        self, listening: socket.socket, find: Callable[[str], Caller | None], *, is_keyless: bool = False
    ) -> None:
        self._find, self._is_keyless, self._started = find, is_keyless, int(time.time())
        host, port = local_host(listening), listening.getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="syncline_endpoint", daemon=True)
        self._thread.start()
        self.start(self._open(listening)).result()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """On the endpoint's loop, from any other thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        self.start(self._close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _open(self, listening: socket.socket) -> None:
        # A compressed body could be any size.
        self._connections = _Connections(
            self._handle, handler_cancellation=True, access_log=None, auto_decompress=False
        )
        self._runner = web.ServerRunner(self._connections, shutdown_timeout=1)
        await self._runner.setup()
        await web.SockSite(self._runner, listening, backlog=_BACKLOG).start()

    async def _close(self) -> None:
        await cancel_all([task for task in asyncio.all_tasks() if task is not asyncio.current_task()])
        await self._runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._connections.if_unread.pop(request.protocol, None)
        stream = web.StreamResponse(headers=_STREAM)
        try:
            return await self._route(request, stream)
        except ApiError as error:
            fault = error
        except ConnectionError:
            return stream
        except Exception as error:
            logger.exception("The endpoint failed on a request to %s.", request.path)
            fault = ApiError(f"The endpoint failed on this request: {error!r:.500}", status=500)
        if stream.prepared:
            await stream.write_eof(_event(fault.body))
            return stream
        advice = {"Retry-After": "1"} if fault.status == 429 else {"x-should-retry": "false"}
        return web.json_response(fault.body, status=fault.status, headers=advice)

    async def _route(self, request: web.BaseRequest, stream: web.StreamResponse) -> web.StreamResponse:
        key = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")[2].strip()
        if (caller := self._find(key)) is None:
            message = (
                "The API key is wrong, or its episode has ended. Send it as `Authorization: Bearer KEY`."
            )
            raise ApiError(message, code="invalid_api_key", status=401)
        if self._is_keyless and not _is_from_a_local_program(request):
            raise ApiError("A web page, or another host name, needs a key. Set SYNCLINE_API_KEY.", status=403)
        path = request.path.rstrip("/")
        if request.method == "GET" and (path + "/").startswith(_MODELS + "/"):
            return web.json_response(self._models(caller, path.removeprefix(_MODELS)[1:]))
        if request.method != "POST" or path not in _APIS:
            routes = ", ".join([*(f"POST {each}" for each in _APIS), f"GET {_MODELS}"])
            raise ApiError(f"There is no such route. Use {routes}.", status=405 if path in _APIS else 404)
        limit = MOST_BYTES_WITH_PICTURES if caller.model.sees else MOST_BODY_BYTES
        if hdrs.EXPECT in request.headers and request.transport and (request.content_length or 0) <= limit:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        data = await _read(request, limit)
        try:
            body = _APIS[path].read(from_json(data, allow_inf_nan=False))
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from None
        task, is_retry = asyncio.current_task(), request.headers.get("x-stainless-retry-count", "0") != "0"
        assert task is not None
        attempt = Attempt(hashlib.blake2b(path.encode() + data).digest(), task, key, is_retry)
        try:
            return await self._answer(request, stream, caller, body, attempt)
        except BaseException:
            caller.lose(attempt)
            raise

    async def _answer(
        self,
        request: web.BaseRequest,
        stream: web.StreamResponse,
        caller: Caller,
        body: Body,
        attempt: Attempt,
    ) -> web.StreamResponse:
        head = {"id": uuid.uuid4().hex, "created": int(time.time()), "model": body.model or caller.model.name}
        sent: dict[int, Turn] = {}

        async def send_early(index: int, so_far: Turn) -> None:
            more = so_far.beyond(sent.get(index))
            if (more.content or more.reasoning) and (
                event := body.early_event(head, index, more, index not in sent)
            ):
                sent[index] = so_far
                await stream.prepare(request)
                await stream.write(_event(event))

        choices = await caller.answer(body.question(), attempt, send_early if body.stream else None)
        if request.transport is None or request.transport.is_closing():
            raise ConnectionResetError
        self._connections.if_unread[request.protocol] = partial(caller.lose, attempt)
        if not body.stream:
            return web.Response(body=_dumps(body.response(head, choices)), content_type="application/json")
        rest = b"".join(map(_event, body.events(head, choices, sent)))
        if not stream.prepared:
            return web.Response(body=rest, headers=_STREAM)
        await stream.write_eof(rest)
        return stream

    def _models(self, caller: Caller, name: str) -> Json:
        """Any name is the one model's."""
        model = caller.model
        found = {
            "id": name or model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "syncline",
        }
        found["max_model_len"] = model.max_length
        return found if name else {"object": "list", "data": [found]}


def _is_from_a_local_program(request: web.BaseRequest) -> bool:
    with suppress(ValueError):  # its Host is no address
        return hdrs.ORIGIN not in request.headers and is_loopback(request.url.host)
    return False


async def _read(request: web.BaseRequest, limit: int) -> bytes:
    with suppress(web.HTTPRequestEntityTooLarge):
        if (request.content_length or 0) <= limit:
            data = await request.clone(client_max_size=limit + 1).read()
            pictures = (found.end() - found.start() for found in _DATA_URL.finditer(data))
            if (excess := len(data) - MOST_BODY_BYTES) <= 0 or excess <= sum(pictures):
                return data
    more = f", or over {limit >> 20} MiB with its pictures" * (limit > MOST_BODY_BYTES)
    raise ApiError(f"The body is over {MOST_BODY_BYTES >> 20} MiB{more}, the limit. Send less.", status=413)


def _dumps(value: Json) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()  # in ASCII: some clients split lines at U+2028


def _event(event: Json | str) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return name.encode() + b"data: " + _dumps(event) + b"\n\n"
