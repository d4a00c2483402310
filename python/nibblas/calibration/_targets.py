"""The weights that would bring the quantized model's outputs closest to the float model's."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import matmul
from ._kernels import in_8_bits, is_quicker_packed
from ._moments import Moments, damp, factor

# The correction is a regression, which would fit the text too closely without a ridge. This share
# of each input's own moment grows as the samples get fewer than so many times the inputs.
_RIDGE, _RIDGE_FOR_FEW, _TYPICAL_RIDGE = 0.25, 2, 0.02
# So would error feedback, with only the damping that the rounding loop adds.
_DAMPING, _DAMPING_FOR_FEW = 0.04, 0.3


def _product_by(weights: Tensor) -> Callable[[Tensor], Tensor]:
    if is_quicker_packed(weights):
        return partial(matmul, weight=in_8_bits(weights), precision="fast")
    return partial(torch.nn.functional.linear, weight=weights)


class Inputs:
    """What the matrices that share an input receive, in the two models."""

    def __init__(self, alone: Tensor | None, is_added: bool) -> None:
        """Args:
        alone: The float weights, if only one matrix takes this input.
        is_added: Whether its outputs go into the residual stream, whose drift it can undo.
        """
        is_narrow = alone is not None and len(alone) < alone.shape[1]
        self._through = (
            _product_by(alone) if alone is not None and (is_added or is_narrow) else None
        )
        self._is_added = is_added and alone is not None
        self._seen, self._missed = Moments(), Moments()

    def add(self, exact: Tensor, seen: Tensor, residuals: tuple[Tensor, Tensor]) -> None:
        self._seen.add(seen)
        if exact.shape != seen.shape:
            return
        missed = exact - seen if self._through is None else self._through(exact - seen)
        if self._is_added:
            missed += (residuals[0] - residuals[1]).reshape(missed.shape)
        self._missed.add(missed, seen)

    def solve(self) -> "Target":
        hessian = self._seen.total()
        scarcity = len(hessian) / self._seen.count
        ridge, damping = _RIDGE + _RIDGE_FOR_FEW * scarcity, _DAMPING + _DAMPING_FOR_FEW * scarcity
        lower = factor(hessian, ridge, _TYPICAL_RIDGE) if self._missed.count else None
        shift = None if lower is None else torch.cholesky_solve(self._missed.total().T, lower).T
        hessian = damp(hessian, damping, damping).cpu()
        return Target(hessian, shift, is_of_outputs=self._through is not None)


class Target:
    """Attributes:
    hessian: The second moments of the inputs in the quantized model, damped.
    """

    def __init__(self, hessian: Tensor, shift: Tensor | None, is_of_outputs: bool) -> None:
        self.hessian, self._shift, self._is_of_outputs = hessian, shift, is_of_outputs

    def aim(self, weights: Tensor, rows: Tensor | slice) -> Tensor:
        """Return the values to round, in place of these rows of a float matrix."""
        if self._shift is None:
            return weights
        if self._is_of_outputs:
            return weights.float() + self._shift[rows].cpu()
        placed = weights.to(self._shift.device, torch.float32)
        return torch.addmm(placed, placed, self._shift).cpu()
