"""Where results go: a new array, or the caller's."""

from typing import Any, TypeVar

import numpy as np

from ._arrays import (
    FLOAT_NAMES,
    FLOATS,
    Array,
    DType,
    DTypeName,
    Matrix,
    Shape,
    empty,
    float_dtype,
    is_torch,
    matrix,
    public,
    require_shape,
    tensors,
    wrong_dtype,
)

Out = TypeVar("Out")


def take_out(out: object, shape: Shape) -> Array:
    if is_torch(out):
        return require_shape("out", tensors().take_out(out), shape)
    if not isinstance(out, np.ndarray):
        raise ValueError(f"out is a {type(out).__name__}, but must be a NumPy array or a tensor")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    return require_shape("out", np.asarray(out), shape)


def float_result(
    like: Array, shape: Shape, default: DType, out: Out | None, out_dtype: DTypeName
) -> tuple[Out, Matrix]:
    """Return what the caller gets, and the matrix to fill before calling `deliver`."""
    dtype = default if out_dtype is None else float_dtype("out_dtype", out_dtype)
    if out is None:
        array = empty(like, shape, dtype)
        return public(array), (array, FLOATS[dtype])
    array = take_out(out, shape)
    if array.dtype not in FLOATS:
        raise wrong_dtype("out", array.dtype, FLOAT_NAMES)
    if out_dtype is not None and array.dtype != dtype:
        raise wrong_dtype("out", array.dtype, f"{dtype}, like out_dtype")
    return out, matrix(array)


def deliver(result: Out, filled: Array) -> Out:
    """Copy `filled` into `result`, where the result's strides called for a stand-in."""
    target: Any = result
    if not isinstance(filled, np.ndarray):
        filled.deliver(target)
    elif filled is not target and not np.may_share_memory(filled, target):
        target[...] = filled.reshape(target.shape)
    return result
