"""Every convention, whole and in shards, against the weight that was written."""

import numpy as np
import pytest
import reference
from dialects import DIALECTS, SPELLINGS
from folders import EXPERTS, LAYER, STACK, assert_reads, assert_same_values, example, save, write
from reference import BF16, BOUNDS, E8M0
from samples import assert_same_bits, gaussian

import nibblas

TRIALS = 6


def random_cut(rng, length):
    begin = int(rng.integers(length))
    return slice(begin, int(rng.integers(begin, length)) + 1)


def random_layer(rng, dialect, format, experts=()):
    written = DIALECTS[dialect]
    shape = written.round_up(format, *map(int, rng.integers(1, [rng.choice([20, 300]), 400])))
    act_order = written.act_order and "-g" in format and rng.random() < 0.5
    return written.random_weight(rng, format, (*experts, *shape), act_order)


@pytest.mark.parametrize(("dialect", "format"), [s for s in SPELLINGS if s[0] != "gpt-oss"])
def test_a_dense_layer_and_its_shards(tmp_path, dialect, format):
    rng = np.random.default_rng(SPELLINGS.index((dialect, format)))
    for trial in range(TRIALS):
        q = random_layer(rng, dialect, format)
        folder = write(tmp_path / str(trial), dialect, q, shards=1 + trial % 2)
        checkpoint = nibblas.open_checkpoint(folder)
        layer = checkpoint.layers[LAYER]
        assert list(checkpoint) == [LAYER]
        assert (layer.convention, layer.format) == (DIALECTS[dialect].convention, format)
        assert layer.shape == q.shape
        assert_same_values(checkpoint[LAYER], q)

        for _ in range(4):
            rows, columns = (random_cut(rng, length) for length in q.shape)
            shard = q[rows, columns]
            read = checkpoint.read(LAYER, rows=rows, columns=columns)
            assert_same_bits(read.dequantize(), shard.dequantize())
        x = gaussian(rng, (3, shard.shape[1]))
        y = nibblas.matmul(x, checkpoint.pack(LAYER, rows=rows, columns=columns))
        reference.product(x, reference.decode(q)[rows, columns]).check(y, BOUNDS["accurate"])


@pytest.mark.parametrize(("dialect", "format"), SPELLINGS)
def test_a_stack_of_experts_and_its_shards(tmp_path, dialect, format):
    rng = np.random.default_rng(SPELLINGS.index((dialect, format)))
    for experts in (1, 3, 12):  # in the order of their names, expert 10 comes before expert 2
        q = random_layer(rng, dialect, format, (experts,))
        checkpoint = nibblas.open_checkpoint(write(tmp_path / str(experts), dialect, q))
        assert checkpoint.layers[STACK].shape == q.shape
        assert_same_values(checkpoint[STACK], q)

        cuts = tuple(random_cut(rng, length) for length in q.shape)
        part = dict(zip(["experts", "rows", "columns"], cuts, strict=True))
        assert_same_bits(checkpoint.read(STACK, **part).dequantize(), q[cuts].dequantize())
        values = reference.decode(q)[cuts]
        x, ids = gaussian(rng, (2, values.shape[2])), np.tile(np.arange(len(values)), (2, 1))
        y = nibblas.matmul_experts(x, checkpoint.pack(STACK, **part), ids)
        reference.expert_product(x, values, ids).check(y, BOUNDS["accurate"])


@pytest.mark.parametrize(("dialect", "format"), [s for s in SPELLINGS if s[0] != "gpt-oss"])
def test_projections_packed_as_one_keep_their_own_scales(tmp_path, dialect, format):
    rng, written = np.random.default_rng(1), DIALECTS[dialect]
    weights = {
        f"model.layers.0.self_attn.{name}_proj": written.random_weight(rng, format, (rows, 256))
        for name, rows in zip("qkv", (136, 8, 40), strict=True)
    }
    tensors = {}
    for name, q in weights.items():
        tensors |= written.tensors(name, q)
    checkpoint = nibblas.open_checkpoint(save(tmp_path, tensors, written.config(q)))
    x, values = gaussian(rng, (2, 256)), np.vstack([*map(reference.decode, weights.values())])
    y = nibblas.matmul(x, checkpoint.pack(list(weights)))
    reference.product(x, values).check(y, BOUNDS["accurate"])


