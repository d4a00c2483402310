"""Rounding a layer so that errors are made up for among its outputs, as well as its inputs."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from .. import Quantized, quantize
from .._formats import describe
from .._planes import PLANES
from .._quantizing import PlannedLayer
from ._moments import factor

Planes: TypeAlias = dict[str, Tensor]

_PLANES = *PLANES, "offsets"
_BANDS, _LEAST_BAND = 12, 16  # each band factors the inputs' moments again
_OWN_DAMPING, _TYPICAL_DAMPING = 0.1, 0.01
_HEADROOM = 2  # of a global scale, since the weights move before they are rounded


def global_scale(format: str, weights: Iterable[Tensor]) -> Tensor | None:
    """Return the one that these matrices share, if the format has one."""
    if not describe(format).has_global_scale:
        return None
    largest = max(float(bound.abs()) for each in weights for bound in each.aminmax())
    scale: Tensor = quantize(torch.tensor([[largest * _HEADROOM]]), format).global_scale
    return scale


def round_matrix(
    weights: Tensor,
    layer: PlannedLayer,
    scale: Tensor | None,
    hessian: Tensor | None = None,
    curvature: Tensor | None = None,
) -> Planes:
    """Round bands of outputs in turn, from those that the loss depends on most.

    With the curvature C C' and the inputs' moments H, errors E cost the trace of (C'E) H (C'E)'.
    C is lower triangular, so each band can cancel what the bands after it add to its own rows.
    """

    def rounded(band: Tensor) -> Quantized:
        return quantize(
            band.contiguous(),
            layer.format,
            rounding="search",
            scale_dtype=layer.scale_dtype,
            global_scale=scale,
            hessian=hessian,
        )

    if curvature is None or describe(layer.format).block_rows != 1:
        return _planes(rounded(weights))
    order = curvature.diagonal().argsort()
    lower = factor(curvature[order][:, order], _OWN_DAMPING, _TYPICAL_DAMPING)
    if lower is None:
        return _planes(rounded(weights))

    errors = weights[order].float()  # weights, until they are rounded
    bands: list[Planes] = []
    width = max(_LEAST_BAND, -(-len(errors) // _BANDS))
    for first in reversed(range(0, len(errors), width)):
        own, after = slice(first, first + width), slice(first + width, None)
        added = lower[after, own].T @ errors[after]
        shift = torch.linalg.solve_triangular(lower[own, own].T, added, upper=True)
        band = rounded(errors[own] + shift)
        errors[own] -= band.dequantize(out_dtype=torch.float32)
        bands.insert(0, _planes(band))
    places = order.argsort()
    return {
        name: torch.cat([band[name] for band in bands])[places] if plane.ndim else plane
        for name, plane in bands[0].items()
    }


def _planes(weight: Quantized) -> Planes:
    return {name: plane for name in _PLANES if (plane := getattr(weight, name)) is not None}


def join(experts: Sequence[Planes]) -> Planes:
    return {name: torch.stack([each[name] for each in experts]) for name in experts[0]}
