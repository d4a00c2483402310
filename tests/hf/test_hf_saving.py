"""`save_pretrained` writes a standard checkpoint with the model's very values."""

import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_conventions import AWQ, FP8, GPT_OSS, GPTQ, INT4, MLX
from tiny_models import PROJECTION, formats_of, logits_error, published, quantized, write
from transformers.models.granitemoe import modeling_granitemoe

import nibblas

WIDE = {"hidden_size": 128, "intermediate_size": 128}
LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 32, "head_dim": 16}
STACKS = r"experts\.(gate_up|down)_proj$"


def saved(model, folder, warning=None, **options):
    """Save a model, and return the checkpoint's convention."""
    expecting = pytest.warns(match=warning) if warning else warnings.catch_warnings(action="error")
    with expecting:
        model.save_pretrained(folder, **options)
    report = nibblas.inspect_checkpoint(folder)
    assert not report.problems
    again = nibblas.hf.load(folder)
    assert logits_error(again, model) < (1e-3 if warning == "as floats" else 1e-4)
    changes = formats_of(again).items() ^ formats_of(model).items()
    assert warning == "as floats" or {format for _, format in changes} <= {"bf16"}
    return report.convention


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        *(("llama", f, {}) for f in ("int4-g32", "uint4-g64", "nvfp4", "mxfp8", "fp8-block")),
        ("qwen2", "int4-g32", {"formats": {"down_proj": "int8-g32", "o_proj": None}}),
        ("llama", "int8-g32", {"head_format": "int8-g32"}),
        ("mixtral", "int4-g32", {}),
        ("qwen3_moe", "fp8-channel", {"formats": {"experts": "int4-g32"}}),
        ("gpt_oss", None, {}),
    ],
    ids=str,
)
def test_transformers_alone_loads_it(kind, format, options, tmp_path):
    model = nibblas.hf.load(write(tmp_path / "in", *published(kind, **WIDE)), format, **options)
    convention = saved(model, tmp_path / "out", max_shard_size="200KB")
    assert convention == ("compressed-tensors" if format else "float")
    pytest.importorskip("compressed_tensors")
    with warnings.catch_warnings(action="ignore"):
        plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert logits_error(model, plain) < 0.05
    found = plain.state_dict()  # which compressed-tensors has rounded to its scales' dtype
    for name, weight in model.dequantize().state_dict().items():
        torch.testing.assert_close(found[name].float(), weight, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("case", "convention", "warning"),
    [
        (("llama", GPTQ), "gptq", None),
        (("llama", MLX, PROJECTION + "|embed_tokens"), "mlx", None),
        (("gpt_oss", GPT_OSS, STACKS), "gpt-oss", None),
        (("mixtral", GPTQ), "gptq", "wrong values"),
        (("deepseek_v3", FP8), "compressed-tensors", "wrong values"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else None,
)
def test_a_quantized_checkpoint_is_saved_over_itself(case, convention, warning, tmp_path):
    config, tensors, expected = quantized(*case)
    model = nibblas.hf.load(write(tmp_path, config, tensors))
    assert saved(model, tmp_path, warning) == convention
    assert logits_error(model, expected) < 1e-3


NEEDS_GRANITE_EXPERTS = pytest.mark.skipif(
    hasattr(modeling_granitemoe, "GraniteMoeParallelExperts"),
    reason="this transformers has a class for Granite's experts that nibblas refuses to quantize",
)


@pytest.mark.parametrize(
    ("kind", "changes", "format", "warning"),
    [
        ("gpt2", {}, "int4-g32", None),
        ("llama4_text", LLAMA4, "int4-g32", None),
        ("gpt_oss", {}, "int8-g32", "wrong values"),
        pytest.param("granitemoe", {}, "int4-g32", "wrong values", marks=NEEDS_GRANITE_EXPERTS),
        ("qwen3_moe", {}, "nvfp4", "wrong values"),
        ("gpt2", {}, "mxfp4", "as floats"),
        ("mixtral", {}, "q4_k", "as floats"),
        ("hrm_text", {"head_dim": 16}, "int8-g32", "as floats"),
    ],
    ids=str,
)
def test_what_no_other_loader_takes_keeps_its_values(kind, changes, format, warning, tmp_path):
    model = nibblas.hf.load(write(tmp_path / "in", *published(kind, **changes)), format)
    saved(model, tmp_path / "out", warning)


def test_awq_keeps_the_scales_of_an_activation(tmp_path):
    config, tensors, _ = quantized("falcon", AWQ)
    tensors["transformer.h.0.mlp.act.scales"] = torch.linspace(0.25, 4, 96).half()
    assert saved(nibblas.hf.load(write(tmp_path, config, tensors)), tmp_path / "out") == "awq"


def test_floats_are_stored_in_the_narrowest_dtype_that_holds_them_all(tmp_path):
    model = nibblas.hf.load(write(tmp_path, *published("qwen2")), "int4-g32")
    for dtype in torch.bfloat16, torch.float32:
        saved(model, tmp_path / "out")
        tensors = load_file(tmp_path / "out/model.safetensors")
        assert {t.dtype for name, t in tensors.items() if name.endswith((".weight", ".bias"))} == {
            dtype
        }
        model.model.norm.weight[0] = 1 + 2**-20


@pytest.mark.parametrize("kind", ["llama", "qwen2"], ids=["tied", "untied"])
@pytest.mark.parametrize("size", [150, 170])
def test_resized_embeddings(kind, size, tmp_path):
    config, tensors, expected = quantized(kind, INT4)
    model = nibblas.hf.load(write(tmp_path / "in", config, tensors))
    for each in model, expected:
        torch.manual_seed(0)
        each.resize_token_embeddings(size)
    prompt = torch.tensor([[1, size - 1, 7]])
    assert logits_error(model, expected, prompt) < 1e-3
    assert model.num_parameters() == expected.num_parameters()
    model.save_pretrained(tmp_path / "out")
    assert logits_error(nibblas.hf.load(tmp_path / "out"), model, prompt) < 1e-3


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(("kind", "is_nested"), [("nf4", True), ("fp4", False)])
def test_bitsandbytes_checkpoints_are_read_and_written(kind, is_nested, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    load = transformers.AutoModelForCausalLM.from_pretrained
    options = {"dtype": torch.float32, "device_map": "cpu"}

    def expanded(folder):
        """A float model with the values that bitsandbytes finds in a checkpoint."""
        floats = load(tmp_path / "float", **options)
        for name, weight in load(folder, **options).named_parameters():
            if state := getattr(weight, "quant_state", None):
                weight = bitsandbytes.functional.dequantize_4bit(weight.data, state)
            floats.get_parameter(name).data = weight.detach().float()
        return floats

    write(tmp_path / "float", *published("qwen2", **WIDE))
    theirs = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested
    )
    load(tmp_path / "float", quantization_config=theirs, **options).save_pretrained(tmp_path / "in")
    model = load(tmp_path / "in", quantization_config=nibblas.hf.NibblasConfig(), **options)
    assert kind in model.model.layers[0].mlp.up_proj.weight.format
    assert logits_error(model, expanded(tmp_path / "in")) < 1e-3
    assert saved(model, tmp_path / "out") == "bitsandbytes"
    assert logits_error(model, expanded(tmp_path / "out")) < 1e-3
