#include "layer.h"

#include "output.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BYTE_CODES = 256, E8M0_BIAS = 127, E8M0_NAN = 0xFF, E4M3_NAN = 0x7F };

bool is_integer(const nib_format *format) {
    return format->planes[NIB_PLANE_CODES].entry == NIB_ENTRY_UNSIGNED;
}

bool has_sub_blocks(const nib_format *format) {
    return format->planes[NIB_PLANE_SUB_SCALES].entry != NIB_ENTRY_NONE;
}

bool has_f16_range(const nib_format *format) {
    return format->planes[NIB_PLANE_CODES].entry == NIB_ENTRY_F16 || format->scale == NIB_SCALE_F16;
}

struct layer new_layer(nib_context *context, const char *format, const nib_matrix *weights,
                       int64_t experts) {
    struct layer layer;
    must(context, nib_format_describe(context, format, &layer.format));
    layer.quantized = (nib_quantized){
        .format = format,
        .rows = weights->rows / experts,
        .columns = weights->columns,
        .experts = experts,
        .scale_dtype = is_integer(&layer.format) ? weights->dtype : NIB_F32,
    };
    must(context, nib_quantized_sizes(context, &layer.quantized, &layer.sizes));
    must(context, nib_quantized_allocate(context, &layer.quantized));
    return layer;
}

void quantize_layer(nib_context *context, const struct layer *layer, const nib_matrix *weights,
                    nib_rounding rounding) {
    nib_quantize_options options = {.size = sizeof options, .rounding = rounding};
    must(context, nib_quantize(context, weights, &layer->quantized, &options));
}

struct layer shard_layer(nib_context *context, const struct layer *whole, nib_range rows,
                         nib_range columns) {
    struct layer shard = {.format = whole->format};
    must(context, nib_shard(context, &whole->quantized, rows, columns, &shard.quantized));
    must(context, nib_quantized_sizes(context, &shard.quantized, &shard.sizes));
    return shard;
}

bool same_planes(const struct layer *a, const struct layer *b) {
    for (int role = 0; role < NIB_PLANE_ROLES; role++) {
        nib_plane_extent extent = a->sizes.planes[role];
        size_t bytes = (size_t)(a->quantized.experts * extent.rows * extent.row_bytes);
        if (bytes &&
            memcmp(nib_quantized_plane(&a->quantized, (nib_plane_role)role).data,
                   nib_quantized_plane(&b->quantized, (nib_plane_role)role).data, bytes) != 0)
            return false;
    }
    return true;
}

