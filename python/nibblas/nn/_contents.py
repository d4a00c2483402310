"""What a packed tensor holds: some rows of a weight, which nothing can change."""

from typing import TypeAlias

import torch
from torch import Tensor

from .. import ops
from .._matmul import Precision
from .._quantized import Quantized
from .._rows import gather_rows
from .._tensors import device_bytes, moved
from .._weight import Weight, read, values_of
from ..ops import _direct
from ._eager import is_unobserved, wants_gradient

Packed: TypeAlias = Weight | Quantized


def autocast(x: Tensor) -> Tensor:
    """Cast x as autocast casts the input of a linear layer."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def as_operand(
    x: Tensor, out_dtype: torch.dtype | None, *others: Tensor | None
) -> tuple[Tensor, torch.dtype | None, bool]:
    """Return x as the kernels take it, the dtype to ask of them, and whether to call directly."""
    if not (is_direct := is_unobserved(x)):
        x = autocast(x)
    if x.is_cuda and x.dtype == torch.float32:
        x, out_dtype = x.bfloat16(), out_dtype or x.dtype
    return x, out_dtype, is_direct and not wants_gradient(x, *others)


def _refuse_export() -> None:
    if not torch.compiler.is_exporting():
        return
    from ._export import is_exporting  # too slow to import before it is needed

    if is_exporting():
        raise TypeError(
            "a model with packed weights cannot be exported, since the saved program would lack "
            "them. torch.compile works."
        )


def _as_tensors(quantized: Quantized, copy: bool = False) -> Quantized:
    view = quantized._view.with_planes(lambda plane: moved(plane, quantized.device))
    return Quantized._from_view(
        view.with_planes(lambda plane: plane.copy()) if copy else view, quantized._stacked
    )


class Contents:
    """All of a weight, or the run of its outputs that one of several fused layers owns."""

    def __init__(self, packed: Packed, rows: range | None = None) -> None:
        *experts, outputs, inputs = packed.shape
        self.packed, self.rows = packed, range(outputs) if rows is None else rows
        self.start, self.stop, self.outputs = self.rows.start, self.rows.stop, outputs
        self.shape = *experts, len(self.rows), inputs
        self.nbytes = packed.nbytes * len(self.rows) // outputs
        self.is_whole = len(self.rows) == outputs
        self.multiplies = isinstance(packed, Weight)
        if isinstance(packed, Weight):
            self.weight = packed
        self._handle = ops.handle(packed)

    def __reduce__(self) -> tuple[object, ...]:
        packed = self.packed if isinstance(self.packed, Weight) else self.unpack()[0]
        return Contents, (packed, self.rows)

    def handle(self) -> Tensor:
        _refuse_export()
        return self._handle

    def to(self, device: torch.device) -> "Contents":
        if device == torch.device(self.packed.device):
            return self
        return Contents(self.packed.to(device), self.rows)

    def unpack(self) -> list[Quantized]:
        """As new tensors."""
        if isinstance(self.packed, Quantized):
            return [_as_tensors(self.packed, copy=True)]
        return list(read(self.packed, self.rows, like=device_bytes(0, self.packed.device)))

    def values(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        if isinstance(self.packed, Quantized):
            parts = [_as_tensors(self.packed)[..., rows, :]]
        else:
            like = device_bytes(0, self.packed.device)
            parts = list(read(self.packed, self.rows[rows], like=like))
        values: Tensor = values_of(parts, dtype)
        return values

    def gather(self, ids: Tensor, dtype: torch.dtype) -> Tensor | None:
        if not self.is_whole:
            return None
        is_narrow = self.multiplies and ids.is_cuda and dtype == torch.float32
        asked = torch.bfloat16 if is_narrow else dtype
        if is_unobserved(ids):
            return gather_rows(self.packed, ids, out_dtype=asked).to(dtype)
        return ops.gather_rows(self.handle(), ids, asked).to(dtype)

    def product(
        self, x: Tensor, bias: Tensor | None, precision: Precision, out_dtype: torch.dtype | None
    ) -> Tensor:
        """Multiply by all of the weight's outputs, and not only by these rows."""
        x, out_dtype, is_direct = as_operand(x, out_dtype, bias)
        if is_direct:
            return _direct.matmul(x, self.weight, bias, precision, out_dtype)
        return ops.matmul(x, self.handle(), bias, precision, out_dtype)

    def linear(
        self, x: Tensor, bias: Tensor | None, precision: Precision, out_dtype: torch.dtype | None
    ) -> Tensor:
        if self.is_whole:
            return self.product(x, bias, precision, out_dtype)
        if bias is not None:
            bias = torch.nn.functional.pad(bias, (self.start, self.outputs - self.stop))
        return self.product(x, bias, precision, out_dtype)[..., self.start : self.stop].contiguous()
