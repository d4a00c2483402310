"""The products on tensors, as the operators and the modules call them.

A compact tensor goes to the library by its address. Checking and wrapping it in the general way
takes longer than a small product does on a CPU, or than launching any product on a GPU.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _core, _matmul
from .._arrays import CompactMatrix, floats, matrix
from .._devices import CPU, multiply
from .._memory import LEAST_BYTES
from .._moe import swiglu_of
from .._results import float_result
from .._tensors import TensorArray
from .._weight import Weight

FLOATS = {torch.float32: _core.F32, torch.float16: _core.F16, torch.bfloat16: _core.BF16}
_PLAIN = Tensor, torch.nn.Parameter
_device = functools.cache(torch.device)


def _matrix(tensor: Tensor, device: torch.device) -> CompactMatrix | None:
    """None for whatever the general way must copy, or refuse in its own words."""
    try:
        shape, address = tensor.shape, tensor.data_ptr()
        if (
            type(tensor) in _PLAIN
            and tensor.device == device
            and tensor.is_contiguous()
            and not tensor.is_neg()
            and address > tensor.storage_offset() * tensor.itemsize  # or its memory was freed
        ):
            return address, FLOATS[tensor.dtype], shape.numel() // shape[-1], shape[-1]
    except (ArithmeticError, AttributeError, LookupError, RuntimeError):
        pass
    return None


def new_result(x: Tensor, outputs: int, dtype: torch.dtype | None) -> tuple[Tensor, Any]:
    """A tensor with a row for each of x, and its matrix."""
    like = TensorArray(x)
    y: Tensor
    y, target = float_result(like, (*like.shape[:-1], outputs), like.dtype, None, dtype)
    return y, target


def _result(
    x: Tensor, source: CompactMatrix, weight: Weight, dtype: torch.dtype | None
) -> tuple[Tensor, Any]:
    _, kind, rows, _ = source
    outputs = weight.shape[-2]
    if dtype or (weight.device == CPU and 4 * rows * outputs >= LEAST_BYTES):
        return new_result(x, outputs, dtype)
    y = x.new_empty(*x.shape[:-1], outputs)
    return y, (y.data_ptr(), kind, rows, outputs)


def matmul(
    x: Tensor, weight: Weight, bias: Tensor | None, precision: Any, out_dtype: torch.dtype | None
) -> Tensor:
    device, handle = _device(weight.device), weight._handle
    source, biases = _matrix(x, device), None if bias is None else _matrix(bias, device)
    if not source or (bias is not None and not biases):
        return _matmul.matmul(x, weight, bias, precision, out_dtype=out_dtype)
    y, target = _result(x, source, weight, out_dtype)
    arguments = handle, source, target, biases, precision
    multiply(weight.device, _core.matmul, arguments, _core.matmul_scratch_size, handle, source[2])
    return y


def _operand(name: str, tensor: Tensor, device: torch.device) -> Any:
    return _matrix(tensor, device) or matrix(floats(name, tensor))


def mlp(
    x: Tensor,
    gate: Weight | None,
    up: Weight,
    down: Weight,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    precision: str,
    alpha: float | None,
    limit: float | None,
    beta: float | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    device, handles = _device(up.device), (gate and gate._handle, up._handle, down._handle)
    source = _operand("x", x, device)
    if len(source) == 4:
        (y, target), rows = _result(x, source, down, out_dtype), source[2]
    else:
        (y, target), rows = new_result(x, down.shape[-2], out_dtype), x.shape[:-1].numel()
    swiglu = None
    if (alpha, limit, beta) != (None, None, None):
        swiglu = swiglu_of(activation, alpha=alpha, limit=limit, beta=beta)
    arguments = (
        *(*handles, source, target, precision, activation, swiglu),
        None if gate_bias is None else _operand("gate_bias", gate_bias, device),
        None if up_bias is None else _operand("up_bias", up_bias, device),
        None if down_bias is None else _operand("down_bias", down_bias, device),
    )
    multiply(up.device, _core.mlp, arguments, _core.mlp_scratch_size, *handles, rows)
    return y
