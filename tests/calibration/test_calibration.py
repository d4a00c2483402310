"""Calibrated outputs, as plain transformers runs them, on text that calibration never saw."""

import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_sources import PROSE, tokenizer, write_folder

import nibblas
from nibblas.calibration import _blocks

TOKENS = 1536  # two batches


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(PROSE[:20000])
    return path


def write_smooth(folder, kind="llama", **changes):
    """With smaller weights than usual, an error does not swamp the blocks after it."""
    file = write_folder(folder, kind, **changes) / "model.safetensors"
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and (".layers." in name or ".h." in name):
            tensor *= 0.5 if tensor.ndim == 2 else 0.25
    save_file(tensors, file)
    return folder


def loss(source, output):
    """The mean KL divergence."""
    unseen = torch.tensor(tokenizer().encode(PROSE[30000:33000])[:1024]).view(-1, 32)
    with torch.no_grad():
        exact, rounded = (
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)(unseen)
            .logits.float()
            .log_softmax(-1)
            for folder in (source, output)
        )
    return (exact.exp() * (exact - rounded)).sum(-1).mean().item()


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"format": "int4-g32"}),
        ("llama", {"format": "nvfp4"}),
        ("llama", {"bits": 5}),
        ("phi3", {"format": "mxfp4"}),
        ("qwen3_moe", {"format": "int4-g32"}),
        ("deepseek_v3", {"format": "int4-g32"}),
    ],
)
def test_calibration_loses_less(kind, options, text, tmp_path):
    # Among many random experts, most of the loss would come from a router's changed choices.
    few = {"num_experts": 4, "num_experts_per_tok": 3} if kind == "qwen3_moe" else {}
    source = write_smooth(tmp_path / "source", kind, **few)
    nibblas.quantize_checkpoint(source, tmp_path / "plain", **options)
    nibblas.quantize_checkpoint(source, tmp_path / "out", calibrate=text, tokens=TOKENS, **options)
    assert loss(source, tmp_path / "out") < 0.85 * loss(source, tmp_path / "plain")
    assert not (tmp_path / "out.calibration").exists()


def test_the_model_s_own_text_serves_and_is_seeded(tmp_path):
    source = write_smooth(tmp_path / "source", max_position_embeddings=16)
    for name, seed in ("first", 0), ("again", 0), ("other", 1):
        nibblas.quantize_checkpoint(
            source, tmp_path / name, "int4-g32", calibrate=True, tokens=1024, seed=seed
        )
    assert weights_of(tmp_path / "first") == weights_of(tmp_path / "again")
    assert weights_of(tmp_path / "first") != weights_of(tmp_path / "other")


def test_too_few_tokens_for_the_experts_do_little_harm(text, tmp_path):
    source = write_smooth(tmp_path / "source", "qwen3_moe", max_position_embeddings=4)
    nibblas.quantize_checkpoint(source, tmp_path / "plain", "int4-g32")
    nibblas.quantize_checkpoint(source, tmp_path / "out", "int4-g32", calibrate=text, tokens=4)
    assert loss(source, tmp_path / "out") < 1.3 * loss(source, tmp_path / "plain")


def test_an_interrupted_run_goes_on_to_the_same_bytes(text, tmp_path, monkeypatch):
    source, calls, rounding = write_smooth(tmp_path / "source"), [], _blocks.round_matrix

    def run(name, interrupted_at=None):
        def counted(*arguments):
            if len(calls) == interrupted_at:
                raise KeyboardInterrupt
            calls.append(None)
            return rounding(*arguments)

        calls.clear()
        monkeypatch.setattr(_blocks, "round_matrix", counted)
        nibblas.quantize_checkpoint(source, tmp_path / name, "int4-g32", calibrate=text, tokens=512)
        return len(calls)

    assert run("whole") == 14
    with pytest.raises(KeyboardInterrupt):
        run("parts", interrupted_at=11)
    assert not (tmp_path / "parts").exists()
    assert run("parts") == 3
    assert weights_of(tmp_path / "parts") == weights_of(tmp_path / "whole")


def test_a_model_that_overflows_is_refused(text, tmp_path):
    config, tensors = tiny_models.published("llama", vocab_size=320)
    tensors["model.layers.1.input_layernorm.weight"] = torch.full((64,), 3e38).bfloat16()
    source = tiny_models.write(tmp_path / "source", config, tensors)
    tokenizer().save_pretrained(source)
    with pytest.raises(ValueError, match="block 1 of the float model gives NaN"):
        nibblas.quantize_checkpoint(source, tmp_path / "out", "int4-g32", calibrate=text, tokens=64)
    assert not (tmp_path / "out").exists()