def test_each_expert_of_a_stack_is_a_layer_too(tmp_path):
    q = DIALECTS["modelopt"].random_weight(np.random.default_rng(2), "nvfp4", (3, 8, 32))
    for expert in range(3):
        assert_reads(write(tmp_path, "modelopt", q), q[expert], f"{EXPERTS}.{expert}.down_proj")


def test_block_fp8_experts_in_one_tensor(tmp_path):
    q, tensors, config = example("fp8", "fp8-block", (3, 200, 136))
    save(tmp_path, dict(zip([STACK, f"{STACK}_scale_inv"], tensors.values(), strict=True)), config)
    assert_reads(tmp_path, q, STACK)


@pytest.mark.parametrize(
    ("dialect", "format", "suffix", "change"),
    [
        ("gptq", "int4-g32", ".g_idx", None),
        ("gptq", "int4-g32", ".scales", lambda scales: scales.astype(np.float32)),
        ("ct-packed", "int4-g32", ".weight_scale", lambda scales: scales.astype(np.float32)),
        ("ct-packed", "int4-g32", ".weight_shape", lambda shape: shape.astype(np.int32)),
        ("ct-packed", "int4-g32", ".weight_g_idx", lambda _: np.full(128, -1, np.int32)),
        ("ct-float", "mxfp4", ".weight_scale", lambda scales: scales.view(E8M0)),
        ("ct-float", "fp8-tensor", ".weight_scale", lambda scale: scale.reshape(())),
        ("ct-float", "fp8-channel", ".weight_scale", np.ravel),
        ("ct-float", "nvfp4", ".weight_global_scale", lambda scale: scale.reshape(())),
        ("modelopt", "nvfp4", ".weight_scale_2", np.atleast_1d),
        ("modelopt", "fp8-tensor", ".weight_scale", np.atleast_1d),
        ("modelopt", "fp8-block", ".weight_scale", lambda scales: scales[:, 0, :, 0]),
        ("quark", "mxfp4", ".weight_scale", lambda scales: scales.view(E8M0)),
        ("gpt-oss", "mxfp4", "_scales", lambda scales: scales.view(E8M0)),
    ],
)
def test_a_tensor_spelled_as_other_files_spell_it(tmp_path, dialect, format, suffix, change):
    q, tensors, config = example(dialect, format)
    stored = tensors.pop(LAYER + suffix, None)
    if change:
        tensors[LAYER + suffix] = change(stored)
    assert_reads(save(tmp_path, tensors, config), q)


@pytest.mark.parametrize("dtype", [np.float32, BF16, E8M0])
def test_block_fp8_scales_that_are_powers_of_two(tmp_path, dtype):
    q, _, config = example("fp8", "fp8-block", (130, 130))
    scales = np.float32([[2**-127, 2**-9], [1, 2**100]])
    q = nibblas.Quantized(q.format, q.shape, codes=q.codes, scales=scales)
    tensors = DIALECTS["fp8"].tensors(LAYER, q) | {
        f"{LAYER}.weight_scale_inv": scales.astype(dtype)
    }
    config["quantization_config"]["scale_fmt"] = "ue8m0"
    assert_reads(save(tmp_path, tensors, config), q)


def test_four_bit_integers_stored_one_to_a_byte(tmp_path):
    """llmcompressor's W4A8 scheme."""
    q, tensors, config = example("ct-int", "int4-g32")
    assert_reads(save(tmp_path, tensors, config), q)


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name != "float"])
def test_float_layers_beside_quantized_ones(tmp_path, dialect):
    _, tensors, config = example(dialect, DIALECTS[dialect].formats[0])
    head, head_tensors, _ = example("float", "bf16", name="lm_head")
    norm = {"model.norm.weight": np.ones(128, BF16)}
    checkpoint = nibblas.open_checkpoint(save(tmp_path, tensors | head_tensors | norm, config))
    assert list(checkpoint) == ["lm_head", LAYER]
    assert_same_values(checkpoint["lm_head"], head)
    assert_same_bits(checkpoint.tensors["model.norm.weight"], norm["model.norm.weight"])
