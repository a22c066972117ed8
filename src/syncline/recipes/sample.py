"""`syncline sample`: scored completions for every row, each row's pass rate, and the best answers."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic_core import to_json

from syncline.checkpoint.digest import weights_digest
from syncline.config.algorithm import AlgorithmConfig
from syncline.config.limits import MOST_COMPLETIONS, require_product
from syncline.config.paths import dataset_folder
from syncline.config.roles import RolesConfig
from syncline.config.schema import Config
from syncline.data.demonstrations import demonstrations
from syncline.data.forms.columns import Renamer
from syncline.data.mixture import Mixture
from syncline.data.rows import Rows
from syncline.data.table import Row
from syncline.driver.batch import why_all_failed
from syncline.driver.groups import sample_groups, training_sampling
from syncline.errors import InputError, RunError, Stopped, WorkerLost
from syncline.report.folder import SAMPLES, RunFolder, as_line
from syncline.report.metrics import sample_records
from syncline.report.progress import Progress
from syncline.rewards.scorer import TrainerState
from syncline.rewards.verdicts import pass_rate, verdicts_of
from syncline.run.changes import TEXT_AFTER_SYSTEM
from syncline.run.ownership import files_to_read
from syncline.run.provenance import Provenance, recall
from syncline.run.results import for_evaluation
from syncline.run.resume import rows_digest
from syncline.run.sample_folder import (
    BEST,
    NAMES,
    ROWS,
    Job,
    SampleFiles,
    SampleState,
    Tally,
    differences,
    read_state,
)
from syncline.run.sample_pictures import SamplePictures
from syncline.run.sources import read_sources
from syncline.run.task import Task, mixed
from syncline.run.time_limit import TimeLimit
from syncline.runtime.export_folder import refuse_if_read
from syncline.runtime.identity import identify_models
from syncline.runtime.inputs import Inputs, read_model
from syncline.runtime.loading import open_load_from, starting_weights
from syncline.runtime.runtime import Runtime
from syncline.runtime.workers import Restarts
from syncline.samples import Group, Prompt, all_failed, by_source
from syncline.shards.box import dtype_name
from syncline.stopping import exit_as_asked, stop_requests, stop_signal

logger = logging.getLogger(__name__)

_ROLLOUT_KEYS = ("engine", "max_completion_length", "temperature", "top_p", "top_k", "stop")


def sample(config: Config, out: Path, n: int, started: float | None = None) -> None:
    """Starts the job in `out`, or resumes it."""
    limit = TimeLimit(config.time_limit, started)
    _refuse_if_read(config, out)
    config, saved = _for_sampling(config, out, n), read_state(out)
    code = {
        f"episodes.{key}": getattr(config.episodes, key) for key in ("tools", "environment_factory", "agent")
    }
    pins = {"pins": saved.job.pins} if saved else {}
    # As mappings, whose digests cover their `args`.
    rewards = [{"name": each.name, "args": each.args} for each in config.every_reward.values()]
    provenance = recall(config, {"rewards": rewards, **code}, pins)
    with Task(config, config.rewards) as task, Progress() as progress:
        read = read_sources(provenance.pinned_config(), "train", task.scorer, state={})
        provenance.note_rows(*read)
        config, models = provenance.pinned_config(), provenance.pinned_rewards(task.reward_models)
        written = read_sources(config, "train", None, state={}, as_written=True)
        if [*map(len, written)] != [*map(len, read)]:
            raise InputError("data.train changed while it was read. Run the command again once it is whole.")
        inputs = read_model(config, models, trains=False, started=provenance.recorded.started, rows=read)
        task.train = rows = mixed(inputs, read, task.toolbox)
        job = _job(inputs, rows, n, provenance)
        with RunFolder(out, "OUT") as folder:
            state = _resumed(read_state(out), job, rows, out)  # again, now that no other job can write it
            if state.tally.rows < len(rows):
                sources = {rows.key: _Source(rows, folder, config) for rows in written}
                sampler = _Batches(inputs, task, sources, n, SampleFiles(folder, state), progress, limit)
                state = sampler.run()
            elif missing := [name for name in NAMES if not (out / name).exists()]:
                raise InputError(f"{out} is finished, but {missing[0]} is gone. Choose another OUT.")
        progress.say(_summary(state.tally, out))


def _refuse_if_read(config: Config, out: Path) -> None:
    """Or what it writes would be taken for rows, by a resume and by every run on this data."""
    for key, source in config.data.paths.items():
        named = dataset_folder(source, Path.cwd())
        if named and out.resolve().is_relative_to(Path(named["name"]).resolve()):
            raise InputError(f"OUT is within {named['name']}, which {key} reads. Choose a folder outside it.")
    for name in NAMES:
        refuse_if_read(out / name, files_to_read(config), "OUT")


def _for_sampling(config: Config, out: Path, n: int) -> Config:
    if not config.algorithm.is_online:
        raise InputError(
            f"A config with {config.algorithm.setting} has no rewards to score samples with. "
            "Give one for RL, with `model` as the model to sample."
        )
    try:
        require_product({"batch_size": config.batch_size, "--n": n}, MOST_COMPLETIONS, "completions at once")
    except ValueError as error:
        raise InputError(str(error)) from None
    roles = RolesConfig(reward_model=config.roles.reward_model)
    changed = {"algorithm": AlgorithmConfig(), "roles": roles, "output_dir": str(out)}
    return for_evaluation(config).model_copy(update=changed)


def _job(inputs: Inputs, rows: Mixture[Prompt], n: int, provenance: Provenance) -> Job:
    stored, source, sampler = inputs.config.stored(), open_load_from(inputs), inputs.topology.sampler
    assert sampler is not None
    settings = {f"rollout.{key}": stored["rollout"][key] for key in _ROLLOUT_KEYS} | {
        "--n": n,
        "seed": stored["seed"],
        "rollout.dtype": dtype_name(sampler.dtype),
        "data.max_length": inputs.max_length,
        **{f"data.{key}": stored["data"][key] for key in ("system_prompt", "chat_template_kwargs")},
        TEXT_AFTER_SYSTEM: rows.keep_text_after_system,
        "episodes.max_tool_calling_iterations": stored["episodes"]["max_tool_calling_iterations"],
        "the number of rewards": len(stored["rewards"]),
    }
    for place, reward in inputs.config.every_reward.items():
        settings |= {
            f"{place}.{key}": getattr(reward, key) for key in ("weight", "failure_score", "accuracy")
        }
    for at, entry in enumerate(stored["data"]["train"] if rows.listed else ()):
        settings |= {
            f"data.train.{at}.{key}": entry[key] for key in ("system_prompt", "chat_template_kwargs")
        }
        settings |= {
            f"data.train.{at}.name": rows.listed[at],
            f"the number of rewards of data.train.{at}": len(entry["rewards"] or ()),
        }
    load_from = None if source is None else weights_digest(source)
    more = {"rows": rows_digest(rows), "code": provenance.code_digests, "load_from": load_from}
    provenance.note_models(inputs.topology)
    return Job(
        identity=identify_models(inputs).model_copy(update=more), settings=settings, pins=provenance.pins
    )


def _resumed(saved: SampleState | None, job: Job, rows: Mixture[Prompt], out: Path) -> SampleState:
    if saved is None:
        return SampleState(job=job)
    done = saved.tally.rows
    if done and (found := differences(saved.job, job, saved.rows_before_fault == rows_digest(rows, done))):
        raise InputError(
            f"{out} holds other samples:\n  " + "\n  ".join(found) + "\nUndo that, or choose another OUT."
        )
    return saved.model_copy(update={"job": job, "rows_before_fault": None})


class _Source:
    """Writes a source's rows as it has them. In a list its own `columns` are applied, so that one mapping reads all."""

    def __init__(self, written: Rows, folder: RunFolder, config: Config) -> None:
        source, self._written = written.source, written
        self.pictures = SamplePictures(folder, {**config.data.columns, **source.columns})
        self._rename = Renamer(source.columns) if source.columns else dict
        self.label = {"source_name": source.name} if source.is_listed else {}

    def row(self, index: int, standard: Rows) -> Row:
        row = self._written[index]
        if standard.has_pictures:
            row = self.pictures.in_written(row, standard[index])
        return self._rename(row) | self.label


