"""The rotation of `models/layers/rotary.py` in one pass."""

import triton
import triton.language as tl
from torch import Tensor


def rotate(inputs: Tensor, cosines: Tensor, sines: Tensor, direction: int) -> Tensor:
    """inputs [1, heads, tokens, head_dim]; the tables are [1, tokens, the features that turn]."""
    inputs = inputs if inputs.stride(3) == 1 else inputs.contiguous()
    _, heads, tokens, width = inputs.shape
    outputs = inputs.new_empty((1, tokens, heads, width))
    padded = (triton.next_power_of_2(size) for size in (heads, width))
    tables = cosines.contiguous(), sines.contiguous()
    _rotate[(tokens,)](
        inputs, outputs, *tables, *inputs.stride()[1:3], direction, heads, width, sines.shape[2] // 2, *padded
    )
    return outputs.transpose(1, 2)


@triton.jit
def _rotate(
    inputs,
    outputs,
    cosines,
    sines,
    head_stride,
    token_stride,
    DIRECTION: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads, features = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_WIDTH)[None, :]
    inside, turns = (heads < HEADS) & (features < WIDTH), features < 2 * HALF
    cosine = tl.load(cosines + token * 2 * HALF + features, turns, other=1.0).to(tl.float32)
    sine = tl.load(sines + token * 2 * HALF + features, turns, other=0.0).to(tl.float32)
    own = inputs + token * token_stride + heads * head_stride + features
    later = tl.load(own + HALF, inside & (features < HALF), other=0.0).to(tl.float32)
    earlier = tl.load(own - HALF, inside & turns & (features >= HALF), other=0.0).to(tl.float32)
    result = tl.load(own, inside).to(tl.float32) * cosine + DIRECTION * (earlier - later) * sine
    tl.store(outputs + (token * HEADS + heads) * WIDTH + features, result, inside)
