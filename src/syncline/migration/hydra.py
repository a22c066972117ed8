"""As much of Hydra as verl's files use: lists of `defaults`, and `${...}`. No resolver is run."""

import os
import posixpath
import re
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

from syncline.config.document import (
    MAX_CONFIG_BYTES,
    MAX_DEPTH,
    MAX_VALUES,
    OverLimit,
    parse_yaml,
    read_yaml,
)
from syncline.config.foreign.table import VERL
from syncline.errors import InputError

MAX_FILES = 100
_TOKEN = re.compile(r"(\\\$\{|\$\{|\{|\})")
_ABSENT = object()


@dataclass(frozen=True)
class Unknown:
    """A value that only a run of verl could tell."""

    why: str


class _Unresolved(Exception):
    pass


class _Budget:
    """A config's limits, over all of its files and with its interpolations written out."""

    def __init__(self, name: str) -> None:
        self.name, self.values, self.characters = name, 0, 0

    def spend(self, values: int = 0, characters: int = 0, depth: int = 0) -> None:
        self.values, self.characters = self.values + values, self.characters + characters
        if self.values > MAX_VALUES or self.characters > MAX_CONFIG_BYTES or depth > MAX_DEPTH:
            raise OverLimit(
                f"{self.name}: a config may have {MAX_DEPTH} levels, {MAX_VALUES:,} values and 1 MiB of text, with "
                "its defaults and interpolations written out. Make it smaller, and let none refer to itself."
            )


class Composition:
    """A file merged with those that its `defaults` name, as far as they are found."""

    def __init__(self, name: str, values: dict[str, Any]) -> None:
        self.name, self.budget = name, _Budget(name)
        self.found: list[str] = []
        self.missing: list[str] = []
        self.options: dict[str, str] = {}  # by group, for `override GROUP: NAME` and `${GROUP}`
        self.overridden: dict[str, Any] = {}
        self.folders = self._search_path(Path(os.path.abspath(os.path.expanduser(name))).parent, values)
        self.values = self._composed(values, "", [], 0)

    def _search_path(self, folder: Path, values: dict[str, Any]) -> list[Path]:
        entries = values["hydra"].get("searchpath") if isinstance(values.get("hydra"), dict) else None
        folders = [folder]
        for entry in entries[:MAX_DEPTH] if isinstance(entries, list) else ():
            scheme, _, path = str(entry).rpartition("://")
            path = path.replace(".", "/") if scheme == "pkg" else path
            roots = Path.cwd(), *folder.parents  # verl is started from its checkout
            folders += islice(filter(os.path.isdir, (root / path for root in roots)), 1)
        return folders

    def _composed(self, values: dict[str, Any], group: str, package: list[str], depth: int) -> dict[str, Any]:
        self.budget.spend(depth=depth)
        own: dict[str, Any] = {}
        for name, value in values.items():
            parts = [*package, *name.lstrip("+").split(".")]  # a key may be written as an override is
            self.budget.spend(depth=len(parts))
            if name != "defaults":
                _merge(own, reduce(lambda inner, part: {part: inner}, reversed(parts), value))
        entries = values.get("defaults") or []
        entries = entries if isinstance(entries, list) else [entries]
        for entry in entries:
            for target, option in entry.items() if isinstance(entry, dict) else ():
                if target.startswith("override "):
                    self.overridden.setdefault(target.removeprefix("override ").strip("/ "), option)
        merged: dict[str, Any] = {}
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            self.budget.spend(values=1)
            if entry == "_self_":
                _merge(merged, own)
            else:
                _merge(merged, self._included(entry, group, package, depth))
            own = {} if entry == "_self_" else own
        return merged

    def _included(self, entry: Any, group: str, package: list[str], depth: int) -> dict[str, Any]:
        """`NAME`, `GROUP/NAME` or `GROUP: NAME`, where `@PACKAGE` says under which key it goes."""
        target, option = next(iter(entry.items())) if isinstance(entry, dict) and entry else (entry, "")
        target = str(target).removeprefix("optional ")
        if target.startswith("override ") or (option := self.overridden.get(target, option)) is None:
            return {}
        self.budget.spend(characters=len(option := str(option)))
        option = self.options[target] = re.sub(r"\$\{(\w+)\}", self._option, option)
        target, at, place = target.partition("@")
        stem = posixpath.join(target, option) if option else target
        if not at:
            place = posixpath.dirname(stem).replace("/", ".")
        stem = posixpath.normpath(posixpath.join(group, stem)).lstrip("/").removesuffix(".yaml")
        file = next(
            (path for folder in self.folders if os.path.isfile(path := folder / f"{stem}.yaml")), None
        )
        if file is None:
            self.missing.append(stem)
            return {}
        self.found.append(stem)
        if len(self.found) > MAX_FILES:
            raise OverLimit(f"{self.name}: its defaults name over {MAX_FILES} files, the limit. Merge some.")
        self.budget.spend(characters=file.stat().st_size)
        document = read_yaml(str(file))
        self.budget.spend(values=len(document.origins))
        if not isinstance(document.values, dict | None):
            raise InputError(f'{file}, line 1: a config is made of "key: value" lines.')
        if not at and (header := re.match(rb"\s*#\s*@package\s+([\w.]+)", file.read_bytes())):
            place = f"_global_.{header[1].decode()}"
        parts = [part for part in place.split(".") if part not in ("", "_here_", "_global_")]
        package = parts if place.startswith("_global_") else [*package, *parts]
        return self._composed(document.values or {}, posixpath.dirname(stem), package, depth + 1)

    def _option(self, reference: re.Match[str]) -> str:
        self.budget.spend(characters=len(option := self.options.get(reference[1], reference[0])))
        return option


