"""Looks up rows of an embedding."""

from functools import partial

import numpy as np

from . import _core
from ._arrays import Array, DTypeName, Like, compact, indices, saturated_ids
from ._devices import CPU, call
from ._quantized import Quantized
from ._results import deliver, float_result
from ._weight import Weight, handle_of


def gather_rows(
    embedding: Weight | Quantized,
    ids: Like,
    *,
    out: Like | None = None,
    out_dtype: DTypeName = None,
) -> Like:
    """Return the values of the rows that `ids` names, [..., K].

    Args:
        embedding: [N, K], packed or not. A tied head needs only its packed weight.
        ids: Integers of any shape, on the embedding's device. The CPU refuses an id that names no
            row, and a GPU gives NaN for it.
        out: An array to fill and return.
        out_dtype: float32 by default. A packed weight on a GPU needs float16 or bfloat16.
    """
    if isinstance(embedding, Quantized):
        gather = partial(_core.dequantize_rows, embedding._view)
    else:
        gather = partial(_core.gather_rows, handle_of("embedding", embedding))
    # To refuse an id on a GPU, the host would have to wait for it.
    taken: Array = (
        compact(indices("ids", ids, np.int32))
        if embedding.device == CPU
        else saturated_ids(ids, axes=0)
    )
    shape = (*taken.shape, embedding.shape[-1])
    result, y = float_result(taken, shape, np.dtype(np.float32), out, out_dtype)
    call(embedding.device, gather, taken, y)
    return deliver(result, y[0])
