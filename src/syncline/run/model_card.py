"""The README.md that goes to the hub with a run's result.

It takes only the settings that are listed here, and of a local file only its name.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

import xxhash
import yaml

from syncline.config.algorithm import ALGORITHMS
from syncline.config.checkpoint import SETUP_CHANGES
from syncline.config.paths import hub_dataset
from syncline.config.schema import Config
from syncline.report.folder import Record
from syncline.report.history import figures
from syncline.report.scrubbing import one_line

_SEAL = "\n<!-- syncline replaces this card at each push, unless it has been edited. {} -->\n"
_SETTINGS = {
    "optimizer": (
        *("name", "learning_rate", "schedule", "min_learning_rate", "warmup_steps", "warmup_ratio"),
        *("weight_decay", "max_grad_norm"),
    ),
    "rollout": ("temperature", "top_p", "top_k", "max_completion_length"),
    "eval": ("temperature", "top_p", "top_k", "max_completion_length", "num_generations"),
    "lora": ("adapter", "rank", "alpha", "target_modules", "modules_to_save"),
}
_OF_ALGORITHM = ("name", "loss_type", "num_generations", "beta")  # and any other that isn't at its default
_HELD_OUT_FIGURES = re.compile(
    r"(?s)eval/(?!.*(std|failed|entropy|clipped_ratio|m(in|ax)_length|split_rows)$).*"
)
_STEP_FIGURES = ("loss", "reward", "kl", "accuracy", "rewards/accuracies", "completions/mean_length")


def model_card(config: Config, log: Iterable[Record], from_python: Collection[str]) -> str:
    """`log` is metrics.jsonl. `from_python` are the keys, such as `data.train`, that a script has replaced."""
    steps, evaluations, rewards = _summary(log)
    repository, base, title = str(config.export.push_to_hub), config.model.path, config.algorithm.title
    train, held_out = (_paths(config, key, from_python) for key in ("data.train", "data.eval"))
    on_hub = (hub_dataset(path, Path()) for path in train or () if not os.path.isabs(path))
    metadata = {
        "library_name": "transformers",
        "base_model": None if os.path.isabs(base) or base == repository else base,
        "datasets": sorted({found["name"] for found in on_hub if found}),
        "tags": ["syncline", config.algorithm.name, *["lora"] * bool(config.lora)],
    }
    start, teacher = config.checkpoint.load_from, config.roles.teacher
    facts = {
        "Base model": _named(base, config.model.revision),
        "Started from": start and _named(start),
        "Teacher": teacher and _named(teacher.model.path, teacher.model.revision),
        "Method": f"{title}{' with LoRA' * bool(config.lora)}, by syncline {version('syncline')}",
        "Data": _listed(train),
        "Held-out data": _listed(held_out),
        "Rewards": ", ".join(map(_literal, rewards)),
    }
    settings = _settings(config, has_evaluated=bool(evaluations))
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value})}---",
        f"# {_literal(repository)}",
        "\n".join(f"- {name}: {value}" for name, value in facts.items() if value),
        *['The weights are merged. `adapter/` has the adapter alone: give PEFT `subfolder="adapter"`.']
        * bool(config.lora),
        *_figures("Held-out figures", evaluations, _HELD_OUT_FIGURES.fullmatch),
        *_figures("Training figures", steps, _STEP_FIGURES.__contains__),
        "## Settings",
        _table(["Key", "Value"], ([_literal(key), _literal(value)] for key, value in settings)),
    ]
    return _sealed("\n\n".join(parts) + "\n")


def is_unedited(card: str) -> bool:
    """Whether it is just as `model_card` gave it, for any run."""
    return card == _sealed(card.rpartition(_SEAL.partition("{")[0])[0])


def _sealed(text: str) -> str:
    return text + _SEAL.format(xxhash.xxh3_64_hexdigest(text.encode()))


def _summary(log: Iterable[Record]) -> tuple[list[Record], list[Record], list[str]]:
    """The first and last step, the first and last evaluation that compare, and the rewards that scored any step."""
    steps: list[Record] = []
    evaluations: list[Record] = []
    names: set[str] = set()
    for line in log:
        if evaluations and line.get(SETUP_CHANGES, 0) > evaluations[0].get(SETUP_CHANGES, 0):
            evaluations.clear()
        (steps if "loss" in line else evaluations)[1:] = [line]
        names.update(line)
    rewards = (re.fullmatch(r"rewards/(.*)/mean", name) for name in sorted(names))
    return steps, evaluations, [found[1] for found in rewards if found]


def _paths(config: Config, key: str, from_python: Collection[str]) -> list[str] | None:
    return (
        None if key in from_python else [path for at, path in config.data.paths.items() if at.startswith(key)]
    )


def _settings(config: Config, has_evaluated: bool) -> Iterator[tuple[str, str]]:
    values = config.stored()
    values["optimizer"] = config.optimizer.resolved(config.algorithm.learning_rate).model_dump()
    values["eval"] |= config.eval_rollout.model_dump(include=set(_SETTINGS["eval"]))
    read = ALGORITHMS[config.algorithm.name].read
    shown = {*_OF_ALGORITHM, *config.algorithm.changed(*read)}
    sections = {"algorithm": tuple(filter(shown.__contains__, read)), **_SETTINGS}
    if not (config.algorithm.is_online and has_evaluated):
        del sections["eval"]
    if not config.algorithm.is_online:
        del sections["rollout"]
    found = {key: values[key] for key in ("max_steps", "epochs", "batch_size", "seed")}
    for section, keys in sections.items():
        named = (key.removesuffix("_") for key in keys)
        found |= {f"{section}.{key}": (values[section] or {}).get(key) for key in named}
    for key, value in found.items():
        if value not in (None, []):
            items = value if isinstance(value, list) else [value]
            yield key, ", ".join(_without_folder(str(each)) for each in items)


def _figures(title: str, lines: list[Record], is_shown: Callable[[str], object]) -> list[str]:
    columns = [figures(line) for line in lines]
    names = dict.fromkeys(name for column in columns for name in column if is_shown(name))
    rows = (
        [_literal(name), *(f"{column[name]:.4g}" if name in column else "" for column in columns)]
        for name in names
    )
    head = ["Metric", *(f"Step {line['step']}" for line in lines)]
    return [f"## {title}", _table(head, rows)] if names else []


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _listed(paths: list[str] | None) -> str:
    return "rows given from Python" if paths is None else ", ".join(map(_named, paths))


def _named(path: str, revision: str | None = None) -> str:
    if os.path.isabs(path):
        return f"{_literal(_without_folder(path))} (local)"
    return _literal(path) + (f" at {_literal(revision)}" if revision else "")


def _without_folder(text: str) -> str:
    return os.path.basename(text) if os.path.isabs(text) else text


def _literal(text: str) -> str:
    """Markdown that shows as that very text, in a table too."""
    text = one_line(text)
    if re.fullmatch(r"\w[\w./@:,+ -]*", text):
        return f"`{text}`"
    return "<code>" + "".join(each if each.isalnum() else f"&#{ord(each)};" for each in text) + "</code>"
