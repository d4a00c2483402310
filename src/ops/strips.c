#include "ops/strips.h"

#include "cpu/matmul/strips.h"
#include "ops/arrays.h"
#include "ops/checks.h"

#include <string.h>

static nib_status check_strips(nib_context *context, const nib_weight *weight,
                               const struct strips *strips, struct region outside) {
    const nib_quantized *piece = &strips->piece->arrays;
    int64_t expert = strips->first_expert, row = strips->first_row;
    TRY(nib_require_host(context));
    TRY(check_weight(context, "weight", weight));
    REQUIRE(context,
            strcmp(piece->format, weight->format_name) == 0 && piece->columns == weight->columns,
            "the piece is %s with %" PRId64 " columns, but the weight is %s with %" PRId64,
            piece->format, piece->columns, weight->format_name, weight->columns);
    REQUIRE(context, !weight->has_g_idx && !weight->column_phase,
            "the weight has a g_idx or begins within a block, unlike the piece");
    REQUIRE(context,
            expert >= 0 && expert <= weight->experts - piece->experts && row >= 0 &&
                row <= weight->rows - piece->rows,
            "%" PRId64 " x %" PRId64 " outputs from expert %" PRId64 " and row %" PRId64
            " do not fit in the weight's %" PRId64 " x %" PRId64,
            piece->experts, piece->rows, expert, row, weight->experts, weight->rows);
    return nib_check_apart(context, weight_region(weight), &outside, 1);
}

nib_status nib_fill_by_strips(nib_context *context, nib_weight *weight, const struct strips *strips,
                              struct region outside) {
    TRY(check_strips(context, weight, strips, outside));
    return nib_cpu_fill_by_strips(context, weight, strips);
}

nib_status nib_read_by_strips(nib_context *context, const nib_weight *weight,
                              const struct strips *strips, struct region outside) {
    TRY(check_strips(context, weight, strips, outside));
    return nib_cpu_read_by_strips(context, weight, strips);
}
