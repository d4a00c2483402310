// The shapes that Marlin's kernels take. Their tiles are 64 by 128 or 128 by 64.
#include "layouts/marlin.h"

static int64_t least_common_multiple(int64_t power_of_two, int64_t group) {
    return group > 0 ? group * larger(power_of_two / (group & -group), 1) : power_of_two;
}

static nib_status check_group(nib_context *context, int64_t group) {
    return nib_check_count(context, "group", group, -1, MOST_COLUMNS);
}

nib_status nib_marlin_padded_shape(nib_context *context, nib_shape shape, int64_t group,
                                   nib_shape *padded) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, padded);
    TRY(nib_check_count(context, "rows", shape.rows, 1, MOST_ROWS));
    TRY(nib_check_count(context, "columns", shape.columns, 1, MOST_COLUMNS));
    TRY(check_group(context, group));
    nib_shape deep = {round_up(shape.rows, SHORT_SIDE),
                      round_up(shape.columns, least_common_multiple(LONG_SIDE, group))};
    nib_shape wide = {round_up(shape.rows, LONG_SIDE),
                      round_up(shape.columns, least_common_multiple(SHORT_SIDE, group))};
    int64_t excess = deep.rows * deep.columns - wide.rows * wide.columns;
    if (!excess) excess = deep.rows + deep.columns - wide.rows - wide.columns;
    *padded = excess > 0 ? wide : deep;
    return NIB_OK;
}

nib_status nib_marlin_repacked_shape(nib_context *context, const nib_grid *codes, int bits,
                                     nib_shape *padded) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, padded);
    REQUIRE(context, bits == 4 || bits == 8, "bits is %d; expected 4 or 8", bits);
    nib_grid words = {0};
    TRY(nib_restored_shape(context, bits == 4 ? "marlin-4bit" : "marlin-8bit", codes, &words));
    *padded = (nib_shape){words.columns, words.rows * 32 / bits};
    return NIB_OK;
}

nib_status nib_marlin_padded_intermediate(nib_context *context, int64_t intermediate, int64_t group,
                                          int64_t *padded) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, padded);
    TRY(nib_check_count(context, "intermediate", intermediate, 1, MOST_COLUMNS));
    TRY(check_group(context, group));
    *padded = round_up(intermediate, least_common_multiple(SHORT_SIDE, group));
    return NIB_OK;
}

bool nib_marlin_supports_dense(nib_shape shape, int64_t whole_columns, int64_t group,
                               bool with_padding) {
    if (shape.rows <= 0 || shape.columns <= 0 || whole_columns < 0 || group < -1) return false;
    if (!with_padding && (shape.rows % SHORT_SIDE || shape.columns % LONG_SIDE)) return false;
    return group <= 0 || group >= (whole_columns ? whole_columns : shape.columns) ||
           shape.columns % group == 0;
}

bool nib_marlin_supports_moe(int64_t hidden, int64_t intermediate, int64_t group, bool with_padding,
                             bool weight_on_input) {
    if (hidden <= 0 || intermediate <= 0 || hidden % LONG_SIDE || weight_on_input) return false;
    return is_marlin_group(group) &&
           intermediate % larger(with_padding ? 1 : SHORT_SIDE, group) == 0;
}
