"""Quantizing a float GGUF file. The gguf package reads what is written."""

from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from cli_support import TROUBLE, USAGE, refusal, run, run_json
from gguf_files import (
    EVERY_KIND_OF_KEY,
    RECIPES,
    TYPES,
    deep_model,
    random_blocks,
    read_gguf,
    types_of,
    values_of,
    write_gguf,
)

import nibblas

SAFETENSORS = Path(__file__).parent.parent / "stored/float"
UPDATED = {"general.file_type", "general.quantization_version"}


def floats(*shape, dtype=np.float16):
    return (np.random.default_rng(shape).standard_normal(shape) * 0.02).astype(dtype)


def bf16(*shape):
    return floats(*shape, dtype=ml_dtypes.bfloat16).view(np.uint8), TYPES.BF16


def as_floats(tensor):
    return values_of(tensor) if isinstance(tensor, tuple) else tensor.astype(np.float32)


STAYING = {
    "rope_freqs.weight": floats(5, dtype=np.float32),
    "position_embd.weight": floats(4, 256),
    "blk.0.attn_norm.weight": floats(256, dtype=np.float32),
    "blk.0.attn_q.bias": floats(3, dtype=np.float32),
    "blk.0.ffn_gate_inp.weight": floats(2, 256, dtype=np.float32),
    "blk.0.ffn_up_exps.bias": floats(2, 256, dtype=np.float32),
    "blk.0.ssm_conv1d.weight": floats(4, 256),
    "blk.0.ffn_gate_tid2eid.weight": np.arange(512, dtype=np.int32).reshape(2, 256),
    "v.patch_embd.weight": floats(2, 2, 2, 32),
    "v.blk.0.attn_q.weight": floats(2, 256),
}
MODEL = {
    "token_embd.weight": floats(9, 256),
    **STAYING,
    "blk.0.attn_q.weight": floats(3, 512, dtype=np.float32),
    "blk.0.ffn_up_exps.weight": bf16(2, 17, 256),
    "output.weight": bf16(9, 256),
}


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "float.gguf", MODEL, EVERY_KIND_OF_KEY)


def quantized(model, recipe, **options):
    output = model.parent / "out.gguf"
    nibblas.quantize_checkpoint(model, output, recipe, force=True, **options)
    return read_gguf(output)


@pytest.mark.parametrize(
    ("recipe", "format", "head", "error"),
    [
        ("q2_k", "q2_k", "q6_k", 0.31),
        ("q3_k_s", "q3_k", "q6_k", 0.16),
        ("iq4_xs", "iq4_xs", "q6_k", 0.085),
        ("iq4_nl", "iq4_nl", "q6_k", 0.085),
        ("q4_0", "q4_0", "q6_k", 0.09),
        ("q4_1", "q4_1", "q6_k", 0.08),
        ("Q4_K_M", "q4_k", "q6_k", 0.08),
        ("q5_0", "q5_0", "q6_k", 0.045),
        ("q5_1", "q5_1", "q6_k", 0.04),
        ("q5_k_s", "q5_k", "q6_k", 0.04),
        ("q6_k", "q6_k", "q6_k", 0.02),
        ("q8_0", "q8_0", "q8_0", 0.006),
        ("bf16", "bf16", "bf16", 0.002),
        ("f16", "f16", "f16", 0.0003),
    ],
)
def test_the_output_has_the_same_keys_and_tensors(model, recipe, format, head, error):
    keys, tensors = quantized(model, recipe)
    assert [item for item in keys.items() if item[0] not in UPDATED] == [
        *read_gguf(model)[0].items()
    ]
    assert keys["general.file_type"][1] == gguf.LlamaFileType[f"MOSTLY_{recipe.upper()}"]
    assert keys["general.quantization_version"][1] == gguf.GGML_QUANT_VERSION
    assert list(tensors) == list(MODEL)
    for name, original in MODEL.items():
        if name in STAYING:
            np.testing.assert_array_equal(tensors[name][0], original, strict=True)
            continue
        assert tensors[name][1].name.lower() == (head if name == "output.weight" else format)
        values, original = values_of(tensors[name]), as_floats(original)
        assert np.linalg.norm(values - original) <= error * np.linalg.norm(original)