@dataclass
class _Batches:
    """Goes through the rows in order, `batch_size` at a time."""

    inputs: Inputs
    task: Task
    sources: dict[str, _Source]  # by key
    n: int
    files: SampleFiles
    progress: Progress
    limit: TimeLimit

    def run(self) -> SampleState:
        restarts = Restarts(self.inputs.config.cluster.max_restarts)
        if done := self.files.state.tally.rows:
            self.progress.say(f"Resuming after {done} rows")
        while self.files.state.tally.rows < len(self.task.train):
            try:
                with (
                    Runtime.open(self.inputs, starting_weights(self.inputs)) as runtime,
                    stop_requests(),
                    self.limit,
                ):
                    self._until_stopped(runtime)
            except WorkerLost as loss:
                restarts.spend(loss, "Going on from the last batch")
            except InputError:
                self.files.note(rows_before_fault=rows_digest(self.task.train, self.files.state.tally.rows))
                raise
        return self.files.state

    def _until_stopped(self, runtime: Runtime) -> None:
        total = len(self.task.train)
        try:
            self.task.use(runtime)
            runtime.sync(0)
            self.progress.doing("sampling")
            while (start := self.files.state.tally.rows) < total and not stop_signal():
                self.limit.begin_batch()
                self._add(runtime, range(start, min(total, start + runtime.config.batch_size)))
                self.limit.end_batch()
        except (Stopped, WorkerLost):
            if not stop_signal():
                raise
        if (done := self.files.state.tally.rows) < total:
            self.progress.say(f"Stopped after {done} of {total} rows. The same command resumes.")
            exit_as_asked()

    def _add(self, runtime: Runtime, rows: range) -> None:
        tally, groups = self.files.state.tally.model_copy(deep=True), self._scored(runtime, rows)
        verdicts, rates, best = self._verdicts(groups, tally), dict[int, float | None](), []
        for group, own in zip(groups, verdicts, strict=True):
            rates[group.draw] = rate = pass_rate(own)
            found = _best(group, own if tally.graders[group.prompt.source_key] else None, runtime.config)
            best += [self._answer(row, group.draw) | {"pass_rate": rate} for row in found]
            tally.best += bool(found)
            tally.failed += sum(each.failed for each in group.completions)
            if rate is not None:
                tally.rated += 1
                tally.rate_sum += rate
                tally.mixed += 0 < rate < 1
        skipped = [row for row in rows if row not in rates]
        if skipped and not tally.skipped:
            part, row = self.task.train.locate(skipped[0])
            logger.warning("%s: %s", part.rows.place(row), part.why_skipped(row))
        tally.rows, tally.skipped = rows.stop, tally.skipped + len(skipped)
        lines = {
            SAMPLES: (line for group in groups for line in _sample_lines(group)),
            ROWS: [_row_line(self._row(row) | {"pass_rate": rates.get(row)}) for row in rows],
            BEST: [*map(_row_line, best)],
        }
        self.files.add(lines, tally)
        rate_so_far = f"  pass rate {tally.rate_sum / tally.rated:.1%}" if tally.rated else ""
        self.progress.say(f"row {rows.stop}/{len(self.task.train)}{rate_so_far}  best answers {tally.best}")
        self.progress.reached(rows.stop, len(self.task.train))

    def _row(self, index: int) -> Row:
        part, row = self.task.train.locate(index)
        return self.sources[part.rows.key].row(row, part.rows)

    def _answer(self, answer: Row, index: int) -> Row:
        part, row = self.task.train.locate(index)
        source = self.sources[part.rows.key]
        return source.pictures.in_answer(answer, part.rows[row]) | source.label

    def _scored(self, runtime: Runtime, rows: range) -> list[Group]:
        task, config = self.task, runtime.config
        assert task.scorer is not None
        draws = [(row, prompt) for row in rows if (prompt := task.train[row]) is not None]
        sampling, stream = training_sampling(config), (config.seed, "sample")
        groups = sample_groups(
            runtime, runtime.detokenizer, draws, self.n, sampling, stream, task.toolbox.episodes
        )
        task.scorer.score(groups, TrainerState(0, 0, 0.0))
        return groups

    def _verdicts(self, groups: list[Group], tally: Tally) -> list[list[float | None]]:
        """A source's first batch settles which reward gives them."""
        assert self.task.scorer is not None
        if tally.rows == tally.skipped and all_failed(groups):
            raise RunError(f"In the first batch, {why_all_failed(groups)}.")
        verdicts: list[list[float | None]] = []
        for own in by_source(groups).values():
            key = own[0].prompt.source_key
            grader = tally.graders[key] = self.task.scorer.grader(
                own, tally.graders.get(key), is_asked_for=True
            )
            verdicts += verdicts_of(own, grader) if grader else [[None] * self.n for _ in own]
        return verdicts


