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
    assert list(checkpoint) == ["head", *EXPERTS, "mlp.experts.up_proj", "proj", "wide"]
    assert list(checkpoint.layers) == list(checkpoint)
    for name, q in layers.items():
        assert_same_arrays(checkpoint[name], q)
    assert_same_bits(dict(checkpoint)["head"].dequantize(out_dtype=BF16), arrays["head.weight"])
    for name in ["steps", "proj\0", "\ud800", None]:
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


def float_model(folder, shapes, **config):
    folder.mkdir(exist_ok=True)
    random = torch.Generator().manual_seed(0)
    tensors = {
        f"{name}.weight": torch.randn(shape, generator=random).bfloat16() * (1 + index)
        for index, (name, shape) in enumerate(shapes.items())
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return nibblas.open_checkpoint(folder)


def test_layers_have_roles(tmp_path):
    roles = {
        "embed_tokens": "embedding",
        "lm_head": "head",
        "layers.0.self_attn.o_proj": "linear",
        "layers.0.mixer.unheard_of": "other",
        "layers.0.mlp.gate": "router",
        "layers.0.mlp.router.layer": "router",
        "layers.0.mlp.experts.0.w1": "expert",
        "layers.0.mlp.experts.1.w1": "expert",
        "layers.0.mlp.shared_experts.up_proj": "linear",
        "mtp.layers.0.mlp.gate": "router",
        "visual.blocks.0.mlp.fc1": "linear",
    }
    shapes = dict.fromkeys(roles, (8, 8)) | {"layers.1.mlp.gate": (2048, 8)}
    layers = float_model(tmp_path, shapes).layers
    roles |= {"layers.0.mlp.experts.w1": "expert", "layers.1.mlp.gate": "other"}
    assert {name: layer.role for name, layer in layers.items()} == roles
    assert [name for name in layers if layers[name].in_tower] == ["visual.blocks.0.mlp.fc1"]
    assert [name for name in layers if layers[name].in_draft] == ["mtp.layers.0.mlp.gate"]
    alone = float_model(tmp_path / "vision", {"visual.blocks.0.mlp.fc1": (8, 8)}).layers
    assert not alone["visual.blocks.0.mlp.fc1"].in_tower


def test_nvfp4_is_packed_to_the_values_of_the_command(tmp_path):
    sets = [
        [f"layers.0.attn.{p}_proj" for p in "gkqv"],  # this architecture fuses its gate too
        ["layers.0.attn.o_proj"],
        ["layers.0.attn.l.q_proj"],
        *([f"layers.0.mlp.experts.{e}.w{i}" for i in (1, 3)] for e in (0, 1)),
    ]
    shapes = {name: (32, 64) for names in sets for name in names}
    source = float_model(tmp_path / "in", shapes, architectures=["Step5ForCausalLM"])
    nibblas.quantize_checkpoint(source.folder, tmp_path / "out", "nvfp4", loader="nibblas")
    written = nibblas.open_checkpoint(tmp_path / "out")
    x = np.eye(64, dtype=np.float32)
    for names in sets:
        largest = max(abs(source.expand(name)).max() for name in names)
        for name in names:
            assert source.layers[name].fused == tuple(names)
            assert written[name].global_scale == pytest.approx(largest / (6 * 448))
            found = nibblas.matmul(x, source.pack(name, format="nvfp4"))
            np.testing.assert_allclose(found.T, written.expand(name), rtol=1e-5)
    stack, ids = "layers.0.mlp.experts.w1", np.ones((64, 1), np.int32)
    found = nibblas.matmul_experts(x, source.pack(stack, format="nvfp4"), ids)[:, 0]
    np.testing.assert_allclose(found.T, written.expand(stack)[1], rtol=1e-5)


def test_expand(model, checkpoint):
    layers, arrays = model
    assert_same_bits(checkpoint.expand("wide", rows=slice(2, 5)), arrays["wide.weight"][2:5])
    assert_same_bits(checkpoint["wide"].dequantize(), arrays["wide.weight"])
    identity = np.eye(64, dtype=np.float32)
    assert_same_bits(nibblas.matmul(identity, checkpoint.pack("wide")).T, arrays["wide.weight"])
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
