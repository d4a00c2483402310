"""Marlin's padding rules, and whole layers in its form and back."""

import dataclasses
import itertools

import layout_reference
import numpy as np
import pytest
import reference
from layout_reference import marlin_linear, padded_shape, up
from reference import BF16, BOUNDS, decode, spec
from samples import assert_same_arrays, assert_same_bits, gaussian, random_weight

import nibblas
from nibblas import layouts

F16 = np.dtype(np.float16)
ODD = [(200, 288), (256, 208), (200, 208), (4640, 512)]
ALIGNED = [(64, 128), (128, 64), (256, 256), (4608, 4096)]
ARRAYS = ["codes", "scales", "zeros", "bias", "global_scale", "g_idx", "perm"]
FORMATS = [
    *["mxfp4", "mxfp8", "nvfp4", "fp8-tensor", "fp8-channel", "fp8-block", "int4-channel"],
    *["int4-g32", "int8-g64", "uint4-channel", "uint4-g128", "uint8-g32"],
]


def group_of(format):
    group = spec(format).block[1]
    return -1 if group == reference.WHOLE_AXIS else group


@pytest.mark.parametrize("group", [-1, 16, 32, 48, 64, 128])
def test_padding_is_the_least_that_fits(group):
    for n, k in [*ODD, *ALIGNED, *itertools.product([1, 64, 65, 192, 2880], repeat=2)]:
        shape = layouts.marlin_padded_shape(n, k, group)
        assert shape == padded_shape(n, k, group)
        assert layouts.marlin_padded_shape(*shape, group) == shape
        for bits in 4, 8:
            codes = np.empty((shape[1] // 16, shape[0] * bits // 2), np.int32)
            assert layouts.marlin_repacked_shape(codes, bits) == shape
    for size in 64, 96, 100, 176, 192, 256, 2816:
        fitting = (n for n in itertools.count(size) if n % 64 == 0 == n % group)
        assert layouts.marlin_padded_intermediate(size, group) == next(fitting)


def test_published_paddings():
    for *arguments, expected in [
        (200, 288, -1, (256, 320)),
        (200, 288, 128, (256, 384)),
        (4640, 512, 128, (4672, 512)),
        (1, 1, -1, (64, 128)),
        (192, 192, -1, (192, 256)),
        (2880, 2880, 32, (2880, 2944)),
        (64, 16, 48, (128, 192)),
        (192, 64, -1, (256, 64)),
        (128, 64, 128, (128, 128)),
    ]:
        assert layouts.marlin_padded_shape(*arguments) == expected


def test_support_predicates():
    for *arguments, whole_k, answers in [
        (4640, 512, 128, 2048, [False, True]),
        (4640, 512, -1, 2048, [False, True]),
        (4608, 4672, 128, 18688, [False, False]),
        (4608, 4096, 128, None, [True, True]),
        (128, 64, -1, None, [False, True]),
        (64, 128, 256, None, [True, True]),
        (64, 128, 256, 512, [False, False]),
    ]:
        for padding, answer in zip([False, True], answers, strict=True):
            assert (
                layouts.marlin_supports_dense(*arguments, whole_k=whole_k, padding=padding)
                == answer
            )
    for *arguments, answers in [
        (4096, 96, 32, [False, True]),
        (4096, 96, -1, [False, True]),
        (4096, 176, 128, [False, False]),
        (4096, 192, 128, [False, False]),
        (4090, 128, 64, [False, False]),
        (4096, 128, 16, [False, False]),
        (4096, 192, 64, [True, True]),
    ]:
        for padding, answer in zip([False, True], answers, strict=True):
            assert layouts.marlin_supports_moe(*arguments, padding=padding) == answer
            assert not layouts.marlin_supports_moe(
                *arguments, padding=padding, weight_on_input=True
            )


def test_gate_and_up_are_padded_separately():
    assert layouts.pad(np.arange(1, 5), (6,), parts=2).tolist() == [1, 2, 0, 3, 4, 0]
    stack = np.arange(1, 2 * 3 * 8 + 1, dtype=np.float16).reshape(2, 3, 8)
    expected = np.pad(stack.reshape(2, 3, 2, 4), [(0, 0), (0, 2), (0, 0), (0, 3)]).reshape(2, 5, 14)
    assert_same_bits(layouts.pad(stack, (5, 14), parts=2), expected)
    assert_same_bits(layouts.pad(expected, (3, 8), parts=2), stack)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_nvfp4_scales_under_every_maximum(dtype):
    for largest in range(127):
        scales, factor = np.arange(largest + 1, dtype=np.uint8)[None], np.float32([0.3])
        encoded = layouts.marlin_encode_nvfp4_scales(scales, factor, dtype)
        for got, expected in zip(
            encoded, layout_reference.nvfp4_scales(scales, factor, dtype), strict=True
        ):
            assert_same_bits(got, expected)
        back, back_factor = layouts.marlin_decode_nvfp4_scales(*encoded, dtype)
        values = reference.wide(scales.view(reference.E4M3)) * factor
        expected = np.where(encoded[0] == 0, 0, values)
        assert (reference.wide(back.view(reference.E4M3)) * back_factor == expected).all()


@pytest.mark.parametrize(("dtype", "factor"), [(F16, 2.0**8), (BF16, 2.0**120)], ids=str)
def test_every_fp8_scale_under_256(isa, dtype, factor):
    scales = np.arange(np.array(256, dtype).view(np.uint16), dtype=np.uint16).view(dtype)
    encoded = layouts.marlin_encode_fp8_scales(scales)
    assert (reference.wide(encoded) == reference.wide(scales) * factor).all()
    assert_same_bits(layouts.marlin_decode_fp8_scales(encoded), scales)
    with pytest.raises(ValueError, match="256"):
        layouts.marlin_encode_fp8_scales(np.array([1, 256], dtype))


def assert_holds(marlin, expected):
    assert {name for name in ARRAYS if getattr(marlin, name) is not None} == expected.keys()
    for name, array in expected.items():
        assert_same_bits(getattr(marlin, name).ravel(), array.ravel())
    assert marlin.codes.shape[-2:] == expected["codes"].shape[-2:]
    assert marlin.scales.shape[-2:] == expected["scales"].shape[-2:]


def assert_same_linear(linear, q, bias):
    if q.format == "nvfp4":  # a power of two may move to the global scale
        assert (decode(linear.weight) == decode(q)).all()
    else:
        assert_same_arrays(linear.weight, q)
    assert linear.bias is bias or linear.bias.tobytes() == bias.tobytes()


def check_dense(q, bias, dtype):
    marlin = layouts.to_marlin(q, bias, dtype=dtype)
    assert_holds(marlin, marlin_linear(q, bias, dtype, padded_shape(*q.shape, group_of(q.format))))
    return layouts.from_marlin(marlin)


@pytest.mark.parametrize("format", FORMATS)
def test_dense_layers_both_ways(isa, rng, format):
    for shape, dtype in ((1, 1), F16), ((128, 64), BF16), ((131, 171), F16), ((70, 2100), BF16):
        q, bias = random_weight(rng, format, shape, dtype), gaussian(rng, shape[0], dtype)
        if spec(format).bits == 4 and shape[1] % 2:
            q.codes[:, -1] &= 15
        assert_same_linear(check_dense(q, bias, dtype), q, bias)


@pytest.mark.parametrize(
    ("format", "shape", "dtype"),
    [
        *itertools.product(["fp8-tensor", "nvfp4", "int4-channel", "int4-g128"], ODD, [F16]),
        *itertools.product(["fp8-block", "uint4-g128"], [(200, 512), (4640, 512)], [F16]),
        *itertools.product(["mxfp8"], [(200, 288), (4640, 512)], [BF16, F16]),
        *itertools.product(["int4-g128"], ALIGNED[:3], [F16]),
    ],
    ids=str,
)
def test_products_directly_and_after_a_round_trip(rng, format, shape, dtype):
    q, x = random_weight(rng, format, shape, dtype), gaussian(rng, (8, shape[1]), dtype)
    decoded = decode(q)
    for bias in None, gaussian(rng, shape[0], dtype):
        expected = reference.product(x, decoded, bias)
        for weight, its_bias in (q, bias), check_dense(q, bias, dtype):
            y = nibblas.matmul(x, nibblas.pack(weight), its_bias, out_dtype=np.float32)
            expected.check(y, BOUNDS["accurate"])


def test_a_large_layer_on_several_threads(rng):
    nibblas.set_threads(3)
    q = random_weight(rng, "uint4-g128", ALIGNED[-1])
    assert_same_linear(check_dense(q, None, F16), q, None)


def check_moe_layer(rng, weights, dtype, interleaved=False):
    biases = [gaussian(rng, q.shape[:2], dtype) for q in weights]
    marlin = layouts.to_marlin_moe(
        *weights, gate_up_bias=biases[0], down_bias=biases[1], dtype=dtype, interleaved=interleaved
    )
    _, hidden, inner = weights[1].shape
    side = 128 if hidden % 128 else 64
    halves, size = weights[0].shape[1] // inner, up(inner, max(side, group_of(weights[1].format)))
    parts = 1 if interleaved else halves
    assert_holds(
        marlin[0], marlin_linear(weights[0], biases[0], dtype, (halves * size, hidden), parts)
    )
    assert_holds(marlin[1], marlin_linear(weights[1], biases[1], dtype, (hidden, size)))
    imported = layouts.from_marlin_moe(*marlin)
    for linear, q, bias in zip(imported, weights, biases, strict=True):
        assert_same_linear(linear, q, bias)
    return [linear.weight for linear in imported]


def random_moe(rng, format, inner, hidden, experts, dtype, halves=2, act_order=False):
    shapes = (experts, halves * inner, hidden), (experts, hidden, inner)
    return [random_weight(rng, format, shape, dtype, act_order) for shape in shapes]


@pytest.mark.parametrize("sizes", [(96, 256, 8), (160, 512, 4)], ids=str)
@pytest.mark.parametrize(
    "format", ["int4-channel", "int4-g32", "fp8-tensor", "fp8-channel", "mxfp8"]
)
def test_moe_directly_and_after_a_round_trip(rng, format, sizes):
    weights, x = random_moe(rng, format, *sizes, BF16), gaussian(rng, (33, sizes[1]), BF16)
    routing = nibblas.route(gaussian(rng, (33, sizes[2])), 2, renormalize=False)
    expected = reference.moe(x, *map(decode, weights), *routing)
    for pair in weights, check_moe_layer(rng, weights, BF16):
        y = nibblas.moe(x, *map(nibblas.pack, pair), *routing, out_dtype=np.float32)
        expected.check(y, 3 * BOUNDS["accurate"])


@pytest.mark.parametrize("format", FORMATS)
def test_moe_layers_gated_interleaved_and_ungated(rng, format):
    for inner, halves, interleaved, dtype in (
        (100, 2, False, BF16),
        (176, 2, True, F16),
        (34, 1, False, BF16),
    ):
        weights = random_moe(rng, format, inner, 128, 2, dtype, halves)
        check_moe_layer(rng, weights, dtype, interleaved)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8-channel", "uint4-g64"])
@pytest.mark.parametrize(("inner", "halves", "padded"), [(64, 2, 128), (160, 1, 256)])
def test_a_hidden_size_of_short_sides_makes_the_other_long(rng, format, inner, halves, padded):
    weights = random_moe(rng, format, inner, 192, 2, BF16, halves)
    check_moe_layer(rng, weights, BF16)
    shapes = [
        layouts.marlin_repacked_shape(linear.codes, spec(format).bits)
        for linear in layouts.to_marlin_moe(*weights)
    ]
    assert shapes == [(halves * padded, 192), (192, padded)]


@pytest.mark.parametrize(
    ("format", "hidden", "multiple"), [("nvfp4", 96, 64), ("int4-g128", 192, 128)]
)
def test_a_hidden_size_that_cuts_a_tile_or_a_group(rng, format, hidden, multiple):
    with pytest.raises(ValueError, match=f"is {hidden}, .* multiple of {multiple}"):
        layouts.to_marlin_moe(*random_moe(rng, format, 128, hidden, 2, BF16))


@pytest.mark.parametrize("format", ["int4-g32", "uint4-g128", "int8-g64"])
def test_act_order(isa, rng, format):
    whole = random_weight(rng, format, (200, 512), act_order=True)
    for q in whole, whole[:, 128:384]:
        weight, _ = check_dense(q, None, F16)
        assert_same_bits(weight.dequantize(), q.dequantize())
    check_moe_layer(rng, random_moe(rng, format, 128, 256, 3, F16, act_order=True), F16)


@pytest.mark.parametrize("format", FORMATS)
def test_shards_and_wider_scales(rng, format):
    whole = random_weight(rng, format, (300, 640), np.float32)
    for q in whole[77:290, 128:513], whole[:, :64]:
        bias = gaussian(rng, q.shape[0])
        weight, rounded = check_dense(q, bias, BF16)
        assert_same_bits(rounded, bias.astype(BF16))
        np.testing.assert_allclose(weight.dequantize(), q.dequantize(), rtol=2**-8)


def test_the_default_dtype_keeps_the_scales(rng):
    for format, scale_dtype, expected in [
        ("int4-g32", F16, "f16"),
        ("int4-g32", BF16, "bf16"),
        ("fp8-channel", np.float32, "bf16"),
        ("mxfp4", F16, "bf16"),
    ]:
        assert (
            layouts.to_marlin(random_weight(rng, format, (64, 64), scale_dtype)).dtype == expected
        )


def test_an_import_takes_more_padding_than_it_needs(rng):
    q = random_weight(rng, "uint4-g32", (70, 96))
    arrays = {name: a[0] for name, a in marlin_linear(q, None, F16, (256, 256)).items()}
    weight, _ = layouts.from_marlin(layouts.MarlinLinear(q.format, q.shape, "f16", **arrays))
    assert_same_arrays(weight, q)


def test_fused_fp8_projections_import_by_channel(rng):
    q = random_weight(rng, "fp8-channel", (128, 64))
    with pytest.raises(ValueError, match="fp8-channel"):
        layouts.from_marlin(dataclasses.replace(layouts.to_marlin(q), format="fp8-tensor"))
