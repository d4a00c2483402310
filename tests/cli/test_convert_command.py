"""`nibblas convert`, on checkpoints that real producers wrote."""

import json

import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    BLOCK,
    E2M1,
    FIXTURES,
    decode,
    fields,
    gaussian,
    llama,
    load,
    quantization,
    save,
)
from cli_support import USAGE, refusal, run, run_json
from safetensors.numpy import save_file

CT = "compressed-tensors"
ATTENTION = f"{BLOCK}.self_attn"


def convert(model, tmp_path, *targets):
    for step, target in enumerate(targets):
        source, model = model, tmp_path / f"{step}-{target}"
        run("convert", source, "-o", model, "--to", target, "--loader", "nibblas")
    return model


def quantized(tmp_path, tensors, format):
    run("quantize", save(tmp_path / "in", tensors), "-o", tmp_path / "q", "--format", format)
    return tmp_path / "q"


@pytest.mark.parametrize(
    ("fixture", "targets"),
    [
        ("awq", [CT, "gptq", "awq"]),
        ("awq-moe", ["gptq", CT, "awq"]),
        ("ct-int4", ["gptq", CT]),
        ("ct-int4-act-order", ["gptq", CT]),
        ("ct-uint4", ["awq", CT]),
        ("ct-fp8", ["modelopt", CT]),
        ("ct-nvfp4", ["modelopt", CT]),
        ("ct-mxfp8", ["modelopt", CT]),
        ("ct-mixed", [CT]),
        ("modelopt-nvfp4", [CT, "modelopt"]),
        ("modelopt-nvfp4-moe", [CT, "modelopt"]),
        ("modelopt-fp8-block", [CT, "modelopt"]),
        ("modelopt-fp8-channel", [CT, "modelopt"]),
        ("modelopt-mixed", [CT, "modelopt"]),
    ],
)
def test_a_round_trip_gives_the_producers_tensors(tmp_path, fixture, targets):
    original, out = load(FIXTURES / fixture), convert(FIXTURES / fixture, tmp_path, *targets)
    written = load(out)
    assert written.keys() == original.keys()
    for name, tensor in original.items():
        ulp = 2**-23 if name.endswith(("global_scale", "scale_2", "input_scale")) else 0
        assert written[name].shape == tensor.shape
        np.testing.assert_allclose(written[name].astype(float), tensor.astype(float), ulp, 0, name)
    if targets[-1] == "modelopt":
        ours, theirs = (
            json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
            for folder in (out, FIXTURES / fixture)
        )
        for key in "quant_algo", "kv_cache_quant_algo", "group_size", "quantized_layers":
            assert ours.get(key) == theirs.get(key)
    else:
        assert not (out / "hf_quant_config.json").exists()
        assert not (out / "quantize_config.json").exists()


@pytest.mark.parametrize(
    "fixture", sorted(p.name for p in FIXTURES.glob("gptq*") if p.name != "gptq-v2-uint8")
)
def test_gptq_keeps_its_values_in_compressed_tensors_and_back(tmp_path, fixture):
    back = () if fixture == "gptq-planar" else ("gptq",)  # its 5 and 6 bits are only read
    for out in convert(FIXTURES / fixture, tmp_path, CT, *back), tmp_path / f"0-{CT}":
        assert run_json("inspect", out, "--against", FIXTURES / fixture)["error"] == 0


def test_activation_and_kv_scales_take_the_targets_names_and_sense(tmp_path):
    original = load(FIXTURES / "modelopt-nvfp4")
    out = convert(FIXTURES / "modelopt-nvfp4", tmp_path, CT)
    written, config = load(out), quantization(out)
    assert written[f"{ATTENTION}.v_scale"] == original[f"{ATTENTION}.v_proj.v_scale"]
    divisor = written[f"{ATTENTION}.q_proj.input_global_scale"]
    assert divisor == 1 / original[f"{ATTENTION}.q_proj.input_scale"]
    assert config["config_groups"]["group_0"]["input_activations"]["dynamic"] == "local"
    assert config["kv_cache_scheme"]["num_bits"] == 8


