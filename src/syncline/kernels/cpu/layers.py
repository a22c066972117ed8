"""Calls the kernels of product.c and layers.c."""

import torch
from torch import Tensor

from syncline.kernels import dense_rows
from syncline.kernels.cpu.build import call

_MOST_LANES = 16
_STRIPE_ROWS = 64


def product_of_few(inputs: Tensor, weight: Tensor) -> Tensor:
    inputs, (rows, depth), width = dense_rows(inputs), inputs.shape, weight.shape[0]
    outputs, scratch = inputs.new_empty((rows, width)), inputs.new_empty((rows + _MOST_LANES) * depth)
    call("product", inputs, inputs.stride(0), weight.contiguous(), outputs, scratch, rows, width, depth)
    return outputs


def norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    inputs, width = inputs.contiguous(), inputs.shape[-1]
    outputs = torch.empty_like(inputs)
    call("norm_forward", inputs, weight, outputs, inputs.numel() // width, width, eps)
    return outputs


def norm_backward(grad: Tensor, inputs: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    grad, inputs, width = grad.contiguous(), inputs.contiguous(), inputs.shape[-1]
    rows = inputs.numel() // width
    input_grad, stripes = torch.empty_like(inputs), inputs.new_zeros((-(-rows // _STRIPE_ROWS), width))
    call("norm_backward", grad, inputs, weight, input_grad, stripes, _STRIPE_ROWS, rows, width, eps)
    return input_grad, stripes.sum(0)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up, outputs = dense_rows(gate), dense_rows(up), gate.new_empty(gate.shape)
    call("swiglu_forward", gate, gate.stride(0), up, up.stride(0), outputs, *gate.shape)
    return outputs


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    gate, up, (rows, width) = dense_rows(gate), dense_rows(up), gate.shape
    grads = gate.new_empty((rows, 2 * width))
    call("swiglu_backward", grad.contiguous(), gate, gate.stride(0), up, up.stride(0), grads, rows, width)
    return grads


def rotate(inputs: Tensor, cosines: Tensor, sines: Tensor, direction: int) -> Tensor:
    inputs, (_, heads, tokens, width) = dense_rows(inputs), inputs.shape
    outputs, tables = inputs.new_empty((1, tokens, heads, width)), (cosines.contiguous(), sines.contiguous())
    sizes = tokens, heads, width, sines.shape[2] // 2
    call("rotate", inputs, *inputs.stride()[1:3], *tables, outputs, *sizes, direction)
    return outputs.transpose(1, 2)
