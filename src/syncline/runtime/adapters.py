"""What a LoRA run exports: its adapters as PEFT stores them, and the model with them merged in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from syncline.checkpoint.hf import stream_weights
from syncline.checkpoint.model_files import with_settings
from syncline.checkpoint.peft import BASE_IS_ADAPTER, write_adapters
from syncline.checkpoint.tensorfile import ArraySpec
from syncline.cluster.group import WorkerGroup
from syncline.config.inputs import LoraConfig, ModelConfig
from syncline.models.classifier import SCORES_AFTER_EOS
from syncline.models.paths import tensor_shapes
from syncline.models.spec import SCORE, ModelSpec, find_model
from syncline.models.variants import with_score_head
from syncline.pretrained.stacked import stack_adapters
from syncline.pretrained.weights import with_head_as_stored
from syncline.runtime.loading import model_weights
from syncline.runtime.worker import Worker
from syncline.shards.box import Box, Shard
from syncline.shards.files import ADAPTER_CONFIG, CONFIG_FILES, is_adapter


def adapter_files(spec: ModelSpec, model_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """What goes beside adapters. With the model's config, from_pretrained would look there for the base too."""
    files = {name: data for name, data in model_files.items() if not any(map(Path(name).match, CONFIG_FILES))}
    return with_settings(files, ADAPTER_CONFIG, _adapter_config(spec))


def _adapter_config(spec: ModelSpec) -> dict[str, Any]:
    assert spec.lora is not None
    marks = {SCORES_AFTER_EOS: spec.scores, BASE_IS_ADAPTER: bool(spec.adapters)}
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if spec.scores else "CAUSAL_LM",
        "base_model_name_or_path": spec.source.path,
        "revision": spec.commit,
        "r": spec.lora.rank,
        "lora_alpha": spec.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": spec.lora.target_modules,
        "modules_to_save": ["score"] if spec.scores else None,
        "auto_mapping": {name: True for name, applies in marks.items() if applies} or None,
    }


def stack_on_named_base(
    config: dict[str, Any], trained: Mapping[str, Tensor]
) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
    """`stack_adapters` for a checkpoint, whose adapter config is all that is left of the run's model."""
    spec = find_model(ModelConfig(path=config["base_model_name_or_path"], revision=config["revision"]))
    spec = with_score_head(spec) if SCORE in trained else with_head_as_stored(spec)
    lora = LoraConfig(rank=config["r"], alpha=config["lora_alpha"])
    return stack_adapters(replace(spec, lora=lora), config, trained)


def export_with_adapters(
    workers: WorkerGroup[Worker], spec: ModelSpec, folder: Path, dtype: torch.dtype
) -> None:
    """The controller holds the adapters whole, and the model a few rows at a time."""
    trained: dict[str, Tensor] = {}
    for shard in (shard for shards in workers.call(Worker.copy_trained) for shard in shards):
        name, shape, box = shard.spec
        trained.setdefault(name, torch.empty(shape))[box.within(Box.whole(shape))] = shard.tensor
    write_adapters(folder / "adapter", _adapter_config(spec), trained, partial(stack_adapters, spec))
    _write_merged(spec, trained, folder, dtype)


def _write_merged(spec: ModelSpec, trained: Mapping[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
    assert spec.lora is not None
    base, scale = model_weights(spec), spec.lora.scale

    def fill(targets: Sequence[Shard]) -> None:
        exact = [Shard(target.spec, torch.empty(target.spec.box.shape)) for target in targets]
        base.read_into([shard for shard in exact if shard.spec.name != SCORE])
        for shard, target in zip(exact, targets, strict=True):
            name, shape, box = shard.spec
            index, layer = box.within(Box.whole(shape)), name.removesuffix(".weight")
            if f"{layer}.lora_A.weight" in trained:
                a, b = trained[f"{layer}.lora_A.weight"], trained[f"{layer}.lora_B.weight"]
                shard.tensor.addmm_(b[index[0]], a[:, index[1]], alpha=scale)
            target.tensor.copy_(trained[name][index] if name == SCORE else shard.tensor)

    shapes = tensor_shapes(spec)
    stream_weights(
        folder, [ArraySpec(name, dtype, shapes[name]) for name in shapes if not is_adapter(name)], fill
    )
