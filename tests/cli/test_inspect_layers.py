"""What `nibblas inspect` says of quantized checkpoints."""

import json
from itertools import permutations

import numpy as np
import pytest
from checkpoints import BLOCK, FIXTURES, decode, error, gaussian, llama, load, save
from cli_support import WRONG_RESULT, run, run_json
from safetensors.numpy import save_file

UP = f"{BLOCK}.mlp.up_proj"


def quantized(tmp_path, format, tensors=None):
    model = save(tmp_path / "in", tensors or llama())
    run("quantize", model, "-o", tmp_path / "out", "--format", format)
    return tmp_path / "out"


def problems(*arguments):
    report = run_json("inspect", *arguments, status=WRONG_RESULT)
    return {problem["name"]: problem["message"] for problem in report["problems"]}


@pytest.mark.parametrize("fixture", sorted(p.name for p in FIXTURES.iterdir()))
def test_real_producers_files_have_no_fault(fixture):
    report = run_json("inspect", FIXTURES / fixture)
    assert report["bytes"] == sum(tensor.nbytes for tensor in load(FIXTURES / fixture).values())
    assert fixture.startswith(report["convention"].replace("compressed-tensors", "ct")[:4])


def test_formats_shapes_and_bits_are_shown(tmp_path):
    out = quantized(tmp_path, "mxfp4")
    lines = [" ".join(line.split()) for line in run("inspect", out).stdout.splitlines()]
    assert f"1 mxfp4 256 x 128 17.4 kB 4.25 {UP}" in lines
    assert "convention compressed-tensors" in lines
    assert "mxfp4 7 layers, 163840 weights, 87.0 kB, 4.25 bits per weight" in lines
    assert f"{UP}.weight_packed" in run("inspect", out, "--tensors").stdout


def test_a_long_table_joins_layers_that_are_alike(tmp_path):
    tensors = gaussian({f"model.layers.{i}.mlp.w2.weight": (8, 32) for i in range(50)})
    text = run("inspect", quantized(tmp_path, "mxfp4", tensors)).stdout
    assert (
        " ".join(text.splitlines()[1].split())
        == "50 mxfp4 8 x 32 6.80 kB 4.25 model.layers.*.mlp.w2"
    )


@pytest.mark.parametrize(
    ("format", "value"),
    [("mxfp4", 255), ("nvfp4", np.nan), ("int4-g32", np.nan), ("fp8-channel", np.inf)],
)
def test_scales_that_are_not_finite_are_flagged(tmp_path, format, value):
    out = quantized(tmp_path, format)
    tensors = load(out)
    tensors[f"{UP}.weight_scale"][[3, -1], -1] = value
    save_file(tensors, out / "model.safetensors")
    assert problems(out) == {UP: "scales that are NaN or infinite: 2"}


@pytest.mark.parametrize("suffix", ["weight_scale", "weight_packed", "weight_zero_point"])
@pytest.mark.parametrize("is_missing", [True, False])
def test_missing_and_misshapen_tensors_are_flagged(tmp_path, suffix, is_missing):
    out = quantized(tmp_path, "uint4-g32")
    tensors = load(out)
    tensor = tensors.pop(f"{UP}.{suffix}")
    save_file(
        tensors if is_missing else tensors | {f"{UP}.{suffix}": tensor[1:]},
        out / "model.safetensors",
    )
    assert list(problems(out)) == [UP]
    assert f"problem     {UP}: " in run("inspect", out, status=WRONG_RESULT).stdout


def test_fused_projections_with_different_global_scales_are_flagged(tmp_path):
    out = quantized(tmp_path, "nvfp4")
    tensors = load(out)
    tensors[f"{UP}.weight_global_scale"] *= 1.001
    save_file(tensors, out / "model.safetensors")
    assert "engines fuse it with gate_proj" in problems(out)[UP]


def test_an_unknown_convention_is_named(tmp_path):
    model = save(tmp_path / "in", llama(), quantization_config={"quant_method": "hqq"})
    assert "hqq" in problems(model)[None]


