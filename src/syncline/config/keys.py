"""What the schema says about a key. It is all read from the annotations, so new sections need no entry."""

from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from syncline.config.duration import Time

Key = tuple[str | int, ...]  # ("rewards", 0, "weight")

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Time: "a time (such as 5m, 1h30m or 3:50:00)",
    dict: "a mapping (name: value)",
    NoneType: "null",
}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def options(annotation: Any, limits: tuple[Any, ...] = ()) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """The alternatives of a type, each with its constraints, innermost first."""
    if get_origin(annotation) is Annotated:
        inner, *notes = get_args(annotation)
        own = [limit for note in notes for limit in getattr(note, "metadata", [note])]
        yield from options(inner, (*own, *limits))
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from options(member, limits)
    else:
        yield annotation, limits


def kinds(annotation: Any) -> set[Any]:
    """The alternatives of a type without their parameters, such as {int, Literal}."""
    return {get_origin(option) or option for option, _ in options(annotation)}


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def fields(annotation: Any) -> dict[str, FieldInfo]:
    """The keys of a section as users spell them; empty for any other type."""
    sections = [option for option, _ in options(annotation) if is_section(option)]
    return {
        field.alias or name: field for section in sections for name, field in section.model_fields.items()
    }


def child(annotation: Any, part: str | int) -> Any:
    """The type of what lies one step down, or None if the schema has nothing there."""
    if isinstance(part, str) and (field := fields(annotation).get(part)):
        return Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation
    for option, _ in options(annotation):
        origin, members = get_origin(option), get_args(option)
        if option is Any:
            return Any
        if origin is dict:
            return members[1]
        if origin in (tuple, list) and isinstance(part, int):
            if origin is list or members[-1] is ...:
                return members[0]
            return members[part] if part < len(members) else None
    return None


def all_keys(annotation: Any, prefix: Key = ()) -> Iterator[Key]:
    """Every key under a section. A list of sections is represented by its first item."""
    if fields(item := child(annotation, 0)):
        yield from all_keys(item, (*prefix, 0))
    for name in fields(annotation):
        yield (*prefix, name)
        yield from all_keys(child(annotation, name), (*prefix, name))


def choices(annotation: Any) -> list[Any]:
    literals = [option for option, _ in options(annotation) if get_origin(option) is Literal]
    return [choice for literal in literals for choice in get_args(literal)]


def describe(annotation: Any) -> str:
    """The allowed values as a phrase: 'a whole number (at least 1) or "auto"'."""
    phrases = []
    for option, limits in options(annotation):
        if get_origin(option) is Literal:
            phrases += [
                f'"{choice}"' if isinstance(choice, str) else str(choice) for choice in get_args(option)
            ]
        else:
            phrases.append(_noun(option) + _bounds(limits))
    return " or ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _noun(option: Any) -> str:
    origin, members = get_origin(option), get_args(option)
    if is_section(option):
        return f"a section (with the keys {', '.join(fields(option))})"
    if origin is tuple and members[-1] is not ...:
        return f"a list of {len(members)} values"
    if origin in (tuple, list):
        return "a list"
    return _NOUNS.get(origin or option, "a value")


def _bounds(limits: tuple[Any, ...]) -> str:
    found = {name: getattr(limit, name) for limit in limits for name in _BOUNDS if hasattr(limit, name)}
    words = [f"{word} {found[name]}" for name, word in _BOUNDS.items() if name in found]
    if any(getattr(limit, "min_length", 0) == 1 for limit in limits):
        words.append("not empty")
    return f" ({' and '.join(words)})" if words else ""
