#include "cases.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_ALLOCATIONS = 64 };

static uint64_t state;
static void *allocations[MOST_ALLOCATIONS];
static int allocation_count;

static uint32_t random_bits(void) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((state ^ (state >> 29)) * 0xBF58476D1CE4E5B9U >> 32);
}

int64_t random_below(int64_t limit) { return random_bits() % limit; }
static bool one_in(int64_t count) { return random_below(count) == 0; }

void *take_bytes(size_t bytes) {
    void *memory = allocation_count < MOST_ALLOCATIONS ? malloc(bytes) : NULL;
    if (!memory) abort();
    return allocations[allocation_count++] = memory;
}

void release_case(void) {
    while (allocation_count) free(allocations[--allocation_count]);
}

// ---- Floats ----------------------------------------------------------------------------------

enum spread { ORDINARY, SIGNS, ONES, OUTLIERS, TINY, HUGE, ANY_FINITE, ANY_BITS, SPREADS };

static const struct {
    int bytes, mantissa_bits, bias;
} DTYPES[] = {[NIB_F32] = {4, 23, 127}, [NIB_F16] = {2, 10, 15}, [NIB_BF16] = {2, 7, 127}};

static uint32_t random_float(nib_dtype dtype, enum spread spread) {
    int bias = DTYPES[dtype].bias, shift = DTYPES[dtype].mantissa_bits;
    uint32_t bits = random_bits(), sign = (bits >> 31) << (8 * DTYPES[dtype].bytes - 1);
    int64_t exponent = bias - 1 - random_below(4);
    switch (spread) {
    case SIGNS: return one_in(8) ? 0 : sign | (uint32_t)bias << shift;
    case ONES: return (uint32_t)bias << shift;
    case OUTLIERS: exponent += one_in(12) ? 5 + random_below(10) : 0; break;
    case TINY: exponent = random_below(3); break;
    case HUGE: exponent = 2 * (int64_t)bias - random_below(3); break;
    case ANY_FINITE: exponent = random_below(2 * bias + 1); break;
    case ANY_BITS: return bits;
    default: break;
    }
    return sign | (uint32_t)exponent << shift | (bits & ((1U << shift) - 1));
}

// Each row takes one spread from `first` to `last`.
static nib_matrix random_matrix(nib_dtype dtype, int64_t rows, int64_t columns, enum spread first,
                                enum spread last) {
    size_t bytes = (size_t)DTYPES[dtype].bytes;
    uint8_t *data = take_bytes((size_t)(rows * columns) * bytes), *next = data;
    for (int64_t row = 0; row < rows; row++) {
        enum spread spread = (enum spread)(first + random_below(last - first + 1));
        for (int64_t k = 0; k < columns; k++, next += bytes) {
            uint32_t bits = random_float(dtype, spread);
            memcpy(next, &bits, bytes);
        }
    }
    return (nib_matrix){data, dtype, rows, columns, 0};
}

// ---- Weights ---------------------------------------------------------------------------------

static uint8_t *random_bytes(int64_t count, int64_t least, int64_t most) {
    uint8_t *bytes = take_bytes((size_t)count);
    for (int64_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)(least + random_below(most - least + 1));
    return bytes;
}

// Some rows repeat one code at either end of the range, which makes the largest sums.
static void *random_codes(const nib_format *format, int64_t rows, int64_t row_bytes, bool extreme) {
    static const uint8_t ENDS[] = {0x00, 0x77, 0x7E, 0x80, 0xFE, 0xFF};
    if (format->bits == 16)
        return random_matrix(format->element == NIB_ELEMENT_F16 ? NIB_F16 : NIB_BF16, rows,
                             row_bytes / 2, ORDINARY, extreme ? ANY_BITS : ONES)
            .data;
    if (format->bits == 32)
        return random_matrix(NIB_F32, rows, row_bytes / 4, ORDINARY, extreme ? ANY_BITS : ONES)
            .data;
    uint8_t *codes = random_bytes(rows * row_bytes, 0, UINT8_MAX);
    for (int64_t row = 0; row < rows; row++) {
        uint8_t *first = codes + row * row_bytes;
        if (one_in(4)) memset(first, ENDS[random_below(sizeof ENDS)], (size_t)row_bytes);
        if (format->element != NIB_ELEMENT_E4M3 || (extreme && one_in(8))) continue;
        // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it cannot follow rows * row_bytes
        for (int64_t k = 0; k < row_bytes; k++) first[k] -= (first[k] & 0x7F) == 0x7F; // no NaN
    }
    return codes;
}

