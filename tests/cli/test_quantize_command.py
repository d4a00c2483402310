"""What `nibblas quantize` writes, read back with NumPy."""

import json
import re

import numpy as np
import pytest
import safetensors
from checkpoints import BLOCK, contents, decode, error, gaussian, llama, load, quantization, save
from cli_support import TROUBLE, USAGE, refusal, run, run_json

import nibblas

BOUNDS = {
    "mxfp4": 0.12,
    "nvfp4": 0.09,
    "mxfp8": 0.03,
    "fp8-tensor": 0.03,
    "fp8-channel": 0.03,
    "fp8-block": 0.03,
    "int4-g32": 0.10,
    "int4-channel": 0.13,
    "uint4-g128": 0.11,
    "int8-channel": 0.01,
    "uint8-g64": 0.01,
}
EXPERTS = f"{BLOCK}.mlp.experts"


def quantize(model, format, *options):
    out = model.parent / "out"
    report = run_json("quantize", model, "-o", out, "--format", format, *options)
    return out, {layer["name"]: layer for layer in report["layers"]}, report


def left_float(layers):
    return {
        name.removeprefix(f"{BLOCK}."): v["reason"] for name, v in layers.items() if v["reason"]
    }


def stacks(hidden=64, intermediate=32):
    return gaussian(
        {
            f"{BLOCK}.self_attn.o_proj.weight": (hidden, hidden),
            f"{BLOCK}.mlp.gate.weight": (3, hidden),
            f"{BLOCK}.mlp.shared_expert_gate.weight": (1, hidden),
            f"{EXPERTS}.gate_up_proj": (3, 2 * intermediate, hidden),
            f"{EXPERTS}.down_proj": (3, hidden, intermediate),
        }
    )


@pytest.mark.parametrize("format", BOUNDS)
def test_every_format_decodes_near_its_source_and_the_rest_is_copied(tmp_path, format):
    tensors = llama()
    tensors[f"{BLOCK}.mlp.down_proj.weight"][5] = 0
    out, layers, report = quantize(save(tmp_path / "in", tensors), format)
    decoded, written = decode(out), load(out)
    assert len(decoded) == 7
    for name, values in decoded.items():
        measured = error(values, tensors.pop(f"{name}.weight"))
        assert measured < BOUNDS[format]
        assert layers[name]["error"] == pytest.approx(measured, rel=1e-4)
    assert all(written[name].tobytes() == tensor.tobytes() for name, tensor in tensors.items())
    assert report["bytes"] == sum(tensor.nbytes for tensor in written.values())
    assert quantization(out)["ignore"] == ["lm_head"]
    assert quantization(out)["config_groups"]["group_0"]["input_activations"] is None


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("nvfp4", "f2"), ("fp8-tensor", "f4"), ("fp8-block", "f4"), ("uint4-g64", "f2")],
)
def test_a_layer_of_many_pieces_equals_the_whole_array_searched(tmp_path, format, dtype):
    name = f"{BLOCK}.mlp.down_proj"
    tensors = gaussian({f"{name}.weight": (2600, 1024)}, dtype)
    weights = tensors[f"{name}.weight"]
    weights[-1, -1] = 3
    out, layers, _ = quantize(save(tmp_path / "in", tensors), format, "--threads", 3)
    expected = nibblas.quantize(weights, format, rounding="search").dequantize()
    np.testing.assert_allclose(decode(out)[name], expected, rtol=1e-6)
    assert layers[name]["error"] == pytest.approx(error(expected, weights), rel=0.03)


def test_fused_projections_share_a_global_scale(tmp_path):
    tensors = llama()
    written = load(quantize(save(tmp_path / "in", tensors), "nvfp4")[0])
    for group in ["q", "k", "v"], ["gate", "up"], ["o"], ["down"]:
        names = [n for n in tensors if n.endswith(tuple(f".{p}_proj.weight" for p in group))]
        largest = max(float(abs(tensors[name]).max()) for name in names)
        [shared] = {float(written[f"{name}_global_scale"][0]) for name in names}
        assert shared == pytest.approx(448 * 6 / largest, rel=1e-6)


