"""bitsandbytes' 4-bit layers, against bitsandbytes itself."""

import json

import numpy as np
import pytest
import torch
import transformers
from bitsandbytes import functional as bnb
from folders import EXPERTS, LAYER, STACK, load, refusal, save
from reference import BF16, BOUNDS, decode, product, unpacked_codes
from samples import assert_same_bits, gaussian

import nibblas

CONFIG = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
FORMATS = {"nf4": "nf4", "fp4": "bnb-fp4"}
WEIGHT = f"{LAYER}.weight"
STATE = f"{WEIGHT}.quant_state.bitsandbytes__nf4"
each_type = pytest.mark.parametrize("quant_type", FORMATS)


@pytest.fixture(autouse=True)
def _without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def as_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BF16)
    return tensor.numpy()


def stored(shape, name=WEIGHT, seed=0, quant_type="nf4", **options):
    """A random weight's tensors, and the values that bitsandbytes expands them to."""
    rng = np.random.default_rng(seed)
    weights = gaussian(rng, shape) * np.float32(2 ** rng.uniform(-2, 2, (*shape[:-1], 1)))
    codes, state = bnb.quantize_4bit(torch.from_numpy(weights), quant_type=quant_type, **options)
    tensors = {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    tensors = {key: as_array(value) for key, value in (tensors | {name: codes}).items()}
    return tensors, bnb.dequantize_4bit(codes, state).numpy()


def assert_runs(checkpoint, name, values, **cuts):
    x = gaussian(np.random.default_rng(1), (3, values.shape[1]))
    y = nibblas.matmul(x, checkpoint.pack(name, **cuts))
    product(x, values.astype(float)).check(y, BOUNDS["accurate"])


@each_type
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "blocksize", "suffix"),
    [
        ((150, 192), 64, ""),  # more than one block of nested scales
        ((24, 256), 128, "-g128"),
        ((24, 96), 64, "-g32"),  # blocks span rows
        ((5, 256), 1024, "-g256"),
        ((9, 37), 64, None),  # and so do bytes
    ],
)
def test_layers_have_exactly_its_values(tmp_path, quant_type, nested, shape, blocksize, suffix):
    tensors, values = stored(
        shape, quant_type=quant_type, compress_statistics=nested, blocksize=blocksize
    )
    checkpoint = nibblas.open_checkpoint(save(tmp_path, tensors, CONFIG))
    layer = checkpoint.layers[LAYER]
    assert layer.format == ("f32" if suffix is None else FORMATS[quant_type] + suffix)
    assert sorted(layer.tensors) == sorted(tensors)
    for rows, columns in np.s_[:, :], np.s_[2:4, 19:-3]:
        part = checkpoint.read(LAYER, rows=rows, columns=columns)
        np.testing.assert_array_equal(part.dequantize(), values[rows, columns], strict=True)
        assert_runs(checkpoint, LAYER, values[rows, columns], rows=rows, columns=columns)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32])
def test_codes_that_are_typed_as_floats(tmp_path, storage):
    tensors, values = stored((64, 128), quant_storage=storage)
    save(tmp_path, tensors, CONFIG)
    np.testing.assert_array_equal(nibblas.open_checkpoint(tmp_path)[LAYER].dequantize(), values)
    assert not nibblas.inspect_checkpoint(tmp_path).problems


@pytest.mark.parametrize("in_one_tensor", [False, True])
def test_experts(tmp_path, in_one_tensor):
    if in_one_tensor:
        tensors, values = stored((3, 24, 96), STACK, compress_statistics=True)
    else:
        names = [f"{EXPERTS}.{expert}.down_proj.weight" for expert in range(3)]
        each = [stored((24, 96), name, i, compress_statistics=True) for i, name in enumerate(names)]
        tensors = {name: tensor for own, _ in each for name, tensor in own.items()}
        values = np.stack([own for _, own in each])
    checkpoint = nibblas.open_checkpoint(save(tmp_path, tensors, CONFIG, shards=2))
    np.testing.assert_array_equal(checkpoint[STACK].dequantize(), values)
    part = checkpoint.read(STACK, experts=slice(1, 3), rows=slice(5, 9))
    np.testing.assert_array_equal(part.dequantize(), values[1:, 5:9])
    y = nibblas.matmul_experts(np.eye(96, dtype="f4"), checkpoint.pack(STACK), np.full((96, 1), 2))
    np.testing.assert_allclose(y[:, 0].T, values[2], rtol=1e-6)


