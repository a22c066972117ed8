"""Evaluating what a run made, with that run's config, gives the run's own figures."""

from pathlib import Path
from typing import Any

from syncline.checkpoint.manifest import has_manifest, read_manifest
from syncline.checkpoint.store import latest_run_state
from syncline.config.checkpoint import CheckpointConfig
from syncline.config.inputs import ModelConfig
from syncline.config.roles import ReferenceConfig
from syncline.config.schema import Config
from syncline.recipes.final import read_marker


def reference_of(stored_config: dict[str, Any]) -> dict[str, Any] | None:
    """The model that a DPO run is measured against."""
    if stored_config.get("algorithm", {}).get("name") != "dpo":
        return None
    model = (stored_config["roles"]["reference"] or {}).get("model") or stored_config["model"]
    return {"path": model["path"], "revision": model["revision"]}


def for_evaluation(config: Config) -> Config:
    """Where `model` is a run's result, the keys that say where training starts must not follow it or replace it."""
    model, reference = Path(config.model.path), config.roles.reference or ReferenceConfig()
    if not model.is_dir():
        return config
    run = _run_config(model)
    if config.checkpoint.load_from is not None and (
        _is_final_of(model, config.output_dir) or _same_start(run, config)
    ):
        config = config.model_copy(update={"checkpoint": CheckpointConfig()})
    trained_against = reference_of(run) or read_marker(model).get("reference")
    if config.algorithm.name != "dpo" or reference.model is not None or trained_against is None:
        return config
    reference = reference.model_copy(update={"model": ModelConfig.model_validate(trained_against)})
    return config.model_copy(update={"roles": config.roles.model_copy(update={"reference": reference})})


def _run_config(model: Path) -> dict[str, Any]:
    """As stored by the run that wrote this checkpoint or `final/`. Empty if there is none."""
    if has_manifest(model):
        return (read_manifest(model).run_state or {}).get("config", {})
    is_final = model.name == "final" and bool(read_marker(model))
    return latest_run_state(model.parent / "checkpoints").get("config", {}) if is_final else {}


def _is_final_of(model: Path, output_dir: str | None) -> bool:
    return output_dir is not None and Path(output_dir, "final").resolve() == model.resolve()


def _same_start(run: dict[str, Any], config: Config) -> bool:
    return run.get("checkpoint", {}).get("load_from") == config.checkpoint.load_from
