"""Checkpoints that must be refused, with a message that names the cause."""

import json
import os
import struct

import numpy as np
import pytest
from cli_support import TROUBLE, assemble, refusal, take_apart
from safetensors.numpy import save, save_file

GOOD = save({"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.uint8)})
HEADER, DATA = take_apart(GOOD)
EMPTY = '{"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}'


@pytest.fixture
def refuse(tmp_path):
    def refuse_contents(contents):
        file = tmp_path / "model.safetensors"
        file.write_bytes(contents)
        message = refusal("inspect", file, status=TROUBLE)
        assert "model.safetensors: " in message
        return message

    return refuse_contents


def test_a_file_cut_anywhere(refuse):
    for length in range(9):
        assert f"{length} bytes are too few" in refuse(GOOD[:length])
    for length in [*range(9, len(GOOD), 7), len(GOOD) - 1]:
        assert "truncated" in refuse(GOOD[:length])


def test_a_header_whose_length_cuts_it_anywhere(refuse):
    for length in range(1, len(HEADER.rstrip()), 3):
        refuse(assemble(HEADER[:length], DATA))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("a", {"dtype": "F24"}, 'tensor "a" has the unknown dtype "F24"'),
        ("a", {"dtype": 32}, '"dtype" must be a string, not 32'),
        ("a", {"dtype": "F16"}, "6 elements of F16, which do not make its 24 bytes"),
        ("b", {"dtype": "F4", "shape": [9]}, "9 elements of F4"),
        ("a", {"shape": [-2, -3]}, "shape [-2,-3]"),
        ("a", {"shape": [2.0, 3]}, "shape [2.0,3]"),
        ("a", {"shape": ["2", 3]}, 'shape ["2",3]'),
        ("a", {"shape": None}, "shape null"),
        ("a", {"shape": [2**64 + 6]}, "not a list of sizes"),
        ("a", {"shape": [2**32, 2**32, 0]}, "overflows"),
        ("a", {"shape": [2**59 + 6]}, f"{2**59 + 6} elements"),
        ("a", {"data_offsets": [24, 0]}, "data_offsets [24,0]"),
        ("a", {"data_offsets": [-4, 20]}, "data_offsets [-4,20]"),
        ("a", {"data_offsets": [0]}, "data_offsets [0]"),
        ("a", {"data_offsets": [0, 24, 28]}, "data_offsets [0,24,28]"),
        ("a", {"data_offsets": [2**62, 2**62 + 24]}, f"ends at byte {2**62 + 24}"),
        ("b", {"data_offsets": [23, 27]}, "byte 23 of the data, not 24, which leaves an overlap"),
        ("b", {"shape": [3], "data_offsets": [25, 28]}, "not 24, which leaves a hole"),
        ("b", {"shape": [0], "data_offsets": [4, 4]}, "overlap"),
        ("b", {"shape": [3], "data_offsets": [24, 27]}, "belong to no tensor"),
    ],
)
def test_an_inconsistent_tensor(refuse, name, change, cause):
    header = json.loads(HEADER)
    header[name] |= change
    assert cause in refuse(assemble(header, DATA))


