"""Reads a row's tests, in the forms that data sets have them."""

import ast
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

from syncline.errors import InputError
from syncline.processes.values import shown
from syncline.sandbox.programs import is_runner
from syncline.sandbox.suites import RUN_SUITES

MOST_TESTS = 10_000
_FORMS = "Give a list of Python statements, such as `assert add(1, 2) == 3`, or of {input, output}."
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SET_UP = (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Exchange(NamedTuple):
    """A test of a program that reads standard input."""

    input: str
    output: str


Test = str | Exchange


def read_tests(given: Any) -> list[Test]:
    """An entry that only imports, defines or assigns is no test, and goes before each later one."""
    tests: list[Test] = []
    set_up = ""
    entries = [_unindented(entry) for entry in _entries(given)]
    trees = {n: _parse(entry, f"tests[{n}]") for n, entry in enumerate(entries) if isinstance(entry, str)}
    used = [node for n, tree in trees.items() if "test" in entries[n].lower() for node in ast.walk(tree)]
    # A function that they name is theirs to call, but a class may be named only as a base or for a runner.
    classes = {node.name for node in used if isinstance(node, ast.ClassDef)}
    called = {node.id for node in used if isinstance(node, ast.Name)} - classes
    called |= {getattr(node.func, "id", "") for node in used if isinstance(node, ast.Call)}
    for number, entry in enumerate(entries):
        place = f"tests[{number}]"
        if isinstance(entry, Mapping):
            tests.append(_exchange(entry, place))
        elif not isinstance(entry, str):
            raise InputError(f"{place} is {shown(entry)}. {_FORMS}")
        elif source := _statements(entry, trees[number], place, called):
            tests.append(set_up + source)
        else:
            set_up += entry + "\n"
    if set_up.strip() and not tests:
        raise InputError(
            f"its tests only define things, so any program would pass: {shown(entries[-1])}. "
            "Add the call that runs them, such as check(add)."
        )
    return tests


def _entries(given: Any) -> Sequence[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given  # as pandas reads Parquet
    if isinstance(given, str):  # a CSV file's cell, or one test
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(found := read(given), list | dict):
                    return _entries(found)
    if isinstance(given, Mapping) and _keys(given) == {"inputs", "outputs"}:  # as APPS and TACO have them
        inputs, outputs = given["inputs"], given["outputs"]
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise InputError("the tests' inputs and outputs must be two lists of one length.")
        given = [{"input": each, "output": output} for each, output in zip(inputs, outputs, strict=True)]
    if given is None or given != given:  # tables mark a missing value with NaN
        return []
    entries = given if isinstance(given, list | tuple) else [given]
    if len(entries) > MOST_TESTS:
        raise InputError(f"it has {len(entries):,} tests, and the limit is {MOST_TESTS:,}. Keep fewer.")
    return entries


def _unindented(entry: Any) -> Any:
    is_indented = isinstance(entry, str) and entry.lstrip("\r\n")[:1].isspace()
    return textwrap.dedent(entry) if is_indented else entry


def _keys(entry: Mapping[str, Any]) -> set[str]:
    """Parquet gives each entry every key that any has."""
    return {key for key, value in entry.items() if value is not None}


def _exchange(entry: Mapping[str, Any], place: str) -> Exchange:
    keys = _keys(entry)
    if "output" not in keys or keys - {"input", "output"}:
        raise InputError(f"{place} has the keys {shown(sorted(keys))}. {_FORMS}")
    values = [entry[key] if key in keys else "" for key in Exchange._fields]
    if wrong := [each for each in values if not isinstance(each, str | int | float)]:
        raise InputError(
            f"{place} has {shown(wrong[0])}, and its input and output must be text. Join the lines."
        )
    return Exchange(*map(str, values))


def _parse(source: str, place: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{place} is not Python ({error}): {shown(source)}. {_FORMS}") from None


def _statements(source: str, tree: ast.Module, place: str, called: set[str]) -> str | None:
    """With a call that runs its `test` functions and classes. None if it checks nothing."""
    body = [node for node in tree.body if not _does_nothing(node)]
    if any(isinstance(node, ast.Expr) and _compares(node.value) for node in body):
        raise InputError(f"{place} compares and ignores the result: {shown(source)}. Put `assert` before it.")
    suites: dict[str, None] = {}
    for node in body:
        if isinstance(node, ast.ClassDef):
            tests = list(filter(_is_test, node.body))
            is_suite = node.name.startswith("Test") or any("Test" in ast.unparse(b) for b in node.bases)
            if is_suite and (tests or any(map(is_runner, tree.body))) and node.name not in called:
                for method in tests:
                    _refuse_fixtures(method, node.decorator_list, place)
                suites[node.name] = None
        elif _is_test(node) and node.name not in called:
            _refuse_fixtures(node, [], place)
            suites[node.name] = None
    if not suites and all(isinstance(node, _SET_UP) for node in body):
        return None
    return f"{source}\n{RUN_SUITES}({', '.join(suites)})" if suites else source


def _does_nothing(node: ast.stmt) -> bool:
    return is_runner(node) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _compares(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) or (isinstance(node, ast.BoolOp) and _compares(node.values[-1]))


def _is_test(node: ast.stmt) -> TypeGuard[_Function]:
    is_named_so = isinstance(node, _Function) and node.name.startswith("test")
    return is_named_so and not any("fixture" in ast.unparse(each) for each in node.decorator_list)  # type: ignore[attr-defined]


def _refuse_fixtures(test: _Function, outer: list[ast.expr], place: str) -> None:
    decorators = " ".join(map(ast.unparse, [*test.decorator_list, *outer]))
    if "patch" not in decorators:  # which gives arguments by position
        required = test.args.args[: len(test.args.args) - len(test.args.defaults)]
        if unknown := {each.arg for each in required} - {"self", *re.findall(r"\w+", decorators)}:
            raise InputError(
                f"{place}: {test.name} takes arguments, and nothing gives it {min(unknown)}. "
                "Add the call, or use pytest.mark.parametrize. There are no fixtures."
            )
