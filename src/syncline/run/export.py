"""`final/`: the trained model, as a folder that stock transformers loads."""

import logging
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from syncline.checkpoint.digest import file_digest
from syncline.checkpoint.manifest import MANIFEST
from syncline.checkpoint.model_files import write_model_files
from syncline.cluster.group import WorkerGroup
from syncline.errors import RunError
from syncline.models.spec import ModelSpec
from syncline.recipes.inputs import Inputs
from syncline.report.folder import RunFolder
from syncline.runtime.adapters import adapter_files, export_with_adapters
from syncline.runtime.export_files import unedited_since_first_release
from syncline.runtime.export_folder import Final
from syncline.runtime.worker import Worker
from syncline.shards.files import LICENCE_FILES

logger = logging.getLogger(__name__)


def final_folder(spec: ModelSpec, files: Mapping[str, bytes], output_dir: Path) -> Final:
    """`files` are the `model_files`. A licence of the user's is in nobody's way: it stays."""
    names = [name for name in _final_files(spec, files) if not any(map(PurePath(name).match, LICENCE_FILES))]
    return Final(output_dir / "final", names)


def _final_files(spec: ModelSpec, files: Mapping[str, bytes]) -> dict[str, bytes]:
    adapter = adapter_files(spec, files) if spec.lora else {}
    return {**files, **{f"adapter/{name}": data for name, data in adapter.items()}}


def describe_export(inputs: Inputs, step: int, checkpoint: Path) -> dict[str, Any]:
    """What `final/` must hold to be the export of that checkpoint."""
    dtype = str(inputs.setup.export_dtype)
    return {"step": step, "dtype": dtype, "checkpoint": file_digest(checkpoint / MANIFEST)}


def export_final(
    workers: WorkerGroup[Worker],
    inputs: Inputs,
    files: Mapping[str, bytes],
    folder: RunFolder,
    description: Mapping[str, Any],
) -> None:
    final = final_folder(inputs.setup.spec, files, folder.path)
    folder.require_held()
    try:
        with final.draft() as draft:
            write_model_files(draft, _final_files(inputs.setup.spec, files), [inputs.setup.export_dtype])
            if inputs.setup.spec.lora:
                export_with_adapters(workers, inputs.setup, draft)
            else:
                workers.call(Worker.export, draft)
            folder.require_held()
            if final.is_first_release():
                final.adopt(unedited_since_first_release(inputs.setup.spec, final.path))
            final.install(draft, description)
    except OSError as error:
        raise RunError(f"Can't write {final.path}: {error.strerror}.") from error
    stop, whole = inputs.setup.config.rollout.stop, inputs.tokenizer.get_added_vocab()
    if any(len(text.encode()) > 1 and text not in whole for text in stop):
        logger.warning(
            "A model's folder can't hold a stop string of several tokens. To stop as the run did, give "
            "`generate` stop_strings=%r and tokenizer=tokenizer.",
            list(stop),
        )
