"""`key.path=value` from the command line."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from syncline.config.document import MAX_DEPTH, Document, Origin, parse_yaml
from syncline.config.keys import Key, child, describe, dotted, fields, is_section, kinds
from syncline.config.schema import Config
from syncline.config.secrets import redacted, scrub
from syncline.errors import InputError


def apply_override(document: Document, override: str) -> None:
    """Replace the value at one key, making the sections on the way to it."""
    source = f"override {_shown(override)}"
    name, equals, text = override.partition("=")
    parts = name.strip().split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise InputError(f"{source}: write it as key.path=value, such as optimizer.learning_rate=2e-5.")
    if text.lstrip().startswith("#"):
        raise InputError(f"{source}: in YAML, # starts a comment. Quote the value: key=\"'#text'\".")

    holder, key = _find_holder(document, parts, source)
    value = parse_yaml(text, source, Path.cwd(), under=key, is_file=False)
    if isinstance(holder, list) and key[-1] == len(holder):
        holder.append(None)
    holder[key[-1]] = value.values
    kept = {old: origin for old, origin in document.origins.items() if old[: len(key)] != key}
    document.origins = kept | value.origins
    document.faults += value.faults


def _shown(override: str) -> str:
    """Without a value that may hold a credential. It may not parse, so a reward's `args` never show."""
    name, equals, text = override.partition("=")
    is_secret = redacted(override) != override or redacted({name: text}) != {name: text}
    if is_secret or re.search(r"\bargs\b", override):
        override = (
            f"{redacted(name)}=..." if equals else re.sub(r"[^\w.-].*", "...", override, flags=re.DOTALL)
        )
    override = scrub(override)
    return override if len(override) <= 100 else override[:100] + "..."


def _find_holder(document: Document, parts: list[str], source: str) -> tuple[Any, Key]:
    """The mapping or list that the last part indexes, and the whole key."""
    holder: Any = document.values
    annotation: Any = Config
    key: Key = ()
    for part in parts[:-1]:
        step = _step(holder, part, key, source)
        if step not in (range(len(holder)) if isinstance(holder, list) else holder):
            # A section that the override makes is its own: a fault in its name is not the file's.
            document.origins[(*key, step)] = Origin(source, Path.cwd())
            if isinstance(holder, list):
                holder.append(None)
        value = holder[int(step)] if isinstance(holder, list) else holder.get(step)
        default = getattr(fields(annotation).get(part), "default", None)
        annotation, key = child(annotation, step), (*key, step)
        opened = _open(default if value is None and isinstance(default, tuple) else value, annotation)
        if opened is None:
            allowed = "a single value" if annotation in (None, Any) else describe(annotation)
            raise InputError(
                f"{source}: {dotted(key)} has no keys inside it. Set {dotted(key)} to {allowed}."
            )
        holder[step] = opened
        holder = opened
    return holder, (*key, _step(holder, parts[-1], key, source))


def _step(holder: Any, part: str, key: Key, source: str) -> str | int:
    if not isinstance(holder, list):
        return part
    if part not in map(str, range(len(holder) + 1)):
        existing = f"0 to {len(holder) - 1} for an item, or " if holder else ""
        raise InputError(
            f'{source}: {dotted(key)} is a list of {len(holder)}, so it has no "{part}". '
            f"Use the index {existing}{len(holder)} to add one."
        )
    return int(part)


def _open(value: Any, annotation: Any) -> dict[str, Any] | list[Any] | None:
    """The value as a mapping or list, with short forms such as `model: name` written out."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return list(value)
    allowed = kinds(annotation)
    if allowed & {tuple, list}:
        return [] if value is None else [value]
    if value is None:
        return {} if annotation in (None, Any) or dict in allowed or fields(annotation) else None
    for section in filter(is_section, allowed):
        try:
            return section.model_validate(value).model_dump(by_alias=True, exclude_unset=True)
        except ValidationError:
            continue
    return None
