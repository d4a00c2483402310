// What a packed weight holds: every code and scale, far outside the range of f16, and in pieces.
#include "product.h"

#include <float.h>
#include <math.h>
#include <string.h>

static nib_matrix columns_of(const nib_matrix *matrix, int64_t first, int64_t count) {
    nib_matrix made = new_matrix(matrix->dtype, matrix->rows, count);
    keep_on_host(made.data);
    for (int64_t i = 0; i < made.rows * count; i++)
        store_float(
            made.data, made.dtype, i,
            load_float(matrix->data, made.dtype, i / count * matrix->columns + first + i % count));
    return made;
}

static const char *path_name(nib_cuda_tuning tuning) {
    return tuning.tile ? tuning.tile : tuning.cublas_rows ? "cuBLASLt" : "any tile";
}

// ---- Magnitudes --------------------------------------------------------------------------------

enum { LOUD_COLUMNS = 128 };

// Of a part's first columns, which face zeros in x, and of the others.
static const struct magnitude {
    double first, others;
    double outlier; // one in each unit, which puts zero at an end of a grid with an offset
} MAGNITUDES[] = {{1, 1, -20}, {1e-12, 1e-12}, {1e9, 1e9}, {1e-6, 1e-6, 2e-5}, {1e9, 1}, {1, 1e-5}};
enum { PARTS = COUNT(MAGNITUDES) };

// As far apart as f16 scales allow.
static struct magnitude within_f16(struct magnitude given) {
    double lowering = fmin(1, 1e4 / given.first);
    return (struct magnitude){fmax(given.first * lowering, 1e-5),
                              fmax(given.others * lowering, 1e-5), given.outlier};
}

// Each part of the concatenation is judged alone, or the largest would hide the others' errors.
static void check_concatenation(const char *format, nib_dtype dtype, nib_cuda_tuning tuning) {
    static const struct scenario PART = {"", MATMUL, 68, 400, 0, 3, NIB_F32};
    begin_case("magnitudes, %s, %s x, %s", format, dtype_name(dtype), path_name(tuning));
    set_tuning(tuning);
    nib_format described = format_named(format);
    struct product parts[PARTS];
    nib_quantized views[PARTS];
    for (int i = 0; i < PARTS; i++) {
        parts[i] = new_product(&PART, format, dtype);
        nib_matrix weights = gaussian(NIB_F32, PART.outputs, PART.inputs, 1);
        // Unscaled weights are rounded to x's type, whose range one row must then fit.
        int64_t loud = described.scale == NIB_SCALE_NONE ? 0 : LOUD_COLUMNS;
        struct magnitude size =
            has_f16_range(&described) ? within_f16(MAGNITUDES[i]) : MAGNITUDES[i];
        for (int64_t at = 0; at < PART.outputs * PART.inputs; at++) {
            float *weight = (float *)weights.data + at;
            *weight *= (float)(at % PART.inputs < loud ? size.first : size.others);
            *weight += at % 16 == 3 ? (float)size.outlier : 0;
        }
        quantize_layer(cpu, &parts[i].trial.wholes[0], &weights, NIB_ROUNDING_DEFAULT);
        views[i] = layer_to_device(&parts[i], 0);
        parts[i].host.x = parts[0].host.x;
    }
    for (int64_t row = 0; row < PART.rows; row++)
        memset((uint16_t *)parts[0].host.x.data + row * PART.inputs, 0, 2 * LOUD_COLUMNS);

    parts[0].device = inputs_to_device(&parts[0].host, COMPACT);
    parts[0].packed.weights[0] = pack_in_graph(views, PARTS);
    nib_matrix y = run_product(&parts[0], NIB_F32);
    for (int i = 0; i < PARTS; i++) {
        nib_matrix share = columns_of(&y, i * PART.outputs, PART.outputs);
        expect_accuracy(&parts[i].host, &share);
        free_product(&parts[i]);
    }
}

void check_magnitudes(void) {
    const nib_cuda_tuning PATHS[] = {
        {0}, {.cublas_rows = 1}, {.tile = "32x128 sm90"}, {.tile = "128x256 sm90"}};
    for (size_t f = 0; format_at(f); f++) {
        for (size_t i = 0; i < 2 * COUNT(PATHS); i++)
            if (!is_left_out(f + i, 3))
                check_concatenation(format_at(f), i % 2 ? NIB_F16 : NIB_BF16, PATHS[i / 2]);
    }
}

// ---- Codes -------------------------------------------------------------------------------------

enum { BYTE_VALUES = 256, CODE_COLUMNS = 64, NAN_CODE_ROW = 100 };

static bool is_small_integer(nib_entry entry) {
    return entry == NIB_ENTRY_UNSIGNED || entry == NIB_ENTRY_SIGNED;
}

