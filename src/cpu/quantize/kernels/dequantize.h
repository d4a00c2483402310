// Expands one row of plain arrays. Each value is its exact product, rounded once to f32.
#ifndef NIB_CPU_QUANTIZE_KERNELS_DEQUANTIZE_H
#define NIB_CPU_QUANTIZE_KERNELS_DEQUANTIZE_H

#include "cpu/quantize/jobs.h"
#include "cpu/quantize/kernels/floats.h"

INLINE vint widen_clipped(const uint8_t *bytes, int64_t count) {
    if (count >= LANES) return widen_bytes(bytes);
    vint part = load_clipped(bytes, count);
    return widen_bytes(&part);
}

// A value is (code - zero) * scale, or code * scale + zero under float offsets.
static void expand_headers(const struct view *source, int64_t expert, int64_t row, float *scales,
                           float *zeros) {
    const nib_quantized *arrays = &source->arrays;
    int64_t count = source->sizes.scale_columns;
    const uint8_t *stored = plane_row(&arrays->scales, expert, scale_row(source, row));
    if (source->scale_type <= SCALE_BF16) {
        convert(scales, NIB_F32, stored, arrays->scale_dtype, count);
    } else {
        for (int64_t g = 0; g < count; g += LANES) {
            vint bytes = widen_clipped(stored + g, count - g);
            *(vfloat *)(scales + g) =
                source->scale_type == SCALE_E8M0 ? decode_e8m0(bytes) : decode_e4m3(bytes);
        }
    }
    if (!is_integer(source->format.element)) return;
    if (source->format.zero != NIB_ZERO_NONE) stored = plane_row(&arrays->zeros, expert, row);
    if (source->format.zero == NIB_ZERO_OFFSET) {
        convert(zeros, NIB_F32, stored, arrays->scale_dtype, count);
        return;
    }
    for (int64_t g = 0; g < count; g += LANES)
        *(vfloat *)(zeros + g) = to_float(source->format.zero == NIB_ZERO_POINT
                                              ? widen_clipped(stored + g, count - g)
                                              : splat_int(middle_code(&source->format)));
}

// Turns an entry for each block into one for each sub-block. It goes backwards, to work in place.
static void expand_sub_blocks(const struct view *source, int64_t expert, int64_t row, float *scales,
                              float *zeros) {
    const nib_format *format = &source->format;
    const uint8_t *sub_scales = plane_row(&source->arrays.sub_scales, expert, row);
    const uint8_t *minimums = has_plane(format, NIB_PLANE_MINIMUMS)
                                  ? plane_row(&source->arrays.minimums, expert, row)
                                  : NULL;
    int32_t sign = least_entry(format, NIB_PLANE_SUB_SCALES) < 0 ? 0x80 : 0;
    int64_t count = group_count(source);
    int shift = __builtin_ctz((unsigned)groups_per_block(format));
    for (int64_t g = (count - 1) / LANES * LANES; g >= 0; g -= LANES) {
        vint groups = min_int(lane_numbers() + (int32_t)g, splat_int((int32_t)count - 1));
        vint blocks = (groups + skipped_sub_blocks(source)) >> shift;
        struct grid whole = {.scale = as_float(gather(scales, blocks))};
        if (minimums) whole.offset = as_float(gather(zeros, blocks));
        struct grid grid =
            sub_block_grid(whole, (widen_clipped(sub_scales + g, count - g) ^ sign) - sign,
                           minimums ? widen_clipped(minimums + g, count - g) : splat_int(0));
        *(vfloat *)(scales + g) = grid.scale;
        *(vfloat *)(zeros + g) = minimums ? grid.offset : splat(middle_code(format));
    }
}

// One entry per byte. Each pass splits every byte in two, backwards, to work in place.
static uint8_t *spread_plane(const struct view *source, nib_plane_role role, int64_t expert,
                             int64_t row, uint8_t *spread) {
    uint8_t *packed = plane_row(strided_plane(&source->arrays, role), expert, row);
    int64_t bytes = source->sizes.planes[role].row_bytes;
    for (int bits = 4; bits >= source->format.planes[role].bits; bits /= 2, bytes *= 2) {
        for (int64_t i = (bytes - 1) / LANES * LANES; i >= 0; i -= LANES) {
            vint pairs = widen_clipped(packed + i, bytes - i);
            store_halves(spread + 2 * i,
                         (pairs | shift_left(pairs, 8 - bits)) & (((1 << bits) - 1) * 0x0101));
        }
        packed = spread;
    }
    return packed + skipped_entries(source, role);
}

