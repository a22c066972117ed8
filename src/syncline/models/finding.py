"""Finds a model, or an adapter and its base, and reads its config."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from syncline.config.inputs import ModelConfig
from syncline.errors import InputError
from syncline.models.configs import find_quantization, read_configs, read_settings
from syncline.models.hub import find_folder
from syncline.models.known import why_general
from syncline.models.peft import Adapter, read_adapter
from syncline.models.remote import find_code
from syncline.models.spec import ModelSpec
from syncline.models.vocabulary import find_added
from syncline.shards.files import CONFIG, first_file, weight_files


def find_model(source: ModelConfig, above: Sequence[Path] = ()) -> ModelSpec:
    """Reads the model's config, and refuses a model that isn't supported. Downloads no weights.

    `above` are the folders of the adapters whose base it is."""
    place, is_local = f"model: {source.path}", Path(source.path).expanduser().is_dir()
    if is_local and source.revision is not None:
        raise InputError(f"model.revision has no effect on the folder {source.path}. Remove it.")
    folder = find_folder(place, source.path, source.revision)
    adapter = read_adapter(place, folder)
    # from_pretrained takes the weights beside an adapter only in a local folder.
    has_weights = is_local and (folder / CONFIG).exists() and first_file(folder, weight_files(folder))
    if adapter is None or has_weights:
        spec = replace(_read_model(place, source, folder), adapter=adapter)
    else:
        base = _find_base(place, adapter, above, source.trust_remote_code)
        spec = replace(base, source=source, folder=folder, adapter=adapter, base=base)
    spec = spec.with_vocab_size(adapter.vocab_size) if adapter else spec
    if not source.tokens:
        return spec
    added = find_added(spec.stored_tokenizer(), source, spec.config.vocab_size)
    return replace(spec.with_vocab_size(added.named[-1] + 1), added=added)


def _find_base(place: str, adapter: Adapter, above: Sequence[Path], trust_remote_code: bool) -> ModelSpec:
    name, folder = adapter.config.get("base_model_name_or_path"), adapter.folder.resolve()
    fix = "Set base_model_name_or_path in its adapter_config.json."
    if not name or not isinstance(name, str) or folder in above:
        raise InputError(f"{place} is an adapter that names no base model. {fix}")
    revision = None if Path(name).expanduser().is_dir() else adapter.config.get("revision")
    try:
        source = ModelConfig(path=name, revision=revision or None, trust_remote_code=trust_remote_code)
        return find_model(source, [*above, folder])
    except InputError as error:
        raise InputError(f"{place} is an adapter, and its base {error} {fix}") from None


def _read_model(place: str, source: ModelConfig, folder: Path) -> ModelSpec:
    settings = read_settings(place, folder)
    quantization = find_quantization(place, settings)
    code = find_code(place, folder) if source.trust_remote_code else None
    config, multimodal = read_configs(place, folder, settings, source.trust_remote_code)
    runs_own_code = source.trust_remote_code and settings.get("auto_map") and not multimodal
    spec = ModelSpec(source, folder, config, code=code, multimodal=multimodal, quantization=quantization)
    general = "it runs code of its own" if runs_own_code else why_general(config)
    return replace(spec, tied_in_files=spec.tied, general=general)
