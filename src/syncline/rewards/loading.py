"""Finds the function that a reward entry names, and reads what it takes. Runs in the worker."""

import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from types import CodeType
from typing import Any

from syncline.config.secrets import expand
from syncline.errors import InputError
from syncline.processes.inspection import Parameters
from syncline.processes.user_code import find_function, function_name, suggestion
from syncline.processes.values import shown
from syncline.rewards.builtin import BUILT_IN

LOGGERS = ("log_metric", "log_extra")  # the worker fills these in
TRL_GIVEN = {"prompts", "completions", "completion_ids", "trainer_state", "environments", *LOGGERS}
VERL_GIVEN = {"data_source", "solution_str", "ground_truth", "extra_info"}
_ANSWER_NAMES = frozenset(
    name + plural
    for name in ("ground_truth", "reward_model", "answer", "solution", "label", "environment")
    for plural in ("", "s")
)
_COMPLETION_NAMES = frozenset(
    ("completions", "completion_ids", "solution_str", "solution_strs", "environments")
)
# Of a function that a factory makes, these say less than the factory's own name.
_NAMELESS = re.compile(
    r"_*(lambda|inner|wrapper|wrapped|f|fn|func|function|(reward|score)(_f[a-z]*)?|compute_score)"
)
_SWITCHES = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


@dataclass(frozen=True)
class Reward:
    """One entry of `rewards`."""

    name: str  # unique, for metrics and messages
    source: str | Callable[..., Any]
    weight: float
    args: dict[str, Any]  # a function's are as written: its worker reads the variables that they name
    timeout_s: float
    position: int = 0  # in `rewards`
    is_model: bool = False
    failure_score: float | None = None
    accuracy: bool | None = None
    workers: int = 1

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.source, str) and self.source in BUILT_IN


@dataclass(frozen=True)
class Signature:
    """What a function takes, the entry's `args` aside."""

    named: frozenset[str]
    required: frozenset[str]
    takes_any: bool  # it has **kwargs
    bound: frozenset[str]  # those `args`, which win over a column of the same name
    reads_answer: bool = False
    is_async: bool = False
    made_name: str | None = None  # that of the function, if a factory made it
    right_above: float | None = None  # a score between those of wrong and right answers, if its settings tell

    @property
    def reads_completions(self) -> bool:
        return bool(self.named & _COMPLETION_NAMES)

    @property
    def per_sample(self) -> bool:
        """Whether it has verl's usual form."""
        return "solution_str" in self.named

    @property
    def is_verl(self) -> bool:
        """Whether it has that form or verl's batch form, and not TRL's."""
        return self.per_sample or "solution_strs" in self.named


@dataclass(frozen=True)
class TrainerState:
    """Where the run stands, under the names of transformers' class."""

    global_step: int
    max_steps: int
    epoch: float


def load(reward: Reward) -> tuple[Callable[..., Any], Signature]:
    """The function with `args` bound, or the one that a factory makes of them."""
    source, args = reward.source, expand(reward.args, "args")
    if isinstance(source, str) and source in BUILT_IN:
        function = _made_by(BUILT_IN[source], args)
        return function, replace(_signature(function, {}), reads_answer=source != "regex")
    if isinstance(source, str) and not all(source.rpartition(":")):
        raise InputError(
            f"no built-in reward has this name.{suggestion(source, list(BUILT_IN))} "
            f"Use {', '.join(BUILT_IN)}, FILE.py:FUNCTION, MODULE:FUNCTION, or a reward model's folder or hub id."
        )
    function, made_name = find_function(source), None
    if _is_factory(function, args):
        function, args = _made_by(function, args), {}
        made_name = None if _NAMELESS.fullmatch(name := function_name(function)) else name
    signature = _signature(function, args)
    signature = replace(
        signature,
        reads_answer=_reads_answer(function, signature),
        is_async=_is_async(function),
        made_name=made_name,
        right_above=_right_above(function),
    )
    return functools.partial(function, **_with_switches(function, args)), signature


def _is_factory(function: Callable[..., Any], args: dict[str, Any]) -> bool:
    """Whether it is to be called once, with `args`, for the function that scores."""
    if isinstance(_innermost(function), type):
        return any("__call__" in vars(each) for each in _innermost(function).__mro__)
    signature = _signature(function, {})
    takes_a_row = (signature.named - args.keys()) & (TRL_GIVEN | VERL_GIVEN)
    if signature.reads_completions or takes_a_row or _is_async(function):
        return False
    if not signature.takes_any and signature.required <= args.keys():  # no call could tell it anything
        return True
    # It may get the completions through **kwargs, or be a factory that lacks an argument.
    if "Callable" in str(inspect.signature(function).return_annotation):
        return True
    return (code := _code(function)) is not None and _returns_a_reward(code)