def test_against_gives_each_error_worst_first(tmp_path):
    tensors = llama(intermediate=1201)
    tensors[f"{UP}.weight"][:, ::32] *= 8
    out = quantized(tmp_path, "int4-g32", tensors)
    layers = run_json("inspect", out, "--against", tmp_path / "in")["layers"]
    expected = {name: error(v, tensors[f"{name}.weight"]) for name, v in decode(out).items()}
    order = sorted(expected, key=expected.get, reverse=True)
    assert [layer["name"] for layer in layers[: len(order)]] == order
    for layer in layers:
        assert layer["error"] == pytest.approx(expected.get(layer["name"], 0), rel=1e-5)
    assert (
        run("inspect", out, "--against", tmp_path / "in").stdout.splitlines()[1].endswith(order[0])
    )


def test_against_another_model_flags_what_does_not_match(tmp_path):
    extra = gaussian({"model.layers.1.mlp.up_proj.weight": (8, 8)})
    other = save(tmp_path / "other", llama(intermediate=64) | extra)
    found = problems(quantized(tmp_path, "mxfp4"), "--against", other)
    assert "another shape" in found[UP]
    assert found["model.layers.1.mlp.up_proj"] == "only the original has this layer"


def stored_experts(layout, gate, up, down):
    """The tensors of a block's experts, from stacks [E, N, K]."""
    mlp, stacks = f"{BLOCK}.mlp", {"gate": gate, "up": up, "down": down}
    if layout == "each":
        tensors = {
            f"{mlp}.experts.{e}.{name}_proj.weight": stack[e]
            for name, stack in stacks.items()
            for e in range(len(stack))
        }
    elif layout == "mlx":
        tensors = {f"{mlp}.switch_mlp.{name}_proj.weight": stack for name, stack in stacks.items()}
    else:
        joined = np.concatenate([gate, up], 1)
        if layout == "gpt_oss":
            joined, down = np.stack([gate, up], 2).reshape(joined.shape).mT, down.mT
        tensors = {f"{mlp}.experts.gate_up_proj": joined, f"{mlp}.experts.down_proj": down}
    return {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "layouts",
    [
        *permutations(["each", "mlx", "joined"], 2),
        *permutations(["mlx", "gpt_oss"], 2),
    ],
    ids="-".join,
)
def test_experts_are_paired_however_they_are_stored(tmp_path, layouts):
    shapes = {"gate": (3, 48, 32), "up": (3, 48, 32), "down": (3, 32, 48)}
    gate, up, down = gaussian(shapes, np.float32).values()
    kind = "gpt_oss" if "gpt_oss" in layouts else "qwen3_moe"
    original = save(tmp_path / "a", stored_experts(layouts[1], gate, up, down), model_type=kind)
    scaled = stored_experts(layouts[0], gate * 1.25, up * 1.25, down * 1.25)
    report = run_json(
        "inspect", save(tmp_path / "b", scaled, model_type=kind), "--against", original
    )
    assert [layer["error"] for layer in report["layers"]] == pytest.approx([0.25] * len(scaled))
    assert report["notes"] == []
    fewer = stored_experts(layouts[0], gate[:2], up[:2], down[:2])
    assert len(problems(save(tmp_path / "c", fewer, model_type=kind), "--against", original)) >= 2


@pytest.mark.parametrize("fixture", sorted(p.name for p in FIXTURES.iterdir() if "mlx" in p.name))
def test_mlx_models_match_their_expansions(tmp_path, fixture):
    run("convert", FIXTURES / fixture, "-o", tmp_path / "out", "--to", "bf16")
    for one, other in permutations([FIXTURES / fixture, tmp_path / "out"]):
        report = run_json("inspect", one, "--against", other)
        assert max(layer["error"] for layer in report["layers"]) < 2**-8


def test_bench_takes_a_quantized_models_layers_and_format(tmp_path):
    report = run_json("bench", quantized(tmp_path, "int4-g32"), "--rows", 1, "--precision", "fast")
    assert "int4-g32" in json.dumps(report)
    assert "up_proj" in json.dumps(report)
