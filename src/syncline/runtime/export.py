"""The trained model, as a folder that transformers loads."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

from syncline.checkpoint.hf_writing import NotWritten, add_carried
from syncline.checkpoint.model_files import write_model_files
from syncline.checkpoint.stored import of_role
from syncline.cluster.group import WorkerGroup
from syncline.errors import RunError
from syncline.models.spec import ModelSpec
from syncline.runtime.adapters import adapter_files, export_with_adapters
from syncline.runtime.export_files import Form, unedited_since_first_release
from syncline.runtime.export_folder import ExportFolder
from syncline.runtime.inputs import Inputs
from syncline.runtime.worker import Worker, surviving
from syncline.shards.files import LICENCE_FILES

logger = logging.getLogger(__name__)


def export_folder(
    spec: ModelSpec, files: Mapping[str, bytes], path: Path, option: str = "output_dir"
) -> ExportFolder:
    """`files` are the `model_files`. A licence of the user's is in nobody's way: it stays."""
    names = [
        name for name in _exported_files(spec, files) if not any(map(PurePath(name).match, LICENCE_FILES))
    ]
    return ExportFolder(path, names, option)


def _exported_files(spec: ModelSpec, files: Mapping[str, bytes]) -> dict[str, bytes]:
    adapter = adapter_files(spec, files) if spec.lora else {}
    return {**files, **{f"adapter/{name}": data for name, data in adapter.items()}}


def write_export(
    workers: WorkerGroup[Worker],
    inputs: Inputs,
    files: Mapping[str, bytes],
    form: Form,
    folder: ExportFolder,
    description: Mapping[str, Any],
    require_held: Callable[[], None] = lambda: None,
) -> None:
    """`require_held` is called last before anything is replaced."""
    spec, dtype = inputs.spec, inputs.export_dtype
    try:
        with folder.draft() as draft:
            write_model_files(draft, _exported_files(spec, files), [dtype])
            if spec.lora:
                export_with_adapters(workers, spec, draft, dtype)
            elif fault := workers.call(
                surviving, NotWritten, Worker.export, draft, dtype, 0o666, form.assemblies
            )[0]:
                raise fault
            elif carried := of_role(form.carried, "policy"):
                add_carried(draft, carried)
            require_held()
            if folder.is_first_release():
                folder.adopt(unedited_since_first_release(spec, folder.path))
            folder.install(draft, description)
    except OSError as error:
        raise RunError(f"Can't write {folder.path}: {error.strerror}.") from error
    stop, whole = inputs.config.rollout.stop, inputs.tokenizer.get_added_vocab()
    if any(len(text.encode()) > 1 and text not in whole for text in stop):
        logger.warning(
            "A model's folder can't hold a stop string of several tokens. To stop as the run did, give "
            "`generate` stop_strings=%r and tokenizer=tokenizer.",
            list(stop),
        )
