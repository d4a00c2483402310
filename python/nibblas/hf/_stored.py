"""Reads and packs a checkpoint's layers, as tensors and modules."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .. import Checkpoint, Weight, pack, quantize
from .._arrays import FLOATS
from .._matmul import Precision
from .._tensors import from_numpy

_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}

_SCANNED_AT_ONCE = 1 << 22  # elements


def read_tensor(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    """Return a copy, since a tensor cannot be read-only as the mapping is."""
    tensor = from_numpy(np.array(checkpoint.tensors[name]))
    checkpoint.release(name)
    return tensor


def require_finite(checkpoint: Checkpoint, name: str) -> None:
    """Quantizing would turn NaN and infinity into numbers, or spread them over a block."""
    values = checkpoint.tensors[name].reshape(-1)
    for start in range(0, values.size if values.dtype in FLOATS else 0, _SCANNED_AT_ONCE):
        piece = np.require(values[start : start + _SCANNED_AT_ONCE], requirements="A")
        if not torch.stack(from_numpy(piece).aminmax()).isfinite().all():
            raise ValueError(f"{name!r} holds NaN or infinity: the checkpoint is damaged")
        checkpoint.release(name)


@dataclass(frozen=True)
class StoredMatrix:
    """A layer that stays in its file, and is read when its values are asked for."""

    checkpoint: Checkpoint
    name: str

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        layer, wanted = self.checkpoint.layers[self.name], ids.numpy()
        stored = self.checkpoint.tensors[layer.tensors[0]] if layer.convention == "float" else None
        count = layer.shape[0] if stored is None else len(stored)
        if (misfits := wanted[(wanted < 0) | (wanted >= count)]).size:
            raise IndexError(f"index {misfits[0]} is outside the {count} rows of {self.name!r}")
        if stored is not None:
            return from_numpy(stored[wanted])
        rows = np.empty((len(wanted), layer.shape[1]), np.float32)
        for at, row in enumerate(wanted.tolist()):
            rows[at] = self.checkpoint.expand(self.name, rows=slice(row, row + 1))
        return from_numpy(rows)

    def whole(self) -> torch.Tensor:
        layer = self.checkpoint.layers[self.name]
        if layer.convention == "float":
            return read_tensor(self.checkpoint, layer.tensors[0])
        return from_numpy(self.checkpoint.expand(self.name))


@dataclass(frozen=True)
class Packer:
    """Packs layers as the arguments of `load` ask."""

    checkpoint: Checkpoint
    format: str | None
    head_format: str | None
    rounding: str | None
    precision: Precision
    dtype: torch.dtype
    device: torch.device

    def format_of(self, name: str, wanted: str | None) -> str | None:
        """The format in which a layer will run, or None if it is left to PyTorch."""
        layer = self.checkpoint.layers[name]
        if layer.convention == "float" and wanted:
            return wanted
        if layer.format == "f32":
            return {torch.bfloat16: "bf16", torch.float16: "f16"}.get(self.dtype)
        return layer.format

    def rounding_for(self, format: str | None) -> str | None:
        return None if format in (None, "bf16", "f16") else self.rounding

    def can_join(self, names: Sequence[str]) -> bool:
        """Whether layers can be packed as one weight."""

        def kind(name: str) -> tuple[object, ...]:
            layer = self.checkpoint.layers[name]
            if layer.convention == "float":
                return (layer.format,)
            row = self.checkpoint.read(name, rows=slice(1))
            order = None if row.g_idx is None else row.g_idx.tobytes()
            return layer.format, getattr(row.scales, "dtype", None), order

        return len(names) == 1 or len(set(map(kind, names))) == 1

    def pack(self, names: Sequence[str], wanted: str | None, transposed: bool = False) -> Weight:
        floats = [name for name in names if self.checkpoint.layers[name].convention == "float"]
        format = self.format_of(floats[0], wanted) if floats else None
        return self.checkpoint.pack(
            names,
            format=format,
            rounding=self.rounding_for(format),
            axes="transposed" if transposed else "standard",
            device=str(self.device),
        )

    def pack_loaded(self, values: torch.Tensor, name: str, format: str) -> Weight:
        """Pack what transformers has made of a float layer, with scales in that layer's dtype."""
        stored = values.detach().to(_DTYPES[self.checkpoint.layers[name].format]).contiguous()
        quantized = quantize(stored, format, rounding=self.rounding_for(format))
        return pack(quantized, device=str(self.device))
