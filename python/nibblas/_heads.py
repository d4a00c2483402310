"""Head repetition, for grouped-query attention."""

from typing import Literal

from . import _core
from ._arrays import Array, Like, as_given, compact, empty, public, wrong_dtype
from ._devices import call
from ._results import deliver, take_out
from ._scalars import integer


def repeat_heads(
    x: Like,
    heads: int,
    order: Literal["tiled", "interleaved"] = "tiled",
    *,
    out: Like | None = None,
) -> Like:
    """Expand x [..., source heads, D] to [..., heads, D], bit for bit and for any dtype.

    Head h copies `h % source heads` when "tiled", and `h // (heads // source heads)` when
    "interleaved".
    """
    source: Array = as_given("x", x)
    if source.ndim < 2:
        raise ValueError(f"x has shape {source.shape}, but must be [..., source heads, D]")
    if source.dtype.hasobject:
        raise wrong_dtype("x", source.dtype, "plain data, without references")
    if integer("heads", heads) < 1:
        raise ValueError(f"heads is {heads}, but must be at least 1")
    shape = (*source.shape[:-2], int(heads), source.shape[-1])
    y = empty(source, shape, source.dtype) if out is None else take_out(out, shape)
    if y.dtype != source.dtype:
        raise wrong_dtype("out", y.dtype, f"{source.dtype}, like x")
    result: Like = public(y) if out is None else out
    y = compact(y)
    call(source.device, _core.repeat_heads, compact(source), y, order)
    return deliver(result, y)
