"""Model folders as their users really have them."""

import codecs
import json
import re

import numpy as np
import pytest
from folders import STACK, assert_reads, assert_same_values, example, refusal, save, write

import nibblas

ATTENTION = "model.layers.0.self_attn"


@pytest.fixture
def q():
    return example("gptq", "uint4-g32", act_order=True)[0]


def cached(root, folder, revision):
    """Moves a model into a Hugging Face cache: blobs, and a snapshot of links to them."""
    snapshot = root / "snapshots" / revision
    for place in (snapshot, root / "blobs", root / "refs"):
        place.mkdir(parents=True, exist_ok=True)
    for at, file in enumerate(sorted(folder.iterdir())):
        file.rename(root / "blobs" / f"{revision}{at}")
        (snapshot / file.name).symlink_to(f"../../blobs/{revision}{at}")
    (root / "refs/main").write_text(revision)
    return snapshot


def test_each_way_to_name_a_checkpoint(tmp_path, monkeypatch, q):
    single, sharded = write(tmp_path / "a ü", "gptq", q), write(tmp_path / "[b]*", "gptq", q, 3)
    for path in (single / "model.safetensors", f"{single}/", sharded):
        assert_reads(path, q)
    assert_reads(sharded / "model.safetensors.index.json", q)
    monkeypatch.chdir(single)
    for path in (".", "model.safetensors", "../[b]*"):
        assert_reads(path, q)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_hugging_face_cache(tmp_path, q, shards):
    root, (stale, _, _) = tmp_path / "models--someone--tiny", example("gptq", "int8-g64")
    for weight, revision in [(stale, "a" * 40), (stale, "f" * 40), (q, "c" * 40)]:
        snapshot = cached(root, write(tmp_path / "download", "gptq", weight, shards), revision)
    entry = "model.safetensors" if shards == 1 else "model.safetensors.index.json"
    for path in (snapshot, snapshot / entry, root):
        assert_reads(path, q)


@pytest.mark.parametrize("missing", ["config.json", "model-00002-of-00003.safetensors"])
def test_a_cache_that_has_lost_a_blob(tmp_path, q, missing):
    snapshot = cached(tmp_path, write(tmp_path / "download", "gptq", q, 3), "c" * 40)
    (snapshot / missing).resolve().unlink()
    with pytest.raises((OSError, ValueError), match=missing):
        nibblas.open_checkpoint(snapshot)


@pytest.mark.parametrize(
    ("shards", "named"),
    [(1, "model-00001-of-00002"), (1, "model"), (3, "model-00001-of-00009")],
)
def test_an_index_that_was_copied_from_another_model(tmp_path, q, shards, named):
    index = write(tmp_path, "gptq", q, shards) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a.weight": f"{named}.safetensors"}}))
    assert_reads(tmp_path, q)


def test_a_missing_shard_is_not_taken_for_a_stale_index(tmp_path, q):
    names = {"a": "model.safetensors", "b": "model-mtp.safetensors"}
    index = write(tmp_path / "single", "gptq", q) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": names}))
    refusal(index.parent)
    (write(tmp_path / "sharded", "gptq", q, 3) / "model-00001-of-00003.safetensors").unlink()
    with pytest.raises(OSError, match="00001-of"):
        nibblas.open_checkpoint(tmp_path / "sharded")


@pytest.mark.parametrize(
    ("file", "start", "way_out"),
    [
        ("pytorch_model.bin", b"PK\3\4\0\0\x08\x08", "save_pretrained"),
        ("pytorch_model-00001-of-00002.bin", b"\x80\2\x8a\nl\xfc\x9cF", "save_pretrained"),
        ("weights.pt", b"PK\3\4\0\0\0\0", "save_pretrained"),
        ("tiny.ggmlv3.q4_0.bin", b"tjgg\3\0\0\0", "GGUF release"),
        ("tf_model.h5", b"\x89HDF\r\n\x1a\n", "safetensors release"),
    ],
)
def test_weights_in_another_kind_of_file(tmp_path, q, file, start, way_out):
    """An adapter beside them must not pass for the model."""
    (write(tmp_path, "gptq", q) / "model.safetensors").rename(
        tmp_path / "adapter_model.safetensors"
    )
    (tmp_path / file).write_bytes(start + bytes(100))
    for path in (tmp_path, tmp_path / file):
        with pytest.raises(ValueError, match=f"{file}.*{way_out}"):
            nibblas.open_checkpoint(path)


