"""Checkpoints that must open."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
from cli_support import assemble, run, run_json
from safetensors.numpy import save_file

TENSORS = {
    "b.weight": np.ones((3, 5), ml_dtypes.bfloat16),
    "a.weight": np.ones((2, 3, 4), np.float32),
    "half": np.ones(7, np.float16),
    "scalar": np.array(3, np.int64),
    "empty": np.ones((0, 4), np.float32),
    "also empty": np.ones((4, 0), np.uint8),
    "mask": np.ones(3, bool),
    "größe.重み": np.ones(2, np.uint8),
}

BITS = {
    4: ["F4"],
    6: ["F6_E2M3", "F6_E3M2"],
    8: ["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"],
    16: ["I16", "U16", "F16", "BF16"],
    32: ["I32", "U32", "F32"],
    64: ["I64", "U64", "F64", "C64"],
}


def listing(path, **options):
    tensors = run_json("inspect", path, **options)["tensors"]
    return [(t["name"], t["dtype"], t["shape"], t["bytes"]) for t in tensors]


def official_listing(*files):
    return sorted(
        (name, t["dtype"], t["shape"], len(t["data"]))
        for file in files
        for name, t in safetensors.deserialize(file.read_bytes())
    )


def write_shards(folder):
    names = list(TENSORS)
    weight_map = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(names)}
    for shard in set(weight_map.values()):
        save_file({n: TENSORS[n] for n in names if weight_map[n] == shard}, folder / shard)
    index = {"metadata": {"total_size": 1}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return weight_map


def test_a_file_lists_as_the_safetensors_package_reads_it(tmp_path):
    file = tmp_path / "weights.safetensors"
    save_file(TENSORS, file, metadata={"format": "pt", "notes": "x" * 200_000})
    assert listing(file) == official_listing(file)

    report = run_json("inspect", file)
    assert report["dtypes"]["F32"] == {"tensors": 2, "elements": 24, "bytes": 96}
    assert report["total"]["bytes"] == sum(t.nbytes for t in TENSORS.values())


def test_text_shows_each_tensor_and_the_total(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    lines = [" ".join(line.split()) for line in run("inspect", tmp_path).stdout.splitlines()]
    assert "BF16 [3, 5] 30 B b.weight" in lines
    assert "I64 [] 8 B scalar" in lines
    assert "U8 [2] 2 B größe.重み" in lines
    assert lines[-1] == "total 8 tensors, 52 elements, 153 B"


def test_every_dtype_has_its_size(tmp_path):
    header, end = {}, 0
    for bits, dtypes in BITS.items():
        for dtype in dtypes:
            header[dtype] = {"dtype": dtype, "shape": [8], "data_offsets": [end, end + bits]}
            end += bits
    file = tmp_path / "model.safetensors"
    file.write_bytes(assemble(dict(reversed(header.items())), bytes(end)))
    assert listing(file) == official_listing(file)


@pytest.mark.parametrize(
    "header",
    [
        "{}",
        '{"__metadata__": null}   ',
        '{ "__metadata__" : {} ,\n"t" : {"shape":[0], "data_offsets":[0,0], "dtype":"U8"} }',
        '{"t": {"dtype":"U8", "shape":[0], "data_offsets":[0,0], "more": {"a": [1.5, null]}}}',
        '{"\\u00e9\\ud83d\\ude00\\"\\\\": {"dtype":"U8", "shape":[0], "data_offsets":[0,0]}}',
    ],
)
def test_unusual_headers_that_the_safetensors_package_accepts(tmp_path, header):
    file = tmp_path / "model.safetensors"
    file.write_bytes(assemble(header))
    assert listing(file) == official_listing(file)


def test_shards_open_by_folder_or_by_index(tmp_path):
    weight_map = write_shards(tmp_path)
    expected = official_listing(*tmp_path.glob("*.safetensors"))
    save_file({"stray": np.ones(1)}, tmp_path / "consolidated.safetensors")

    assert listing(f"{tmp_path}/") == expected
    assert listing("model.safetensors.index.json", cwd=tmp_path) == expected
    files = {t["name"]: t["file"] for t in run_json("inspect", tmp_path)["tensors"]}
    assert files == {name: str(tmp_path / shard) for name, shard in weight_map.items()}


def test_a_hugging_face_cache_of_links_opens(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    write_shards(snapshot)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert listing(snapshot) == official_listing(*snapshot.glob("*.safetensors"))


def test_a_folder_opens_by_its_only_file_unless_it_has_a_model_file(tmp_path):
    save_file({"adapter": np.ones(1)}, tmp_path / "adapter.safetensors")
    assert listing(tmp_path)[0][0] == "adapter"
    save_file({"model": np.ones(1)}, tmp_path / "model.safetensors")
    assert listing(tmp_path) == [("model", "F64", [1], 8)]


def test_control_characters_in_names_and_paths_stay_text(tmp_path):
    name = 'a\x1b[2J\n\x7f\x9b\u202e"\\'
    file = tmp_path / "\udcff\x1b.safetensors"
    save_file({name: np.ones(1)}, tmp_path / "plain")
    (tmp_path / "plain").rename(file)

    assert 'a\\x1b[2J\\x0a\\x7f\\xc2\\x9b\\xe2\\x80\\xae"\\\n' in run("inspect", file).stdout
    output = run("inspect", file, "--json").stdout
    assert output[:-1].isprintable()
    [tensor] = json.loads(output)["tensors"]
    assert (tensor["name"], tensor["file"]) == (name, f"{tmp_path}/\ufffd\x1b.safetensors")


def test_200_000_tensors_through_an_index(tmp_path):
    names = [f"layers.{i % 61}.experts.{i}.weight" for i in range(200_000)]
    header = {
        name: {"dtype": "U8", "shape": [1], "data_offsets": [i, i + 1]}
        for i, name in enumerate(names)
    }
    (tmp_path / "shard").write_bytes(assemble(header, bytes(len(names))))
    index = {"weight_map": dict.fromkeys(names, "shard")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [name for name, *_ in listing(tmp_path)] == sorted(names)
