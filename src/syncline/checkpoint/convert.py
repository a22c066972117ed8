"""Converts a checkpoint to another format, in one process and a few rows at a time."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from syncline.checkpoint import dcp, flex
from syncline.checkpoint.form import ASSEMBLIES, CARRIED, assemblies_in, in_file_form
from syncline.checkpoint.hf_writing import write_file, write_stored
from syncline.checkpoint.manifest import has_manifest, read_manifest, write_manifest
from syncline.checkpoint.model_files import read_model_files, role_folder, settings_in, write_model_files
from syncline.checkpoint.peft import Stack, has_adapters, write_adapters
from syncline.checkpoint.source import Source, carried_in, open_source, policy_weights
from syncline.checkpoint.stored import PUBLISHED, Stored, is_moment
from syncline.checkpoint.tensorfile import PIECE_NUMEL
from syncline.config.checkpoint import Rule
from syncline.errors import InputError, RunError
from syncline.files import fsync, replacing
from syncline.shards.box import Box, ShardSpec
from syncline.shards.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    CONFIG,
    MODEL_FILES,
    code_files,
    first_file,
)
from syncline.shards.planner import cut

logger = logging.getLogger(__name__)

STATE_FILES = ("flow.json", "pass_rates.npy")  # what checkpoint.load_state=all reads beside the tensors


def convert(
    source_path: Path,
    target: Path,
    format: str,
    *,
    load_format: str = "auto",
    remap: Sequence[Rule] = (),
    quantize: str = "none",
    role: str | None = None,
    stack: Stack | None = None,
) -> None:
    """`target` appears only once it is whole. With `role`, it holds only that model, as if it were the policy."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists. Name a new or empty folder.")
    if first_file(source_path, ADAPTER_FILES):
        raise InputError(
            f"{source_path} holds a PEFT adapter, which convert doesn't read. Give it to a run as `model`, or "
            "merge it with PEFT's merge_and_unload."
        )
    source = _chosen_models(open_source(source_path, load_format, remap), format, role)
    if quantize != "none" and (format != "flex" or not any(map(is_moment, source.tensors))):
        raise InputError("--quantize applies only to optimizer moments, and only with --format flex.")
    if source.kept:
        logger.warning("There is no initial value to keep here, so %s is left out.", ", ".join(source.kept))
    if source.format == "dcp":
        dcp.verify(source.path)  # its reads check nothing
    files = _model_files(source, with_state=format != "hf" and source.run_state is not None)
    carried, target = carried_in(source), target.resolve()
    try:
        with replacing(target) as folder:
            folder.mkdir(parents=True)
            own = {name: data for name, data in files.items() if name != ASSEMBLIES or format != "hf"}
            write_model_files(folder, own, [each.dtype for each in policy_weights(source).values()])
            if carried and format != "hf":
                write_file(folder / CARRIED, carried)
            if format == "flex":
                _write_flex(source, folder, [*files, *[CARRIED] * bool(carried)], quantize)
            elif format == "hf":
                _write_hf(source, folder, files, carried, stack)
            else:
                dcp.write(folder, source.tensors, source.run_state)
        fsync(target.parent)
    except OSError as error:
        raise RunError(f"Can't write {target}: {error.strerror}.") from error


def _chosen_models(source: Source, format: str, role: str | None) -> Source:
    if not source.tensors:
        raise InputError(f"{source.path}: no tensor is left to convert.")
    if role is not None:
        if role not in source.roles:
            raise InputError(f"--role={role}, but {source.path} holds only: {', '.join(source.roles)}.")
        source = replace(source.of_role(role), run_state=None)  # no run can go on from a part of its state
    elif format == "hf" and (others := [name for name in source.roles if name != "policy"]):
        logger.warning(
            "The hf format holds one model, so this leaves out %s. --role picks another.", ", ".join(others)
        )
        source = source.of_role("policy")
    return source


def _model_files(source: Source, with_state: bool) -> dict[str, bytes]:
    config = ADAPTER_CONFIG if has_adapters(source.of_role("policy").tensors) else CONFIG
    root = "" if source.role == PUBLISHED else role_folder(source.role)  # those weights are the policy's
    others = [*[ASSEMBLIES] * (source.format != "hf"), *STATE_FILES * with_state]
    files = read_model_files(
        source.path / root, [config, *MODEL_FILES, *code_files(source.path / root), *others]
    )
    for role in (role for role in source.roles if role != "policy"):
        folder = source.path / role_folder(role)
        own = read_model_files(folder, [ADAPTER_CONFIG, *MODEL_FILES, *code_files(folder), ASSEMBLIES])
        files |= {role_folder(role) + name: data for name, data in own.items()}
    if has_manifest(source.path):  # else damage would be copied, under a fresh checksum
        only = None if source.format == "hf" else [root + name for name in files]
        flex.verify(source.path, read_manifest(source.path), only)
    if config not in files:
        logger.warning(
            "%s has no %s. Add it and the tokenizer's files for from_pretrained.", source.path, config
        )
    return files


def _write_hf(
    source: Source,
    folder: Path,
    files: Mapping[str, bytes],
    carried: Mapping[str, Stored],
    stack: Stack | None,
) -> None:
    tensors = in_file_form(policy_weights(source), assemblies_in(files))
    if has_adapters(source.tensors):
        weights = {name: each.read(dtype=each.dtype) for name, each in tensors.items()}
        write_adapters(folder, settings_in(files, ADAPTER_CONFIG), weights, stack)
    else:
        write_stored(folder, tensors, carried)


def _write_flex(source: Source, folder: Path, other_files: Sequence[str], quantize: str) -> None:
    def read(spec: ShardSpec) -> Tensor:
        return source.tensors[spec.name].read(spec.box, dtypes[spec])

    dtypes = {
        ShardSpec(name, stored.shape, box): stored.dtype
        for name, stored in source.tensors.items()
        for box in cut(Box.whole(stored.shape), PIECE_NUMEL)
    }
    manifest = flex.write_part(folder / flex.part_name(0), dtypes, read, quantize)
    manifest.files.update(flex.describe_files(folder, other_files))
    write_manifest(folder, manifest.model_copy(update={"run_state": source.run_state}))
