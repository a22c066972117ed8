"""report.html: what goes on the page. page.html lays it out, and escapes all of it."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from syncline.errors import InputError
from syncline.files import replace_file
from syncline.report import charts
from syncline.report.before_after import before_and_after
from syncline.report.best import find_best
from syncline.report.eval_samples import SavedEvaluations
from syncline.report.example import read_example, shortened
from syncline.report.excerpts import as_text, clipped, sample_excerpts, thumbnails_at
from syncline.report.folder import EXAMPLE, THUMBNAILS, start_of
from syncline.report.history import History, read_history
from syncline.report.metrics import UNFILTERED, bounded
from syncline.report.scrubbing import inert, one_line
from syncline.report.sections import MOST_METRICS, ends, main_curve, main_metrics, section_titles
from syncline.report.seeds import SeedGroup, comparison_lines, differing, over_seeds, seed_groups
from syncline.report.thumbnails import Thumbnails

_PHASES = ("time/sample", "time/score", "time/update", "time/sync")
_PAGE_START = re.compile(
    rb'\s*<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    rb'<meta http-equiv="Content-Security-Policy" [^>]*>\n<meta name="viewport" [^>]*>\n'
    rb"<title>[^<]* \xc2\xb7 syncline</title>"
)


def is_report(path: Path) -> bool:
    """Whether this is a page that syncline wrote, and so may replace."""
    return _PAGE_START.match(start_of(path, 2**16)) is not None


def write_report(run_dirs: Sequence[Path], output: Path, ending: str | None = None) -> str:
    """Gives its gist, for a terminal. `ending` says why the run ended early, which its folder doesn't record."""
    if os.path.lexists(output) and not is_report(output):
        raise InputError(
            f"{output} is not a report that syncline wrote, so it stays. Move it, or name another with --output."
        )
    try:
        runs = [read_history(path) for path in {path.resolve(): path for path in run_dirs}.values()]
        summaries, groups = (
            [_summary(*run) for run in zip(runs, _labels(runs), strict=True)],
            seed_groups(runs),
        )
        page = _render(runs, summaries, groups, ending)
    except OSError as error:
        raise InputError(f"Can't read {error.filename}: {error.strerror}.") from error
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        replace_file(output, [page.encode()])
    except OSError as error:
        raise InputError(f"Can't write to {output}: {error.strerror}.") from error
    return "\n".join(_gist(runs, summaries, groups))


def _gist(runs: Sequence[History], summaries: list[dict[str, Any]], groups: list[SeedGroup]) -> Iterator[str]:
    if len(runs) > 1:
        yield from comparison_lines(runs, [each["label"] for each in summaries], groups)
    for each in (each for each in summaries if each["best"]):
        heading, place, *rest = each["best"].lines()
        yield from (
            (f"{one_line(each['label'])}: {heading}", place) if len(runs) > 1 else (heading, place, *rest)
        )


def _render(
    runs: Sequence[History], summaries: list[dict[str, Any]], groups: list[SeedGroup], ending: str | None
) -> str:
    last_step = max(map(_last_step, runs))
    metrics = dict.fromkeys(name for run in runs for name in run.curves)

    def panel(name: str) -> charts.Chart:
        return charts.chart(name, name, [run.curves.get(name, []) for run in runs], last_step)

    def plotted(name: str) -> str:
        return UNFILTERED + name if UNFILTERED + name in metrics else name

    def main_panel(title: str, name: str) -> charts.Chart:
        return charts.chart(title, plotted(name), [main_curve(run, name) for run in runs], last_step)

    def values(name: str) -> set[float]:
        return {value for run in runs for _, value in run.curves.get(name, [])}

    titles = section_titles(runs)
    others = sorted(metrics.keys() - {plotted(name) for named in titles.values() for name in named})
    varying = [name for name in others[:MOST_METRICS] if len(values(name)) > 1]
    return _template().render(
        runs=summaries,
        has_pictures=any(_has_pictures(*each) for each in zip(runs, summaries, strict=True)),
        ending=ending and clipped(ending),
        seeds=_seeds(runs, groups, last_step) if len(groups) < len(runs) else None,
        sections={
            section: [main_panel(title, name) for name, title in named.items()]
            for section, named in titles.items()
        },
        others=[panel(name) for name in varying],
        constants={name: values(name).pop() for name in others[:MOST_METRICS] if name not in varying},
        left_out=len(others[MOST_METRICS:]),
        differing=differing(runs),
        settings={
            key: [as_text(run.settings[key]) if key in run.settings else "" for run in runs]
            for key in dict.fromkeys(key for run in runs for key in run.settings)
        },
    )


def _has_pictures(run: History, summary: dict[str, Any]) -> bool:
    answers = (answer for each in summary["held_out"] for _, row in each.rows for answer in row if answer)
    return (run.path / THUMBNAILS).exists() or any(each.sample["thumbnails"] for each in answers)


def _seeds(runs: Sequence[History], groups: list[SeedGroup], last_step: int) -> dict[str, Any]:
    """A group's line has the colour of its first run."""
    titles = {name: title for run in runs for name, title in main_metrics(run.curves).items()}
    titles = {name: title for name, title in titles.items() if any(name in each.figures for each in groups)}
    members, panels = {each.members[0]: [runs[index] for index in each.members] for each in groups}, []
    for name, title in titles.items():
        lines = [over_seeds(members[i], name) if i in members else ([], []) for i in range(len(runs))]
        means, deviations = zip(*lines, strict=True)
        panels.append(charts.chart(title, f"{name} over seeds", means, last_step, deviations))
    return {"groups": groups, "titles": titles, "panels": panels}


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
    return environment.from_string(source("page.html"), fixed | {"plot": charts, "Thumbnails": Thumbnails})


def _labels(runs: Sequence[History]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    paths = [run.path.resolve().parts for run in runs]
    length = next(
        (n for n in range(1, max(map(len, paths))) if len({p[-n:] for p in paths}) == len(paths)), 1
    )
    return [str(Path(*path[-length:])) for path in paths]


def _last_step(run: History) -> int:
    return max((curve[-1][0] for curve in run.curves.values()), default=0)


def _summary(run: History, label: str) -> dict[str, Any]:
    seconds = {name: sum(bounded(value) for _, value in curve) for name, curve in run.curves.items()}
    others = [name for name in seconds if name.startswith("time/") and name not in _PHASES]
    phases = [*_PHASES, *others][:MOST_METRICS]
    run, settings, saved = run.comparable(), run.settings, SavedEvaluations(run.path)
    best = find_best(run, saved)
    return {
        "label": label,
        "algorithm": settings.get("algorithm.name", ""),
        "model": settings.get("model.path", ""),
        "steps": _last_step(run),
        "max_steps": settings.get("max_steps"),
        "seconds": seconds.get("step_time", 0),
        "changes": [(title, *ends(n, main_curve(run, n))) for n, title in main_metrics(run.curves).items()],
        "best": best,
        "held_out": before_and_after(run, saved, best.step if best else None),
        "samples_nothing": "eval/split_rows" in run.curves,
        "phases": [(i, name[5:], seconds[name]) for i, name in enumerate(phases) if seconds.get(name, 0) > 0],
        "warnings": run.warnings,
        "example": shortened(read_example(run.path / EXAMPLE)),
        "example_thumbnails": thumbnails_at(run.path, 0),
        "samples": sample_excerpts(run.path),
    }


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{charts.figure(seconds / size)} {unit}"