def _best(group: Group, verdicts: list[float | None] | None, config: Config) -> list[Row]:
    """The first right answer with the highest reward. With no verdicts, any answer may be that."""
    ranked = sorted(
        (-each.reward, index)
        for index, each in enumerate(group.completions)
        if each.reward is not None and (verdicts is None or verdicts[index] == 1)
    )
    found = (
        demonstrations(group.prompt, group.completions[index], config.data.columns) for _, index in ranked
    )
    return next(filter(None, found), [])


def _sample_lines(group: Group) -> Iterator[bytes]:
    mean = fmean([each.reward for each in group.completions if each.reward is not None] or [0])
    for index, each in enumerate(group.completions):
        for record in sample_records(0, group, index, 0.0 if each.reward is None else each.reward - mean):
            yield as_line(record).encode()


def _row_line(row: dict[str, Any]) -> bytes:
    """Parquet may hold what JSON lacks, such as dates."""
    options: dict[str, Any] = {"inf_nan_mode": "null", "serialize_unknown": True}
    try:
        return to_json(row, **options) + b"\n"
    except ValueError:  # bytes that aren't text
        return to_json(row, bytes_mode="base64", **options) + b"\n"


def _summary(tally: Tally, out: Path) -> str:
    lines = [f"{tally.rows} rows" + f" ({tally.skipped} skipped)" * bool(tally.skipped) + f" are in {out}"]
    graders = " or ".join(f'"{name}"' for name in dict.fromkeys(tally.graders.values()) if name)
    if tally.rated:
        lines.append(
            f"By the reward {graders}, {tally.rate_sum / tally.rated:.1%} of the answers are right, and "
            f"{tally.mixed} rows have both right and wrong ones. {BEST} has a whole right answer to {tally.best}."
        )
    if not graders:
        lines.append(
            f"No reward tells right from wrong, so {BEST} has each row's highest score, and no row a pass rate."
        )
    elif unrated := tally.rows - tally.skipped - tally.rated:
        lines.append(f"{unrated} rows have no pass rate, as {graders} gave them no score.")
    if tally.failed:
        lines.append(f"Scoring failed on {tally.failed} completions, which count as wrong.")
    return "\n".join(lines)
