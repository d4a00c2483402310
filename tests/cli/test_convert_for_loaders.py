"""What `nibblas convert` tells transformers and vLLM, and what it refuses for their sake.

The rules restated here are checked against the loaders themselves in tests/sweep.
"""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from checkpoints import BLOCK, FIXTURES, decode, gaussian, llama, load, quantization, save
from cli_support import USAGE, refusal, run, run_json
from safetensors.numpy import save_file

CT = "compressed-tensors"


def quantized(tmp_path, tensors, format, *options, name="q", **config):
    model = save(tmp_path / f"{name}-in", tensors, **config)
    run("quantize", model, "-o", tmp_path / name, "--format", format, "--loader=nibblas", *options)
    return tmp_path / name


def mixed(tmp_path, format, other, layers):
    """A Llama in one format, but for the layers that a pattern matches."""
    model = quantized(tmp_path, llama(), format)
    second = quantized(tmp_path, llama(), other, name="other")
    tensors = {name: each for name, each in load(model).items() if not re.search(layers, name)}
    tensors |= {name: each for name, each in load(second).items() if re.search(layers, name)}
    config = json.loads((model / "config.json").read_text())
    group = quantization(second)["config_groups"]["group_0"] | {"targets": [f"re:.*({layers})"]}
    config["quantization_config"]["config_groups"]["other"] = group
    save_file(tensors, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps(config))
    return model


def convert(model, tmp_path, target, *options):
    run("convert", model, "-o", tmp_path / "out", "--to", target, *options)
    return tmp_path / "out"


def refused(model, tmp_path, target, *options):
    return refusal("convert", model, "-o", tmp_path / "no", "--to", target, *options, status=USAGE)


def test_gptq_lists_exactly_the_modules_that_transformers_must_swap(tmp_path):
    shapes = {f"model.layers.{i}.mlp.down_proj.weight": (32, 32) for i in (1, 11)}
    model = quantized(tmp_path, llama() | gaussian(shapes), "int4-g32", "--ignore=o_proj,layers.11")
    out = convert(model, tmp_path, "gptq")
    [endings] = quantization(out)["modules_in_block_to_quantize"]
    names = {name.rpartition(".")[0] for name in load(out)}
    assert {name for name in names if name.endswith(tuple(endings))} == set(decode(model))


def test_gptq_overrides_name_the_modules_that_vllm_fuses(tmp_path):
    model = mixed(tmp_path, "int4-g32", "int8-g32", "[qkv]_proj")
    assert "--loader vllm" in refused(model, tmp_path, "gptq")
    rules = quantization(convert(model, tmp_path, "gptq", "--loader=vllm"))["dynamic"]
    for module, bits in {"qkv_proj": [8], "k_proj": [8], "o_proj": []}.items():
        name = f"{BLOCK}.self_attn.{module}"
        assert [rule["bits"] for key, rule in rules.items() if re.match(key[2:], name)] == bits


def test_asymmetric_attention_in_a_symmetric_model_is_only_for_transformers(tmp_path):
    model = mixed(tmp_path, "int4-g32", "uint4-g32", "[qkv]_proj")
    assert "asymmetric gptq" in refused(model, tmp_path, "gptq", "--loader=vllm")
    assert quantization(convert(model, tmp_path, "gptq", "--loader=transformers"))["sym"] is False


def test_a_fused_set_in_two_formats_is_not_for_vllm(tmp_path):
    model = mixed(tmp_path, "int4-g32", "int8-g32", "v_proj")
    assert re.search(
        "v_proj: it is int8-g32.*k_proj", refused(model, tmp_path, "gptq", "--loader=vllm")
    )


def test_a_fused_set_under_two_global_scales_is_not_for_vllm(tmp_path):
    model = quantized(tmp_path, llama(), "nvfp4")
    name = f"{BLOCK}.mlp.up_proj.weight_global_scale"
    save_file(load(model) | {name: 2 * load(model)[name]}, model / "model.safetensors")
    assert "global scale differs" in refused(model, tmp_path, "modelopt")


@pytest.mark.parametrize(
    ("fixture", "target", "loader", "message"),
    [
        ("awq", "gptq", None, "asymmetric gptq; try awq or compressed-tensors"),
        ("gptq-uint4-act-order", "gptq", "vllm", "act-order, which vLLM 0.36 has dropped"),
        ("ct-int4-act-order", "gptq", "vllm", "act-order, which vLLM 0.36 has dropped"),
        ("ct-int4-moe", "gptq", None, "would draw them at random"),
        ("ct-int4-moe", "awq", "transformers", "would draw them at random"),
        ("ct-nvfp4-moe", CT, "transformers", "drops the global scale"),
        ("ct-int4-act-order", CT, "vllm", "--loader nibblas"),
        ("gptq-act-order-moe", "gptq", None, "--loader nibblas"),
        ("awq-moe", "gptq", None, "--loader nibblas"),
        ("ct-nvfp4", "modelopt", "transformers", "no loader for modelopt"),
        ("fp8-block-moe", "modelopt", None, "experts in fp8-block as modelopt"),
    ],
)
def test_what_a_loader_would_reject_or_misread(tmp_path, fixture, target, loader, message):
    options = ["--loader", loader] if loader else []
    assert message in refused(FIXTURES / fixture, tmp_path, target, *options)
    convert(FIXTURES / fixture, tmp_path, target, "--loader=nibblas")


