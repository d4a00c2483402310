"""Estimates from a value for each token. A window's tokens go together, so it is the sample."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ByWindow = Sequence[NDArray[Any]]


class Estimate(NamedTuple):
    """A figure and its standard error, which is NaN if there was only one window."""

    value: float
    error: float


def mean(values: ByWindow) -> Estimate:
    """The error is the cluster-robust one, since windows may differ in length.

    A few windows may agree by chance, so it is never less than independent tokens would give.
    """
    sums = np.array([window.sum(dtype=np.float64) for window in values])
    counts = np.array([len(window) for window in values])
    value, n = float(sums.sum() / counts.sum()), len(values)
    if n == 1:
        return Estimate(value, math.nan)
    of_windows = np.square(sums - value * counts).sum() * n / (n - 1)
    of_tokens = np.square(np.concatenate(values, dtype=np.float64) - value).sum()
    return Estimate(value, math.sqrt(max(of_windows, of_tokens)) / int(counts.sum()))


def geometric_mean(logarithms: ByWindow) -> Estimate:
    value, error = mean(logarithms)
    with np.errstate(over="ignore"):
        power = float(np.exp(value))
    return Estimate(power, power * error)


def quantile(values: ByWindow, share: float) -> Estimate:
    """The error is Woodruff's: that of the share which lies below, carried back to the values."""
    pooled = np.concatenate(values)
    value = float(np.quantile(pooled, share))
    spread = mean([window <= value for window in values]).error
    if math.isnan(spread):
        return Estimate(value, spread)
    ends = np.clip([share - 2 * spread, share + 2 * spread], 0, 1)
    low, high = np.quantile(pooled, ends)
    return Estimate(value, float(spread and spread * (high - low) / (ends[1] - ends[0])))
