"""The values of MXFP4 and FP8 tensors, decoded a box at a time as they are read."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from syncline.checkpoint.stored import Stored
from syncline.errors import InputError
from syncline.shards.box import Box, dtype_name
from syncline.shards.planner import cut

_DTYPE = torch.bfloat16  # what they count as where a dtype is kept. A read gives float32's precision
_PIECE_NUMEL = 1 << 20
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a fourth bit is the sign
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_WEIGHT_SCALES = ("_scale_inv", "_scale")  # both multiply
_OTHER_SCALES = ("activation_scale", ".input_scale", ".kv_scale", ".k_scale", ".v_scale")


def dequantized(
    folder: Path, stored: Mapping[str, Stored], quantization: Mapping[str, Any] | None
) -> dict[str, Stored]:
    """`stored` as it would be had it never been quantised, so with no scales."""
    if quantization is None:
        return dict(stored)
    tensors = {name: each for name, each in stored.items() if not name.endswith(_OTHER_SCALES)}
    for name, each in stored.items():
        if name.endswith("_blocks") and each.dtype == torch.uint8:
            weight = name.removesuffix("_blocks")
            scales = tensors.pop(f"{weight}_scales", None)
            tensors[weight] = _mxfp4(f"{folder}: {name}", tensors.pop(name), scales)
        elif each.dtype in _FP8 and name in tensors:
            scales = next((tensors.pop(name + end) for end in _WEIGHT_SCALES if name + end in tensors), None)
            tensors[name] = _fp8(f"{folder}: {name}", each, scales, quantization)
        elif f"{name}_scale_inv" in stored:
            raise InputError(
                f"{folder}: {name} has scales, and is {dtype_name(each.dtype)} and not float8. Use the original "
                "model."
            )
    return tensors


def _without_scales(place: str) -> InputError:
    return InputError(
        f"{place} has no scales that fit it, so it can't be dequantised. Use the original model."
    )


def _mxfp4(place: str, blocks: Stored, scales: Stored | None) -> Stored:
    """`blocks` is [experts, out, groups, bytes], with a scale for each group. The weight is [experts, in, out]."""
    if scales is None or len(blocks.shape) != 4 or scales.shape != blocks.shape[:-1]:
        raise _without_scales(place)
    experts, rows, groups, width = blocks.shape
    return Stored.whole((experts, groups * width * 2, rows), _DTYPE, partial(_read_mxfp4, blocks, scales))


def _read_mxfp4(blocks: Stored, scales: Stored, box: Box, out: Tensor) -> None:
    width, table = blocks.shape[-1], torch.tensor([*_E2M1, *(-each for each in _E2M1)], dtype=torch.float32)
    stored = Box(*((expert, row, column) for expert, column, row in box))
    for part in cut(stored, _PIECE_NUMEL):
        first, last = part.start[2], part.stop[2]
        groups = part.along(2, range(first // (2 * width), -(-last // (2 * width))))
        codes = blocks.read(Box((*groups.start, 0), (*groups.stop, width)), torch.uint8)
        values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        values = (values * _read_scales(scales, groups)[..., None]).flatten(-2)
        out.transpose(1, 2)[part.within(stored)].copy_(values.narrow(2, first % (2 * width), last - first))


def _fp8(place: str, weight: Stored, scales: Stored | None, quantization: Mapping[str, Any]) -> Stored:
    """The last blocks of a matrix may be smaller than the others."""
    if scales is not None:
        # One scale for a whole tensor, or for a whole expert, lacks the last dimensions.
        grid = (*scales.shape, *[1] * (len(weight.shape) - len(scales.shape)))
        stated = (*[1] * (len(weight.shape) - 2), *(quantization.get("weight_block_size") or (128, 128)))
        even = tuple(
            size // n if n and size % n == 0 else 0 for size, n in zip(weight.shape, grid, strict=False)
        )
        for block in (stated, even):
            if all(block) and tuple(-(-n // b) for n, b in zip(weight.shape, block, strict=False)) == grid:
                return Stored.whole(weight.shape, _DTYPE, partial(_read_fp8, weight, scales, block))
    raise _without_scales(place)


def _read_fp8(weight: Stored, scales: Stored, block: tuple[int, ...], box: Box, out: Tensor) -> None:
    for part in cut(box, _PIECE_NUMEL):
        indices = [torch.arange(start, stop) // size for start, stop, size in zip(*part, block, strict=True)]
        indices = indices[: len(scales.shape)]
        factors = _read_scales(scales, Box(*(tuple(int(i[end]) - end for i in indices) for end in (0, -1))))
        for dim, index in enumerate(indices):
            factors = factors.index_select(dim, index - index[0])
        factors = factors.reshape(factors.shape + (1,) * (len(block) - len(indices)))
        out[part.within(box)].copy_(weight.read(part).mul_(factors))


def _read_scales(scales: Stored, box: Box) -> Tensor:
    """A byte holds only an exponent."""
    if scales.dtype == torch.uint8:
        return scales.read(box, torch.uint8).view(torch.float8_e8m0fnu).float()
    return scales.read(box)
