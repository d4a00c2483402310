"""New arrays for results, without the page faults.

malloc hands large blocks back to the system once they are freed, and faulting a fresh one in can
take as long as the product that fills it. A model asks for the same few sizes in every layer,
so the blocks of results that have died are kept for a while.
"""

import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEAST_BYTES = 1 << 17  # malloc keeps smaller blocks itself
_SPARE_BYTES = 1 << 27
_SPARE_BLOCKS = 16
_CACHE_LINE = 64

# By id, oldest first. A lock could deadlock with a finalizer, so a block is whoever's who pops it.
_spare: dict[int, NDArray[Any]] = {}


def _take(nbytes: int) -> NDArray[Any]:
    for key, block in reversed(_spare.copy().items()):
        if block.size == nbytes and _spare.pop(key, None) is not None:
            return block
    block = np.empty(nbytes + _CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % _CACHE_LINE :][:nbytes]


def _keep(block: NDArray[Any]) -> None:
    _spare[id(block)] = block
    total = 0
    for age, (key, kept) in enumerate(reversed(_spare.copy().items())):
        total += kept.size
        if total > _SPARE_BYTES or age >= _SPARE_BLOCKS:
            _spare.pop(key, None)


def is_pooled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return LEAST_BYTES <= math.prod(shape) * dtype.itemsize <= _SPARE_BYTES


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if not is_pooled(shape, dtype):
        return np.empty(shape, dtype)
    block = _take(math.prod(shape) * dtype.itemsize)
    # Through a memoryview, so that every view of the result refers to `owner` and not to `block`.
    owner = np.frombuffer(block.data, np.uint8)
    weakref.finalize(owner, _keep, block)
    return owner.view(dtype).reshape(shape)
