"""Lets a test and a solution, each in its own process, use one another's functions and objects.

Data is copied, and changes to arguments are copied back. Anything else stays where it is, and the other side gets a
`Proxy`. A proxy is never handed a value to compare itself with or to subtract: that would show the solution what is
expected, and let it answer as it likes.
"""

import io
import marshal
import operator
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from types import CodeType, CoroutineType, FrameType, ModuleType, TracebackType
from typing import Any, NoReturn

from syncline.sandbox.values import CLASSES, Copier, class_named, name_of, plain, refill

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "sub")
_ARITHMETIC = (
    "add",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_CONVERSIONS = (abs, bool, float, format, hash, int, iter, len, next, repr, reversed, round, str, dir)
_OPERATORS = ("call", "contains", "getitem", "setitem", "delitem", "index", "neg", "pos", "invert")
_SPECIAL: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _CONVERSIONS},
    **{name: getattr(operator, f"__{name}__") for name in _OPERATORS},
    **{function.__name__: function for function in (getattr, setattr, delattr)},
    "enter": lambda target: target.__enter__(),
    "instancecheck": lambda target, value: isinstance(value, target),
    "subclasscheck": lambda target, kind: issubclass(kind, target),
}


def run_coroutine(coroutine: Any) -> Any:
    import asyncio  # which few tests need, and is slow to import

    return asyncio.run(coroutine)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **_SPECIAL,
    **{name: getattr(operator, f"__{name}__") for name in (*_COMPARISONS, *_ARITHMETIC)},
    "exit": lambda target, error: target.__exit__(error and type(error), error, None),
    "await": run_coroutine,
    "refill getattr": lambda target, name, value: refill(getattr(target, name), value),
    "refill getitem": lambda target, key, value: refill(target[key], value),
    "plain": lambda target: None if (found := plain(target)) is NotImplemented else found,
}


_MOST_BORROWED = 64  # each is looked at before every message


class _Borrowed:
    """A copy of a container in one of the other side's objects, as in `node.children.append(child)`."""

    def __init__(self, operation: str, place: tuple[Any, ...], copier: Copier) -> None:
        self.operation, self.place, self._copier = operation, place, copier
        self._before = self._contents()

    @property
    def value(self) -> Any:
        return self._copier.containers[0]

    def is_in_use(self) -> bool:
        return sys.getrefcount(self.value) > 2  # the copier's, and this call's

    def has_changed(self) -> bool:
        return self._contents() != self._before

    def _contents(self) -> list[Any]:
        return list(map(self._copier.contents, list(self._copier.containers)))


