"""Opening checkpoints. tests/conventions and tests/producers check each convention's values."""

import json
import pickle

import numpy as np
import pytest
import torch
from reference import BF16
from safetensors.torch import save_file
from samples import assert_same_arrays, assert_same_bits, gaussian, random_weight
from tensors import assert_holds, tensor

import nibblas

CONFIG = {
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
}
EXPERTS = [f"mlp.experts.{index}.up_proj" for index in range(3)]


@pytest.fixture
def model(rng, tmp_path):
    """A folder's contents: quantized layers, and other tensors."""
    layers = {name: random_weight(rng, "uint4-g32", (16, 64)) for name in ["proj", *EXPERTS]}
    arrays = {
        f"{name}.{suffix}": array
        for name, q in layers.items()
        for suffix, array in nibblas.export_layer(q, "gptq").tensors.items()
    }
    arrays |= {f"{name}.bias": gaussian(rng, (16,), np.float16) for name in EXPERTS}
    arrays |= {"head.weight": gaussian(rng, (40, 64), BF16), "wide.weight": gaussian(rng, (8, 64))}
    arrays |= {"steps": np.array(7)}
    save_file({name: tensor(a) for name, a in arrays.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(CONFIG | {"limit": float("inf")}))
    return layers, arrays


@pytest.fixture
def checkpoint(model, tmp_path):
    return nibblas.open_checkpoint(tmp_path)


def is_mapped(folder):
    with open("/proc/self/maps") as maps:
        return str(folder) in maps.read()


def assert_same_products(rng, weight, expected):
    assert (weight.format, weight.shape) == (expected.format, expected.shape)
    x, ids = gaussian(rng, (2, weight.shape[-1])), [[0, 1], [1, 2]]
    assert_same_bits(*(nibblas.matmul_experts(x, each, ids) for each in (weight, expected)))


def test_it_is_a_mapping(model, checkpoint, tmp_path):
    layers, arrays = model
    assert list(checkpoint) == ["head", *EXPERTS, "mlp.experts.up_proj", "proj"]
    assert list(checkpoint.layers) == [*checkpoint, "wide"]
    for name, q in layers.items():
        assert_same_arrays(checkpoint[name], q)
    assert_same_bits(dict(checkpoint)["head"].dequantize(out_dtype=BF16), arrays["head.weight"])
    for name in ["wide", "steps", "proj\0", "\ud800", None]:
        assert name not in checkpoint
        assert checkpoint.get(name) is None
    assert checkpoint.config == CONFIG | {"limit": float("inf")}
    assert checkpoint.quantization == CONFIG["quantization_config"]
    assert (checkpoint.convention, checkpoint.folder) == ("gptq", tmp_path)


def test_tensors_are_read_only_views(model, checkpoint):
    _, arrays = model
    assert list(checkpoint.tensors) == sorted(arrays)
    for name, view in checkpoint.tensors.items():
        assert_same_bits(view, arrays[name])
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.flags.writeable = True
    assert np.shares_memory(checkpoint["head"].codes, checkpoint.tensors["head.weight"])


def test_every_dtype(tmp_path):
    names = (
        "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64"
    )
    names += " complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu"
    tensors = {name: torch.ones(3).to(getattr(torch, name)) for name in names.split()}
    nibbles = torch.arange(6, dtype=torch.uint8)
    others = {"nibbles": nibbles.view(torch.float4_e2m1fn_x2), "nothing": torch.ones(0)}
    save_file(tensors | others, tmp_path / "file.safetensors")
    views = nibblas.open_checkpoint(bytes(tmp_path / "file.safetensors")).tensors
    for name, expected in (tensors | others | {"nibbles": nibbles}).items():
        assert (views[name].shape, views[name].dtype.name) == (
            expected.shape,
            str(expected.dtype)[6:],
        )
    for name, expected in tensors.items():
        assert_holds(expected, views[name])


def test_a_stack_describes_its_members(model, checkpoint):
    layers, arrays = model
    stack, member = checkpoint.layers["mlp.experts.up_proj"], checkpoint.layers[EXPERTS[1]]
    assert (stack.format, stack.convention, stack.shape) == ("uint4-g32", "gptq", (3, 16, 64))
    assert (stack.members, member.stack, member.members) == (tuple(EXPERTS), stack.name, ())
    assert {*stack.tensors, *stack.extras} == {name for name in arrays if "experts" in name}
    assert stack.nbytes == sum(arrays[name].nbytes for name in stack.tensors)
    assert_same_bits(checkpoint.bias(stack.name), np.stack([arrays[f"{e}.bias"] for e in EXPERTS]))
    assert checkpoint.bias("proj") is None

    shard = checkpoint.read(
        stack.name, experts=slice(1, None), rows=slice(3, -2), columns=slice(7, 40)
    )
    expected = np.stack([layers[name].dequantize() for name in EXPERTS])[1:, 3:-2, 7:40]
    assert_same_bits(shard.dequantize(), expected)
    assert_same_bits(pickle.loads(pickle.dumps(shard)).dequantize(), expected)


def test_expand(model, checkpoint):
    layers, arrays = model
    assert_same_bits(checkpoint.expand("wide", rows=slice(2, 5)), arrays["wide.weight"][2:5])
    out = torch.empty(9, 16, dtype=torch.bfloat16).T
    assert checkpoint.expand("proj", columns=slice(-9, None), out=out) is out
    assert_holds(out, layers["proj"][:, -9:].dequantize(out_dtype=BF16))


def test_pack(rng, model, checkpoint):
    name, (_, arrays) = "mlp.experts.up_proj", model
    whole, rows = checkpoint[name], [slice(9, None), slice(3)]
    weight = checkpoint.pack([name, name], experts=slice(2), rows=rows, columns=slice(5, 50))
    assert_same_products(rng, weight, nibblas.pack([whole[:2, cut, 5:50] for cut in rows]))

    weight = checkpoint.pack(
        "head", columns=slice(33), format="nvfp4", rounding="search", axes="transposed"
    )
    expected = nibblas.quantize(arrays["head.weight"].T, "nvfp4", rounding="search")[:, :33]
    assert_same_products(rng, weight, nibblas.pack(expected))


@pytest.mark.parametrize(
    "take",
    [lambda c: c.tensors["head.weight"][3:], lambda c: c["head"][3:].codes.view(BF16)],
    ids=["tensor", "layer"],
)
def test_a_view_keeps_the_mapping_until_it_dies(model, tmp_path, take):
    with nibblas.open_checkpoint(tmp_path) as checkpoint:
        view, tensors = take(checkpoint), checkpoint.tensors
        checkpoint.release("head")
        checkpoint.release("head.weight")
    for call in [
        lambda: take(checkpoint),
        lambda: tensors["steps"],
        lambda: checkpoint.pack("proj"),
    ]:
        with pytest.raises(ValueError, match="closed"):
            call()
    assert is_mapped(tmp_path)
    assert_same_bits(view, model[1]["head.weight"][3:])
    del view
    assert not is_mapped(tmp_path)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c["wide"], KeyError, "wide is float32"),
        (lambda c: c.pack("wide"), ValueError, "f32"),
        (lambda c: c.pack(["proj", "other"]), KeyError, "other"),
        (lambda c: c.release("other"), KeyError, "other"),
        (lambda c: c.read("proj", rows=slice(0, 0)), ValueError, "leaves nothing"),
        (lambda c: c.read("proj", rows=3), ValueError, "by 3"),
        (lambda c: c.read("proj", experts=slice(1)), ValueError, "has none"),
        (lambda c: c.pack([]), ValueError, "0 names"),
        (lambda c: c.pack("proj", rows=[None, None]), ValueError, "each of 1 layers"),
        (lambda c: c.pack("head", axes="turned"), ValueError, "turned"),
        (lambda c: c.pack("head", format="int5"), ValueError, "int5"),
    ],
)
def test_is_refused(checkpoint, call, error, message):
    with pytest.raises(error, match=message):
        call(checkpoint)


def test_file_errors(model, tmp_path):
    file = tmp_path / "model.safetensors"
    with pytest.raises(FileNotFoundError, match="missing"):
        nibblas.open_checkpoint(tmp_path / "missing")
    with pytest.raises(NotADirectoryError):
        nibblas.open_checkpoint(file / "inside")
    with pytest.raises(ValueError, match="path is 3"):
        nibblas.open_checkpoint(3)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=file.name):
        nibblas.open_checkpoint(tmp_path)
    file.unlink()
    with pytest.raises(OSError, match="no safetensors file"):
        nibblas.open_checkpoint(tmp_path)
