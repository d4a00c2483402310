"""Quantizing a GGUF file with one of llama.cpp's importance matrices."""

import struct
from pathlib import Path

import numpy as np
import pytest
from cli_support import TROUBLE, USAGE, refusal, run, run_json
from gguf_files import deep_model, read_gguf, types_of, values_of, write_gguf

import nibblas

RNG = np.random.default_rng(0)
DENSE, EXPERTS, LACKING = "blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight", "blk.0.attn_k.weight"
SHAPES = {
    "token_embd.weight": (3, 256),
    DENSE: (4200, 256),
    EXPERTS: (4, 5, 512),
    LACKING: (3, 256),
}
MODEL = {name: RNG.standard_normal(shape).astype(np.float16) for name, shape in SHAPES.items()}
SUMS = {
    DENSE: RNG.lognormal(0, 2, (1, 256)).astype(np.float32),
    EXPERTS: RNG.lognormal(0, 2, (4, 512)).astype(np.float32) * np.float32([[1], [0], [1], [1]]),
}
COUNTS = {DENSE: [512], EXPERTS: [300, 0, 1, 211]}


def write_new(path, sums, counts=COUNTS):
    tensors = {f"{name}.in_sum2": values for name, values in sums.items()}
    tensors |= {f"{name}.counts": np.float32(values)[:, None] for name, values in counts.items()}
    return write_gguf(path, tensors, [("general.type", "imatrix", "STRING")])


def write_old(path, sums):
    entries = b"".join(
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 3, values.size)
        + values.tobytes()
        for name, values in sums.items()
    )
    path.write_bytes(struct.pack("<i", len(sums)) + entries + struct.pack("<ii4s", 3, 4, b"text"))
    return path


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "float.gguf", MODEL)


def arguments(model, imatrix, output="out.gguf"):
    output = model.parent / output
    return "quantize", model, "-o", output, "--format", "q4_k_s", "--imatrix", imatrix


@pytest.mark.parametrize("write", [write_new, write_old])
def test_each_layer_and_expert_takes_its_own_entry(tmp_path, model, write):
    imatrix = write(tmp_path / "imatrix.gguf", SUMS | {"blk.9.attn_q.weight": SUMS[DENSE]})
    report = str(run_json(*arguments(model, imatrix)))
    keys, tensors = read_gguf(tmp_path / "out.gguf")
    assert keys["quantize.imatrix.file"][1] == "imatrix.gguf"
    assert "the imatrix lacks, which take a plain search: 1," in report
    assert "the model has no tensor for: 1," in report

    # Only the newer file tells that an expert saw a single token.
    trusted = np.float32([[1], [1], [write is write_old], [1]])
    for name, importance in [
        (DENSE, SUMS[DENSE][0]),
        (EXPERTS, SUMS[EXPERTS] * trusted),
        (LACKING, None),
    ]:
        expected = nibblas.quantize(MODEL[name], "q4_k", rounding="search", importance=importance)
        np.testing.assert_array_equal(values_of(tensors[name]), expected.dequantize())


def test_the_types_are_those_of_llama_quantize_with_an_imatrix(tmp_path):
    model, output = deep_model(tmp_path / "float.gguf", 8), tmp_path / "out.gguf"
    imatrix = write_old(tmp_path / "imatrix.dat", {DENSE: SUMS[DENSE]})
    for recipe, first in ("q4_0", "q4_1"), ("q5_0", "q5_1"), ("iq4_xs", "iq4_xs"):
        nibblas.quantize_checkpoint(model, output, recipe, imatrix=imatrix, force=True)
        types = types_of(read_gguf(output)[1])
        assert (types["blk.0.ffn_down"], types["blk.1.ffn_down"]) == (first, recipe)


def test_a_wrong_imatrix_is_refused(tmp_path, model):
    path, good = tmp_path / "imatrix.gguf", SUMS[DENSE]
    for sums, counts, status, reason in [
        ({DENSE: good[:, :128]}, {}, USAGE, "has 128 values, but the layer has 256 inputs"),
        ({"blk.5.attn_q.weight": good}, {}, USAGE, "names none of the layers"),
        ({DENSE: good * np.float32("nan")}, {}, TROUBLE, "nan: make the imatrix again"),
        ({DENSE: -good}, {}, TROUBLE, "make the imatrix again"),
        ({DENSE: good.astype(np.float16)}, {}, TROUBLE, "is not F32"),
        (SUMS, {EXPERTS: [5, 5]}, TROUBLE, "one for each expert"),
    ]:
        assert reason in refusal(*arguments(model, write_new(path, sums, counts)), status=status)
    assert "not an importance matrix" in refusal(*arguments(model, model), status=TROUBLE)
    assert "No such file" in refusal(*arguments(model, tmp_path / "none"), status=TROUBLE)
    assert not (tmp_path / "out.gguf").exists()


def test_an_old_file_cut_anywhere_is_refused(tmp_path, model):
    path = tmp_path / "imatrix.dat"
    whole = write_old(path, SUMS).read_bytes()
    for cut in [b"Some text", b"\xff" * 64, *(whole[:end] for end in [*range(40), 1070, -13])]:
        path.write_bytes(cut)
        with pytest.raises(ValueError, match="not an importance matrix"):
            nibblas.quantize_checkpoint(model, tmp_path / "out.gguf", "q4_0", imatrix=path)
    path.write_bytes(whole[:-12])  # the oldest files end here
    run(*arguments(model, path))


def test_where_an_imatrix_does_not_belong(tmp_path, model):
    imatrix = write_new(tmp_path / "imatrix.gguf", SUMS)
    before = imatrix.read_bytes()
    over_it = *arguments(model, imatrix, imatrix.name), "--force"
    assert "would be the imatrix" in refusal(*over_it, status=USAGE)
    assert imatrix.read_bytes() == before
    assert "must be" in refusal(*arguments(model, imatrix), "--rounding", "default", status=USAGE)
    folder = Path(__file__).parent.parent / "stored/float"
    with pytest.raises(ValueError, match="names the tensors of a GGUF file"):
        nibblas.quantize_checkpoint(folder, tmp_path / "out", "mxfp4", imatrix=imatrix)


def test_an_imatrix_with_statistics_that_do_not_apply_is_healthy(tmp_path):
    tensors = {f"{DENSE}.in_sum2": np.ones(8, "f4"), f"{DENSE}.stats": np.float32([1, np.nan])}
    assert not nibblas.inspect_checkpoint(write_gguf(tmp_path / "imatrix.gguf", tensors)).problems