@pytest.mark.parametrize(
    "file", ["config.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors"]
)
def test_a_git_lfs_pointer(tmp_path, q, file):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
    (write(tmp_path, "gptq", q, 2) / file).write_text(pointer)
    assert re.search(f"{file}.*git lfs pull", refusal(tmp_path))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json"])
def test_json_as_a_windows_editor_saves_it(tmp_path, q, file):
    path = write(tmp_path, "gptq", q, 2) / file
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n") + "\r\n"
    path.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert_reads(tmp_path, q)
    assert nibblas.open_checkpoint(tmp_path).config["model_type"] == "llama"


def test_a_config_with_the_numbers_that_python_writes(tmp_path):
    q, tensors, config = example("awq", "uint4-g32")
    config |= {"time_step_limit": [-np.inf, np.inf], "loss": np.nan, "seed": 2**70, "name": "ü😀"}
    assert_reads(save(tmp_path, tensors, config), q)
    assert "Infinity" in (tmp_path / "config.json").read_text()
    assert nibblas.open_checkpoint(tmp_path).config["time_step_limit"] == [-np.inf, np.inf]


@pytest.mark.parametrize(
    "text",
    [b"", b"[]", b'{"a": 1', b"{} {}", "{}".encode("utf-16"), b'{"a":' + b"[" * 100_000],
    ids=lambda text: repr(text[:10]),
)
def test_a_config_that_is_no_json_object(tmp_path, q, text):
    (write(tmp_path, "gptq", q) / "config.json").write_bytes(text)
    assert "config.json" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("dialect", "format", "file", "contents"),
    [
        ("gptq", "int4-g32", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": True}),
        ("gptq-v2", "int8-g64", "quantize_config.json", None),
        (
            "awq",
            "uint4-g32",
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
        ),
        (
            "modelopt",
            "nvfp4",
            "hf_quant_config.json",
            {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}},
        ),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, dialect, format, file, contents):
    q, tensors, config = example(dialect, format)
    text = json.dumps(contents or config["quantization_config"])
    (save(tmp_path, tensors, {}) / file).write_bytes(codecs.BOM_UTF8 + text.encode())
    assert_reads(tmp_path, q)


def test_a_gptq_version_that_only_the_side_file_states(tmp_path):
    """Older transformers rewrote config.json without `checkpoint_format`."""
    q, tensors, config = example("gptq-v2", "uint4-g32")
    (tmp_path / "quantize_config.json").write_text(json.dumps(config["quantization_config"]))
    del config["quantization_config"]["checkpoint_format"]
    assert_reads(save(tmp_path, tensors, config), q)


def test_settings_within_the_text_config_of_a_multimodal_model(tmp_path):
    q, tensors, config = example("ct-packed", "int4-g32")
    assert_reads(save(tmp_path, tensors, {"text_config": config}), q)


def assert_mixes(folder, dialects, config):
    """`dialects` maps a projection's letter to its dialect and format."""
    weights, tensors = {}, {}
    for letter, spelling in dialects.items():
        name = f"{ATTENTION}.{letter}_proj"
        weights[name], more, _ = example(*spelling, name=name)
        tensors |= more
    checkpoint = nibblas.open_checkpoint(save(folder, tensors, config))
    for name, weight in weights.items():
        assert_same_values(checkpoint[name], weight)


