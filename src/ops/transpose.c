#include "ops/arrays.h"
#include "ops/checks.h"

#include <nibblas/conventions.h>

static nib_plane plane_of(const nib_matrix *matrix) {
    return (nib_plane){.data = matrix->data,
                       .row_bytes = matrix->stride * dtype_bytes(matrix->dtype)};
}

nib_status nib_transpose_matrix(nib_context *context, const nib_matrix *x, const nib_matrix *y) {
    REQUIRE_CONTEXT(context);
    TRY(nib_require_host(context));
    nib_matrix from, to;
    TRY(nib_check_matrix(context, "x", x, ANY, ANY, &from));
    TRY(nib_check_matrix(context, "y", y, from.columns, from.rows, &to));
    REQUIRE(context, to.dtype == from.dtype, "y has dtype %d, but x has %d", (int)to.dtype,
            (int)from.dtype);
    struct region source = matrix_region("x", &from);
    TRY(nib_check_apart(context, matrix_region("y", &to), &source, 1));
    nib_transpose(context, transposing_floats(from.dtype), plane_of(&to), plane_of(&from),
                  (struct extent){1, from.rows, from.columns});
    return NIB_OK;
}
