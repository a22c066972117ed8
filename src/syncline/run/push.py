"""`export.push_to_hub`: a finished run's `final/`, uploaded in one commit with a model card."""

import logging
import re
import tempfile
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from syncline.checkpoint.model_files import settings_in, with_settings
from syncline.config.outputs import ExportConfig
from syncline.config.schema import Config
from syncline.errors import InputError, RunError
from syncline.report.folder import METRICS, RunFolder
from syncline.report.history import read_metrics
from syncline.report.progress import Progress
from syncline.run.model_card import is_unedited, model_card
from syncline.runtime.export_folder import WEIGHTS, ExportFolder
from syncline.shards.files import ADAPTER_CONFIG, ADAPTER_FILES, LICENCE_FILES, MODEL_FILES

logger = logging.getLogger(__name__)

CARD = "README.md"
# What an earlier model in the repository may have left, and a reader would take for part of this one.
_PARTS = {*MODEL_FILES, ADAPTER_CONFIG, *ADAPTER_FILES} - {*LICENCE_FILES}
# By the key too, as a token or a template may begin with a slash.
_NAMES_A_FILE, _LOCAL = re.compile(r"(path|file|dir|folder|name)$"), re.compile(r"[/~]|\.\.?/|[A-Za-z]:[/\\]")
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


def require_access(export: ExportConfig, is_under_way: bool) -> None:
    """Creates the repository, which is the only way to know that it can be. An outage delays no resume."""
    if export.push_to_hub is None:
        return
    try:
        _open_repository(HfApi(), export)
    except InputError:
        raise
    except Exception as error:
        fault = f"export.push_to_hub={export.push_to_hub}, but the hub did not take it: {_reason(error)}"
        if not is_under_way:
            raise InputError(
                f"{fault} Try again, or remove the key and add it once the run is done."
            ) from error
        logger.warning("%s The run goes on, and tries again at its end.", fault)


def push_result(config: Config, path: Path, from_python: Collection[str]) -> None:
    """`path` is the run's folder. Files that the hub has already aren't sent again."""
    if (repository := config.export.push_to_hub) is None:
        return
    api, final, say = HfApi(), path / "final", Progress().say
    with RunFolder(path):
        card = model_card(config, read_metrics(path) if (path / METRICS).exists() else (), from_python)
        say(f"Pushing {final} to {repository}")
        try:
            files, there = _uploads(final), _open_repository(api, config.export)
            if CARD not in files and CARD in there and not _has_our_card(api, repository):
                say(f"{repository} has a {CARD} of your own, which stays.")
            else:
                files.setdefault(CARD, card.encode())
            changes: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name) for name in there if name not in files and _is_part(name)),
                *(CommitOperationAdd(name, content) for name, content in files.items()),
            ]
            api.create_commit(repository, changes, commit_message=f"Train with {config.algorithm.title}")
        except Exception as error:
            raise RunError(
                f"The push to {repository} failed: {_reason(error)} The model is whole in {final}, and the same "
                "command tries the push again."
            ) from error
    say(f"Pushed to {api.endpoint}/{repository}")


def _uploads(final: Path) -> dict[str, Path | bytes]:
    found = (file.relative_to(final).as_posix() for file in final.rglob("*") if file.is_file())
    own = ExportFolder(final, [*filter(_is_part, found)]).own_files()  # the first release listed none
    added = [
        file.name for pattern in (CARD, *LICENCE_FILES) for file in final.glob(pattern) if file.is_file()
    ]
    return {
        name: _without_paths(final / name) if name.endswith("config.json") else final / name
        for name in sorted({*own, *added})
    }


def _without_paths(file: Path) -> bytes:
    """A folder's name in place of its path could be taken for somebody's model on the hub, so null stands there."""
    files = {file.name: file.read_bytes()}
    return with_settings(files, file.name, _blanked(settings_in(files, file.name)))[file.name]


def _blanked(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _blanked(each, name) for name, each in value.items()}
    return None if isinstance(value, str) and _NAMES_A_FILE.search(key) and _LOCAL.match(value) else value


def _open_repository(api: HfApi, export: ExportConfig) -> list[str]:
    """Returns the names of its files."""
    repository = str(export.push_to_hub)
    setting = f"export.push_to_hub={repository}"
    if get_token() is None:
        raise InputError(f"{setting}, but you aren't logged in to the hub. {_LOG_IN}")
    try:
        api.create_repo(repository, private=export.private, exist_ok=True)
        found = api.model_info(repository)
        _require_write(api, repository)
    except Exception as error:
        if _status(error) == 401:
            raise InputError(f"{setting}, but the hub doesn't accept your token. {_LOG_IN}") from error
        if _status(error) == 403:
            raise InputError(
                f"{setting}, but your token may not write there. Check the owner. {_LOG_IN}"
            ) from error
        raise
    if found.private == (not export.private):
        raise InputError(
            f"{setting} is {'private' if found.private else 'public'}, and export.private is "
            f"{str(export.private).lower()}. Change one of the two, or name another repository."
        )
    return [file.rfilename for file in found.siblings or ()]


def _require_write(api: HfApi, repository: str) -> None:
    """`create_repo` lets a repository pass that can only be read."""
    try:
        api.auth_check(repository, write=True)
    except Exception as error:
        if _status(error) != 404:  # a mirror may lack the route, and then the push will tell
            raise


def _has_our_card(api: HfApi, repository: str) -> bool:
    with tempfile.TemporaryDirectory() as cache:
        card = Path(api.hf_hub_download(repository, CARD, cache_dir=cache)).read_bytes()
    return not card.strip() or is_unedited(card.decode(errors="replace"))


def _is_part(name: str) -> bool:
    inner = name.removeprefix("adapter/")
    return bool(WEIGHTS.fullmatch(name)) or any(
        fnmatchcase(inner, pattern) and inner.count("/") == pattern.count("/") for pattern in _PARTS
    )


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _reason(error: Exception) -> str:
    return (" ".join(str(error).split()) or type(error).__name__).removesuffix(".") + "."
