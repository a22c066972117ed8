"""A linear layer's three matrix products, each through the quickest library for its device and shape.

The choice is by rule and never by timing, so that a resumed run rounds as the first part did.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from syncline import kernels

FEW_ROWS = 256
_CAPABILITY = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else ""
# torch's default, MKL, leaves AVX-512 unused on AMD's CPUs, where oneDNN is then twice as fast.
_PREFERS_ONEDNN = _CAPABILITY == "AVX512"
_BLOCK_ROWS = 4096  # oneDNN can't add in place, so a head's gradient is made this much at a time
_SMALL_WEIGHT = 2**15  # oneDNN compiles a kernel for each shape, which below this never pays


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs [rows, in] times weight [out, in] transposed. The result need not be contiguous."""
    if inputs.shape[0] <= FEW_ROWS and weight.is_cpu:
        return _product_of_few(inputs, weight)
    return _onednn(inputs, weight) if _prefers_onednn(inputs, weight) else F.linear(inputs, weight)


@kernels.fused("layers")
def _product_of_few(inputs: Tensor, weight: Tensor) -> Tensor:
    rows, prefers_onednn = inputs.shape[0], _prefers_onednn(inputs, weight)
    # A CPU kernel repacks its second operand on every call, which is most of the work when decoding. With
    # the operands swapped it repacks only the few rows, and it is quickest when they fill whole vectors.
    padding = -rows % (2 if rows <= 2 else 4 if rows <= 4 else 8 if rows <= 8 else 16)
    padding *= rows > 16 or not prefers_onednn
    if padding:
        inputs = F.pad(inputs, (0, 0, 0, padding))
    # With AVX2 as well, oneDNN streams tall weights faster, and with so few rows that is where the time goes.
    streams = (
        _CAPABILITY == "AVX2" and rows <= 32 and weight.shape[0] >= 2048 and weight.dtype == torch.float32
    )
    outputs = (_onednn(weight, inputs) if prefers_onednn or streams else torch.mm(weight, inputs.T)).T
    return outputs[:rows] if padding else outputs


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """grad [rows, out] times weight [out, in]."""
    return _onednn(grad, weight.T) if _prefers_onednn(grad, weight) else grad @ weight


def add_product(weight: Tensor, grad: Tensor, inputs: Tensor) -> None:
    """weight.grad += grad.T @ inputs, with no large temporary where the dtypes allow."""
    # cuBLAS can write float32 from bfloat16 factors.
    widens = grad.is_cuda and grad.itemsize < weight.itemsize
    if _prefers_onednn(grad, weight) and weight.grad is None and len(weight) <= _BLOCK_ROWS:
        weight.grad = _onednn(grad.T, inputs.T)
    elif _prefers_onednn(grad, weight):
        totals = gradient_of(weight).split(_BLOCK_ROWS)
        for total, part in zip(totals, grad.T.split(_BLOCK_ROWS), strict=True):
            total.add_(_onednn(part, inputs.T))
    elif weight.grad is None and widens:
        weight.grad = torch.mm(grad.T, inputs, out_dtype=weight.dtype)
    elif weight.grad is None:
        weight.grad = (grad.T @ inputs).to(weight.dtype)
    elif widens:
        torch.addmm(weight.grad, grad.T, inputs, out_dtype=weight.dtype, out=weight.grad)
    elif weight.grad.dtype == grad.dtype:
        weight.grad.addmm_(grad.T, inputs)
    else:
        weight.grad.add_(grad.T @ inputs)


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = parameter.new_zeros(parameter.shape)
    return parameter.grad


def _prefers_onednn(rows: Tensor, weight: Tensor) -> bool:
    return (
        _PREFERS_ONEDNN
        and weight.is_cpu
        and rows.dtype == torch.float32
        and weight.numel() >= _SMALL_WEIGHT
        and rows.shape[0] > 0
    )


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T. With other strides than a dense matrix's, `right` would take a very slow path."""
    if not right.is_contiguous() and not right.T.is_contiguous():
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")
