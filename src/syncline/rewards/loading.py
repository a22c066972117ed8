"""Finds the function that a reward entry names, and reads what it takes. Runs in the worker."""

import difflib
import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from syncline.errors import InputError
from syncline.rewards.builtin import BUILT_IN


@dataclass(frozen=True)
class Reward:
    """One entry of `rewards`."""

    name: str  # unique, for metrics and messages
    source: str | Callable[..., Any]
    weight: float
    args: dict[str, Any]
    timeout_s: float
    position: int = 0  # in `rewards`
    is_model: bool = False


@dataclass(frozen=True)
class Signature:
    """What a function takes, the entry's `args` aside."""

    named: frozenset[str]
    required: frozenset[str]
    takes_any: bool  # it has **kwargs

    @property
    def per_sample(self) -> bool:
        """True for verl's form, False for TRL's."""
        return "solution_str" in self.named


def load(reward: Reward) -> tuple[Callable[..., Any], Signature]:
    """The function, with `args` bound."""
    source, args = reward.source, reward.args
    if isinstance(source, str) and source in BUILT_IN:
        if missing := _signature(BUILT_IN[source], args).required:
            raise InputError(
                f"it needs args.{min(missing)}: {{name: {source}, args: {{{min(missing)}: ...}}}}."
            )
        function = BUILT_IN[source](**args)
        return function, _signature(function, {})
    function = _find(source) if isinstance(source, str) else source
    return functools.partial(function, **args), _signature(function, args)


def describe_exception(error: BaseException) -> str:
    """The exception, and the innermost line of the user's code that it passed through."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    ours = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<frozen")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
    stdlib = str(Path(traceback.__file__).parent)
    users = [f for f in frames if not f.filename.startswith(stdlib) and "site-packages" not in f.filename]
    if not frames:
        return text
    frame = (users or frames)[-1]
    return f"{text} ({frame.filename}, line {frame.lineno})"


def _signature(function: Callable[..., Any], args: dict[str, Any]) -> Signature:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise InputError("its parameters can't be read. Wrap it in a Python function.") from None
    if positional := [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.default is p.empty]:
        raise InputError(f'rewards are called by keyword, but "{positional[0]}" is positional-only.')
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_any and (unknown := args.keys() - named.keys()):
        takes = ", ".join(named) or "no args"
        raise InputError(f"args.{min(unknown)} is not one of its parameters. It takes {takes}.")
    required = {name for name, p in named.items() if p.default is p.empty}
    return Signature(frozenset(named.keys() - args.keys()), frozenset(required - args.keys()), takes_any)


def _find(source: str) -> Callable[..., Any]:
    if not all(source.rpartition(":")):
        raise InputError(
            f"no built-in reward has this name.{_suggestion(source, list(BUILT_IN))} "
            f"Use {', '.join(BUILT_IN)}, FILE.py:FUNCTION, MODULE:FUNCTION, or a reward model's folder or hub id."
        )
    return find_function(source)


def find_function(source: str) -> Callable[..., Any]:
    """Imports FILE.py:FUNCTION or MODULE:FUNCTION."""
    location, _, attribute = source.rpartition(":")
    try:
        module = _import_file(Path(location).resolve()) if location.endswith(".py") else _import(location)
    except InputError:
        raise
    except BaseException as error:  # a script may call sys.exit() as it is imported
        raise InputError(f"importing {location} raised {describe_exception(error)}") from None
    try:
        function: Any = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        found = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(
            f'{location} has no function "{attribute}"; found {", ".join(found[:20]) or "none"}.'
            + _suggestion(attribute, found)
        ) from None
    if not callable(function):
        raise InputError(f'"{attribute}" in {location} is {function!r:.80}. Name a function.')
    return function


def _suggestion(word: str, known: list[str]) -> str:
    return "".join(f' Did you mean "{match}"?' for match in difflib.get_close_matches(word, known, n=1))


def _import(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


@functools.cache  # functions of one file share its state
def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"there is no file {path}. Correct the path.")
    sys.path.insert(0, str(path.parent))  # so that it can import its neighbours
    name = path.stem
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
