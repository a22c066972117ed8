"""Copies of metrics.jsonl in TensorBoard and Weights & Biases.

Each is given that file from its first line, so its curves are whole after a resume, a kill or a fault of its own.
"""

import logging
import os
import re
import time
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from syncline.config.outputs import LogConfig
from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.files import replace_file
from syncline.report.folder import Record
from syncline.report.history import by_dotted_key, figures

logger = logging.getLogger(__name__)

_LONGEST_UPLOAD_S = 60  # at the end of a run. By default W&B waits for as long as it is down


class TensorBoard:
    """Writes its events anew at each start, which drops the steps that a resume makes again."""

    def __init__(self, run_dir: Path, config: Config, resumes: bool) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        for earlier in folder.iterdir():
            if re.fullmatch(r"events\.out\.tfevents\.\d+\.\d{6}\.syncline", earlier.name):
                earlier.unlink()
        # Not through SummaryWriter: when its thread dies of a full disk, callers wait for it forever.
        file = (folder / f"events.out.tfevents.{time.time():.6f}.syncline").open("xb")
        self._event, self._writer = Event, RecordWriter(file)
        self._write(file_version="brain.Event:2")
        self._write(step=0, session_log={"status": SessionLog.START})  # a running viewer forgets the old ones

    def log(self, record: Record) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in figures(record).items()]
        self._write(step=record["step"], summary={"value": values})

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, **fields: object) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


class _WandbRun(BaseModel):
    """wandb.json: which W&B run a folder's run is."""

    model_config = ConfigDict(extra="forbid")

    id: str
    sent: dict[str, int]  # the last step of each kind that is in an offline run's files
    asked: str | None = None  # WANDB_RUN_ID
    first: int | None = 0  # W&B's own step for our step 0. None until the run has been opened


class WeightsAndBiases:
    """W&B can't take back a step, and may drop what it is given. So each line of metrics.jsonl has a fixed
    place in W&B's own count of steps, and a resume sends the lines beyond the last that the server holds.
    """

    def __init__(self, run_dir: Path, config: Config, resumes: bool) -> None:
        self._file, asked = run_dir / "wandb.json", os.environ.get("WANDB_RUN_ID") or None
        known = self._recall()
        if known is None or not resumes or asked not in (None, known.id, known.asked):
            known = _WandbRun(id=asked or _new_id(), sent={}, asked=asked, first=None)
        self._known = known
        self._remember()  # now, so that the id of an earlier run in this folder can't outlast a failure here
        self._run = self._open(run_dir, config)
        if self._run.resumed:
            # `step` is 0 until the first `log`. This one makes no row, as even its timestamp is empty.
            self._run.log({"_timestamp": {}}, commit=False)
        self._held = self._run.step
        self._first = known.first = self._held if known.first is None else known.first
        self._given = dict(known.sent)
        self._remember()
        self._run.define_metric("*", step_metric="step")

    def log(self, record: Record) -> None:
        kind = "eval" if any(name.startswith("eval/") for name in record) else "train"
        place = self._first + 2 * record["step"] + (kind == "eval")
        if place >= self._held and record["step"] > self._given.get(kind, -1):
            self._run.log({"step": record["step"], **figures(record)}, step=place, commit=True)
            self._given[kind], self._held = record["step"], place + 1

    def close(self, failed: bool) -> None:
        is_offline = self._run.offline
        self._run.finish(exit_code=int(failed))
        if is_offline:  # there is no server to ask, and only now is it all on disk
            self._known.sent = self._given
            self._remember()

    def _open(self, run_dir: Path, config: Config) -> Any:
        import wandb

        known = self._known
        if known.first is not None or known.id != known.asked:
            return _init_wandb(run_dir, config, known.id, "allow")
        try:
            return _init_wandb(run_dir, config, known.id, os.environ.get("WANDB_RESUME") or "never")
        except wandb.errors.UsageError:
            if os.environ.get("WANDB_RESUME"):
                raise
        run = _init_wandb(run_dir, config, own := _new_id(), "allow")
        known.id = own
        logger.warning(
            "WANDB_RUN_ID=%s is another run's, so this one is %s. WANDB_RESUME=allow would add to that run.",
            *(known.asked, own),
        )
        return run

    def _recall(self) -> _WandbRun | None:
        if not os.path.lexists(self._file):
            return None
        try:
            with self._file.open("rb") as file:
                return _WandbRun.model_validate_json(file.read(2**12))
        except ValidationError:
            raise InputError(f"{self._file} is not a file that syncline wrote. Move it.") from None

    def _remember(self) -> None:
        replace_file(self._file, [self._known.model_dump_json().encode()])


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def _init_wandb(run_dir: Path, config: Config, run_id: str, resume: Any) -> Any:
    import wandb

    settings = wandb.Settings(
        console="off",
        quiet=True,
        finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", _LONGEST_UPLOAD_S)),
        finish_timeout_raises=True,
        # Each may hold a credential: the command line, the git remote, and the script with its diff.
        x_disable_meta=True,
        disable_git=True,
        save_code=False,
    )
    return wandb.init(
        id=run_id,
        resume=resume,
        reinit="create_new",  # the caller's own W&B run, if there is one, is left alone
        dir=run_dir,
        project=os.environ.get("WANDB_PROJECT", "syncline"),
        name=os.environ.get("WANDB_NAME", run_dir.name),
        config=by_dotted_key(config.stored()),
        allow_val_change=True,
        settings=settings,
    )


Tracker = TensorBoard | WeightsAndBiases
# By the name in `log.to`, which is also the package's.
TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def require_trackers(config: LogConfig) -> None:
    for name in config.to:
        # A folder that is merely named wandb is found too, as a package with no origin.
        if (spec := find_spec(name)) is None or spec.origin is None:
            raise InputError(
                f"log.to has {name}, which is not installed. Run `pip install {name}`, or take it out of log.to."
            )
