"""What `bench` reports, apart from how long anything takes."""

import ml_dtypes
import numpy as np
import pytest
from cli_support import TROUBLE, WRONG_RESULT, assemble, refusal, run, run_json, take_apart
from safetensors.numpy import save, save_file

QUICK = ["--rows", "2", "--precision", "accurate"]


def uneven_layer(seed, outputs, inputs):
    """Rows of very different sizes, so that scaling along the wrong axis would show."""
    random = np.random.default_rng(seed)
    sizes = 10 ** random.uniform(-2, 0, (outputs, 1))
    return (random.standard_normal((outputs, inputs)) * sizes).astype(np.float32)


def fp8_channel_error(*layers):
    error = total = 0
    for layer in layers:
        weights = layer.astype(np.float32)
        scales = np.abs(weights).max(axis=1, keepdims=True) / np.float32(448)
        codes = np.clip(weights / scales, -448, 448).astype(ml_dtypes.float8_e4m3fn)
        error += np.sum((codes.astype(np.float64) * scales - weights) ** 2)
        total += np.sum(weights.astype(np.float64) ** 2)
    return pytest.approx(np.sqrt(error / total), rel=1e-4)


def bench_model(path):
    report = run_json("bench", path, "--format", "fp8-channel", *QUICK)
    assert report["passed"]
    sections = {(s.get("outputs"), s.get("inputs")): s for s in report["sections"]}
    return sections, {entry["name"]: entry["reason"] for entry in report["skipped"]}


def test_a_built_in_layer():
    arguments = "--format mxfp4,int8-channel --shape 128x512 --rows 1,5 --dtype f16 --threads 1"
    report = run_json("bench", *arguments.split())
    assert (report["passed"], report["threads"], report["dtype"]) == (True, 1, "f16")
    mxfp4, int8 = report["sections"]
    assert mxfp4["source_bytes"] == 128 * 512 * 2
    assert 4.25 <= mxfp4["bits_per_weight"] < 5
    assert 0.10 < mxfp4["weight_error"] < 0.13
    assert int8["weight_error"] < 0.01

    timings = mxfp4["timings"]
    assert [(t["precision"], t["rows"], t["promised_error"]) for t in timings] == [
        ("accurate", 1, 1e-4),
        ("accurate", 5, 1e-4),
        ("fast", 1, 1e-2),
        ("fast", 5, 1e-2),
    ]
    for timing in timings:
        assert timing["promised_error"] / 100 < timing["error"] < timing["promised_error"]
        operations = timing["operations_per_second"] * timing["seconds"]
        assert operations == pytest.approx(2 * timing["rows"] * 128 * 512, rel=1e-4)
        assert timing["ceiling"] in report["ceilings"]


def test_a_mixture_of_experts_counts_only_the_experts_in_use():
    arguments = "--experts 6 --top-k 2 --shape 64x96 --rows 1 --precision fast"
    report = run_json("bench", *arguments.split())
    [section] = report["sections"]
    assert report["passed"]
    assert section["weights"] == 6 * 3 * 64 * 96
    route, gate_up, moe = section["timings"]
    assert [t["operation"] for t in section["timings"]] == ["route", "matmul_experts", "moe"]
    assert route["error"] < 1e-5
    for timing, matrices in [(gate_up, 2), (moe, 3)]:
        read = timing["bytes_per_second"] * timing["seconds"]
        assert read == pytest.approx(2 * matrices * 64 * 96 * 4.25 / 8, rel=1e-4)


def test_a_model_is_grouped_by_shape_and_read_at_any_alignment(tmp_path):
    q = uneven_layer(1, 64, 64).astype(ml_dtypes.bfloat16)
    o = uneven_layer(2, 64, 64).astype(np.float16)
    up = uneven_layer(3, 100, 64)
    header, data = take_apart(
        save(
            {
                "layers.0.q_proj.weight": q,
                "layers.0.q_proj.bias": np.ones(64, np.float32),
                "layers.1.o_proj.weight": o,
                "layers.1.up_proj.weight": up,
                "layers.1.norm.weight": np.ones(64, np.float32),
                "layers.1.wide.weight": np.ones((4, 4), np.float64),
                "embed_tokens.weight": uneven_layer(4, 100, 64),
            }
        )
    )
    (tmp_path / "model.safetensors").write_bytes(assemble(header + b" ", data))

    sections, skipped = bench_model(tmp_path)
    assert [(s["name"], s["layers"]) for s in sections.values()] == [
        ("q_proj, o_proj", 2),
        ("up_proj", 1),
        ("all", 3),
    ]
    assert sections[64, 64]["weight_error"] == fp8_channel_error(q, o)
    assert sections[100, 64]["weight_error"] == fp8_channel_error(up)
    assert sections[None, None]["weight_error"] == fp8_channel_error(q, o, up)
    assert skipped == {
        "embed_tokens.weight": "an embedding",
        "layers.1.wide.weight": "not F32, F16 or BF16",
    }


def gpt2_tensors(layers, transposed):
    tensors = {"wte.weight": uneven_layer(0, 70, 64)}
    for name, layer in layers.items():
        tensors[f"{name}.weight"] = np.ascontiguousarray(layer.T if name in transposed else layer)
        tensors[f"{name}.bias"] = np.zeros(len(layer), np.float32)
    return tensors


@pytest.mark.parametrize("transposed", [[], ["c_attn", "c_proj"]], ids=["Linear", "Conv1D"])
def test_biases_tell_conv1d_from_linear_layers_of_the_same_names(tmp_path, transposed):
    layers = {"c_attn": uneven_layer(1, 192, 64), "c_proj": uneven_layer(2, 64, 64)}
    save_file(gpt2_tensors(layers, transposed), tmp_path / "model.safetensors")
    sections, skipped = bench_model(tmp_path)
    assert sections[192, 64]["weight_error"] == fp8_channel_error(layers["c_attn"])
    assert sections[64, 64]["weight_error"] == fp8_channel_error(layers["c_proj"])
    assert sections[None, None]["transposed_layers"] == len(transposed)
    assert list(skipped) == ["wte.weight"]


def test_an_error_over_the_promise_fails_and_names_stay_text(tmp_path):
    overflowing = np.full((64, 64), 3e38, np.float32)
    save_file({"\x1b[2J.weight": overflowing}, tmp_path / "model.safetensors")
    done = run("bench", tmp_path, "--format", "bf16", *QUICK, status=WRONG_RESULT)
    assert "1 layer of 64 x 64 (\\x1b[2J)" in done.stdout
    assert "OVER the promised 1e-04" in done.stdout


def test_a_model_without_layers_or_with_a_bad_file_is_refused(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"norm.weight": np.ones(4, np.float32)}, file)
    assert "no linear layer" in refusal("bench", tmp_path, status=TROUBLE)
    file.write_bytes(file.read_bytes()[:-1])
    assert "truncated" in refusal("bench", tmp_path, status=TROUBLE)


def test_a_layer_larger_than_memory_is_refused():
    assert "out of memory" in run("bench", "--shape", "16777216x16777216", status=TROUBLE).stderr
