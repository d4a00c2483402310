"""The products of a backward pass, grad W."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _core
from .._arrays import floats, matrix
from .._devices import CPU
from .._rows import gather_rows
from .._weight import Weight, read
from ._direct import new_result
from ._handles import weight_of
from ._operators import fake, operator
from ._steps import slots_by_expert

_STRIP_ELEMENTS = 1 << 26


def _strips(weight: Weight, expert: int, like: Tensor) -> Iterator[Tensor]:
    outputs, inputs = weight.shape[-2:]
    height = max(_STRIP_ELEMENTS // inputs, 1)
    for first in range(0, outputs, height):
        end = min(first + height, outputs)
        if len(weight.shape) == 2:
            ids = torch.arange(first, end, dtype=torch.int32, device=like.device)
            yield gather_rows(weight, ids, out_dtype=like.dtype)
        else:
            for piece in read(weight, range(first, end), expert):
                yield piece.dequantize(out=like.new_empty(piece.shape))


def _on_gpu(grad: Tensor, weight: Weight, expert: int) -> Tensor:
    """In 16 bits, like the forward pass."""
    rows, sums, done = grad if grad.dtype == torch.float16 else grad.bfloat16(), None, 0
    for values in _strips(weight, expert, rows):
        part = rows[..., done : done + len(values)] @ values
        sums, done = part if sums is None else sums.float() + part, done + len(values)
    assert sums is not None
    return sums


def _times_weight(
    grad: Tensor, weight: Weight, expert: int, precision: str, dtype: torch.dtype
) -> Tensor:
    if weight.device != CPU:
        return _on_gpu(grad, weight, expert).to(dtype)
    result, target = new_result(grad, weight.shape[-1], dtype)
    _core.matmul_backward(weight._handle, expert, matrix(floats("grad", grad)), target, precision)
    return result


@operator
def matmul_backward(grad: Tensor, weight: Tensor, precision: str, dtype: torch.dtype) -> Tensor:
    """Return grad W."""
    return _times_weight(grad, weight_of(weight), 0, precision, dtype)


@fake("matmul_backward")
def _(grad: Tensor, weight: Tensor, precision: str, dtype: torch.dtype) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], weight.shape[-1]), dtype=dtype)


def matmul_experts_backward(grad: Tensor, weight: Tensor, ids: Tensor, precision: str) -> Tensor:
    """Return each slot's grad times its expert, in float32."""
    experts, outputs, inputs = weight.shape
    rows, packed = grad.reshape(-1, outputs), weight_of(weight)
    result = rows.new_zeros((len(rows), inputs), dtype=torch.float32)
    for expert, slots in slots_by_expert(ids, experts):
        result[slots] = _times_weight(rows[slots], packed, expert, precision, result.dtype)
    return result.view(*grad.shape[:-1], inputs)


# It reads the ids on the host.
matmul_experts_backward = operator(matmul_experts_backward, torch.Tag.cudagraph_unsafe)


@fake("matmul_experts_backward")
def _(grad: Tensor, weight: Tensor, ids: Tensor, precision: str) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], weight.shape[-1]), dtype=torch.float32)
