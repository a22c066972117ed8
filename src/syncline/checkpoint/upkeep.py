"""The upkeep of `output_dir/checkpoints`: which checkpoint is sound, and naming, pruning and clearing them.

A folder gets and loses a `step-*` name only by a rename, so that a kill at any moment leaves each one whole.
"""

import glob
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

from syncline.checkpoint import flex
from syncline.checkpoint.folders import (
    DAMAGED,
    DELETING,
    LEFTOVER,
    REPLACED,
    SAVING,
    delete,
    finish_replacing,
    is_checkpoint,
    retire,
    step_folder,
    steps_in,
)
from syncline.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    has_manifest,
    hide_credentials,
    read_manifest,
)
from syncline.checkpoint.tensorfile import DamageError
from syncline.errors import InputError
from syncline.files import fsync, remove

logger = logging.getLogger(__name__)


class StepFolders:
    def __init__(self, folder: Path, spared: Collection[Path] = ()) -> None:
        """A checkpoint that is, or holds, one of the `spared` paths is never pruned."""
        self.folder = Path(folder).absolute()  # ranks may have another working folder
        self._spared = [Path(os.path.realpath(path)) for path in spared]
        self._has_saved = False
        self._damaged: dict[int, DamageError] = {}  # by step, until they are set aside
        self._on_trial: int | None = None  # the step that `newest` gave, until it is accepted or passed over

    def newest(self) -> tuple[int, Manifest] | None:
        """The newest checkpoint that isn't known to be damaged, or None in a new run.

        Its tensors are checked by whoever loads them. Then `accept` it, or `pass_over` it and ask again."""
        reasons = []
        for step in reversed(steps_in(self.folder)):
            if step in self._damaged:
                reasons.append(str(self._damaged[step]))
                continue
            if not is_checkpoint(self.path(step)) and any(self.path(step).glob("*")):
                raise InputError(
                    f"output_dir: {self.path(step)} is not a checkpoint that a run wrote. Move it away, or "
                    "choose another output_dir."
                )
            try:
                manifest = read_manifest(self.path(step))
                flex.verify_all_but_tensors(self.path(step), manifest)
            except DamageError as error:
                self._damaged[step] = error
                reasons.append(str(error))
                continue
            if not manifest.tensors:
                reasons.append(f"{self.path(step)} has only hf weights, which checkpoint.load_from takes.")
                continue
            if self._damaged:
                faults = "\n".join(map(str, self._damaged.values()))
                logger.warning(
                    "%s is tried, since newer checkpoints are damaged:\n%s", self.path(step), faults
                )
            self._on_trial = step
            return step, manifest
        if reasons:  # starting again from step 0 would overwrite the run's logs
            advice = f"To start again, remove {self.folder} or choose another output_dir."
            raise InputError("\n".join(["No checkpoint here can be resumed from:", *reasons, advice]))
        return None

    def accept(self, *, was_loaded: bool) -> None:
        """What `newest` gave is sound, so damaged ones go aside. If no rank has loaded it, it is checked here."""
        if self._on_trial is not None and not was_loaded:
            flex.verify(path := self.path(self._on_trial), read_manifest(path))
        for step in self._damaged:
            self._set_aside(step)
        self._damaged, self._on_trial = {}, None

    def pass_over(self, error: InputError) -> bool:
        """Whether `error` came of damage to what `newest` gave, which it then gives no more.

        The files that it names are read again here: one host's bad view of the disk mustn't cost a checkpoint."""
        if self._on_trial is None:
            return False
        path = self.path(self._on_trial)
        try:
            manifest = read_manifest(path)
            flex.verify(path, manifest, [name for name in manifest.files if f"{path / name}:" in str(error)])
        except DamageError as damage:
            self._damaged[self._on_trial], self._on_trial = damage, None
            return True
        return False

    def new_draft(self, step: int) -> Path:
        """A name of its own, in case a killed run's ranks are still writing."""
        return self.folder / f"{SAVING}{step:06}-{uuid.uuid4().hex[:8]}"

    def name(self, draft: Path, step: int) -> None:
        path = self.path(step)
        older = path.with_name(REPLACED + path.name)
        if path.exists():  # batches that make no step move the data position, but not the step
            path.rename(older)
        draft.rename(path)
        fsync(self.folder)
        fsync(self.folder.parent)
        if older.exists():
            retire(older, path)

    def prune(self, newest: int, keep: int, best_of: Callable[[list[int]], Collection[int]]) -> None:
        steps = [step for step in self.steps() if step <= newest]
        best = best_of(steps)
        for step in steps[:-keep]:
            real = os.path.realpath(self.path(step))
            if step not in best and not any(path.is_relative_to(real) for path in self._spared):
                delete(self.path(step))

    def hide_older_credentials(self, newest: int) -> None:
        """Once, and only after a save, so that a resume which is refused changes nothing."""
        steps, self._has_saved = [] if self._has_saved else self.steps(), True
        for step in steps:
            if step == newest or (path := self.path(step)).is_symlink():
                continue
            try:
                hide_credentials(path, self.new_draft(step))
            except OSError as error:
                logger.warning("%s holds a credential, and can't be rewritten: %s", path / MANIFEST, error)

    def _set_aside(self, step: int) -> None:
        path = self.path(step)
        aside = path.with_name(DAMAGED + path.name)
        if aside.exists():
            aside = aside.with_name(f"{aside.name}-{uuid.uuid4().hex[:8]}")
        path.rename(aside)
        logger.warning("%s is damaged, and is now %s. An older one is used.", path, aside.name)

    def clear_leftovers(self) -> None:
        for path in [path for path in self.folder.glob(f"{REPLACED}step-*") if is_checkpoint(path)]:
            original = finish_replacing(path.with_name(path.name.removeprefix(REPLACED)))
            if path.exists():
                retire(path, original)
        for path in [path for path in self.folder.glob(".*") if LEFTOVER.fullmatch(path.name)]:
            remove(path)

    def steps(self) -> list[int]:
        """Pruning may leave a folder that holds only the user's files, and that is no checkpoint."""
        return [step for step in steps_in(self.folder) if is_checkpoint(self.path(step))]

    def path(self, step: int) -> Path:
        return step_folder(self.folder, step)


class OneFolder(StepFolders):
    """One checkpoint at a path of the user's choosing, which each save replaces. Its neighbours are left alone."""

    def __init__(self, path: Path) -> None:
        self._only = finish_replacing(path)
        if any(path.glob("*")) and not (has_manifest(path) or any(path.glob(flex.PART_PATTERN))):
            raise InputError(
                f"path: {path} holds other files, and no checkpoint. Name a new or empty folder."
            )
        super().__init__(path.parent)

    def path(self, step: int) -> Path:
        return self._only

    def steps(self) -> list[int]:
        return []

    def new_draft(self, step: int) -> Path:
        return self.folder / f"{SAVING}{self._only.name}-{uuid.uuid4().hex[:8]}"

    def clear_leftovers(self) -> None:
        if (older := self._only.with_name(REPLACED + self._only.name)).exists():
            retire(older, self._only)
        for prefix in (f"{SAVING}{glob.escape(self._only.name)}-", DELETING):
            for path in self.folder.glob(prefix + "[0-9a-f]" * 8):
                shutil.rmtree(path, ignore_errors=True)
