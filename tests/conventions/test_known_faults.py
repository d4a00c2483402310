"""Cases that other readers of these conventions have got wrong."""

import json

import numpy as np
import pytest
import reference
from dialects import DIALECTS, awq_tensors, gptq_tensors, words
from folders import LAYER, STACK, assert_reads, example, header, refusal, save, write
from reference import BOUNDS, pack_nibbles
from samples import arrays_of, assert_same_bits, gaussian

import nibblas
from nibblas import _core
from nibblas._arrays import matrix

ACT_ORDER = ["gptq", "gptq-v2", "ct-packed"]


def with_zero_points(zeros, bits=4):
    """A weight of one group with these zero points."""
    q, _, _ = example("gptq", f"uint{bits}-g32", (len(zeros), 32))
    return nibblas.Quantized(q.format, q.shape, **arrays_of(q) | {"zeros": np.c_[zeros]})


def each_value_in_each_field(bits, others, least=0):
    per_word = 32 // bits
    zeros = np.full((2**bits - least, per_word, per_word), others)
    zeros[:, range(per_word), range(per_word)] = np.c_[least : 2**bits]
    return zeros.ravel()


def test_the_writers_give_the_published_words():
    codes = pack_nibbles(np.tile(np.c_[0:8], 32))
    q = nibblas.Quantized("int4-g32", (8, 32), codes=codes, scales=np.ones((8, 1), np.float16))
    assert awq_tensors(q)[".qweight"][0, 0] == 0x75316420
    assert gptq_tensors(q)[".qzeros"] == 0x77777777
    assert gptq_tensors(with_zero_points([0, *[8] * 7]))[".qzeros"] == 0x7777776F


