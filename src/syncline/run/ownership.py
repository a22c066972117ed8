"""Which files in `output_dir` are the run's own. It replaces no others, and none that it was told to read."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import xxhash

from syncline.checkpoint.digest import file_digest
from syncline.checkpoint.folders import latest_run_state
from syncline.config.schema import Config
from syncline.report.example import is_example
from syncline.report.folder import (
    CONFIG,
    EXAMPLE,
    LOCK,
    LOGS,
    REPORT,
    TIMELINE,
    RunFolder,
    parse_line,
)
from syncline.report.page import is_report
from syncline.runtime.export_folder import OwnFiles, Read, in_the_way, refuse_if_read

# By name, the files that the run has written, each with its digest unless it changes as the run goes.
OWN_FILES = ".syncline-files"
_KNOWN_BY_CONTENT = {REPORT: is_report, EXAMPLE: is_example}


def files_to_read(config: Config) -> list[tuple[str, Path]]:
    named = {
        **config.data.paths,
        "model.chat_template": config.model.chat_template,
        "checkpoint.load_from": config.checkpoint.load_from,
    }
    arguments = {
        f"{key}.args.{k}": v for key, each in config.every_reward.items() for k, v in each.args.items()
    }
    named |= {key: text for key, text in arguments.items() if isinstance(text, str) and os.path.exists(text)}
    return [
        (key, Path(text))
        for key, text in named.items()
        if text and (os.path.isabs(text) or os.path.exists(text))
    ]


def refuse_foreign_files(path: Path, config: Config, read: Read) -> None:
    """Before anything is written, so that a refusal leaves the folder as it was."""
    own = _read_own_files(path, config)
    for name in (*_names(config), *_KNOWN_BY_CONTENT):
        refuse_if_read(path / name, read)
        if os.path.lexists(path / name) and not _is_own(path / name, own, config):
            raise in_the_way(path / name, was_own=name in own)
    for name in ("checkpoints", "final"):
        if os.path.lexists(path / name) and not (path / name).is_dir():
            raise in_the_way(path / name, was_own=False)


def claim(folder: RunFolder, config: Config, config_text: str) -> None:
    """Records what the run will write, before it does, and writes its config."""
    own = _read_own_files(folder.path, config)
    claimed = own | dict.fromkeys(_names(config))
    if _is_source(folder.path / CONFIG, config):
        folder.write(OWN_FILES, [json.dumps(claimed | {CONFIG: own[CONFIG]}).encode()])
        return
    folder.write(OWN_FILES, [json.dumps(claimed).encode()])
    folder.write(CONFIG, [config_text.encode()])
    folder.write(
        OWN_FILES, [json.dumps(claimed | {CONFIG: xxhash.xxh3_128_hexdigest(config_text.encode())}).encode()]
    )


def _names(config: Config) -> Iterator[str]:
    yield from (CONFIG, *LOGS)
    if config.trainer.pipeline.timeline_step is not None:
        yield TIMELINE
    if "wandb" in config.log.to:
        yield "wandb.json"


def _read_own_files(path: Path, config: Config) -> OwnFiles:
    if not os.path.lexists(path / OWN_FILES):
        return dict.fromkeys(_names(config)) if _is_a_run(path) else {}
    try:
        return dict(json.loads((path / OWN_FILES).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise in_the_way(path / OWN_FILES, was_own=False) from None


def _is_a_run(path: Path) -> bool:
    """For a folder with no such list: one of the first release, or a copy made without hidden files."""
    if latest_run_state(path / "checkpoints"):
        return True
    if not (path / LOCK).is_file() or not (path / CONFIG).is_file():
        return False
    with (path / CONFIG).open("rb") as file:
        keys = [line.partition(b":")[0] for line in file.read(2**20).splitlines() if line[:1].isalpha()]
    return keys[:3] == [b"model", b"output_dir", b"max_steps"] and {b"export", b"sync", b"cluster"} <= set(
        keys
    )


def _is_own(path: Path, own: OwnFiles, config: Config) -> bool:
    if path.name in _KNOWN_BY_CONTENT:
        return _KNOWN_BY_CONTENT[path.name](path)
    if path.name not in own or path.is_symlink() or not path.is_file():
        return False
    if path.name in LOGS:
        with path.open("rb") as file:
            line = file.readline(2**28)
        return parse_line(line) is not None or (not line.endswith(b"\n") and b'{"step"'.startswith(line[:7]))
    return own[path.name] in (None, file_digest(path)) or _is_source(path, config)


def _is_source(path: Path, config: Config) -> bool:
    """A run may be resumed from its own config.yaml, edited or not, which it then leaves as it is."""
    return config.source_file is not None and os.path.realpath(config.source_file) == os.path.realpath(path)