// One whole code per byte.
static const uint8_t *spread_codes(const struct view *source, int64_t expert, int64_t row,
                                   uint8_t *spread) {
    uint8_t *codes = spread_plane(source, NIB_PLANE_CODES, expert, row, spread);
    if (!has_plane(&source->format, NIB_PLANE_HIGH_BITS)) return codes;
    const uint8_t *high =
        spread_plane(source, NIB_PLANE_HIGH_BITS, expert, row, spread + spread_bytes(source));
    int shift = low_bits_of(source->format.element);
    for (int64_t k = 0, count = source->arrays.columns; k < count; k += VECTOR)
        store(codes + k, load_clipped(codes + k, count - k) |
                             shift_left(load_clipped(high + k, count - k), shift));
    return codes;
}

struct row_source {
    const uint8_t *codes;
    const float *scales, *zeros;
    const int32_t *g_idx;
    float global_scale;
    bool offsets;
};

INLINE vfloat dequantize_vector(int element, const struct row_source *row, int64_t group, int64_t k,
                                int64_t count) {
    vfloat scale = splat(row->scales[group]);
    vfloat zero = splat(is_integer(element) ? row->zeros[group] : 0);
    if (is_integer(element) && row->g_idx) {
        vint groups = load_clipped(row->g_idx + k, count * 4);
        scale = as_float(gather(row->scales, groups));
        zero = as_float(gather(row->zeros, groups));
    }
    return decode_value(element_of(element).entry, row->offsets,
                        widen_clipped(row->codes + k, count), (struct grid){scale, zero, zero}) *
           row->global_scale;
}

INLINE void dequantize_as(int element, nib_dtype dtype, const struct view *source,
                          struct row_source row, uint8_t *target) {
    int64_t columns = source->arrays.columns, width = group_columns(&source->format);
    int64_t end = width && !row.g_idx ? width - source->column_phase % width : columns;
    for (int64_t group = 0, k = 0; k < columns; group++, k = end, end += width) {
        end = smaller(end, columns);
        for (; k + LANES <= end; k += LANES)
            store_floats(target + k * dtype_bytes(dtype), dtype, LANES,
                         dequantize_vector(element, &row, group, k, LANES));
        if (k < end)
            store_floats(target + k * dtype_bytes(dtype), dtype, end - k,
                         dequantize_vector(element, &row, group, k, end - k));
    }
}

static void dequantize_row(const struct view *source, int64_t expert, int64_t row,
                           const nib_matrix *weights, void *scratch) {
    nib_element element = source->format.element;
    uint8_t *target = matrix_at(weights, expert * source->arrays.rows + row, 0);
    if (source->format.scale == NIB_SCALE_NONE) {
        convert(target, weights->dtype, plane_row(&source->arrays.codes, expert, row),
                element_dtype(element), source->arrays.columns);
        return;
    }
    int64_t groups = round_up(group_count(source), UNIT);
    float *scales = scratch, *zeros = scales + groups;
    expand_headers(source, expert, row, scales, zeros);
    if (has_sub_blocks(&source->format)) expand_sub_blocks(source, expert, row, scales, zeros);
    struct row_source parts = {
        spread_codes(source, expert, row, (uint8_t *)(zeros + groups)),
        scales,
        zeros,
        expert_g_idx(source, expert),
        global_scale(source, expert),
        source->format.zero == NIB_ZERO_OFFSET,
    };
    if (is_integer(element)) element = NIB_ELEMENT_INT8; // as all are, once they are spread
    UNROLLED_FOR (dtype, 3) {
        if (weights->dtype != (nib_dtype)dtype) continue;
        UNROLLED_FOR (known, ELEMENTS) {
            if (is_plain_float(known) || element != (nib_element)known) continue;
            if (is_integer(known) && known != NIB_ELEMENT_INT8) continue;
            if (known == NIB_ELEMENT_E2M1 && parts.global_scale != 1) {
                dequantize_as(known, dtype, source, parts, target);
                continue;
            }
            parts.global_scale = 1; // as a constant
            dequantize_as(known, dtype, source, parts, target);
        }
    }
}

#endif
