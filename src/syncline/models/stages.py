"""Which layouts a tuned model can have, and which layers each pipeline stage gets."""

from itertools import accumulate, pairwise

from syncline.errors import InputError
from syncline.models.sizes import all_blocks, expert_count, head_split, layer_size
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Axis, Layout

RECURRENT = {"delta": "gated DeltaNet", "convolution": "short convolution"}


def check_layout(spec: ModelSpec, layout: Layout, chunks: int, section: str) -> None:
    config, layers = spec.config, spec.config.num_hidden_layers
    for _, block, module in all_blocks(config) if layout.tp > 1 else ():
        if layout.tp > (heads := head_split(block, module, config, Axis()).num_heads):
            kind = "DeltaNet value" if block.kind == "delta" else "query"
            raise InputError(
                f"{section}.tp={layout.tp}, but the model has {heads} {kind} heads. Use {heads} or fewer."
            )
    for index, block, _ in all_blocks(config) if layout.cp > 1 else ():
        if block.kind in RECURRENT:
            raise InputError(
                f"{section}.cp={layout.cp}, but the model's layer {index} is a {RECURRENT[block.kind]}, which can't "
                f"share its tokens among ranks. Use {section}.tp or {section}.pp for long samples."
            )
    if layout.ep > 1 and layout.ep > (experts := expert_count(config)):
        fix = f"{experts} experts a layer. Use {experts} or fewer" if experts else "no experts. Remove it"
        raise InputError(f"{section}.ep={layout.ep}, but the model has {fix}.")
    if layout.pp > layers:
        raise InputError(
            f"{section}.pp={layout.pp}, but the model has {layers} layers. Use {layers} or fewer."
        )
    if layout.pp * chunks > layers:
        fix = f"{layers // layout.pp} chunks or fewer" if layers // layout.pp > 1 else "the 1f1b schedule"
        raise InputError(
            f"{section}.pp={layout.pp} with {section}.pipeline.chunks={chunks} makes {layout.pp * chunks} "
            f"stages, but the model has {layers} layers. Use {fix}, or a smaller pp."
        )


def split_layers(spec: ModelSpec, stages: int) -> list[range]:
    """Each stage's layers, so that the slowest stage is as quick as can be. The last also runs the head."""
    config = spec.config
    layer_cost = layer_size(config).weights / config.hidden_size if stages > 1 else 1
    counts = [1] * stages
    extra = [0] * (stages - 1) + [config.vocab_size]
    for _ in range(config.num_hidden_layers - stages):
        # Ties go to later stages, which hold fewer micro-batches at once.
        counts[min(reversed(range(stages)), key=lambda stage: counts[stage] * layer_cost + extra[stage])] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]
