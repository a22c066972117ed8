"""report.html: what goes on the page. page.html lays it out, and escapes all of it."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import jinja2
from markupsafe import Markup

from syncline.errors import InputError
from syncline.files import replace_file
from syncline.report import charts
from syncline.report.example import read_example, shortened
from syncline.report.excerpts import as_text, clipped, sample_excerpts, thumbnails_at
from syncline.report.folder import EXAMPLE, THUMBNAILS, start_of
from syncline.report.history import Curve, History, by_dotted_key, read_history
from syncline.report.metrics import UNFILTERED
from syncline.report.scrubbing import inert

# The charts that are shown first, if the run has the metric. Every other metric follows under its own name.
_SECTIONS = {
    "Training": {
        "reward": "Reward",
        "loss": "Loss",
        "divergence": "Divergence from the teacher",
        "accuracy": "Accuracy",
        "rewards/accuracies": "Accuracy",
        "margin": "Margin",
        "rewards/margins": "Margin",
        "completions/mean_length": "Completion length",
        "kl": "KL to the reference",
        "entropy": "Entropy",
        "grad_norm": "Gradient norm",
        "frac_reward_zero_std": "Uniform groups",
        "completions/clipped_ratio": "Cut off",
        "learning_rate": "Learning rate",
    },
    "Evaluation": {
        "eval/reward": "Reward",
        "eval/pass@1": "Accuracy",
        "eval/loss": "Loss",
        "eval/divergence": "Divergence from the teacher",
        "eval/accuracy": "Accuracy",
        "eval/rewards/accuracies": "Accuracy",
        "eval/rewards/margins": "Margin",
        "eval/logps/accuracies": "Chosen is likelier",
        "eval/completions/mean_length": "Completion length",
    },
    "Critic": {
        "critic/loss": "Loss",
        "critic/explained_variance": "Explained variance",
        "critic/mean_value": "Mean value",
        "critic/mean_return": "Mean return",
    },
    "Tools": {
        "tools/call_frequency": "Calls an episode",
        "tools/failure_frequency": "Calls that failed",
        "episodes/mean_turns": "Turns an episode",
        "episodes/mean_sequences": "Sequences an episode",
        "episodes/failed": "Episodes that failed",
    },
    "Time": {"step_time": "Seconds a step", "trainer_idle_ratio": "Trainer waiting"},
    "Staleness": {
        "sampling/sampling_logp_difference/mean": "Sampler against trainer",
        "off_policy_consumed": "Stale samples so far",
        "version_span_mean": "Versions within a sample",
        "partial_ratio": "Samples that span versions",
        "sampling/effective_sample_size": "Effective sample size",
    },
}
_PHASES = ("time/sample", "time/score", "time/update", "time/sync")
_MOST_METRICS = 100  # in a section
_LARGEST = 1e100  # so that a sum can't overflow
_PAGE_START = re.compile(
    rb'\s*<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    rb'<meta http-equiv="Content-Security-Policy" [^>]*>\n<meta name="viewport" [^>]*>\n'
    rb"<title>[^<]* \xc2\xb7 syncline</title>"
)


def is_report(path: Path) -> bool:
    """Whether this is a page that syncline wrote, and so may replace."""
    return _PAGE_START.match(start_of(path, 2**16)) is not None


def write_report(run_dirs: Sequence[Path], output: Path, ending: str | None = None) -> None:
    """`ending` says why the run ended early, which its folder doesn't record."""
    if os.path.lexists(output) and not is_report(output):
        raise InputError(
            f"{output} is not a report that syncline wrote, so it stays. Move it, or name another with --output."
        )
    try:
        page = _render([read_history(path) for path in dict.fromkeys(run_dirs)], ending)
    except OSError as error:
        raise InputError(f"Can't read {error.filename}: {error.strerror}.") from error
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        replace_file(output, [page.encode()])
    except OSError as error:
        raise InputError(f"Can't write to {output}: {error.strerror}.") from error


