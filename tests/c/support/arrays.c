#include "arrays.h"

#include "buffers.h"
#include "harness.h"

#include <math.h>
#include <string.h>

// ---- Numbers ---------------------------------------------------------------------------------

// A finite float of up to 16 bits, from its sign, exponent and mantissa fields.
static double small_float(unsigned bits, int exponent_bits, int mantissa_bits) {
    int exponent = (int)(bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
    int mantissa = (int)bits & ((1 << mantissa_bits) - 1), bias = (1 << (exponent_bits - 1)) - 1;
    if (exponent) mantissa += 1 << mantissa_bits;
    double magnitude = ldexp(mantissa, (exponent ? exponent : 1) - bias - mantissa_bits);
    return bits >> (exponent_bits + mantissa_bits) ? -magnitude : magnitude;
}

static double e4m3(unsigned bits) { return (bits & 0x7F) == 0x7F ? NAN : small_float(bits, 4, 3); }

int64_t dtype_bytes(nib_dtype dtype) { return dtype == NIB_F32 ? 4 : 2; }

double dtype_precision(nib_dtype dtype) {
    return dtype == NIB_F32 ? 0x1p-23 : dtype == NIB_F16 ? 0x1p-11 : 0x1p-8;
}

static double load(const uint8_t *data, nib_dtype dtype, int64_t index) {
    float value = 0;
    uint16_t half = 0;
    if (dtype == NIB_F32) {
        memcpy(&value, data + 4 * index, 4);
        return value;
    }
    memcpy(&half, data + 2 * index, 2);
    if (dtype == NIB_F16) return (half & 0x7C00) == 0x7C00 ? NAN : small_float(half, 5, 10);
    return (half & 0x7F80) == 0x7F80 ? NAN : small_float(half, 8, 7);
}

// Stores something near a value that is within the range of f16.
static void store(uint8_t *data, nib_dtype dtype, int64_t index, double value) {
    // Scaling moves f16's exponent range to the bottom of f32's.
    float wide = (float)(dtype == NIB_F16 ? value * 0x1p-112 : value);
    uint32_t bits = 0;
    memcpy(&bits, &wide, 4);
    if (dtype == NIB_F16) bits = (bits >> 16 & 0x8000) | (bits >> 13 & 0x7FFF);
    if (dtype == NIB_BF16) bits >>= 16;
    memcpy(data + dtype_bytes(dtype) * index, &bits, dtype_bytes(dtype));
}

// ---- Matrices --------------------------------------------------------------------------------

int64_t matrix_bytes(const nib_matrix *compact) {
    return compact->rows * compact->columns * dtype_bytes(compact->dtype);
}

nib_matrix new_matrix(nib_dtype dtype, int64_t rows, int64_t columns) {
    nib_matrix matrix = {.dtype = dtype, .rows = rows, .columns = columns};
    matrix.data = new_buffer(matrix_bytes(&matrix), 1);
    return matrix;
}

nib_matrix random_matrix(nib_dtype dtype, int64_t rows, int64_t columns) {
    nib_matrix matrix = new_matrix(dtype, rows, columns);
    for (int64_t i = 0; i < rows * columns; i++)
        store(matrix.data, dtype, i, random_between(-1, 1));
    return matrix;
}

static int64_t index_of(const nib_matrix *matrix, int64_t row, int64_t column) {
    return row * (matrix->stride ? matrix->stride : matrix->columns) + column;
}

double element(const nib_matrix *matrix, int64_t row, int64_t column) {
    return load(matrix->data, matrix->dtype, index_of(matrix, row, column));
}

void set_element(const nib_matrix *matrix, int64_t row, int64_t column, double value) {
    store(matrix->data, matrix->dtype, index_of(matrix, row, column), value);
}

// ---- Quantized weights -----------------------------------------------------------------------

struct variant variant_at(size_t index) {
    static const struct variant UNCOMMON[] = {
        {"int4-g16", NIB_BF16, false},  {"uint4-g48-offset", NIB_F32, false},
        {"uint8-g256", NIB_F16, false}, {"int4-g32", NIB_F16, true},
        {"uint8-g64", NIB_BF16, true},  {"uint4-g128-offset", NIB_F32, true},
    };
    size_t common = 0;
    while (nib_format_at(common)) common++;
    if (index < common)
        return (struct variant){nib_format_at(index), (nib_dtype)(index % 3), false};
    return index - common < COUNT(UNCOMMON) ? UNCOMMON[index - common] : (struct variant){0};
}

static nib_format format_of(const char *name) {
    nib_format format;
    OK(nib_format_describe(context, name, &format));
    return format;
}

static int64_t block_of(int64_t index, int64_t block) { return block ? index / block : 0; }

static int64_t sub_block_of(const nib_format *format) {
    return format->planes[NIB_PLANE_SUB_SCALES].block_columns;
}

static int entry_count(const nib_format *format, nib_plane_role role) {
    return 1 << format->planes[role].bits;
}

static int64_t packed_bytes(const nib_format *format, nib_plane_role role, int64_t columns) {
    return (columns * format->planes[role].bits + 7) / 8;
}

static bool has_float_scales(const nib_format *format) {
    return format->scale == NIB_SCALE_FLOAT || format->scale == NIB_SCALE_F16;
}

static nib_dtype scale_dtype_of(const nib_quantized *weight, const nib_format *format) {
    return format->scale == NIB_SCALE_F16 ? NIB_F16 : weight->scale_dtype;
}

static nib_plane new_plane(int64_t experts, int64_t rows, int64_t row_bytes) {
    return (nib_plane){new_buffer(experts * rows * row_bytes, 1), row_bytes, rows * row_bytes};
}

// Each expert gets its own permutation of even groups.
static const int32_t *random_g_idx(int64_t experts, int64_t columns, int64_t group) {
    int32_t *g_idx = new_buffer(experts * columns * 4, 4);
    for (int32_t *row = g_idx; row < g_idx + experts * columns; row += columns) {
        for (int64_t k = 0; k < columns; k++) {
            int64_t other = random_below(k + 1);
            row[k] = row[other];
            row[other] = (int32_t)(k / group);
        }
    }
    return g_idx;
}

nib_quantized new_quantized(struct variant variant, int64_t experts, int64_t rows,
                            int64_t columns) {
    nib_format format = format_of(variant.format);
    nib_quantized made = {
        .format = variant.format,
        .rows = rows,
        .columns = columns,
        .experts = experts,
        .codes = new_plane(experts, rows, packed_bytes(&format, NIB_PLANE_CODES, columns)),
        .scale_dtype = variant.scale_dtype};
    int64_t scale_rows = block_of(rows - 1, format.block_rows) + 1;
    int64_t groups = block_of(columns - 1, format.block_columns) + 1;
    int64_t scale_bytes =
        has_float_scales(&format) ? dtype_bytes(scale_dtype_of(&made, &format)) : 1;
    int64_t zero_bytes = format.zero == NIB_ZERO_OFFSET ? scale_bytes : 1;
    if (format.scale) made.scales = new_plane(experts, scale_rows, groups * scale_bytes);
    if (format.zero) made.zeros = new_plane(experts, scale_rows, groups * zero_bytes);
    if (sub_block_of(&format)) {
        int64_t sub_blocks = block_of(columns - 1, sub_block_of(&format)) + 1;
        made.sub_scales = new_plane(experts, rows, sub_blocks);
        if (format.zero) made.minimums = new_plane(experts, rows, sub_blocks);
    }
    if (format.planes[NIB_PLANE_HIGH_BITS].entry)
        made.high_bits =
            new_plane(experts, rows, packed_bytes(&format, NIB_PLANE_HIGH_BITS, columns));
    if (format.has_global_scale) made.global_scale = new_buffer(experts * 4, 4);
    if (variant.act_order) {
        made.g_idx = random_g_idx(experts, columns, format.block_columns);
        made.g_idx_stride = columns;
    }
    return made;
}

static void randomize_codes(uint8_t *codes, int64_t bytes, nib_element kind) {
    if (kind == NIB_ELEMENT_BF16 || kind == NIB_ELEMENT_F16 || kind == NIB_ELEMENT_F32) {
        nib_dtype dtype = kind == NIB_ELEMENT_F32   ? NIB_F32
                          : kind == NIB_ELEMENT_F16 ? NIB_F16
                                                    : NIB_BF16;
        for (int64_t i = 0; i < bytes / dtype_bytes(dtype); i++)
            store(codes, dtype, i, random_between(-0.2, 0.2));
        return;
    }
    for (int64_t i = 0; i < bytes; i++) {
        codes[i] = (uint8_t)random_below(256);
        if (kind == NIB_ELEMENT_E4M3 && (codes[i] & 0x7F) == 0x7F) codes[i]--;
    }
}

// The scales keep the weights below about 0.5, so that no product leaves the range of f16.
static void randomize_block(const nib_quantized *made, const nib_format *format, int64_t block) {
    uint8_t *scales = made->scales.data, *zeros = made->zeros.data;
    bool narrow = format->bits <= 6 && format->element != NIB_ELEMENT_IQ4;
    double scale = random_between(0.5, 1.5) * (narrow ? 0.02 : 0.001);
    nib_dtype dtype = scale_dtype_of(made, format);
    if (narrow) scale = ldexp(scale, 4 - format->bits);
    if (sub_block_of(format)) scale /= entry_count(format, NIB_PLANE_SUB_SCALES) - 1;
    if (has_float_scales(format)) store(scales, dtype, block, scale);
    if (format->scale == NIB_SCALE_E4M3) scales[block] = (uint8_t)(0x30 + random_below(24));
    if (format->scale == NIB_SCALE_E8M0)
        scales[block] = (uint8_t)((narrow ? 121 : 115) + random_below(3));
    if (format->zero == NIB_ZERO_POINT) zeros[block] = (uint8_t)random_below(1 << format->bits);
    if (format->zero == NIB_ZERO_OFFSET)
        store(zeros, dtype, block, -scale * random_between(0, 1 << format->bits));
}

nib_quantized random_quantized(struct variant variant, int64_t experts, int64_t rows,
                               int64_t columns) {
    nib_format format = format_of(variant.format);
    nib_quantized made = new_quantized(variant, experts, rows, columns);
    randomize_codes(made.codes.data, experts * made.codes.expert_bytes, format.element);
    randomize_codes(made.high_bits.data, experts * made.high_bits.expert_bytes, NIB_ELEMENT_INT8);
    int64_t blocks = experts * made.scales.expert_bytes;
    if (has_float_scales(&format)) blocks /= dtype_bytes(scale_dtype_of(&made, &format));
    for (int64_t block = 0; block < blocks; block++) randomize_block(&made, &format, block);
    for (nib_plane_role role = NIB_PLANE_SUB_SCALES; role <= NIB_PLANE_MINIMUMS; role++) {
        nib_plane plane = nib_quantized_plane(&made, role);
        int count = entry_count(&format, role);
        int least = format.planes[role].entry == NIB_ENTRY_SIGNED ? -count / 2 : 0;
        for (int64_t i = 0; i < experts * plane.expert_bytes; i++)
            ((uint8_t *)plane.data)[i] = (uint8_t)(least + random_below(count));
    }
    for (int64_t expert = 0; made.global_scale && expert < experts; expert++)
        made.global_scale[expert] = (float)random_between(0.01, 0.03);
    return made;
}

uint64_t digest_quantized(uint64_t hash, const nib_quantized *quantized) {
    for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++) {
        nib_plane plane = nib_quantized_plane(quantized, role);
        hash = digest(hash, plane.data, quantized->experts * plane.expert_bytes);
    }
    return hash;
}