@pytest.mark.parametrize("dialect", ["gptq", "gptq-v2"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("others", [0, 1, 8, 15])
def test_every_gptq_zero_point_in_every_field(tmp_path, dialect, bits, others):
    q = with_zero_points(each_value_in_each_field(bits, others), bits)
    assert_reads(write(tmp_path, dialect, q), q)


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_v1_from_an_unknown_producer(tmp_path, bits):
    """Producers disagree on how to take 1 from a zero point of 0, and on nothing else."""

    def anonymous(q):
        config = DIALECTS["gptq"].config(q)
        del config["quantization_config"]["meta"]
        by_field = words((q.zeros.T.astype(int) - 1) % 2**bits, bits)
        tensors = DIALECTS["gptq"].tensors(LAYER, q) | {f"{LAYER}.qzeros": by_field}
        return save(tmp_path, tensors, config)

    plain = with_zero_points(each_value_in_each_field(bits, 8, least=1)[:960], bits)
    assert_reads(anonymous(plain), plain)
    for field in range(32 // bits - 1):  # the last field has no neighbour to borrow from
        assert "ambiguous" in refusal(anonymous(with_zero_points(8 * (np.r_[:8] != field), bits)))


def test_stored_gptq_zero_points_are_not_overruled_by_sym(tmp_path):
    _, tensors, config = example("gptq-v2", "uint4-g32")
    config["quantization_config"]["sym"] = True
    assert "zero point" in refusal(save(tmp_path, tensors, config))


@pytest.mark.parametrize(
    ("format", "dialects"),
    [
        ("uint4-g32", ["gptq", "gptq-v2", "awq", "ct-packed"]),
        ("int4-g64", ["gptq", "gptq-v2", "awq", "ct-packed"]),
        ("uint8-g32", ["gptq", "gptq-v2", "ct-packed", "ct-int"]),
        ("mxfp4", ["ct-float", "gpt-oss", "quark", "mlx"]),
        ("mxfp8", ["ct-float", "modelopt", "mlx"]),
        ("nvfp4", ["ct-float", "modelopt"]),
        ("fp8-block", ["ct-float", "modelopt", "fp8"]),
        ("fp8-tensor", ["ct-float", "modelopt", "fp8", "quark"]),
    ],
)
def test_one_weight_in_each_convention_that_holds_it(tmp_path, format, dialects):
    q, _, _ = example(dialects[0], format, (2, 136, 192))
    for dialect in dialects:
        assert_reads(write(tmp_path / dialect, dialect, q), q, STACK)


@pytest.mark.parametrize("dialect", ACT_ORDER)
@pytest.mark.parametrize("ways", [2, 4])
def test_act_order_experts_split_along_their_inputs(tmp_path, dialect, ways):
    q, _, _ = example(dialect, "uint4-g32", (3, 72, 416), act_order=True)
    checkpoint = nibblas.open_checkpoint(write(tmp_path, dialect, q))
    x, ids = gaussian(np.random.default_rng(0), (2, 416)), np.int32([[0, 1], [2, 0]])
    cuts = [slice(part * 416 // ways, (part + 1) * 416 // ways) for part in range(ways)]
    y = sum(nibblas.matmul_experts(x[:, c], checkpoint.pack(STACK, columns=c), ids) for c in cuts)
    reference.expert_product(x, reference.decode(q), ids).check(y, BOUNDS["accurate"])


def test_a_stack_in_which_only_some_experts_are_reordered(tmp_path):
    q, _, _ = example("gptq", "int4-g32", (3, 8, 128), act_order=True)
    g_idx = np.stack([np.sort(q.g_idx[0]), q.g_idx[1], np.sort(q.g_idx[2])])
    q = nibblas.Quantized(q.format, q.shape, **arrays_of(q) | {"g_idx": g_idx})
    assert_reads(write(tmp_path, "gptq", q), q, STACK)
    weight = nibblas.open_checkpoint(tmp_path).pack(STACK)
    x, ids = gaussian(np.random.default_rng(0), (1, 128)), np.int32([[0, 1, 2]])
    expected = reference.expert_product(x, reference.decode(q), ids)
    expected.check(nibblas.matmul_experts(x, weight, ids), BOUNDS["accurate"])


def ordered_apart(names, shapes):
    """The second weight has no act-order, and each of the others has its own."""
    rng, dialect = np.random.default_rng(1), DIALECTS["gptq-v2"]
    weights = [dialect.random_weight(rng, "uint4-g32", s, i != 1) for i, s in enumerate(shapes)]
    tensors = {}
    for name, q in zip(names, weights, strict=True):
        tensors |= dialect.tensors(name, q)
    return weights, tensors, dialect.config(weights[1])


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("columns", [slice(None), slice(41, 230)])
def test_fused_projections_whose_act_orders_differ(tmp_path, columns, rows):
    weights, tensors, config = ordered_apart("qkv", [(72, 256), (24, 256), (40, 256)])
    values = np.vstack([reference.decode(q) for q in weights])[:, columns]
    rng = np.random.default_rng(0)
    x, bias = gaussian(rng, (rows, values.shape[1])), gaussian(rng, (136,))
    checkpoint = nibblas.open_checkpoint(save(tmp_path, tensors, config))
    y = nibblas.matmul(x, checkpoint.pack(["q", "k", "v"], columns=columns), bias=bias)
    reference.product(x, values, bias).check(y, BOUNDS["accurate"])
    at_once = nibblas.pack([q[:, columns] for q in weights])
    assert_same_bits(nibblas.matmul(x, at_once, bias=bias), y)
    np.testing.assert_array_equal(at_once.dequantize(), values)
    gradient = np.empty(values.shape, np.float32)
    identity = np.eye(len(values), dtype=np.float32)
    _core.matmul_backward(at_once._handle, 0, matrix(identity), matrix(gradient), "accurate")
    np.testing.assert_array_equal(gradient, values)


def test_experts_whose_gate_and_up_have_other_act_orders(tmp_path):
    shapes = [(3, 40, 128), (3, 40, 128), (3, 128, 40)]
    weights, tensors, config = ordered_apart(["gate", "up", "down"], shapes)
    checkpoint = nibblas.open_checkpoint(save(tmp_path, tensors, config))
    gate_up, down = checkpoint.pack(["gate", "up"]), checkpoint.pack("down")
    x, ids = gaussian(np.random.default_rng(0), (2, 128)), np.int32([[0, 2], [2, 1]])
    gate, up = (np.einsum("tsnk,tk->tsn", reference.decode(q)[ids], x) for q in weights[:2])
    both = nibblas.matmul_experts(x, gate_up, ids)
    expected = np.concatenate([gate, up], -1)
    assert np.linalg.norm(both - expected) < 1e-4 * np.linalg.norm(expected)
    inner = gate * (1 + np.tanh(gate / 2)) / 2 * up
    expected = np.einsum("tsnk,tsk->tn", reference.decode(weights[2])[ids], inner)
    y = nibblas.moe(x, gate_up, down, ids, np.ones((2, 2), np.float32))
    assert np.linalg.norm(y - expected) < 1e-3 * np.linalg.norm(expected)


def test_g_idx_counts_for_more_than_desc_act(tmp_path):
    q, tensors, config = example("gptq", "int4-g32", act_order=True)
    config["quantization_config"]["desc_act"] = False
    assert_reads(save(tmp_path, tensors, config), q)


@pytest.mark.parametrize("dialect", ACT_ORDER)
def test_a_g_idx_of_zeros_is_a_placeholder(tmp_path, dialect):
    _, ordered, act_order = example(dialect, "int4-g32", act_order=True)
    q, tensors, config = example(dialect, "int4-g32")
    tensors |= {name: 0 * array for name, array in ordered.items() if name.endswith("g_idx")}
    assert_reads(save(tmp_path, tensors, config), q)
    assert "all zeros" in refusal(save(tmp_path, tensors, act_order))
    in_one_group = arrays_of(q) | {"g_idx": np.zeros(q.shape[1], np.int32)}
    with pytest.raises(ValueError, match="placeholder"):
        nibblas.export_layer(
            nibblas.Quantized(q.format, q.shape, **in_one_group), "compressed-tensors"
        )


@pytest.mark.parametrize("dialect", ACT_ORDER)
@pytest.mark.parametrize("group", [4, -2, 2**31 - 1, -(2**31)])
def test_a_group_index_out_of_range(tmp_path, dialect, group):
    _, tensors, config = example(dialect, "int4-g32", act_order=True)
    name = next(name for name in tensors if name.endswith("g_idx"))
    tensors[name] = np.int32([*tensors[name][:-1], group])
    assert str(group) in refusal(save(tmp_path, tensors, config))
    with pytest.raises(ValueError, match=str(group)):
        nibblas.open_checkpoint(tmp_path).pack(LAYER)


@pytest.mark.parametrize("dialect", [*ACT_ORDER, "awq"])
@pytest.mark.parametrize("columns", [208, 7392, 10944])
def test_a_short_last_group(tmp_path, dialect, columns):
    q, _, _ = example(dialect, "uint4-g128", (8, columns), act_order=dialect == "gptq-v2")
    assert_reads(write(tmp_path, dialect, q), q)


@pytest.mark.parametrize("dialect", ["fp8", "ct-float", "modelopt"])
def test_cuts_inside_an_fp8_block(tmp_path, dialect):
    q, _, _ = example(dialect, "fp8-block", (1152, 1152))
    checkpoint = nibblas.open_checkpoint(write(tmp_path, dialect, q))
    x = gaussian(np.random.default_rng(0), (3, 1152))
    cuts = [slice(0, 64), slice(64, 576), slice(576, 1152)]
    outputs = [nibblas.matmul(x, checkpoint.pack(LAYER, rows=cut)) for cut in cuts]
    assert_same_bits(np.hstack(outputs), nibblas.matmul(x, nibblas.pack(q)))
    y = sum(nibblas.matmul(x[:, cut], checkpoint.pack(LAYER, columns=cut)) for cut in cuts)
    reference.product(x, reference.decode(q)).check(y, BOUNDS["accurate"])


@pytest.mark.parametrize(
    ("dialect", "format"), [("gpt-oss", "mxfp4"), ("mlx", "uint4-g64-offset"), ("gptq", "int4-g32")]
)
def test_an_expert_past_four_gigabytes(tmp_path, dialect, format):
    """The file is sparse: only the last expert is written."""
    q, tensors, config = example(dialect, format, (256, 256))
    q = q[-1] if dialect == "gpt-oss" else q
    experts, last = 2**17 + 2, DIALECTS[dialect].tensors(STACK, q)
    tensors = {name: np.broadcast_to(one, (experts, *one.shape)) for name, one in last.items()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(header(tensors))
        for one in last.values():
            file.seek((experts - 1) * one.nbytes, 1)
            file.write(one.tobytes())

    checkpoint, cut = nibblas.open_checkpoint(tmp_path), slice(experts - 1, experts)
    assert_same_bits(checkpoint.read(STACK, experts=cut).dequantize()[0], q.dequantize())
    x = gaussian(np.random.default_rng(0), (1, 256))
    y = nibblas.matmul_experts(x, checkpoint.pack(STACK, experts=cut), np.int32([[0]]))
    assert_same_bits(y[0], nibblas.matmul(x, nibblas.pack(q)))
