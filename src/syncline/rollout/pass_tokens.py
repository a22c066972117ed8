"""The tokens of a pass, as a decoder takes them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch

from syncline.models.decoder import Packed
from syncline.models.pass_pictures import PassPictures
from syncline.models.tower import KeptFeatures
from syncline.models.vision import Vision
from syncline.rollout.branches import Span
from syncline.rollout.pictures import without_keys


class PassTokens(NamedTuple):
    ids: list[int]
    positions: list[int]
    shifted: list[int] | None = None  # rotary positions, where those of mere text aren't `positions`
    # If the pass computes a prompt up to one's end. It has the rotary positions.
    pictures: PassPictures | None = None

    @classmethod
    def of(cls, spans: Sequence[Span], vision: Vision | None = None) -> Self:
        if all(span.stop - span.start == 1 for span in spans):
            ids = [span.branch.tokens[span.start] for span in spans]
            positions = [span.start for span in spans]
        else:
            ids = [token for span in spans for token in span.branch.tokens[span.start : span.stop]]
            positions = [position for span in spans for position in range(span.start, span.stop)]
        if vision is None or not any(owns := [span.branch.pictures for span in spans]):
            return cls(ids, positions)
        pairs = list(zip(spans, owns, strict=True))
        if any(own and span.start < own.stop for span, own in pairs):
            pictures = PassPictures(vision)
            for span, own in pairs:
                if own and span.start < own.stop:
                    pictures.add(own.located, span.start, span.stop)
                else:
                    shift = own.shift if own else 0
                    pictures.add([], span.start + shift, span.stop + shift)
            return cls(without_keys(ids), positions, None, pictures)
        if not vision.mrope:
            return cls(ids, positions)
        shifts = [own.shift if own else 0 for span, own in pairs for _ in range(span.start, span.stop)]
        return cls(ids, positions, [each + shift for each, shift in zip(positions, shifts, strict=True)])

    def with_pictures(self, packed: Packed, device: torch.device, kept: KeptFeatures) -> Packed:
        if self.pictures is None:
            return packed
        seen, rotary = self.pictures.seen(device, kept=kept), self.pictures.rotary_positions(device)
        return replace(packed, seen=seen, rotary_positions=rotary)
