"""Runs the functions and classes of a test that was written for pytest or unittest."""

import itertools
import sys
from collections.abc import Iterator
from types import CoroutineType
from typing import Any

from syncline.sandbox.proxies import run_coroutine

RUN_SUITES = "__run_suites__"  # the name under which a test has `run_suites`


def run_suites(*suites: Any) -> None:
    unittest = sys.modules.get("unittest")
    for suite in suites:
        if not isinstance(suite, type):
            for arguments in _cases(suite):
                _call(suite, arguments)
        elif unittest and issubclass(suite, unittest.TestCase):
            result = unittest.defaultTestLoader.loadTestsFromTestCase(suite).run(unittest.TestResult())
            for _, trace in (*result.errors, *result.failures):
                sys.exit(trace)
        else:
            _hook(suite, "setup_class", suite)
            for name in filter(lambda name: name.startswith("test"), dir(suite)):
                for arguments in _cases(getattr(suite, name), suite):
                    _hook(instance := suite(), "setup_method", method := getattr(instance, name))
                    _call(method, arguments)
                    _hook(instance, "teardown_method", method)


def _cases(*marked: Any) -> Iterator[dict[str, Any]]:
    """The arguments of each call that pytest's marks ask for."""
    marks = [mark for each in marked for mark in getattr(each, "pytestmark", ())]
    if any(mark.name in ("skip", "xfail") or (mark.name == "skipif" and any(mark.args)) for mark in marks):
        return
    tables = [_table(*mark.args, **mark.kwargs) for mark in marks if mark.name == "parametrize"]
    for rows in itertools.product(*tables):
        yield {name: value for row in rows for name, value in row.items()}


def _table(argnames: Any, argvalues: Any, **_: Any) -> Iterator[dict[str, Any]]:
    names = argnames.replace(",", " ").split() if isinstance(argnames, str) else argnames
    for row in argvalues:
        if type(row).__name__ == "ParameterSet":  # pytest.param
            yield dict(zip(names, row.values, strict=True))
        else:
            yield dict(zip(names, [row] if names == [argnames] else row, strict=True))


def _hook(owner: Any, name: str, argument: Any) -> None:
    if hook := getattr(owner, name, None):
        hook(*[argument][: hook.__code__.co_argcount - hasattr(hook, "__self__")])


def _call(test: Any, arguments: dict[str, Any]) -> None:
    if type(result := test(**arguments)) is CoroutineType:
        run_coroutine(result)