@pytest.mark.parametrize("target", ["gptq", "awq"])
def test_a_layer_of_many_pieces_lands_in_its_columns(tmp_path, target):
    name = f"{BLOCK}.mlp.down_proj"
    model = quantized(tmp_path, gaussian({f"{name}.weight": (8200, 2048)}, "f2"), "uint4-g128")
    source, written = load(model), load(convert(model, tmp_path, target))
    codes = fields(source[f"{name}.weight_packed"], 4)
    if target == "gptq":
        assert np.array_equal(written[f"{name}.qweight"].T, source[f"{name}.weight_packed"])
        assert np.array_equal(written[f"{name}.qzeros"].T, source[f"{name}.weight_zero_point"])
    else:
        order = fields(written[f"{name}.qweight"], 4).reshape(2048, -1, 8)
        assert np.array_equal(order[..., [0, 4, 1, 5, 2, 6, 3, 7]].reshape(2048, -1).T, codes)
    assert np.array_equal(written[f"{name}.scales"].T, source[f"{name}.weight_scale"])


@pytest.mark.parametrize(
    ("fixture", "target", "message"),
    [
        ("ct-nvfp4-moe", "gptq", "gptq"),
        ("ct-int4-act-order", "awq", "act-order"),
        ("gptq-uint4-act-order", CT, "--loader nibblas"),
        ("modelopt-nvfp4-moe", CT, "drops the global scale of experts"),
        ("awq-moe", CT, "drops the zero points of experts"),
        ("gptq-v2-uint8", CT, "96 inputs, which is not a multiple of 64"),
        ("awq", "modelopt", "uint4"),
        ("ct-fp8", "awq", "cannot be carried"),
        ("mlx-moe", CT, "lm_head"),
        ("gpt-oss", CT, "stacked experts"),
        ("float-llama", "awq", "not quantized"),
        ("awq", "gguf", 'unknown target "gguf"'),
    ],
)
def test_what_a_target_cannot_hold_is_refused(tmp_path, fixture, target, message):
    words = ["convert", FIXTURES / fixture, "-o", tmp_path / "out", "--to", target]
    assert message in refusal(*words, status=USAGE)
    assert not any(tmp_path.iterdir())


def test_a_scale_that_f16_would_round_is_refused(tmp_path):
    tensors = llama()
    tensors[f"{ATTENTION}.o_proj.weight"] *= 1e-5
    model = quantized(tmp_path, tensors, "int4-g32")
    words = ["convert", model, "-o", tmp_path / "out", "--to", "gptq"]
    assert f"{ATTENTION}.o_proj" in refusal(*words, status=USAGE)
    assert not (tmp_path / "out").exists()


def test_a_kv_scale_is_not_dropped(tmp_path):
    model = quantized(tmp_path, llama(), "int4-g32")
    save_file(load(model) | {f"{ATTENTION}.k_scale": np.ones(1, "f4")}, model / "model.safetensors")
    words = ["convert", model, "-o", tmp_path / "out", "--to", "gptq"]
    assert f"{ATTENTION}.k_scale" in refusal(*words, status=USAGE)


@pytest.mark.parametrize("fixture", ["ct-uint4", "ct-fp8", "ct-mxfp4", "ct-fp8-block"])
def test_bf16_is_the_decoded_values_rounded_once(tmp_path, fixture):
    out = convert(FIXTURES / fixture, tmp_path, "bf16")
    written = load(out)
    for name, values in decode(FIXTURES / fixture).items():
        assert np.array_equal(written[f"{name}.weight"], values.astype(ml_dtypes.bfloat16))
    assert all(name.endswith((".weight", ".bias")) for name in written)
    assert "quantization_config" not in json.loads((out / "config.json").read_text())


def test_gpt_oss_expands_with_its_inputs_first(tmp_path):
    original = load(FIXTURES / "gpt-oss")
    written = load(convert(FIXTURES / "gpt-oss", tmp_path, "bf16"))
    for name in f"{BLOCK}.mlp.experts.gate_up_proj", f"{BLOCK}.mlp.experts.down_proj":
        blocks, scales = original[f"{name}_blocks"], original[f"{name}_scales"]
        values = E2M1[fields(blocks.reshape(-1, 16), 4)] * 2 ** (scales.reshape(-1, 1) - 127.0)
        expected = values.reshape(*blocks.shape[:2], -1).swapaxes(1, 2)
        assert np.array_equal(written[name].astype(float), expected)
        assert np.array_equal(written[f"{name}_bias"], original[f"{name}_bias"])
