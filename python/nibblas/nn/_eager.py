"""A module's products while PyTorch need not see them. Otherwise it calls an operator.

Small, compact CPU tensors go to the library by their addresses. Checking and wrapping them in the
general way would add half again to the time of a small layer.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad

from .. import _core, _matmul
from .._arrays import CompactMatrix
from .._devices import CPU
from .._matmul import Precision
from .._memory import LEAST_BYTES
from .._moe import Activation, moe
from .._tensors import address_of, why_unreadable
from .._weight import Weight

_FLOATS = {torch.float32: _core.F32, torch.float16: _core.F16, torch.bfloat16: _core.BF16}


def is_unobserved(x: Tensor) -> bool:
    """Whether no part of PyTorch but autograd could want to see an operation on x.

    The call may then skip the dispatcher, which takes longer than a small product.
    """
    return not (
        torch.compiler.is_dynamo_compiling()
        or type(x) is not Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


def wants_gradient(*tensors: Tensor | None) -> bool:
    for tensor in tensors:  # any() would take longer than a small product
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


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


def matmul(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    precision: Precision,
    out_dtype: torch.dtype | None,
) -> Tensor:
    biases = None if bias is None else _matrix(bias)
    if out_dtype or (bias is not None and not biases) or not (operands := _operands(x, weight)):
        return _matmul.matmul(x, weight, bias, precision, out_dtype=out_dtype)
    y, source, target = operands
    _core.matmul(weight._handle, source, target, biases, precision)
    return y


def one_expert(x: Tensor) -> tuple[Tensor, Tensor]:
    """The ids and weights that send every token to the first expert."""
    slots = (*x.shape[:-1], 1)
    return x.new_zeros(slots, dtype=torch.int32), x.new_ones(slots, dtype=torch.float32)


@functools.lru_cache(maxsize=8)
def _one_expert_arrays(tokens: int) -> tuple[NDArray[Any], NDArray[Any]]:
    return np.zeros((tokens, 1), np.int32), np.ones((tokens, 1), np.float32)


def mlp(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    precision: Precision,
    activation: Activation,
    interleaved: bool = False,
    **swiglu: Any,
) -> Tensor:
    """`moe` with one expert, which every token chooses."""
    if swiglu or not (operands := _operands(x, down)):
        options: dict[str, Any] = swiglu | {"precision": precision, "interleaved": interleaved}
        return moe(x, gate_up, down, *one_expert(x), activation, **options)
    y, source, target = operands
    arrays = gate_up._handle, down._handle, source, _one_expert_arrays(source[2]), target
    _core.moe(*arrays, precision, activation, None, interleaved, False, None, None, None, 0)
    return y
