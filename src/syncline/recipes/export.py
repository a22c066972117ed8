"""`final/`: the trained model, as a folder that stock transformers loads."""

import copy
import json
import shutil
import tempfile
from pathlib import Path

from syncline.checkpoint.model_files import CONFIG, read_model_files, role_folder, write_model_files
from syncline.checkpoint.tensorfile import fsync
from syncline.cluster.group import WorkerGroup
from syncline.driver.worker import Worker
from syncline.errors import RunError
from syncline.models.classifier import SCORES_AFTER_EOS
from syncline.models.spec import ModelSpec
from syncline.recipes.adapters import adapter_config, export_with_adapters
from syncline.recipes.inputs import Inputs

_MARKER = ".syncline-step"


def model_files(inputs: Inputs) -> dict[str, bytes]:
    """The config and tokenizer files that go beside weights."""
    files = _files(inputs.setup.spec, inputs)
    if inputs.setup.spec.scores:
        files[CONFIG] = json.dumps(json.loads(files[CONFIG]) | {SCORES_AFTER_EOS: True}, indent=2).encode()
    return files


def checkpoint_files(inputs: Inputs) -> dict[str, bytes]:
    """Beside adapters alone, a model's config would have from_pretrained load random weights."""
    setup = inputs.setup
    files = adapter_config(setup.spec) if setup.spec.lora else model_files(inputs)
    for role in setup.trained_roles[1:] if "flex" in setup.config.checkpoint.save_formats else ():
        own = _files(setup.roles[role].spec, inputs)
        files |= {role_folder(role) + name: data for name, data in own.items()}
    return files


def _files(spec: ModelSpec, inputs: Inputs) -> dict[str, bytes]:
    # Saving a classifier may give the tokenizer a padding token, which the policy's must not get.
    tokenizer = inputs.tokenizer if spec is inputs.setup.spec else copy.deepcopy(inputs.tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        spec.save_without_weights(Path(scratch), tokenizer, inputs.setup.export_dtype)
        return read_model_files(Path(scratch))


def export_final(workers: WorkerGroup[Worker], inputs: Inputs, final: Path, step: int) -> None:
    """The folder gets its name only once it is whole and on the disk."""
    draft, old = final.with_name(".final-draft"), final.with_name(".final-old")
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        draft.mkdir()
        files = model_files(inputs) | {_MARKER: _marker(inputs, step).encode()}
        write_model_files(draft, files, [inputs.setup.export_dtype])
        if inputs.setup.spec.lora:
            export_with_adapters(workers, inputs.setup, draft)
        else:
            workers.call(Worker.export, draft)
        if final.exists():
            final.rename(old)
        draft.rename(final)
        fsync(final.parent)
    except OSError as error:
        raise RunError(f"Can't write {final}: {error.strerror}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def is_exported(inputs: Inputs, final: Path, step: int) -> bool:
    return (final / _MARKER).exists() and (final / _MARKER).read_text() == _marker(inputs, step)


def _marker(inputs: Inputs, step: int) -> str:
    return json.dumps({"step": step, "dtype": str(inputs.setup.export_dtype)})
