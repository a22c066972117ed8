"""The files beside a trained model's weights: the source's own, edited only where training changed something."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from syncline.checkpoint.form import assembly_files, set_aside
from syncline.checkpoint.model_files import read_model_files, role_folder, settings_in, with_settings
from syncline.checkpoint.stored import Stored, role_prefix
from syncline.models.classifier import SCORES_AFTER_EOS
from syncline.models.processor_files import processor_settings
from syncline.models.saving import (
    exported_config,
    exported_generation_config,
    generation_keys,
    save_as_first_release,
)
from syncline.models.spec import ModelSpec
from syncline.models.variants import leaves_whole
from syncline.pretrained.form import carried_tensors, file_assemblies
from syncline.runtime.adapters import adapter_assemblies, adapter_files
from syncline.runtime.inputs import Inputs
from syncline.runtime.tokenizer_files import Files, padding_with, with_template, with_tokens
from syncline.shards.assembly import Assembly
from syncline.shards.files import (
    ADAPTER_CONFIG,
    CONFIG,
    CONFIG_FILES,
    GENERATION_CONFIG,
    LICENCE_FILES,
    PROCESSOR_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    code_files,
)

# These change with the dtype, the releases of transformers and syncline, and the way in which the tokenizer was loaded.
_INCIDENTAL_KEYS = {
    "auto_mapping",
    "dtype",
    "transformers_version",
    "is_local",
    "local_files_only",
    "mistral_format",
    SCORES_AFTER_EOS,
}


@dataclass(frozen=True)
class Form:
    """How the policy's tensors go into the hf format, and what goes with them. LoRA reads its base anew."""

    assemblies: Mapping[str, Assembly]
    carried: Mapping[str, Stored]  # of every model that trains, by its names in a checkpoint


def read_form(inputs: Inputs, scratch: Path | None = None) -> Form:
    """It outlasts the models' files, with a copy of what it needs of them in `scratch`."""
    carried = {
        role_prefix(role) + name: each
        for role, spec in {"policy": inputs.spec, **_other_saved_models(inputs)}.items()
        if not spec.lora
        for name, each in carried_tensors(spec).items()
    }
    return Form(_assemblies(inputs.spec), set_aside(carried, scratch))


def _other_saved_models(inputs: Inputs) -> dict[str, ModelSpec]:
    roles = inputs.topology.trained_roles[1:] if "flex" in inputs.config.checkpoint.save_formats else ()
    return {role: inputs.topology.roles[role].spec for role in roles}


def _assemblies(spec: ModelSpec) -> dict[str, Assembly]:
    return adapter_assemblies(spec) if spec.lora else file_assemblies(spec)


def model_files(inputs: Inputs) -> Files:
    """The policy's. The dtype is set when they are written."""
    spec = inputs.spec
    files = _files(spec, inputs)
    if spec.scores:
        return with_settings(files, CONFIG, settings_in(files, CONFIG) | {SCORES_AFTER_EOS: True})
    return files


def checkpoint_files(inputs: Inputs, files: Files, form: Form) -> Files:
    """`files` are the `model_files`."""
    files = adapter_files(inputs.spec, files) if inputs.spec.lora else dict(files)
    files |= assembly_files(form.assemblies)
    for role, spec in _other_saved_models(inputs).items():
        own = adapter_files(spec, _files(spec, inputs)) if spec.lora else _files(spec, inputs)
        own |= assembly_files(_assemblies(spec))
        files |= {role_folder(role) + name: data for name, data in own.items()}
    return files


def _files(spec: ModelSpec, inputs: Inputs) -> Files:
    """Every role reads the policy's tokens, so it gets the policy's tokenizer."""
    policy, tokenizer = inputs.spec, inputs.tokenizer
    own = [*CONFIG_FILES, *LICENCE_FILES, *code_files(spec.config_folder)]
    files = read_model_files(policy.tokenizer_folder, code_files(policy.tokenizer_folder, [TOKENIZER_CONFIG]))
    files |= read_model_files(spec.config_folder, own) | read_model_files(
        policy.tokenizer_folder, TOKENIZER_FILES
    )
    if not spec.scores or leaves_whole(spec):
        files |= read_model_files(spec.folder_with(*PROCESSOR_FILES), PROCESSOR_FILES)
        for name, settings in processor_settings(spec).items() if spec.source.processor else ():
            files = with_settings(files, name, settings)
    if policy.source.chat_template is not None:
        if not spec.why_blind and "chat_template.json" not in files:  # a processor reads only these two
            files["chat_template.jinja"] = b""
        files = with_template(files, tokenizer.chat_template)
    if policy.source.tokens:
        files = with_tokens(files, tokenizer, policy.source)
    pad_id = tokenizer.pad_token_id
    if spec.scores and pad_id is None:  # a classifier can't take a batch without one
        files, pad_id = padding_with(files, tokenizer.eos_token), tokenizer.eos_token_id
    if not spec.scores:
        files = _with_generation_config(files, inputs)
    eos_id = tokenizer.eos_token_id if policy.source.eos_token else None
    config = exported_config(spec, settings_in(files, CONFIG), files, pad_id, eos_id)
    return with_settings(files, CONFIG, config)


def _with_generation_config(files: Files, inputs: Inputs) -> Files:
    files = files | read_model_files(inputs.spec.folder_with(GENERATION_CONFIG), [GENERATION_CONFIG])
    has_own = GENERATION_CONFIG in files
    source = settings_in(files, GENERATION_CONFIG) if has_own else generation_keys(settings_in(files, CONFIG))
    rollout = inputs.config.rollout if inputs.topology.sampler else None
    settings = exported_generation_config(
        inputs.spec, source, inputs.tokenizer, inputs.end_token_ids, rollout
    )
    return files if settings == source else with_settings(files, GENERATION_CONFIG, settings)


def unedited_since_first_release(spec: ModelSpec, final: Path) -> list[str]:
    """Which files in a first release's `final/` are as it wrote them. It kept no digests."""
    with tempfile.TemporaryDirectory() as scratch:
        save_as_first_release(spec, Path(scratch))
        written = read_model_files(Path(scratch)) | read_model_files(spec.folder, [GENERATION_CONFIG])
    if spec.lora:
        written[f"adapter/{ADAPTER_CONFIG}"] = adapter_files(spec, {})[ADAPTER_CONFIG]
    found = read_model_files(final, written)
    return [name for name in found if _content(found[name]) == _content(written[name])]


def _content(data: bytes) -> Any:
    try:
        return {key: value for key, value in dict(json.loads(data)).items() if key not in _INCIDENTAL_KEYS}
    except (ValueError, TypeError):
        return data