static void *random_scales(const nib_format *format, nib_dtype dtype, int64_t rows, int64_t columns,
                           bool extreme) {
    if (format->scale == NIB_SCALE_F16) dtype = NIB_F16;
    if (format->scale == NIB_SCALE_FLOAT || format->scale == NIB_SCALE_F16)
        return random_matrix(dtype, rows, columns, ORDINARY, extreme ? ANY_BITS : ORDINARY).data;
    if (extreme) return random_bytes(rows * columns, 0, one_in(3) ? 2 : UINT8_MAX);
    return random_bytes(rows * columns, format->scale == NIB_SCALE_E8M0 ? 120 : 0, 126);
}

static bool is_integer(const nib_format *format) {
    return format->planes[NIB_PLANE_CODES].entry == NIB_ENTRY_UNSIGNED;
}

// High bits fill their bytes, and other small integers take one each.
static nib_plane random_integers(const nib_format *format, nib_plane_role role, int64_t bytes) {
    int count = role == NIB_PLANE_HIGH_BITS ? 256 : 1 << format->planes[role].bits;
    int least = format->planes[role].entry == NIB_ENTRY_SIGNED ? -count / 2 : 0;
    return (nib_plane){.data = random_bytes(bytes, least, least + count - 1)};
}

// A shard is drawn by giving the weight an origin.
static nib_quantized random_weight(nib_context *context, nib_quantized q, bool extreme) {
    nib_format format;
    nib_plane_sizes sizes;
    if (nib_format_describe(context, q.format, &format) != NIB_OK) abort();
    if (is_integer(&format) && format.block_columns && format.scale == NIB_SCALE_FLOAT &&
        one_in(4)) {
        int32_t *g_idx = take_bytes((size_t)q.columns * sizeof *g_idx);
        q.groups = (q.columns + format.block_columns - 1) / format.block_columns;
        for (int64_t k = 0; k < q.columns; k++) g_idx[k] = (int32_t)random_below(q.groups);
        q.g_idx = g_idx;
    } else if (one_in(4)) {
        q.row_origin = random_below(200);
        q.column_origin = random_below(200);
    }
    if (nib_quantized_sizes(context, &q, &sizes) != NIB_OK) abort();

    int64_t rows = q.experts * sizes.scale_rows, columns = sizes.scale_columns;
    q.codes.data = random_codes(&format, q.experts * q.rows, sizes.code_row_bytes, extreme);
    if (format.scale != NIB_SCALE_NONE)
        q.scales.data = random_scales(&format, q.scale_dtype, rows, columns, extreme);
    for (nib_plane_role role = NIB_PLANE_SCALES; role < NIB_PLANE_ROLES; role++)
        if (format.planes[role].entry == NIB_ENTRY_UNSIGNED ||
            format.planes[role].entry == NIB_ENTRY_SIGNED)
            nib_quantized_set_plane(
                &q, role, random_integers(&format, role, rows * sizes.planes[role].row_bytes));
    if (format.zero == NIB_ZERO_OFFSET)
        q.zeros.data = random_scales(&format, q.scale_dtype, rows, columns, extreme);
    if (format.has_global_scale)
        q.global_scale = random_matrix(NIB_F32, 1, q.experts, ORDINARY, ORDINARY).data;
    return q;
}