static const uint8_t *plane_row(nib_plane plane, int64_t expert, int64_t row) {
    return (const uint8_t *)plane.data + expert * plane.expert_bytes + row * plane.row_bytes;
}

static unsigned field_at(const uint8_t *bytes, int bits, int64_t k) {
    return bytes[k * bits / 8] >> k * bits % 8 & (bits < 8 ? (1U << bits) - 1 : 0xFF);
}

static double code_value(const nib_quantized *weight, const nib_format *format, int64_t expert,
                         int64_t n, int64_t k) {
    static const int IQ4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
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
    const uint8_t *codes = plane_row(weight->codes, expert, n);
    int low = format->planes[NIB_PLANE_CODES].bits, high = format->bits - low;
    unsigned code = field_at(codes, low, k);
    if (high) code |= field_at(plane_row(weight->high_bits, expert, n), high, k) << low;
    switch (format->element) {
    case NIB_ELEMENT_IQ4: return IQ4[code];
    case NIB_ELEMENT_NF4: return NF4[code];
    case NIB_ELEMENT_F32: return load(codes, NIB_F32, k);
    case NIB_ELEMENT_E2M1: return small_float(code, 2, 1);
    case NIB_ELEMENT_E4M3: return e4m3(code);
    case NIB_ELEMENT_BF16: return load(codes, NIB_BF16, k);
    case NIB_ELEMENT_F16: return load(codes, NIB_F16, k);
    default: return (int)code - (format->zero ? 0 : 1 << (format->bits - 1));
    }
}

