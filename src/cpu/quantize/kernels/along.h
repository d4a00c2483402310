// Quantizes one row as it lies, by the plain rule of a format whose scales each serve many vectors.
// Such a rule needs only a block's extremes, so every lane is given the same grid.
#ifndef NIB_CPU_QUANTIZE_KERNELS_ALONG_H
#define NIB_CPU_QUANTIZE_KERNELS_ALONG_H

#include "cpu/quantize/kernels/floats.h"
#include "cpu/quantize/kernels/quantize.h"

// Two values whose extremes are those of all the block's lanes.
INLINE void join_extremes(const struct block *block, vfloat extremes[2]) {
    struct span span = span_of(block, false); // whose NaN orders above all else
    extremes[0] = as_float(ordered(splat_int(~largest_lane(~ordered(as_int(span.low))))));
    extremes[1] = as_float(ordered(splat_int(largest_lane(ordered(as_int(span.high))))));
}

// Narrows codes to bytes, and then to nibbles, in place.
INLINE void store_along(uint8_t *to, int bits, vint *codes, int64_t count) {
    uint8_t *bytes = (uint8_t *)codes;
    for (int64_t k = 0; k < count; k += LANES) store_bytes(bytes + k, codes[k / LANES]);
    bytes[count] = 0;
    for (int64_t k = 0; bits == 4 && k < count; k += 2 * LANES) {
        vint pairs = widen_halves(bytes + k);
        store_bytes(bytes + k / 2, pairs | pairs >> 4);
    }
    memcpy(to, bytes, (size_t)divide_up(count * bits, 8));
}

static void quantize_along(const struct quantize_job *job, int64_t expert, int64_t row,
                           void *scratch) {
    const struct view *target = job->target;
    const nib_quantized *arrays = &target->arrays;
    int64_t columns = arrays->columns, width = target->format.block_columns;
    float *values = scratch;
    convert(values, NIB_F32, matrix_at(job->weights, expert * arrays->rows + row, 0),
            job->weights->dtype, columns);
    store(values + columns, broadcast(values));
    struct rule rule = rule_for(target, job->weights->dtype, NIB_ROUNDING_DEFAULT);
    const int32_t *maxima = maxima_of(job, expert, row);
    if (!width) width = columns;
    for (int64_t k = 0, column = 0; k < columns; k += width, column++) {
        struct block block = {.values = (vfloat *)(values + k),
                              .count = divide_up(smaller(width, columns - k), LANES),
                              .codes = (vint *)(values + k)};
        vfloat extremes[2] = {0};
        struct block header = {.values = extremes, .count = 2};
        if (maxima)
            rule.largest = maxima + column;
        else
            join_extremes(&block, extremes);
        if (rule.kind == RULE_INTEGER) {
            struct encoder encoder = choose_integer_grid(&rule, &header);
            encode_integers(rule, encoder, &block);
        } else {
            rule.kind = RULE_FP8, rule.element = NIB_ELEMENT_E4M3; // as constants
            struct encoder encoder = choose_fp8_grid(&rule, &header);
            encode_block(&rule, &encoder, &block);
        }
        if (!writes_block_planes(target, row)) continue;
        const int32_t entries[] = {header.scale[0], header.zero[0]};
        for (nib_plane_role role = NIB_PLANE_SCALES; role <= NIB_PLANE_ZEROS; role++) {
            int bytes = entry_bytes(target, role);
            if (!bytes) continue;
            uint8_t *line = plane_row(strided_plane(arrays, role), expert, scale_row(target, row));
            memcpy(line + column * bytes, &entries[role - NIB_PLANE_SCALES], (size_t)bytes);
        }
    }
    store_along(plane_row(&arrays->codes, expert, row), target->format.bits, scratch, columns);
}

#endif
