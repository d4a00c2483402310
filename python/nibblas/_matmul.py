"""The dense product."""

import math
from typing import Literal, TypeAlias

from . import _core
from ._arrays import Array, DTypeName, Like, Values, bias_matrix, floats, matrix
from ._devices import call, multiply
from ._results import deliver, float_result
from ._scalars import integer
from ._weight import Weight, handle_of

Precision: TypeAlias = Literal["accurate", "fast"]


def matmul(
    x: Like,
    weight: Weight,
    bias: Values | None = None,
    precision: Precision = "accurate",
    *,
    out: Like | None = None,
    out_dtype: DTypeName = None,
) -> Like:
    """Return x W^T + bias, [..., N]. A row's bits depend on neither other rows nor threads.

    Args:
        x: float32, float16 or bfloat16, [..., K]: a NumPy array, or a tensor on the
            weight's device. A GPU does not take float32.
        weight: A packed weight [N, K].
        bias: [N].
        precision: "accurate" has a relative error of 1e-4 and the same bits on every CPU. "fast"
            may round x to 8 bits, for an error of 1e-2.
        out: An array to fill and return.
        out_dtype: The result's dtype; by default that of `x`.
    """
    handle = handle_of("weight", weight)
    rows: Array = floats("x", x)
    result, y = float_result(rows, (*rows.shape[:-1], weight.shape[-2]), rows.dtype, out, out_dtype)
    arguments = handle, matrix(rows), y, bias_matrix("bias", bias), precision
    count = math.prod(rows.shape[:-1])
    multiply(weight.device, _core.matmul, arguments, _core.matmul_scratch_size, handle, count)
    return deliver(result, y[0])


def matmul_scratch_size(weight: Weight, rows: int) -> int:
    """Return the most scratch bytes that `matmul` keeps, per calling thread, for this many rows."""
    handle = handle_of("weight", weight)
    return call(weight.device, _core.matmul_scratch_size, handle, integer("rows", rows))