@pytest.mark.parametrize("target", ["gptq", "awq", CT, "modelopt"])
def test_the_loader_that_a_refusal_names_takes_the_output(tmp_path, target):
    followed = 0
    for fixture in FIXTURES.iterdir():
        words = ["convert", fixture, "-o", tmp_path / fixture.name, "--to", target]
        done = subprocess.run([os.environ["NIBBLAS_COMMAND"], *words], capture_output=True)
        if way_out := re.search(r"(--loader \w+) writes", done.stderr.decode()):
            run(*words, *way_out[1].split())
            followed += 1
    assert followed


def test_formats_whose_inputs_engines_quantize_are_not_called_weight_only(tmp_path):
    model = quantized(tmp_path, llama(), "fp8-block")
    report = run_json("convert", model, "-o", tmp_path / "out", "--to", "modelopt")
    assert "engines will quantize activations" in report["notes"][0]["message"]
    report = run_json("quantize", tmp_path / "q-in", "-o", tmp_path / "mx", "--format", "mxfp8")
    assert "vLLM quantizes the inputs of mxfp8" in report["notes"][0]["message"]


def test_an_mlx_model_whose_values_mlx_may_have_changed_is_refused(tmp_path):
    model = shutil.copytree(FIXTURES / "mlx-moe", tmp_path / "in")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_type": "qwen3_next"}))
    assert "MLX may have changed" in refused(model, tmp_path, "bf16")


def test_a_copy_that_a_loader_cannot_read_is_written_anew(tmp_path):
    names = [
        f"{BLOCK}.mlp.experts.{i}.{kind}_proj" for i in (0, 1) for kind in ("gate", "up", "down")
    ]
    tensors = gaussian({f"{name}.weight": (64, 64) for name in names})
    model = quantized(tmp_path, tensors, "int8-channel", model_type="qwen3_moe")
    copy = convert(model, tmp_path, CT, "--loader=transformers").rename(tmp_path / "copy")
    assert quantization(copy) == quantization(model)
    out = convert(model, tmp_path, CT)
    assert quantization(out)["config_groups"]["group_0"]["weights"]["group_size"] == 64
    assert all(np.array_equal(decode(out)[name], decode(model)[name]) for name in names)


def test_a_copy_that_cannot_be_written_anew_keeps_its_way_out(tmp_path):
    assert "--loader vllm" in refused(FIXTURES / "ct-mxfp4-gpt-oss", tmp_path, CT)


def test_vllm_is_a_way_out_only_for_divisors_that_it_can_do_without(tmp_path):
    mlp = "transformer.h.0.mlp"
    tensors = gaussian({f"{mlp}.c_fc.weight": (96, 64), f"{mlp}.c_proj.weight": (64, 96)})
    model = quantized(tmp_path, tensors, "uint4-g32", model_type="gpt_bigcode")
    assert "--loader vllm" in refused(model, tmp_path, "awq")
    awq = convert(model, tmp_path, "awq", "--loader=vllm")
    divisors = {f"{mlp}.act.scales": np.full(96, 2, np.float16)}
    save_file(load(awq) | divisors, awq / "model.safetensors")
    assert "--loader nibblas" in refused(awq, tmp_path, "awq")


def test_awq_divisors_are_made_folded_or_refused(tmp_path):
    mlp = f"{BLOCK}.mlp"
    tensors = gaussian({f"{mlp}.c_fc.weight": (96, 64), f"{mlp}.c_proj.weight": (64, 96)})
    model = quantized(tmp_path, tensors, "uint4-g32", model_type="starcoder2")
    assert "--loader transformers writes" in refused(model, tmp_path, "awq")
    awq = convert(model, tmp_path, "awq", "--loader=transformers").rename(tmp_path / "awq")
    assert "--loader transformers writes" in refused(awq, tmp_path, "awq")
    assert list(load(awq)[f"{mlp}.act.scales"]) == [1] * 96
    assert f"{mlp}.act.scales" not in load(convert(awq, tmp_path, CT).rename(tmp_path / "ct"))

    divisors = np.linspace(0.3, 3, 96).astype(np.float16)
    save_file(load(awq) | {f"{mlp}.act.scales": divisors}, awq / "model.safetensors")
    assert "bf16 can fold it" in refused(awq, tmp_path, CT)
    written, values = load(convert(awq, tmp_path, "bf16")), decode(model)
    assert sorted(written) == sorted(tensors)
    expected = values[f"{mlp}.c_proj"].astype(np.float32) / divisors
    weight = written[f"{mlp}.c_proj.weight"]
    assert np.array_equal(weight, expected.astype(weight.dtype))
