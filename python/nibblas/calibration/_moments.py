"""Sums of products over samples."""

import torch
from torch import Tensor

from .. import matmul, pack, quantize
from ._kernels import in_8_bits

_PANEL = 512  # columns; of a symmetric result, the panels above the diagonal are left out


def _add_moments(total: Tensor, left: Tensor, right: Tensor | None) -> None:
    """PyTorch would round a CPU's sums to bf16, or take twice as long in f32."""
    if left.device.type != "cpu":
        total.addmm_(left.float().T, (left if right is None else right).float())
        return
    rows = left.bfloat16().T.contiguous()
    if right is not None:
        weight = in_8_bits(right.bfloat16().T)
        total += matmul(rows, weight, precision="fast", out_dtype=torch.float32)
        return
    for first in range(0, len(rows), _PANEL):
        weight = pack(quantize(rows[first : first + _PANEL], "bf16"))
        panel = matmul(rows[first:], weight, precision="fast", out_dtype=torch.float32)
        total[first:, first : first + _PANEL] += panel


class Moments:
    """`left.T @ right`, or `left.T @ left`, in f32, over samples that come in batches.

    Samples wait while they take less memory than the sum, as a rarely chosen expert's do.
    """

    def __init__(self) -> None:
        self.count = 0
        self._sum: Tensor | None = None
        self._waiting: list[tuple[Tensor, ...]] = []
        self._is_symmetric = False

    def add(self, *sides: Tensor) -> None:
        self.count += len(sides[0])
        self._is_symmetric = len(sides) == 1
        self._waiting.append(sides)
        if sum(len(each[0]) for each in self._waiting) >= min(side.shape[1] for side in sides):
            self._flush()

    def total(self) -> Tensor:
        total = self._flush()
        for first in range(0, len(total) if self._is_symmetric else 0, _PANEL):
            own, after = slice(first, first + _PANEL), slice(first + _PANEL, None)
            total[own, after] = total[after, own].T
        return total

    def _flush(self) -> Tensor:
        if self._waiting:
            by_side = zip(*self._waiting, strict=True)
            sides = [torch.cat(side) if len(side) > 1 else side[0] for side in by_side]
            if self._sum is None:
                shape = sides[0].shape[1], sides[-1].shape[1]
                self._sum = sides[0].new_zeros(shape, dtype=torch.float32)
            _add_moments(self._sum, sides[0], None if self._is_symmetric else sides[1])
            self._waiting = []
        assert self._sum is not None
        return self._sum


def damp(moments: Tensor, own: float, typical: float) -> Tensor:
    """Raise the diagonal in place, by `own` times itself and `typical` times its median."""
    diagonal = moments.diagonal()
    if len(live := diagonal[diagonal > 0]):
        diagonal += own * diagonal + typical * live.median()
    return moments


def factor(moments: Tensor, own: float, typical: float) -> Tensor | None:
    """Return the lower Cholesky factor of the damped moments, or None if they have none."""
    lower, failure = torch.linalg.cholesky_ex(damp(moments.clone(), own, typical))
    return None if failure else lower
