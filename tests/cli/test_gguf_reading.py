"""Opening, inspecting and timing GGUF files, with the gguf package as the oracle."""

import struct

import gguf
import numpy as np
import pytest
from cli_support import TROUBLE, USAGE, WRONG_RESULT, refusal, run, run_json
from gguf_blocks import blocks_of
from gguf_files import EVERY_KIND_OF_KEY, TYPES, random_blocks, values_of, write_gguf

import nibblas

FORMATS = "q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs mxfp4 nvfp4 f32 f16 bf16"
LATTICES = "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s tq1_0 tq2_0"
DOWN = "blk.0.ffn_down"


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def small_model(blocks=1):
    tensors = {"token_embd.weight": floats(5, 32).astype(np.float16)}
    for i in range(blocks):
        tensors[f"blk.{i}.ffn_norm.weight"] = floats(7)
        tensors[f"blk.{i}.ffn_down.weight"] = random_blocks(TYPES.Q4_0, (3, 64), i)
    return tensors


def assert_holds(path, tensors):
    checkpoint = nibblas.open_checkpoint(path)
    assert sorted(checkpoint.tensors) == sorted(tensors)
    for name, tensor in tensors.items():
        stored = tensor[0] if isinstance(tensor, tuple) else tensor
        np.testing.assert_array_equal(checkpoint.tensors[name], stored, strict=True)
    return checkpoint


@pytest.mark.parametrize("format", FORMATS.split())
def test_a_layer_has_the_values_that_gguf_gives(tmp_path, format):
    kind = TYPES[format.upper()]
    dense, stack = random_blocks(kind, (37, 768)), random_blocks(kind, (3, 20, 512), 1)
    tensors = {f"{DOWN}.weight": dense, "blk.0.ffn_up_exps.weight": stack}
    checkpoint = nibblas.open_checkpoint(write_gguf(tmp_path / "a.gguf", tensors))
    assert checkpoint[DOWN].format == format
    np.testing.assert_array_equal(checkpoint[DOWN].dequantize(), values_of(dense))
    np.testing.assert_array_equal(checkpoint.expand("blk.0.ffn_up_exps"), values_of(stack))
    cuts = {"experts": slice(1, 3), "rows": slice(3, 19), "columns": slice(263, 501)}
    shard = checkpoint.read("blk.0.ffn_up_exps", **cuts)
    np.testing.assert_array_equal(shard.dequantize(), values_of(stack)[*cuts.values()])


def test_packed_layers_multiply(tmp_path):
    halves = [floats(200, 512), -floats(40, 512)]
    blocks = [(gguf.quantize(half, TYPES.Q4_1), TYPES.Q4_1) for half in halves]
    tensors = dict(zip(["blk.0.attn_q.weight", "blk.0.attn_k.weight"], blocks, strict=True))
    checkpoint = nibblas.open_checkpoint(write_gguf(tmp_path / "a.gguf", tensors))
    weight = checkpoint.pack(["blk.0.attn_q", "blk.0.attn_k"], columns=slice(37, 500))
    x = floats(3, 463)
    expected = x.astype(float) @ np.vstack([*map(values_of, blocks)])[:, 37:500].T
    assert np.linalg.norm(nibblas.matmul(x, weight) - expected) < 1e-4 * np.linalg.norm(expected)


def test_what_lies_beside_a_weight(tmp_path):
    stack, scales = random_blocks(TYPES.NVFP4, (3, 4, 64)), np.float32([0.5, 4, 0.125])
    tensors = {
        "blk.0.ffn_up_exps.weight": stack,
        "blk.0.ffn_up_exps.scale": scales,
        "blk.0.ffn_up_exps.bias": floats(3, 4),
        **small_model(),
        f"{DOWN}.scale": scales[:1],
    }
    checkpoint = nibblas.open_checkpoint(write_gguf(tmp_path / "a.gguf", tensors))
    assert list(checkpoint.layers) == [DOWN, "blk.0.ffn_up_exps", "token_embd"]
    np.testing.assert_array_equal(
        checkpoint.expand("blk.0.ffn_up_exps", experts=slice(1, 3)),
        (values_of(stack) * scales[:, None, None])[1:],
    )
    np.testing.assert_array_equal(checkpoint.bias("blk.0.ffn_up_exps"), floats(3, 4))
    assert checkpoint.layers[DOWN].extras == (f"{DOWN}.scale",)

    write_gguf(tmp_path / "b.gguf", tensors | {"blk.0.ffn_up_exps.scale": scales[:2]})
    with pytest.raises(ValueError, match=r"ffn_up_exps.*one for each expert"):
        nibblas.open_checkpoint(tmp_path / "b.gguf")