def _returns_a_reward(code: CodeType) -> bool:
    """Whether it returns a function of its own that reads completions, and doesn't just call one."""
    inner = {
        each.co_name
        for each in code.co_consts
        if isinstance(each, CodeType)
        and _COMPLETION_NAMES.intersection(each.co_varnames[: each.co_argcount + each.co_kwonlyargcount])
    }
    return any(
        last.opname == "RETURN_VALUE"
        and (
            step.argval in inner
            if "LOAD_" in step.opname
            else "FUNCTION" in step.opname and "<lambda>" in inner
        )
        for step, last in pairwise(dis.get_instructions(code))
        if not step.opname.startswith(("CALL", "LOAD_CONST"))
    )


def _made_by(factory: Callable[..., Any], args: dict[str, Any]) -> Callable[..., Any]:
    if missing := sorted(_signature(factory, args).required):
        raise InputError(
            f"it needs args.{missing[0]}. Add args: {{{', '.join(f'{name}: ...' for name in missing)}}}."
        )
    function: Callable[..., Any] = factory(**_with_switches(factory, args))
    if not callable(function):
        raise InputError(
            f"it takes neither `completions` nor `solution_str`, so it was called as a factory, and returned "
            f"{shown(function)}. Take one of those, or return the function that does."
        )
    return function


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (inspect.unwrap(function), type(function).__call__)))


def _innermost(function: Callable[..., Any]) -> Any:
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function


def _code(function: Callable[..., Any]) -> CodeType | None:
    """Of a function, or of an object's `__call__`."""
    function = _innermost(function)
    return getattr(function, "__code__", None) or getattr(
        inspect.unwrap(type(function).__call__), "__code__", None
    )


def _right_above(function: Callable[..., Any]) -> float | None:
    """The cosine-scaled rewards of open-r1 and TRL give a right answer less than 1, and hold their bounds."""
    function = _innermost(function)
    held = getattr(function, "__dict__", {})
    if inspect.isfunction(function):
        with suppress(ValueError):  # a variable that isn't set yet
            held = inspect.getclosurevars(function).nonlocals
    bounds = [held.get(f"{end}_value_{kind}") for kind in ("wrong", "correct") for end in ("min", "max")]
    known = [each for each in bounds if isinstance(each, int | float)]
    if len(known) < len(bounds) or (wrong := max(known[:2])) >= (right := min(known[2:])):
        return None
    return (wrong + right) / 2


def _reads_answer(function: Callable[..., Any], signature: Signature) -> bool:
    """As a parameter or from **kwargs. To name it says little: in verl's form, a length names it too."""
    named = signature.named & _ANSWER_NAMES
    if (code := _code(function)) is None:
        return bool(named)
    steps = list(_loads(code))
    variables = {word for kind, word in steps if kind != "LOAD_CONST"}
    keys = {word for kind, word in steps if kind == "LOAD_CONST" and signature.takes_any}
    return bool(named & variables or _ANSWER_NAMES & keys)


def _loads(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each instruction that loads a name or a string, in its comprehensions too."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _loads(step.argval)
        elif "LOAD_" in step.opname:  # from Python 3.13 on, one may load two variables
            values = step.argval if isinstance(step.argval, tuple) else [step.argval]
            yield from ((step.opname, value) for value in values if isinstance(value, str))


def _with_switches(function: Callable[..., Any], args: dict[str, Any]) -> dict[str, Any]:
    """A config reads `no` as text, which is true to a parameter that takes a bool."""
    args = dict(args)
    for name, each in inspect.signature(function).parameters.items():
        is_typed = each.annotation in (bool, bool | None, "bool", "bool | None")
        if (is_typed or isinstance(each.default, bool)) and isinstance(value := args.get(name), str):
            args[name] = _SWITCHES.get(value.lower(), value)
    return args


def _signature(function: Callable[..., Any], args: dict[str, Any]) -> Signature:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise InputError("its parameters can't be read. Wrap it in a Python function.") from None
    if positional := [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.default is p.empty]:
        raise InputError(f'rewards are called by keyword, but "{positional[0]}" is positional-only.')
    named, required, takes_any = Parameters.of(function)
    if not takes_any and (unknown := args.keys() - named):
        takes = ", ".join(named) or "no args"
        raise InputError(f"args.{min(unknown)} is not one of its parameters. It takes {takes}.")
    bound = frozenset(args)
    return Signature(frozenset(named) - bound, required - bound, takes_any, bound)
