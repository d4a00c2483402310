"""Reading checkpoints."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arrays import FLOATS, DTypeName, Shape
from ._catalog import AXES, Catalog, Handle, Layer
from ._devices import CPU, device_name
from ._formats import describe
from ._planes import View, with_new_planes
from ._quantize import take_rounding
from ._quantized import Quantized, stack_shape
from ._results import deliver, float_result
from ._scalars import PathName, file_path, text
from ._stored import DTYPES, Cut, Part, borrowed_view, part_of
from ._weight import Weight, as_weight, pack

Cuts: TypeAlias = Cut | Sequence[Cut]


def open_checkpoint(path: PathName) -> "Checkpoint":
    """Map a checkpoint into memory, and check its headers and configuration. No weight is read.

    Args:
        path: A model's folder, its folder in a Hugging Face cache, a .safetensors file, a .json
            index of shards, or a GGUF file or any of its parts. The files must not change while
            anything from them is in use.

    Raises:
        OSError: A file cannot be opened or mapped.
        ValueError: A file is damaged or inconsistent, or its convention is not supported.
    """
    return Checkpoint(path)


class Checkpoint(Mapping[str, Quantized]):
    """A mapping from a layer's name to its weight, as `open_checkpoint` returns it.

    Experts that are stored one each, as in "mlp.experts.3.up_proj", are layers, and so is their
    stack, "mlp.experts.up_proj". Layers in the ggml types that stay llama.cpp's, such as IQ2_XS,
    are not keys.

    Attributes:
        layers: Every layer's description, even if it is no key.
        tensors: Every stored tensor, as a read-only NumPy view. One whose elements are smaller than
            a byte, or in ggml's blocks, comes as uint8.
        convention: How the quantized layers are stored; "float" if there are none.
        is_gguf: Whether the files are GGUF, and not safetensors.
        folder: Where the files are; in a cache, the snapshot.
        altered: Why the values may not be those that transformers expects, or None.
    """

    def __init__(self, path: PathName) -> None:
        capsule = _core.checkpoint_open(file_path("path", path))
        self._handle = handle = Handle(capsule)
        described = _core.checkpoint_describe(capsule)
        folder, convention, config, quantization, altered, layers, tensors, is_gguf = described
        self._config, self._quantization = config, quantization
        self.folder = Path(os.fsdecode(folder))
        self.convention = convention
        self.is_gguf = is_gguf
        self.altered = None if altered is None else altered.decode(errors="replace")
        self.layers: Mapping[str, Layer] = Catalog(
            handle, layers, _core.layer_name_at, handle.layer
        )
        self.tensors: Mapping[str, NDArray[Any]] = Catalog(
            handle, tensors, _core.tensor_name_at, handle.tensor
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json; empty if there is none."""
        return dict(json.loads(self._config or "{}"))

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """The object that describes the quantization, from whichever file holds it; or empty."""
        return dict(json.loads(self._quantization or "{}"))

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """A GGUF file's keys and values, with lists for its arrays; empty for safetensors."""
        return self._handle.metadata()

    def read(
        self, name: str, *, experts: Cut = None, rows: Cut = None, columns: Cut = None
    ) -> Quantized:
        """Return a layer or a shard of it, touching only that shard. A cut may fall anywhere.

        Its arrays are read-only, and are views of the file where that holds the same bytes.
        """
        part, shape = part_of(self.layers[name].shape, experts, rows, columns)
        view = borrowed_view(_core.layer_read(self._entry(name), part))
        return Quantized._from_view(view, stacked=len(shape) == 3)

    def expand(
        self,
        name: str,
        *,
        experts: Cut = None,
        rows: Cut = None,
        columns: Cut = None,
        out: Any = None,
        out_dtype: DTypeName = None,
    ) -> Any:
        """Return the values of any layer or shard; float32 unless `out` or `out_dtype` differs."""
        part, shape = part_of(self.layers[name].shape, experts, rows, columns)
        result, weights = float_result(np.empty(0), shape, DTYPES["F32"], out, out_dtype)
        _core.layer_expand(self._entry(name), part, weights)
        return deliver(result, weights[0])

    def bias(self, name: str) -> NDArray[Any] | None:
        """Return a layer's bias, [N] or [E, N], or None."""
        layer = self.layers[name]
        biases = [self.bias(member) for member in layer.members]
        if present := [bias for bias in biases if bias is not None]:
            return np.stack([np.zeros_like(present[0]) if b is None else b for b in biases])
        return None if layer.bias is None else self.tensors[layer.bias].reshape(layer.shape[:-1])

    def pack(
        self,
        names: str | Sequence[str],
        *,
        experts: Cuts = None,
        rows: Cuts = None,
        columns: Cuts = None,
        format: str | None = None,
        rounding: str | int | None = None,
        axes: Literal["standard", "transposed"] | None = None,
        device: object = CPU,
    ) -> Weight:
        """Pack a layer, or several with their outputs one after another, and release their pages.

        On the CPU it works through a few megabytes at a time. For a GPU it reads the layers whole.

        Args:
            names: A layer's name, or several.
            experts, rows, columns: A slice for all the layers, or a list with one for each.
            format: Quantize float layers to this. Others keep their own.
            rounding: As for `quantize`, but "search" by default, as for `quantize_checkpoint`.
            axes: How float layers are stored, if you know better than `Layer.axes`.
            device: "cpu", or a GPU such as "cuda".
        """
        layers = [self.layers[name] for name in ([names] if isinstance(names, str) else names)]
        if not layers:
            raise ValueError("pack was given 0 names")
        if axes not in (None, *AXES[1:]):
            raise ValueError(f"axes is {axes!r}, but must be 'standard' or 'transposed'")
        given = {"experts": experts, "rows": rows, "columns": columns}
        cuts = zip(*(_for_each(*item, len(layers)) for item in given.items()), strict=True)
        parts, shapes = zip(
            *(part_of(_shape(layer, axes), *cut) for layer, cut in zip(layers, cuts, strict=True)),
            strict=True,
        )
        pairs = list(zip(layers, parts, strict=True))
        format = None if format is None else text("format", format)
        rounding = "search" if rounding is None else take_rounding(rounding)
        if (place := device_name(device)) != CPU:
            return pack([self._upload(*pair, format, rounding, axes, place) for pair in pairs])
        entries = tuple((self._entry(layer.name), part) for layer, part in pairs)
        choice = AXES.index(axes or "unknown")
        handle = _core.layers_pack(entries, format, rounding, choice)
        return as_weight(handle, shapes, [rows[0] for _, rows, _ in parts], CPU, None)

    def _upload(
        self,
        layer: Layer,
        part: Part,
        format: str | None,
        rounding: str | int | None,
        axes: str | None,
        device: str,
    ) -> Quantized:
        experts, rows, columns = (slice(*ends) if ends[1] else None for ends in part)
        if layer.convention == "float":
            # Whole rows and columns, so that a shard gets the scales that the layer would.
            whole = self._quantize(
                layer, experts, format or layer.format, rounding if format else None, axes
            )
            shard = whole[..., rows or slice(None), columns or slice(None)]
        else:
            shard = self.read(layer.name, experts=experts, rows=rows, columns=columns)
        uploaded = shard.to(device)
        self.release(layer.name)
        return uploaded

    def _quantize(
        self, layer: Layer, experts: Cut, format: str, rounding: str | int | None, axes: str | None
    ) -> Quantized:
        ((first, _), *_), shape = part_of(_shape(layer, axes), experts, None, None)
        has_float_scales = describe(format).scale == _core.SCALE_FLOAT
        scales = FLOATS[DTYPES[layer.format.upper() if has_float_scales else "F32"]]
        view = with_new_planes(View(format, stack_shape(shape), scale_dtype=scales), np.empty(0))
        _core.layer_quantize(
            self._entry(layer.name), first, view, rounding, AXES.index(axes or "unknown")
        )
        return Quantized._from_view(view, stacked=len(shape) == 3)

    def release(self, name: str) -> None:
        """Take the pages of a layer or a tensor out of resident memory. It stays readable."""
        if not _core.release(self._entry(name)):
            raise KeyError(name)

    def close(self) -> None:
        """Let go of the files. They are unmapped once the last array that views them is gone."""
        self._handle.close()

    def _entry(self, name: str) -> tuple[object, str]:
        return self._handle.capsule, name

    @cached_property
    def _keys(self) -> list[str]:
        return [name for name in self.layers if name in self]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.layers and not self._why_no_key(name)

    def _why_no_key(self, name: str) -> str | None:
        return self.layers[name].fault if self.is_gguf else None

    def __getitem__(self, name: str) -> Quantized:
        if name in self.layers and (reason := self._why_no_key(name)):
            raise KeyError(reason)
        return self.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    # Mapping's own would read every layer.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<nibblas.Checkpoint {self.convention} in {str(self.folder)!r}>"


def _for_each(name: str, cuts: Cuts, layers: int) -> Sequence[Cut]:
    if not isinstance(cuts, Sequence):
        return [cuts] * layers
    if len(cuts) != layers:
        raise ValueError(f"{name} is {cuts!r}, but must hold one slice for each of {layers} layers")
    return cuts


def _shape(layer: Layer, axes: str | None) -> Shape:
    """The caller's axes may swap what a float layer takes for N and K."""
    *experts, rows, columns = layer.shape
    differs = (axes == "transposed") != (layer.axes == "transposed")
    is_swapped = axes is not None and layer.convention == "float" and differs
    return (*experts, columns, rows) if is_swapped else layer.shape
