"""Writes a weight's arrays as GGUF's blocks, so that the gguf package can say what they mean."""

import gguf
import numpy as np
from reference import unpacked_codes


def woven(fields, bits, run):
    """Runs of so many fields share bytes, the first run in the low bits."""
    runs = fields.reshape(len(fields), -1, 8 // bits, run).astype(np.uint8) % 2**bits
    return sum(runs[:, :, i] << i * bits for i in range(8 // bits)).reshape(len(fields), -1)


def six_bit_pairs(scales, minimums):
    """The second four's top two bits ride above the first four's six."""
    firsts = [plane[:, :4] | plane[:, 4:] >> 4 << 6 for plane in (scales, minimums)]
    return np.hstack([*firsts, scales[:, 4:] & 15 | minimums[:, 4:] << 4])


def blocks_of(q):
    def by_block(plane):
        return None if plane is None else plane.reshape(q.scales.size, -1).view(np.uint8)

    codes, d = by_block(unpacked_codes(q)), by_block(q.scales)
    scales, minimums = by_block(q.sub_scales), by_block(q.minimums)
    offset = None if q.offsets is None else by_block(q.offsets if scales is None else -q.offsets)
    fields = {
        "q4_0": lambda: [d, woven(codes, 4, 16)],
        "q4_1": lambda: [d, offset, woven(codes, 4, 16)],
        "q5_0": lambda: [d, woven(codes >> 4, 1, 1), woven(codes, 4, 16)],
        "q5_1": lambda: [d, offset, woven(codes >> 4, 1, 1), woven(codes, 4, 16)],
        "q8_0": lambda: [d, codes ^ 0x80],
        "q2_k": lambda: [scales | minimums << 4, woven(codes, 2, 32), d, offset],
        "q3_k": lambda: [
            *[woven(codes >> 2, 1, 32), woven(codes, 2, 32)],
            *[woven(scales + 32, 4, 8), woven(scales + 32 >> 4, 2, 4), d],
        ],
        "q4_k": lambda: [d, offset, six_bit_pairs(scales, minimums), woven(codes, 4, 32)],
        "q5_k": lambda: [
            *[d, offset, six_bit_pairs(scales, minimums)],
            *[woven(codes >> 4, 1, 32), woven(codes, 4, 32)],
        ],
        "q6_k": lambda: [woven(codes, 4, 64), woven(codes >> 4, 2, 32), scales, d],
        "iq4_nl": lambda: [d, woven(codes, 4, 16)],
        "iq4_xs": lambda: [
            *[d, woven(scales + 32 >> 4, 2, 1), woven(scales + 32, 4, 1)],
            woven(codes, 4, 16),
        ],
    }
    return np.hstack(fields[q.format]())


def gguf_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def by_gguf(q):
    return gguf.dequantize(blocks_of(q), gguf_type(q.format)).reshape(q.shape)
