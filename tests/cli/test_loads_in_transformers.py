"""The command's output, loaded by transformers and compressed-tensors alone."""

import json
import re
import shutil

import pytest
import torch
import transformers
from checkpoints import FIXTURES, decode, error, quantization
from cli_support import USAGE, refusal, run, run_json
from safetensors.torch import load_file, save_file

import nibblas

SIZES = {
    "vocab_size": 32,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LOCAL = {"num_local_experts": 3, "num_experts_per_tok": 2}
MODELS = {
    "llama": SIZES | {"tie_word_embeddings": True},
    "qwen2_moe": SIZES | MOE | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": SIZES | MOE,
    "mixtral": SIZES | LOCAL | {"intermediate_size": 256},
    "gpt_oss": SIZES | LOCAL,
    "granitemoe": SIZES | LOCAL,
    "llama4_text": SIZES | LOCAL | {"intermediate_size_mlp": 128},
    "llava": {
        "text_config": SIZES | {"model_type": "llama"},
        "vision_config": TOWER
        | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14},
    },
}
PER_CHANNEL = "FP8_PER_CHANNEL_PER_TOKEN"
FIRST_BLOCK = ["--ignore", "layers.0"]
TOKENS = torch.arange(24)[None]


def auto_class(model_type):
    is_multimodal = "vision_config" in MODELS.get(model_type, {})
    return (
        transformers.AutoModelForImageTextToText
        if is_multimodal
        else transformers.AutoModelForCausalLM
    )


def loaded(folder, model_type=None):
    model, report = auto_class(model_type).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        return model, model(TOKENS).logits.float()


def distance(values, expected):
    return float((values.float() - expected.float()).norm() / expected.float().norm())


def make(folder, model_type, stacked=False, dtype=torch.bfloat16, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **MODELS[model_type] | sizes)
    original = auto_class(model_type).from_config(config, dtype=dtype).eval()
    original.save_pretrained(folder, save_original_format=not stacked)
    return original


def check(tmp_path, model_type, format, *options, **variation):
    original = make(tmp_path / "in", model_type, **variation)
    out = tmp_path / "out"
    report = run_json("quantize", tmp_path / "in", "-o", out, "--format", format, *options)
    model, logits = loaded(out, model_type)

    with torch.no_grad():
        assert 0 < distance(logits, original(TOKENS).logits) < 5 * report["error"]
    weights = model.state_dict()
    for name, weight in original.state_dict().items():
        if name in weights and weight.ndim > 1 and weight.any():
            assert distance(weights[name], weight) < 1.2 * report["error"], name
    return report


@pytest.mark.parametrize(
    "format",
    [
        "mxfp4",
        "nvfp4",
        "mxfp8",
        "fp8-tensor",
        "fp8-channel",
        "fp8-block",
        "int4-g64",
        "uint4-g32",
        "uint3-g32",
        "int8-channel",
    ],
)
def test_a_dense_model_with_a_tied_head(tmp_path, format):
    assert check(tmp_path, "llama", format)["formats"][format]["layers"] == 7


@pytest.mark.parametrize(
    ("is_tied", "options", "formats"),
    [
        (True, "--set embed_tokens=int4-g32 --loader transformers", {"int4-g32"}),
        (False, "--set embed_tokens,lm_head=int4-g32", {"int4-g32"}),
        (False, "--set lm_head=int8-g64 --set mlp=int4-g64", {"int4-g32", "int4-g64", "int8-g64"}),
    ],
)
def test_a_quantized_head_or_embedding(tmp_path, is_tied, options, formats):
    original = make(tmp_path / "in", "llama", tie_word_embeddings=is_tied)
    arguments = tmp_path / "in", "-o", tmp_path / "out", "--format", "int4-g32", *options.split()
    assert set(run_json("quantize", *arguments)["formats"]) - {"bf16"} == formats
    model, logits = loaded(tmp_path / "out")
    assert distance(logits, original(TOKENS).logits.detach()) < 0.4
    assert 0 < distance(model.lm_head.weight.data, original.lm_head.weight.data) < 0.1


@pytest.mark.parametrize(
    ("model_type", "format", "stacked", "layers"),
    [
        ("qwen2_moe", "mxfp4", False, 16),
        ("qwen3_moe", "int4-g32", True, 13),
        ("qwen3_moe", "fp8-channel", False, 13),
        ("qwen3_moe", "int5-g32", False, 13),
        ("mixtral", "int8-g32", False, 13),
        ("mixtral", "fp8-channel", True, 13),
        ("llama4_text", "fp8-block", False, 16),
        ("llama4_text", "nvfp4", False, 16),
        ("gpt_oss", "mxfp4", False, 2),
        ("gpt_oss", "int4-g32", False, 4),
    ],
)
def test_experts(tmp_path, model_type, format, stacked, layers):
    assert (
        check(tmp_path, model_type, format, stacked=stacked)["formats"][format]["layers"] == layers
    )


