"""A quantized weight as plain arrays."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Self, TypeAlias

import numpy as np

from . import _core, _planes
from ._arrays import (
    FLOATS,
    Array,
    DTypeName,
    Shape,
    Values,
    as_array,
    beside,
    compact,
    public,
)
from ._devices import call, device_name
from ._formats import Format, describe
from ._planes import PLANES, View, fit
from ._results import deliver, float_result
from ._scalars import integer, integers

Index: TypeAlias = int | slice | EllipsisType


def stack_shape(shape: Shape) -> Shape:
    """Return (experts, N, K) for a dense or a stacked shape."""
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise ValueError(f"a weight has shape {shape}, but must be [N, K] or [E, N, K], none zero")
    return (1, *shape)[-3:]


class Quantized:
    """A weight [N, K], or a stack of experts [E, N, K], as plain arrays in a named format.

    The arrays are NumPy arrays or tensors on one device, and are borrowed wherever their strides
    allow. `q[a:b]` and `q[:, a:b]` are shards that share them, and a cut may fall anywhere. A stack
    has the expert axis first, and `q[e]` is one expert as a dense weight.

    Args:
        format: A name such as "mxfp4" or "uint4-g128"; see `formats`.
        shape: (N, K) or (E, N, K).
        codes: Bytes [..., N, row bytes], which codes fill from the low end; or an array of the
            format's own element type, if that takes whole bytes.
        scales: One per block, [..., block rows, block columns]. Axes of length 1 may be left out.
        zeros: Integer zero points, shaped like the scales.
        offsets: Float offsets, in place of `zeros`. They select the "-offset" format.
        g_idx: Act-order: each input's column of `scales`, [K] or [E, K]. It is kept on the host.
        global_scale: NVFP4's multiplier, a scalar or [E]. The default is 1.
        sub_scales, minimums: Small integers, one per sub-block, that multiply its block's scale
            and offset. The sub-scales of a format without minimums are signed.
        high_bits: Bytes [..., N, row bytes], with the rest of each code of 3, 5 or 6 bits.
        origin: For a shard's arrays, the row and column where it began in the whole weight.
    """

    __slots__ = ("_stacked", "_view")

    def __init__(
        self,
        format: str,
        shape: Sequence[int],
        *,
        codes: Values,
        scales: Values | None = None,
        zeros: Values | None = None,
        offsets: Values | None = None,
        g_idx: Values | None = None,
        global_scale: Values | None = None,
        sub_scales: Values | None = None,
        minimums: Values | None = None,
        high_bits: Values | None = None,
        origin: Sequence[int] = (0, 0),
    ) -> None:
        if describe(format).zero == _core.ZERO_POINT and zeros is None and offsets is not None:
            format += "-offset"
        kind = describe(format)
        if kind.has_global_scale and global_scale is None:
            global_scale = 1.0
        given = {
            "scales": scales,
            "zeros": zeros,
            "offsets": offsets,
            "global_scale": global_scale,
            "sub_scales": sub_scales,
            "minimums": minimums,
            "high_bits": high_bits,
        }
        for name, value in given.items():
            if (needed := name in keywords(kind)) != (value is not None):
                raise ValueError(f"format {format!r} {'needs' if needed else 'takes no'} {name}")

        shape = integers("shape", shape, lengths=(2, 3))
        view = View(format, stack_shape(shape), integers("origin", origin, lengths=(2,)))
        if g_idx is not None:
            blocks = () if scales is None else as_array("scales", scales).shape
            groups = blocks[-1] if len(blocks) > 1 else 0
            view = view._replace(g_idx=_planes.take_g_idx(g_idx, shape), groups=groups)
        view = _with_arrays(view, kind, codes, {n: v for n, v in given.items() if v is not None})
        call(view.sample.device, _core.quantized_check, view)
        self._view = view
        self._stacked = len(shape) == 3

    @classmethod
    def _from_view(cls, view: View, stacked: bool) -> Self:
        self = cls.__new__(cls)
        self._view = view
        self._stacked = stacked
        return self

    def _public(self, plane: Array | None) -> Any:
        if plane is None:
            return None
        return public(plane[...] if self._stacked else plane[0, ...])

    @property
    def format(self) -> str:
        """The format's name."""
        return self._view.format

    @property
    def shape(self) -> Shape:
        """(N, K), or (E, N, K)."""
        return self._view.shape if self._stacked else self._view.shape[1:]

    @property
    def origin(self) -> Shape:
        """A shard's first row and column in the whole weight, which place it in its block."""
        return self._view.origin

    @property
    def device(self) -> str:
        """Where the arrays lie: "cpu", or a GPU such as "cuda:0"."""
        return self._view.sample.device

    @property
    def codes(self) -> Any:
        """uint8 [..., N, row bytes]."""
        return self._public(self._view.codes)

    @property
    def high_bits(self) -> Any:
        """uint8 [..., N, row bytes], with the rest of each code of 3, 5 or 6 bits; or None."""
        return self._public(self._view.high_bits)

    @property
    def scales(self) -> Any:
        """One per block: uint8 for 8-bit scales, else float. None for plain floats."""
        return self._public(self._view.scales)

    @property
    def zeros(self) -> Any:
        """uint8 zero points, shaped like the scales, or None."""
        has_zeros = describe(self.format).zero == _core.ZERO_POINT
        return self._public(self._view.zeros) if has_zeros else None

    @property
    def offsets(self) -> Any:
        """Float offsets, shaped like the scales, or None."""
        has_offsets = describe(self.format).zero == _core.ZERO_OFFSET
        return self._public(self._view.zeros) if has_offsets else None

    @property
    def sub_scales(self) -> Any:
        """uint8 or int8, one per sub-block, that multiplies its block's scale; or None."""
        return self._public(self._view.sub_scales)

    @property
    def minimums(self) -> Any:
        """uint8, one per sub-block, that multiplies its block's offset; or None."""
        return self._public(self._view.minimums)

    @property
    def g_idx(self) -> Any:
        """A NumPy array of int32, [K] or [E, K], for act-order; or None."""
        g_idx = self._view.g_idx
        if g_idx is not None and g_idx.ndim == 1:
            return g_idx.view()
        return self._public(g_idx)

    @property
    def global_scale(self) -> Any:
        """NVFP4's float32 multiplier, with shape () or [E], or None."""
        return self._public(self._view.global_scale)

    @property
    def nbytes(self) -> int:
        """The size of the arrays, were they compact."""
        return _core.quantized_sizes(self._view.holding())[-1]

    def dequantize(self, *, out: Any = None, out_dtype: DTypeName = None) -> Any:
        """Return the weight's values, in float32 unless `out` or `out_dtype` says otherwise."""
        view = self._view
        result, weights = float_result(view.sample, self.shape, np.dtype("f4"), out, out_dtype)
        call(self.device, _core.dequantize, view, weights)
        return deliver(result, weights[0])

    def to(self, device: object) -> Self:
        """Return the weight on a device such as "cuda". Arrays that move become tensors."""
        return self._from_view(self._view.to(device_name(device)), self._stacked)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Self:
        cuts = _one_per_axis(index, len(self.shape))
        if not self._stacked:
            cuts.insert(0, 0)
        stacked = isinstance(cuts[0], slice)
        if not stacked:
            expert = range(self._view.shape[0])[integer("an expert's index", cuts[0])]
            cuts[0] = slice(expert, expert + 1)
        ranges = map(as_range, cuts, self._view.shape)
        return self._from_view(_planes.shard(self._view, *ranges), stacked)

    def __repr__(self) -> str:
        return f"<nibblas.Quantized {self.format} {self.shape}>"


