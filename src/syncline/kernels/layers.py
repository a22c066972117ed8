"""The steps between a layer's products, each in one pass over its rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from syncline.kernels import dense_rows

_BLOCK = 1024
_NORM_BLOCK = 2048  # elements that a program takes at a time, unless one row has more
_NORM_STRIPES = 512  # each has its own sum of the weight's gradient


def norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    inputs = inputs.contiguous()
    outputs, (rows, sizes) = torch.empty_like(inputs), _norm_sizes(inputs)
    _norm[(triton.cdiv(rows, sizes["ROWS"]),)](inputs, weight, outputs, rows, eps, **sizes)
    return outputs


def norm_backward(grad: Tensor, inputs: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    grad, inputs = grad.contiguous(), inputs.contiguous()
    input_grad, (rows, sizes) = torch.empty_like(inputs), _norm_sizes(inputs)
    count = min(_NORM_STRIPES, triton.cdiv(rows, sizes["ROWS"]))
    stripes = weight.new_empty((count, len(weight)), dtype=torch.float32)
    _norm_backward[(count,)](grad, inputs, weight, input_grad, stripes, rows, eps, **sizes)
    return input_grad, stripes.sum(0).to(weight.dtype)


def _norm_sizes(inputs: Tensor) -> tuple[int, dict[str, int]]:
    width = inputs.shape[-1]
    padded = triton.next_power_of_2(width)
    sizes = {"WIDTH": width, "PADDED": padded, "ROWS": max(1, _NORM_BLOCK // padded)}
    return inputs.numel() // width, sizes | {"num_warps": 4 if padded <= _NORM_BLOCK else 8}


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = dense_rows(gate), dense_rows(up)
    (rows, width), outputs = gate.shape, gate.new_empty(gate.shape)
    _swiglu[(rows, triton.cdiv(width, _BLOCK))](
        gate, up, outputs, gate.stride(0), up.stride(0), width, _BLOCK
    )
    return outputs


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    gate, up, (rows, width) = dense_rows(gate), dense_rows(up), gate.shape
    results = gate.new_empty((rows, 2 * width))
    _swiglu_backward[(rows, triton.cdiv(width, _BLOCK))](
        grad.contiguous(), gate, up, results, gate.stride(0), up.stride(0), width, _BLOCK
    )
    return results


def rotate(inputs: Tensor, cosines: Tensor, sines: Tensor, direction: int) -> Tensor:
    """inputs [1, heads, tokens, head_dim]; the tables are [1, tokens, the features that turn]."""
    inputs = dense_rows(inputs)
    _, heads, tokens, width = inputs.shape
    outputs = inputs.new_empty((1, tokens, heads, width))
    padded = (triton.next_power_of_2(size) for size in (heads, width))
    tables = cosines.contiguous(), sines.contiguous()
    _rotate[(tokens,)](
        inputs, outputs, *tables, *inputs.stride()[1:3], direction, heads, width, sines.shape[2] // 2, *padded
    )
    return outputs.transpose(1, 2)


@triton.jit(do_not_specialize=["rows"])
def _norm(inputs, weight, outputs, rows, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    own, features = (
        tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None],
        tl.arange(0, PADDED)[None, :],
    )
    places, inside = own * WIDTH + features, (own < rows) & (features < WIDTH)
    values = tl.load(inputs + places, inside, other=0.0).to(tl.float32)
    factors = tl.load(weight + features, features < WIDTH).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(outputs + places, values * scale * factors, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    grads,
    inputs,
    weight,
    input_grads,
    stripes,
    rows,
    eps,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
):
    stripe, features = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    factors = tl.load(weight + features, features < WIDTH, other=0.0).to(tl.float32)
    weight_grad = tl.zeros([ROWS, PADDED], tl.float32)
    for first in range(stripe * ROWS, rows, tl.num_programs(0) * ROWS):
        own = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        places, inside = own * WIDTH + features, (own < rows) & (features < WIDTH)
        values = tl.load(inputs + places, inside, other=0.0).to(tl.float32)
        grad = tl.load(grads + places, inside, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        normed, scaled = tl.where(inside, values * scale, 0.0), grad * factors
        share = tl.sum(scaled * normed, 1, keep_dims=True) / WIDTH
        tl.store(input_grads + places, (scaled - normed * share) * scale, inside)
        weight_grad += grad * normed
    tl.store(stripes + stripe * WIDTH + features, tl.sum(weight_grad, 0, keep_dims=True), features < WIDTH)


@triton.jit
def _swiglu(gates, ups, outputs, gate_stride, up_stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + columns, columns < width).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, columns < width).to(tl.float32)
    tl.store(outputs + row * width + columns, gate * tl.sigmoid(gate) * up, columns < width)


@triton.jit
def _swiglu_backward(grads, gates, ups, results, gate_stride, up_stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = columns < width, results + 2 * row * width + columns
    grad = tl.load(grads + row * width + columns, inside).to(tl.float32)
    gate = tl.load(gates + row * gate_stride + columns, inside).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, inside).to(tl.float32)
    share = tl.sigmoid(gate)
    tl.store(places, grad * up * share * (1 + gate * (1 - share)), inside)
    tl.store(places + width, grad * gate * share, inside)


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
