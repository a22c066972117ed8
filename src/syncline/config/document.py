"""A config before it is checked: plain values, and where each was written.

It builds on PyYAML, as ruamel.yaml refuses or changes some valid configs. tests/config/test_document.py shows each.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from syncline.config.keys import Key, dotted
from syncline.config.text import as_text, read_bytes
from syncline.errors import InputError

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 20_000  # counted after aliases are expanded

_TOO_BIG = "over 1 MiB, the limit for a config. Is this a data file?"
_MOST_DIGITS = 1000  # Python refuses to print a much longer number
_TAG = "tag:yaml.org,2002:"
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?0[0-9_]+|.*:.*")


class OverLimit(InputError):
    """A config too large to read."""


class _TooMuch(Exception):
    def __init__(self, line: int | None) -> None:
        self.line = line


class _Loader(yaml.SafeLoader):
    """Stops at the limits as it goes: PyYAML would take many seconds over a whole megabyte."""

    depth = count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth, self.count = self.depth + 1, self.count + 1
        if self.depth > MAX_DEPTH + 1 or self.count > MAX_VALUES:
            raise _TooMuch(self.line + 1)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def scan_flow_scalar(self, style: Any) -> Any:
        try:
            token = super().scan_flow_scalar(style)
            # JSON, which is YAML too, escapes an emoji as two halves.
            token.value = token.value.encode("utf-16-le", "surrogatepass").decode("utf-16-le")
        except (ValueError, OverflowError):
            raise yaml.MarkedYAMLError(
                problem="a \\u escape is not a character", problem_mark=self.get_mark()
            ) from None
        return token


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# PyYAML follows YAML 1.1, in which 2e-5 is text. The dumper must know too, to quote text that looks so.
for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(
        _TAG + "float",
        re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+$"),
        list("-+.0123456789"),
    )
# A reward's `args` may hold any Python object, and the record of the run must still be written.
_Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(repr(value)))


@dataclass(frozen=True)
class Origin:
    """Where a value was written."""

    source: str  # "run.yaml", "override seed=1" or "config"
    folder: Path  # what its paths are relative to
    line: int | None = None
    text: str | None = None  # a scalar as it was typed

    @property
    def place(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"


@dataclass
class Document:
    values: Any
    origins: dict[Key, Origin]  # always has the root, ()
    faults: list[str] = field(default_factory=list)

    def origin(self, key: Key) -> Origin:
        """That of the key, or of the nearest section around it."""
        while key not in self.origins:
            key = key[:-1]
        return self.origins[key]


def to_yaml(values: Any, **style: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, **style)


def read_yaml(name: str, under: Key = ()) -> Document:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.isdir(path):
        inside = os.path.join(name, "config.yaml")
        fix = f"Did you mean {inside}?" if os.path.isfile(path / "config.yaml") else "Name a YAML file."
        raise InputError(f"{name} is a folder. {fix}")
    if len(data := read_bytes(path, name, MAX_CONFIG_BYTES + 1)) > MAX_CONFIG_BYTES:
        raise OverLimit(f"{name}: {_TOO_BIG}")
    return parse_yaml(as_text(data, name), name, path.parent, under)


def parse_yaml(text: str, source: str, folder: Path, under: Key = (), *, is_file: bool = True) -> Document:
    """Read a whole config or, with `under`, the value of that one key. Only a file's lines are counted."""
    if len(text) > MAX_CONFIG_BYTES:
        raise OverLimit(f"{source}: {_TOO_BIG}")
    reader = _Reader(source, folder, under, is_file)
    try:
        node = yaml.compose(text, Loader=_Loader)
        reader.document.values = None if node is None else reader.value(node, under, None)
    except yaml.YAMLError as error:
        raise InputError(reader.syntax_fault(error, text)) from None
    except _TooMuch as error:
        raise OverLimit(
            f"{reader.origin(error.line).place}: a config may have {MAX_DEPTH} levels, {MAX_VALUES:,} values and "
            "1 MiB of text, with its aliases (*name) expanded. Make it smaller."
        ) from None
    return reader.document


