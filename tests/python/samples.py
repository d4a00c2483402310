"""Random inputs, and the checks that many tests share."""

import numpy as np
import reference
from reference import BOUNDS, E2M1, E4M3, F16, SUB_BLOCKS, packed_codes, spec

import nibblas

FORMATS = nibblas.formats()

# One format for each way of decoding.
KINDS = [
    *["mxfp4", "nvfp4", "mxfp8", "fp8-block", "bf16", "f16", "int4-g32", "uint4-g128"],
    *["uint4-g64-offset", "int8-channel", "uint8-g32", "uint8-g64-offset", "q4_k", "q6_k"],
    "nf4",
]
INTEGER_KINDS = [format for format in KINDS if "int" in format]
WITH_ACT_ORDER = [(format, False) for format in KINDS] + [
    (format, True) for format in INTEGER_KINDS if "-g" in format
]


def gaussian(rng, shape, dtype=np.float32):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def heavy_tailed(rng, shape):
    """Like the output of a SwiGLU."""
    gate, up = gaussian(rng, shape), gaussian(rng, shape)
    return (gate * reference.sigmoid(gate) * up).astype(np.float32)


def shuffled_groups(rng, format, shape):
    """An act-order g_idx of the given shape."""
    groups = np.arange(shape[-1]) // spec(format).block[1]
    return rng.permuted(np.broadcast_to(groups, shape), axis=-1)


