"""A decoder's side of its vision tower: the tensors of it that train, and the features of a pass's pictures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from syncline.errors import RunError
from syncline.models.layers.placement import Placement, replicated
from syncline.models.layers.products import gradient_of
from syncline.models.spec import ModelSpec
from syncline.models.tower import KeptFeatures, Tower, trained_shapes
from syncline.parallel.mesh import Mesh
from syncline.parallel.tensor import leave_split
from syncline.placeholders import Shown


@dataclass(frozen=True)
class Seen:
    """The picture tokens of one pass."""

    pictures: Sequence[Shown]  # each once
    places: Tensor  # among the pass's tokens
    rows: Tensor  # for each of those, its place among the `pictures`' tokens, end to end
    kept: KeptFeatures | None = None  # from a caller that knows for how long a trained tower's features hold


class Sight(nn.Module):
    """On the first pipeline stage. The tp ranks all hold the tower whole, and share out the pictures."""

    tower: Callable[[], Tower]  # which whoever can read the model's files sets

    def __init__(self, spec: ModelSpec, mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__()
        assert spec.vision is not None
        self._spec, self._mesh, self._dtype, shapes = spec, mesh, dtype, trained_shapes(spec)
        self._shape = 1 + spec.vision.deepstack, spec.config.hidden_size
        self._names, self.is_on = list(shapes), True  # for `adapters_off`
        self.trained = nn.ParameterList(torch.empty(shape, device="meta") for shape in shapes.values())

    def placements(self, path: str) -> dict[str, list[Placement]]:
        """`path` is this module's in the decoder."""
        named = zip(self.named_parameters(path), self._names, strict=True)
        return {key: [replicated(name, each, self._mesh.tp, True)] for (key, each), name in named}

    def forward(self, seen: Seen) -> Tensor:
        """[picture tokens, 1 + deepstack, width]. Every tp rank must call it."""
        tp, device = self._mesh.tp, seen.rows.device
        parts = [
            self._features(each, seen.kept, device)
            if int(each.picture.digest, 16) % tp.size == tp.index
            else torch.zeros((each.tokens, *self._shape), device=device, dtype=self._dtype)
            for each in seen.pictures
        ]
        return leave_split(torch.cat(parts).index_select(0, seen.rows), tp)

    def tie(self, hidden: Tensor) -> Tensor:
        """The embeddings, whose backward pass gives each tensor of the tower a gradient. FSDP reduces only those
        that exist, and some ranks may have no picture."""
        if not self._names or not torch.is_grad_enabled():
            return hidden
        return _Tie.apply(hidden, *self.trained)

    def _features(self, shown: Shown, kept: KeptFeatures | None, device: torch.device) -> Tensor:
        tower, picture = self.tower(), shown.picture
        if not self._names or not (self.is_on or self._spec.source.tower == "full"):
            features = tower.frozen_features(picture)
        elif kept is None:
            features = self._encode(tower, shown)
        else:
            features = kept.of(picture, device, partial(self._encode, tower, shown))
        if features.shape != (shown.tokens, *self._shape):
            raise RunError(
                f"The tower of {self._spec.source.path} makes {len(features)} features of a picture that has "
                f"{shown.tokens} tokens. Check its processor's files, and model.processor."
            )
        return features

    def _encode(self, tower: Tower, shown: Shown) -> Tensor:
        """The backward pass encodes it again, so a rank holds only one picture's activations."""
        trained, lora = dict(zip(self._names, self.trained, strict=True)), self._spec.lora
        encode = partial(tower.features, tower.inputs(shown.picture), trained, lora.scale if lora else 0.0)
        if not torch.is_grad_enabled():
            return encode()
        return torch.utils.checkpoint.checkpoint(encode, use_reentrant=False)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for parameter in ctx.parameters:
            gradient_of(parameter)
        return grad, *[None] * len(ctx.parameters)
