"""Calibration of GGUF files, with llama.cpp as the judge."""

import numpy as np
import pytest
import torch
from llama_support import PROMPT, context_of, decode, loaded
from source_checks import unlocated
from tiny_sources import GGUF_MODELS, PROSE, tokenizer, write_gguf

import nibblas
from nibblas.calibration._model import open_model

F32 = 0  # as a ggml type


@pytest.mark.parametrize("name", GGUF_MODELS)
def test_the_logits_are_those_of_llama_cpp(name, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", name, np.float32)
    exact = {"type_k": F32, "type_v": F32, "flash_attn_type": 0}
    with loaded(path) as model, context_of(model, **exact) as context:
        expected = torch.from_numpy(decode(context, PROMPT * 2))
    source = open_model(path, tmp_path)
    logits = source.model(torch.tensor([PROMPT * 2])).logits[0]
    bound = 3e-3 if "gemma" in name else 1e-4  # ggml looks GELU up in a table of f16
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < bound
    spare = {f"blk.{block}.attn_{part}" for block in (2, 3) for part in "kv"}
    assert unlocated(source) == (spare if name == "gemma4" else set())


@pytest.mark.parametrize(
    ("name", "options"), [("llama", {"format": "q4_0"}), ("qwen3moe", {"bits": 6.5})]
)
def test_a_calibrated_file_loses_less_in_llama_cpp(name, options, tmp_path):
    source = write_gguf(tmp_path / "model.gguf", name)
    (tmp_path / "text").write_text(PROSE[:20000])
    unseen = tokenizer().encode(PROSE[30000:31000])[:256]

    def predictions(path):
        with loaded(path) as model, context_of(model, n_batch=256) as context:
            return torch.from_numpy(decode(context, unseen)).log_softmax(-1)

    def loss(path, **calibration):
        nibblas.quantize_checkpoint(source, path, **options, **calibration)
        return (exact.exp() * (exact - predictions(path))).sum(-1).mean().item()

    exact = predictions(source)
    calibrated = loss(tmp_path / "out.gguf", calibrate=tmp_path / "text", tokens=2048)
    assert 0 < calibrated < 0.85 * loss(tmp_path / "plain.gguf")