@pytest.mark.parametrize(
    ("model_type", "format"),
    [
        ("qwen3_moe", "int4-g32"),
        ("mixtral", "int4-g32"),
        ("llama4_text", "int4-g32"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_experts_that_stay_float(tmp_path, model_type, format):
    report = check(tmp_path, model_type, format, "--ignore", "experts")
    assert (report["convention"], report["notes"]) == ("compressed-tensors", [])


def test_only_transformers_loads_float_gpt_oss_experts_beside_quantized_ones(tmp_path):
    options = [*FIRST_BLOCK, "--loader", "transformers"]
    report = check(tmp_path, "gpt_oss", "mxfp4", *options, num_hidden_layers=2)
    assert (report["convention"], report["formats"]["mxfp4"]["layers"]) == ("gpt-oss", 2)
    words = ["quantize", tmp_path / "in", "-o", tmp_path / "both", "--format", "mxfp4"]
    assert "vLLM 0.36" in refusal(*words, *FIRST_BLOCK, status=USAGE)


@pytest.mark.parametrize("stacked", [False, True])  # under Granite's own names, or the usual ones
def test_granite_experts_are_split_only_for_vllm(tmp_path, stacked):
    [note] = check(tmp_path, "granitemoe", "int8-g32", stacked=stacked)["notes"]
    assert re.search("experts, 6.% of the input, stay float.* --loader vllm", note["message"])

    out = tmp_path / "vllm"
    run("quantize", tmp_path / "in", "-o", out, "--format", "int8-g32", "--loader", "vllm")
    assert run_json("inspect", out, "--against", tmp_path / "in")["error"] < 0.01
    name, decoded = "model.layers.0.block_sparse_moe.experts", decode(out)
    stacks = loaded(tmp_path / "in")[0].get_submodule(name).requires_grad_(False).float()
    gate, up = stacks.gate_up_proj[2].chunk(2)
    for own, source in {"gate": gate, "up": up, "down": stacks.down_proj[2]}.items():
        assert error(decoded[f"{name}.2.{own}_proj"], source.numpy()) < 0.01


@pytest.mark.parametrize(
    ("model_type", "format", "dtype"),
    [
        ("llama", "nvfp4", torch.float16),
        ("llama", "mxfp8", torch.float32),
        ("qwen3_moe", "mxfp4", torch.float16),
        ("gpt_oss", "mxfp4", torch.float32),
    ],
)
def test_byte_scales_in_a_model_that_is_not_bf16(tmp_path, model_type, format, dtype):
    check(tmp_path, model_type, format, dtype=dtype)


def test_t5_which_asks_for_weights_while_loading(tmp_path):
    config = transformers.T5Config(vocab_size=32, d_model=64, d_ff=64, num_layers=1, num_heads=1)
    original = transformers.T5Model(config)
    original.save_pretrained(tmp_path / "in")
    run("quantize", tmp_path / "in", "-o", tmp_path / "out", "--format", "int8-g32")
    weights = transformers.T5Model.from_pretrained(tmp_path / "out").state_dict()
    assert 0 < max(distance(weights[name], w) for name, w in original.state_dict().items()) < 0.01


def test_a_tower_and_an_ignored_layer_whose_modules_are_renamed(tmp_path):
    report = check(tmp_path, "llava", "int4-g32", "--ignore", "down_proj")
    assert report["formats"]["int4-g32"]["layers"] == 6


@pytest.mark.parametrize("fixture", ["awq", "quark-mxfp4", "modelopt-fp8-block"])
def test_a_converted_model_equals_its_expansion(tmp_path, fixture):
    for target in "compressed-tensors", "bf16":
        run("convert", FIXTURES / fixture, "-o", tmp_path / target, "--to", target)
    assert distance(loaded(tmp_path / "compressed-tensors")[1], loaded(tmp_path / "bf16")[1]) < 0.02


@pytest.mark.parametrize(
    ("fixture", "key", "dtype", "becomes"),
    [
        ("modelopt-mixed", "dtype", "float16", "bfloat16"),
        ("quark-mixed", "torch_dtype", "float32", "bfloat16"),
        ("modelopt-mxfp8", "torch_dtype", "float16", "float16"),
    ],
)
def test_converted_byte_scales_run_whatever_the_dtype(tmp_path, fixture, key, dtype, becomes):
    model = shutil.copytree(FIXTURES / fixture, tmp_path / "in")
    config = json.loads((model / "config.json").read_text())
    del config["dtype"]
    (model / "config.json").write_text(json.dumps(config | {key: dtype}))
    run("convert", model, "-o", tmp_path / "bf16", "--to", "bf16")
    report = run_json("convert", model, "-o", tmp_path / "out", "--to", "compressed-tensors")
    assert ("dtype is now bfloat16" in str(report["notes"])) == (becomes != dtype)

    converted, logits = loaded(tmp_path / "out")
    expanded, expected = loaded(tmp_path / "bf16")
    assert converted.dtype == getattr(torch, becomes)
    assert distance(logits, expected) < 0.2  # its activations are quantized too
    for name, weight in expanded.state_dict().items():
        assert distance(converted.state_dict()[name], weight) < 0.01, name

    run("convert", model, "-o", tmp_path / "vllm", "--to", "compressed-tensors", "--loader", "vllm")
    assert json.loads((tmp_path / "vllm" / "config.json").read_text())[key] == dtype


@pytest.mark.parametrize(
    ("format", "ignored"),
    [("nvfp4", []), ("mxfp8", []), ("fp8-block", []), ("uint4-g32", []), ("mxfp4", FIRST_BLOCK)],
)
def test_experts_are_refused_where_transformers_would_misread_them(tmp_path, format, ignored):
    with pytest.raises((AssertionError, RuntimeError)):
        check(tmp_path, "mixtral", format, *ignored, "--loader", "vllm", num_hidden_layers=2)
    assert run_json("inspect", tmp_path / "out", "--against", tmp_path / "in")["error"] < 0.12
    words = ["quantize", tmp_path / "in", "-o", tmp_path / "again", "--format", format, *ignored]
    assert re.search("transformers 5.27 .* --loader vllm", refusal(*words, status=USAGE))
    assert not (tmp_path / "again").exists()


@pytest.mark.parametrize(("format", "stacked"), [("fp8-channel", False), ("int4-g32", True)])
def test_float_experts_beside_quantized_ones(tmp_path, format, stacked):
    check(tmp_path, "qwen3_moe", format, *FIRST_BLOCK, stacked=stacked, num_hidden_layers=2)


def test_only_vllm_is_told_to_quantize_the_inputs_of_fp8_experts(tmp_path):
    check(tmp_path, "qwen3_moe", "fp8-tensor", "--loader", "transformers")
    [group] = quantization(tmp_path / "out")["config_groups"].values()
    assert group["input_activations"] is None

    words = ["quantize", tmp_path / "in", "-o", tmp_path / "both", "--format"]
    run(*words, "fp8-channel")
    experts, others = quantization(tmp_path / "both")["config_groups"].values()
    assert re.match(experts["targets"][0][3:], "model.layers.7.mlp.experts.0.gate_proj")
    assert experts["input_activations"].items() >= {"dynamic": True, "strategy": "token"}.items()
    assert (others["targets"], others["input_activations"]) == (["Linear"], None)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8"])
def test_a_bf16_model_loads_in_another_dtype_and_with_a_new_head(tmp_path, format):
    original = make(tmp_path / "in", "llama")
    run("quantize", tmp_path / "in", "-o", tmp_path / "out", "--format", format)
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(tmp_path / "out", dtype=torch.float32)
    states = model(TOKENS, output_hidden_states=True).hidden_states[-1]
    assert states.dtype == torch.float32
    assert distance(states.detach(), original.model(TOKENS)[0].detach()) < 0.3


@pytest.mark.parametrize("fixture", ["ct-mxfp4-gpt-oss", "mlx-gpt-oss", "mlx-moe"])
def test_experts_are_expanded_to_where_transformers_looks_for_them(tmp_path, fixture):
    run("convert", FIXTURES / fixture, "-o", tmp_path / "out", "--to", "bf16")
    model, report = auto_class(None).from_pretrained(
        tmp_path / "out", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    expected = nibblas.hf.load(FIXTURES / fixture, dtype=torch.float32)(TOKENS).logits
    assert distance(model(TOKENS).logits.detach(), expected) < 0.02


@pytest.mark.parametrize("model_type", ["llama4_text", "granitemoe"])
def test_experts_that_were_split_are_stacked_again(tmp_path, model_type):
    original = make(tmp_path / "in", model_type, intermediate_size=192)
    run("quantize", tmp_path / "in", "-o", tmp_path / "q", "--format=int8-g32", "--loader=vllm")
    run("convert", tmp_path / "q", "-o", tmp_path / "out", "--to", "bf16")
    weights = loaded(tmp_path / "out")[0].state_dict()
    assert max(distance(weights[name], w) for name, w in original.state_dict().items()) < 0.01


def test_a_quantized_router_and_embedding_are_expanded_exactly(tmp_path):
    make(tmp_path / "in", "qwen3_moe")
    run("quantize", tmp_path / "in", "-o", tmp_path / "q", "--format", "fp8-channel")
    tensors, expected = load_file(tmp_path / "q" / "model.safetensors"), {}
    for name in "model.layers.0.mlp.gate.weight", "model.embed_tokens.weight":
        scales = tensors[name].abs().amax(1, keepdim=True) / 400
        tensors |= {name: (tensors[name] / scales).to(torch.float8_e4m3fn), f"{name}_scale": scales}
        expected[name] = tensors[name].float() * scales.float()
    save_file(tensors, tmp_path / "in" / "model.safetensors")
    config = json.loads((tmp_path / "in" / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": PER_CHANNEL}
    (tmp_path / "in" / "config.json").write_text(json.dumps(config))

    run("convert", tmp_path / "in", "-o", tmp_path / "out", "--to", "compressed-tensors")
    written = load_file(tmp_path / "out" / "model.safetensors")
    weights = loaded(tmp_path / "out")[0].state_dict()
    for name, values in expected.items():
        assert torch.equal(written[name], values)
        assert torch.equal(weights[name], values.bfloat16())