def _merge(into: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, dict) and isinstance(into.get(name), dict):
            _merge(into[name], value)
        elif value != "???" or name not in into:
            into[name] = value


def interpolated(name: str, values: dict[str, Any], algorithm: str) -> dict[str, Any]:
    """With each `${...}` written out. What the file lacks is verl's default, and the environment is never read."""
    return _Interpolation(name, values, algorithm).section(values, ())


class _Interpolation:
    def __init__(self, name: str, values: dict[str, Any], algorithm: str) -> None:
        self.root, self.algorithm, self.budget = values, algorithm, _Budget(name)

    def section(self, values: dict[str, Any], key: tuple[str, ...]) -> dict[str, Any]:
        resolved: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, dict):
                resolved[name] = self.section(value, (*key, name))
                continue
            try:
                resolved[name] = self.value(value, (*key, name), len(key))
            except _Unresolved as error:
                resolved[name] = Unknown(str(error))
        return resolved

    def value(self, value: Any, key: tuple[str, ...], depth: int) -> Any:
        self.budget.spend(1, len(value) if isinstance(value, str) else 0, depth)
        if isinstance(value, dict):
            self.budget.spend(characters=sum(map(len, value)))
            return {name: self.value(item, (*key, name), depth + 1) for name, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, (*key, str(at)), depth + 1) for at, item in enumerate(value)]
        if value == "???":
            return None
        return self.text(value, key, depth) if isinstance(value, str) and "${" in value else value

    def text(self, text: str, key: tuple[str, ...], depth: int) -> Any:
        parts: list[Any] = []
        inner: list[str] = []
        level = 0
        for token in filter(None, _TOKEN.split(text)):
            if level:
                level += (token in ("${", "{")) - (token == "}")
                if level:
                    inner.append(token)
                else:
                    parts.append(self.reference("".join(inner).strip(), key, depth + 1))
            elif token == "${":
                level, inner = 1, []
            else:
                parts.append("${" if token == r"\${" else token)
        if level:
            raise _Unresolved("It has a ${ that is never closed.")
        return parts[0] if len(parts) == 1 else "".join(map(str, parts))

    def reference(self, text: str, key: tuple[str, ...], depth: int) -> Any:
        self.budget.spend(1, len(text), depth)
        resolver, arguments = text.split(":", 1) if re.match(r"[\w.]+:", text) else ("", text)
        if resolver not in ("", "oc.select", "oc.env"):
            raise _Unresolved("Its ${...} calls a resolver, and none is run. Write the value out.")
        path, has_default, default = (part.strip() for part in arguments.partition(","))
        if resolver != "oc.env":
            found = self.looked_up(str(self.text(path, key, depth)), key, depth)
            if found is not _ABSENT:
                return found
        elif "reward_kwargs" in key and not has_default:
            return f"${{{path}}}"  # a reward's args read the environment too
        elif path == "HOME":
            return "~"
        if not has_default:
            source = "the environment" if resolver == "oc.env" else "a key that the file lacks"
            raise _Unresolved(f"Its ${{...}} reads {source}. Write the value out.")
        return self.text(default.strip("'\""), key, depth) if "${" in default else _scalar(default)

    def looked_up(self, path: str, key: tuple[str, ...], depth: int) -> Any:
        dots = len(path) - len(path.lstrip("."))
        parts = (*(key[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", path))
        value: Any = self.root
        for part in parts:
            if isinstance(value, list) and part.isdecimal() and len(part) < 9 and int(part) < len(value):
                value = value[int(part)]
            elif isinstance(value, dict) and part in value:
                value = value[part]
            else:
                row = VERL.by_name.get(".".join(parts))
                default = row and row.default_for(self.algorithm)
                return _ABSENT if default is None else default
        return self.value(value, parts, depth)


def _scalar(text: str) -> Any:
    try:
        return parse_yaml(text, "", Path(), is_file=False).values
    except InputError:
        return text
