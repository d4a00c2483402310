#include "rewrite/measure.h"

#include "checkpoint/source.h"
#include "format/format.h"
#include "rewrite/names.h"
#include "runtime/numbers.h"

#include <math.h>

enum { LANES = 8 }; // independent running values, which the compiler makes into vectors

void nib_forget_part(const nib_layer *layer, const nib_part *part) {
    if (layer->members) layer = layer->members[part->experts.begin];
    bool is_spread = layer->axes == NIB_AXES_TRANSPOSED || is_among(layer->convention, "gptq* awq");
    bool is_last = part->rows.end == layer->rows;
    for (int role = 0; role < NIB_ROLES; role++) {
        const nib_tensor *tensor = layer->tensors[role];
        if (!tensor) continue;
        int64_t bytes = tensor->bytes / larger(layer->experts, 1), row_bytes = bytes / layer->rows;
        const char *data = tensor->data;
        if (layer->experts) data += part->experts.begin * bytes;
        if (is_last)
            nib_release_pages(data, (size_t)bytes);
        else if (!is_spread && role == NIB_CODES)
            nib_release_pages(data + part->rows.begin * row_bytes,
                              (size_t)((part->rows.end - part->rows.begin) * row_bytes));
    }
}

nib_status nib_read_part(struct worker *worker, const nib_layer *layer, const nib_part *part,
                         nib_quantized *quantized) {
    size_t bytes = 0;
    TRY(nib_layer_read_size(worker->context, layer, part, &bytes));
    void *memory = nib_worker_take(worker, (int64_t)bytes);
    NEED(memory);
    return nib_layer_read(worker->context, layer, part, memory, bytes, quantized);
}

nib_dtype nib_layer_dtype(const nib_layer *layer) {
    return same(layer->format, "bf16") ? NIB_BF16 : same(layer->format, "f16") ? NIB_F16 : NIB_F32;
}

nib_status nib_part_floats(struct worker *worker, const nib_layer *layer, const nib_part *part,
                           nib_dtype dtype, nib_matrix *floats) {
    int64_t columns = part->columns.end ? part->columns.end - part->columns.begin : layer->columns;
    int64_t row_bytes = columns * dtype_bytes(dtype);
    *floats = (nib_matrix){NULL, dtype, part->rows.end - part->rows.begin, columns, columns};
    if (same(layer->convention, "float") && nib_layer_dtype(layer) == dtype && !layer->members &&
        layer->axes != NIB_AXES_TRANSPOSED && columns == layer->columns) {
        int64_t row = part->experts.begin * layer->rows + part->rows.begin;
        floats->data = (char *)layer->tensors[NIB_CODES]->data + row * row_bytes;
        return NIB_OK;
    }
    NEED(floats->data = nib_worker_take(worker, floats->rows * row_bytes));
    return nib_layer_expand(worker->context, layer, part, floats);
}

// Past `end`, the lanes are zero.
static inline void load_lanes(void *lanes, const char *data, int64_t offset, int64_t end) {
    if (offset + LANES * 4 <= end) {
        memcpy(lanes, data + offset, LANES * 4);
    } else {
        memset(lanes, 0, LANES * 4);
        memcpy(lanes, data + offset, (size_t)(end - offset));
    }
}

static int32_t largest_of_halves(const char *data, int64_t count) {
    enum { HALF_LANES = 2 * LANES };
    int16_t largest[HALF_LANES] = {0}, values[HALF_LANES];
    for (int64_t i = 0; i < count; i += HALF_LANES) {
        load_lanes(values, data, 2 * i, 2 * count);
        for (int lane = 0; lane < HALF_LANES; lane++) {
            int16_t size = (int16_t)(values[lane] & INT16_MAX);
            largest[lane] = (int16_t)(size > largest[lane] ? size : largest[lane]);
        }
    }
    int64_t result = 0;
    for (int lane = 0; lane < HALF_LANES; lane++) result = larger(result, largest[lane]);
    return (int32_t)result;
}

static int32_t widen_f16(int32_t half) {
    enum { INFINITE = 0x7C00, LEAST_NORMAL = 0x400, REBIAS = (127 - 15) << 23 };
    if (half >= LEAST_NORMAL) return (half << 13) + (half >= INFINITE ? 2 * REBIAS : REBIAS);
    float value = (float)half * 0x1p-24f;
    memcpy(&half, &value, sizeof value);
    return half;
}

int32_t nib_largest_magnitude(const nib_matrix *matrix) {
    int64_t count = matrix->rows * matrix->columns;
    if (matrix->dtype == NIB_BF16) return largest_of_halves(matrix->data, count) << 16;
    if (matrix->dtype == NIB_F16) return widen_f16(largest_of_halves(matrix->data, count));
    int32_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t bits = 0;
        memcpy(&bits, (const char *)matrix->data + 4 * i, sizeof bits);
        largest = (bits & INT32_MAX) > largest ? bits & INT32_MAX : largest;
    }
    return largest;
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

void nib_add_energy(struct energy *energy, const nib_matrix *values, const nib_matrix *originals) {
    double errors[LANES] = {0}, totals[LANES] = {0};
    int64_t count = values->rows * values->columns;
    for (int64_t i = 0; i < count; i += LANES) {
        float value[LANES], original[LANES];
        load_lanes(value, values->data, 4 * i, 4 * count);
        load_lanes(original, originals->data, 4 * i, 4 * count);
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
