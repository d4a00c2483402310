// The kernels that go between floats and plain arrays, and what they are handed.
#ifndef NIB_CPU_QUANTIZE_JOBS_H
#define NIB_CPU_QUANTIZE_JOBS_H

#include "runtime/backend.h"
#include "runtime/context.h"
#include "runtime/numbers.h"

struct quantize_job {
    const nib_matrix *weights;
    const struct view *target;
    nib_rounding rounding;
    const int32_t *block_maxima; // [expert][scale row][scale column], if blocks span rows
    const uint8_t *codes_place;  // if not NULL, where the target's codes go next, as one piece
};

enum { LEAST_WINDOW = 256 };

// The quantizer takes `lanes` rows at a time, in windows of whole blocks.
static inline int64_t quantizer_window(const struct view *target) {
    int64_t columns = target->arrays.columns, width = target->format.block_columns;
    if (!width) width = target->format.block_rows == 1 ? columns : UNIT;
    return smaller(round_up(LEAST_WINDOW, width), columns);
}

// Values and entries wait in scratch, a vector each, with room to be transposed in place.
static inline int64_t waiting_vectors(int64_t count) {
    return round_up(count, 2 * (int64_t)UNIT) + UNIT;
}

// A rule sets a block's zero even where none is stored. `window` is the columns that wait at once.
static inline int64_t waiting_entries(const struct view *target, nib_plane_role role,
                                      int64_t window) {
    if (role == NIB_PLANE_HIGH_BITS && has_plane(&target->format, role))
        return waiting_vectors(divide_up(window, 16)); // of 2 bits at most
    if (role == NIB_PLANE_ZEROS) role = NIB_PLANE_SCALES;
    if (!is_block_plane(&target->format, role)) return 0;
    return waiting_vectors(target->sizes.planes[role].columns);
}

// The dequantizer spreads some rows' codes, and their high bits, to a byte each. It writes whole
// vectors, and a row may begin and end inside a byte.
static inline int64_t spread_bytes(const struct view *source, int64_t rows) {
    return round_up(rows * (source->arrays.columns + UNIT), CACHE_LINE) + 2 * (int64_t)CACHE_LINE;
}

// With statistics, rows go a slab at a time: so many bands of `lanes` rows.
enum { SLAB_BANDS = 3 };

static inline int64_t group_width(const struct view *target) {
    int64_t width = group_columns(&target->format);
    return width ? smaller(width, target->arrays.columns) : target->arrays.columns;
}

// One expert's statistics, as the rounding loop takes them.
struct statistics {
    const float *importance; // [K], at most 1
    float *factor;           // the lower Cholesky factor of the moments; NULL for no feedback
    const int32_t *order;    // the input at each row and column of the factor, group by group
};

// A factor is stored in slabs too, each by columns, up to the end of its square on the diagonal.
static inline int64_t factor_floats(int64_t slab_rows, int64_t slabs) {
    return slabs * (slabs + 1) / 2 * slab_rows * slab_rows;
}

static inline float *factor_slab(float *factor, int64_t slab_rows, int64_t slab) {
    return factor + factor_floats(slab_rows, slab);
}

static inline float *factor_entry(float *factor, int64_t slab_rows, int64_t row, int64_t column) {
    return factor_slab(factor, slab_rows, row / slab_rows) + column * slab_rows + row % slab_rows;
}

struct quantize_kernels {
    // These three are given scratch of the size that their driver reserves for a worker.
    void (*quantize_rows)(const struct quantize_job *job, int64_t expert, int64_t first_row,
                          void *scratch);
    void (*quantize_along)(const struct quantize_job *job, int64_t expert, int64_t row,
                           void *scratch);
    void (*dequantize_rows)(const struct view *source, int64_t expert, nib_range rows,
                            const nib_matrix *weights, void *scratch);
    void (*quantize_slab)(const struct quantize_job *job, const struct statistics *statistics,
                          int64_t expert, int64_t first_row, void *scratch);
    int64_t (*slab_scratch)(const struct view *target);
    void (*factor_square)(float *factor, int64_t own, int64_t above);
    // As bits. Values that are not finite count only if `finite_only` is false.
    int32_t (*largest_magnitude)(const void *values, nib_dtype dtype, int64_t count,
                                 bool finite_only);
    float (*global_scale_for)(float largest_magnitude);
    void (*convert)(void *to, nib_dtype to_dtype, const void *from, nib_dtype from_dtype,
                    int64_t count);
};

#endif