static double byte_value(nib_entry entry, unsigned byte) {
    static const int8_t IQ4[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
    static const double NF4[16] = {-1,
                                   -0.6961928009986877,
                                   -0.5250730514526367,
                                   -0.39491748809814453,
                                   -0.28444138169288635,
                                   -0.18477343022823334,
                                   -0.09105003625154495,
                                   0,
                                   0.07958029955625534,
                                   0.16093020141124725,
                                   0.24611230194568634,
                                   0.33791524171829224,
                                   0.44070982933044434,
                                   0.5626170039176941,
                                   0.7229568362236023,
                                   1};
    static const float FP4_TWELFTHS[8] = {0, 0.0625f, 8, 12, 4, 6, 2, 3};
    switch (entry) {
    case NIB_ENTRY_NF4: return NF4[byte % 16];
    case NIB_ENTRY_BNB_FP4: return FP4_TWELFTHS[byte % 8] / (byte & 8 ? -12.0f : 12.0f);
    case NIB_ENTRY_SIGNED: return (int8_t)byte;
    case NIB_ENTRY_IQ4: return IQ4[byte % 16];
    case NIB_ENTRY_E2M1: return small_float(byte % 16, 2, 1);
    case NIB_ENTRY_E4M3: return (byte & E4M3_NAN) == E4M3_NAN ? NAN : small_float(byte, 4, 3);
    case NIB_ENTRY_E8M0: return byte == E8M0_NAN ? NAN : ldexp(1, (int)byte - E8M0_BIAS);
    default: return byte;
    }
}

// For the entries of up to 8 bits.
static const double *byte_values(nib_entry entry) {
    static double tables[NIB_ENTRY_BNB_FP4 + 1][BYTE_CODES];
    if (tables[entry][1] == 0)
        for (unsigned byte = 0; byte < BYTE_CODES; byte++)
            tables[entry][byte] = byte_value(entry, byte);
    return tables[entry];
}

// Counts from the block that holds the origin. A length of 0 is the whole axis.
static int64_t block_index(int64_t origin, int64_t position, int64_t length) {
    return length ? (origin + position) / length - origin / length : 0;
}

// The row of a plane that serves one output.
struct entries {
    const uint8_t *data; // NULL if there is no such plane
    nib_plane_extent extent;
    int64_t block_columns;
};

static struct entries entries_for(const struct layer *layer, nib_plane_role role, int64_t expert,
                                  int64_t output) {
    nib_plane plane = nib_quantized_plane(&layer->quantized, role);
    nib_plane_format format = layer->format.planes[role];
    nib_plane_extent extent = layer->sizes.planes[role];
    if (!extent.entry || !plane.data) return (struct entries){0};
    int64_t row = block_index(layer->quantized.row_origin, output, format.block_rows);
    int64_t row_bytes = plane.row_bytes ? plane.row_bytes : extent.row_bytes;
    int64_t expert_bytes = plane.expert_bytes ? plane.expert_bytes : extent.rows * row_bytes;
    return (struct entries){(const uint8_t *)plane.data + expert * expert_bytes + row * row_bytes,
                            extent, format.block_columns};
}

static double entry_at(const struct entries *entries, int64_t index) {
    nib_entry entry = entries->extent.entry;
    int bits = entries->extent.entry_bits;
    if (bits > 8) {
        nib_dtype dtype = bits == 32 ? NIB_F32 : entry == NIB_ENTRY_F16 ? NIB_F16 : NIB_BF16;
        return load_float(entries->data, dtype, index);
    }
    uint64_t bit = (uint64_t)index * (uint64_t)bits;
    return byte_values(entry)[entries->data[bit / 8] >> bit % 8 & ((1 << bits) - 1)];
}

// For a plane with an entry for each input, whose first byte a shard may begin within.
static double input_entry(const struct entries *entries, int64_t origin, int64_t k) {
    int bits = entries->extent.entry_bits;
    return entry_at(entries, (bits < 8 ? origin % (8 / bits) : 0) + k);
}

// A weight is (code - zero) * scale + offset.
struct grid {
    double zero, scale, offset;
};

static struct grid grid_at(const struct layer *layer, const struct entries planes[NIB_PLANE_ROLES],
                           int64_t expert, int64_t k) {
    const nib_quantized *quantized = &layer->quantized;
    const nib_format *format = &layer->format;
    double at[NIB_PLANE_ROLES];
    for (int role = NIB_PLANE_SCALES; role < NIB_PLANE_HIGH_BITS; role++) {
        int64_t column = quantized->g_idx
                             ? quantized->g_idx[expert * quantized->g_idx_stride + k]
                             : block_index(quantized->column_origin, k, planes[role].block_columns);
        at[role] = planes[role].data ? entry_at(&planes[role], column) : 1;
    }
    struct grid grid = {.scale = at[NIB_PLANE_SCALES] * at[NIB_PLANE_SUB_SCALES] *
                                 at[NIB_PLANE_GLOBAL_SCALE]};
    if (format->zero == NIB_ZERO_OFFSET)
        grid.offset = at[NIB_PLANE_ZEROS] * at[NIB_PLANE_MINIMUMS];
    else if (is_integer(format))
        grid.zero = format->zero ? at[NIB_PLANE_ZEROS] : 1 << (format->bits - 1);
    return grid;
}

void decode_row(const struct layer *layer, int64_t expert, int64_t row, double *values) {
    const nib_quantized *quantized = &layer->quantized;
    int64_t columns = quantized->columns;
    struct entries planes[NIB_PLANE_ROLES];
    for (int role = 0; role < NIB_PLANE_ROLES; role++)
        planes[role] = entries_for(layer, (nib_plane_role)role, expert, row);
    const struct entries *codes = &planes[NIB_PLANE_CODES], *high = &planes[NIB_PLANE_HIGH_BITS];
    for (int64_t k = 0; k < columns; k++)
        values[k] = input_entry(codes, quantized->column_origin, k);
    for (int64_t k = 0; high->data && k < columns; k++)
        values[k] +=
            input_entry(high, quantized->column_origin, k) * (1 << codes->extent.entry_bits);
    if (layer->format.scale == NIB_SCALE_NONE) return;

    bool is_divided = has_sub_blocks(&layer->format);
    int64_t length = planes[is_divided ? NIB_PLANE_SUB_SCALES : NIB_PLANE_SCALES].block_columns;
    for (int64_t k = 0; k < columns;) {
        int64_t end = length ? k + length - (quantized->column_origin + k) % length : columns;
        if (quantized->g_idx) end = k + 1;
        struct grid grid = grid_at(layer, planes, expert, k);
        for (end = end < columns ? end : columns; k < end; k++)
            values[k] = (values[k] - grid.zero) * grid.scale + grid.offset;
    }
}

struct energy distance_from(const struct layer *layer, const nib_matrix *weights) {
    enum { MOST_WEIGHTS = 1 << 22 };
    int64_t rows = layer->quantized.rows;
    int64_t step = (weights->rows * weights->columns - 1) / MOST_WEIGHTS + 1;
    double *decoded = allocate(1, weights->columns, sizeof *decoded);
    struct energy energy = {0};
    for (int64_t row = 0; row < weights->rows; row += step) {
        decode_row(layer, row / rows, row % rows, decoded);
        for (int64_t k = 0; k < weights->columns; k++) {
            double value = load_float(weights->data, weights->dtype, row * weights->columns + k);
            energy.error += (decoded[k] - value) * (decoded[k] - value);
            energy.total += value * value;
        }
    }
    free(decoded);
    return (struct energy){energy.error * (double)step, energy.total * (double)step};
}
