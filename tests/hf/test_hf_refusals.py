"""A checkpoint that does not fit its model is refused, with the cause."""

import re

import pytest
import torch
from tiny_conventions import FP8, GPT_OSS, INT4, MLX
from tiny_models import logits_error, published, quantized, write

import nibblas

LAYER = "model.layers.1"


def refused(message, folder, error=ValueError, **options):
    with pytest.raises(error, match=re.escape(message)):
        nibblas.hf.load(folder, **options)


@pytest.mark.parametrize(
    ("kind", "lost", "message"),
    [
        ("qwen2", f"{LAYER}.self_attn.k_proj.bias", f"lacks '{LAYER}.self_attn.k_proj.bias'"),
        ("qwen2", f"{LAYER}.mlp.up_proj", f"lacks '{LAYER}.mlp.up_proj.weight'"),
        ("qwen2", "lm_head", "lacks 'lm_head.weight'"),
        ("llama", "embed_tokens", "lacks 'lm_head.weight', 'model.embed_tokens.weight'"),
        ("mixtral", r"1\.block.*w3", f"lacks the up projection of '{LAYER}.mlp.experts'"),
        ("mixtral", r"1\.block.*experts\.3", "(3, 96, 64), but by config.json"),
        ("mixtral", r"1\.block.*experts", f"lacks '{LAYER}.mlp.experts.down_proj'"),
        (
            "gpt_oss",
            r"1\.mlp.*down_proj_bias",
            f"lacks the bias of '{LAYER}.mlp.experts.down_proj'",
        ),
    ],
)
def test_a_missing_tensor_is_never_made_up(kind, lost, message, tmp_path):
    config, tensors = published(kind)
    kept = {name: tensor for name, tensor in tensors.items() if not re.search(lost, name)}
    refused(message, write(tmp_path, config, kept))


@pytest.mark.parametrize("name", ["mlp.up_proj.bias", "mlp.act.scales", "self_attn.q_norm.weight"])
def test_a_tensor_that_could_matter_is_never_dropped_unasked(name, tmp_path):
    config, tensors, expected = quantized("llama", INT4)
    write(tmp_path, config, tensors | {f"{LAYER}.{name}": torch.ones(96)})
    refused(f"no place for '{LAYER}.{name}'", tmp_path)
    assert logits_error(nibblas.hf.load(tmp_path, unused=[f"*.{name}"]), expected) < 1e-3


def test_harmless_tensors_are_left_out(tmp_path):
    config, tensors, expected = quantized("deepseek_v3", FP8)
    spare = {
        f"{LAYER}.self_attn.o_proj.input_scale": torch.tensor(0.5),
        f"{LAYER}.self_attn.q_b_proj.activation_scale": torch.tensor(0.5),
        f"{LAYER}.self_attn.o_proj.bias": torch.zeros(64),
        f"{LAYER}.self_attn.k_scale": torch.tensor(0.5),
        f"{LAYER}.self_attn.rotary_emb.inv_freq": torch.ones(4),
        "model.layers.2.eh_proj.weight": torch.ones(64, 128),
    }
    write(tmp_path, config | {"num_nextn_predict_layers": 1}, tensors | spare)
    assert logits_error(nibblas.hf.load(tmp_path), expected) < 1e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, f"no place for '{LAYER}."),
        ({"intermediate_size": 128}, "has shape (64, 96), but by config.json"),
        ({"model_type": "homemade"}, "`homemade`"),
    ],
)
def test_a_configuration_that_disagrees(changes, message, tmp_path):
    config, tensors, _ = quantized("llama", INT4)
    refused(message, write(tmp_path, config | changes, tensors))


def test_a_conv1d_whose_axes_the_convention_leaves_open(tmp_path):
    config, tensors, _ = quantized("gpt2", INT4, r"attn\.c_proj\.weight")
    refused("c_proj", write(tmp_path, config, tensors))


def test_an_architecture_that_mlx_may_have_changed(tmp_path):
    config, tensors, expected = quantized("mamba", MLX)
    refused(
        "MLX may have changed the weights of model_type 'mamba'", write(tmp_path, config, tensors)
    )
    # transformers writes the same tensors for Metal, from unchanged values.
    config["quantization_config"] = config.pop("quantization") | {"quant_method": "metal"}
    tensors = {name.replace(".biases", ".qbiases"): tensor for name, tensor in tensors.items()}
    assert logits_error(nibblas.hf.load(write(tmp_path, config, tensors)), expected) < 1e-3


def test_experts_that_are_stored_twice(tmp_path):
    config, tensors, _ = quantized("gpt_oss", GPT_OSS, r"experts\.(gate_up|down)_proj$")
    again = {f"{LAYER}.mlp.switch_mlp.down_proj.weight": torch.ones(6, 64, 64).bfloat16()}
    refused("are the same projection", write(tmp_path, config, tensors | again))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int5"}, '"int5"'),
        ({"head_format": "int5"}, '"int5"'),
        ({"format": "nvfp4", "rounding": "nearest"}, '"nearest"'),
        ({"precision": "exact"}, "'exact'"),
        ({"dtype": torch.int8}, "torch.int8"),
        ({"device": "meta"}, "'meta'"),
        ({"revision": "main"}, "is a folder"),
        ({"model_class": int}, "must be a model class"),
    ],
    ids=str,
)
def test_a_bad_argument_is_quoted(options, message, tmp_path):
    refused(message, write(tmp_path, *published("llama")), **options)


@pytest.mark.parametrize("name", ["fromat", "quantization_config"])
def test_an_unknown_option_is_not_ignored(name, tmp_path):
    refused(name, write(tmp_path, *published("llama")), TypeError, **{name: "float16"})


def test_a_path_that_is_no_model(tmp_path):
    write(tmp_path, *published("llama"))
    refused("is a file", tmp_path / "model.safetensors")
    refused("there is no folder", str(tmp_path / "absent"), FileNotFoundError)
    (tmp_path / "config.json").unlink()
    refused("config.json", tmp_path)
