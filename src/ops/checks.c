#include "ops/checks.h"

nib_status nib_check_count(nib_context *context, const char *name, int64_t count, int64_t least,
                           int64_t most) {
    REQUIRE(context, count >= least, "%s is %" PRId64 "; it must be at least %" PRId64, name, count,
            least);
    if (count <= most) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED, "%s is %" PRId64 "; the limit is %" PRId64, name, count,
                most);
}

nib_status nib_check_dtype(nib_context *context, const char *name, nib_dtype dtype) {
    REQUIRE(context, (unsigned)dtype <= NIB_BF16,
            "%s has dtype %d; expected NIB_F32, NIB_F16 or NIB_BF16", name, (int)dtype);
    return NIB_OK;
}

nib_status nib_check_matrix(nib_context *context, const char *name, const nib_matrix *given,
                            int64_t rows, int64_t columns, nib_matrix *matrix) {
    REQUIRE(context, given, "%s is NULL", name);
    *matrix = *given;
    TRY(nib_check_dtype(context, name, given->dtype));
    REQUIRE(context, given->rows >= 0 && given->columns >= 0,
            "%s has the negative shape [%" PRId64 ", %" PRId64 "]", name, given->rows,
            given->columns);
    REQUIRE(context, columns == ANY || given->columns == columns,
            "%s has %" PRId64 " columns; expected %" PRId64, name, given->columns, columns);
    REQUIRE(context, rows == ANY || given->rows == rows,
            "%s has %" PRId64 " rows; expected %" PRId64, name, given->rows, rows);
    if (!matrix->stride) matrix->stride = matrix->columns;
    REQUIRE(context, matrix->stride >= matrix->columns,
            "%s has stride %" PRId64 ", less than its %" PRId64 " columns", name, matrix->stride,
            matrix->columns);
    int64_t extent = 0;
    REQUIRE(context,
            checked_multiply_add(larger(matrix->rows, 1), matrix->stride, 0, &extent) &&
                checked_multiply_add(extent, dtype_bytes(matrix->dtype), 0, &extent),
            "%s overflows: %" PRId64 " rows of stride %" PRId64, name, matrix->rows,
            matrix->stride);
    REQUIRE(context, matrix->data || !matrix->rows, "%s.data is NULL", name);
    REQUIRE(context,
            context->backend->on_host || (uintptr_t)matrix->data % dtype_bytes(matrix->dtype) == 0,
            "%s.data is %p, but a GPU needs it aligned to its elements", name, matrix->data);
    return NIB_OK;
}

nib_status nib_check_routing(nib_context *context, const nib_routing *routing, bool with_weights,
                             struct region regions[2]) {
    REQUIRE_POINTER(context, routing);
    TRY(nib_check_count(context, "top_k", routing->top_k, 1, MOST_EXPERTS));
    TRY(nib_check_count(context, "tokens", routing->tokens, 0, INT64_MAX / 4 / routing->top_k));
    REQUIRE(context, routing->ids || !routing->tokens, "routing.ids is NULL");
    REQUIRE(context, routing->weights || !routing->tokens || !with_weights,
            "routing.weights is NULL");
    int64_t bytes = routing->tokens * routing->top_k * 4;
    regions[0] = array_region("routing.ids", routing->ids, bytes);
    regions[1] = array_region("routing.weights", routing->weights, bytes);
    return NIB_OK;
}
