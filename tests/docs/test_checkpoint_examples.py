"""The C examples that read checkpoints, against transformers."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from gguf_files import write_gguf

import nibblas

EXAMPLES = Path(os.environ["NIBBLAS_COMMAND"]).parents[1] / "examples"
SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
TOKENS = [5, 95, 0, 17, 17, 60]


def run(example, *arguments):
    words = [EXAMPLES / example, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True)


def save(folder, kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(mean=parameter.ndim == 1, std=0.2)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("tied", "format"), [(True, None), (False, "int4-g32")])
def test_a_block_gives_the_logits_of_transformers(tmp_path, tied, format):
    folder = tmp_path / "float"
    settings = {"intermediate_size": 160, "num_key_value_heads": 2, "rope_theta": 500.0}
    model = save(folder, "llama", tie_word_embeddings=tied, **settings)
    if format:
        nibblas.quantize_checkpoint(folder, folder := tmp_path / "quantized", format=format)
        checkpoint = nibblas.open_checkpoint(folder)
        for name in checkpoint:
            model.get_submodule(name).weight.copy_(torch.from_numpy(checkpoint.expand(name)))
    logits = np.array(run("run_block", folder, *TOKENS).stdout.split(), float)
    expected = model(torch.tensor([TOKENS])).logits[0, -1].numpy()
    assert np.linalg.norm(logits - expected) < 3e-4 * np.linalg.norm(expected)
    assert "the embedding has 96 rows" in run("run_block", folder, 96).stderr


def first_output(path, name):
    return float(run("run_layer", path, name).stdout.split()[-1])


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "bloom", "mamba"])
def test_a_tied_head_is_found_under_its_own_name(tmp_path, kind):
    model = save(tmp_path, kind, tie_word_embeddings=True)
    head = model.get_output_embeddings()
    name = next(name for name, module in model.named_modules() if module is head)
    assert name not in nibblas.open_checkpoint(tmp_path).layers
    assert first_output(tmp_path, name) == pytest.approx(head.weight[0].sum().item(), rel=1e-3)

    model.config.tie_word_embeddings = False
    model.config.save_pretrained(tmp_path)
    assert "no such layer" in run("run_layer", tmp_path, name).stderr


def test_a_gguf_file_without_an_output_uses_its_embedding(tmp_path):
    write_gguf(tmp_path / "model.gguf", {"token_embd.weight": np.full((4, 32), 0.5, np.float32)})
    assert first_output(tmp_path / "model.gguf", "output") == 16
