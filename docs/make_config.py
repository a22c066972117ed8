"""Writes docs/config.md from the config classes and the docstrings under their fields.

Run it with `python docs/make_config.py`.
"""

import ast
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from syncline.config import limits
from syncline.config.keys import child, choices, fields, is_section, kinds, options
from syncline.config.schema import Config

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """\
<!-- Written by make_config.py from the docstrings in src/syncline/config/. Edit those, and run it. -->

# Config

A config is a YAML file. On the command line, `key.path=value` replaces the whole value at a key. The value is
YAML, and may name a section that the file leaves out. `rewards.N=` at the list's length appends.

Paths in the file are relative to the file. `output_dir`, and paths on the command line or in a dict, are
relative to the current folder. An unknown key and a key given twice are refused, and so is a key that can have
no effect, such as `rollout.temperature` in SFT.
"""
LIMITS = """
## Limits

A file may have 1 MiB of text, 32 levels and 20,000 values, with its aliases expanded, and a dict 1,000,000 values.
Without `cluster.address`, a layout may have 64 ranks, or one for each core. A run raises its soft limit on open
files (`ulimit -n`), and needs a hard limit of 128, and 8 more for each rank. A batch may have 65,536 rows more than
the data has.

| Keys, in any section | At most |
|---|---|"""
HEADER = "| Key | Default | Meaning |\n|---|---|---|"


@cache
def docstrings(section: type[BaseModel]) -> dict[str, str]:
    """By key, as users spell it."""
    found = {}
    for base in reversed(section.__mro__[: section.__mro__.index(BaseModel)]):
        definition: Any = ast.parse(inspect.getsource(base)).body[0]
        for line, below in pairwise(definition.body):
            match line, below:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = " ".join(text.split())
    return {field.alias or name: found[name] for name, field in section.model_fields.items() if name in found}


def sections_in(annotation: Any) -> tuple[str, list[type[BaseModel]]]:
    """The sections that a key holds, and what stands between the key and their keys."""
    for step, part in ((".", None), (".NAME.", "NAME"), (".N.", 0)):
        inner = annotation if part is None else child(annotation, part)
        if sections := [option for option, _ in options(inner) if is_section(option)]:
            return step, sections
    return "", []


def keys_of(sections: list[type[BaseModel]], prefix: str) -> Iterator[tuple[str, FieldInfo, str]]:
    """Each key with its field and description. A key that several alternatives share comes once."""
    for name in dict.fromkeys(name for section in sections for name in fields(section)):
        texts = [docstrings(section)[name] for section in sections if name in docstrings(section)]
        if not texts:
            raise ValueError(f"{prefix}{name} has no description. Put a docstring under its field.")
        yield prefix + name, next(fields(s)[name] for s in sections if name in fields(s)), texts[0]


def default_of(field: FieldInfo) -> str:
    if field.is_required() or isinstance(default := field.get_default(call_default_factory=True), BaseModel):
        return ""
    text = yaml.safe_dump([to_jsonable_python(default)], default_flow_style=True, width=1000)
    return f"`{text.strip()[1:-1]}`"


def row(key: str, field: FieldInfo, text: str) -> str:
    allowed = [f"`{choice}`" for choice in choices(field.annotation)]
    if any(word != default_of(field) and word not in text for word in allowed):
        text += f" {'One of' if len(kinds(field.annotation)) == 1 else 'Or'} {', '.join(allowed)}."
    return f"| `{key}` | {default_of(field)} | " + text.replace("|", r"\|") + " |"


def rows_under(key: str, field: FieldInfo, homes: dict[type[BaseModel], str]) -> Iterator[str]:
    """A section that is used in several places has its rows in one of them, its home."""
    step, sections = sections_in(field.annotation)
    for inner_key, inner, text in keys_of(sections, key + step):
        held = sections_in(inner.annotation)[1]
        if held and (home := homes.setdefault(held[0], inner_key)) != inner_key:
            yield row(inner_key, inner, f"{text} It takes the keys of `{home}`.")
        else:
            yield row(inner_key, inner, text)
            yield from rows_under(inner_key, inner, homes)


def limits_table() -> list[str]:
    by_limit: dict[int, list[str]] = {}
    for name, most in limits.LIMITS.items():
        by_limit.setdefault(most, []).append(f"`{name}`")
    rows = [
        *((", ".join(names), most) for most, names in by_limit.items()),
        *(
            (f"`{name}`: more is taken, and counts as this", int(most))
            for name, most in limits.CEILINGS.items()
        ),
        ("Any other whole number", limits.MOST_WHOLE),
        ("`dp * tp * pp`", limits.MOST_RANKS),
        ("`pp * chunks * num_micro_batches`", limits.MOST_PIPELINE_PASSES),
        (
            "`batch_size * num_generations`, times any `max_staleness` and `max_draw_batches`",
            limits.MOST_COMPLETIONS,
        ),
    ]
    return [LIMITS, *(f"| {what} | {'2^128' if most == 2**128 else f'{most:,}'} |" for what, most in rows)]


def page(config: type[BaseModel] = Config) -> str:
    keys = list(keys_of([config], ""))
    homes = {section: key for key, field, _ in keys for section in sections_in(field.annotation)[1]}
    parts = [INTRODUCTION, HEADER, *(row(*entry) for entry in keys if entry[0] not in homes.values())]
    for key, field, text in keys:
        if key in homes.values():
            parts += [f"\n## `{key}`\n\n{text}\n", HEADER, *rows_under(key, field, homes)]
    return "\n".join([*parts, *(limits_table() if config is Config else [])]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