def test_many_pieces_give_the_values_of_the_whole(tmp_path):
    weights = floats(2, 4200, 256)
    model = write_gguf(tmp_path / "a.gguf", {"blk.0.ffn_up_exps.weight": weights})
    expected = nibblas.quantize(weights, "q4_k", rounding="search").dequantize()
    for threads in 1, 3:
        output = tmp_path / f"{threads}.gguf"
        report = run_json("quantize", model, "-o", output, "--format", "q4_k", "--threads", threads)
        np.testing.assert_array_equal(values_of(*read_gguf(output)[1].values()), expected)
    error = np.linalg.norm(expected - weights) / np.linalg.norm(weights.astype(float))
    assert (report["convention"], report["error"]) == ("gguf", pytest.approx(error, rel=0.03))


def test_q4_k_m_gives_more_bits_where_llama_cpp_does(tmp_path):
    types = types_of(quantized(deep_model(tmp_path / "a.gguf", 16), "q4_k_m")[1])
    raised = [f"blk.{i}.{n}" for i in (0, 1, 4, 7, 10, 13, 14, 15) for n in ("attn_v", "ffn_down")]
    assert types == dict.fromkeys(types, "q4_k") | dict.fromkeys(["token_embd", *raised], "q6_k")


def test_rows_that_are_no_whole_blocks(tmp_path):
    widths = {"token_embd": 96, "blk.1.attn_q": 96, "blk.1.attn_k": 256, "blk.1.ffn_up": 48}
    tensors = {f"{name}.weight": floats(3, width) for name, width in widths.items()}
    model = write_gguf(tmp_path / "a.gguf", tensors)
    for format, nearest in {"q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0"}.items():
        assert [*types_of(quantized(model, format)[1]).values()] == ["q8_0", nearest, format, "f16"]
    ignore = ["attn_k", "lm_head"]
    report = nibblas.quantize_checkpoint(model, tmp_path / "b.gguf", "q5_k", ignore=ignore)
    assert {layer.name: layer.reason or layer.format for layer in report.layers} == {
        "token_embd": "q8_0",
        "blk.1.attn_q": "q5_1",
        "blk.1.attn_k": "ignored as asked",
        "blk.1.ffn_up": "its inputs are not a multiple of 32",
    }
    assert report.notes[0] == ("lm_head", "this pattern to ignore matches no layer")
    assert report.notes[1].message.endswith("blocks of 32: 2")


def test_fp4_experts_stay_and_are_made(tmp_path, model):
    types = types_of(quantized(model, "mxfp4_moe")[1])
    assert [types[f"blk.0.{name}"] for name in ("ffn_up_exps", "attn_q")] == ["mxfp4", "q8_0"]
    experts = random_blocks(TYPES.MXFP4, (2, 3, 64))
    write_gguf(model, MODEL | {"blk.0.ffn_up_exps.weight": experts})
    tensors = quantized(model, "q4_0")[1]
    np.testing.assert_array_equal(tensors["blk.0.ffn_up_exps.weight"][0], experts[0])
    assert types_of(tensors)["blk.0.attn_q"] == "q4_0"


def test_parts_are_joined_and_made(tmp_path, model):
    expected = quantized(model, "q4_0")[1]

    def assert_holds_the_model(*paths):
        tensors = {name: tensor for path in paths for name, tensor in read_gguf(path)[1].items()}
        assert list(tensors) == list(expected)
        for name, (data, _) in tensors.items():
            np.testing.assert_array_equal(data, expected[name][0])

    (tmp_path / "in").mkdir()
    write_gguf(tmp_path / "in/a.gguf", MODEL, split_max_tensors=4)
    run("quantize", tmp_path / "in", "-o", tmp_path / "joined.gguf", "--format", "q4_0")
    assert_holds_the_model(tmp_path / "joined.gguf")
    assert set(read_gguf(tmp_path / "joined.gguf")[0]) == {"general.architecture", *UPDATED}

    write_gguf(model, MODEL, alignment=256)
    report = nibblas.quantize_checkpoint(model, tmp_path / "new/b.gguf", "q4_0", shard_bytes=7000)
    parts = sorted((tmp_path / "new").iterdir())
    assert [part.name for part in parts] == [f"b-0000{i}-of-00004.gguf" for i in (1, 2, 3, 4)]
    assert report.notes[0].name == parts[0].name
    assert_holds_the_model(*parts)
    assert all(gguf.GGUFReader(part).alignment == 256 for part in parts)
    assert sorted(nibblas.open_checkpoint(parts[2]).tensors) == sorted(MODEL)