@each_type
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantizing_gives_its_scales_and_values(quant_type, dtype):
    weights = torch.from_numpy(gaussian(np.random.default_rng(2), (70, 320))).to(dtype)
    weights[3, :64] = 0
    codes, state = bnb.quantize_4bit(weights, quant_type=quant_type)
    q = nibblas.quantize(as_array(weights), FORMATS[quant_type])
    assert_same_bits(q.scales.ravel(), state.absmax.numpy())
    theirs = np.stack([codes >> 4, codes & 15], -1).ravel()
    table = state.code.numpy()  # in which FP4 has two zeros
    np.testing.assert_array_equal(table[unpacked_codes(q).ravel()], table[theirs])


def test_a_model_that_transformers_saved(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "float")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float",
        device_map="cpu",
        quantization_config=transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        ),
    )
    model.save_pretrained(folder := tmp_path / "nf4")
    assert not nibblas.inspect_checkpoint(folder).problems
    nibblas.convert_checkpoint(folder, tmp_path / "bf16", "bf16")
    floats, checkpoint = load(tmp_path / "bf16"), nibblas.open_checkpoint(folder)
    assert floats.keys() == load(tmp_path / "float").keys()
    assert "quantization_config" not in json.loads((tmp_path / "bf16/config.json").read_text())
    layers = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    assert len(layers) == 7
    for name, module in layers.items():
        values = bnb.dequantize_4bit(module.weight.data, module.weight.quant_state)
        np.testing.assert_array_equal(decode(checkpoint[name]).astype("f4"), values)
        np.testing.assert_array_equal(floats[f"{name}.weight"], as_array(values.bfloat16()))
    with pytest.raises(ValueError, match="try bf16"):
        nibblas.convert_checkpoint(folder, tmp_path / "gptq", "gptq")


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"quant_type": "fp4"}, "quant_type"),
        ({"blocksize": 0}, "blocksize"),
        ({"blocksize": 2**63 - 1}, "absmax"),
        ({"shape": [24, 64]}, "codes"),
        ({"shape": [24, -128]}, "shape"),
        ({"shape": [3072]}, "axes"),
        ({"shape": [2**40, 2**40]}, "rows"),
        ({"nested_blocksize": 16}, "nested_absmax"),
        ({"nested_offset": "a"}, "nested_offset"),
        ({"nested_dtype": "float16"}, "nested_dtype"),
        ({"padding": " " * 4096}, "4095 bytes"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(tmp_path, members, cause):
    tensors, _ = stored((24, 128), compress_statistics=True)
    state = json.loads(tensors[STATE].tobytes()) | members
    tensors[STATE] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    assert cause in refusal(save(tmp_path, tensors, CONFIG))


def test_a_missing_or_changed_tensor_is_refused(tmp_path):
    tensors, _ = stored((24, 128), compress_statistics=True)
    for name, tensor in tensors.items():
        others = {other: tensors[other] for other in tensors if other != name}
        assert "missing" in refusal(save(tmp_path, others, CONFIG)), name
        assert LAYER in refusal(save(tmp_path, others | {name: tensor[:-1]}, CONFIG)), name
    tensors[f"{WEIGHT}.quant_map"] = np.linspace(-1, 1, 16, dtype=np.float32)
    assert "quant_map" in refusal(save(tmp_path, tensors, CONFIG))


def test_transposed_experts_are_refused(tmp_path):
    tensors = stored((2, 32, 64), STACK)[0] | stored((2, 64, 64), f"{EXPERTS}.gate_up_proj")[0]
    assert "transposed" in refusal(save(tmp_path, tensors, CONFIG), STACK)
