"""Checks that real producers read what `nibblas convert` writes, and find the same values.

Run it with the nibblas package importable. Name some producers to leave out the others.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from environments import run
from keep import ORIGINALS, TESTS

import nibblas

# For each producer, the conventions that it reads and the fixtures to convert to each.
CASES = {
    "modelopt": {"modelopt": ["ct-nvfp4", "ct-fp8", "ct-fp8-block", "ct-fp8-moe", "ct-mxfp8"]},
    "llmcompressor": {
        "compressed-tensors": [
            "awq",
            "gptq-dynamic",
            "gptq-planar",
            "fp8-block-ue8m0",
            "modelopt-nvfp4",
            "modelopt-mixed",
            "modelopt-mxfp8",
            "quark-mxfp4",
        ]
    },
    "gptqmodel": {
        "gptq": ["ct-uint4", "ct-int4-act-order", "ct-int4-moe", "awq"],
        "awq": ["gptq-zero-at-zero"],
    },
    "autoawq": {"awq": ["ct-int4", "gptq-int4"]},
}
TOLERANCE = 2**-7  # two roundings to bf16


def difference(source, theirs):
    """The largest relative difference of any value."""
    checkpoint, largest = nibblas.open_checkpoint(source), []
    for name, layer in checkpoint.layers.items():
        if layer.convention != "float" and len(layer.shape) == 2:
            ours = checkpoint[name].dequantize()
            largest.append(np.max(np.abs(theirs[name] - ours) / np.maximum(abs(ours), 1e-30)))
    return np.max(largest)


def read_back(producer, scratch):
    """Whether it finds the same values in every case."""
    sources = {}
    for target, fixtures in CASES[producer].items():
        for fixture in fixtures:
            converted = scratch / f"{fixture}-as-{target}"
            sources[converted] = TESTS / "fixtures" / fixture
            nibblas.convert_checkpoint(sources[converted], converted, target, loader="nibblas")
            for file in (ORIGINALS / "llama").glob("tokenizer*"):  # GPTQModel needs one
                shutil.copy(file, converted)
    run(producer, f"by_{producer}.py", "--decode", *sources)
    same = True
    for converted, source in sources.items():
        largest = difference(source, np.load(f"{converted}.npz"))
        print(f"{producer} reads {converted.name} within {largest:.2g}", flush=True)
        same &= bool(largest <= TOLERANCE)
    return same


if not ORIGINALS.exists():
    run("transformers", "originals.py")
results = []
for name in sys.argv[1:] or CASES:
    with tempfile.TemporaryDirectory() as folder:
        results.append(read_back(name, Path(folder)))
sys.exit(0 if all(results) else "Some values differ by more than rounding explains")