@pytest.mark.parametrize(
    ("model_type", "transposed"),
    [("qwen3_moe", False), ("llama4_text", True), ("qwen3_vl_moe", True)],
)
def test_stacked_experts_are_split_along_the_right_axes(tmp_path, model_type, transposed):
    tensors = stacks()
    stored = {
        n: t.swapaxes(1, 2).copy() if transposed and t.ndim == 3 else t for n, t in tensors.items()
    }
    model = save(tmp_path / "in", stored, model_type=model_type, hidden_size=64)
    out, layers, _ = quantize(model, "nvfp4", "--loader", "vllm")
    decoded, written = decode(out), load(out)
    for e in range(3):
        gate, up = np.split(tensors[f"{EXPERTS}.gate_up_proj"][e], 2)
        for own, source in {
            "gate": gate,
            "up": up,
            "down": tensors[f"{EXPERTS}.down_proj"][e],
        }.items():
            assert error(decoded[f"{EXPERTS}.{e}.{own}_proj"], source) < 0.1
        scales = [
            written[f"{EXPERTS}.{e}.{own}_proj.weight_global_scale"] for own in ("gate", "up")
        ]
        assert scales[0] == scales[1]
    assert left_float(layers) == {"mlp.gate": "a router", "mlp.shared_expert_gate": "a router"}
    assert run_json("inspect", out, "--against", model)["error"] < 0.1


def test_gpt_oss_stacks_of_several_pieces_keep_their_own_convention(tmp_path):
    shapes = {f"{EXPERTS}.gate_up_proj": (2, 1056, 1088), f"{EXPERTS}.down_proj": (2, 544, 1056)}
    tensors = gaussian(shapes)
    out = quantize(save(tmp_path / "in", tensors, model_type="gpt_oss"), "mxfp4")[0]
    assert quantization(out)["quant_method"] == "mxfp4"
    written = load(out)
    for name, stack in tensors.items():
        expected = nibblas.quantize(stack.swapaxes(1, 2).copy(), "mxfp4", rounding="search")
        assert written[f"{name}_blocks"].shape == (*expected.scales.shape, 16)
        assert written[f"{name}_blocks"].tobytes() == expected.codes.tobytes()
        np.testing.assert_array_equal(written[f"{name}_scales"], expected.scales)


@pytest.mark.parametrize(
    ("model_type", "way_out"),
    [("gpt_oss", "--format mxfp4"), ("qwen3_vl_moe", "--loader vllm"), ("unheard_of", "no loader")],
)
def test_stacks_that_loaders_cannot_read_stay_float_with_a_note(tmp_path, model_type, way_out):
    tensors = stacks()
    out, layers, report = quantize(
        save(tmp_path / "in", tensors, model_type=model_type), "int4-g32"
    )
    assert way_out in report["notes"][0]["message"]
    name = f"{EXPERTS}.gate_up_proj"
    assert "stacked experts" in layers[name]["reason"]
    assert load(out)[name].tobytes() == tensors[name].tobytes()
    ignored = quantization(out)["ignore"]
    [pattern] = (entry[3:] for entry in ignored if entry.startswith("re:"))
    assert EXPERTS in ignored
    assert re.match(pattern, f"{EXPERTS}.0.gate_proj")


def test_float_experts_of_a_prediction_head_are_no_obstacle(tmp_path):
    tensors = stacks() | gaussian({"mtp.layers.0.mlp.experts.0.down_proj.weight": (64, 32)})
    out = quantize(save(tmp_path / "in", tensors, model_type="qwen3_next"), "mxfp4")[0]
    assert len(decode(out)) == 10


def test_a_shape_that_no_format_fits_stays_float_and_is_listed(tmp_path):
    model = save(tmp_path / "in", llama(intermediate=97))
    out, layers, _ = quantize(model, "int4-g64")
    name = f"{BLOCK}.mlp.down_proj"
    assert layers[name]["reason"] == "97 inputs are not a multiple of 64"
    assert quantization(out)["ignore"] == ["lm_head", name]
    assert name not in decode(out)
    text = run("quantize", model, "-o", out, "--format", "int4-g64", "--force").stdout
    assert f"{name}  (97 inputs are not a multiple of 64)" in text


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("down_proj", ["down"]),
        (f"{BLOCK}.self_attn.o_proj.weight,mlp", ["down", "gate", "o", "up"]),
        ("o_proj, down_proj,", ["down", "o"]),
        ("*.k_proj", ["k", "q", "v"]),
        (r"re:.*layers\.\d{1,2}\.(?:mlp).*?up_proj$", ["gate", "up"]),
        ("proj", []),
    ],
)
def test_ignoring_a_projection_takes_those_fused_with_it(tmp_path, pattern, expected):
    out, _, report = quantize(save(tmp_path / "in", llama()), "mxfp4", "--ignore", pattern)
    ignored = quantization(out)["ignore"][1:]
    assert sorted(name.split(".")[-1].removesuffix("_proj") for name in ignored) == expected
    assert len(decode(out)) == 7 - len(expected)
    assert [note["name"] for note in report["notes"]] == ([] if expected else [pattern])


