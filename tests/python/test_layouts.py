"""Single arrays, in every layout and back, and quantized straight into one."""

import re
import zlib

import numpy as np
import pytest
from layout_reference import ARRANGERS, arranged, gptq_pack, gptq_unpack, marlin_tiles, pattern
from producers import aiter_mxfp4
from reference import BF16, FLOATS, pack_nibbles
from samples import assert_same_bits, gaussian

import nibblas
from nibblas import layouts


@pytest.mark.parametrize(
    ("layout", "plain", "crc"),
    [
        ("marlin-4bit", pattern(2, 64, dtype=np.int32), 0x839CEC68),
        ("marlin-4bit", pattern(16, 192, dtype=np.int32), 0xE49A710B),
        ("marlin-8bit", pattern(4, 64, dtype=np.int32), 0xD37A0AC8),
        ("marlin-8bit", pattern(32, 192, dtype=np.int32), 0xDFC6D906),
        ("marlin-group-scales", pattern(4, 192, dtype=np.float16), 0xC10C27ED),
        ("marlin-channel-scales", pattern(192, dtype=BF16), 0xDE5A1CA7),
        ("marlin-zeros-4bit", pattern(4, 192) % 16, 0x959BABA2),
        ("marlin-zeros-8bit", pattern(4, 192), 0x47A1CAD0),
        ("marlin-byte-scales", pattern(192, 4) % 255, 0x6B1493E7),
        ("aiter-scales", pattern(80, 10), 0xBCD43075),
        ("aiter-scales", pattern(64, 16), 0x3097535A),
        ("aiter-weight", pattern(64, 128), 0xE9C80CDB),
        ("a16w4-weight", pattern(96, 128), 0x94366C8C),
        ("a16w4-weight-gate-up", pattern(96, 128), 0x623A64F5),
        ("a16w4-scales", pattern(96, 16), 0xE7497466),
        ("a16w4-scales", pattern(2, 96, 16), 0x3CDE603F),
        ("a16w4-scales", pattern(64, 10), 0xBB766F17),
        ("a16w4-scales-gate-up", pattern(96, 16), 0x1AD5BCCB),
        ("a16w4-scales-gate-up", pattern(2, 96, 16), 0xC9894729),
        ("a16w4-scales-gate-up", pattern(64, 10), 0xF83DC149),
        ("nvidia-scales", pattern(128, 4), 0x111E71D9),
        ("nvidia-scales", pattern(200, 10), 0x1BC49340),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_published_checksums(isa, layout, plain, crc):
    assert zlib.crc32(layouts.arrange(plain, layout).tobytes()) == crc


def test_published_checksums_of_several_steps(isa):
    perm = (37 * np.arange(128) + 5) % 128
    for bits, crc in (4, 0x8D689EA3), (8, 0x1555F6D6):
        words = pattern(4 * bits, 192, dtype=np.int32)
        assert zlib.crc32(layouts.arrange(words, f"marlin-{bits}bit", perm=perm)) == crc
    words = layouts.pad(pattern(26, 200, dtype=np.int32), (32, 256))
    assert zlib.crc32(layouts.arrange(words, "marlin-4bit")) == 0xFE0DD1F5
    scales = layouts.arrange(pattern(192, 8) % 127, "marlin-byte-scales")
    assert zlib.crc32(layouts.marlin_encode_nvfp4_scales(scales, 1.0, "f16")[0]) == 0xEC9D05FE


def plain_shapes(layout):
    """The least, some with ragged blocks, and one with rows a page apart that takes prefetches."""
    if layout in ("aiter-scales", "nvidia-scales"):
        return [(1, 1), (33, 7), (3, 257, 90), (130, 1100), (520, 4096)]
    if layout == "marlin-byte-scales":
        return [(64, 1), (3, 192, 23), (4096, 520)]
    if layout.startswith("a16w4-scales"):
        return [(32, 1), (3, 96, 90), (160, 1100), (544, 4096)]
    if "weight" in layout:
        return [(32, 64), (3, 96, 192), (160, 1472), (544, 4096)]
    rows = 8 if layout.startswith("gptq") else 4 if re.fullmatch("marlin-.bit", layout) else 1
    columns = 1 if layout.startswith("gptq") else 32 if "channel" in layout else 64
    return [(rows, columns), (3, 5 * rows, 3 * columns), (33 * rows, 67 * columns), (136, 4096)]


def random_plain(rng, layout, shape):
    dtype = np.int32 if re.fullmatch("marlin-.bit", layout) else np.uint8
    dtype = np.uint16 if layout.endswith(("group-scales", "channel-scales")) else dtype
    top = 15 if layout in ("gptq-4bit", "marlin-zeros-4bit") else np.iinfo(dtype).max
    return rng.integers(np.iinfo(dtype).min, top, shape, dtype, endpoint=True)


def test_every_layout_has_a_reference():
    assert set(layouts.LAYOUTS) == set(ARRANGERS)


@pytest.mark.parametrize("layout", ARRANGERS)
def test_both_directions(rng, layout):
    for shape in plain_shapes(layout):
        plain = random_plain(rng, layout, shape)
        expected = arranged(plain, layout)
        for isa in nibblas.available_isas():
            nibblas.set_isa(isa)
            stale = np.full_like(expected, 0x55)
            assert_same_bits(layouts.arrange(plain, layout, out=stale), expected)
            stale = np.full_like(plain, 0x55)
            assert_same_bits(layouts.restore(expected, layout, shape[-2:], out=stale), plain)


@pytest.mark.parametrize("bits", [4, 8])
def test_act_order_repack(isa, rng, bits):
    layout = f"marlin-{bits}bit"
    for experts, inputs, outputs in (1, 16, 64), (3, 208, 192), (1, 1040, 1088):
        words = random_plain(rng, layout, (experts, inputs * bits // 32, outputs))
        perm = rng.permuted(np.broadcast_to(np.arange(inputs), (experts, inputs)), axis=-1)
        sorted_codes = [gptq_unpack(w, bits)[p] for w, p in zip(words, perm, strict=True)]
        expected = np.stack([marlin_tiles(codes, bits) for codes in sorted_codes])
        assert_same_bits(layouts.arrange(words, layout, perm=perm), expected)
        assert_same_bits(layouts.restore(expected, layout, perm=perm), words)


def test_gptq_words_hold_the_first_input_in_their_low_bits():
    codes = np.arange(8, dtype=np.uint8)[:, None]
    assert layouts.arrange(codes, "gptq-4bit").item() == gptq_pack(codes, 4).item() == 0x76543210


def test_the_swizzle_is_torchaos(rng):
    torch = pytest.importorskip("torch")
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    for shape in (128, 4), (200, 10), (300, 131):
        scales = rng.integers(256, size=shape, dtype=np.uint8)
        expected = utils.to_blocked(torch.from_numpy(scales)).numpy()
        assert_same_bits(layouts.arrange(scales, "nvidia-scales").ravel(), expected.ravel())


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        *[("aiter", (4096, k)) for k in (128, 256, 1024)],
        *[("aiter", shape) for shape in [(16, 64), (48, 64), (32, 192), (80, 320), (256, 96)]],
        *[
            (family, shape)
            for family in ("a16w4", "gate-up")
            for shape in [(4096, 256), (4096, 1024), (32, 256), (64, 512), (96, 256)]
        ],
    ],
)
def test_aiters_quantizer_with_each_shuffle(rng, family, shape):
    mode = int(rng.integers(4) + shape[0] // 16) % 4
    x = gaussian(rng, shape, FLOATS[shape[1] // 64 % 3])
    codes, scales = aiter_mxfp4(x, ["floor", "rceil", "even", "ceil"][mode])
    name = {"aiter": "aiter-{}", "a16w4": "a16w4-{}", "gate-up": "a16w4-{}-gate-up"}[family]
    flags = {"e8m0_shuffle": family == "aiter", "a16w4_shuffle": family != "aiter"}
    codes, scales = pack_nibbles(codes), arranged(scales, name.format("scales"))
    for shuffle_weight in [False, True][: 1 + (shape[1] % 64 == 0)]:
        expected = arranged(codes, name.format("weight")) if shuffle_weight else codes
        for isa in nibblas.available_isas():
            nibblas.set_isa(isa)
            got = layouts.aiter_quantize(
                x, mode, gate_up=family == "gate-up", shuffle_weight=shuffle_weight, **flags
            )
            assert_same_bits(got[0], expected)
            assert_same_bits(got[1], scales)


@pytest.mark.parametrize("rounding", ["default", "search"])
@pytest.mark.parametrize(
    ("format", "codes", "scales", "shape"),
    [
        ("nvfp4", None, "nvidia-scales", (2, 131, 171)),
        ("nvfp4", "aiter-weight", None, (3, 48, 127)),
        ("mxfp8", None, "nvidia-scales", (200, 300)),
        ("mxfp4", "a16w4-weight-gate-up", "a16w4-scales-gate-up", (3, 96, 384)),
        ("mxfp4", "a16w4-weight-gate-up", "aiter-scales", (2, 64, 128)),
    ],
)
def test_fusing_equals_quantizing_and_then_arranging(
    isa, rng, format, codes, scales, shape, rounding
):
    weights = gaussian(rng, shape, BF16)
    weights[-1] *= 9  # a global scale of its own
    q = nibblas.quantize(weights, format, rounding=rounding)
    got = layouts.quantize_arranged(weights, format, codes=codes, scales=scales, rounding=rounding)
    assert_same_bits(got.codes, arranged(q.codes, codes))
    assert_same_bits(got.scales, arranged(q.scales, scales))
    assert np.array_equal(got.global_scale, q.global_scale)


@pytest.mark.parametrize(
    ("options", "quote"),
    [
        ({"round_mode": 4}, "4"),
        ({"e8m0_shuffle": True, "a16w4_shuffle": True}, "a16w4_shuffle"),
        ({"shuffle_weight": True}, "shuffle_weight"),
        ({"a16w4_shuffle": True}, "48"),
    ],
)
def test_what_aborts_aiter_is_an_error(options, quote):
    with pytest.raises(ValueError, match=quote):
        layouts.aiter_quantize(np.zeros((48, 256), np.float16), **options)
