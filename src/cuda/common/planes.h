// A kernel's access to plain arrays. It goes by bytes, since planes may have any stride.
#ifndef NIB_CUDA_COMMON_PLANES_H
#define NIB_CUDA_COMMON_PLANES_H

#include "cuda/common/gpu.h"

// Entries are of 0 to 4 bytes.
INLINE uint32_t load_entry(const uint8_t *entry, int bytes) {
    uint32_t bits = 0;
    UNROLLED_FOR (i, 4) {
        if (i < bytes) bits |= (uint32_t)entry[i] << 8 * i;
    }
    return bits;
}

INLINE void store_entry(uint8_t *entry, int bytes, uint32_t bits) {
    UNROLLED_FOR (i, 4) {
        if (i < bytes) entry[i] = (uint8_t)(bits >> 8 * i);
    }
}

// The codes of one output.
struct code_row {
    const uint8_t *low, *high; // `high` may be NULL
};

INLINE code_row code_row_of(const view &source, int64_t expert, int64_t row) {
    bool is_split = has_plane(&source.format, NIB_PLANE_HIGH_BITS);
    return {plane_row(&source.arrays.codes, expert, row),
            is_split ? plane_row(&source.arrays.high_bits, expert, row) : nullptr};
}

INLINE uint32_t code_at(const view &source, code_row row, int column) {
    auto field = [&](const uint8_t *plane, int bits) {
        int bit = ((int)source.column_phase * bits & 7) + column * bits;
        return (uint32_t)plane[bit >> 3] >> (bit & 7) & ((1 << bits) - 1);
    };
    int bits = source.format.planes[NIB_PLANE_CODES].bits;
    if (bits > 8) return load_entry(row.low + column * (bits >> 3), bits >> 3);
    return field(row.low, bits) |
           (row.high ? field(row.high, source.format.bits - bits) << bits : 0);
}

// `absent` stands in where the format has no such plane.
INLINE uint32_t load_plane_entry(const view &source, nib_plane_role role, int64_t expert,
                                 int64_t row, int64_t column, uint32_t absent) {
    int bytes = entry_bytes(&source, role);
    if (!bytes) return absent;
    return load_entry(plane_row(strided_plane(&source.arrays, role), expert, row) + column * bytes,
                      bytes);
}

// A group's entries, as they are stored, but for a signed one's extension.
struct stored_group {
    uint32_t scale, zero, sub_scale, minimum;
};

// DIVIDED says whether the format has sub-blocks, whose code the others' kernels are spared.
template <bool DIVIDED>
INLINE stored_group load_group(const view &source, int64_t expert, int64_t row, int group) {
    row = scale_row(&source, row);
    stored_group stored = {0, 0, 1, 1};
    if constexpr (DIVIDED) {
        stored.sub_scale = load_plane_entry(source, NIB_PLANE_SUB_SCALES, expert, row, group, 1);
        if (least_entry(&source.format, NIB_PLANE_SUB_SCALES))
            stored.sub_scale = (stored.sub_scale ^ 0x80) - 0x80; // extends its sign
        stored.minimum = load_plane_entry(source, NIB_PLANE_MINIMUMS, expert, row, group, 1);
        group = (skipped_sub_blocks(&source) + group) / groups_per_block(&source.format);
    }
    stored.scale = load_plane_entry(source, NIB_PLANE_SCALES, expert, row, group, 0);
    stored.zero =
        load_plane_entry(source, NIB_PLANE_ZEROS, expert, row, group, middle_code(&source.format));
    return stored;
}

// Whether an integer has more bits than its plane allows, which only the device can see.
INLINE bool is_out_of_range(const nib_format &format, stored_group stored) {
    auto exceeds = [&](nib_plane_role role, uint32_t entry) {
        nib_plane_format plane = format.planes[role];
        return (plane.entry == NIB_ENTRY_UNSIGNED || plane.entry == NIB_ENTRY_SIGNED) &&
               (entry - least_entry(&format, role)) >> plane.bits;
    };
    return exceeds(NIB_PLANE_ZEROS, stored.zero) ||
           exceeds(NIB_PLANE_SUB_SCALES, stored.sub_scale) ||
           exceeds(NIB_PLANE_MINIMUMS, stored.minimum);
}

INLINE grid decode_group(const view &source, stored_group stored) {
    nib_dtype dtype = source.arrays.scale_dtype;
    grid block = {1, (float)stored.zero, 0};
    if (source.scale_type == SCALE_E8M0) block.scale = decode_e8m0((vint)stored.scale);
    if (source.scale_type == SCALE_E4M3) block.scale = decode_e4m3((vint)stored.scale);
    if (source.scale_type <= SCALE_BF16) block.scale = float_from_bits(dtype, stored.scale);
    if (source.format.zero == NIB_ZERO_OFFSET) block.offset = float_from_bits(dtype, stored.zero);
    return sub_block_grid(block, (vint)stored.sub_scale, (vint)stored.minimum);
}

// The exact product, rounded once.
INLINE float value_of(const nib_format &format, grid group, float global, uint32_t code) {
    nib_entry entry = format.planes[NIB_PLANE_CODES].entry;
    if (!format.scale) return float_from_bits(element_dtype(format.element), code);
    return decode_value(entry, format.zero == NIB_ZERO_OFFSET, (vint)code, group) * global;
}

#endif