def test_roles_and_metadata(tmp_path):
    roles = {
        "token_embd": "embedding",
        "output": "head",
        "blk.0.attn_output": "linear",
        "blk.0.ffn_down_shexp": "linear",
        "blk.0.ffn_gate_inp": "router",
        "blk.0.ffn_gate_inp_shexp": "router",
        "blk.0.ffn_gate_exps": "expert",
        "blk.0.ssm_conv1d": "other",
        "blk.0.indexer.attn_k": "other",
    }
    tensors = {f"{name}.weight": floats(2, 4) for name in roles}
    (tmp_path / "config.json").write_text("another model's, and not even JSON")
    checkpoint = assert_holds(write_gguf(tmp_path / "a.gguf", tensors, EVERY_KIND_OF_KEY), tensors)
    assert {name: layer.role for name, layer in checkpoint.layers.items()} == roles
    assert (checkpoint.is_gguf, checkpoint.convention, checkpoint.config) == (True, "float", {})
    keys = {"general.architecture": "llama"} | {key[0]: key[1] for key in EVERY_KIND_OF_KEY}
    assert list(checkpoint.metadata.items()) == list(keys.items())


def test_lattice_types_are_listed_and_left_to_llama_cpp(tmp_path):
    tensors = small_model() | {
        f"blk.{i}.{name}.weight": random_blocks(TYPES[name.upper()], (2, 256))
        for name in LATTICES.split()
        for i in (1, 2)
    }
    path = write_gguf(tmp_path / "a.gguf", tensors)
    checkpoint = assert_holds(path, tensors)
    assert list(checkpoint) == [DOWN, "token_embd"]
    with pytest.raises(KeyError, match=r"IQ2_XS.*llama\.cpp"):
        checkpoint["blk.1.iq2_xs"]
    with pytest.raises(ValueError, match=r"IQ2_XS.*llama\.cpp"):
        checkpoint.pack("blk.1.iq2_xs")

    report = run_json("inspect", path)
    assert (report["convention"], report["problems"], len(report["notes"])) == ("gguf", [], 9)
    for name in LATTICES.split():
        size = gguf.GGML_QUANT_SIZES[TYPES[name.upper()]][1]
        assert report["formats"][name]["bits_per_weight"] == 8 * size / 256
    assert "iq2_xs" in run("inspect", path).stdout


def test_inspect_finds_damage_and_measures_errors(tmp_path):
    weights = floats(8, 64)
    blocks = gguf.quantize(weights, TYPES.Q5_0)
    original = write_gguf(tmp_path / "f32.gguf", {f"{DOWN}.weight": weights})
    path = write_gguf(tmp_path / "q5.gguf", {f"{DOWN}.weight": (blocks, TYPES.Q5_0)})
    error = np.linalg.norm(values_of((blocks, TYPES.Q5_0)) - weights) / np.linalg.norm(weights)
    assert run_json("inspect", path, "--against", original)["error"] == pytest.approx(error, 1e-4)

    blocks[5, 22:24] = np.float16([np.inf]).view(np.uint8)
    write_gguf(path, {f"{DOWN}.weight": (blocks, TYPES.Q5_0)})
    (problem,) = run_json("inspect", path, status=WRONG_RESULT)["problems"]
    assert problem == {"name": DOWN, "message": "scales that are NaN or infinite: 1"}

    safetensors = "tests/stored/float"
    assert "two of one kind" in refusal("inspect", path, "--against", safetensors, status=USAGE)


def test_bench_times_each_layer_in_its_own_format(tmp_path):
    mxfp4 = gguf.quantize(floats(32, 256), TYPES.MXFP4), TYPES.MXFP4
    q4_k = blocks_of(nibblas.quantize(floats(32, 256), "q4_k")), TYPES.Q4_K
    tensors = {"blk.0.attn_q.weight": mxfp4, "blk.0.attn_k.weight": q4_k, "output.weight": mxfp4}
    tensors["blk.0.ffn_up.weight"] = random_blocks(TYPES.IQ2_XS, (32, 256))
    path = write_gguf(tmp_path / "a.gguf", tensors)
    report = run_json("bench", path, "--rows", "2", "--precision", "accurate")
    sections = [(section["format"], section["layers"]) for section in report["sections"]]
    assert sections == [("mxfp4", 2), ("q4_k", 1), ("mixed", 3)]
    assert [entry["name"] for entry in report["skipped"]] == ["blk.0.ffn_up.weight"]


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_other_alignments(tmp_path, alignment):
    assert_holds(
        write_gguf(tmp_path / "a.gguf", small_model(2), alignment=alignment), small_model(2)
    )


