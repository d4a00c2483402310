"""Experts in each way that they are stored, and with whatever a model does between products."""

import re

import pytest
import torch
import transformers
from sweep import tiny
from tiny_conventions import GPTQ, INT4
from tiny_models import PROMPT, logits_error, published, quantized, reference, write

import nibblas

TOLERANCE = 1e-3
LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 32, "head_dim": 16}


def has_float_experts(model):
    stacks = [
        weight for name, weight in model.named_parameters() if re.search(r"\.experts\.", name)
    ]
    return any(type(weight) is torch.nn.Parameter for weight in stacks if weight.ndim == 3)


def stacked(tensors):
    """Qwen3-MoE's experts as transformers holds them, [E, N, K]."""
    kept = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for block in {name.split(".experts.")[0] for name in tensors.keys() - kept.keys()}:
        gate, up, down = (
            torch.stack([tensors[f"{block}.experts.{e}.{role}_proj.weight"] for e in range(12)])
            for role in ("gate", "up", "down")
        )
        kept[f"{block}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        kept[f"{block}.experts.down_proj"] = down
    return kept


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("inner", [32, 64, 48], ids=["square gate_up", "square down", "oblong"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_stack_with_its_axes_swapped(kind, inner, dtype, tmp_path):
    width = "moe_intermediate_size" if kind == "qwen3_moe" else "intermediate_size"
    config, tensors = published(kind, **{width: inner})
    stored = stacked(tensors) if kind == "qwen3_moe" else tensors
    stored = {name: (t.mT if t.ndim == 3 else t).to(dtype) for name, t in stored.items()}
    model = nibblas.hf.load(write(tmp_path, config, stored))
    assert logits_error(model, reference(config, tensors)) < TOLERANCE


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_gate_and_up_with_their_own_act_orders(kind, tmp_path):
    config, tensors, expected = quantized(kind, GPTQ)
    model = nibblas.hf.load(write(tmp_path, config, tensors))
    assert logits_error(model, expected) < TOLERANCE
    assert not has_float_experts(model)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_a_quantized_router(kind, tmp_path):
    config, tensors, expected = quantized(kind, INT4, r"(proj|\.w[123]|\.gate)\.weight$")
    config["quantization_config"] = config["quantization_config"] | {"ignore": ["lm_head"]}
    assert logits_error(nibblas.hf.load(write(tmp_path, config, tensors)), expected) < TOLERANCE


def test_an_activation_that_nibblas_lacks(tmp_path):
    config, tensors, expected = quantized("mixtral", INT4, hidden_act="tanh")
    model = nibblas.hf.load(write(tmp_path, config, tensors))
    assert logits_error(model, expected) < TOLERANCE
    assert not has_float_experts(model)


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama4_in_floats_and_with_a_tensor_for_each_expert(top_k, tmp_path):
    config, tensors = published("llama4_text", **LLAMA4, num_experts_per_tok=top_k)
    model = nibblas.hf.load(write(tmp_path / "float", config, tensors))
    assert logits_error(model, reference(config, tensors)) < TOLERANCE
    assert not has_float_experts(model)

    stored = {name: tensor for name, tensor in tensors.items() if tensor.ndim < 3}
    for name in tensors.keys() - stored.keys():
        block, roles = re.fullmatch(r"(.*experts)\.(\w+)_proj", name).groups()
        roles, values = roles.split("_"), []
        for e, expert in enumerate(tensors[name].mT.float()):
            for role, weight in zip(roles, expert.chunk(len(roles)), strict=True):
                parts, expanded = INT4.encode(weight)
                stored |= {f"{block}.{e}.{role}_proj{end}": part for end, part in parts.items()}
                values.append(expanded)
        tensors[name] = torch.cat(values).view(tensors[name].mT.shape).mT
    model = nibblas.hf.load(write(tmp_path / "int4", config | INT4.config, stored))
    assert logits_error(model, reference(config, tensors)) < TOLERANCE


@pytest.mark.parametrize("kind", ["ergo", "inkling2_text"])
def test_experts_with_a_norm_or_a_conversion_of_their_own(kind, tmp_path):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    original = tiny.build(kind)
    original.save_pretrained(tmp_path)
    model = nibblas.hf.load(tmp_path)
    expected = type(original).from_pretrained(tmp_path, dtype=torch.float32)
    assert logits_error(model, expected, PROMPT + 4) < TOLERANCE
    assert not has_float_experts(model)


def test_experts_outside_the_common_interface_load_but_take_no_format(tmp_path):
    config, tensors = published("jetmoe", num_local_experts=2, kv_channels=16)
    model = nibblas.hf.load(write(tmp_path, config, tensors))
    assert logits_error(model, reference(config, tensors)) < TOLERANCE
    with pytest.raises(ValueError, match="does not know a JetMoeParallelExperts"):
        nibblas.hf.load(tmp_path, "int8-g32")


@pytest.mark.parametrize("transposed", [False, True], ids=["standard", "transposed"])
@pytest.mark.parametrize("inner", [32, 64], ids=["square gate_up", "square down"])
@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_a_quantized_stack_either_way_round(kind, inner, transposed, tmp_path):
    settings = LLAMA4 if kind == "llama4_text" else {}
    config, tensors = published(kind, **settings, intermediate_size=inner)
    stored = dict(tensors)
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        scales = tensors[name].float().abs().amax(1, keepdim=True) / 448  # of [E, K, N]
        codes = (tensors[name] / scales).to(torch.float8_e4m3fn)
        tensors[name] = codes.float() * scales
        for ending, plane in ("", codes), ("_weight_scale", scales):
            stored[name + ending] = plane if transposed else plane.mT
        stored[f"{name}_input_scale"] = torch.tensor(0.5)
    method = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    model = nibblas.hf.load(write(tmp_path, config | {"quantization_config": method}, stored))
    assert logits_error(model, reference(config, tensors)) < TOLERANCE
