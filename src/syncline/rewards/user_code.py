"""The user's functions, rewards and tools alike: sending them to a worker, importing them, and their faults."""

import contextlib
import difflib
import functools
import importlib
import importlib.util
import io
import marshal
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from syncline.errors import InputError

LOAD_TIMEOUT_S = 600.0  # a file may load a model

_is_loading = False


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Marks the time in which a worker imports the user's code."""
    global _is_loading
    _is_loading = True
    try:
        yield
    finally:
        _is_loading = False


def refuse_while_loading() -> None:
    """A file that starts a run as it is imported would start workers without end."""
    if _is_loading:
        raise InputError(
            "importing it starts a run of its own. Move the function to another file, "
            'or start the run under `if __name__ == "__main__":`.'
        )


class _Pickler(cloudpickle.Pickler):
    """Keeps the file names of code, which cloudpickle erases and error messages need."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def try_pickling(functions: Any) -> bytes | None:
    """None if they can reach a worker only by a fork of this process, as a closure that holds a lock can."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(functions)
    except Exception:
        return None
    return buffer.getvalue()


def explain(error: BaseException) -> str:
    """What went wrong in the user's code, to follow its name and a colon."""
    return str(error) if isinstance(error, InputError) else f"it raised {_describe(error)}"


def _describe(error: BaseException) -> str:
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


def find_function(source: str) -> Callable[..., Any]:
    """Imports FILE.py:FUNCTION or MODULE:FUNCTION."""
    location, _, attribute = source.rpartition(":")
    try:
        module = _import_file(Path(location).resolve()) if location.endswith(".py") else _import(location)
    except InputError:
        raise
    except BaseException as error:  # a script may call sys.exit() as it is imported
        raise InputError(f"importing {location} raised {_describe(error)}") from None
    try:
        function: Any = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        found = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(
            f'{location} has no function "{attribute}"; found {", ".join(found[:20]) or "none"}.'
            + suggestion(attribute, found)
        ) from None
    if not callable(function):
        raise InputError(f'"{attribute}" in {location} is {function!r:.80}. Name a function.')
    return function


def suggestion(word: str, known: list[str]) -> str:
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
