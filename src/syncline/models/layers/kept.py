"""Sets of kept tokens on a device: from the sampler's cut to bitmaps, and from `replay.py`'s form to a head's masks."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from syncline.parallel.mesh import Axis
from syncline.replay import KEPT_ID, bitmap_bytes, is_bitmap

LOWEST_LOGIT = -1e9  # for a token that is ruled out. At -inf, the entropy would be NaN
_GATHER_BITS = 0x0102040810204080  # times eight bytes of 0 or 1, it has them as the bits of its top byte


def as_bitmaps(is_kept: Tensor, vocabulary: range, vocab_size: int, tp: Axis) -> Tensor:
    """Bool [rows, this rank's `vocabulary`] -> uint8 [rows, `bitmap_bytes`]. Every tp rank must call this."""
    first, left = divmod(vocabulary.start, 8)
    eights = F.pad(is_kept, (left, -vocabulary.stop % 8)).contiguous().view(torch.int64)
    own = eights.mul(_GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)
    return tp.all_reduce(F.pad(own, (first, bitmap_bytes(vocab_size) - first - own.shape[1])))


def without_cut(
    logits: Tensor, sets: Sequence[bytes], vocabulary: range, *, in_place: bool = False
) -> Tensor:
    """logits [rows, this rank's `vocabulary`], with those outside each row's set ruled out."""
    fill = logits.masked_fill_ if in_place else logits.masked_fill
    return fill(_is_cut(sets, vocabulary, logits.device), LOWEST_LOGIT)


def _is_cut(sets: Sequence[bytes], vocabulary: range, device: torch.device) -> Tensor:
    """The sets stay on the host, and only a chunk's go up, as bits."""
    first, left = divmod(vocabulary.start, 8)
    width = -(-vocabulary.stop // 8) - first
    bits, listed = np.zeros((len(sets), width), np.uint8), []
    for row, each in enumerate(sets):
        if is_bitmap(each):
            own = np.frombuffer(each, np.uint8)[first : first + width]
            bits[row, : len(own)] = own
        elif not each:
            bits[row] = 255
        listed.append(b"" if is_bitmap(each) else each)
    ids = np.frombuffer(b"".join(listed), KEPT_ID) - 8 * first
    rows = np.arange(len(sets)).repeat([len(each) // KEPT_ID.itemsize for each in listed])
    inside = (ids >= 0) & (ids < 8 * width)
    rows, ids = rows[inside], ids[inside]
    np.add.at(bits.ravel(), rows * width + (ids >> 3), (1 << (ids & 7)).astype(np.uint8))
    if device.type == "cpu":
        is_cut = torch.from_numpy(np.unpackbits(~bits, 1, bitorder="little").view(bool))
    else:
        values = 1 << torch.arange(8, dtype=torch.uint8, device=device)
        is_cut = (torch.from_numpy(bits).to(device)[..., None] & values == 0).flatten(1)
    return is_cut[:, left : left + len(vocabulary)]
