"""What holds the user's tools and one environment, in a pool's process."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from syncline.config.secrets import scrub_keys
from syncline.episodes.content import MAX_CHARACTERS, Content, as_content, has_parts
from syncline.episodes.function import Description, Tool
from syncline.errors import InputError
from syncline.processes.inspection import Parameters
from syncline.processes.user_code import ending_forks, explain, find_function, loading, seed_globals
from syncline.processes.values import encodable, measure, shown

Source = str | Callable[..., Any]

_HOOKS = ("reset", "get_reply", "get_reward")
_MAX_ATTRIBUTES_CHARACTERS = 2**24  # of all together. They are copied for every episode


@dataclass(frozen=True)
class Sources:
    tools: tuple[Source, ...]
    environment_factory: Source | None


@dataclass(frozen=True)
class Contents:
    """What loading found."""

    tools: list[Description]
    environment: str | None  # its class's name
    hooks: frozenset[str]


class ToolHost:
    def __init__(self, sources: Sources, parent: Connection) -> None:
        self._sources = sources
        self._loop = asyncio.new_event_loop()  # one for the whole run, since clients bind themselves to it
        asyncio.set_event_loop(self._loop)
        self._tools: dict[str, Tool] = {}
        self._environment: Any = None

    def seeded(self, method: str, seed: int, *arguments: Any) -> Any:
        """Calls another method."""
        seed_globals(seed)
        return getattr(self, method)(*arguments)

    def load(self) -> Contents:
        sources = self._sources
        with loading():
            for index, source in enumerate(sources.tools):
                with blaming(f"episodes.tools[{index}]", source):
                    self._add(Tool(find_function(source)))
            if sources.environment_factory is not None:
                with blaming("episodes.environment_factory", sources.environment_factory):
                    self._adopt(find_function(sources.environment_factory)())
        return Contents(
            [tool.description for tool in self._tools.values()],
            None if self._environment is None else type(self._environment).__name__,
            frozenset(hook for hook in _HOOKS if callable(getattr(self._environment, hook, None))),
        )

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[bool, Content]:
        """Whether the tool worked, and its output or its error."""
        try:
            if name not in self._tools:
                raise InputError(f"There is no tool {name}. Use one of: {', '.join(self._tools)}.")
            return True, as_content(self._run(self._tools[name].call, arguments), name)
        except BaseException as error:  # sys.exit() in a tool is a mistake like any other
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            text = f"{kind}{error}".removesuffix(": ")[: 2 * MAX_CHARACTERS]
            return False, encodable(scrub_keys(text)[:MAX_CHARACTERS])  # a cut key isn't recognised

    def reset(self, row: dict[str, Any]) -> Content | None:
        reset = self._environment.reset
        return _said(self._run(partial(reset, **Parameters.of(reset).taken(row))))

    def get_reply(self, text: str) -> Content | None:
        return _said(self._run(self._environment.get_reply, text))

    def get_reward(self) -> float | None:
        return as_reward(self._run(self._environment.get_reward))

    def attributes(self) -> dict[str, Any]:
        """The environment's public attributes that are plain data."""
        found, room = {}, _MAX_ATTRIBUTES_CHARACTERS
        for name in [name for name in dir(self._environment) if not name.startswith("_")]:
            with contextlib.suppress(Exception):
                value = getattr(self._environment, name)
                if (left := room - measure(value, room, _refuse)) >= 0:
                    found[name] = _plain(value)
                room = left
            if room < 0:
                raise InputError(
                    f'with "{name}", its public attributes hold more than {_MAX_ATTRIBUTES_CHARACTERS:,} '
                    f'characters, which is the limit. If no reward reads it, call it "_{name}".'
                )
        return found

    def _adopt(self, environment: Any) -> None:
        if not callable(getattr(environment, "reset", None)):
            raise InputError(f"{type(environment).__name__} has no method reset(self, **row). Add one.")
        self._environment = environment
        for name, _ in inspect.getmembers(type(environment), inspect.isfunction):
            if not name.startswith("_") and name not in _HOOKS:
                self._add(Tool(getattr(environment, name)))

    def _add(self, tool: Tool) -> None:
        if tool.name in self._tools:
            raise InputError(f"two tools are called {tool.name}. Rename one.")
        self._tools[tool.name] = tool

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with ending_forks():
            returned = function(*arguments)
            return self._loop.run_until_complete(returned) if inspect.isawaitable(returned) else returned


def as_reward(returned: Any) -> float | None:
    if returned is not None and not hasattr(returned, "__float__"):
        raise InputError(f"it returned {shown(returned)}. Return a number, or None.")
    return None if returned is None else float(returned)


@contextlib.contextmanager
def blaming(key: str, source: Source) -> Any:
    try:
        yield
    except BaseException as error:
        while isinstance(source, partial):
            source = source.func
        raise InputError(f'{key}, "{getattr(source, "__name__", source)}": {explain(error)}') from None


def _said(returned: Any) -> Content | None:
    if returned is not None and not isinstance(returned, str) and not has_parts(returned):
        raise InputError(f"it returned {shown(returned)}. Return text, a picture, a list of those, or None.")
    return None if returned is None else as_content(returned, "it")


def _refuse(value: Any) -> int:
    raise TypeError(f"{type(value).__name__} is not plain data")


def _plain(value: Any) -> Any:
    """A copy that the parent can unpickle without the user's modules, and a checkpoint can hold."""
    if isinstance(value, Mapping):
        return {key if type(key) in (int, float) else str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return _plain(value.tolist())  # of numpy or torch; anything else raises, and is left out