def test_version_2_under_any_name(tmp_path):
    contents = write_gguf(tmp_path / "a.gguf", small_model()).read_bytes()
    (tmp_path / "sha256-1234").write_bytes(b"GGUF\2" + contents[5:])
    assert_holds(tmp_path / "sha256-1234", small_model())


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file_opens_by_any_part_or_its_folder(tmp_path, small_first_shard):
    tensors = small_model(3)
    options = {"split_max_tensors": 3, "small_first_shard": small_first_shard}
    write_gguf(tmp_path / "a.gguf", tensors, EVERY_KIND_OF_KEY, **options)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 + small_first_shard
    write_gguf(tmp_path / "mmproj-a.gguf", {})
    for path in *parts, tmp_path:
        assert assert_holds(path, tensors).metadata["a.u8"] == 200

    write_gguf(tmp_path / "b.gguf", tensors)
    with pytest.raises(ValueError, match=r"several models.*name the one"):
        nibblas.open_checkpoint(tmp_path)


def test_parts_that_are_missing_or_do_not_belong(tmp_path):
    write_gguf(tmp_path / "a.gguf", small_model(3), split_max_tensors=3)
    write_gguf(tmp_path / "b.gguf", small_model(4), split_max_tensors=3)
    first, second, third, *_, others_third = sorted(tmp_path.iterdir())

    def reason():
        return refusal("inspect", first, status=TROUBLE)

    others_third.rename(third)
    assert "the parts hold 9 tensors" in reason()
    second.rename(third)
    assert f"it needs all 3 parts: {second}" in reason()
    second.write_bytes(first.read_bytes())
    assert "it is not part 2 of 3" in reason()
    first = first.rename(tmp_path / "renamed.gguf")
    assert "must end in -00001-of-00003.gguf" in reason()


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", small_model(), EVERY_KIND_OF_KEY)
    contents = path.read_bytes()
    padding = -small_model()[f"{DOWN}.weight"][0].size % 32
    with path.open("r+b") as file:
        for length in reversed(range(4, len(contents) - padding)):
            file.truncate(length)
            with pytest.raises(ValueError, match=r"a\.gguf: .*(truncated|claims)"):
                nibblas.open_checkpoint(path)


def text(name):
    return struct.pack("<Q", len(name)) + name


def key(name=b"k", kind=4, value=bytes(4)):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name=b"t", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def assembled(keys=(), tensors=(), version=3, counts=None):
    start = struct.pack("<4sIQQ", b"GGUF", version, *counts or (len(tensors), len(keys)))
    return b"".join([start, *keys, *tensors, bytes(512)])


def alignment(value, kind=4):
    return key(b"general.alignment", kind, struct.pack("<I", value))


BAD_FILES = {
    "it is empty": b"",
    "not a GGUF file": b"<!DOCTYPE html>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "big-endian": assembled(version=3 << 24),
    "version 1, but": assembled(version=1),
    "version 4, but": assembled(version=4),
    f"claims {2**63} tensors": assembled(counts=(2**63, 0)),
    f"claims {2**40} keys": assembled(counts=(0, 2**40)),
    "end within the header, at or after k": assembled(
        [key(b"k", 9, struct.pack("<IQ", 10, 2**61))]
    ),
    "end within the header, at or after s": assembled([key(b"s", 9, struct.pack("<IQ", 8, 2**61))]),
    "array of arrays": assembled([key(kind=9, value=struct.pack("<IQ", 9, 0))]),
    "unknown type 13": assembled([key(kind=13)]),
    r'key "\x1b" twice': assembled([key(b"\x1b"), key(), key(b"\x1b")]),
    "holds a NUL": assembled([], [tensor(b"a\0b")]),
    "alignment is not a power of two": assembled([alignment(48)]),
    "is not a power": assembled([alignment(32, kind=6)]),
    "the limit is 2097152": assembled([alignment(2**31)]),
    "has 5 axes": assembled([], [tensor(shape=[1] * 5)]),
    "size overflows": assembled([], [tensor(shape=[0, 2**32, 2**32])]),
    "the type 137": assembled([], [tensor(kind=137)]),
    "rows of 32, but Q4_K has blocks of 256": assembled([], [tensor(kind=12)]),
    "not aligned": assembled([], [tensor(offset=8)]),
    "within another tensor": assembled([], [tensor(), tensor(b"u", offset=96)]),
    f"from byte {2**64 - 32}": assembled([], [tensor(offset=2**64 - 32)]),
    '"t" is also in': assembled([], [tensor(), tensor(offset=128)]),
    "split.no is -1": assembled([key(b"split.count", 2, b"\2\0")]),
}


@pytest.mark.parametrize("reason", BAD_FILES)
def test_a_bad_file_is_refused(tmp_path, reason):
    (tmp_path / "a.gguf").write_bytes(BAD_FILES[reason])
    assert reason in refusal("inspect", tmp_path / "a.gguf", status=TROUBLE)


def test_a_header_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(assembled([key(kind=9, value=struct.pack("<IQ", 0, 10**8))]))
        file.truncate(2 * 10**8)
    assert "limit of 100000000 bytes" in refusal("inspect", tmp_path, status=TROUBLE)
