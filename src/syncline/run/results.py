"""What a run's result records of the run, so that evaluating it gives the run's own figures."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from syncline.checkpoint.digest import file_digest
from syncline.checkpoint.folders import latest_run_state
from syncline.checkpoint.manifest import MANIFEST, has_manifest, read_manifest
from syncline.config.checkpoint import CheckpointConfig
from syncline.config.inputs import ModelConfig
from syncline.config.load import load_config
from syncline.config.roles import ReferenceConfig
from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.models.hub import find_folder
from syncline.models.peft import read_adapter
from syncline.runtime.export_folder import read_marker
from syncline.runtime.inputs import Inputs


def describe_export(inputs: Inputs, step: int, checkpoint: Path) -> dict[str, Any]:
    """What `final/` must hold to be the export of that checkpoint."""
    return {"step": step, "dtype": str(inputs.export_dtype), "checkpoint": file_digest(checkpoint / MANIFEST)}


def reference_of(stored_config: dict[str, Any]) -> dict[str, Any] | None:
    """The model that a DPO or KTO run is measured against."""
    if stored_config.get("algorithm", {}).get("name") not in ("dpo", "kto"):
        return None
    model = (stored_config["roles"]["reference"] or {}).get("model") or stored_config["model"]
    named = (ModelConfig.model_validate(each).tokens for each in (model, stored_config["model"]))
    added = {"add_tokens": list(tokens)} if (tokens := next(filter(None, named), ())) else {}
    if model is stored_config["model"] and (adapter := (stored_config.get("lora") or {}).get("adapter")):
        return {"path": adapter, "revision": None, "base": model["path"], **added}
    return {"path": model["path"], "revision": model["revision"], **added}


def for_evaluation(config: Config) -> Config:
    """Where `model` is a run's result, the keys that say where training starts must not follow it or replace it."""
    model = Path(config.model.path)
    model = model.parent if model.name == "adapter" and read_marker(model.parent) else model
    if not model.is_dir() or not (has_manifest(model) or read_marker(model)):
        return config
    written = _as_written(config)
    is_own = config.output_dir is not None and Path(config.output_dir).resolve() in model.resolve().parents
    if not is_own and written is not None and written.model == config.model:  # it is where this run starts
        return config
    run = _run_config(model)
    if config.lora and config.lora.adapter and (written is None or written.lora == config.lora):
        config = config.model_copy(update={"lora": None})  # the result has that adapter in it
    if (load_from := config.checkpoint.load_from) is not None:
        starts = [run.get("checkpoint", {}).get("load_from"), written and written.checkpoint.load_from]
        if load_from not in starts:  # it was given in order to be evaluated
            return config
        config = config.model_copy(update={"checkpoint": CheckpointConfig()})
    reference = config.roles.reference or ReferenceConfig()
    recorded = reference_of(run) or read_marker(model).get("reference")
    if config.algorithm.is_online or not config.has_reference or reference.model or recorded is None:
        return config
    reference = reference.model_copy(update={"model": _find_reference(recorded, config, written)})
    return config.model_copy(update={"roles": config.roles.model_copy(update={"reference": reference})})


def _as_written(config: Config) -> Config | None:
    """Its file's, without the overrides."""
    with suppress(InputError):
        return None if config.source_file is None else load_config(config.source_file)
    return None


def _run_config(model: Path) -> dict[str, Any]:
    """As stored by the run that wrote this checkpoint or `final/`. Empty if that is no longer beside it."""
    if has_manifest(model):
        return (read_manifest(model).run_state or {}).get("config", {})
    return latest_run_state(model.parent / "checkpoints").get("config", {}) if model.name == "final" else {}


def _find_reference(recorded: dict[str, Any], config: Config, written: Config | None) -> ModelConfig:
    path, recorded = Path(recorded["path"]), dict(recorded)
    # A folder can't ask for trust itself.
    trust, base = config.model.trust_remote_code, recorded.pop("base", None)
    if not path.is_absolute() or path.is_dir():
        if base is not None:
            _require_base(recorded["path"], base, config)
        return ModelConfig.model_validate(recorded | {"trust_remote_code": trust})
    if written is not None and written.model != config.model and Path(written.model.path).name == path.name:
        moved = {"path": written.model.path, "revision": None}  # with the project
        return ModelConfig.model_validate(recorded | moved | {"trust_remote_code": trust})
    raise InputError(
        f"model: {config.model.path} was trained against {path}, which is no longer there. "
        "Set roles.reference.model to where it is now."
    )


def _require_base(adapter: str, base: str, config: Config) -> None:
    """As a model, an adapter lies on the base that it names. Under lora.adapter it lay on the run's `model`."""
    place = f"lora.adapter: {adapter}"
    found = read_adapter(place, find_folder(place, adapter, None))
    if found and (named := found.config.get("base_model_name_or_path")) != base:
        raise InputError(
            f"model: {config.model.path} was trained against {adapter} on {base}, and that adapter names {named} "
            "as its base. If those are one model, set roles.reference.model to the adapter. If not, set it to the "
            "adapter merged into the first."
        )