@pytest.mark.parametrize("field", ["dtype", "shape", "data_offsets"])
def test_a_missing_field(refuse, field):
    header = json.loads(HEADER)
    del header["b"][field]
    assert f'tensor "b" has no {field}' in refuse(assemble(header, DATA))


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (" {}", "does not begin with '{'"),
        ("[]", "does not begin with '{'"),
        ("{} x", "at byte 11: text follows the object"),
        ("{}\0", "text follows the object"),
        (f'{{"a": {EMPTY},}}', "expected a quoted key"),
        (f"{{'a': {EMPTY}}}", "expected a quoted key"),
        (f'{{"a" {EMPTY}}}', "expected ':'"),
        (f'{{"a": {EMPTY} "b": {EMPTY}}}', "expected ',' or '}'"),
        (f'{{"a": {EMPTY}, "\\u0061": {EMPTY}}}', 'duplicate key "a"'),
        ('{"a": {"dtype": "U8", "dtype": "I8"}}', 'duplicate key "dtype"'),
        ('{"__metadata__": {"k": "1", "k": "2"}}', 'duplicate key "k"'),
        ('{"__metadata__": {"k": 1}}', 'metadata "k" must be a string, not 1'),
        ('{"__metadata__": []}', '"__metadata__" must be a JSON object'),
        ('{"a": [1]}', '"a" must be a JSON object'),
        ('{"\\u001b[2J": 1}', '"\\x1b[2J" must be a JSON object'),
        (f'{{"a\\u0000b": {EMPTY}}}', "holds a NUL"),
        (b'{"\xff": {}}', "invalid utf-8"),
        ('{"a": {"x": ' + "[" * 10_000, "limit of 16 levels"),
        ('{"a": {"shape": [' + "1," * 40_000 + "1]}}", "limit of 65536 bytes"),
        ('{"' + "n" * 10_000 + '": {}}', "has no dtype"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_malformed_header(refuse, header, cause):
    assert cause in refuse(assemble(header))


def test_wrong_lengths(refuse):
    assert "the last 2 bytes belong to no tensor" in refuse(GOOD + b"..")
    assert f"{2**64 - 1} bytes" in refuse(b"\xff" * 8 + GOOD[8:])
    assert "empty" in refuse(bytes(8) + GOOD[8:])


def test_a_header_past_the_limit(tmp_path):
    file = tmp_path / "model.safetensors"
    file.write_bytes(struct.pack("<Q", 100_000_001) + b"{")
    os.truncate(file, 100_000_009)
    assert "past the limit of 100000000" in refusal("inspect", file, status=TROUBLE)


def test_a_git_lfs_pointer(refuse):
    assert "Git LFS pointer" in refuse(b"version https://git-lfs.github.com/spec/v1\n")


def test_paths_that_hold_no_checkpoint(tmp_path):
    assert "No such file" in refusal("inspect", tmp_path / "missing", status=TROUBLE)
    assert "no safetensors file" in refusal("inspect", tmp_path, status=TROUBLE)
    os.mkfifo(tmp_path / "a.safetensors")
    assert "not a regular file" in refusal("inspect", tmp_path, status=TROUBLE)
    (tmp_path / "b.safetensors").write_bytes(GOOD)
    assert "2 files match" in refusal("inspect", tmp_path, status=TROUBLE)


def test_a_download_that_stopped_after_one_shard(tmp_path):
    (tmp_path / "model-00001-of-00002.safetensors").write_bytes(GOOD)
    assert "shards but no model.safetensors.index" in refusal("inspect", tmp_path, status=TROUBLE)


def test_a_model_saved_over_another(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(GOOD)
    (tmp_path / "shard").write_bytes(GOOD)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "shard"}}')
    assert "two models" in refusal("inspect", tmp_path, status=TROUBLE)


def test_a_message_keeps_the_letters_of_any_language(tmp_path):
    message = refusal("inspect", tmp_path / "modèle 模型 🤗\u202e\x9b\udce6", status=TROUBLE)
    assert "modèle 模型 🤗\\xe2\\x80\\xae\\xc2\\x9b\\xe6: No such file" in message


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ('{"weight_map": {"a": "../outside"}}', '"../outside" is not a file within'),
        ('{"weight_map": {"a": "sub/..//../outside"}}', "is not a file within"),
        ('{"weight_map": {"a": "ROOT/outside"}}', "is not a file within"),
        ('{"weight_map": {"a": ""}}', "is not a file within"),
        ('{"weight_map": {"a": "sub"}}', "not a regular file"),
        ('{"weight_map": {"a": "absent"}}', "absent: No such file"),
        ('{"weight_map": {"a": "' + "x" * 5000 + '"}}', "too long"),
        ('{"weight_map": {"a": "one\\u0000"}}', "holds a NUL"),
        ('{"weight_map": {"a": 1}}', '"a" must be a string, not 1'),
        ('{"weight_map": {"c": "one"}}', 'tensor "c" is not in its shard "one"'),
        ('{"weight_map": {"c": "two", "a": "two"}}', 'tensor "a" is not in its shard "two"'),
        ('{"weight_map": {"b": "one", "c": "two", "a": "two"}}', '"a" is not in its shard'),
        ('{"weight_map": {"a": "one", "b": "./one"}}', "is also in"),
        ('{"weight_map": {"a": "one", "a": "one"}}', 'duplicate key "a"'),
        ('{"weight_map": {"a": "model.safetensors.index.json"}}', "is not in its shard"),
        ('{"weight_map": []}', '"weight_map" must be a JSON object'),
        ('{"metadata": {}}', '"weight_map" is missing or empty'),
        ('{"weight_map": {"a": "one"', "invalid JSON"),
        ("", "empty"),
    ],
    ids=lambda value: value[:50],
)
def test_a_bad_index(tmp_path, index, cause):
    folder = tmp_path / "model"
    (folder / "sub").mkdir(parents=True)
    (tmp_path / "outside").write_bytes(GOOD)
    (folder / "one").write_bytes(GOOD)
    save_file({"c": np.ones(1)}, folder / "two")
    (folder / "model.safetensors.index.json").write_text(index.replace("ROOT", str(tmp_path)))
    assert cause in refusal("inspect", folder, status=TROUBLE)
