"""Has the ranks write a checkpoint or an export, for a run or for a loop of one's own."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from syncline.checkpoint.store import CheckpointStore
from syncline.checkpoint.upkeep import OneFolder
from syncline.errors import InputError, RunError
from syncline.packed import PackedBatch
from syncline.runtime.export import export_folder, write_export
from syncline.runtime.export_files import checkpoint_files, model_files, read_form
from syncline.runtime.export_folder import refuse_if_read
from syncline.runtime.identity import require_same_base
from syncline.runtime.inputs import Inputs
from syncline.runtime.model import Model
from syncline.runtime.saved_state import SavedState
from syncline.runtime.worker import Worker, surviving
from syncline.runtime.workers import Workers


def steps_of(models: Mapping[str, Model]) -> dict[str, object]:
    """The fields of a `SavedState` that count steps."""
    others = {
        name: model.steps for name, model in models.items() if model.role.optimizer and name != "policy"
    }
    policy = models["policy"]
    return {"step": policy.steps, "optimizer_steps": policy.steps - policy.skipped, "role_steps": others}


def require_sound_weights(workers: Workers, policy: Model, kept: str) -> None:
    """Or a sound checkpoint would give way to this one. Finite weights may still overflow when used."""
    if names := [name for names in workers.trainers.call(Worker.diverged) for name in names]:
        fault = f"{names[0]} has overflowed"
    elif not np.isfinite(policy.forward(PackedBatch.of([([0, 1, 2], [3], None)]))).all():
        fault = "the model's outputs are not finite"
    else:
        return
    raise RunError(
        f"Training has diverged: after step {policy.steps}, {fault}, so it is not saved. {kept}Lower the learning rate."
    )


def reserve_save(workers: Workers, store: CheckpointStore) -> None:
    """Has the ranks make their buffers for the first `begin_save`, while they train."""
    shares = store.shares(workers.trainers.call(Worker.prepare_save, False))
    workers.trainers.call_each(Worker.reserve_save, [(share,) for share in shares])


def begin_save(
    workers: Workers,
    store: CheckpointStore,
    state: SavedState,
    files: Mapping[str, bytes],
    metrics: Mapping[str, float] | None = None,
    *,
    with_published: bool = False,
    is_awaited: bool = False,
) -> None:
    """Returns once the ranks have copied their state, which they needn't if it `is_awaited` before it changes."""
    held = workers.trainers.call(Worker.prepare_save, with_published)
    jobs = store.begin(state.model_dump(mode="json"), held, metrics, files)
    workers.trainers.call_each(Worker.save, [(job, is_awaited) for job in jobs])


def finish_save(workers: Workers, store: CheckpointStore) -> None:
    """Waits on the ranks first, which notices at once if one has died."""
    for result in workers.trainers.call(surviving, RunError, Worker.prepare_save, False):
        if isinstance(result, RunError):  # one that a full disk kept the rank from writing down
            store.close()
            raise result
    store.wait()


class Saver:
    """`Runtime.save` and `Runtime.export`. It reads the model's files at once, since they may change or go."""

    def __init__(self, inputs: Inputs, record: SavedState) -> None:
        self._inputs, self._record, self._read = inputs, record, list(inputs.model_folders())
        self._model_files, self._form = model_files(inputs), read_form(inputs)
        self._checkpoint_files = checkpoint_files(inputs, self._model_files, self._form)

    def save(
        self,
        workers: Workers,
        models: Mapping[str, Model],
        path: str | os.PathLike[str],
        sampled_prompts: int,
        files: Mapping[str, bytes],
    ) -> None:
        config = self._inputs.config.checkpoint.model_copy(update={"keep_best": None})
        if "flex" not in config.save_formats:
            raise InputError(
                "checkpoint.save_formats lacks flex, so a save couldn't be resumed. Add it, or export."
            )
        folder = self._folder(workers, path)
        require_sound_weights(workers, models["policy"], "")
        state = self._record.model_copy(update={**steps_of(models), "sampled_prompts": sampled_prompts})
        store = CheckpointStore(OneFolder(folder), config, self._checkpoint_files, carried=self._form.carried)
        with closing(store):
            begin_save(workers, store, state, files, is_awaited=True)
            finish_save(workers, store)

    def export(self, workers: Workers, path: str | os.PathLike[str], step: int) -> None:
        folder = export_folder(self._inputs.spec, self._model_files, self._folder(workers, path), "path")
        folder.refuse_foreign_files(self._read)
        require_same_base(self._inputs.spec, self._record.identity)
        write_export(workers.trainers, self._inputs, self._model_files, self._form, folder, {"step": step})

    def _folder(self, workers: Workers, path: str | os.PathLike[str]) -> Path:
        folder = Path(os.path.realpath(os.path.expanduser(path)))
        refuse_if_read(folder, self._read, "path")
        if folder.exists() and not folder.is_dir():
            raise InputError(f"path: {folder} is a file. Name a folder.")
        workers.require_shared(folder.parent, "path")
        return folder