def test_gptq_overrides(tmp_path):
    _, _, config = example("gptq", "int4-g32")
    config["quantization_config"]["dynamic"] = {
        r"-:.*\.o_proj": {},
        r"q_proj": {"bits": 8},  # a pattern matches from the name's start
        r"+:model\.layers\.\d+\.self_attn\.(?:k|v)_": {"bits": 8, "group_size": 64, "sym": False},
        r".*\.k_proj$": {"bits": 4},  # the first match wins
        r"+:(?!.*[qo]_proj).*\.[a-z]{1,2}_proj": {"group_size": -1},
    }
    formats = {"q": "int4-g32", "k": "uint8-g64", "v": "uint8-g64", "up": "int4-channel"}
    mix = {letter: ("gptq", format) for letter, format in formats.items()}
    assert_mixes(tmp_path, mix | {"o": ("float", "f16")}, config)


def test_an_override_that_a_backtracking_matcher_would_never_finish(tmp_path):
    name = "a" * 200
    q, tensors, config = example("gptq", "int4-g32", name=name)
    config["quantization_config"]["dynamic"] = {"(a*)*(a|aa)+b": {"bits": 8}}
    assert_reads(save(tmp_path, tensors, config), q, name)


def test_compressed_tensors_groups(tmp_path):
    mix = {
        "q": ("ct-packed", "uint4-g32"),
        "k": ("ct-float", "nvfp4"),
        "v": ("ct-float", "fp8-channel"),
        "o": ("ct-packed", "int8-g64"),
    }
    targets = {"q": "Linear", "k": "re:.*[kv]_proj$", "v": f"{ATTENTION}.v_proj", "o": r"re:.*\.o_"}
    groups = {}
    for letter, spelling in mix.items():
        settings = example(*spelling)[2]["quantization_config"]
        group = settings["config_groups"]["group_0"]
        groups[letter] = group | {"targets": [targets[letter]], "format": settings["format"]}
    settings |= {"format": "mixed-precision", "config_groups": groups, "ignore": ["re:.*up_proj"]}
    assert_mixes(tmp_path, mix | {"up": ("float", "bf16")}, {"quantization_config": settings})


def test_mlx_overrides(tmp_path):
    """8 bits in groups of 32 and 4 bits in groups of 64 have tensors of the same shapes."""
    settings = {
        "group_size": 32,
        "bits": 4,
        "mode": "mxfp4",
        f"{ATTENTION}.k_proj": {"group_size": 32, "bits": 8},
        f"{ATTENTION}.v_proj": {"group_size": 64, "bits": 4, "mode": "affine"},
        f"{ATTENTION}.o_proj": False,
        f"{ATTENTION}.q_proj": True,
    }
    formats = {"q": "mxfp4", "k": "uint8-g32-offset", "v": "uint4-g64-offset"}
    mix = {letter: ("mlx", format) for letter, format in formats.items()}
    assert_mixes(tmp_path, mix | {"o": ("float", "bf16")}, {"quantization": settings})


@pytest.mark.parametrize("dialect", ["ct-packed", "gptq"])
def test_a_hundred_thousand_tensors(tmp_path, dialect):
    """With a setting for each layer, a pass over all of them per layer would take minutes."""
    q, one, config = example(dialect, "uint4-g16", (8, 16), name="")
    names = [f"model.layers.{at // 500}.mlp.experts.{at % 500}.down_proj" for at in range(25_000)]
    settings = config["quantization_config"]
    if dialect == "gptq":
        exact = [f"+:^{re.escape(name)}$" for name in names]
        settings |= {"bits": 8, "dynamic": {pattern: {"bits": 4} for pattern in exact}}
    else:
        settings["config_groups"]["group_0"]["targets"] = names
        settings["ignore"] = [f"{name}_router" for name in names]
    tensors = {name + suffix: array for name in names for suffix, array in one.items()}
    checkpoint = nibblas.open_checkpoint(save(tmp_path, tensors, config, shards=7))
    assert (len(checkpoint.tensors), len(checkpoint)) == (100_000, 25_000 + 50)
    assert checkpoint.layers[STACK].shape == (500, 8, 16)
    assert_same_values(checkpoint[names[-1]], q)
