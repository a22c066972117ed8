"""Where a run's results go: its logs, the terminal, its trackers and `final/`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from syncline.config.outputs import LogConfig
from syncline.driver.batch import Logs, Record
from syncline.pipeline.timeline import write_timeline
from syncline.report.eval_samples import eval_records
from syncline.report.folder import EVAL_SAMPLES, METRICS, SAMPLES, THUMBNAILS, TIMELINE, RunFolder
from syncline.report.monitor import Monitor
from syncline.report.progress import Progress
from syncline.run.results import describe_export, reference_of
from syncline.run.resume import RunState
from syncline.runtime.export import export_folder, write_export
from syncline.runtime.export_files import Form
from syncline.runtime.identity import require_same_base
from syncline.runtime.model import Model
from syncline.runtime.runtime import Runtime
from syncline.samples import Group


@dataclass(frozen=True)
class Outputs:
    """They outlast a restart of the workers."""

    folder: RunFolder
    progress: Progress
    monitor: Monitor
    model_files: dict[str, bytes]  # read once, since the source may change or go while the run lasts
    form: Form

    def log_steps(self, steps: Iterable[Logs], total: int, policy: Model) -> list[Record]:
        """Returns their lines of metrics."""
        lines = []
        for line, samples, thumbnails in steps:
            if thumbnails:
                self.folder.append(THUMBNAILS, thumbnails)
            self.folder.append(SAMPLES, samples)
            self.folder.append(METRICS, [line])
            self.progress.step(line, total)
            self.monitor.log(line)
            lines.append(line)
        if policy.timeline:
            write_timeline(self.folder.path / TIMELINE, policy.timeline)
            policy.timeline = []
        return lines

    def log_evaluation(
        self, step: int, metrics: dict[str, float], groups: list[Group], log: LogConfig
    ) -> None:
        if groups and log.samples_per_eval:
            self.folder.append(EVAL_SAMPLES, eval_records(step, groups, log.samples_per_eval))
        self.folder.append(METRICS, [line := {"step": step, **metrics}])
        self.monitor.log(line)
        self.progress.evaluation(f"held-out, step {step}", metrics)

    def export(self, runtime: Runtime, state: RunState, checkpoint: Path) -> None:
        """Writes `final/`, of the weights that the ranks hold and `checkpoint` has."""
        inputs, folder, files = runtime.inputs, self.folder, self.model_files
        folder.require_held()
        require_same_base(inputs.spec, state.identity)
        description = describe_export(inputs, state.step, checkpoint)
        description["reference"] = reference_of(state.config)
        final = export_folder(inputs.spec, files, folder.path / "final")
        write_export(
            runtime.workers.trainers, inputs, files, self.form, final, description, folder.require_held
        )
        self.progress.say(f"Done at step {state.step}. The model is in {final.path}")
