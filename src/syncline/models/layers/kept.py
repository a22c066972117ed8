"""Sets of kept tokens on a device: from the sampler's cut to bitmaps, and from `replay.py`'s form to a head's masks."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from syncline.parallel.device import upload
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
    """A step's sets would be large for a device, so only these go up."""
    is_cut = torch.ones((len(sets), len(vocabulary)), dtype=torch.bool, device=device)
    listed = [b"" if is_bitmap(each) else each for each in sets]
    columns = np.frombuffer(b"".join(listed), KEPT_ID) - vocabulary.start
    rows = np.arange(len(sets)).repeat([len(each) // KEPT_ID.itemsize for each in listed])
    places = (rows * len(vocabulary) + columns)[(columns >= 0) & (columns < len(vocabulary))]
    is_cut.view(-1).index_fill_(0, upload(places, device), False)
    if others := [row for row, each in enumerate(listed) if not each]:
        (first, left), stop = divmod(vocabulary.start, 8), -(-vocabulary.stop // 8)
        own = (sets[row][first:stop].ljust(stop - first, b"\0" if sets[row] else b"\xff") for row in others)
        bitmaps = (
            torch.frombuffer(bytearray().join(own), dtype=torch.uint8).to(device).view(len(others), -1, 1)
        )
        bits = (bitmaps & upload(1 << np.arange(8), device).to(torch.uint8)).flatten(1)
        is_cut[upload(others, device)] = bits[:, left : left + len(vocabulary)] == 0
    return is_cut
