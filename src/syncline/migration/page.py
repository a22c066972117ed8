"""A translation as YAML. Comments say where each value is from, and list the keys that were left."""

import json
import math
import textwrap
from collections.abc import Iterator
from typing import Any

from syncline.config.document import to_yaml
from syncline.config.keys import all_keys, dotted
from syncline.config.schema import Config
from syncline.config.secrets import redacted
from syncline.migration.migrate import nested
from syncline.migration.translation import Translation

_WIDTH = 110


def page(t: Translation, name: str) -> str:
    omissions = _by_reason(t, matters=True), _by_reason(t, matters=False)
    order = {dotted(key): at for at, key in enumerate(all_keys(Config))}
    return "\n".join(
        [
            *_comment(f"From {name}, a config for {t.framework.name}."),
            *_list("To do before training", t.to_do),
            *_list("Not carried over, so the run may differ", omissions[0]),
            *_list("Assumed, or different here", t.notes),
            "",
            *_section(t, nested(t), "", order),
            *[""] * bool(omissions[1]),
            *list(_list("Not carried over, and the model learns the same", omissions[1]))[1:],
        ]
    )


def warnings(t: Translation) -> list[str]:
    """What a person should see even if the page goes to a file."""
    left = [f"not carried over: {line}" for line in _by_reason(t, matters=True)]
    return [_one_line(line) for line in dict.fromkeys([*t.to_do, *left, *t.notes])]


def _by_reason(t: Translation, *, matters: bool) -> list[str]:
    """Never their values, since any may be a secret."""
    keys: dict[str, list[str]] = {}
    for key, omission in t.omissions().items():
        if omission.matters == matters:
            keys.setdefault(omission.why, []).append(redacted(key))
    return [f"{', '.join(names)}: {why}" for why, names in keys.items()]


def _one_line(text: str) -> str:
    """So that no name can end its comment, or hold what YAML refuses."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _comment(text: str, first: str = "# ", rest: str = "# ") -> list[str]:
    whole: Any = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(_one_line(text), _WIDTH, initial_indent=first, subsequent_indent=rest, **whole)


def _list(title: str, items: list[str]) -> Iterator[str]:
    if items:
        yield from ("#", f"# {title}:")
    for item in dict.fromkeys(items):
        yield from _comment(item, "# - ", "#   ")


def _section(t: Translation, values: dict[str, Any], prefix: str, order: dict[str, int]) -> Iterator[str]:
    for name in sorted(values, key=lambda name: order.get(prefix + name, len(order))):
        if (setting := t.settings.get(prefix + name)) is None:
            yield f"{name}:"
            yield from (f"  {line}" for line in _section(t, values[name], f"{prefix}{name}.", order))
            continue
        value = values[name]
        lines = [f"{name}: {_inline(value)}"]
        if isinstance(value, list) and len(lines[0]) > _WIDTH // 2:
            lines = [f"{name}:", *(f"  - {_inline(item)}" for item in value)]
        origin = "; ".join(
            filter(None, [", ".join(dict.fromkeys(setting.given)), *dict.fromkeys(setting.assumed)])
        )
        if origin in ("", prefix + name):
            yield from lines
        elif len(lines[0]) + len(origin) < _WIDTH:
            yield from (f"{lines[0]}  # {_one_line(origin)}", *lines[1:])
        else:
            yield from (*_comment(origin), *lines)


def _inline(value: Any) -> str:
    text = to_yaml([value], default_flow_style=True, width=math.inf).strip()[1:-1]
    return json.dumps(value, default=repr) if "\n" in text else text
