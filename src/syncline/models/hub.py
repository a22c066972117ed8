"""Finds a model's folder, and downloads into it what is needed of a model on the hub."""

import glob
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

from syncline.errors import InputError
from syncline.shards.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    MODEL_FILES,
    NEEDED_TOKENIZER_FILES,
    is_index,
    read_index,
)

FETCH_AGAIN = "If a download was cut short, fetch it again."
# Without one of these that it has on the hub, a model would load as another.
_NEEDED_FILES = [CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, *NEEDED_TOKENIZER_FILES]
# All that an export copies, and whatever else a tokenizer may read. Code runs only if it is trusted.
_OTHER_FILES = [
    "*.json",
    "*.txt",
    "*.model",
    "*.py",
    *(name for name in MODEL_FILES if name not in _NEEDED_FILES),
]


def find_folder(place: str, name: str, revision: str | None) -> Path:
    """The folder of that name, or that of the hub's model, with no weights yet. `place` starts a message."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.is_absolute() or folder.exists():
        raise InputError(f"{place} is not a folder. Give a model's folder, or a hub id like org/name.")
    fault = "no such folder, and the hub didn't give it. Check the name, the revision and your login"
    with blame(place, fault):
        try:
            nested = [f"*/{pattern}" for pattern in _OTHER_FILES]  # a * matches a slash too
            return _download(place, name, revision, [*_NEEDED_FILES, *_OTHER_FILES], nested)
        except LocalEntryNotFoundError as error:
            if not getattr(error, "snapshot_path", None):
                raise
    # There is no network, and from_pretrained leaves in the cache only the files that it read.
    with blame(place, "the cache has only a part of it, and the hub can't be reached. Fetch it again"):
        return _download(place, name, revision, _NEEDED_FILES)


def download_weights(place: str, name: str, folder: Path, candidates: Sequence[str]) -> None:
    """Downloads the first of `candidates` that the model has, with its shards, at the commit of `folder`."""
    with blame(place, "the download of its weights is incomplete. Fetch it again"):
        for file in candidates:
            # The library warns if no pattern matches.
            _download(place, name, folder.name, [glob.escape(file), CONFIG, ADAPTER_CONFIG])
            if (folder / file).exists():
                if is_index(file):
                    shards = set(read_index(folder / file).values())
                    _download(place, name, folder.name, sorted(map(glob.escape, shards)))
                return


def _download(
    place: str, name: str, revision: str | None, allow: list[str], ignore: list[str] | None = None
) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=allow, ignore_patterns=ignore))
    except GatedRepoError as error:
        raise InputError(
            f"{place} is gated. Accept its licence at https://huggingface.co/{name}, and once you have been "
            "given access, log in as that user with `hf auth login`."
        ) from error


def read_json(place: str, path: Path) -> dict[str, Any]:
    """The object in one of a model's files."""
    with blame(place, f"its {path.name} can't be read", FETCH_AGAIN):
        return dict(json.loads(path.read_bytes()))


@contextmanager
def blame(place: str, fault: str, fix: str = "") -> Iterator[None]:
    """Turns any error into an InputError, since the libraries raise many types for a bad model."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"{place}: {fault} ({cause}). {fix}".rstrip()) from error
