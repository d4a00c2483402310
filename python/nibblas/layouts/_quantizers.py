"""Quantizing straight into a layout."""

from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._arrays import Array, Like, Shape, Values, detached, empty, floats, matrix, public
from .._devices import call
from .._formats import describe
from .._planes import View, extents
from .._quantize import take_given_scale, take_rounding
from .._quantized import stack_shape
from .._scalars import integer, text


class Arranged(NamedTuple):
    """A quantized weight's arrays, each in a layout or plain."""

    codes: Any  # uint8
    scales: Any  # uint8
    global_scale: Any  # NVFP4's float32 multiplier, with shape () or [E]; otherwise None


def _new_plane(like: Array, name: str, layout: str | None, plain: Shape) -> Array:
    shape = (
        plain
        if layout is None
        else _core.rearranged_shape(False, text(name, layout), (plain, 1))[0]
    )
    return empty(like, shape[-like.ndim :], np.dtype(np.uint8))


def quantize_arranged(
    weights: Values,
    format: str = "mxfp4",
    *,
    codes: str | None = None,
    scales: str | None = None,
    rounding: str | int | None = None,
    global_scale: Values | None = None,
) -> Arranged:
    """Do `nibblas.quantize` and then `arrange` in one pass.

    Args:
        weights: [N, K] or [E, N, K].
        format: "mxfp4", "mxfp8" or "nvfp4".
        codes: One of AITER's layouts for 4-bit codes, or None to leave them plain.
        scales: One of AITER's or NVIDIA's layouts for scales, or None.
        rounding, global_scale: As for `nibblas.quantize`.
    """
    source = floats("weights", detached(weights))
    kind, view = describe(format), View(format, stack_shape(source.shape))
    if kind.scale not in (_core.SCALE_E8M0, _core.SCALE_E4M3):
        raise ValueError(f"format is {format!r}, but must be mxfp4, mxfp8 or nvfp4")
    given = take_given_scale(global_scale, view, source)
    plain = extents(view)
    new_codes = _new_plane(source, "codes", codes, plain["codes"].shape)
    new_scales = _new_plane(source, "scales", scales, plain["scales"].shape)
    factor = (
        empty(source, source.shape[:-2], np.dtype(np.float32)) if kind.has_global_scale else None
    )
    # Flat, since a plane with a layout has no strides.
    view = view._replace(
        codes=new_codes.reshape((-1,)), scales=new_scales.reshape((-1,)), global_scale=factor
    )
    rule = take_rounding(rounding)
    call(source.device, _core.quantize_arranged, matrix(source), view, codes, scales, rule, given)
    return Arranged(
        public(new_codes), public(new_scales), None if factor is None else public(factor)
    )


def aiter_quantize(
    x: Like,
    round_mode: int = 1,
    *,
    e8m0_shuffle: bool = False,
    a16w4_shuffle: bool = False,
    gate_up: bool = False,
    shuffle_weight: bool = False,
) -> tuple[Like, Like]:
    """Return MXFP4 codes and scales, as uint8, under the options of AITER's `quant_mxfp4_hip`.

    Args:
        x: [N, K] or [E, N, K].
        round_mode: 0 to 3, for "floor", "rceil", "even" and "ceil".
        e8m0_shuffle: Give the scales the layout "aiter-scales".
        a16w4_shuffle: Give them "a16w4-scales" instead.
        gate_up: With `a16w4_shuffle`, take the "-gate-up" layouts.
        shuffle_weight: Also give the codes the layout that goes with the scales'.
    """
    if e8m0_shuffle and a16w4_shuffle:
        raise ValueError("e8m0_shuffle and a16w4_shuffle exclude each other")
    if shuffle_weight and not (e8m0_shuffle or a16w4_shuffle):
        raise ValueError("shuffle_weight needs e8m0_shuffle or a16w4_shuffle")
    layout = "aiter-{}" if e8m0_shuffle else "a16w4-{}-gate-up" if gate_up else "a16w4-{}"
    arranged = quantize_arranged(
        x,
        codes=layout.format("weight") if shuffle_weight else None,
        scales=layout.format("scales") if e8m0_shuffle or a16w4_shuffle else None,
        rounding=integer("round_mode", round_mode, bits=32),
    )
    return arranged.codes, arranged.scales
