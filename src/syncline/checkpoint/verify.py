"""Opens any folder of weights, and checks it as far as its format allows."""

from pathlib import Path

from syncline.checkpoint import dcp, flex, hf
from syncline.checkpoint.manifest import has_manifest, read_manifest
from syncline.checkpoint.source import Source, open_source
from syncline.shards.files import (
    ADAPTER_FILES,
    first_file,
    weight_files,
)


def open_folder(folder: Path) -> Source:
    """A checkpoint, a model or a PEFT adapter alone, to be looked at."""
    if first_file(folder, ADAPTER_FILES) and not first_file(folder, weight_files(folder)):
        return Source(folder, "hf", hf.read_tensors(folder, ADAPTER_FILES))
    return open_source(folder)


def verify(folder: Path) -> str:
    """Check all that the folder's format allows, and say what that was. Damage raises DamageError."""
    if has_manifest(folder):
        manifest = read_manifest(folder)
        flex.verify(folder, manifest)
        return f"every byte of its {len(manifest.files) + 1} files matches its checksum"
    if open_folder(folder).format == "dcp":
        dcp.verify(folder)
        return "every tensor matches its CRC-32; the dcp format has no checksum for its index"
    return "the headers and file sizes agree; the hf format has no checksums, so the values were not checked"
