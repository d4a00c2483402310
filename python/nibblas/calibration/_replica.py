"""A copy of a float model that is quick to run: on a GPU, or with packed weights on the CPU."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import Weight, matmul, pack, quantize
from .._host import host_memory
from ._decoding import use_plain_products
from ._model import FloatModel

_WEIGHTS_SHARE = 0.6  # of a device's memory
_FORMATS = {"int8-g128": 8.3, "int4-g32": 4.6}  # with their bits per weight, best first
_MOST_RESIDENT = 1 << 28  # bytes of the source
_LEAST_PACKED = 1 << 12  # weights

_PRODUCTS = torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm
_GET_DTYPE = vars(torch._C.TensorBase)["dtype"].__get__
_VIEWS = Tensor.__getitem__, Tensor.t, Tensor.transpose, Tensor.view, Tensor.chunk, Tensor.split


def replicate(source: FloatModel, device: torch.device) -> tuple[Any, torch.device, int]:
    """Return the copy, the device that it is on, and the bytes of memory that it leaves there."""
    model = source.model
    weights = sum(each.numel() for each in model.parameters() if not each.is_meta)
    if device.type != "cpu":
        memory = torch.accelerator.get_memory_info(device)[1]
        if 2 * weights <= _WEIGHTS_SHARE * memory:
            return _on_device(source, device), device, memory - 2 * weights

    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    if table is not getattr(head, "weight", None):
        weights -= table.numel()  # its rows are read from the file
    memory, cpu = host_memory(), torch.device("cpu")
    room = int(_WEIGHTS_SHARE * memory)
    sizes = {format: int(weights * bits / 8) for format, bits in _FORMATS.items()}
    format = next((format for format, size in sizes.items() if size <= room), [*sizes][-1])
    replica = _copy(source, _Packer(format, room, quickest_dtype(cpu), _releaser(source)).wrap, cpu)
    use_plain_products(replica)
    return replica, cpu, memory - min(room, sizes[format])


def _on_device(source: FloatModel, device: torch.device) -> Any:
    was_read = _releaser(source)

    def upload(values: Tensor) -> Tensor:
        uploaded = values.to(device, torch.bfloat16, copy=True)
        was_read(values)
        return uploaded

    return _copy(source, upload, device)


def _releaser(source: FloatModel) -> Callable[[Tensor], None]:
    """What to call for each tensor that has been read. Releasing visits them all, so it waits."""
    resident = 0

    def was_read(values: Tensor) -> None:
        nonlocal resident
        if (resident := resident + values.nbytes) > _MOST_RESIDENT:
            source.release()
            resident = 0

    return was_read


def quickest_dtype(device: torch.device) -> torch.dtype:
    """bf16 halves the memory, but PyTorch's products in it are slow on a CPU that lacks it."""
    has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "bf16")))
    return torch.bfloat16 if has_bf16 or device.type != "cpu" else torch.float32


def _copy(source: FloatModel, convert: Callable[[Tensor], Tensor], device: torch.device) -> Any:
    """Buffers keep their dtype, since rotary frequencies need all their bits."""
    model = source.model
    made: dict[int, Any] = {id(each): each.to(device, copy=True) for each in model.buffers()}
    for each in model.parameters():
        if not each.is_meta:  # as those of a missing vision tower are
            is_fixed = each in source.in_f32 or not each.is_floating_point()
            made[id(each)] = each.to(device) if is_fixed else convert(each.detach())
    return copy.deepcopy(model, made)


class _Packer:
    """Packs each matrix when it is first multiplied by, for as long as there is room."""

    def __init__(
        self, format: str, room: int, dtype: torch.dtype, was_read: Callable[[Tensor], None]
    ) -> None:
        self.dtype = dtype
        self._format, self._room, self._was_read = format, room, was_read
        self._packed: dict[tuple[Any, ...], Weight] = {}

    def wrap(self, values: Tensor) -> Tensor:
        if values.ndim < 2 or values.numel() < _LEAST_PACKED:
            return values.to(self.dtype)
        result = values.as_subclass(_Matrix)
        result.stored, result.packer = values, self
        return result

    def multiply(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        key = matrix.data_ptr(), matrix.shape, matrix.stride()
        if key not in self._packed and self._room > 0:
            self._packed[key] = pack(quantize(matrix.contiguous(), self._format))
            self._room -= self._packed[key].nbytes
            self._was_read(matrix)
        if key in self._packed:
            y: Tensor = matmul(x, self._packed[key], precision="fast")
        else:
            y = x @ matrix.T.to(x.dtype)
        return y if bias is None else y.add_(bias)


class _Matrix(Tensor):
    """A weight in a file that poses as one of the activations' dtype, and multiplies packed.

    It watches PyTorch's functions, not modules, so it serves whatever code a model has.
    """

    stored: Tensor
    packer: _Packer

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if product := _as_product(func, args, kwargs):
            x, weight, is_transposed, bias = product
            matrix = weight.stored.T if is_transposed else weight.stored
            return weight.packer.multiply(x, matrix, bias)
        if func is torch.nn.functional.embedding and isinstance(args[1], cls):
            return func(args[0], args[1].stored, *args[2:], **kwargs).to(args[1].packer.dtype)
        if args and isinstance(first := args[0], cls):
            if func == _GET_DTYPE:
                return first.packer.dtype
            if func in _VIEWS or func.__name__ in ("__get__", "size", "dim"):
                # An index that is a tensor would copy the expert.
                rest = (int(a) if isinstance(a, Tensor) and not a.ndim else a for a in args[1:])
                result = func(first.stored, *rest, **kwargs)
                return tree_map_only(Tensor, first.packer.wrap, result)
        args, kwargs = tree_map_only(cls, lambda m: m.stored.to(m.packer.dtype), (args, kwargs))
        return func(*args, **kwargs)


def _as_product(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, _Matrix, bool, Tensor | None] | None:
    """If the call is x W^T + bias: x, the weight, whether that is given as W^T, and the bias."""
    if func is torch.nn.functional.linear and len(args) >= 2:
        x, weight, bias = (*args, kwargs.get("bias"))[:3]
    elif func is torch.addmm and len(args) == 3 and not kwargs:
        bias, x, weight = args
    elif func in _PRODUCTS and len(args) == 2 and not kwargs:
        (x, weight), bias = args, None
    else:
        return None
    if isinstance(x, _Matrix) or not isinstance(weight, _Matrix) or weight.stored.ndim != 2:
        return None
    return x, weight, func is not torch.nn.functional.linear, bias
