"""The reference writers, on which the other tests rest, write what the real producers do."""

from pathlib import Path

import numpy as np
import pytest
from dialects import DIALECTS
from folders import LAYER, STACK, load
from samples import assert_same_bits

import nibblas

FIXTURES = Path(__file__).parents[1] / "producers/fixtures"
WRITTEN_BY = {
    "gptq": [
        "gptq-int4",
        "gptq-uint4-act-order",
        "gptq-zero-at-zero",
        "gptq-dynamic",
        "gptq-2-and-3",
    ],
    "gptq-v2": ["gptq-v2-uint8"],
    "awq": ["awq", "awq-gptqmodel"],
    "ct-packed": ["ct-int4", "ct-uint4", "ct-int4-act-order", "ct-mixed", "ct-widths"],
    "ct-int": ["ct-w8a8"],
    "ct-float": ["ct-fp8", "ct-fp8-block", "ct-mxfp4", "ct-mxfp8", "ct-nvfp4"],
    "modelopt": ["modelopt-fp8", "modelopt-fp8-block", "modelopt-fp8-channel", "modelopt-nvfp4"],
    "fp8": ["fp8-block-moe"],
    "gpt-oss": ["gpt-oss"],
    "quark": ["quark-mxfp4", "quark-mixed"],
    "mlx": ["mlx-mixed", "mlx-mxfp8", "mlx-nvfp4", "mlx-widths"],
}


@pytest.mark.parametrize(
    ("dialect", "fixture"), [(key, name) for key, names in WRITTEN_BY.items() for name in names]
)
def test_a_writer_gives_a_producers_bytes(dialect, fixture):
    checkpoint, theirs = nibblas.open_checkpoint(FIXTURES / fixture), load(FIXTURES / fixture)
    layer = STACK if STACK in checkpoint else LAYER
    layer = "model.layers.0.self_attn.q_proj" if dialect == "fp8" else layer
    for name, ours in DIALECTS[dialect].tensors(layer, checkpoint[layer]).items():
        if name.endswith("global_scale"):  # inverted twice
            np.testing.assert_array_max_ulp(ours, theirs[name])
        else:
            assert_same_bits(np.array(ours, order="C"), theirs[name])
