"""The original's predictions, which wait in a file, and another model's distance from them."""

from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# A logit is kept as its distance below the highest, in 16 bits. That reaches to 32, where a
# probability is 1e-14, and the steps add 1e-8 to a divergence.
_STEP, _FARTHEST = np.float32(2**-11), 65535
BYTES_A_LOGIT = 2

_MASKED = np.float32(-1e4)  # in place of minus infinity
_CHUNK = 1 << 17  # logits, which stay in the cache through every pass


class Comparison(NamedTuple):
    """A value for each of a window's tokens but the first, which nothing predicts."""

    divergence: Floats
    agrees: NDArray[np.bool_]
    loss: Floats
    original_loss: Floats


def save(file: IO[bytes], logits: Floats, targets: list[int]) -> None:
    """Append a window's predictions. Row i of `logits` is that of `targets[i]`."""
    distances, losses = np.empty(logits.shape, np.uint16), np.empty(len(logits), np.float32)
    for rows in _chunks(logits):
        below, _, losses[rows] = _normalize(logits[rows], targets[rows])
        distances[rows] = np.rint(np.minimum(below / -_STEP, _FARTHEST))
    for array in distances, logits.argmax(1), losses:
        np.save(file, array)


def compare(file: IO[bytes], logits: Floats, targets: list[int]) -> Comparison:
    """Compare a window's predictions with the next ones in `file`."""
    distances, best, original_losses = (np.load(file) for _ in range(3))
    divergences, losses = np.empty((2, len(logits)), np.float32)
    width = min(distances.shape[1], logits.shape[1])  # either may be padded
    for rows in _chunks(logits):
        below, log_total, losses[rows] = _normalize(logits[rows], targets[rows])
        expected = distances[rows, :width] * -_STEP
        weights = np.exp(expected)
        total = weights.sum(1)
        gap = (weights * (expected - below[:, :width])).sum(1) / total
        divergences[rows] = np.maximum(gap + log_total - np.log(total), 0)
    return Comparison(divergences, logits.argmax(1) == best, losses, original_losses)


def _chunks(logits: Floats) -> list[slice]:
    step = max(_CHUNK // logits.shape[1], 1)
    return [slice(first, first + step) for first in range(0, len(logits), step)]


def _normalize(logits: Floats, targets: list[int]) -> tuple[Floats, Floats, Floats]:
    """Return the logits less each row's highest, the logs of their softmax sums, and the losses."""
    highest = logits.max(1, keepdims=True)
    if not np.isfinite(highest).all():
        raise FloatingPointError
    below = np.maximum(logits - highest, _MASKED)
    log_total = np.log(np.exp(below).sum(1))
    return below, log_total, log_total - below[np.arange(len(below)), targets]