// Output n has scale byte n and small integers near n, where the format has such, and a run of
// codes.
static void write_every_code(const struct layer *layer) {
    const nib_quantized *planes = &layer->quantized;
    uint8_t *codes = planes->codes.data, *scales = planes->scales.data;
    int64_t row_bytes = layer->sizes.code_row_bytes, groups = layer->sizes.scale_columns;
    for (int64_t i = 0; i < BYTE_VALUES * row_bytes; i++) {
        int64_t row = i / row_bytes;
        codes[i] = (uint8_t)(layer->format.bits < 8 ? i * 17 + row : i + row / 8);
        if (layer->format.element == NIB_ELEMENT_E4M3 && (codes[i] & 0x7F) == 0x7F) codes[i] = 0;
    }
    if (layer->format.element == NIB_ELEMENT_E4M3) codes[NAN_CODE_ROW * row_bytes] = 0xFF;
    for (int64_t i = 0; layer->sizes.scale_bytes == 1 && i < BYTE_VALUES * groups; i++)
        scales[i] = (uint8_t)(i / groups);
    for (nib_plane_role role = NIB_PLANE_SCALES; role < NIB_PLANE_ROLES; role++) {
        nib_plane_extent extent = layer->sizes.planes[role];
        uint8_t *entries = nib_quantized_plane(planes, role).data;
        int values = 1 << layer->format.planes[role].bits % 16;
        if (role == NIB_PLANE_HIGH_BITS) {
            for (int64_t i = 0; i < BYTE_VALUES * extent.row_bytes; i++)
                entries[i] = (uint8_t)(i * 29 + i / 64);
        } else if (is_small_integer(extent.entry)) {
            for (int64_t i = 0; i < BYTE_VALUES * extent.columns; i++)
                entries[i] =
                    (uint8_t)((i / extent.columns + 9 * (int64_t)role + 5 * (i % extent.columns)) %
                                  values -
                              (extent.entry == NIB_ENTRY_SIGNED ? values / 2 : 0));
        }
    }
}

// With x the identity, column n of y is output n's weights.
static void expect_weights(const struct layer *layer, int64_t n, const nib_matrix *y, double step) {
    double weights[CODE_COLUMNS], largest = 0, sum = 0;
    decode_row(layer, 0, n, weights);
    for (int k = 0; k < CODE_COLUMNS; k++) {
        largest = fmax(largest, fabs(weights[k]));
        sum += weights[k];
    }
    // Zero times a weight that no f32 holds may be NaN.
    if (largest > FLT_MAX && !isnan(sum)) return;
    // A weight is rounded with its scale and as a product, and a table's value once before.
    nib_entry codes = layer->format.planes[NIB_PLANE_CODES].entry;
    if (codes == NIB_ENTRY_NF4 || codes == NIB_ENTRY_BNB_FP4) step *= 1.5;
    double slack = FLT_MIN + (layer->format.zero == NIB_ZERO_OFFSET ? step * largest : 0);
    // A weight may be rounded to one of f16's subnormals, if that is little beside its neighbours.
    slack += fmin(0x1p-25, 0x1p-12 * largest);
    for (int k = 0; k < CODE_COLUMNS; k++) {
        double got = load_float(y->data, y->dtype, k * y->columns + n);
        bool is_right =
            isnan(sum) ? isnan(got) : fabs(got - weights[k]) <= step * fabs(weights[k]) + slack;
        if (!expect(is_right, "weight (%" PRId64 ", %d) is %g, not %g", n, k, got, weights[k]))
            return;
    }
}

static void check_every_code(const char *format, nib_dtype dtype, nib_cuda_tuning tuning) {
    static const struct scenario CODES = {"", MATMUL, BYTE_VALUES, CODE_COLUMNS, 0, CODE_COLUMNS};
    begin_case("every code, %s, %s x, %s", format, dtype_name(dtype), path_name(tuning));
    struct product product = new_product(&CODES, format, dtype);
    for (int i = 0; i < CODE_COLUMNS * CODE_COLUMNS; i++)
        store_float(product.host.x.data, dtype, i, i % (CODE_COLUMNS + 1) == 0);
    write_every_code(&product.host.layers[0]);
    set_tuning(tuning);
    load_product(&product, COMPACT);
    nib_matrix y = run_product(&product, NIB_F32);
    for (int64_t n = 0; n < BYTE_VALUES; n++)
        expect_weights(&product.host.layers[0], n, &y, dtype == NIB_F16 ? 0x1p-10 : 0x1p-7);
    free_product(&product);
}

