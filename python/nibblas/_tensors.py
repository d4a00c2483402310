"""Torch tensors, on the CPU or a GPU. This module is imported only once one has been seen."""

from typing import Any, Self

import ml_dtypes
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch.autograd import forward_ad

from . import _floors, _memory

_floors.require("torch")


def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    namesake = getattr(ml_dtypes, name, None) or getattr(np, name, None)
    return np.dtype(namesake or [(name, np.void, dtype.itemsize)])


NUMPY_DTYPES = {d: _numpy_dtype(d) for d in vars(torch).values() if isinstance(d, torch.dtype)}
TORCH_DTYPES = {ours: theirs for theirs, ours in NUMPY_DTYPES.items()}
_NOWHERE = 256  # an empty tensor's address; C would take torch's null for "not given"
_FX_TRACING = torch._C._TorchDispatchModeKey.PROXY
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A dtype of the same size that torch and NumPy can exchange."""
    return dtype if dtype.isbuiltin == 1 else np.dtype(f"i{dtype.itemsize}")


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    """View an array of any dtype as a tensor. That of a read-only array must not be written."""
    carried = array.view(_carrier(array.dtype))
    if not carried.flags.writeable:
        carried = np.asarray(_Writable(carried))
    tensor = torch.from_numpy(carried)
    return tensor if carried.dtype == array.dtype else tensor.view(TORCH_DTYPES[array.dtype])


class _Writable:
    """Hides that an array is read-only, which torch has no notion of and warns about."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def address_of(tensor: torch.Tensor) -> int:
    """0 for a tensor without memory, such as one whose storage was freed."""
    address = tensor.data_ptr()
    return 0 if address == tensor.storage_offset() * tensor.itemsize else address


class TensorArray:
    """A tensor behind the part of ndarray's interface that the package uses."""

    __slots__ = ("dtype", "shape", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.dtype = NUMPY_DTYPES[tensor.dtype]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.itemsize for stride in self.tensor.stride())

    @property
    def device(self) -> str:
        return "cpu" if self.tensor.is_cpu else str(self.tensor.device)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.tensor[index])

    def __xor__(self, bits: int) -> Self:
        return type(self)(self.tensor ^ bits)

    def reshape(self, shape: tuple[int, ...]) -> Self:
        return type(self)(self.tensor.reshape(shape))

    def view(self, dtype: DTypeLike) -> Self:
        wanted = np.dtype(dtype)
        return type(self)(self.tensor.view(TORCH_DTYPES[wanted]))

    def astype(self, dtype: DTypeLike) -> Self:
        return type(self)(self.tensor.to(TORCH_DTYPES[np.dtype(dtype)]))

    def copy(self) -> Self:
        """A compact copy."""
        return type(self)(self.tensor.clone(memory_format=torch.contiguous_format))

    # The rest has no namesake in NumPy.

    def layout(self) -> tuple[int, int, int, tuple[int, ...], tuple[int, ...]]:
        """For the extension. It is asked at each call, since a tensor's storage can move."""
        tensor = self.tensor
        if not (address := address_of(tensor)):
            if 0 not in self.shape:
                raise ValueError(f"a tensor of shape {self.shape} has no memory behind it")
            address = _NOWHERE
        return address, tensor.get_device(), self.dtype.itemsize, self.shape, tensor.stride()

    def is_compact(self) -> bool:
        return bool(self.tensor.is_contiguous())

    def is_aligned(self) -> bool:
        return bool(self.tensor.data_ptr() % self.itemsize == 0)

    def saturated(self) -> Self:
        """These integers as int32, where one that does not fit stays out of any range."""
        return type(self)(self.tensor.long().clamp(-1, 2**31 - 1).int())

    def numpy(self) -> NDArray[Any]:
        """The values, on the host."""
        carried: NDArray[Any] = self.view(_carrier(self.dtype)).tensor.cpu().numpy()
        return carried.view(self.dtype)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Self:
        """A new tensor on the same device."""
        if _memory.is_pooled(shape, dtype) and self.tensor.is_cpu:
            return type(self)(from_numpy(_memory.empty(shape, dtype)))
        if dtype is self.dtype:
            return type(self)(self.tensor.new_empty(shape))
        return type(self)(self.tensor.new_empty(shape, dtype=TORCH_DTYPES[dtype]))

    def full(self, shape: tuple[int, ...]) -> Self:
        """A new tensor that repeats this scalar."""
        return type(self)(self.tensor.expand(shape)).copy()

    def deliver(self, result: torch.Tensor) -> None:
        """Copy into `result`, unless this is a view of it."""
        if self.tensor is not result and self.tensor.data_ptr() != result.data_ptr():
            result.copy_(self.tensor.view(result.shape))


def why_unreadable(tensor: torch.Tensor) -> str | None:
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"is on {tensor.device}, but must be on the CPU or a CUDA device"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is a sparse or nested tensor, but must be a dense one"
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return f"is a {type(tensor).__name__}, but must be a plain tensor"
    if torch._C._is_tracing() or (
        torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_FX_TRACING)
    ):
        return "is being traced, which would not record this call; use nibblas.nn or nibblas.ops"
    return None


def _wants_gradient(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if forward_ad._current_level < 0:  # and asking would take as long as a small product
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def take(name: str, tensor: torch.Tensor) -> TensorArray:
    """Check that a tensor's memory holds its values, and that no gradient would be lost."""
    if problem := why_unreadable(tensor):
        raise ValueError(f"{name} {problem}")
    if _wants_gradient(tensor):
        raise ValueError(
            f"{name} requires a gradient, which this function cannot give: use nibblas.nn or"
            " nibblas.ops, or else detach it or call under torch.no_grad()"
        )
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.resolve_neg().resolve_conj()
    return TensorArray(tensor)


def take_out(tensor: torch.Tensor) -> TensorArray:
    array = take("out", tensor)
    if any(n > 1 and stride == 0 for n, stride in zip(array.shape, tensor.stride(), strict=True)):
        raise ValueError(f"out has strides {tensor.stride()}, so its elements overlap")
    torch.autograd.graph.increment_version(tensor)  # a backward pass may have saved its old values
    return array


def moved(array: NDArray[Any] | TensorArray, device: str) -> TensorArray:
    if isinstance(array, TensorArray):
        return TensorArray(array.tensor.to(device))
    forward = min(array.strides, default=0) >= 0
    return TensorArray(from_numpy(array if forward else array.copy()).to(device))


def device_bytes(nbytes: int, device: str) -> TensorArray:
    return TensorArray(torch.empty(nbytes, dtype=torch.uint8, device=device))
