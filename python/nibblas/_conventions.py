"""Between a quantized weight and the tensors that a checkpoint convention stores it in."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arrays import (
    FLOATS,
    Array,
    DTypeName,
    Shape,
    Values,
    alike,
    as_array,
    compact,
    detached,
    float_dtype,
    on_host,
    public,
    wrong_dtype,
)
from ._formats import describe
from ._quantized import Quantized, require_quantized, stack_shape
from ._scalars import integers, text
from ._settings import listed
from ._stored import DTYPES, Cut, borrowed_view, part_of

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Stored(NamedTuple):
    """A layer as a convention stores it. `import_layer(*stored)` reads it back."""

    convention: str
    format: str
    shape: Shape
    tensors: dict[str, Any]  # by what follows the layer's name and a "." or "_", such as "qweight"


class Description(NamedTuple):
    """A nib_stored."""

    convention: str
    format: str
    extent: Shape  # (experts, N, K), with 0 experts for a dense layer
    scale_dtype: int
    act_order: bool
    unpacked: bool
    zeros_borrow: bool = False
    tensors: tuple[tuple[str, str, NDArray[Any]] | None, ...] = ()  # (suffix, dtype, array) by role


def conventions() -> list[str]:
    """Return the names of the conventions, such as "gptq" and "compressed-tensors"."""
    return listed(_core.convention_at)


def _describe(
    convention: str, format: str, shape: Shape, scale_dtype: int, act_order: bool, unpacked: bool
) -> Description:
    describe(format)  # which refuses a name that is too long to be one
    extent = (0, *shape)[-3:]
    return Description(
        text("convention", convention), format, extent, scale_dtype, act_order, unpacked
    )


def _by_role(convention: str, tensors: Mapping[str, Values]) -> list[tuple[str, Array] | None]:
    given: list[tuple[str, Array] | None] = [None] * _core.ROLES
    for name, values in tensors.items():
        role = _core.suffix_role(text("convention", convention), f".{name}")
        if role == _core.ROLES:
            raise ValueError(f"tensors has {name!r}, which is no part of a weight in {convention}")
        if (other := given[role]) is not None:
            raise ValueError(f"tensors has both {other[0]!r} and {name!r}")
        array = as_array(name, detached(values))
        if array.dtype not in _DTYPE_NAMES:
            raise wrong_dtype(name, array.dtype, "one that safetensors has")
        given[role] = name, array
    return given


def import_layer(
    convention: str,
    format: str,
    shape: Sequence[int],
    tensors: Mapping[str, Values],
    *,
    experts: Cut = None,
    rows: Cut = None,
    columns: Cut = None,
    zeros_borrow: bool = False,
) -> Quantized:
    """Return the weight that a convention's tensors hold, or a shard of it.

    The result borrows a tensor whose bytes are already nibblas's, and is of the kind and on the
    device of the codes. The work is done on the CPU.

    Args:
        convention: One of `conventions()`.
        format: The weight's format, such as "uint4-g128".
        shape: (N, K) or (E, N, K).
        tensors: By what follows the layer's name, such as "qweight" or "weight_scale". Leave out
            the bias and activation scales.
        experts, rows, columns: Slices. Only that shard is read.
        zeros_borrow: For "gptq" from GPTQModel, which subtracts 1 from whole words of zero points.
    """
    shape = integers("shape", shape, lengths=(2, 3))
    stack_shape(shape)
    given = _by_role(convention, tensors)
    codes = found[1] if (found := given[_core.CODES]) else np.empty(0)  # C names what is missing
    unpacked = "weight" in tensors and codes.dtype == np.int8
    layer = _describe(convention, format, shape, _core.F32, False, unpacked)
    arrays = tuple(t and (t[0], _DTYPE_NAMES[t[1].dtype], on_host(compact(t[1]))) for t in given)
    layer = layer._replace(zeros_borrow=zeros_borrow, tensors=arrays)
    part, _ = part_of(shape, experts, rows, columns)
    view = borrowed_view(_core.import_part(layer, part))
    view = view.with_planes(lambda plane: alike(codes, plane))
    return Quantized._from_view(view, stacked=len(shape) == 3)


def export_layer(
    quantized: Quantized,
    convention: str,
    *,
    format: str | None = None,
    scale_dtype: DTypeName = None,
    unpacked: bool = False,
) -> Stored:
    """Return a weight as a convention's tensors, which are of the same kind and on the same device.

    Every value is kept exactly, or the call is refused. The exception is compressed-tensors' global
    scale, a reciprocal that may move by one ulp. The result's format may differ where the
    convention holds the same values in another: AWQ makes "int4-g128" into "uint4-g128".

    Args:
        quantized: The weight.
        convention: One of `conventions()`.
        format: Another format with the same elements, such as "uint4-g64" for "int4-g128".
        scale_dtype: The dtype of float scales, where the convention leaves a choice.
        unpacked: For compressed-tensors: store 8-bit integers as int8, not in int32 words.
    """
    view = require_quantized("export_layer", quantized)._view
    scales = (
        view.scale_dtype if scale_dtype is None else FLOATS[float_dtype("scale_dtype", scale_dtype)]
    )
    layer = _describe(
        convention, format or view.format, quantized.shape, scales, view.g_idx is not None, unpacked
    )
    format, scales, plan = _core.stored_plan(layer)
    tensors = tuple(p and (p[0], p[1], np.zeros(p[2], DTYPES[p[1]])) for p in plan)
    layer = layer._replace(format=format, scale_dtype=scales, tensors=tensors)
    _core.export_whole(view.to("cpu"), layer)
    arrays = {t[0].lstrip("._"): public(alike(view.sample, t[2])) for t in tensors if t}
    return Stored(convention, format, quantized.shape, arrays)
