"""Checks that real producers read what `nibblas convert` writes, and find the same values.

Run it with the nibblas package importable. It installs the producers that it needs.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from environments import run
from keep import TESTS

import nibblas

# A fixture, the convention to write it in, and the producer that reads the result.
CASES = [
    ("ct-uint4", "gptq", "gptqmodel"),
    ("ct-int4-act-order", "gptq", "gptqmodel"),
    ("awq-moe", "gptq", "gptqmodel"),
    ("gptq-dynamic", "gptq", "gptqmodel"),
    ("gptq-v2-uint8", "gptq", "gptqmodel"),
    ("gptq-zero-at-zero", "gptq", "gptqmodel"),
    ("gptq-zero-at-zero", "awq", "gptqmodel"),
    ("ct-int4", "awq", "autoawq"),
    ("gptq-int4", "awq", "autoawq"),
    ("awq", "compressed-tensors", "llmcompressor"),
    ("gptq-dynamic", "compressed-tensors", "llmcompressor"),
    ("gptq-uint4-act-order", "compressed-tensors", "llmcompressor_0_8"),
    ("fp8-block-ue8m0", "compressed-tensors", "llmcompressor"),
    ("modelopt-nvfp4", "compressed-tensors", "llmcompressor"),
    ("modelopt-mixed", "compressed-tensors", "llmcompressor"),
    ("modelopt-mxfp8", "compressed-tensors", "llmcompressor"),
    ("quark-mxfp4", "compressed-tensors", "llmcompressor"),
    ("ct-nvfp4", "modelopt", "modelopt"),
    ("ct-fp8", "modelopt", "modelopt"),
    ("ct-fp8-block", "modelopt", "modelopt"),
    ("ct-fp8-moe", "modelopt", "modelopt"),
    ("ct-mxfp8", "modelopt", "modelopt"),
]
TOLERANCE = 2**-7  # two roundings to bf16


def read_back(fixture, target, producer, scratch):
    """The largest relative difference of any value."""
    source, converted, values = TESTS / "fixtures" / fixture, scratch / "model", scratch / "w.npz"
    nibblas.convert_checkpoint(source, converted, target)
    run(producer, f"by_{producer}.py", "--decode", converted, values)
    checkpoint, theirs = nibblas.open_checkpoint(source), np.load(values)
    differences = []
    for name, layer in checkpoint.layers.items():
        if layer.convention != "float" and len(layer.shape) == 2:
            ours = checkpoint[name].dequantize()
            differences.append(np.max(np.abs(theirs[name] - ours) / np.maximum(abs(ours), 1e-30)))
    return np.max(differences)


differing = 0
for case in CASES:
    if not sys.argv[1:] or case[2] in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            difference = read_back(*case, Path(folder))
        differing += not difference <= TOLERANCE
        print("{} as {}, read by {}:".format(*case), f"differs by {difference:.2g}", flush=True)
sys.exit(differing > 0)
