"""NVFP4 as `nibblas quantize` writes it: projections that engines fuse share a global scale."""

import numpy as np

from .. import Checkpoint, Quantized, quantize
from .._stored import DTYPES

# The sets that the command fuses in every architecture.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("wi_0", "wi_1"),
    ("in_proj_qkv", "in_proj_z"),
)


def fused_with(checkpoint: Checkpoint, name: str) -> list[str]:
    """The float layers of the set that a float layer is in, itself among them."""
    parent, _, leaf = name.rpartition(".")
    names = (f"{parent}.{each}" for leaves in _FUSED if leaf in leaves for each in leaves)
    layers = [checkpoint.layers[each] for each in names if each in checkpoint.layers]
    experts = checkpoint.layers[name].shape[:-2]
    return [x.name for x in layers if x.convention == "float" and x.shape[:-2] == experts]


def _largest(checkpoint: Checkpoint, name: str) -> list[float]:
    """The largest magnitude of each expert, or of a dense layer."""
    shape = checkpoint.layers[name].shape
    cuts = [slice(e, e + 1) for e in range(shape[0])] if len(shape) == 3 else [None]
    parts = (checkpoint.expand(name, experts=cut) for cut in cuts)
    return [max(part.max(), -part.min()) for part in parts]


def quantize_fused(
    checkpoint: Checkpoint, name: str, format: str, rounding: str | None
) -> Quantized:
    layer = checkpoint.layers[name]
    largest = np.max([_largest(checkpoint, each) for each in fused_with(checkpoint, name)], 0)
    shared = quantize(largest.reshape(*layer.shape[:-2], 1, 1), format, rounding=rounding)
    values = checkpoint.expand(name, out_dtype=DTYPES[layer.format.upper()])
    checkpoint.release(name)
    return quantize(values, format, rounding=rounding, global_scale=shared.global_scale)