static double decode_one(const nib_quantized *weight, const nib_format *format, int64_t expert,
                         int64_t n, int64_t k) {
    double value = code_value(weight, format, expert, n, k);
    if (!format->scale) return value;
    int64_t row = block_of(n, format->block_rows), group = block_of(k, format->block_columns);
    if (weight->g_idx) group = weight->g_idx[expert * weight->g_idx_stride + k];
    const uint8_t *scales = plane_row(weight->scales, expert, row);
    if (format->scale == NIB_SCALE_E8M0) return ldexp(value, scales[group] - 127);
    if (format->scale == NIB_SCALE_E4M3)
        return value * e4m3(scales[group]) * weight->global_scale[expert];
    nib_dtype dtype = scale_dtype_of(weight, format);
    double scale = load(scales, dtype, group), minimum = 1;
    if (sub_block_of(format)) {
        int64_t sub_block = block_of(k, sub_block_of(format));
        scale *= (int8_t)plane_row(weight->sub_scales, expert, n)[sub_block];
        if (format->zero) minimum = plane_row(weight->minimums, expert, n)[sub_block];
    }
    if (!format->zero) return value * scale;
    const uint8_t *zeros = plane_row(weight->zeros, expert, row);
    if (format->zero == NIB_ZERO_POINT) return (value - zeros[group]) * scale;
    return value * scale + load(zeros, dtype, group) * minimum;
}

const double *decode(const nib_quantized *quantized) {
    nib_format format = format_of(quantized->format);
    double *values = new_buffer(quantized->experts * quantized->rows * quantized->columns * 8, 8);
    double *next = values;
    for (int64_t expert = 0; expert < quantized->experts; expert++)
        for (int64_t n = 0; n < quantized->rows; n++)
            for (int64_t k = 0; k < quantized->columns; k++)
                *next++ = decode_one(quantized, &format, expert, n, k);
    return values;
}
