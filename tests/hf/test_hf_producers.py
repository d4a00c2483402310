"""Every checkpoint that a real producer wrote loads, and gives the logits of its expansion.

tests/producers checks that these layers decode to the producers' own values.
"""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_models import PROMPT, logits_error, reference

import nibblas

FIXTURES = Path(__file__).parents[1] / "producers" / "fixtures"


def expand(checkpoint):
    """Float tensors, with experts as one stack each, under the names that transformers has."""
    tensors, claimed = {}, set()
    for name, layer in checkpoint.layers.items():
        if layer.stack or not (layer.members or layer.convention != "float"):
            continue
        claimed.update(
            layer.tensors, layer.extras, *(checkpoint.layers[m].extras for m in layer.members)
        )
        key = name if len(layer.shape) == 3 else f"{name}.weight"
        tensors[key] = checkpoint.expand(name)
        if (bias := checkpoint.bias(name)) is not None:
            tensors[f"{name}_bias" if len(layer.shape) == 3 else f"{name}.bias"] = bias
    tensors |= {name: t for name, t in checkpoint.tensors.items() if name not in claimed}
    names = {"switch_mlp": "experts", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    tensors = {
        ".".join(names.get(part, part) for part in name.split(".")): tensor.astype(np.float32)
        for name, tensor in tensors.items()
    }
    is_gpt_oss = checkpoint.config["model_type"] == "gpt_oss"
    for name in [name for name in tensors if "experts.gate_proj" in name and "shared" not in name]:
        gate, up = tensors.pop(name), tensors.pop(name.replace("gate_", "up_"))
        both = np.stack([gate, up], 2 if is_gpt_oss else 1)
        tensors[name.replace("gate_", "gate_up_")] = both.reshape(len(gate), -1, *gate.shape[2:])
    return {
        name: torch.tensor(t.mT if is_gpt_oss and re.search(r"experts\.\w+_proj$", name) else t)
        for name, t in tensors.items()
    }


@pytest.mark.parametrize("fixture", sorted(path.name for path in FIXTURES.iterdir()))
def test_a_producers_checkpoint(fixture):
    checkpoint = nibblas.open_checkpoint(FIXTURES / fixture)
    config = {key: value for key, value in checkpoint.config.items() if "quantization" not in key}
    expected = reference(config, expand(checkpoint))

    model = nibblas.hf.load(FIXTURES / fixture)
    assert logits_error(model, expected, PROMPT % config["vocab_size"]) < 1e-3
