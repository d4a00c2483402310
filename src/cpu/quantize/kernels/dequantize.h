// Expands rows of plain arrays. Each value is its exact product, rounded once to f32. Several rows
// go at once only if every plane is compact, so each stage takes them as one run.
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
static void expand_headers(const struct view *source, int64_t expert, nib_range rows, float *scales,
                           float *zeros) {
    const nib_quantized *arrays = &source->arrays;
    int64_t row = rows.begin, lines = scale_row(source, rows.end - 1) - scale_row(source, row) + 1;
    int64_t count = lines * source->sizes.scale_columns;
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
static void expand_sub_blocks(const struct view *source, int64_t expert, nib_range rows,
                              float *scales, float *zeros) {
    const nib_format *format = &source->format;
    int64_t row = rows.begin;
    const uint8_t *sub_scales = plane_row(&source->arrays.sub_scales, expert, row);
    const uint8_t *minimums = has_plane(format, NIB_PLANE_MINIMUMS)
                                  ? plane_row(&source->arrays.minimums, expert, row)
                                  : NULL;
    int32_t sign = least_entry(format, NIB_PLANE_SUB_SCALES) < 0 ? 0x80 : 0;
    int32_t each = (int32_t)group_count(source), blocks_each = (int32_t)source->sizes.scale_columns;
    int64_t count = (rows.end - row) * each;
    float per_group = count > each ? 1 / (float)each : 0;
    int shift = __builtin_ctz((unsigned)groups_per_block(format));
    for (int64_t g = (count - 1) / LANES * LANES; g >= 0; g -= LANES) {
        vint groups = min_int(lane_numbers() + (int32_t)g, splat_int((int32_t)count - 1));
        vint lines = round_to_int((to_float(groups) + 0.5f) * per_group - 0.5f);
        vint blocks =
            lines * blocks_each + ((groups - lines * each + skipped_sub_blocks(source)) >> shift);
        struct grid whole = {.scale = as_float(gather(scales, blocks))};
        if (minimums) whole.offset = as_float(gather(zeros, blocks));
        struct grid grid =
            sub_block_grid(whole, (widen_clipped(sub_scales + g, count - g) ^ sign) - sign,
                           minimums ? widen_clipped(minimums + g, count - g) : splat_int(0));
        *(vfloat *)(scales + g) = grid.scale;
        *(vfloat *)(zeros + g) = minimums ? grid.offset : splat(middle_code(format));
    }
}

// From one row's entries to the next's, once they are spread.
INLINE int64_t spread_stride(const struct view *source, nib_plane_role role) {
    return source->sizes.planes[role].row_bytes * 8 >>
           __builtin_ctz((unsigned)source->format.planes[role].bits);
}

// One entry per byte. Each pass splits every byte in two, backwards, to work in place.
static uint8_t *spread_plane(const struct view *source, nib_plane_role role, int64_t expert,
                             nib_range rows, uint8_t *spread) {
    uint8_t *packed = plane_row(strided_plane(&source->arrays, role), expert, rows.begin);
    int64_t bytes = (rows.end - rows.begin) * source->sizes.planes[role].row_bytes;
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

// One whole code per byte. `spread` has room for three planes.
static const uint8_t *spread_codes(const struct view *source, int64_t expert, nib_range rows,
                                   uint8_t *spread) {
    const uint8_t *low = spread_plane(source, NIB_PLANE_CODES, expert, rows, spread);
    if (!has_plane(&source->format, NIB_PLANE_HIGH_BITS)) return low;
    int64_t count = rows.end - rows.begin, room = spread_bytes(source, count);
    const uint8_t *high = spread_plane(source, NIB_PLANE_HIGH_BITS, expert, rows, spread + room);
    uint8_t *joined = spread + 2 * room;
    int shift = low_bits_of(source->format.element);
    int64_t columns = source->arrays.columns, stride = spread_stride(source, NIB_PLANE_CODES);
    int64_t high_stride = spread_stride(source, NIB_PLANE_HIGH_BITS);
    // What a row writes past its end, the next one writes over.
    for (int64_t at = 0; at < count * stride; at += stride, high += high_stride)
        for (int64_t k = 0; k < columns; k += VECTOR)
            store(joined + at + k, load(low + at + k) | shift_left(load(high + k), shift));
    return joined;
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
    static const float E2M1_VALUES[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                          -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    // Codes that were spread have room after them.
    vint codes = widen_clipped(row->codes + k, element_bits(element) == 8 ? count : LANES);
    if (element == NIB_ELEMENT_E2M1)
        return look_up_floats(E2M1_VALUES, codes) * scale * row->global_scale;
    return decode_value(element_of(element).entry, row->offsets, codes,
                        (struct grid){scale, zero, zero}) *
           row->global_scale;
}

// The first group has `lead` columns.
INLINE void dequantize_row(int element, nib_dtype dtype, struct row_source row, int64_t columns,
                           int64_t lead, int64_t width, uint8_t *target) {
    for (int64_t group = 0, k = 0, end = lead; k < columns; group++, k = end, end += width) {
        end = smaller(end, columns);
        for (; k + LANES <= end; k += LANES)
            store_floats(target + k * dtype_bytes(dtype), dtype, LANES,
                         dequantize_vector(element, &row, group, k, LANES));
        if (k < end)
            store_floats(target + k * dtype_bytes(dtype), dtype, end - k,
                         dequantize_vector(element, &row, group, k, end - k));
    }
}

INLINE void dequantize_as(int element, nib_dtype dtype, const struct view *source, nib_range rows,
                          struct row_source row, uint8_t *target, int64_t target_stride) {
    const int64_t columns = source->arrays.columns, width = group_columns(&source->format);
    const int64_t lead = width && !row.g_idx ? width - source->column_phase % width : columns;
    const int64_t stride = spread_stride(source, NIB_PLANE_CODES), groups = group_count(source);
    const int64_t block_rows = source->format.block_rows;
    // The rows until the next scales. Without blocks of rows it never counts down to zero.
    int64_t left =
        block_rows > 1 ? block_rows - (source->row_phase + rows.begin) % block_rows : block_rows;
    for (int64_t i = rows.begin; i < rows.end; i++, row.codes += stride, target += target_stride) {
        dequantize_row(element, dtype, row, columns, lead, width, target);
        if (--left == 0) row.scales += groups, row.zeros += groups, left = block_rows;
    }
}

static void dequantize_rows(const struct view *source, int64_t expert, nib_range rows,
                            const nib_matrix *weights, void *scratch) {
    nib_element element = source->format.element;
    uint8_t *target = matrix_at(weights, expert * source->arrays.rows + rows.begin, 0);
    int64_t stride = weights->stride * dtype_bytes(weights->dtype);
    int64_t groups = round_up((rows.end - rows.begin) * group_count(source), UNIT);
    float *scales = scratch, *zeros = scales + groups;
    expand_headers(source, expert, rows, scales, zeros);
    if (has_sub_blocks(&source->format)) expand_sub_blocks(source, expert, rows, scales, zeros);
    struct row_source parts = {
        spread_codes(source, expert, rows, (uint8_t *)(zeros + groups)),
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
                dequantize_as(known, dtype, source, rows, parts, target, stride);
                continue;
            }
            parts.global_scale = 1; // as a constant
            dequantize_as(known, dtype, source, rows, parts, target, stride);
        }
    }
}

#endif
