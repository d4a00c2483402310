"""The folders that earlier releases wrote still open, whole and with the same values."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import nibblas

HERE = Path(__file__).parent
FOLDERS = sorted(config.parent for config in HERE.glob("v*/*/config.json"))
FLOATS = load_file(HERE / "float" / "model.safetensors")


def expected_layers(folder):
    source = json.loads((folder.parent / "sources.json").read_text())[folder.name]
    with np.load(folder.parent / "values.npz") as values:
        return {key.split("/")[1]: values[key] for key in values if key.split("/")[0] == source}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_folder_opens_whole(folder):
    checkpoint, expected = nibblas.open_checkpoint(folder), expected_layers(folder)
    assert nibblas.inspect_checkpoint(folder).problems == []
    for name, values in expected.items():
        rounded = values.astype(ml_dtypes.bfloat16) if folder.name.endswith("bf16") else values
        np.testing.assert_allclose(checkpoint.expand(name), rounded.astype(float), rtol=1e-6)

    is_dense = checkpoint.config["model_type"] == "llama"
    others = {n: t for n, t in FLOATS.items() if is_dense and not n.endswith("_proj.weight")}
    for name, tensor in others.items():
        assert checkpoint.tensors[name].tobytes() == tensor.tobytes()
    assert all(name in others or name.startswith(tuple(expected)) for name in checkpoint.tensors)


def test_the_first_version_has_every_convention_and_shards():
    first = [folder for folder in FOLDERS if folder.parent.name == "v1"]
    conventions = {nibblas.open_checkpoint(folder).convention for folder in first}
    assert conventions == {
        *("compressed-tensors", "gptq", "gptq-v2", "awq", "modelopt", "gpt-oss", "float")
    }
    assert any((folder / "model.safetensors.index.json").exists() for folder in first)
