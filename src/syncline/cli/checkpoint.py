"""`syncline checkpoint`. The commands import torch only when they run, so that --help is quick."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from syncline.cli.output import say
from syncline.config.checkpoint import Format, Quantize
from syncline.config.load import load_rules
from syncline.report.scrubbing import one_line
from syncline.shards.box import dtype_name

if TYPE_CHECKING:
    from syncline.checkpoint.source import Source

app = typer.Typer(help="Inspect, verify and convert checkpoints.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A flex, hf or dcp folder.")]


@app.command()
def inspect(
    folder: Folder,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
) -> None:
    """Describe a checkpoint, from its headers alone."""
    from syncline.checkpoint.verify import open_folder

    source = open_folder(folder)
    for label, value in _summary(source):
        say(one_line(f"{label:<17}{value}"))
    if tensors:
        for name, stored in sorted(source.tensors.items()):
            dtype = dtype_name(stored.dtype)
            say(f"{one_line(name)}  {dtype}  {list(stored.shape)}  shards: {len(stored.pieces)}")


@app.command()
def verify(folder: Folder) -> None:
    """Check every byte of a checkpoint, and name each damaged file."""
    from syncline.checkpoint.verify import verify

    say(f"{folder} is sound: {verify(folder)}.")


@app.command()
def convert(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A flex, hf or dcp folder.")],
    target: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
    format: Annotated[Format, typer.Option(help="The format to write. hf holds only weights.")],
    load_format: Annotated[Format | None, typer.Option(help="The format to read, if SRC has two.")] = None,
    remap: Annotated[Path | None, typer.Option(help="A YAML list of rules, as in checkpoint.remap.")] = None,
    quantize: Annotated[Quantize, typer.Option(help="How flex stores optimizer moments.")] = "none",
    role: Annotated[str | None, typer.Option(help="Write only this model, such as critic.")] = None,
) -> None:
    """Convert a checkpoint, in one process and a few rows at a time."""
    rules = load_rules(remap) if remap else []
    from syncline.checkpoint.convert import convert

    read_as = load_format or "auto"
    convert(
        source, target, format, load_format=read_as, remap=rules, quantize=quantize, role=role, stack=_stack
    )
    say(f"Wrote {target} ({format}).")


def _stack(config: dict[str, Any], weights: Any) -> Any:
    from syncline.runtime.adapters import stack_on_named_base  # it imports transformers, and is seldom needed

    return stack_on_named_base(config, weights)


def _summary(source: "Source") -> Iterator[tuple[str, object]]:
    from syncline.checkpoint.manifest import VERSION, has_manifest, read_manifest
    from syncline.checkpoint.stored import is_moment

    yield "format", f"flex, version {VERSION}" if source.format == "flex" else source.format
    for key in ("step", "optimizer_steps"):
        if source.run_state and key in source.run_state:
            yield key.replace("_", " "), source.run_state[key]
    for role in source.roles or ["policy"]:
        tensors, whose = source.of_role(role).tensors, "" if role == "policy" else f"{role} "
        if (steps := (source.run_state or {}).get("role_steps", {}).get(role)) is not None:
            yield f"{whose}steps ", steps
        for label, moments in (("weights ", False), ("moments ", True)):
            group = [stored for name, stored in tensors.items() if is_moment(name) == moments]
            dtypes = ", ".join(sorted({dtype_name(stored.dtype) for stored in group}))
            numel = sum(math.prod(stored.shape) for stored in group)
            yield whose + label, f"{len(group)} tensors, {numel:,} values, {dtypes}" if group else "none"
    if has_manifest(source.path):
        manifest = read_manifest(source.path)
        encodings = {shard.encoding for tensor in manifest.tensors.values() for shard in tensor.shards}
        if encodings - {"raw"}:
            yield "quantized", ", ".join(sorted(encodings - {"raw"}))
        yield from ((f"{name} ", value) for name, value in manifest.metrics.items())
    sizes = [path.stat().st_size for path in source.path.rglob("*") if path.is_file()]
    yield "on disk", f"{len(sizes)} files, {sum(sizes):,} bytes"
