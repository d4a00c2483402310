"""Each family of models gives the logits of its weights expanded to f32."""

import re
from unittest.mock import Mock

import pytest
import torch
import transformers
from sweep import tiny
from tiny_conventions import AWQ, FP8, GPT_OSS, GPTQ, INT4, MLX
from tiny_models import (
    COMMON,
    PROJECTION,
    PROMPT,
    logits_error,
    published,
    quantized,
    reference,
    write,
)

import nibblas

TOLERANCE = 1e-3  # one wrong bias or swapped projection gives 1e-2 or more
STACKS = r"experts\.(gate_up|down)_proj$"
CASES = {
    "llama": ("llama", INT4),
    "llama, gptq": ("llama", GPTQ),
    "llama, mlx": ("llama", MLX, PROJECTION + "|embed_tokens"),
    "qwen2": ("qwen2", GPTQ),
    "gemma": ("gemma", INT4),
    "gemma, mlx": ("gemma", MLX, PROJECTION + "|embed_tokens"),
    "phi3": ("phi3", INT4),
    "qwen3_moe": ("qwen3_moe", INT4),
    "mixtral": ("mixtral", FP8),
    "gpt_oss": ("gpt_oss", GPT_OSS, STACKS),
    "deepseek_v3": ("deepseek_v3", FP8),
    "falcon, which subclasses Linear": ("falcon", INT4),
    "mamba, which multiplies by a child's weight": ("mamba", INT4),
}


def float_elements(model):
    """How many weights of matrices are really in memory."""
    matrices = [p for p in model.parameters() if type(p) is torch.nn.Parameter and p.ndim > 1]
    return max((p.numel() for p in matrices), default=0)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_quantized_model_matches_its_expansion(case, tmp_path):
    config, tensors, expected = quantized(*case)
    model = nibblas.hf.load(write(tmp_path, config, tensors))

    assert type(model) is type(expected)
    assert logits_error(model, expected) < TOLERANCE
    assert float_elements(model) <= 1024  # routers and the like

    mask = torch.ones_like(PROMPT)
    mask[1, :3] = 0
    options = {"attention_mask": mask, "max_new_tokens": 4, "min_new_tokens": 4}
    assert model.generate(PROMPT, **options).equal(expected.generate(PROMPT, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss", "gpt2"])
def test_a_float_model_loads_as_it_is(kind, dtype, tmp_path):
    config, tensors = published(kind)
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    model = nibblas.hf.load(write(tmp_path, config, tensors))

    assert logits_error(model, reference(config, tensors)) < TOLERANCE
    assert dtype == torch.float32 or float_elements(model) <= 1024


@pytest.mark.parametrize(
    ("kind", "pattern", "transposed"),
    [
        ("llama", PROJECTION, False),
        ("qwen3_moe", PROJECTION, False),
        ("gpt_oss", STACKS, True),
        ("gpt2", r"\.c_\w+\.weight", True),
    ],
)
def test_format_quantizes_along_the_inputs_and_spares_heads(kind, pattern, transposed, tmp_path):
    config, tensors = published(kind)
    model = nibblas.hf.load(write(tmp_path, config, tensors), "int4-g32")

    for name, tensor in tensors.items():
        turn = torch.Tensor.clone
        if transposed and re.search(pattern, name):
            turn = lambda t: t.mT.contiguous()  # noqa: E731
        elif not re.search(PROJECTION, name):
            continue
        tensors[name] = turn(
            nibblas.quantize(turn(tensor), "int4-g32", rounding="search").dequantize()
        )
    assert logits_error(model, reference(config, tensors)) < TOLERANCE


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_experts_and_routers_under_mlx_names(kind, tmp_path):
    config, expanded = published(kind)
    stored, stacks = {}, {}

    def store(path, weight):
        parts, values = MLX.encode(weight.float())
        stored.update({path + end: part for end, part in parts.items()})
        return values

    for name, tensor in dict(expanded).items():
        if match := re.fullmatch(r"(.*)\.experts\.(\d+)\.(\w+)\.weight", name):
            role = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(match[3], match[3])
            stacks.setdefault(f"{match[1]}.switch_mlp.{role}", {})[int(match[2])] = name
        elif name.endswith("gate_up_proj"):
            expanded[name] = values = tensor.float()
            for first, role in enumerate(["gate", "up"]):
                values[..., first::2] = store(
                    name.replace("gate_up", role), tensor.mT[:, first::2]
                ).mT
        elif name.endswith("gate_up_proj_bias"):
            for first, role in enumerate(["gate", "up"]):
                stored[name.replace("gate_up_proj_", f"{role}_proj.")] = tensor[:, first::2]
        elif name.endswith("down_proj"):
            expanded[name] = store(name, tensor.mT).mT
        elif tensor.ndim == 2 and name.endswith(".weight"):
            expanded[name] = store(name.removesuffix(".weight"), tensor)
        else:
            stored[name.replace("_proj_bias", "_proj.bias")] = tensor
    for path, members in stacks.items():
        names = [members[index] for index in sorted(members)]
        expanded.update(
            zip(names, store(path, torch.stack([expanded[n] for n in names])), strict=True)
        )

    model = nibblas.hf.load(write(tmp_path, config | MLX.config, stored))
    assert logits_error(model, reference(config, expanded)) < TOLERANCE


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "relu", "quick_gelu"])
def test_an_mlp_is_fused_only_if_nibblas_has_its_activation(activation, tmp_path, monkeypatch):
    config, tensors, expected = quantized("llama", INT4, hidden_act=activation)
    model = nibblas.hf.load(write(tmp_path, config, tensors))

    monkeypatch.setattr(nibblas.nn.functional, "mlp", mlp := Mock(wraps=nibblas.nn.functional.mlp))
    assert logits_error(model, expected) < TOLERANCE
    assert mlp.called == (activation in ("gelu", "gelu_new"))