def random_sub_blocks(rng, format, scales, columns):
    """As in real layers, each sub-block's zero is near the middle of its codes."""
    width, entries = SUB_BLOCKS[format]
    shape = *scales.shape[:-1], -(-columns // width)
    dtype = np.int8 if entries.start < 0 else np.uint8
    sub_scales = rng.integers(entries.start, entries.stop, size=shape, dtype=dtype)
    scales = scales / (entries.stop * 9 / 16)
    arrays = {"scales": scales.astype(np.float16), "sub_scales": sub_scales}
    if spec(format).zero:
        arrays["offsets"] = (scales * -9 / 16 * 2 ** spec(format).bits).astype(np.float16)
        arrays["minimums"] = np.rint(sub_scales * rng.uniform(0.75, 1, shape)).astype(np.uint8)
    return arrays


def random_arrays(rng, format, shape, scale_dtype=np.float16):
    """The arrays of a weight with every code and varied scales, which keeps |y| near |x|."""
    bits, element, scale, block, zero = spec(format)
    *experts, rows, columns = shape
    if block is None:
        return {"codes": (gaussian(rng, shape) / columns**0.5).astype(element).view(np.uint8)}
    codes = rng.integers(2**bits, size=shape, dtype=np.uint8)
    if element == E4M3:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    arrays = packed_codes(codes, bits)

    blocks = (*experts, -(-rows // block[0]), -(-columns // block[1]))
    typical_code = {E2M1: 3, E4M3: 100, None: 70 if "iq4" in format else 2**bits / 3}[element]
    if reference.table_of(format) is not None:
        typical_code = 0.5
    scales = 2 ** rng.uniform(-1.5, 1, blocks) / (typical_code * columns**0.5)
    if format in SUB_BLOCKS:
        return arrays | random_sub_blocks(rng, format, scales, columns)
    if scale == F16:
        scale, scale_dtype = None, F16
    if scale == E4M3:
        arrays["global_scale"] = (scales.max() / rng.uniform(100, 448, experts)).astype(np.float32)
        scales /= arrays["global_scale"][..., None, None]
    if scale is not None:
        arrays["scales"] = scales.astype(np.float32).astype(scale).view(np.uint8)
    else:
        scales *= rng.choice([-1, 1], blocks)
        arrays["scales"] = scales.astype(scale_dtype)
    # Near the middle, as in real layers. Groups that lie far to one side of zero all repeat the
    # same few rounding errors of x, which then do not average out to the bound of `fast`.
    middle = 2**bits * rng.uniform(0.44, 0.6, blocks)
    if zero == "zeros":
        arrays[zero] = middle.astype(np.uint8)
    elif zero == "offsets":
        arrays[zero] = (-scales * middle).astype(scale_dtype)
    return arrays


def random_weight(rng, format, shape, scale_dtype=np.float16, act_order=False):
    arrays = random_arrays(rng, format, shape, scale_dtype)
    if act_order:
        arrays["g_idx"] = shuffled_groups(rng, format, (*shape[:-2], shape[-1]))
    return nibblas.Quantized(format, shape, **arrays)


def from_codes(format, codes, **arrays):
    return nibblas.Quantized(format, codes.shape, **arrays | packed_codes(codes, spec(format).bits))


def with_zeros(rng, format, shape, where, act_order=False):
    """A random weight that is exactly zero in some columns, or wherever a 2-D mask says.

    IQ4 has no zero, and takes its least magnitude, which is 1 in 127.
    """
    bits, element, _, block, zero = spec(format)
    q = random_weight(rng, format, shape)
    codes, arrays = reference.unpacked_codes(q), arrays_of(q)
    if block is None:
        np.copyto(codes.view(f"u{bits // 8}"), 0, where=where)
        return q
    del arrays["codes"]
    groups = np.arange(shape[-1]) // block[1]
    if act_order:
        # As in GPTQ, where the largest channels share the first groups.
        groups = groups[np.argsort(np.argsort(~where + rng.random(shape[-1])))]
        arrays["g_idx"] = np.tile(groups, (*shape[:-2], 1))
    if zero == "zeros":
        zero_code = q.zeros[..., groups]
    elif zero == "offsets":
        zero_code = min(4, 2 ** (bits - 1))
        arrays["offsets"] = q.scales * -zero_code
        if format in SUB_BLOCKS:
            arrays["minimums"] = q.sub_scales
    elif (table := reference.table_of(format)) is not None:
        zero_code = int(np.argmin(abs(table)))
    else:
        zero_code = 2 ** (bits - 1) if element is None else 0
    return from_codes(format, np.where(where, zero_code, codes), **arrays)


def random_routing(rng, tokens, experts, top_k):
    ids = rng.permuted(np.broadcast_to(np.arange(experts), (tokens, experts)), axis=-1)
    return ids[:, :top_k], rng.uniform(0.1, 1, (tokens, top_k)).astype(np.float32)


def arrays_of(q):
    names = [
        "codes",
        "scales",
        "zeros",
        "offsets",
        "g_idx",
        "global_scale",
        "sub_scales",
        "minimums",
        "high_bits",
    ]
    return {name: getattr(q, name) for name in names if getattr(q, name) is not None}


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.tobytes() != expected.tobytes():
        unsigned = f"u{actual.itemsize}"
        np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned))


def assert_same_arrays(actual, expected):
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    assert arrays_of(actual).keys() == arrays_of(expected).keys()
    for name, array in arrays_of(actual).items():
        assert_same_bits(array, getattr(expected, name))


def check_matmul(x, q, bias=None, decoded=None):
    """Both precisions keep their bounds, and a 16-bit result is the float32 one rounded once."""
    weight = nibblas.pack(q)
    expected = reference.product(x, reference.decode(q) if decoded is None else decoded, bias)
    for precision, bound in BOUNDS.items():
        y = nibblas.matmul(x, weight, bias, precision, out_dtype=np.float32)
        expected.check(y, bound)
        if x.dtype != np.float32:
            assert_same_bits(nibblas.matmul(x, weight, bias, precision), y.astype(x.dtype))


def check_moe(x, gate_up, down, ids, weights, **options):
    decoded = reference.decode(gate_up), reference.decode(down)
    expected = reference.moe(x, *decoded, ids, weights, **options)
    arguments = x, nibblas.pack(gate_up), nibblas.pack(down), ids, weights
    for precision, bound in BOUNDS.items():
        y = nibblas.moe(*arguments, precision=precision, out_dtype=np.float32, **options)
        expected.check(y, 3 * bound)
        if x.dtype != np.float32:
            rounded = nibblas.moe(*arguments, precision=precision, **options)
            assert_same_bits(rounded, y.astype(x.dtype))