class Peer:
    """One side's end of the connection. While it waits for a reply, it serves the other's requests."""

    def __init__(self, fd: int, *, is_test: bool) -> None:
        self._reader, self._writer = open(fd, "rb"), open(fd, "wb", closefd=False)  # noqa: SIM115
        self._is_test, self._lock = is_test, threading.RLock()
        self._ours: dict[int, Any] = {}  # what the other side can refer to
        self._theirs: dict[int, Any] = {}  # what stands here for each of its objects
        self._numbers: dict[int, int] = {}  # their number for each of those, by its id
        self._borrowed: deque[_Borrowed] = deque(maxlen=_MOST_BORROWED)

    def serve(self, solution: ModuleType) -> None:
        self.send(self._refer(solution))
        self._await_reply()

    def connect(self) -> Any:
        """The solution's module, or None if it failed to load."""
        return self._resolve(self.receive()) if self._reader.peek(1) else None

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self._give_back()
        copier, is_captured = Copier(self._refer, self._resolve), sys.stdout is not sys.__stdout__
        encoded = (
            [*map(copier.encode, arguments)],
            {key: copier.encode(each) for key, each in keywords.items()},
        )
        sent = list(copier.containers)
        with self._lock:
            self.send((operation, *encoded, is_captured))
            reply = self._await_reply()
        try:
            _, changed, result, has_raised, printed = reply
            for container, contents in zip(sent, changed, strict=True):
                copier.fill(container, contents)
            result = copier.decode(result)
        except Exception:
            self._give_up("The program gave a value that can't be read.")
        if printed:
            sys.stdout.write(printed)
        if not has_raised:
            is_container = copier.containers and copier.containers[0] is result and not sent
            if is_container and f"refill {operation}" in _OPERATIONS:
                self._borrowed.append(_Borrowed(operation, arguments, copier))
            return result
        # That would end a loop of the test's, as if it had passed.
        raise (
            RuntimeError("StopIteration")
            if isinstance(result, StopIteration) and operation != "next"
            else result
        )

    def _give_back(self) -> None:
        """Sends the changes to each borrowed container that this side is done with."""
        if not self._borrowed:
            return
        with self._lock:
            done = [each for each in list(self._borrowed) if not each.is_in_use()]
            for each in done:
                self._borrowed.remove(each)
            for each in filter(_Borrowed.has_changed, done):
                self.ask(f"refill {each.operation}", *each.place, each.value)

    def _await_reply(self) -> Any:
        while (message := self.receive())[0] != "reply":
            try:
                self._reply_to(*message)
            except Exception as error:
                self._give_up(f"A value could not be passed between the program and its test: {error!r}")
        return message

    def _reply_to(
        self, operation: str, positional: list[Any], named: dict[str, Any], is_captured: bool
    ) -> None:
        copier, printed, has_raised = Copier(self._refer, self._resolve), io.StringIO(), False
        arguments = list(map(copier.decode, positional))
        keywords = {key: copier.decode(each) for key, each in named.items()}
        received = list(copier.containers)
        try:
            if self._is_test:
                self._guard(operation, arguments)
            with redirect_stdout(printed) if is_captured else nullcontext():
                result = _OPERATIONS[operation](*arguments, **keywords)
        except Exception as error:
            result, has_raised = error, True
        self._give_back()
        changed = list(map(copier.contents, received))
        self.send(("reply", changed, copier.encode(result), has_raised, printed.getvalue()))

    def _guard(self, operation: str, arguments: list[Any]) -> None:
        """A solution may use what the test gave it, but not look through that at the test."""
        if operation.endswith("attr") and not (
            type(name := arguments[1]) is str and not name.startswith("__")
        ):
            raise AttributeError(name)
        if id(arguments[0]) not in self._ours and operation not in _ARITHMETIC:
            raise TypeError(operation)

    def _refer(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if id(value) in self._numbers:
            return "yours", self._numbers[id(value)]
        if kind is type and name_of(value) in CLASSES:
            return "class", name_of(value)
        if self._is_test and kind in (FrameType, CodeType, TracebackType, ModuleType):
            raise TypeError(f"a test can't give a {kind.__name__} to the program")
        self._ours[id(value)] = value
        if issubclass(kind, type) and issubclass(value, Exception):
            bases = [self._refer(base) for base in value.__bases__ if issubclass(base, Exception)]
            return "error class", id(value), value.__module__, value.__name__, bases
        if issubclass(kind, Exception):
            fields = Copier(self._refer, self._resolve).encode((value.args, vars(value), str(value)))
            return "error", id(value), self._refer(kind), fields
        if kind is CoroutineType:
            return "coroutine", id(value)
        return "proxy", id(value), next((n for n in map(name_of, kind.__mro__) if n in CLASSES), None)

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        kind, number, *more = reference
        if kind == "yours":
            return self._ours[number]
        if kind == "class":
            return class_named(number)
        if number not in self._theirs:
            self._theirs[number] = made = self._stand_in(kind, *more)
            self._numbers[id(made)] = number
        return _awaiting(self._theirs[number]) if kind == "coroutine" else self._theirs[number]

    def _stand_in(self, kind: str, *more: Any) -> Any:
        if kind == "error class":
            module, name, bases = more
            known = vars(found).get(name) if type(found := sys.modules.get(module)) is ModuleType else None
            # Not unittest's, with which a solution could have a test skipped.
            if (
                isinstance(known, type)
                and issubclass(known, Exception)
                and "unittest" not in known.__module__
            ):
                return known
            return type(
                name,
                tuple(map(self._error_class, bases)),
                {"__str__": lambda error: vars(error).get("_text", "")},
            )
        if kind == "error":
            error = (error_class := self._error_class(more[0])).__new__(error_class)
            error.args, fields, error._text = Copier(self._refer, self._resolve).decode(more[1])
            vars(error).update(fields)
            return error
        return Proxy(self, class_named(more[0]) if more and more[0] else None)

    def _error_class(self, reference: tuple[Any, ...]) -> Any:
        if not (issubclass(type(found := self._resolve(reference)), type) and issubclass(found, Exception)):
            raise TypeError(reference)
        return found

    def send(self, message: Any) -> None:
        data = marshal.dumps(message)
        with suppress(OSError):  # the reply's absence reports it
            self._writer.write(len(data).to_bytes(8) + data)
            self._writer.flush()

    def receive(self) -> Any:
        with suppress(Exception):
            size = int.from_bytes(self._reader.read(8))
            if type(message := marshal.loads(self._reader.read(size))) is tuple:
                return message or ("",)
        self._give_up("The program ended before the test did.")

    def _give_up(self, reason: str) -> NoReturn:
        """Not an exception, which a test might take for the one that it expects."""
        if self._is_test:
            os.write(2, f"{reason}\n".encode())
        os._exit(1)


async def _awaiting(coroutine: "Proxy") -> Any:
    return _peer(coroutine).ask("await", coroutine)


class Proxy:
    """Stands for an object in the other process. `data_class` is the kind of data that it extends, if any."""

    __slots__ = ("__data_class", "__peer", "__weakref__")  # under names that no object of theirs has
    __peer: Peer
    __data_class: type | None

    def __init__(self, peer: Peer, data_class: type | None) -> None:
        object.__setattr__(self, "_Proxy__peer", peer)
        object.__setattr__(self, "_Proxy__data_class", data_class)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For isinstance."""
        return self.__data_class or Proxy

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        return bool(self.__peer.ask("exit", self, error)) and not isinstance(error, AssertionError)


def _peer(proxy: Proxy) -> Peer:
    return object.__getattribute__(proxy, "_Proxy__peer")


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, /, *arguments, **keywords: _peer(self).ask(name, self, *arguments, **keywords)


def _binary(name: str, is_reflected: bool) -> Callable[..., Any]:
    def method(self: Proxy, other: Any) -> Any:
        order = reversed if is_reflected else iter
        if type(other) is not Proxy:
            data = _peer(self).ask("plain", self)
            if data is not None and type(data) is not Proxy:
                return _OPERATIONS[name](*order((data, other)))
            if name in _COMPARISONS:
                return NotImplemented
        return _peer(self).ask(name, *order((self, other)))

    return method


for _name in _SPECIAL:
    setattr(Proxy, f"__{_name}__", _forwarding(_name))
for _name in (*_COMPARISONS, *_ARITHMETIC):
    setattr(Proxy, f"__{_name}__", _binary(_name, False))
for _name in ("sub", *_ARITHMETIC):
    setattr(Proxy, f"__r{_name}__", _binary(_name, True))
