"""What a LoRA run exports: its adapters as PEFT stores them, and the model with them merged in."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from syncline.checkpoint.form import in_file_form
from syncline.checkpoint.hf_writing import write_stored
from syncline.checkpoint.model_files import with_settings
from syncline.checkpoint.peft import BASE_IS_ADAPTER, write_adapters
from syncline.cluster.group import WorkerGroup
from syncline.config.inputs import LoraConfig, ModelConfig
from syncline.errors import InputError
from syncline.models.classifier import SCORES_AFTER_EOS
from syncline.models.finding import find_model
from syncline.models.multimodal import whole_model
from syncline.models.paths import buffer_dtypes, tensor_shapes, trained_rows
from syncline.models.peft import VOCAB_SIZE, Adapter
from syncline.models.spec import SCORE, ModelSpec, classifier_name
from syncline.models.variants import modules_named, with_score_head, with_tower_held
from syncline.pretrained.adapters import with_adapter
from syncline.pretrained.form import carried_tensors, file_assemblies
from syncline.pretrained.names import names_of
from syncline.pretrained.stacked import stack_adapters
from syncline.pretrained.weights import with_head_as_stored
from syncline.runtime.loading import model_weights
from syncline.runtime.worker import Worker
from syncline.shards.assembly import Assembly
from syncline.shards.box import Box
from syncline.shards.files import ADAPTER_CONFIG, CONFIG_FILES

_FIRST_FACTOR = ".lora_A.weight"


def adapter_files(spec: ModelSpec, model_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """What goes beside adapters. With the model's config, from_pretrained would look there for the base too."""
    files = {name: data for name, data in model_files.items() if not any(map(Path(name).match, CONFIG_FILES))}
    return with_settings(files, ADAPTER_CONFIG, _adapter_config(spec))


def adapter_assemblies(spec: ModelSpec) -> dict[str, Assembly]:
    """PEFT's names for the adapters, where they aren't the decoder's."""
    names, shapes = names_of(spec), tensor_shapes(spec)
    renamed = {names.in_whole(name): name for name in shapes if spec.trains(name)}
    return {new: Assembly.copy_of(name, shapes[name]) for new, name in renamed.items() if new != name}


def _adapter_config(spec: ModelSpec) -> dict[str, Any]:
    assert spec.lora is not None
    has_task = not spec.multimodal or (spec.scores and classifier_name(spec.multimodal))
    if spec.scores and not has_task and spec.why_blind:
        raise InputError(
            f"lora: transformers has no sequence classifier for {spec.multimodal.model_type}, so a reward model's "
            "adapter couldn't be loaded on it. Train without lora."
        )
    names = names_of(spec)
    adapted = [
        name.removesuffix(_FIRST_FACTOR) for name in tensor_shapes(spec) if name.endswith(_FIRST_FACTOR)
    ]
    is_transposed = any(names.is_transposed(f"{module}.weight") for module in adapted)
    marks = {SCORES_AFTER_EOS: spec.scores, BASE_IS_ADAPTER: bool(spec.adapters)}
    auto_mapping: dict[str, Any] = {name: True for name, applies in marks.items() if applies}
    auto_mapping |= {VOCAB_SIZE: spec.config.vocab_size} if spec.is_resized else {}
    task: str | None = "SEQ_CLS" if spec.scores else "CAUSAL_LM"
    if not has_task:  # given a task, PEFT may build the text model alone, or nothing
        task, whole = None, type(whole_model(spec.multimodal))
        auto_mapping |= {"base_model_class": whole.__name__, "parent_library": "transformers"}
    return {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": spec.source.path,
        "revision": spec.commit,
        "r": spec.lora.rank,
        "lora_alpha": spec.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _target_modules(spec, set(map(names.in_whole, adapted))),
        **({"fan_in_fan_out": True} if is_transposed else {}),
        "modules_to_save": _saved_modules(spec) or None,
        **({"trainable_token_indices": rows} if (rows := _token_indices(spec)) else {}),
        "auto_mapping": auto_mapping or None,
    }


def _saved_modules(spec: ModelSpec) -> list[str]:
    """In a multimodal model, a short name could take a tower's modules too."""
    assert spec.lora is not None
    saved = [name for name in spec.lora.modules_to_save if name != "score"]
    if spec.multimodal:
        saved = [
            names_of(spec).module_in_whole(module) for name in saved for module in modules_named(spec, name)
        ]
    return saved + _tower_modules(spec) * (spec.source.tower == "full") + ["score"] * spec.scores


def _tower_modules(spec: ModelSpec) -> list[str]:
    """The outermost that have parameters of their own. Of one with buffers inside, PEFT would want those too."""
    found: list[str] = []
    for name, module in whole_model(spec.multimodal).named_modules() if spec.vision else ():
        is_inside = found and name.startswith(f"{found[-1]}.")
        if spec.in_tower(name) and not is_inside and [*module.parameters(recurse=False)]:
            found.append(name)
    return found


def _token_indices(spec: ModelSpec) -> dict[str, list[int]]:
    indices = {names_of(spec).module_in_whole(table): list(ids) for table, ids in trained_rows(spec).items()}
    embedding = names_of(spec).module_in_whole(names_of(spec).embedding.removesuffix(".weight"))
    if spec.untied and embedding in indices:
        # Going by config.json, PEFT would tie the head's rows to these, and fail on a saved head. It doesn't if two
        # entries differ, so the embedding gets two, under two names. The first counts, and PEFT saves them sorted.
        first, second = sorted([embedding, embedding.partition(".")[2]])
        return {first: indices.pop(embedding), second: [], **indices}
    return indices


def _target_modules(spec: ModelSpec, adapted: set[str]) -> list[str]:
    """PEFT takes every module whose name ends with one, so a short name may take too many.

    It would also match in a multimodal model's text class, whose tensors have other names, and load nothing."""
    assert spec.lora is not None
    endings = tuple(f".{end}" for end in spec.lora.target_modules)
    matched = {name for name, _ in spec.skeleton.named_modules() if f".{name}".endswith(endings)}
    return list(spec.lora.target_modules) if matched == adapted and not spec.multimodal else sorted(adapted)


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
    names = names_of(spec)
    for_peft = {names.in_whole(name): tensor for name, tensor in trained.items()}
    config = _adapter_config(spec)
    write_adapters(folder / "adapter", config, for_peft, partial(stack_adapters, spec))
    held, buffers = with_tower_held(spec), buffer_dtypes(spec)
    merged = with_adapter(model_weights(held).tensors, Adapter(folder, config), spec, for_peft)
    merged = {name: each._replace(dtype=buffers.get(name, dtype)) for name, each in merged.items()}
    write_stored(folder, in_file_form(merged, file_assemblies(held)), carried_tensors(held))
