"""What a confined fork does: it runs a script, or holds a solution for a test to call, or runs that test.

Descriptor 3 has its source, and 4 joins a solution and its test. The test alone holds the expected values and gives
the verdict, by its exit status, so nothing that a solution reads, prints or does to itself can pass for one.
"""

import ast
import atexit
import builtins
import gc
import importlib
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from syncline.sandbox.proxies import Peer
from syncline.sandbox.suites import RUN_SUITES, run_suites

FILE, SOLUTION = "main.py", "solution"
BEGUN = "\0"  # starts a test's errors, if the solution loaded

_SOURCE, _PEER = 3, 4
_NODE_METHODS = ("__init__", "__repr__", "__str__", "__eq__", "__lt__", "__hash__")
_ALIASES = {"np": "numpy", "pytest": "pytest"}


def run_script() -> NoReturn:
    module = _new_module("__main__")
    _exit(module, _status_of(lambda: _run_file(module)))


def serve_solution() -> NoReturn:
    module, pid = _new_module(SOLUTION), os.getpid()

    def serve() -> None:
        peer = Peer(_PEER, is_test=False)
        shared = {"__name__": SOLUTION}
        for statement in peer.receive():
            with suppress(Exception):
                exec(statement, shared)
        vars(builtins).update(shared | vars(builtins))  # so that `from math import *` doesn't replace `pow`
        _run_file(module)
        if os.getpid() == pid:
            peer.serve(module)

    _exit(module, _status_of(serve))


def run_test() -> NoReturn:
    module = _new_module("__main__")
    status = _status_of(lambda: _run_test(module), is_brief=True)
    sys.stderr.flush()
    os._exit(status)


def _new_module(name: str) -> ModuleType:
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc] # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc] # noqa: SIM115
    sys.modules[name] = module = ModuleType(name)
    return module


def _source() -> bytes:
    with open(_SOURCE, "rb") as file:
        return file.read()


def _run_file(module: ModuleType) -> None:
    with open(FILE, "wb") as file:
        file.write(source := _source())
    module.__file__ = FILE
    sys.path.insert(0, os.getcwd())
    exec(compile(source, FILE, "exec", dont_inherit=True), vars(module))


def _status_of(run: Callable[[], None], is_brief: bool = False) -> int:
    """As the interpreter's."""
    try:
        run()
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = None if is_brief else error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _exit(module: ModuleType, status: int) -> NoReturn:
    """All of an interpreter's exit that a program can see, without the time it takes to unload every module."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for finish in (sys.stdout.flush, vars(module).clear, gc.collect, sys.stdout.flush, sys.stderr.flush):
        with suppress(Exception):
            finish()
    os._exit(status & 0xFF)


def _run_test(module: ModuleType) -> None:
    tree = ast.parse(_source())
    peer = Peer(_PEER, is_test=True)
    peer.send(tuple(ast.unparse(node) for node in tree.body if _is_shared(node)))
    if (solution := peer.connect()) is None:
        sys.exit(1)
    os.write(2, BEGUN.encode())
    # `_Names` does the first more warily, and `run_suites` the second.
    tree.body = [node for node in tree.body if not _imports_all(node) and not is_runner(node)]
    sys.modules[SOLUTION] = solution
    random.seed(0)  # so that each completion gets the same test
    vars(module).update({"__builtins__": _Names(solution, tree), RUN_SUITES: run_suites})
    exec(compile(tree, "test", "exec", dont_inherit=True), vars(module))


class _Names(dict[str, Any]):
    """Where a test finds what it hasn't defined: among Python's own names, and then the solution's.

    A solution that could replace `abs` or `math` would pass any test. So its `sum` counts only for a test that uses
    nothing else of it, and a standard module that a test forgot to import is imported here.
    """

    def __init__(self, solution: Any, tree: ast.Module) -> None:
        nodes = [node for node in ast.walk(tree) if not isinstance(node, ast.Constant | ast.Load)]
        used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        bases = {n.value.id for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)}
        self._solution, self._modules = solution, bases & {*sys.stdlib_module_names, *_ALIASES}
        free = used - self._modules - {RUN_SUITES} - {name for node in nodes for name in _bound_by(node)}
        imports = {getattr(node, "module", None) for node in nodes}.union(*map(_bound_by, nodes))
        self._may_replace = free if free <= vars(builtins).keys() and SOLUTION not in imports else set()
        super().__init__({name: v for name, v in vars(builtins).items() if name not in self._may_replace})

    def __missing__(self, name: str) -> Any:
        with suppress(AttributeError):
            found = getattr(self._solution, name)
            if name not in self._modules or type(found) is type:  # as after `from datetime import datetime`
                return found
        if name in self._modules:
            return self.setdefault(name, importlib.import_module(_ALIASES.get(name, name)))
        return self.setdefault(name, vars(builtins)[name])


def _is_shared(node: ast.stmt) -> bool:
    """What a problem may take as given, as LeetCode's do `List` and `ListNode`. It tells no answer."""
    if isinstance(node, ast.ClassDef):
        methods = [each for each in node.body if not isinstance(each, ast.Expr)]
        return all(map(_is_node_method, methods))
    if isinstance(node, ast.Import | ast.ImportFrom):
        module = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
        return module in sys.stdlib_module_names and module not in ("unittest", "__future__")
    return False


def _is_node_method(node: ast.stmt) -> bool:
    """With no value of its own in `__init__` but an empty one, or its docstring."""
    if not isinstance(node, ast.FunctionDef) or node.name != "__init__":
        return isinstance(node, ast.FunctionDef) and node.name in _NODE_METHODS
    parts = [*node.args.defaults, *node.body[ast.get_docstring(node) is not None :]]
    return not any(isinstance(each, ast.Constant) and each.value for part in parts for each in ast.walk(part))


def is_runner(node: ast.stmt) -> bool:
    """`unittest.main()` or `pytest.main()`, which may ignore a failure, or load a file that the solution wrote."""
    if isinstance(node, ast.If):
        return all(is_runner(each) or isinstance(each, ast.Import) for each in node.body) and any(
            map(is_runner, node.body)
        )
    return isinstance(node, ast.Expr | ast.Raise) and any(
        isinstance(each, ast.Attribute) and ast.unparse(each) in ("unittest.main", "pytest.main")
        for each in ast.walk(node)
    )


def _imports_all(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == SOLUTION and node.names[0].name == "*"


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    name = node.arg if isinstance(node, ast.arg) else getattr(node, "name", None)
    return [name] if isinstance(name, str) else []
