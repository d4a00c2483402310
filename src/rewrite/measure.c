#include "rewrite/measure.h"

#include "cpu/tier.h"
#include "format/format.h"
#include "runtime/numbers.h"

#include <math.h>
#include <string.h>

enum { LANES = 8 }; // independent running values, which the compiler makes into vectors

int32_t nib_largest_magnitude(const nib_context *context, const nib_matrix *matrix) {
    return context->tier->largest_magnitude(matrix->data, matrix->dtype,
                                            matrix->rows * matrix->columns, false);
}

// Counts the entries whose last two bytes, or only byte, have all the bits of `mask`.
static inline int64_t count_marked(const uint8_t *entries, int64_t count, int bytes,
                                   uint16_t mask) {
    int32_t found = 0;
    for (int64_t i = 0; i < count; i++) {
        uint16_t top = entries[i];
        if (bytes > 1) memcpy(&top, entries + (i + 1) * bytes - 2, sizeof top);
        found += (top & mask) == mask;
    }
    return found;
}

nib_status nib_count_bad_scales(nib_context *context, const nib_quantized *quantized,
                                int64_t *count) {
    nib_format format;
    nib_plane_sizes sizes;
    TRY(nib_format_describe(context, quantized->format, &format));
    TRY(nib_quantized_sizes(context, quantized, &sizes));
    uint16_t mask = format.scale == NIB_SCALE_E8M0      ? 0xFF
                    : format.scale == NIB_SCALE_E4M3    ? 0x7F
                    : quantized->scale_dtype == NIB_F16 ? 0x7C00
                                                        : 0x7F80;
    const nib_plane *planes[] = {&quantized->scales, &quantized->zeros};
    int64_t columns = sizes.scale_columns, bytes = sizes.scale_bytes;
    *count = quantized->global_scale && !isfinite(*quantized->global_scale);
    for (int i = 0; i <= (format.zero == NIB_ZERO_OFFSET); i++)
        for (int64_t row = 0; row < sizes.scale_rows; row++) {
            int64_t stride = planes[i]->row_bytes ? planes[i]->row_bytes : columns * bytes;
            const uint8_t *entries = (const uint8_t *)planes[i]->data + row * stride;
            *count += bytes == 1   ? count_marked(entries, columns, 1, mask)
                      : bytes == 2 ? count_marked(entries, columns, 2, mask)
                                   : count_marked(entries, columns, 4, mask);
        }
    return NIB_OK;
}

// Past `end`, the lanes are zero.
static inline void load_lanes(float *lanes, const char *data, int64_t first, int64_t end) {
    if (first + LANES <= end) {
        memcpy(lanes, data + 4 * first, LANES * sizeof *lanes);
    } else {
        memset(lanes, 0, LANES * sizeof *lanes);
        memcpy(lanes, data + 4 * first, (size_t)(end - first) * sizeof *lanes);
    }
}

void nib_add_energy(struct energy *energy, const nib_matrix *values, const nib_matrix *originals) {
    double errors[LANES] = {0}, totals[LANES] = {0};
    int64_t count = values->rows * values->columns;
    for (int64_t i = 0; i < count; i += LANES) {
        float value[LANES], original[LANES];
        load_lanes(value, values->data, i, count);
        load_lanes(original, originals->data, i, count);
        for (int lane = 0; lane < LANES; lane++) {
            double miss = value[lane] - original[lane];
            errors[lane] += miss * miss;
            totals[lane] += (double)original[lane] * original[lane];
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        energy->error += errors[lane];
        energy->total += totals[lane];
    }
}

nib_status nib_estimate_error(struct worker *worker, const nib_matrix *floats,
                              const nib_quantized *quantized, struct energy *energy) {
    enum { SAMPLED_WEIGHTS = 1 << 15, MOST_SAMPLED_RUNS = 16 };
    int64_t rows = floats->rows, columns = floats->columns;
    int64_t samples = smaller(rows, divide_up(SAMPLED_WEIGHTS, columns));
    int64_t runs = samples == rows ? 1 : smaller(samples, MOST_SAMPLED_RUNS),
            length = samples / runs;
    nib_matrix values = {nib_worker_take(worker, 4 * length * columns), NIB_F32, length, columns,
                         0};
    nib_matrix originals = values;
    void *widened = nib_worker_take(worker, 4 * length * columns);
    NEED(values.data && widened);
    for (int64_t i = 0; i < runs; i++) {
        int64_t row = (2 * i + 1) * (rows - length) / (2 * runs);
        nib_quantized run;
        TRY(nib_shard(worker->context, quantized, (nib_range){row, row + length},
                      (nib_range){0, columns}, &run));
        TRY(nib_dequantize(worker->context, &run, &values));
        run = (nib_quantized){floats->dtype == NIB_F16 ? "f16" : "bf16", length, columns,
                              .codes.data = matrix_at(floats, row, 0)};
        originals.data = floats->dtype == NIB_F32 ? run.codes.data : widened;
        if (floats->dtype != NIB_F32) TRY(nib_dequantize(worker->context, &run, &originals));
        nib_add_energy(energy, &values, &originals);
    }
    energy->error *= (double)rows / (double)(runs * length);
    energy->total *= (double)rows / (double)(runs * length);
    return NIB_OK;
}
