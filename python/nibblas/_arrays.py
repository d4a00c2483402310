"""Turns the caller's arrays into ones that the C library can read, copying only when it must.

Inside the package an Array is a NumPy array, or a torch tensor that is wrapped to look like one.
"""

import functools
import importlib
import math
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _core, _memory

if TYPE_CHECKING:
    from torch import Tensor

    from ._tensors import TensorArray

Array: TypeAlias = Union[NDArray[Any], "TensorArray"]
Values: TypeAlias = Union[ArrayLike, "Tensor"]  # what a caller may pass for an array
DTypeName: TypeAlias = Any  # whatever NumPy takes for a dtype, or a torch.dtype
Like = TypeVar("Like", NDArray[Any], "Tensor")  # a result has the array type of its input
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Matrix: TypeAlias = tuple[Array, int]  # compact, or 2-D with a row stride; and its nib_dtype
CompactMatrix: TypeAlias = tuple[int, int, int, int]  # host address, nib_dtype, rows, columns

FLOATS: dict[DType, int] = {
    np.dtype(np.float32): _core.F32,
    np.dtype(np.float16): _core.F16,
    np.dtype(ml_dtypes.bfloat16): _core.BF16,
}
FLOAT_DTYPES = {number: dtype for dtype, number in FLOATS.items()}
FLOAT_NAMES = "float32, float16 or bfloat16"


def wrong_dtype(name: str, dtype: object, expected: str) -> ValueError:
    return ValueError(f"{name} has dtype {dtype}, but must be {expected}")


def require_shape(name: str, array: Array, shape: Shape) -> Array:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have {shape}")
    return array


@functools.cache
def tensors() -> ModuleType:
    """The module for tensors, which imports torch. An import statement would cost each call."""
    return importlib.import_module("._tensors", __package__)


def is_torch(value: object, kind: str = "Tensor") -> bool:
    """Whether a value is an instance of one of torch's classes, without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), kind, ()))


def detached(values: Any) -> Any:
    return values.detach() if is_torch(values) else values


def as_given(name: str, values: Values) -> Array:
    if type(values) is np.ndarray:
        return values
    return tensors().take(name, values) if is_torch(values) else np.asarray(values)


def as_array(name: str, values: Values, axes: int = 0) -> Array:
    """View values as an array in this machine's byte order, with at least this many axes."""
    array = as_given(name, values)
    if len(array.shape) < axes:
        raise ValueError(f"{name} has shape {array.shape}, but needs {axes} or more axes")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def public(array: Array) -> Any:
    """What the caller sees of an array."""
    return array if isinstance(array, np.ndarray) else array.tensor


def on_host(array: Array) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else array.numpy()


def moved(array: Array, device: str) -> Array:
    return array if array.device == device else tensors().moved(array, device)


def alike(like: Array, array: Array) -> Array:
    """Make an array a tensor on the device of `like`, if that is a tensor."""
    return array if isinstance(like, np.ndarray) else tensors().moved(array, like.device)


def beside(like: Array, values: Values, array: Array) -> Array:
    """Put an array that was made from Python numbers where `like` is."""
    return array if isinstance(values, np.ndarray) or is_torch(values) else alike(like, array)


def empty(like: Array, shape: Shape, dtype: DType) -> Array:
    """A new array of the same kind as `like`, on its device."""
    return _memory.empty(shape, dtype) if isinstance(like, np.ndarray) else like.empty(shape, dtype)


def float_dtype(name: str, dtype: DTypeName) -> DType:
    if is_torch(dtype, "dtype"):
        dtype = tensors().NUMPY_DTYPES[dtype]
    if not any(known == dtype for known in FLOATS):
        raise ValueError(f"{name} is {dtype!r}, but must be {FLOAT_NAMES}")
    return np.dtype(dtype)


def floats(name: str, values: Values, axes: int = 1) -> Array:
    """Take activations or weights, which are never rounded behind the caller's back."""
    array = as_array(name, values, axes)
    if array.dtype not in FLOATS:
        raise wrong_dtype(name, array.dtype, FLOAT_NAMES)
    return array


def coefficients(name: str, values: Values, axes: int = 0) -> Array:
    """Take biases, scales and the like, which may also come as float64 or Python numbers."""
    array = as_array(name, values, axes)
    if array.dtype in FLOATS:
        return array
    if array.dtype not in (np.float64, np.int64):
        raise wrong_dtype(name, array.dtype, f"float64, {FLOAT_NAMES}")
    return array.astype(np.float32)


def is_compact(array: Array) -> bool:
    return array.flags.c_contiguous if isinstance(array, np.ndarray) else array.is_compact()


def compact(array: Array, dtype: DTypeLike | None = None) -> Array:
    """Without gaps, and aligned."""
    if dtype is not None and array.dtype != dtype:
        array = array.astype(dtype)
    aligned = array.flags.aligned if isinstance(array, np.ndarray) else array.is_aligned()
    return array if aligned and is_compact(array) else array.copy()


def _integers(name: str, values: Values, axes: int) -> Array:
    array = as_array(name, values, axes)
    if array.dtype.kind not in "iu":
        raise wrong_dtype(name, array.dtype, "an integer type")
    return array


def indices(name: str, values: Values, dtype: DTypeLike) -> Array:
    """Narrow integers, and refuse one that does not fit."""
    array = _integers(name, values, axes=0)
    if array.dtype == dtype:
        return array
    host = on_host(array)
    if (wrapped := host.astype(dtype) != host).any():
        raise ValueError(f"{name} holds {host[wrapped][0]}, which is out of range")
    return array.astype(dtype)


def saturated_ids(ids: Values, axes: int = 1) -> Array:
    """As compact int32, where an id that does not fit still names nothing."""
    array = _integers("ids", ids, axes)
    if array.dtype == np.int32:
        return compact(array)
    if not isinstance(array, np.ndarray):
        return compact(array.saturated())
    narrow = array.astype(np.int32, order="C")
    narrow[narrow != array] = -1
    return narrow


def has_plain_strides(array: Array) -> bool:
    """Whether rows are compact, and each axis steps forward over all that lies within it."""
    extent = array.itemsize
    for axis, stride in reversed(list(enumerate(array.strides))):
        length = array.shape[axis]
        if length > 1:
            gap_in_row = axis == array.ndim - 1 and stride != extent
            if stride < extent or stride % array.itemsize or gap_in_row:
                return False
            extent = length * stride
    return True


def with_plain_strides(array: Array) -> Array:
    return array if has_plain_strides(array) else array.copy()


def matrix(array: Array) -> Matrix:
    """View floats [..., columns] as rows."""
    if not is_compact(array):
        array = with_plain_strides(array.reshape((math.prod(array.shape[:-1]), array.shape[-1])))
    return array, FLOATS[array.dtype]


def bias_matrix(name: str, bias: Values | None) -> Matrix | None:
    return None if bias is None else matrix(coefficients(name, bias, axes=1))
