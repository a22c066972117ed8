"""Finds the tensors that a run starts from, checks them against the model, and has the ranks read them."""

from collections.abc import Sequence
from functools import partial

from syncline.checkpoint.source import Source, open_source
from syncline.cluster.group import WorkerGroup
from syncline.driver.setup import Setup
from syncline.driver.worker import Role, Worker
from syncline.errors import InputError
from syncline.models.decoder import is_derived, tensor_shapes
from syncline.models.spec import ModelSpec
from syncline.trainer.optimizer import MOMENTS


def require_tensors(source: Source, spec: ModelSpec, optimizer: str | None = None) -> Source:
    """Refuses a source that doesn't hold exactly the model's weights and, if one is named, an optimizer's state."""
    shapes = tensor_shapes(spec)
    moments = MOMENTS[optimizer] if optimizer else ()
    shapes |= {f"{name}@{moment}": shape for name, shape in shapes.items() for moment in moments}
    source.require(shapes, partial(is_derived, spec))
    return source


def model_weights(spec: ModelSpec) -> Source:
    return require_tensors(open_source(spec.weights_folder, "hf"), spec)


def starting_weights(setup: Setup) -> list[Source]:
    """What a new run loads, in order: `model`, or checkpoint.load_from, or one over the other."""
    config = setup.config.checkpoint
    if config.load_from is None:
        return [model_weights(setup.spec)]
    source = open_source(config.load_from, config.load_format, config.remap)
    if config.load_state == "all" and source.format == "hf":
        raise InputError(
            f"{source.path} is in the hf format, which holds only weights. Use checkpoint.load_state=weights."
        )
    require_tensors(source, setup.spec, setup.config.optimizer.name if config.load_state == "all" else None)
    return [model_weights(setup.spec), source] if source.kept else [source]


def load_weights(workers: WorkerGroup[Worker], role: Role, sources: Sequence[Source]) -> None:
    for source in sources:
        workers.call(Worker.load, role, source)
