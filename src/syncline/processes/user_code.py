"""The user's functions, rewards and tools alike: sending them to a worker, importing them, and their faults."""

import contextlib
import difflib
import functools
import importlib
import importlib.util
import io
import marshal
import os
import pickle
import random
import re
import resource
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from syncline.config.secrets import remember
from syncline.errors import InputError
from syncline.processes.values import clipped, shown

_MAX_ERROR_CHARACTERS = 4000
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from +\.[\w.]* +import\b", re.MULTILINE)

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


class _CodePickler(cloudpickle.Pickler):
    """Keeps the file names of code, which cloudpickle erases and error messages need."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_script: dict[str, Any] = {}  # the functions and classes that it met at the top of __main__

    def reducer_override(self, obj: Any) -> Any:
        name = obj.__name__ if isinstance(obj, FunctionType | type) else None
        if name and vars(sys.modules["__main__"]).get(name) is obj:
            self.from_script[name] = obj
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def try_pickling(functions: Any) -> bytes | None:
    """None if they can reach a worker only by a fork of this process, as a closure that holds a lock can."""
    buffer = io.BytesIO()
    try:
        pickler = _CodePickler(buffer)
        pickler.dump(functions)
        pickler.dump(dict(pickler.from_script))
    except Exception:
        return None
    return buffer.getvalue()


def unpickle(pickled: bytes) -> Any:
    """A script's functions get their names back, since that is how multiprocessing sends them on."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    with loading():
        functions = unpickler.load()
        vars(sys.modules["__main__"]).update(unpickler.load())
    return functions


@contextlib.contextmanager
def ending_forks() -> Iterator[None]:
    """A fork that the user's code made ends where that code does. It must not answer in the worker's place."""
    pid, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        if os.getpid() == pid:
            raise
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        else:
            status = 1
            os.write(2, f"A fork raised {describe(error)}\n".encode(errors="replace"))
    finally:
        if os.getpid() != pid:
            os._exit(status & 0xFF)


class Programs:
    """Tells whether a worker's answer may rest on other processes, which a stop signal could have killed."""

    def __init__(self) -> None:
        self._usage = resource.getrusage(resource.RUSAGE_CHILDREN)

    def have_run(self) -> bool:
        """Whether this process has a child, or has waited for one since it was last asked."""
        before, self._usage = self._usage, resource.getrusage(resource.RUSAGE_CHILDREN)
        if before != self._usage or not hasattr(os, "waitid"):  # macOS has it from Python 3.13
            return True
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True


def seed_globals(seed: int) -> None:
    """The generators that the user's code draws from unless it makes its own."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):  # forks of a process that imported it would all draw alike
        torch.default_generator.manual_seed(seed % 2**64)


def is_crash(error: BaseException) -> bool:
    """An exit, or the end of memory or stack: what a completion can do to code that has no mistake in it."""
    return not isinstance(error, Exception) or isinstance(error, MemoryError | RecursionError)


def explain(error: BaseException) -> str:
    """What went wrong in the user's code, to follow its name and a colon."""
    if isinstance(error, InputError):
        return clipped(str(error), 2 * _MAX_ERROR_CHARACTERS)
    return f"it raised {describe(error)}"


def describe(error: BaseException) -> str:
    """The exception, and the innermost line of the user's code that it passed through."""
    text = f"{type(error).__name__}: {clipped(str(error), _MAX_ERROR_CHARACTERS)}".removesuffix(": ")
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    ours = (f"{Path(__file__).parents[1]}/", str(Path(importlib.__file__).parent), "<frozen")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
    stdlib = str(Path(traceback.__file__).parent)
    users = [f for f in frames if not f.filename.startswith(stdlib) and "site-packages" not in f.filename]
    if not frames:
        return text
    frame = (users or frames)[-1]
    return f"{text} ({frame.filename}, line {frame.lineno})"


def find_function(source: str | Callable[..., Any]) -> Callable[..., Any]:
    """Imports FILE.py:FUNCTION or MODULE:FUNCTION, unless it is given the function itself."""
    if not isinstance(source, str):
        remember_bound(source)
        return source
    location, _, attribute = source.rpartition(":")
    try:
        module = _import_file(Path(location).resolve()) if location.endswith(".py") else _import(location)
    except InputError:
        raise
    except BaseException as error:  # a script may call sys.exit() as it is imported
        raise InputError(f"importing {location} raised {describe(error)}") from None
    try:
        function: Any = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        found = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(
            f'{location} has no function "{attribute}"; found {", ".join(found[:20]) or "none"}.'
            + suggestion(attribute, found)
        ) from None
    if not callable(function):
        raise InputError(f'"{attribute}" in {location} is {shown(function)}. Name a function.')
    return function


def function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def remember_bound(function: Any) -> None:
    """Notes the credentials among a partial's keyword arguments."""
    if isinstance(function, functools.partial):
        remember(function.keywords)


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
    if _RELATIVE_IMPORT.search(path.read_bytes()):
        return _import_in_package(path)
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


def _import_in_package(path: Path) -> ModuleType:
    """Its package is its folder, within those above it that have an __init__.py."""
    top = path.parent
    while top.parent != top and (top.parent / "__init__.py").is_file():
        top = top.parent
    sys.path.insert(0, str(top.parent))
    name = top.name.replace(".", "_")
    while name in sys.modules and str(top) not in getattr(sys.modules[name], "__path__", ()):
        name += "_"
    if name not in sys.modules:  # made by hand, as another package of that name may be installed
        spec = importlib.util.spec_from_file_location(name, top / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        if (top / "__init__.py").is_file():
            spec.loader.exec_module(sys.modules[name])
    return importlib.import_module(".".join([name, *path.relative_to(top).with_suffix("").parts]))
