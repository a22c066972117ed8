"""silu(gate) * up and its gradient, each in one pass. Inputs are [rows, width], with any distance between rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def forward(gate: Tensor, up: Tensor) -> Tensor:
    (rows, width), outputs = gate.shape, gate.new_empty(gate.shape)
    _forward[(rows, triton.cdiv(width, _BLOCK))](
        gate, up, outputs, gate.stride(0), up.stride(0), width, _BLOCK
    )
    return outputs


def backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad, gate, up = grad.contiguous(), gate.contiguous(), up.contiguous()
    gate_grad, up_grad = torch.empty_like(gate), torch.empty_like(up)
    rows, width = gate.shape
    _backward[(rows, triton.cdiv(width, _BLOCK))](grad, gate, up, gate_grad, up_grad, width, _BLOCK)
    return gate_grad, up_grad


@triton.jit
def _forward(gates, ups, outputs, gate_stride, up_stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + columns, columns < width).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, columns < width).to(tl.float32)
    tl.store(outputs + row * width + columns, gate * tl.sigmoid(gate) * up, columns < width)


@triton.jit
def _backward(grads, gates, ups, gate_grads, up_grads, width, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    grad = tl.load(grads + places, inside).to(tl.float32)
    gate = tl.load(gates + places, inside).to(tl.float32)
    up = tl.load(ups + places, inside).to(tl.float32)
    share = tl.sigmoid(gate)
    tl.store(gate_grads + places, grad * up * share * (1 + gate * (1 - share)), inside)
    tl.store(up_grads + places, grad * gate * share, inside)
