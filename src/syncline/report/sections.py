"""Which metrics a report puts first, and under what titles."""

from collections.abc import Collection, Iterable
from itertools import islice
from statistics import mean

from syncline.report.history import Curve, History
from syncline.report.metrics import UNFILTERED

MOST_METRICS, MOST_SOURCES = 100, 20  # in a section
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
    "Held-out sets": {},
    "Sources": {},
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


def split_source(name: str) -> tuple[str | None, str]:
    """`sources/NAME/METRIC` as its two names. Any other metric has no source."""
    first, *rest = name.split("/", 2)
    return (rest[0], rest[1]) if first == "sources" and len(rest) == 2 else (None, name)


def by_set(metrics: Iterable[str], prefix: str = "eval/") -> dict[str, dict[str, str]]:
    """For each held-out set, or with no prefix each source: its metrics' names, by the names of the whole's."""
    found: dict[str, dict[str, str]] = {}
    for name in metrics:
        source, own = split_source(name.removeprefix(prefix))
        if source is not None and name.startswith(prefix):
            found.setdefault(source, {})[prefix + own] = name
    return found


def section_titles(runs: Collection[History]) -> dict[str, dict[str, str]]:
    """By section, each chart's title by its metric."""
    metrics = dict.fromkeys(name for run in runs for name in run.curves)
    titles = {section: dict(named) for section, named in _SECTIONS.items()}
    titles["Evaluation"] |= _passes(metrics)
    if any(value for run in runs for _, value in run.curves.get("eval/unscored", [])):
        titles["Evaluation"]["eval/unscored"] = "Unscored, left out of the accuracy"
    titles["Training"] |= _parts(metrics) | {name: name[5:] for name in metrics if name.startswith("flow/")}
    for section, whole, prefix in (("Held-out sets", "Evaluation", "eval/"), ("Sources", "Training", "")):
        for source, names in islice(by_set(metrics, prefix).items(), MOST_SOURCES):
            named = _SECTIONS[whole] | _passes(names) | _parts(names)
            titles[section] |= {names[n]: f"{source}: {title}" for n, title in named.items() if n in names}
    return {
        section: {name: title for name, title in islice(named.items(), MOST_METRICS) if name in metrics}
        for section, named in titles.items()
    }


def _passes(metrics: Iterable[str]) -> dict[str, str]:
    return {name: name[5:] for name in metrics if name.startswith("eval/pass@") and name != "eval/pass@1"}


def _parts(metrics: Iterable[str]) -> dict[str, str]:
    parts = [name for name in metrics if name.startswith("rewards/") and name.endswith("/mean")]
    return {name: f"Reward: {name[8:-5]}" for name in parts if len(parts) > 1}


def main_metrics(metrics: Collection[str]) -> dict[str, str]:
    """The few that sum a run up, each with its title."""

    def first(section: str, names: Collection[str]) -> list[str]:
        return [name for name in _SECTIONS[section] if name in names][:1]

    def accuracy(names: Collection[str]) -> list[str]:
        return ["eval/pass@1"] * ("eval/pass@1" in names)

    words = {name: title.lower() for named in _SECTIONS.values() for name, title in named.items()}
    found = {name: f"Held-out {words[name]}" for name in first("Evaluation", metrics) + accuracy(metrics)}
    for source, names in islice(by_set(metrics).items(), MOST_SOURCES):
        found |= {names[n]: f"{source}: {words[n]}" for n in accuracy(names) or first("Evaluation", names)}
    return found | {name: f"Training {words[name]}" for name in first("Training", metrics)}


def main_curve(run: History, name: str) -> Curve:
    """From before dynamic sampling's filter, at the steps that had one."""
    curve, unfiltered = run.curves.get(name, []), dict(run.curves.get(UNFILTERED + name, []))
    return sorted((dict(curve) | unfiltered).items()) if unfiltered else curve


def ends(name: str, curve: Curve) -> tuple[float, float]:
    """Its value at the start and at the end. One step of training is noisy, so those are means over a tenth."""
    count = 1 if name.startswith("eval/") else max(1, len(curve) // 10)
    return mean(value for _, value in curve[:count]), mean(value for _, value in curve[-count:])
