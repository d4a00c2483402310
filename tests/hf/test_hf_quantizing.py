"""`format=` and `head_format=` take effect as `nibblas quantize` would, or are refused."""

import re

import pytest
import torch
from tiny_conventions import GPT_OSS, INT4, MLX
from tiny_models import PROJECTION, PROMPT, logits_error, published, quantized, write

import nibblas

WIDE = {"hidden_size": 128, "intermediate_size": 128}  # so that every layer holds whole blocks


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *(("llama", f) for f in ("int4-g32", "uint4-g64", "mxfp4", "fp8-channel", "fp8-tensor")),
        *((kind, "nvfp4") for kind in ("llama", "mixtral", "qwen3_moe", "deepseek_v3")),
    ],
)
def test_format_gives_the_values_of_the_command(kind, format, tmp_path):
    source = write(tmp_path / "source", *published(kind, **WIDE))
    nibblas.quantize_checkpoint(source, tmp_path / "out", format, loader="nibblas")
    assert logits_error(nibblas.hf.load(source, format), nibblas.hf.load(tmp_path / "out")) < 1e-3


@pytest.mark.parametrize("value", [float("inf"), -float("inf"), float("nan")])
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.o_proj.weight",
        "model.layers.0.block_sparse_moe.experts.3.w2.weight",
        "model.embed_tokens.weight",
        "model.norm.weight",
    ],
)
def test_damaged_weights_are_named(name, value, tmp_path):
    config, tensors = published("mixtral")
    tensors[name] = tensors[name].clone()
    tensors[name].view(-1)[-5] = value
    with pytest.raises(ValueError, match=re.escape(f"'{name}' holds NaN or infinity")):
        nibblas.hf.load(write(tmp_path, config, tensors), "mxfp4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "mxfp4"}, "layers and experts in 'int4-g32' already"),
        ({"format": "bf16"}, "layers and experts in 'int4-g32' already"),
        ({"format": "mxfp4", "head_format": "int8-g32"}, "format is 'mxfp4'"),
    ],
    ids=str,
)
def test_a_format_that_would_change_nothing_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        nibblas.hf.load(write(tmp_path, *quantized("llama", INT4)[:2]), **options)


def test_a_head_that_is_quantized_or_absent_takes_no_format(tmp_path):
    write(tmp_path, *quantized("llama", MLX, PROJECTION + "|embed_tokens")[:2])
    with pytest.raises(ValueError, match="output head in 'uint4-g32-offset' already"):
        nibblas.hf.load(tmp_path, head_format="int8-g32")
    base = type(nibblas.hf.load(tmp_path).model)
    with pytest.raises(ValueError, match="no output head"):
        nibblas.hf.load(tmp_path, head_format="int8-g32", model_class=base)


def test_a_format_may_be_the_stored_one_or_that_of_the_rest(tmp_path):
    config, tensors, expected = quantized("llama", INT4)
    folder = write(tmp_path / "llama", config, tensors)
    assert logits_error(nibblas.hf.load(folder, "int4-g32"), expected) < 1e-3
    model = nibblas.hf.load(folder, "int8-g32", head_format="int8-g32")
    assert model.lm_head.weight.packed.format == "int8-g32"

    config, tensors, _ = quantized("gpt_oss", GPT_OSS, r"experts\.(gate_up|down)_proj$")
    model = nibblas.hf.load(write(tmp_path / "gpt_oss", config, tensors), "int8-g32")
    layer = model.model.layers[0]
    assert layer.self_attn.q_proj.weight.packed.format == "int8-g32"
    assert layer.mlp.experts.down.packed.format == "mxfp4"
    assert torch.isfinite(model(PROMPT).logits).all()
