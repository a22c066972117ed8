"""What a run shows as it goes: a line for each event and, on a terminal, a live bar under them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Self

from rich import progress
from rich.console import Console

from syncline.report.metrics import before_filter, prompt_text
from syncline.report.scrubbing import inert, one_line
from syncline.report.sections import by_set
from syncline.samples import Group, by_source

_STEP_COLUMNS = {
    "reward": "reward {:.3f}",
    "loss": "loss {:+.4f}",
    "grad_norm": "grad {:.3g}",
    "critic/explained_variance": "critic explains {:.2f}",
    "accuracy": "accuracy {:.0%}",
    "rewards/accuracies": "accuracy {:.0%}",
    "kl": "kl {:.2g}",
    "completions/mean_length": "length {:.1f}",
    "step_time": "{:.1f} s",
}
_EVALUATION_COLUMNS = {
    "eval/loss": "loss {:.4f}",
    "eval/divergence": "divergence {:.4f}",
    "eval/accuracy": "accuracy {:.1%}",
    "eval/rewards/accuracies": "accuracy {:.1%}",
    "eval/logps/accuracies": "chosen is likelier in {:.1%}",
    "eval/reward": "reward {:.3f}",
    "eval/completions/mean_length": "length {:.1f}",
}
_SHOWN_CHARACTERS = 300
_MOST_SOURCES = 6  # in a step's line


class _Console(Console):
    """A closed pipe or terminal must not end the run before it has saved, so its output is dropped."""

    def __exit__(self, *exception: Any) -> None:  # every write ends here
        try:
            super().__exit__(*exception)
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        with suppress(SystemExit):
            super().on_broken_pipe()


class Progress:
    def __init__(self) -> None:
        self._console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(inert(text))

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=activity)

    def step(self, metrics: Mapping[str, Any], total: int) -> None:
        metrics = before_filter(metrics)
        figures = [form.format(metrics[name]) for name, form in _STEP_COLUMNS.items() if name in metrics]
        sources = [
            f"{source} {metrics[names[name]]:.3f}"
            for source, names in islice(by_set(metrics, "").items(), _MOST_SOURCES)
            if (name := "reward" if "reward" in metrics else "loss") in names
        ]
        figures[:1] = [f"{figures[0]} ({', '.join(sources)})"] if sources and figures else figures[:1]
        self.say("  ".join([f"step {metrics['step']:>{len(str(total))}}/{total}", *figures]))
        self.reached(metrics["step"], total)

    def reached(self, done: int, total: int) -> None:
        self._bar.update(self._task, completed=done, total=total)

    def evaluation(self, title: str, metrics: Mapping[str, float]) -> None:
        self._held_out(title, metrics)
        for source, names in by_set(metrics).items():
            self._held_out(f"  {one_line(source)}", {name: metrics[own] for name, own in names.items()})

    def _held_out(self, title: str, metrics: Mapping[str, float]) -> None:
        figures = [f"accuracy (pass@1) {metrics['eval/pass@1']:.1%}"] if "eval/pass@1" in metrics else []
        figures += [
            f"{name.removeprefix('eval/')} {value:.1%}"
            for name, value in metrics.items()
            if name.startswith("eval/pass@") and name != "eval/pass@1"
        ]
        figures += [
            form.format(metrics[name]) for name, form in _EVALUATION_COLUMNS.items() if name in metrics
        ]
        if unscored := metrics.get("eval/unscored"):
            figures.append(f"{unscored} unscored, left out")
        self.say(f"{title}: {', '.join(figures)}")

    def scored_rows(self, rows: int, metrics: Mapping[str, float]) -> None:
        skipped = metrics["eval/skipped_rows"]
        self.evaluation(f"{rows - skipped} rows" + (f" ({skipped} skipped)" if skipped else ""), metrics)

    def samples(self, groups: Sequence[Group], most: int) -> None:
        """So many of each set."""
        for group in (group for own in by_source(groups).values() for group in own[:most]):
            prompt, completion = prompt_text(group.prompt), group.completions[0]
            self.say(f"{group.prompt.place}\n  prompt      {_shown(prompt)}")
            self.say(f"  completion  {_shown(completion.text)}")
            if completion.scores:
                scores = ", ".join(f"{name} {score}" for name, score in completion.scores.items())
                self.say(f"  reward      {completion.reward}" + f" ({scores})" * (len(completion.scores) > 1))


def _shown(text: str) -> str:
    """As a literal, so that a model's text stays on its line and can't pass for ours."""
    return repr(text[:_SHOWN_CHARACTERS]) + ("..." if len(text) > _SHOWN_CHARACTERS else "")
