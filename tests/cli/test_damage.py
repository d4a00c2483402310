"""Damage shows in `inspect`, and `quantize` and `convert` do not pass it on."""

import ml_dtypes
import numpy as np
import pytest
from checkpoints import BLOCK, decode, error, gaussian, llama, load, save
from cli_support import TROUBLE, WRONG_RESULT, assemble, refusal, run, run_json
from safetensors.numpy import save_file

UP = f"{BLOCK}.mlp.up_proj"
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
EXPERTS = f"{BLOCK}.mlp.experts"


def quantized(tmp_path, format, tensors=None, **config):
    model = save(tmp_path / "in", tensors or llama(), **config)
    run("quantize", model, "-o", tmp_path / "out", "--format", format)
    return model, tmp_path / "out", load(tmp_path / "out")


def problems(folder, tensors, *options):
    save_file(tensors, folder / "model.safetensors")
    report = run_json("inspect", folder, *options, status=WRONG_RESULT)
    return {problem["name"]: problem["message"] for problem in report["problems"]}


FLOATS = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


@pytest.mark.parametrize("name", ["table", "attn.mask"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_count_is_numpys_in_every_dtype(tmp_path, dtype, name):
    size = np.dtype(FLOATS[dtype]).itemsize
    values = np.frombuffer(np.random.default_rng(0).bytes(5003 * size), FLOATS[dtype]).copy()
    values[[0, 1, -1]] = np.inf, -np.inf, np.nan
    entry = {"dtype": dtype, "shape": [values.size], "data_offsets": [0, values.nbytes]}
    (tmp_path / "model.safetensors").write_bytes(assemble({name: entry}, values.tobytes()))
    with np.errstate(invalid="ignore"):
        count = (np.isnan(values) if "mask" in name else ~np.isfinite(values)).sum()
    assert run_json("inspect", tmp_path, status=WRONG_RESULT)["problems"] == [
        {"name": name, "message": f"values that are NaN or infinite: {count}"}
    ]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", [NORM, EMBEDDING, f"{BLOCK}.self_attn.q_proj.bias"])
def test_a_float_that_is_not_finite_is_flagged_and_never_copied(tmp_path, name, value):
    model, out, tensors = quantized(tmp_path, "int4-g32")
    tensors[name].flat[-1] = value
    assert list(problems(out, tensors, "--against", model)) == [name]
    save_file(llama() | {name: tensors[name]}, model / "model.safetensors")
    for words in ["quantize", model, "--format", "mxfp4"], ["convert", out, "--to", "bf16"]:
        message = refusal(*words, "-o", tmp_path / "new", status=TROUBLE)
        assert f"{name}: it holds NaN or infinity" in message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_masks_and_bounds_may_be_infinite(tmp_path):
    infinite = {
        f"{BLOCK}.attn.causal_mask": np.triu(np.full((4, 4), -np.inf, np.float32), 1),
        f"{BLOCK}.attn.masked_bias": np.array(-np.inf, np.float16),
        "model.audio_tower.ffw.input_max": np.array(np.inf, np.float32),
    }
    model, out, tensors = quantized(tmp_path, "mxfp4", llama() | infinite)
    assert all(np.array_equal(tensors[name], infinite[name]) for name in infinite)
    layers = run_json("inspect", out, "--against", model)["layers"]
    assert [layer["error"] for layer in layers if "mask" in layer["name"]] == [None]


@pytest.mark.parametrize("format", ["fp8-channel", "fp8-block", "mxfp8"])
def test_an_fp8_code_that_is_nan_is_flagged_and_never_converted(tmp_path, format):
    _, out, tensors = quantized(tmp_path, format)
    tensors[f"{UP}.weight"].view(np.uint8)[[0, -1], -1] = 0x7F, 0xFF
    assert problems(out, tensors) == {UP: "codes that are NaN: 2"}
    for target in "bf16", "compressed-tensors", "modelopt":
        words = ["convert", out, "-o", tmp_path / "new", "--to", target, "--loader", "nibblas"]
        assert f"{UP}.weight: it holds NaN" in refusal(*words, status=TROUBLE)


@pytest.mark.parametrize("target", ["bf16", "compressed-tensors"])
def test_an_exponent_that_is_nan_is_never_converted(tmp_path, target):
    _, out, tensors = quantized(tmp_path, "mxfp4")
    tensors[f"{UP}.weight_scale"][3, 1] = 255
    save_file(tensors, out / "model.safetensors")
    assert UP in refusal("convert", out, "-o", tmp_path / "new", "--to", target, status=TROUBLE)


@pytest.mark.parametrize("loader", [[], ["--loader=nibblas"]])
@pytest.mark.parametrize("target", ["compressed-tensors", "modelopt", "bf16"])
def test_a_global_scale_that_divides_by_zero_is_never_converted(tmp_path, target, loader):
    _, out, tensors = quantized(tmp_path, "nvfp4")
    tensors[f"{BLOCK}.mlp.down_proj.weight_global_scale"][:] = 0
    save_file(tensors, out / "model.safetensors")
    words = ["convert", out, "-o", tmp_path / "new", "--to", target, *loader]
    assert "mlp.down_proj" in refusal(*words, status=TROUBLE)


def test_missing_extra_and_reshaped_tensors_are_flagged(tmp_path):
    model, out, tensors = quantized(tmp_path, "mxfp4", tie_word_embeddings=False)
    bias = f"{BLOCK}.self_attn.q_proj.bias"
    del tensors[bias], tensors["lm_head.weight"]
    tensors[NORM] = tensors[NORM][:64]
    tensors |= gaussian({f"{UP}.bias": (256,), "model.other.weight": (4, 4)})
    assert problems(out, tensors, "--against", model) == {
        bias: "only the original has this tensor",
        "lm_head": "only the original has this layer",
        NORM: "the original has another shape: 128",
        f"{UP}.bias": "the original has no such tensor",
        "model.other": "the original has no such layer",
    }


def test_what_quantizers_add_and_drop_is_no_problem(tmp_path):
    buffer = f"{BLOCK}.self_attn.rotary_emb.inv_freq"
    original = llama() | gaussian({buffer: (16,)})
    model, out, tensors = quantized(tmp_path, "fp8-channel", original, tie_word_embeddings=True)
    del tensors[buffer], tensors["lm_head.weight"]
    tensors[f"{UP}.bias"] = np.zeros(256, np.float16)
    tensors[f"{UP}.input_scale"] = np.ones(1, np.float32)
    tensors[NORM] *= 2
    save_file(tensors, out / "model.safetensors")
    assert run_json("inspect", out, "--against", model)["notes"] == [
        {"name": NORM, "message": "its values differ from the original's"}
    ]


@pytest.mark.parametrize("is_stacked", [True, False])
def test_a_missing_expert_is_flagged(tmp_path, is_stacked):
    names = [f"{EXPERTS}.{{}}.{kind}_proj" for kind in ("gate", "up", "down")]
    shapes = {f"{name.format(i)}.weight": (32, 32) for name in names for i in range(3)}
    if is_stacked:
        shapes = {f"{EXPERTS}.gate_up_proj": (3, 64, 32), f"{EXPERTS}.down_proj": (3, 32, 32)}
    model, out, tensors = quantized(tmp_path, "mxfp4", gaussian(shapes), model_type="qwen3_moe")
    assert run_json("inspect", out, "--against", model)["notes"] == []
    rest = {name: tensor for name, tensor in tensors.items() if ".2." not in name}
    assert set(problems(out, rest, "--against", model)) == {name.format(2) for name in names}


def test_only_a_sampled_error_is_marked_as_an_estimate(tmp_path):
    small, large = save(tmp_path / "s", llama()), save(tmp_path / "l", llama(intermediate=512))
    words = ["-o", tmp_path / "out", "--format", "mxfp4", "--force"]
    assert run_json("quantize", small, *words)["error_is_estimate"] is False
    report = run_json("quantize", large, *words)
    assert report["error_is_estimate"] is True
    assert [layer["error_is_estimate"] for layer in report["layers"] if layer["name"] == UP] == [1]
    lines = [line for line in run("quantize", large, *words).stdout.splitlines() if "%" in line]
    assert all("~" in line for line in lines)
    assert "an estimate" in lines[-1]
    assert "~" not in run("inspect", tmp_path / "out", "--against", large).stdout


@pytest.mark.parametrize("format", ["mxfp4", "int4-g128"])
def test_the_estimate_holds_beside_a_few_large_rows(tmp_path, format):
    tensors = gaussian({f"model.layers.{i}.mlp.up_proj.weight": (256, 4096) for i in range(4)})
    rng = np.random.default_rng(1)
    for weight in tensors.values():
        weight[rng.choice(256, 3), ::128] *= 100
    model, out = save(tmp_path / "in", tensors), tmp_path / "out"
    layers = run_json("quantize", model, "-o", out, "--format", format)["layers"]
    exact = {name: error(values, tensors[f"{name}.weight"]) for name, values in decode(out).items()}
    assert {layer["name"]: layer["error"] for layer in layers} == pytest.approx(exact, rel=0.08)


def test_a_layer_of_zeros_is_flagged(tmp_path):
    name, tensors = "model.embed_tokens", llama()
    original = save(tmp_path / "original", tensors)
    model = save(tmp_path / "model", tensors | {f"{name}.weight": 0 * tensors[f"{name}.weight"]})
    report = run_json("inspect", model, "--against", original, status=WRONG_RESULT)
    assert [problem["name"] for problem in report["problems"]] == [name]