@pytest.mark.parametrize(
    ("kind", "activation", "width"),
    [("falcon", "act", 96), ("bloom", "gelu_impl", 256), ("gemma", "act_fn", 96)],
)
def test_awq_scales_divide_the_activation(kind, activation, width, tmp_path):
    config, tensors, expected = quantized(kind, AWQ)
    for path, module in expected.named_modules():
        if path.endswith(f".mlp.{activation}"):
            tensors[f"{path}.scales"] = scales = torch.linspace(0.25, 4, width).half()
            module.register_forward_hook(lambda _, x, y, scales=scales: y / scales)
            name = f"{path}.scales"
    assert logits_error(nibblas.hf.load(write(tmp_path, config, tensors)), expected) < TOLERANCE

    for damaged, message in (scales[:-1], "has shape"), (scales - 4, "must be finite floats"):
        with pytest.raises(ValueError, match=f"'{name}' .*{message}"):
            nibblas.hf.load(write(tmp_path / "damaged", config, tensors | {name: damaged}))


def test_rwkv_rescales_some_of_its_weights_as_it_runs(tmp_path):
    config, tensors = published("rwkv", rescale_every=1)
    model = nibblas.hf.load(write(tmp_path, config, tensors))
    assert logits_error(model, reference(config, tensors)) < TOLERANCE


def test_a_causal_class_takes_the_text_of_a_multimodal_model(tmp_path):
    original = tiny.build("qwen3_5")
    original.save_pretrained(tmp_path)
    auto = transformers.AutoModelForCausalLM
    model = nibblas.hf.load(tmp_path, model_class=auto)
    assert logits_error(model, auto.from_pretrained(tmp_path).float()) < TOLERANCE


def test_layers_that_transformers_splits_are_packed_too(tmp_path):
    config, tensors = published("hrm_text", head_dim=16)
    write(tmp_path, config, tensors)
    for format, least, most in (None, 0, TOLERANCE), ("int8-g32", TOLERANCE, 0.2):
        model = nibblas.hf.load(tmp_path, format)
        assert least <= logits_error(model, reference(config, tensors)) < most
        assert float_elements(model) <= 1024


def test_gpt_oss_follows_its_own_clamp(tmp_path):
    config, tensors, expected = quantized("gpt_oss", GPT_OSS, STACKS, swiglu_limit=1.5)
    assert logits_error(nibblas.hf.load(write(tmp_path, config, tensors)), expected) < TOLERANCE


def test_gpt_oss_still_gives_its_attention_weights(tmp_path):
    config, tensors, expected = quantized("gpt_oss", GPT_OSS, STACKS)
    model = nibblas.hf.load(write(tmp_path, config, tensors))
    ours, theirs = (m(PROMPT, output_attentions=True).attentions for m in (model, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_an_encoder_and_decoder_that_share_embeddings(tmp_path):
    config = transformers.T5Config(
        vocab_size=COMMON["vocab_size"], d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4
    )
    torch.manual_seed(0)
    original = transformers.T5ForConditionalGeneration(config).bfloat16().eval()
    original.save_pretrained(tmp_path)

    inputs = {"input_ids": PROMPT, "decoder_input_ids": PROMPT}
    ours, theirs = nibblas.hf.load(tmp_path)(**inputs), original.float()(**inputs)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=1e-3)