// Makes some columns zero, and the activations that meet them larger by any factor up to 2^14. Rows
// then fall on both sides of the choice between integers and f32.
static void add_dead_columns(nib_context *context, const nib_quantized *q, const nib_matrix *x) {
    nib_format format;
    nib_plane_sizes sizes;
    if (nib_format_describe(context, q->format, &format) != NIB_OK) abort();
    if (nib_quantized_sizes(context, q, &sizes) != NIB_OK) abort();
    if (q->column_origin % 2 || q->high_bits.data || format.bits >= 16) return;
    int zero = is_integer(&format) ? 1 << (format.bits - 1) : 0,
        each = 8 / format.planes[NIB_PLANE_CODES].bits;
    if (format.zero == NIB_ZERO_POINT)
        memset(q->zeros.data, zero, (size_t)(q->experts * q->rows * sizes.scale_columns));

    int64_t share = 1 + random_below(7), most = 1 + random_below(14);
    size_t bytes = (size_t)DTYPES[x->dtype].bytes;
    for (int64_t k = 0; k + each <= q->columns; k += each) {
        if (random_below(8) >= share) continue;
        for (int64_t row = 0; row < q->experts * q->rows; row++)
            ((uint8_t *)q->codes.data)[row * sizes.code_row_bytes + k / each] =
                (uint8_t)(each == 2   ? zero * 0x11
                          : each == 4 ? zero * 0x55
                                      : zero);
        for (int64_t row = 0; row < x->rows; row++) {
            uint32_t bits = random_float(x->dtype, ORDINARY) +
                            ((uint32_t)random_below(most + 1) << DTYPES[x->dtype].mantissa_bits);
            memcpy((uint8_t *)x->data + (size_t)(row * x->columns + k) * bytes, &bits, bytes);
        }
    }
}

// ---- Cases -----------------------------------------------------------------------------------

static const char *format_of(int64_t number) {
    size_t count = 0;
    while (nib_format_at(count)) count++;
    return count ? nib_format_at((size_t)number % count) : NULL;
}

static void add_experts(nib_context *context, nib_quantized shape, struct test_case *test) {
    int64_t intermediate = 1 + random_below(40), hidden = shape.columns;
    test->scoring = (nib_scoring)random_below(2);
    test->moe.size = sizeof test->moe;
    test->moe.activation = (nib_activation)random_below(NIB_RELU2 + 1);
    bool gated = test->moe.activation != NIB_RELU2;
    test->moe.interleaved = gated && one_in(2);
    shape.experts = EXPERTS;
    shape.rows = gated ? 2 * intermediate : intermediate;
    test->gate_up = random_weight(context, shape, false);
    shape.rows = hidden;
    shape.columns = intermediate;
    test->down = random_weight(context, shape, false);
}

struct test_case new_case(nib_context *context, int64_t number) {
    state = (uint64_t)number * 0x9E3779B97F4A7C15U;
    struct test_case test = {.number = number};
    test.extreme = one_in(2);

    // At most two axes are long: enough for widening, for several chunks, or for several strips.
    int64_t rows = 1 + random_below(one_in(6) ? 150 : 26);
    nib_quantized shape = {.format = format_of(number), .experts = 1};
    shape.columns = 1 + random_below(one_in(4) ? 1300 : 200);
    shape.rows = 1 + random_below(rows * shape.columns > 8000 ? 18 : 130);
    shape.scale_dtype = (nib_dtype)random_below(3);
    test.weight = random_weight(context, shape, test.extreme);

    nib_dtype dtype = (nib_dtype)random_below(3);
    enum spread last = !test.extreme ? ONES : (enum spread)(OUTLIERS + random_below(5));
    test.x = random_matrix(dtype, rows, shape.columns, ORDINARY, last);
    test.signs = random_matrix(dtype, rows, shape.columns, SIGNS, ONES);
    test.bias = random_matrix((nib_dtype)random_below(3), 1, shape.rows, ORDINARY, ORDINARY);

    bool is_mx = strncmp(shape.format, "mx", 2) == 0;
    test.rounding = is_mx       ? (nib_rounding)random_below(NIB_ROUNDING_SEARCH + 1)
                    : one_in(2) ? NIB_ROUNDING_SEARCH
                                : NIB_ROUNDING_DEFAULT;
    if (one_in(3) && shape.columns >= EXPERTS && rows * shape.columns < 4000)
        add_experts(context, shape, &test);
    if (test.extreme && one_in(2))
        add_dead_columns(context, test.gate_up.format ? &test.gate_up : &test.weight, &test.x);
    return test;
}