def test_conv1d_is_refused_but_a_linear_layer_of_its_name_is_not(tmp_path):
    tensors = gaussian({"transformer.h.0.attn.c_proj.weight": (64, 64), "wte.weight": (8, 64)})
    arguments = ["-o", tmp_path / "out", "--format", "mxfp4"]
    for model_type, reason in ("gpt2", "Conv1D"), ("unheard_of", "not known as a linear layer"):
        model = save(tmp_path / model_type, tensors, model_type=model_type)
        assert reason in refusal("quantize", model, *arguments, status=USAGE)
    run("quantize", save(tmp_path / "in", tensors, model_type="gpt_bigcode"), *arguments)
    assert list(decode(tmp_path / "out")) == ["transformer.h.0.attn.c_proj"]


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8-tensor", "fp8-block", "uint4-g32"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_weights_that_are_not_finite_are_an_error(tmp_path, format, value):
    tensors = llama(dtype=np.float16)
    tensors[f"{BLOCK}.mlp.up_proj.weight"][200, 77] = value
    model = save(tmp_path / "in", tensors)
    message = refusal("quantize", model, "-o", tmp_path / "out", "--format", format, status=TROUBLE)
    assert f"{BLOCK}.mlp.up_proj: the weights hold NaN or infinity" in message
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "int3"], "int3"),
        (["--format", "bf16"], "no quantized format like bf16"),
        (["--format", "uint4-g64-offset"], "no quantized format like"),
        (["--format", "nvfp4", "--rounding", "floor"], "for mxfp4 and mxfp8"),
        (["--format", "nvfp4", "--ignore", "re:("], "regular expression"),
        (["--format", "nvfp4", "--shard-size", "5 cows"], "5 cows"),
        (["--format", "nvfp4", "--to", "awq"], "does not take"),
        ([], "needs one --format"),
    ],
)
def test_bad_requests_are_named(tmp_path, options, message):
    model = save(tmp_path / "in", llama())
    assert message in refusal("quantize", model, "-o", tmp_path / "out", *options, status=USAGE)


def test_a_quantized_input_is_refused(tmp_path):
    out = quantize(save(tmp_path / "in", llama()), "mxfp4")[0]
    message = refusal("quantize", out, "-o", tmp_path / "again", "--format", "nvfp4", status=USAGE)
    assert "already quantized" in message


def test_one_shard_of_a_model_is_refused(tmp_path):
    model = save(tmp_path / "in", llama())
    shard = (model / "model.safetensors").rename(model / "model-00001-of-00002.safetensors")
    words = ["-o", tmp_path / "out", "--format", "nvfp4"]
    assert "only one shard" in refusal("quantize", shard, *words, status=USAGE)
    shard.rename(model / "model-00001-of-00001.safetensors")
    run("quantize", model, *words)


def test_shards_are_valid_and_indexed(tmp_path):
    odd = 'a"\\\n\x1bé'
    tensors = llama() | {odd: np.arange(3, dtype=np.uint8), "empty": np.ones((0, 2), np.int64)}
    out = quantize(save(tmp_path / "in", tensors), "int4-g32", "--shard-size", "30kB")[0]
    index = json.loads((out / "model.safetensors.index.json").read_text())
    found = {
        name: file.name
        for file in out.glob("*.safetensors")
        for name, _ in safetensors.deserialize(file.read_bytes())
    }
    assert found == index["weight_map"]
    assert len(set(found.values())) > 2
    assert list(load(out)[odd]) == [0, 1, 2]


def test_side_files_are_copied_but_not_stale_or_private_ones(tmp_path):
    model = save(tmp_path / "in", llama())
    config = '\ufeff{"model_type": "llama", "limit": [0.0, Infinity], "eps": 1e-05, "who": "é/"}'
    (model / "config.json").write_text(config)
    (model / "additional_chat_templates").mkdir()
    kept = ["tokenizer.json", "tokenizer.model", "chat_template.jinja", "modeling_x.py", "LICENSE"]
    kept.append("additional_chat_templates/tools.jinja")
    for name in [*kept, "pytorch_model.bin", "pytorch_model.bin.index.json", ".env"]:
        (model / name).write_text(name)
    (tmp_path / "blobs").mkdir()
    for name, target in {"merges.txt": "blobs/12ab", "notes.txt": "private"}.items():
        (tmp_path / target).write_text(name)
        (model / name).symlink_to(f"../{target}")

    before = contents(model)
    out, _, report = quantize(model, "mxfp4")
    written = contents(out)
    assert contents(model) == before
    del written["model.safetensors"], written["additional_chat_templates"]
    new_config = json.loads(written.pop("config.json"))
    assert written == {name: name.encode() for name in [*kept, "merges.txt"]}
    assert not (out / "merges.txt").is_symlink()
    assert new_config == json.loads(config[1:]) | {"quantization_config": quantization(out)}
    assert [note["name"] for note in report["notes"]] == ["notes.txt"]


