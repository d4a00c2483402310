#include "ops/statistics.h"

#include <float.h>
#include <math.h>

static float entry_at(const nib_matrix *matrix, int64_t row, int64_t column) {
    return ((const float *)matrix->data)[row * matrix->stride + column];
}

// An importance, and the diagonal of second moments, are sums of squares.
static nib_status check_squares(nib_context *context, const char *name, const nib_matrix *matrix,
                                int64_t expert, bool on_diagonal) {
    for (int64_t k = 0; k < matrix->columns; k++) {
        float value = entry_at(matrix, on_diagonal ? expert * matrix->columns + k : expert, k);
        REQUIRE(context, value >= 0 && value <= FLT_MAX,
                "%s is %g for input %" PRId64 " of expert %" PRId64
                "; it must be finite and at least 0, so sum the squares in f32 or wider",
                name, (double)value, k, expert);
    }
    return NIB_OK;
}

// One triangle alone, as syrk leaves it, would silently give worse weights. The columns go in
// strips, which keeps the mirrored reads in cache.
static nib_status check_symmetry(nib_context *context, nib_matrix moments, int64_t expert) {
    enum { STRIP = 16 };
    for (int64_t first = 0; first < moments.columns; first += STRIP)
        for (int64_t i = first; i < moments.rows; i++)
            for (int64_t j = first; j < smaller(first + STRIP, i); j++) {
                float lower = entry_at(&moments, i, j), upper = entry_at(&moments, j, i);
                float slack = entry_at(&moments, i, i) / 128 + entry_at(&moments, j, j) / 128;
                REQUIRE(context, fabsf(lower - upper) <= slack,
                        "hessian has %g at [%" PRId64 ", %" PRId64 "] of expert %" PRId64
                        ", and %g across the diagonal; it must be finite and symmetric, as x'x is",
                        (double)lower, i, j, expert, (double)upper);
            }
    return NIB_OK;
}

static nib_status check_use(nib_context *context, const struct quantize_call *call,
                            const char *name) {
    const nib_quantize_options *options = &call->options;
    REQUIRE(context, !options->importance || !options->hessian,
            "importance and hessian are both given; give only hessian, which holds the importance");
    REQUIRE(context,
            options->rounding == NIB_ROUNDING_DEFAULT || options->rounding == NIB_ROUNDING_SEARCH,
            "%s guides a search for scales, so rounding must be \"search\" or the default", name);
    if (!context->backend->on_host)
        return FAIL(context, NIB_UNSUPPORTED,
                    "%s is not supported on a GPU; quantize on the CPU, and move the result", name);
    if (call->arrangement.codes.to.data)
        return FAIL(context, NIB_UNSUPPORTED,
                    "%s is not supported with a layout of codes; quantize, and then arrange them",
                    name);
    return NIB_OK;
}

nib_status nib_check_statistics(nib_context *context, const struct quantize_call *call,
                                nib_quantize_options *options, nib_matrix *checked) {
    bool is_square = options->hessian;
    const nib_matrix **given = is_square ? &options->hessian : &options->importance;
    const char *name = is_square ? "hessian" : "importance";
    if (!*given) return NIB_OK;
    TRY(check_use(context, call, name));
    int64_t experts = call->view.arrays.experts, columns = call->view.arrays.columns;
    int64_t each = is_square ? columns : 1;
    TRY(nib_check_matrix(context, name, *given, ANY, columns, checked));
    REQUIRE(context, checked->rows == each || checked->rows == experts * each,
            "%s has %" PRId64 " rows; expected %" PRId64 " for each expert, or once for them all",
            name, checked->rows, each);
    REQUIRE(context, checked->dtype == NIB_F32, "%s must be f32", name);
    TRY(nib_check_apart(context, matrix_region(name, checked), call->planes, VIEW_REGIONS));
    for (int64_t expert = 0; expert < checked->rows / each; expert++) {
        TRY(check_squares(context, name, checked, expert, is_square));
        if (is_square) TRY(check_symmetry(context, rows_of(*checked, expert * each, each), expert));
    }
    *given = checked;
    return NIB_OK;
}
