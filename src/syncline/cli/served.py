"""From the model, run, checkpoint or file that `serve` and `chat` are given to its config."""

import os
from pathlib import Path
from typing import Any

from syncline.cli.output import note
from syncline.errors import InputError

_DATA_KEYS = ("system_prompt", "chat_template_kwargs")


def config_of(source: str) -> Path | dict[str, Any]:
    """What a run wrote comes with the run's system prompt and template arguments."""
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if os.path.isfile(path) or path.suffix.lower() in (".yaml", ".yml"):
        return Path(os.path.expanduser(source))
    if os.path.isdir(path / "final"):
        path = path / "final"
    elif os.path.isdir(path / "checkpoints"):
        path = _newest_checkpoint(source, path / "checkpoints")
    if os.path.isfile(path / "manifest.json") and (found := _of_checkpoint(path)):
        return found
    final = path.parent if path.name == "adapter" else path
    if final.name == "final" and os.path.isdir(path):
        from syncline.report.history import read_config

        return {"model": str(path), "data": _defaults(read_config(final.parent))}
    return {"model": source}


def _newest_checkpoint(source: str, folder: Path) -> Path:
    from syncline.checkpoint.folders import step_folder, steps_in

    if not (steps := steps_in(folder)):
        raise InputError(f"{source} is a run that has not finished, and has no checkpoint yet. Wait for one.")
    note(f"{source} has not finished, so this is its checkpoint of step {steps[-1]}.")
    return step_folder(folder, steps[-1])


def _of_checkpoint(path: Path) -> dict[str, Any] | None:
    """None unless a run saved it."""
    from syncline.checkpoint.manifest import has_manifest, read_manifest
    from syncline.run.provenance import pins_of

    state = (read_manifest(path).run_state or {}) if has_manifest(path) else {}
    if not (stored := state.get("config")):
        return None
    if any(path.glob("model*.safetensors")):  # in the hf format
        return {"model": str(path), "data": _defaults(stored)}
    # A folder can't ask for trust in a model's code itself.
    model = {key: value for key, value in stored["model"].items() if key != "trust_remote_code"}
    commits = (commit for key, commit in pins_of(state).commits.items() if key.startswith("model "))
    model["revision"] = next(commits, model.get("revision"))
    weights = {"model": model, "lora": stored.get("lora"), "checkpoint": {"load_from": str(path)}}
    return weights | {"data": _defaults(stored)}


def _defaults(stored: dict[str, Any]) -> dict[str, Any]:
    data = stored.get("data")
    return {key: data[key] for key in _DATA_KEYS if key in data} if isinstance(data, dict) else {}
