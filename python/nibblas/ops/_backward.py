"""The products of a backward pass, grad W. The kernels only sum along K, so W is expanded."""

import torch
from torch import Tensor

from .. import _core
from .._arrays import matrix
from .._devices import CPU
from .._weight import Weight, read
from ._floats import float_product
from ._handles import weight_of
from ._operators import fake, operator
from ._steps import slots_by_expert

_STRIP_INPUTS = 256
_GPU_STRIP_ELEMENTS = 1 << 26


def _by_inputs(grad: Tensor, weight: Weight) -> Tensor:
    outputs, inputs = weight.shape
    rows = grad.float().contiguous()
    result = rows.new_empty((len(rows), inputs))
    for first in range(0, inputs, _STRIP_INPUTS):
        strip = rows.new_empty(min(_STRIP_INPUTS, inputs - first), outputs)
        _core.unpack_transposed(weight._handle, first, matrix(strip.numpy()))
        result[:, first : first + len(strip)] = float_product(rows, strip)
    return result


def _by_outputs(grad: Tensor, weight: Weight, expert: int) -> Tensor:
    """In 16 bits on a GPU, like the forward pass."""
    outputs, inputs = weight.shape[-2:]
    narrow = torch.float16 if grad.dtype == torch.float16 else torch.bfloat16
    rows, done = grad.to(torch.float32 if grad.is_cpu else narrow), 0
    result = grad.new_zeros((len(grad), inputs), dtype=torch.float32)
    height = max(_GPU_STRIP_ELEMENTS // inputs, 1)
    for first in range(0, outputs, height):
        for piece in read(weight, range(first, first + height), expert):
            values = piece.dequantize(out=rows.new_empty(piece.shape))
            result.add_(rows[:, done : done + len(values)] @ values)
            done += len(values)
    return result


def _times_weight(grad: Tensor, weight: Weight, expert: int) -> Tensor:
    if weight.device == CPU and len(weight.shape) == 2:
        return _by_inputs(grad, weight)
    return _by_outputs(grad, weight, expert)


@operator
def matmul_backward(grad: Tensor, weight: Tensor) -> Tensor:
    """Return grad W in float32."""
    outputs, inputs = weight.shape
    result = _times_weight(grad.reshape(-1, outputs), weight_of(weight), 0)
    return result.view(*grad.shape[:-1], inputs)


@operator
def matmul_experts_backward(grad: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    """Return each slot's grad times its expert, in float32."""
    experts, outputs, inputs = weight.shape
    rows = grad.reshape(-1, outputs)
    result = rows.new_zeros((len(rows), inputs), dtype=torch.float32)
    for expert, slots in slots_by_expert(ids, experts):
        result[slots] = _times_weight(rows[slots], weight_of(weight), expert)
    return result.view(*grad.shape[:-1], inputs)


def _like_inputs(grad: Tensor, weight: Tensor, *others: object) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], weight.shape[-1]), dtype=torch.float32)


fake("matmul_backward")(_like_inputs)
fake("matmul_experts_backward")(_like_inputs)