def _render(runs: Sequence[History], ending: str | None) -> str:
    last_step = max(map(_last_step, runs))
    metrics = list(dict.fromkeys(name for run in runs for name in run.curves))

    def panel(title: str, name: str) -> charts.Chart:
        return charts.chart(title, name, [run.curves.get(name, []) for run in runs], last_step)

    def plotted(name: str) -> str:
        return UNFILTERED + name if UNFILTERED + name in metrics else name

    def main_panel(title: str, name: str) -> charts.Chart:
        return charts.chart(title, plotted(name), [_main_curve(run, name) for run in runs], last_step)

    def values(name: str) -> set[float]:
        return {value for run in runs for _, value in run.curves.get(name, [])}

    titles = {section: dict(named) for section, named in _SECTIONS.items()}
    titles["Evaluation"] |= {n: n[5:] for n in metrics if n.startswith("eval/pass@") and n != "eval/pass@1"}
    if any(values("eval/unscored")):
        titles["Evaluation"]["eval/unscored"] = "Unscored, left out of the accuracy"
    parts = [name for name in metrics if name.startswith("rewards/") and name.endswith("/mean")]
    titles["Training"] |= {name: f"Reward: {name[8:-5]}" for name in parts if len(parts) > 1}
    titles["Training"] |= {name: name[5:] for name in metrics if name.startswith("flow/")}
    titles = {section: dict(islice(named.items(), _MOST_METRICS)) for section, named in titles.items()}
    shown = {plotted(name) for named in titles.values() for name in named}
    others = sorted(set(metrics) - shown)
    varying = [name for name in others[:_MOST_METRICS] if len(values(name)) > 1]
    settings = [by_dotted_key(run.config) for run in runs]
    return _template().render(
        runs=[_summary(*run) for run in zip(runs, _labels(runs), settings, strict=True)],
        has_pictures=any((run.path / THUMBNAILS).exists() for run in runs),
        ending=ending and clipped(ending),
        sections={
            section: [main_panel(title, name) for name, title in named.items() if name in metrics]
            for section, named in titles.items()
        },
        others=[panel(name, name) for name in varying],
        constants={name: values(name).pop() for name in others[:_MOST_METRICS] if name not in varying},
        left_out=len(others[_MOST_METRICS:]),
        settings={
            key: [as_text(own[key]) if key in own else "" for own in settings]
            for key in dict.fromkeys(key for own in settings for key in own)
        },
    )


@cache
def _template() -> jinja2.Template:
    def source(name: str) -> str:
        return files(__package__).joinpath(name).read_text(encoding="utf-8")

    def shown(value: Any) -> Any:
        return value if isinstance(value, Markup | int | float) else inert(str(value))

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=shown)
    environment.filters |= {"figure": charts.figure, "duration": _duration}
    script = source("page.js")  # the browser is told to run this and nothing else
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    fixed = {"style": Markup(source("page.css")), "script": Markup(script), "script_digest": digest}
    return environment.from_string(source("page.html"), fixed | {"plot": charts})


def _labels(runs: Sequence[History]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    paths = [run.path.resolve().parts for run in runs]
    length = next(
        (n for n in range(1, max(map(len, paths))) if len({p[-n:] for p in paths}) == len(paths)), 1
    )
    return [str(Path(*path[-length:])) for path in paths]


def _main_curve(run: History, name: str) -> Curve:
    """From before dynamic sampling's filter, at the steps that had one."""
    curve, unfiltered = run.curves.get(name, []), dict(run.curves.get(UNFILTERED + name, []))
    return sorted((dict(curve) | unfiltered).items()) if unfiltered else curve


def _last_step(run: History) -> int:
    return max((curve[-1][0] for curve in run.curves.values()), default=0)


def _summary(run: History, label: str, settings: dict[str, Any]) -> dict[str, Any]:
    seconds = {name: sum(min(value, _LARGEST) for _, value in curve) for name, curve in run.curves.items()}
    others = [name for name in seconds if name.startswith("time/") and name not in _PHASES]
    phases = [*_PHASES, *others][:_MOST_METRICS]
    return {
        "label": label,
        "algorithm": settings.get("algorithm.name", ""),
        "model": settings.get("model.path", ""),
        "steps": _last_step(run),
        "max_steps": settings.get("max_steps"),
        "seconds": seconds.get("step_time", 0),
        "changes": _changes(run),
        "phases": [(i, name[5:], seconds[name]) for i, name in enumerate(phases) if seconds.get(name, 0) > 0],
        "warnings": run.warnings,
        "example": shortened(read_example(run.path / EXAMPLE)),
        "example_thumbnails": thumbnails_at(run.path, 0),
        "samples": sample_excerpts(run.path),
    }


def _changes(run: History) -> list[tuple[str, float, float]]:
    """The main figures at the start and at the end. One step's are noisy, so those are means over a tenth."""
    changes = []
    for section, prefix in (("Evaluation", "Held-out"), ("Training", "Training")):
        if name := next((name for name in _SECTIONS[section] if name in run.curves), None):
            values = [value for _, value in _main_curve(run, name)]
            count = max(1, len(values) // 10) if section == "Training" else 1
            title = f"{prefix} {_SECTIONS[section][name].lower()}"
            changes.append((title, mean(values[:count]), mean(values[-count:])))
    return changes


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{charts.figure(seconds / size)} {unit}"
