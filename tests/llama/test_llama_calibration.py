"""The model that calibration makes of a GGUF file computes what llama.cpp does."""

import numpy as np
import pytest
import torch
from llama_support import PROMPT, context_of, decode, loaded
from source_checks import unlocated
from tiny_sources import GGUF_MODELS, write_gguf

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