// The CPU would refuse such an integer, but the GPU cannot read it beforehand.
static void check_bad_block(const char *format, nib_dtype dtype) {
    enum { BAD_OUTPUT = 9 };
    static const struct scenario DENSE = {"", MATMUL, 20, 300, 0, 2, NIB_F32};
    begin_case("an infinite scale or an integer out of range, %s, %s x", format, dtype_name(dtype));
    struct product product = new_product(&DENSE, format, dtype);
    const struct layer *layer = &product.host.layers[0];
    int64_t block = (BAD_OUTPUT + 1) * layer->sizes.scale_columns - 1;
    void *scales = layer->quantized.scales.data;
    nib_dtype scale_dtype = layer->format.scale == NIB_SCALE_F16 ? NIB_F16 : NIB_F32;
    nib_plane_role role = !has_sub_blocks(&layer->format) ? NIB_PLANE_ZEROS
                          : layer->format.zero            ? NIB_PLANE_MINIMUMS
                                                          : NIB_PLANE_SUB_SCALES;
    nib_plane_format small = layer->format.planes[role];
    uint8_t *entries = nib_quantized_plane(&layer->quantized, role).data;
    if (is_small_integer(small.entry) && small.bits < 8)
        entries[(BAD_OUTPUT + 1) * layer->sizes.planes[role].columns - 1] =
            (uint8_t)(1 << (small.bits - (small.entry == NIB_ENTRY_SIGNED)));
    else
        store_float(scales, scale_dtype, block, INFINITY);
    load_product(&product, COMPACT);
    nib_matrix y = run_product(&product, NIB_F32);
    store_float(scales, scale_dtype, block, NAN);
    expect_accuracy(&product.host, &y);
    free_product(&product);
}

void check_codes(void) {
    // Of each family, one that scales the sums and one that scales the weights.
    static const char *const TILES[] = {"16x128", "64x128", "16x32 sm90", "32x128 sm90"};
    for (size_t f = 0; format_at(f); f++) {
        nib_format format = format_named(format_at(f));
        if (format.scale == NIB_SCALE_NONE) continue;
        for (nib_dtype dtype = NIB_F16; dtype <= NIB_BF16; dtype++) {
            if (is_integer(&format) || format.scale == NIB_SCALE_F16)
                check_bad_block(format_at(f), dtype);
            for (size_t t = 0; t < COUNT(TILES); t++)
                check_every_code(format_at(f), dtype, (nib_cuda_tuning){.tile = TILES[t]});
            check_every_code(format_at(f), dtype, (nib_cuda_tuning){.cublas_rows = 1});
        }
    }
}

// ---- Pieces ------------------------------------------------------------------------------------

static void fill_piece(nib_weight *weight, nib_quantized whole, int64_t expert, nib_range rows) {
    for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++) {
        nib_plane plane = nib_quantized_plane(&whole, role);
        if (plane.data) plane.data = (char *)plane.data + expert * plane.expert_bytes;
        nib_quantized_set_plane(&whole, role, plane);
    }
    if (whole.g_idx) whole.g_idx += expert * whole.g_idx_stride;
    whole.experts = 1;
    nib_quantized piece;
    must(gpu, nib_shard(gpu, &whole, rows, (nib_range){0, whole.columns}, &piece));
    IN_GRAPH(nib_weight_fill(gpu, weight, &piece, expert, rows.begin));
}

// A weight filled in pieces, out of order, gives NaN where it is empty and then a whole one's bits.
static void check_filling(const struct scenario *scenario, const char *format) {
    const nib_range first = {0, 21}, middle = {21, 30}, last = {30, scenario->outputs};
    begin_case("pieces%s, %s", scenario->name, format);
    struct product product = new_product(scenario, format, either_half(7));
    load_product(&product, (enum layout)choice(LAYOUTS, 6));
    nib_matrix whole = run_product(&product, NIB_F32);

    nib_quantized view = layer_to_device(&product, 0);
    nib_weight **weight = &product.packed.weights[0];
    nib_weight_destroy(*weight);
    must(gpu, nib_weight_create(gpu, &view, 1, NULL, weight));
    for (int64_t expert = 0; expert < view.experts; expert++) {
        fill_piece(*weight, view, expert, last);
        fill_piece(*weight, view, expert, first);
    }
    nib_matrix partial = run_product(&product, NIB_F32);
    bool is_right = true;
    for (int64_t i = 0; i < whole.rows * whole.columns; i++) {
        double got = load_float(partial.data, NIB_F32, i);
        bool is_empty = i % whole.columns >= middle.begin && i % whole.columns < middle.end;
        is_right &= is_empty ? isnan(got) != 0 : got == load_float(whole.data, NIB_F32, i);
    }
    expect(is_right, "the outputs are not NaN where unfilled and right elsewhere");

    for (int64_t expert = 0; expert < view.experts; expert++)
        fill_piece(*weight, view, expert, middle);
    nib_matrix filled = run_product(&product, NIB_F32);
    expect(same_matrices(&filled, &whole), "the bits differ from those of a weight packed whole");
    free_product(&product);
}

void check_pieces(void) {
    // So few slots that none is skipped.
    static const struct scenario SCENARIOS[] = {
        {" of a shard", MATMUL_EXPERTS, 70, 140, 0, 2, NIB_F16, .shard = true, .experts = 2,
         .top_k = 2},
        {" in act-order", MATMUL_EXPERTS, 40, 270, 0, 2, NIB_BF16, .act_order = true, .experts = 2,
         .top_k = 2},
    };
    for (size_t f = 0; format_at(f); f++) {
        nib_format format = format_named(format_at(f));
        for (size_t i = 0; i < COUNT(SCENARIOS); i++)
            if (suits_format(&SCENARIOS[i], &format)) check_filling(&SCENARIOS[i], format_at(f));
    }
}
