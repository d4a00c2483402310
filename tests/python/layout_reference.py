"""Other libraries' layouts, restated as NumPy reshapes and gathers. Nothing here calls nibblas."""

import math

import numpy as np
from reference import BF16, E4M3, spec, unpacked_codes, wide


def up(size, multiple):
    return -(-size // multiple) * multiple


def pattern(*shape, dtype=np.uint8):
    """The bytes over which the published checksums were taken."""
    index = np.arange(math.prod(shape) * np.dtype(dtype).itemsize)
    return ((index * 2654435761 % 2**32) >> 24).astype(np.uint8).view(dtype).reshape(shape)


def padded(array, rows, columns, fill=0):
    growth = [(0, rows - len(array)), (0, columns - array.shape[1])]
    return np.pad(array, growth, constant_values=fill)


def aiter_weight(w):
    return w.reshape(len(w) // 16, 16, -1, 16).swapaxes(1, 2).reshape(w.shape)


def aiter_scales(s, row_multiple=256, fill=0):
    s = padded(s, up(len(s), row_multiple), up(s.shape[1], 8), fill)
    return s.reshape(len(s) // 32, 2, 16, -1, 2, 4).transpose(0, 3, 5, 2, 4, 1).reshape(s.shape)


def gate_up(array):
    return array.reshape(2, -1, 16, array.shape[1]).swapaxes(0, 1).reshape(array.shape)


def nvidia_scales(s):
    s = padded(s, up(len(s), 128), up(s.shape[1], 4))
    return s.reshape(len(s) // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).reshape(s.shape)


def words(fields, bits):
    """Pack along the last axis, from the low bits."""
    fields = fields.reshape(*fields.shape[:-1], -1, 32 // bits).astype(np.uint32)
    return np.bitwise_or.reduce(fields << np.arange(0, 32, bits, np.uint32), -1).view(np.int32)


def gptq_pack(codes, bits):
    return np.ascontiguousarray(words(codes.T, bits).T)


def gptq_unpack(packed, bits):
    fields = packed[:, None] >> np.arange(0, 32, bits)[:, None] & (2**bits - 1)
    return fields.reshape(-1, packed.shape[1]).astype(np.uint8)


def marlin_tiles(codes, bits):
    """From codes [K, N]."""
    e = np.arange(1024)
    k_bit, n_bit = (2, 1) if bits == 4 else (1, 2)
    k = 8 * (e & 1) + (e >> k_bit & 1) + 2 * (e // 32 % 4)
    n = 8 * (e >> n_bit & 1) + 16 * (e // 8 % 4) + e // 128
    tiles = codes.reshape(len(codes) // 16, 16, -1, 64).swapaxes(1, 2)
    return words(tiles[:, :, k, n].reshape(len(tiles), -1), bits)


def grouped(j):
    return 64 * (j // 64) + 8 * (j % 8) + j % 64 // 8


def channel(j):
    return 32 * (j // 32) + 8 * (j % 8 // 2) + 2 * (j % 32 // 8) + j % 2


def middle(j):
    return grouped(4 * (j // 4) + 2 * (j % 2) + j // 2 % 2)


def odd(j):
    return grouped(8 * (j // 8) + 2 * (j % 4) + j % 8 // 4)


def gather(array, source):
    return np.ascontiguousarray(array[:, source(np.arange(array.shape[1]))])


def marlin_zeros(zeros, bits):
    return words(gather(zeros, odd if bits == 4 else middle), bits)


ARRANGERS = {
    "aiter-weight": aiter_weight,
    "aiter-scales": aiter_scales,
    "a16w4-weight": aiter_weight,
    "a16w4-weight-gate-up": lambda w: aiter_weight(gate_up(w)),
    "a16w4-scales": lambda s: aiter_scales(s, 32, 0x7F),
    "a16w4-scales-gate-up": lambda s: aiter_scales(gate_up(s), 32, 0x7F),
    "nvidia-scales": nvidia_scales,
    "gptq-4bit": lambda q: gptq_pack(q, 4),
    "gptq-8bit": lambda q: gptq_pack(q, 8),
    "marlin-4bit": lambda w: marlin_tiles(gptq_unpack(w, 4), 4),
    "marlin-8bit": lambda w: marlin_tiles(gptq_unpack(w, 8), 8),
    "marlin-zeros-4bit": lambda z: marlin_zeros(z, 4),
    "marlin-zeros-8bit": lambda z: marlin_zeros(z, 8),
    "marlin-group-scales": lambda s: gather(s, grouped),
    "marlin-channel-scales": lambda s: gather(s, channel),
    "marlin-byte-scales": lambda s: gather(s.T, middle),
}


def arranged(array, layout):
    if array.ndim == 3:
        return np.stack([arranged(expert, layout) for expert in array])
    return ARRANGERS[layout](array) if layout else array


def padded_shape(n, k, group):
    """By search: the least area, then the least sum, then the fewest outputs."""
    shapes = [
        (rows, columns)
        for rows in range(up(n, 64), n + 128, 64)
        for columns in range(up(k, 64), k + 128 * abs(group), 64)
        if (rows % 128 == 0 or columns % 128 == 0) and columns % abs(group) == 0
    ]
    return min(shapes, key=lambda shape: (math.prod(shape), sum(shape), shape))


def nvfp4_scales(scales, global_scale, dtype):
    values = wide(scales.view(E4M3))
    factor = 2 ** math.floor(math.log2(448 / values.max())) if dtype == BF16 and values.any() else 1
    values = np.where(values * factor < 2**-6, 0, values * factor)
    encoded = ((128 * values).astype(np.float16).view(np.uint16) >> 7).astype(np.uint8)
    bias = 2.0**119 if dtype == BF16 else 2.0**7
    return encoded, (wide(global_scale) * bias / factor).astype(np.float32)


def marlin_linear(q, bias, dtype, shape, parts=1):
    """The arrays of a whole weight padded to `shape`, each with experts in front."""
    bits, element, scale_dtype, block, _ = spec(q.format)
    rows, inputs = q.shape[-2:]

    def each(arrange, plane, columns):
        """Pad each expert's outputs part by part, and arrange it with outputs along the rows."""
        experts = np.reshape(plane, (-1, parts, rows // parts, plane.shape[-1]))
        joined = [np.vstack([padded(p, shape[0] // parts, columns) for p in e]) for e in experts]
        return np.stack([arrange(expert.T) for expert in joined])

    arrays, codes, groups = {}, unpacked_codes(q), -(-shape[1] // block[1])
    if q.g_idx is not None:
        g_idx = np.broadcast_to(q.g_idx, (*q.shape[:-2], inputs))
        arrays["perm"] = np.argsort(g_idx, kind="stable").astype(np.int32)
        arrays["g_idx"] = np.sort(g_idx).astype(np.int32)
        codes = np.take_along_axis(codes, arrays["perm"][..., None, :], -1)
        groups = q.scales.shape[-1]
    arrays["codes"] = each(lambda codes: marlin_tiles(codes, bits), codes, shape[1])

    scales = q.scales[..., (q.origin[0] % block[0] + np.arange(rows)) // block[0], :]
    order = middle if scale_dtype else grouped if groups > 1 else channel
    if scale_dtype == E4M3:
        scales, arrays["global_scale"] = nvfp4_scales(scales, q.global_scale, dtype)
    elif scale_dtype is None:
        factor = 1 if element is None else 2.0**120 if dtype == BF16 else 2.0**8
        scales = (wide(scales.astype(dtype)) * factor).astype(dtype)
    arrays["scales"] = each(lambda scales: gather(scales, order), scales, groups)
    if q.zeros is not None:
        arrays["zeros"] = each(lambda zeros: marlin_zeros(zeros, bits), q.zeros, groups)
    if bias is not None:
        arrays["bias"] = each(lambda bias: gather(bias, channel), bias.astype(dtype)[..., None], 1)
    return arrays