def require_quantized(function: str, weight: object) -> Quantized:
    if not isinstance(weight, Quantized):
        raise ValueError(f"{function} takes Quantized weights, not {type(weight).__name__}")
    return weight


def keywords(kind: Format) -> dict[str, tuple[str, int]]:
    """The plane and the entry that each of a format's keyword arguments stands for."""
    return {
        "offsets" if plane == "zeros" and kind.zero == _core.ZERO_OFFSET else plane: (plane, entry)
        for plane, entry in zip(PLANES, kind.entries, strict=True)
        if entry
    }


def _with_arrays(view: View, kind: Format, codes: Values, given: dict[str, Values]) -> View:
    extents, meanings = _planes.extents(view), keywords(kind)
    first = fit("codes", _planes.take_codes(kind, codes), extents["codes"].shape)
    planes, floats = {"codes": first}, []
    for name, values in given.items():
        plane, entry = meanings[name]
        if plane == "global_scale":
            planes[plane] = _planes.take_global_scale(values, view.shape[0], first)
            continue
        array = beside(first, values, _planes.take_entries(name, entry, values))
        planes[plane] = fit(name, array, extents[plane].shape)
        if entry == _core.ENTRY_FLOAT:
            floats.append(plane)
    if len({planes[plane].dtype for plane in floats}) > 1:  # C has one dtype, and float32 holds all
        planes |= {plane: compact(planes[plane], np.float32) for plane in floats}
    scale_dtype = FLOATS[planes[floats[0]].dtype] if floats else _core.F32
    return view._replace(scale_dtype=scale_dtype).holding(**planes)


def _one_per_axis(index: Index | tuple[Index, ...], axes: int) -> list[Index]:
    cuts = list(index) if isinstance(index, tuple) else [index]
    gap = next((at for at, cut in enumerate(cuts) if cut is ...), len(cuts))
    before, after = cuts[:gap], cuts[gap + 1 :]
    if len(before + after) > axes:
        raise ValueError(f"the index {index!r} has more than the weight's {axes} axes")
    return before + [slice(None)] * (axes - len(before + after)) + after


def as_range(cut: Index, length: int) -> range:
    if not isinstance(cut, slice) or cut.step not in (None, 1):
        raise ValueError(f"a shard is cut by {cut!r}, but needs a slice without a step")
    start, stop = (None if end is None else integer("a cut", end) for end in (cut.start, cut.stop))
    if not (kept := range(length)[start:stop]):
        raise ValueError(f"{cut!r} leaves nothing of an axis of length {length}")
    return kept
