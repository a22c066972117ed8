"""From the model, run, checkpoint or file that `serve` and `chat` are given to its config."""

import os
from pathlib import Path
from typing import Any

from syncline.cli.output import note
from syncline.errors import InputError
from syncline.shards.files import ADAPTER_CONFIG, CONFIG

_DATA_KEYS = ("system_prompt", "chat_template_kwargs")


def config_of(source: str) -> Path | dict[str, Any]:
    """What a run wrote comes with the run's system prompt and template arguments."""
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if os.path.isfile(path) or path.suffix.lower() in (".yaml", ".yml"):
        return Path(os.path.expanduser(source))
    path = _latest_weights(source, path)
    if os.path.isfile(path / "manifest.json") and (found := _of_checkpoint(path)):
        return found
    final = path.parent if path.name == "adapter" else path
    if final.name == "final" and os.path.isdir(path):
        from syncline.report.history import read_config

        return {"model": str(path), "data": _defaults(read_config(final.parent))}
    return {"model": source}


def _latest_weights(source: str, path: Path) -> Path:
    """Of a run's folder. One that was made longer still has the `final/` of its first end."""
    folder, final = path / "checkpoints", path / "final"
    if not os.path.isdir(folder):
        return final if os.path.isdir(final) else path
    from syncline.checkpoint.folders import step_folder, steps_in
    from syncline.runtime.export_folder import read_marker

    steps = steps_in(folder)
    if os.path.isdir(final) and (not steps or read_marker(final).get("step", steps[-1]) >= steps[-1]):
        return final
    if not steps and any(os.path.isfile(path / name) for name in (CONFIG, ADAPTER_CONFIG)):
        return path  # a model, with another trainer's checkpoints beside it
    if not steps:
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
