#include "rewrite/measure.h"

#include "format/format.h"
#include "ops/arrays.h"
#include "runtime/numbers.h"

#include <math.h>
#include <string.h>

enum { LANES = 8 }; // independent running values, which the compiler makes into vectors

int32_t nib_largest_magnitude(const nib_context *context, const nib_matrix *matrix) {
    return nib_largest_bits(context, matrix->data, matrix->dtype, matrix->rows * matrix->columns,
                            false);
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

// Both are compact f32 matrices of one shape.
static void add_energy(struct energy *energy, const nib_matrix *values,
                       const nib_matrix *originals) {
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

// ---- Against an original ---------------------------------------------------------------------

// Gives them as compact f32.
static nib_status expand_rows(struct worker *worker, const struct matrix *matrix, int64_t expert,
                              nib_range rows, nib_matrix *values) {
    nib_part part = nib_matrix_part(matrix, expert, rows);
    int64_t columns = matrix->layer->columns;
    *values = (nib_matrix){NULL, NIB_F32, length_of(part.rows), columns, columns};
    NEED(values->data = nib_worker_take(worker, 4 * values->rows * columns));
    TRY(nib_layer_expand(worker->context, matrix->layer, &part, values));
    values->rows = length_of(rows);
    for (int64_t row = 1; matrix->alternates && row < values->rows; row++)
        memcpy(matrix_at(values, row, 0), matrix_at(values, 2 * row, 0), (size_t)columns * 4);
    return NIB_OK;
}

// How many of the matrix's rows come before this row of its layer.
static int64_t rows_before(const struct matrix *matrix, int64_t row) {
    return smaller(divide_up(larger(row - matrix->first_row, 0), 1 + matrix->alternates),
                   matrix->rows);
}

nib_status nib_compare_piece(struct worker *worker, struct piece *piece, const struct matrix *own,
                             const struct matrix *original) {
    enum { COMPARED_WEIGHTS = 1 << 17 };
    nib_range all = {rows_before(own, piece->range.begin), rows_before(own, piece->range.end)};
    int64_t step = nib_rows_for(COMPARED_WEIGHTS, own->layer->columns, &(nib_format){0});
    size_t buffers = worker->buffers_taken;
    for (int64_t first = all.begin; first < all.end; first += step) {
        nib_range rows = {first, smaller(first + step, all.end)};
        nib_matrix values, originals;
        worker->buffers_taken = buffers;
        TRY(expand_rows(worker, own, piece->expert, rows, &values));
        TRY(expand_rows(worker, original, piece->expert, rows, &originals));
        add_energy(&piece->energy, &values, &originals);
    }
    nib_part read = nib_matrix_part(original, piece->expert, all);
    if (length_of(all)) nib_release_part(original->layer, &read);
    return NIB_OK;
}

// ---- By a sample -----------------------------------------------------------------------------

// `scratch` has room for twice the rows as f32.
static nib_status compare_rows(nib_context *context, const nib_matrix *floats,
                               const nib_quantized *quantized, nib_range rows, float *scratch,
                               struct energy *energy) {
    int64_t count = rows.end - rows.begin, columns = floats->columns;
    nib_matrix values = {scratch, NIB_F32, count, columns, columns}, originals = values;
    nib_quantized run;
    TRY(nib_shard(context, quantized, rows, (nib_range){0, columns}, &run));
    TRY(nib_dequantize(context, &run, &values));
    nib_matrix own = rows_of(*floats, rows.begin, count);
    originals.data = scratch + count * columns;
    TRY(nib_convert_matrix(context, &own, &originals));
    add_energy(energy, &values, &originals);
    return NIB_OK;
}

// Roughly, and up to a factor that is the same for all rows.
static float largest_scale(const nib_context *context, const nib_quantized *quantized,
                           nib_scale_kind kind, const nib_plane_sizes *planes, int64_t row) {
    int64_t count = planes->scale_columns;
    const uint8_t *scales = (const uint8_t *)quantized->scales.data +
                            row * larger(quantized->scales.row_bytes, count * planes->scale_bytes);
    if (kind == NIB_SCALE_FLOAT || kind == NIB_SCALE_F16) {
        nib_dtype dtype = kind == NIB_SCALE_F16 ? NIB_F16 : quantized->scale_dtype;
        int32_t bits = nib_largest_bits(context, scales, dtype, count, false);
        float largest;
        memcpy(&largest, &bits, sizeof largest);
        return largest;
    }
    uint8_t byte = 0;
    for (int64_t i = 0; i < count; i++) byte = scales[i] > byte ? scales[i] : byte;
    return exp2f(kind == NIB_SCALE_E8M0 ? (float)byte - 127 : (float)byte / 8);
}

// A few large rows may hold most of the norm and of the error, and an even sample would miss them
// or count them many times. So a band's chance grows with the square of its largest scale, and
// what it adds is divided by that chance.
nib_status nib_estimate_error(struct worker *worker, const nib_matrix *floats,
                              const nib_quantized *quantized, struct energy *energy) {
    enum { SAMPLED_WEIGHTS = 1 << 15, BAND_WEIGHTS = 1 << 10 };
    static const double EVEN_SHARE = 0.25; // of the draws, which ignores the sizes
    int64_t rows = floats->rows, columns = floats->columns;
    bool is_small = rows * columns <= SAMPLED_WEIGHTS;
    int64_t length = is_small ? rows : divide_up(BAND_WEIGHTS, columns);
    int64_t bands = divide_up(rows, length), draws = divide_up(SAMPLED_WEIGHTS, length * columns);
    float *scratch = nib_worker_take(worker, 8 * length * columns);
    double *sizes = nib_worker_take(worker, 8 * bands), sum = 0;
    NEED(scratch && sizes);
    nib_format format;
    nib_plane_sizes planes;
    TRY(nib_format_describe(worker->context, quantized->format, &format));
    TRY(nib_quantized_sizes(worker->context, quantized, &planes));
    for (int64_t i = 0; i < bands; i++) {
        int64_t end = format.block_rows == 1 ? smaller((i + 1) * length, rows) : 0;
        double largest = !end;
        for (int64_t row = i * length; row < end; row++)
            largest = fmax(largest,
                           largest_scale(worker->context, quantized, format.scale, &planes, row));
        sum += sizes[i] = largest * largest;
    }

    double position = 0.5; // a band is drawn when its chance carries this past a whole number
    for (int64_t i = 0; i < bands; i++) {
        double even = 1 / (double)bands;
        double share = EVEN_SHARE * even + (1 - EVEN_SHARE) * (sum > 0 ? sizes[i] / sum : even);
        double chance = bands <= draws ? 1 : fmin(1, (double)draws * share);
        energy->is_estimate |= chance < 1;
        position += chance;
        if (position < 1) continue;
        position -= 1;
        struct energy own = {0};
        nib_range band = {i * length, smaller((i + 1) * length, rows)};
        TRY(compare_rows(worker->context, floats, quantized, band, scratch, &own));
        energy->error += own.error / chance;
        energy->total += own.total / chance;
    }
    return NIB_OK;
}
