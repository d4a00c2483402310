import shutil

import numpy as np
import pytest
from gguf_files import write_gguf
from pages import ROOT

FIXTURES = ROOT / "tests" / "producers" / "fixtures"
STAND_INS = {
    "models/llama-awq": "awq",
    "models/Qwen3-8B": "float-llama",
    "models/Qwen3-8B-AWQ": "awq",
    "models/SmolLM2-135M": "float-llama",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "float-llama",
}


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """Works in a folder that has a tiny model under each name that the examples use."""
    for name, fixture in STAND_INS.items():
        shutil.copytree(FIXTURES / fixture, tmp_path / name)
    weights = np.random.default_rng(0).standard_normal((256, 256)).astype(np.float16)
    tensors = {f"blk.0.ffn_{name}.weight": weights for name in ("gate", "up", "down")}
    write_gguf(tmp_path / "models/Qwen3-8B-BF16.gguf", tensors)
    sums = {f"{name}.in_sum2": np.arange(256, dtype=np.float32) for name in tensors}
    write_gguf(tmp_path / "imatrix.gguf", sums)
    monkeypatch.chdir(tmp_path)
    return tmp_path