def test_force_replaces_an_output_in_any_number_of_parts(tmp_path, model):
    (tmp_path / "out").mkdir()
    other = write_gguf(tmp_path / "out/b-2-00001-of-00004.gguf", MODEL)
    output = tmp_path / "out/b.gguf"
    nibblas.quantize_checkpoint(model, output, "q4_0", shard_bytes=7000)
    for shard_bytes in 12000, None:
        with pytest.raises(FileExistsError, match="--force replaces it"):
            nibblas.quantize_checkpoint(model, output, "q4_0", shard_bytes=shard_bytes)
        nibblas.quantize_checkpoint(model, output, "q4_0", shard_bytes=shard_bytes, force=True)
        parts = set(output.parent.iterdir()) - {other}
        assert sorted(name for part in parts for name in read_gguf(part)[1]) == sorted(MODEL)
    assert sorted(output.parent.iterdir()) == [other, output]

    # Such parts may also be the input.
    nibblas.quantize_checkpoint(model, tmp_path / "c.gguf", "f16", shard_bytes=12000)
    parts = sorted(tmp_path.glob("c-*"))
    nibblas.quantize_checkpoint(parts[0], tmp_path / "c.gguf", "q4_0", force=True)
    assert all(part.exists() for part in parts)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_nothing_is_replaced_by_surprise(tmp_path, model):
    write_gguf(tmp_path / "old.gguf", {})
    (tmp_path / "notes.gguf").write_text("not a model")
    (tmp_path / "folder.gguf").mkdir()
    (tmp_path / "link.gguf").symlink_to(model)
    before = files_in(tmp_path)
    for output, force, reason in [
        ("old.gguf", [], "--force replaces it"),
        ("old.gguf", ["--force", "--shard-size", "7kB"], "would stay beside"),
        ("notes.gguf", ["--force"], "even --force"),
        ("folder.gguf", ["--force"], "even --force"),
        ("float.gguf", ["--force"], "would be the input"),
        ("link.gguf", ["--force"], "would be the input"),
        ("out", [], "ends in .gguf"),
    ]:
        arguments = "quantize", model, "-o", tmp_path / output, "--format", "q8_0", *force
        assert reason in refusal(*arguments, status=USAGE)
    assert files_in(tmp_path) == before


def test_a_run_that_fails_leaves_nothing(tmp_path, model):
    def stop(done, total):
        if done:
            raise KeyboardInterrupt

    def intrude(done, total):
        (tmp_path / "late.gguf").write_bytes(b"GGUF")

    write_gguf(tmp_path / "old.gguf", {})
    damaged = floats(3, 256)
    damaged[2, 5] = np.nan
    bad = write_gguf(tmp_path / "bad.gguf", MODEL | {"blk.0.attn_q.weight": damaged})
    before = files_in(tmp_path)
    for output in "old.gguf", "a/b/new.gguf":
        with pytest.raises(KeyboardInterrupt):
            nibblas.quantize_checkpoint(model, tmp_path / output, "q8_0", force=True, progress=stop)
    for recipe in [*RECIPES, "f16", "mxfp4"]:
        with pytest.raises(ValueError, match=r"blk\.0\.attn_q.* NaN or infinity"):
            nibblas.quantize_checkpoint(bad, tmp_path / "old.gguf", recipe, force=True)
    assert files_in(tmp_path) == before

    with pytest.raises(FileExistsError):
        nibblas.quantize_checkpoint(model, tmp_path / "late.gguf", "q8_0", progress=intrude)
    assert files_in(tmp_path) == before | {tmp_path / "late.gguf": b"GGUF"}


def test_what_cannot_be_written(tmp_path, model):
    def reason(command, path, output, *more):
        return refusal(command, path, "-o", tmp_path / output, *more, status=USAGE)

    assert " q4_k_m " in reason("quantize", model, "a.gguf", "--format", "iq2_xs")
    assert " q4_k_m " in reason("quantize", model, "a.gguf", "--format", "int4-g32")
    assert "not vllm" in reason("quantize", model, "a.gguf", "--format", "q8_0", "--loader", "vllm")
    assert "safetensors release" in reason("convert", model, "a", "--to", "bf16")
    for output, format in ("a.gguf", "mxfp4"), ("a", "q4_k_m"), ("a", "q8_0"):
        assert "convert_hf_to_gguf" in reason("quantize", SAFETENSORS, output, "--format", format)
    quantized(model, "q8_0")
    assert "already quantized" in reason(
        "quantize", tmp_path / "out.gguf", "a.gguf", "--format", "q4_0"
    )
    write_gguf(model, STAYING)
    assert "no layer can be" in reason("quantize", model, "a.gguf", "--format", "q4_0")
    model.write_bytes(model.read_bytes()[:-40])
    arguments = "quantize", model, "-o", tmp_path / "a.gguf", "--format", "q4_0"
    assert "truncated" in refusal(*arguments, status=TROUBLE)
