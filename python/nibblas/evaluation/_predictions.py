"""The original's predictions, which wait in a file, and another model's distance from them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._settings import threads

Floats = NDArray[np.float32]
Tokens = NDArray[np.int64]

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
    best = np.empty(len(logits), np.int64)

    def work(rows: slice) -> None:
        best[rows], below, _, losses[rows] = _normalize(logits[rows], targets[rows])
        distances[rows] = np.rint(np.minimum(below / -_STEP, _FARTHEST))

    _by_chunks(work, logits)
    for array in distances, best, losses:
        np.save(file, array)


def compare(file: IO[bytes], logits: Floats, targets: list[int]) -> Comparison:
    """Compare a window's predictions with the next ones in `file`."""
    try:
        distances, original_best, original_losses = (np.load(file) for _ in range(3))
    except (ValueError, EOFError) as error:
        raise ValueError(f"the cache's file {file.name!r} is damaged: delete it") from error
    divergences, losses = np.empty((2, len(logits)), np.float32)
    best = np.empty_like(original_best)
    width = min(distances.shape[1], logits.shape[1])  # either may be padded

    def work(rows: slice) -> None:
        best[rows], below, log_total, losses[rows] = _normalize(logits[rows], targets[rows])
        expected = distances[rows, :width] * -_STEP
        weights = np.exp(expected)
        total = weights.sum(1)
        gap = (weights * (expected - below[:, :width])).sum(1) / total
        divergences[rows] = np.maximum(gap + log_total - np.log(total), 0)

    _by_chunks(work, logits)
    return Comparison(divergences, best == original_best, losses, original_losses)


def _by_chunks(work: Callable[[slice], None], logits: Floats) -> None:
    """On one thread, this would take longer than a small model on many, or a large one on a GPU."""
    step = max(_CHUNK // logits.shape[1], 1)
    with ThreadPoolExecutor(threads()) as pool:
        list(pool.map(work, (slice(first, first + step) for first in range(0, len(logits), step))))


def _normalize(logits: Floats, targets: list[int]) -> tuple[Tokens, Floats, Floats, Floats]:
    """Return each row's best token, its logits less that one's, their log-sum-exp, and its loss."""
    rows, best = np.arange(len(logits)), logits.argmax(1)  # NaN counts as the highest
    highest = logits[rows, best, None]
    if not np.isfinite(highest).all():
        raise FloatingPointError
    below = np.maximum(logits - highest, _MASKED)
    log_total = np.log(np.exp(below).sum(1))
    return best, below, log_total, log_total - below[rows, targets]
