"""A Python function as a tool: what the model is told about it, and the check of the model's arguments."""

import contextlib
import inspect
import json
import math
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

import cloudpickle
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from syncline.episodes.content import names_a_picture
from syncline.errors import InputError

TypeAdapter(int)  # pydantic's first use is slow, and this way it is not repeated in every forked process


@dataclass(frozen=True)
class Description:
    """A tool's name, docstring and signature, for a process that never imports its file."""

    name: str
    docstring: str | None
    optional: dict[str, bool]  # by parameter
    hints: bytes
    returns_picture: bool  # by its hint

    def schema(self, tokenizer: Any) -> dict[str, Any]:
        """The function's JSON schema, by transformers' `get_json_schema`, which the tokenizer calls on a tool."""

        def stand_in() -> None: ...

        stand_in.__name__, stand_in.__doc__ = self.name, self.docstring
        kind, empty = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
        try:
            hints = stand_in.__annotations__ = pickle.loads(self.hints)
            parameters = [
                inspect.Parameter(name, kind, default=None if optional else empty, annotation=hints[name])
                for name, optional in self.optional.items()
            ]
            stand_in.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
            rendered = tokenizer.apply_chat_template(
                [{"role": "user", "content": ""}],
                tools=[stand_in],
                chat_template="{{ tools[0] | tojson }}",
                tokenize=False,
            )
        except Exception as error:
            raise InputError(
                f'Tool "{self.name}" can\'t be described to the model: {str(error).rstrip(".!")}. A tool needs '
                'type hints, and a docstring with a line for each parameter under "Args:".'
            ) from None
        return json.loads(rendered)


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        inner = function.func if isinstance(function, partial) else function
        bound = function.keywords if isinstance(function, partial) else {}
        self.name: str = getattr(inner, "__name__", "")
        if not self.name.isidentifier() or inspect.isclass(inner):
            raise InputError("a tool is a function with a name. Write it with def.")
        hints = get_type_hints(inner)
        parameters = [
            each for each in inspect.signature(function).parameters.values() if each.name not in bound
        ]
        for each in parameters:
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise InputError(
                    f'{self.name} takes "{each}", but tools are called by keyword. Name each one.'
                )
            if each.name not in hints:
                raise InputError(f'"{each.name}" of {self.name} has no type hint. Add one, such as str.')
        self._checks = {each.name: _check(self.name, each.name, hints[each.name]) for each in parameters}
        self.description = Description(
            self.name,
            inspect.getdoc(inner),
            {each.name: each.default is not each.empty for each in parameters},
            _pickled({name: hints[name] for name in [*self._checks, "return"] if name in hints}, inner),
            names_a_picture(hints.get("return")),
        )

    def call(self, arguments: dict[str, Any]) -> Any:
        """Its InputError is for the model to read."""
        takes = f"It takes: {', '.join(self._checks) or 'no arguments'}."
        if unknown := arguments.keys() - self._checks.keys():
            raise InputError(f"{self.name} has no argument {min(unknown)}. {takes}")
        for name, optional in self.description.optional.items():
            if not optional and name not in arguments:
                raise InputError(f"{self.name} needs the argument {name}. {takes}")
        return self._function(**{name: self._checked(name, value) for name, value in arguments.items()})

    def _checked(self, name: str, value: Any) -> Any:
        try:
            return _as_meant(value, self._checks[name].validate_python(value))
        except ValueError as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise InputError(f"Argument {name} of {self.name}: {reason}.") from None


def _as_meant(given: Any, checked: Any) -> Any:
    """Undoes or refuses those of pydantic's conversions that change a value."""
    if isinstance(given, list) and isinstance(checked, list | tuple):
        return type(checked)(map(_as_meant, given, checked))
    if isinstance(given, dict) and isinstance(checked, dict):
        if len(given) != len(checked):
            raise ValueError("Two of its keys are the same")
        return dict(zip(checked, map(_as_meant, given.values(), checked.values()), strict=True))
    if isinstance(given, bool) and not isinstance(getattr(checked, "value", checked), bool):
        raise ValueError("Input should be a number, not a boolean")
    if type(given) is float and type(checked) is int and abs(given) >= 2**53:
        raise ValueError("Input should be an integer, with all of its digits and no point")
    if type(given) is str and type(checked) is float and not math.isfinite(checked):
        raise ValueError("Input should be a finite number")
    # A float would print as "12.0", and lose the digits of a large whole number.
    return given if type(given) is int and type(checked) is float else checked


def _check(tool: str, name: str, hint: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(hint)
    except PydanticUserError:
        raise InputError(
            f'"{name}" of {tool} is a {hint!r}, which JSON can\'t hold. Use a plain type.'
        ) from None


def _pickled(hints: dict[str, Any], function: Callable[..., Any]) -> bytes:
    """A return type that JSON lacks is never shown to the model, and may be a class that can't be pickled."""
    returned = hints.get("return")
    if getattr(returned, "__module__", None) not in ("builtins", "typing", "types"):
        hints.pop("return", None)
    with contextlib.suppress(KeyError, ValueError):  # so that an Enum of the tool's own file goes along
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    return cloudpickle.dumps(hints)
