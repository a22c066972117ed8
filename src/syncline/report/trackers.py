"""Copies of metrics.jsonl in TensorBoard and Weights & Biases.

Each starts by catching up with that file, so its curves are whole after a resume, a kill or a fault of its own.
"""

import json
import os
import time
import uuid
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from syncline.config.outputs import LogConfig
from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.report.folder import Record, replace_file
from syncline.report.history import figures, shareable


class Tracker(Protocol):
    def log(self, record: Record) -> None:
        """Gets every line of metrics.jsonl, from the run's first."""

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    """Writes its events anew at each start, which drops the steps that a resume makes again."""

    _SUFFIX = ".syncline"

    def __init__(self, run_dir: Path, config: Config, resumes: bool) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob(f"events.out.tfevents.*{self._SUFFIX}"):
            earlier.unlink()
        # Not through SummaryWriter: when its thread dies of a full disk, callers wait for it forever.
        file = (folder / f"events.out.tfevents.{time.time():.6f}{self._SUFFIX}").open("wb")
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


class WeightsAndBiases:
    """It can't take back a step, so the run's folder remembers which run it is there, and how far it got."""

    def __init__(self, run_dir: Path, config: Config, resumes: bool) -> None:
        import wandb

        self._file = run_dir / "wandb.json"
        known = json.loads(self._file.read_bytes()) if resumes and self._file.exists() else {}
        self._id, self._sent = known.get("id", uuid.uuid4().hex[:12]), known.get("sent", {})
        self._run = wandb.init(
            id=self._id,
            resume="allow",
            reinit="create_new",  # the caller's own W&B run, if there is one, is left alone
            dir=run_dir,
            project=os.environ.get("WANDB_PROJECT", "syncline"),
            name=os.environ.get("WANDB_NAME", run_dir.name),
            config=shareable(config.model_dump(mode="json", by_alias=True)),
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        # W&B's own step counts calls, and one of our steps may have two lines.
        self._run.define_metric("*", step_metric="step")
        self._remember()

    def log(self, record: Record) -> None:
        kind = "eval" if any(name.startswith("eval/") for name in record) else "train"
        if record["step"] > self._sent.get(kind, -1):
            self._run.log({"step": record["step"], **figures(record)})
            self._sent[kind] = record["step"]
            self._remember()

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    def _remember(self) -> None:
        replace_file(self._file, [json.dumps({"id": self._id, "sent": self._sent}).encode()])


# By the name in `log.to`, which is also the package's.
TRACKERS: dict[str, Callable[[Path, Config, bool], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
}


def require_trackers(config: LogConfig) -> None:
    for name in config.to:
        # A folder that is merely named wandb is found too, as a package with no origin.
        if (spec := find_spec(name)) is None or spec.origin is None:
            raise InputError(
                f"log.to has {name}, which is not installed. Run `pip install {name}`, or take it out of log.to."
            )
