"""The shortest way from a module to the library, for small calls on compact CPU tensors.

A model's weights flush the caches, so each line of Python between its products costs several times
what it does in a loop. A function here returns None for a call that needs the general one.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _core
from .._arrays import CompactMatrix
from .._devices import CPU
from .._matmul import Precision
from .._memory import LEAST_BYTES
from .._moe import Activation
from .._tensors import address_of, why_unreadable
from .._weight import Weight

_FLOATS = {torch.float32: _core.F32, torch.float16: _core.F16, torch.bfloat16: _core.BF16}


def _matrix(tensor: Tensor) -> CompactMatrix | None:
    if why_unreadable(tensor) or not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_neg():
        return None
    dtype, address, shape = _FLOATS.get(tensor.dtype), address_of(tensor), tensor.shape
    if dtype is None or not address or not shape or not shape[-1]:
        return None
    return address, dtype, shape.numel() // shape[-1], shape[-1]


def _operands(x: Tensor, weight: Weight) -> tuple[Tensor, CompactMatrix, CompactMatrix] | None:
    """A new result, and the matrices of x and of it."""
    source, outputs = _matrix(x), weight.shape[-2]
    if not source or weight.device != CPU or 4 * source[2] * outputs >= LEAST_BYTES:
        return None
    y = x.new_empty(*x.shape[:-1], outputs)
    return y, source, (y.data_ptr(), source[1], source[2], outputs)


def matmul(x: Tensor, weight: Weight, bias: Tensor | None, precision: Precision) -> Tensor | None:
    biases = None if bias is None else _matrix(bias)
    if (bias is not None and not biases) or not (operands := _operands(x, weight)):
        return None
    y, source, target = operands
    _core.matmul(weight._handle, source, target, biases, precision)
    return y


@functools.lru_cache(maxsize=8)
def _only_expert(tokens: int) -> tuple[NDArray[Any], NDArray[Any]]:
    return np.zeros((tokens, 1), np.int32), np.ones((tokens, 1), np.float32)


def mlp(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    precision: Precision,
    activation: Activation,
    interleaved: bool = False,
    **swiglu: float,
) -> Tensor | None:
    """`moe` with one expert, which every token chooses."""
    if swiglu or not (operands := _operands(x, down)):
        return None
    y, source, target = operands
    arrays = gate_up._handle, down._handle, source, _only_expert(source[2]), target
    _core.moe(*arrays, precision, activation, None, interleaved, False, None, None, None, 0)
    return y
