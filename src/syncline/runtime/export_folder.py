"""An export's folder, such as `final/`: which files are ours, and how they are replaced while others stay."""

import glob
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from syncline.checkpoint.digest import file_digest
from syncline.checkpoint.model_files import read_model_files, settings_in, with_dtype
from syncline.checkpoint.tensorfile import is_inside
from syncline.errors import InputError
from syncline.files import fsync, replace_file
from syncline.shards.files import CONFIG, TOKENIZER_CONFIG

MARKER = ".syncline-step"  # says what the folder holds, and lists the run's own files with their digests
WEIGHTS = re.compile(
    r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|adapter/adapter_model\.safetensors"
)


OwnFiles = dict[str, str | None]  # files that we wrote, each with its digest unless it changes
Read = Sequence[tuple[str, Path]]  # a config key, and a file, folder or glob that it names


class ExportFolder:
    """`names` are the files other than weights that an export writes. `option` is what set `path`."""

    def __init__(self, path: Path, names: Collection[str], option: str = "output_dir") -> None:
        self.path, self._names, self._option = path, names, option

    def exists(self) -> bool:
        return os.path.lexists(self.path / MARKER)

    def holds(self, description: Mapping[str, Any]) -> bool:
        """Whether it is whole and is what `description` says."""
        marker, own = read_marker(self.path), self.own_files()
        if "step" not in marker or any(marker.get(key, value) != value for key, value in description.items()):
            return False
        return any(map(WEIGHTS.fullmatch, own)) and all(self._is_sound(*file) for file in own.items())

    def refuse_foreign_files(self, read: Read = ()) -> None:
        own = self.own_files()
        if self.exists() and not read_marker(self.path):
            raise in_the_way(self.path / MARKER, self._option, was_own=False)
        if own:
            refuse_if_read(self.path, read, self._option)
        for name in sorted({*own, *self._present()}):
            refuse_if_read(path := self.path / name, read, self._option)
            if os.path.lexists(path) and not (name in own and self._is_sound(name, own[name])):
                raise in_the_way(path, self._option, was_own=name in own)
        for folder in {(self.path / name).parent for name in self._names}:
            if os.path.lexists(folder) and not folder.is_dir():
                raise in_the_way(folder, self._option, was_own=False)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder on the same disk."""
        prefix = f".{self.path.name}-draft-"
        pattern = glob.escape(prefix) + "[0-9a-f]" * 32
        for leftover in [*self.path.parent.glob(pattern), *self.path.glob(pattern)]:
            shutil.rmtree(leftover, ignore_errors=True)
        draft = (self.path if self.path.exists() else self.path.parent) / (prefix + uuid.uuid4().hex)
        try:
            draft.mkdir()
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def install(self, draft: Path, description: Mapping[str, Any]) -> None:
        """A kill at any moment leaves the old model, the new one, or a folder that doesn't load."""
        names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
        marker: dict[str, Any] = {**description, "files": {name: file_digest(draft / name) for name in names}}
        if not self.path.exists():
            _write_marker(draft, marker)
            draft.rename(self.path)
            fsync(self.path.parent)
            return
        self.refuse_foreign_files()  # which may have come while the run trained
        old = self.own_files()
        edited = {name: digest for name, digest in old.items() if self._is_edited(name, digest)}
        doomed = old.keys() - edited.keys()
        if TOKENIZER_CONFIG in edited:  # it may rely on files that the new one doesn't, such as a template's
            doomed = {name for name in doomed if name in names or WEIGHTS.fullmatch(name)}
        _write_marker(self.path, {"files": old})
        for name in sorted(doomed, key=lambda name: not WEIGHTS.fullmatch(name)):
            (self.path / name).unlink(missing_ok=True)
        marker["files"] = {name: old[name] for name in old.keys() - doomed} | marker["files"]
        _write_marker(self.path, {"files": marker["files"]})
        # The weights come last, so that nothing loads them without their settings.
        for name in sorted(names, key=lambda name: bool(WEIGHTS.fullmatch(name))):
            path = self.path / name
            if not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(path)
            elif name == CONFIG:  # the user's edits stay
                _copy_dtype(draft, self.path)
        for folder in {(self.path / name).parent for name in names}:
            fsync(folder)
        _write_marker(self.path, marker)

    def is_first_release(self) -> bool:
        marker = read_marker(self.path)
        return bool(marker) and "files" not in marker

    def adopt(self, unedited: Collection[str]) -> None:
        """Lists the files of a first release's folder, so that the `unedited` ones are replaced."""
        files = self.own_files() | {name: file_digest(self.path / name) for name in unedited}
        _write_marker(self.path, read_marker(self.path) | {"files": files})

    def _is_edited(self, name: str, digest: str | None) -> bool:
        path = self.path / name
        return not WEIGHTS.fullmatch(name) and path.is_file() and file_digest(path) != digest

    def _is_sound(self, name: str, digest: str | None) -> bool:
        """Weights must be as they were written. The user may edit any other file, and it then stays."""
        path = self.path / name
        if not path.is_file():
            return False
        if WEIGHTS.fullmatch(name):
            return not path.is_symlink() and digest in (None, file_digest(path))
        try:
            return not name.endswith(".json") or isinstance(json.loads(path.read_bytes()), dict)
        except (ValueError, RecursionError):
            return False

    def own_files(self) -> OwnFiles:
        if not (marker := read_marker(self.path)):
            return {}
        if not isinstance(files := marker.get("files"), dict):  # the first release listed none
            return dict.fromkeys(self._present())
        return {name: digest for name, digest in files.items() if is_inside(name)}

    def _present(self) -> list[str]:
        """What is there under a name that an export may write."""
        found = (
            p.relative_to(self.path).as_posix() for p in [*self.path.glob("*"), *self.path.glob("adapter/*")]
        )
        named = (name for name in self._names if os.path.lexists(self.path / name))
        return [*filter(WEIGHTS.fullmatch, found), *named]


def read_marker(folder: Path) -> dict[str, Any]:
    """Empty unless a run wrote the folder."""
    try:
        marker = dict(json.loads((folder / MARKER).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    return marker if marker.keys() & {"step", "files"} else {}


def refuse_if_read(target: Path, read: Read, option: str = "output_dir") -> None:
    real = Path(os.path.realpath(target))
    for key, path in read:
        named = Path(os.path.realpath(path))
        if named == real or (glob.has_magic(str(path)) and not named.exists() and _matches(real, named)):
            raise InputError(
                f"{key} names {target}, which this run would write. Move what it should read, or choose "
                f"another {option}."
            )


def in_the_way(path: Path, option: str = "output_dir", *, was_own: bool) -> InputError:
    origin = "has been changed since the run wrote it" if was_own else "was not written by this run"
    return InputError(
        f"{option}: {path} {origin}, and would be replaced. Move it away, or choose another {option}."
    )


def _write_marker(folder: Path, marker: Mapping[str, Any]) -> None:
    replace_file(folder / MARKER, [json.dumps(marker).encode()])
    fsync(folder)


def _copy_dtype(source: Path, target: Path) -> None:
    new, old = settings_in(read_model_files(source, [CONFIG]), CONFIG), read_model_files(target, [CONFIG])
    dtype = new.get("dtype") or new.get("torch_dtype")
    if dtype and (files := with_dtype(old, dtype)) != old:
        replace_file(target / CONFIG, [files[CONFIG]])


def _matches(path: Path, pattern: Path) -> bool:
    if "**" in pattern.parts:
        return fnmatchcase(str(path), str(pattern).replace("**/", "*"))
    return path.match(str(pattern))