class _Reader:
    """Turns YAML nodes into values. PyYAML's own constructor forgets lines and lets a repeated key win."""

    def __init__(self, source: str, folder: Path, under: Key, counts_lines: bool) -> None:
        self.source, self.folder, self.counts_lines = source, folder, counts_lines
        self.document = Document(None, {under: Origin(source, folder)})
        self.scalars = _Loader("")
        self.count = self.characters = 0

    def origin(self, line: int | None, text: str | None = None) -> Origin:
        return Origin(self.source, self.folder, line if self.counts_lines else None, text)

    def value(self, node: yaml.Node, key: Key, line: int | None) -> Any:
        self.count_one(node, len(key), line)
        self.document.origins[key] = self.origin(
            line, node.value if isinstance(node, yaml.ScalarNode) else None
        )
        if isinstance(node, yaml.MappingNode):
            entries = self.entries(node, key, len(key)).items()
            return {name: self.value(item, (*key, name), at) for name, (at, item) in entries}
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*key, i), _line(item)) for i, item in enumerate(node.value)]
        return self.scalar(node)

    def count_one(self, node: yaml.Node, depth: int, line: int | None) -> None:
        self.count += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_DEPTH or self.count > MAX_VALUES or self.characters > MAX_CONFIG_BYTES:
            raise _TooMuch(line)

    def scalar(self, node: yaml.Node) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if kind in ("timestamp", "value", "merge"):
            return node.value
        if kind in ("int", "float") and _OCTAL_OR_BASE_60.fullmatch(node.value):
            return node.value  # YAML 1.1 reads 010 as 8 and 1:30 as 90
        if kind == "bool" and node.value.lower() not in ("true", "false"):
            return node.value  # and Norway's NO as false
        if kind == "int" and len(node.value) > _MOST_DIGITS:
            problem = f"a number is over the limit of {_MOST_DIGITS:,} digits"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        try:
            return self.scalars.construct_object(node, deep=True)
        except (ValueError, LookupError):
            raise yaml.MarkedYAMLError(problem=f"not a valid {kind}", problem_mark=node.start_mark) from None

    def entries(self, node: yaml.Node, key: Key, depth: int) -> dict[str, tuple[int, yaml.Node]]:
        """Each name of a mapping with its line and value, those merged in by `<<` included."""
        if not isinstance(node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem="<< needs a mapping", problem_mark=node.start_mark)
        own: dict[str, tuple[int, yaml.Node]] = {}
        merged: dict[str, tuple[int, yaml.Node]] = {}
        for name, item in node.value:
            self.count_one(name, depth, _line(name))
            if not isinstance(name, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=name.start_mark)
            if name.tag == _TAG + "merge":
                for other in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    merged = self.entries(other, key, depth + 1) | merged
                continue
            if name.value in own:
                first = f", first on line {own[name.value][0]}" if self.counts_lines else ""
                self.document.faults.append(
                    f"{self.origin(_line(name)).place}: {dotted((*key, name.value))} is given twice{first}. "
                    "Keep one."
                )
            own[name.value] = (_line(name), item)
        return merged | own

    def syntax_fault(self, error: yaml.YAMLError, text: str) -> str:
        if isinstance(error, yaml.reader.ReaderError):
            place = self.origin(text.count("\n", 0, error.position) + 1).place
            return f"{place}: YAML does not allow the character U+{error.character:04X}. Remove it."
        assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None
        line = error.problem_mark.line
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if error.context_mark and error.context_mark.line != line and self.counts_lines:
            problem = f"{error.context} from line {error.context_mark.line + 1}, {error.problem}"
        # What follows a * or ! may be a password that lacks its quotes.
        problem = re.sub(r"(alias|anchor|tag|handle) '.*'", r"\1", problem)
        nearby = "".join(text.split("\n")[max(line - 1, 0) : line + 1])
        if "'\\t'" in problem:
            fix = "Use spaces, not tabs."
        elif stuck := re.search(r"^[ -]*\w+:\xa0", "\n".join(text.split("\n")[: line + 1]), re.MULTILINE):
            fix = f"Replace the no-break space (U+00A0) after {stuck[0].strip()} with a plain space."
        elif "\xa0" in nearby:
            fix = "Replace the no-break space (U+00A0) here or on the line before with a plain space."
        elif self.counts_lines:
            fix = "Check the indentation and the space after each colon; put odd text in 'single quotes'."
        else:
            fix = "To give it as text, quote it for YAML as well as for the shell: key=\"'text'\"."
        return f"{self.origin(line + 1).place}: not valid YAML ({problem}). {fix}"


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1