@pytest.mark.parametrize(
    ("config", "loader", "other"),
    [
        ({"model_type": "zamba2"}, "vLLM", "transformers"),
        (
            {"model_type": "dpt", "backbone_config": {"model_type": "dinov2"}},
            "transformers",
            "vllm",
        ),
    ],
)
def test_a_model_that_one_loader_cannot_load_is_written_only_for_the_other(
    tmp_path, config, loader, other
):
    model = save(tmp_path / "in", llama(), **config)
    words = ["quantize", model, "-o", tmp_path / "out", "--format", "mxfp4"]
    assert re.search(f"{loader} .* cannot load .* --loader {other}", refusal(*words, status=USAGE))
    run(*words, "--loader", other)


@pytest.mark.parametrize(("architecture", "is_fused"), [("OlmoHybrid", True), ("Llama", False)])
def test_a_gate_is_fused_with_attention_only_in_some_models(tmp_path, architecture, is_fused):
    gate = f"{BLOCK}.self_attn.g_proj"
    tensors = llama() | gaussian({f"{gate}.weight": (128, 128)})
    model = save(tmp_path / "in", tensors, architectures=[f"{architecture}ForCausalLM"])
    written = load(quantize(model, "nvfp4")[0])
    shared = written[f"{BLOCK}.self_attn.q_proj.weight_global_scale"]
    assert (written.get(f"{gate}.weight_global_scale") == shared) == is_fused


def test_a_layer_beside_a_tensor_of_unknown_use_stays_float(tmp_path):
    tensors = llama() | gaussian({f"{BLOCK}.mlp.down_proj.input_max": (1,)})
    out, layers, _ = quantize(save(tmp_path / "in", tensors), "int4-g32")
    assert list(left_float(layers)) == ["lm_head", "model.embed_tokens", "mlp.down_proj"]
    assert run_json("inspect", out)["problems"] == []


@pytest.mark.parametrize(
    ("format", "stored"), [("int8-channel", "int8-g32"), ("fp8-tensor", "fp8-channel")]
)
def test_experts_repeat_their_scales_where_vllm_wants_more(tmp_path, format, stored):
    model = save(tmp_path / "in", stacks(), model_type="qwen3_moe")
    out, layers, _ = quantize(model, format)
    assert layers[f"{EXPERTS}.0.up_proj"]["format"] == stored
    assert layers[f"{BLOCK}.self_attn.o_proj"]["format"] == format
    run("quantize", model, "-o", tmp_path / "plain", "--format", format, "--loader", "transformers")
    for name, values in decode(tmp_path / "plain").items():
        assert np.array_equal(nibblas.open_checkpoint(out)[name].dequantize(), values)


def test_a_tied_head_of_another_name_is_ignored(tmp_path):
    tensors = gaussian({"model.decoder.layers.0.fc1.weight": (8, 32)})
    out = quantize(save(tmp_path / "in", tensors, model_type="whisper"), "mxfp4")[0]
    [pattern] = (entry[3:] for entry in quantization(out)["ignore"] if entry.startswith("re:"))
    assert re.match(pattern, "proj_out")
    assert not re.match(pattern, "model.decoder.layers.0.fc1")


def test_floats_stay_ignored_without_their_prefix_and_take_nothing_with_them(tmp_path):
    floats = ["pooler.dense", "pooler.output.dense", "visual_head.dense"]
    quantized = "encoder.layer.0.output.dense"
    tensors = gaussian({f"bert.{name}.weight": (8, 32) for name in [*floats, quantized]})
    out = quantize(save(tmp_path / "in", tensors, model_type="bert"), "mxfp4")[0]
    pattern = "|".join(entry[3:] for entry in quantization(out)["ignore"] if entry[:3] == "re:")
    assert [name for name in [*floats, quantized] if re.match(pattern, name)] == floats
