#include "layouts/marlin.h"

const char *const nib_marlin_array_names[MARLIN_ARRAYS] = {
    "marlin.codes",        "marlin.scales", "marlin.zeros", "marlin.bias",
    "marlin.global_scale", "marlin.g_idx",  "marlin.perm"};

nib_status nib_marlin_check_call(nib_context *context, const void *plain, const void *marlin,
                                 size_t count, const nib_marlin_options *given,
                                 nib_marlin_options *options) {
    REQUIRE_CONTEXT(context);
    TRY(check_on_host(context, "a Marlin layer"));
    REQUIRE_POINTER(context, plain);
    REQUIRE_POINTER(context, marlin);
    REQUIRE(context, count == 1 || count == MOST_LINEARS,
            "count is %zu; a dense layer is 1 linear, and an MoE layer 2", count);
    TRY(read_options(context, given, options, sizeof *options));
    REQUIRE(context, (unsigned)options->memory <= NIB_MARLIN_FILL, "unknown memory %d",
            (int)options->memory);
    return NIB_OK;
}

static nib_status find_group(nib_context *context, struct pairing *pairing) {
    const struct view *view = &pairing->view;
    const nib_quantized *arrays = &view->arrays;
    pairing->group = view->format.block_columns;
    pairing->parts = 1;
    if (!view->format.scale || view->format.zero == NIB_ZERO_OFFSET ||
        !has_plain_planes(&view->format) || is_odd_integer(&view->format))
        return FAIL(context, NIB_UNSUPPORTED, "Marlin has no form of %s", arrays->format);
    if (view->column_phase)
        return FAIL(context, NIB_UNSUPPORTED,
                    "column_origin is %" PRId64 ", but a shard of %s for Marlin cannot begin "
                    "inside a group or a byte",
                    arrays->column_origin, arrays->format);
    if (!is_integer(view->format.element) || is_marlin_group(pairing->group)) return NIB_OK;
    pairing->group = 0;
    if (view->sizes.scale_columns == 1) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED,
                "the format is %s, but Marlin's groups are 32, 64, 128 or a whole row",
                arrays->format);
}

nib_status nib_marlin_check_layer(nib_context *context, struct pairing *pairings, size_t count) {
    for (size_t i = 0; i < count; i++) TRY(find_group(context, &pairings[i]));
    const nib_quantized *first = &pairings[0].view.arrays;
    if (count == 1) {
        REQUIRE(context, first->experts == 1,
                "a dense layer has %" PRId64
                " experts; give an MoE layer's gate_up and down together",
                first->experts);
        return NIB_OK;
    }
    const nib_quantized *down = &pairings[1].view.arrays;
    bool is_gated = first->rows == 2 * down->columns;
    REQUIRE(context,
            first->experts == down->experts && first->columns == down->rows &&
                (is_gated || first->rows == down->columns),
            "gate_up is [%" PRId64 ", %" PRId64 ", %" PRId64 "] and down is [%" PRId64 ", %" PRId64
            ", %" PRId64 "]; expected [E, 2I, H] or [E, I, H], and [E, H, I]",
            first->experts, first->rows, first->columns, down->experts, down->rows, down->columns);
    if (is_gated && !pairings[0].marlin.interleaved) pairings[0].parts = 2;
    return NIB_OK;
}

// Under act-order an input may use any group, so all stay.
static int64_t padded_groups(const struct pairing *pairing) {
    if (has_act_order(pairing)) return pairing->view.arrays.groups;
    return pairing->group ? divide_up(pairing->padded.columns, pairing->group) : 1;
}

void nib_marlin_describe(struct pairing *pairing) {
    const struct view *view = &pairing->view;
    const nib_quantized *arrays = &view->arrays;
    nib_marlin_linear *marlin = &pairing->marlin;
    int64_t experts = arrays->experts, outputs = pairing->padded.rows;
    int64_t words = outputs * view->format.bits / 32;
    *marlin = (nib_marlin_linear){
        .format = arrays->format,
        .rows = arrays->rows,
        .columns = arrays->columns,
        .dtype = marlin->dtype,
        .interleaved = marlin->interleaved,
        .row_origin = arrays->row_origin,
        .codes = {NULL, pairing->padded.columns / 16, 16 * words, 4, experts},
    };
    if (arrays->g_idx)
        marlin->g_idx = marlin->perm = (nib_grid){NULL, 1, arrays->columns, 4, experts};
    int64_t groups = padded_groups(pairing);
    marlin->scales =
        (nib_grid){NULL, groups, outputs, view->format.scale == NIB_SCALE_FLOAT ? 2 : 1, experts};
    if (view->sizes.zero_bytes) marlin->zeros = (nib_grid){NULL, groups, words, 4, experts};
    if (pairing->bias.rows) marlin->bias = (nib_grid){NULL, 1, outputs, 2, experts};
    if (view->format.has_global_scale) marlin->global_scale = (nib_grid){NULL, 1, 1, 4, experts};
}

nib_status nib_marlin_take_arrays(nib_context *context, const nib_marlin_linear *given,
                                  struct pairing *pairing) {
    nib_marlin_linear copy = *given;
    for (int i = 0; i < MARLIN_ARRAYS; i++) {
        const char *name = nib_marlin_array_names[i];
        nib_grid *wanted = marlin_array(&pairing->marlin, i), *array = marlin_array(&copy, i);
        REQUIRE(context, wanted->rows || !array->data, "%s is given, but this %s layer has none",
                name, pairing->marlin.format);
        REQUIRE(context, !wanted->rows || array->data, "%s.data is NULL, but this %s layer has it",
                name, pairing->marlin.format);
        if (wanted->rows) TRY(nib_check_grid_like(context, name, array, wanted));
        REQUIRE(context, i < GLOBAL_SCALE || (uintptr_t)array->data % 4 == 0,
                "%s.data is %p, which is not aligned to its entries", name, array->data);
        wanted->data = array->data;
    }
    return NIB_OK;
}

nib_status nib_marlin_check_apart(nib_context *context, struct pairing *pairings, size_t count,
                                  bool imports) {
    enum { PLAIN_REGIONS = VIEW_REGIONS + 1 };
    struct region regions[MOST_LINEARS * (PLAIN_REGIONS + MARLIN_ARRAYS)];
    // What is read comes first.
    struct region *plain = regions + (imports ? count * MARLIN_ARRAYS : 0);
    struct region *marlin = regions + (imports ? 0 : count * PLAIN_REGIONS);
    size_t read = count * (imports ? MARLIN_ARRAYS : PLAIN_REGIONS);
    for (size_t i = 0; i < count; i++, plain += PLAIN_REGIONS) {
        nib_view_regions(&pairings[i].view, plain);
        plain[VIEW_REGIONS] = matrix_region("bias", &pairings[i].bias);
        for (int j = 0; j < MARLIN_ARRAYS; j++)
            *marlin++ =
                grid_region(nib_marlin_array_names[j], marlin_array(&pairings[i].marlin, j));
    }
    for (size_t i = read; i < count * (PLAIN_REGIONS + MARLIN_ARRAYS); i++)
        TRY(nib_check_apart(context, regions[i], regions, i));
    return NIB_OK;
}

static void lay_out_scratch(const nib_context *context, struct arena *arena,
                            struct pairing *pairing) {
    const struct view *view = &pairing->view;
    pairing->spare = take(arena, view->arrays.rows * view->sizes.scale_columns, 2);
    if (!has_act_order(pairing)) return;
    struct side codes = {.bits = view->format.bits,
                         .size = {pairing->padded.rows, pairing->padded.columns}};
    pairing->indices = take(arena, view->arrays.columns + view->arrays.groups, sizeof(int32_t));
    pairing->strips = take(arena, 1, nib_reorder_scratch(context, &codes));
}

// The linears go one after the other, so they share it.
nib_status nib_marlin_take_scratch(nib_context *context, struct pairing *pairings, size_t count) {
    for (size_t i = 0; i < count; i++) {
        struct arena measured = {0};
        lay_out_scratch(context, &measured, &pairings[i]);
        TRY(nib_reserve_scratch(context, measured.used));
    }
    for (size_t i = 0; i < count; i++)
        lay_out_scratch(context, &(struct arena){.memory = context->scratch}, &pairings[i]);
    return NIB_OK;
}

// From the plain array to Marlin's.
static struct permutation permutation_of(struct pairing *pairing, enum marlin_array array,
                                         int64_t expert, nib_plane plain) {
    const struct view *view = &pairing->view;
    const nib_grid *grid = marlin_array(&pairing->marlin, array);
    int bits = view->format.bits, plain_bits = bits;
    struct place size = {view->arrays.rows, view->arrays.columns};
    struct place padded = {pairing->padded.rows, pairing->padded.columns};
    struct tiling tiling = bits == 4 ? MARLIN_4BIT : MARLIN_8BIT, plain_tiling = ROW_MAJOR;
    if (array != CODES) {
        size.column = array == BIAS ? 1 : view->sizes.scale_columns;
        padded.column = grid->rows;
        if (array != ZEROS) bits = 8 * (int)grid->entry_bytes;
        plain_bits = (int)larger(bits, 8);
        tiling = bits == 4        ? MARLIN_NIBBLES
                 : bits == 8      ? MARLIN_BYTES
                 : grid->rows > 1 ? MARLIN_GROUPS
                                  : MARLIN_CHANNEL;
        if (size.column == 1 && 8 * plain.row_bytes == plain_bits) plain_tiling = COLUMN_MAJOR;
    }
    struct side from = compact_side(plain_tiling, plain_bits, size, plain.data);
    if (plain_tiling.along == COLUMNS) from.line_bytes = plain.row_bytes;
    return (struct permutation){from, compact_side(tiling, bits, padded, expert_in(grid, expert)),
                                1, 0};
}

void nib_marlin_move(nib_context *context, struct pairing *pairing, enum marlin_array array,
                     int64_t expert, nib_plane plain, bool imports, const int32_t *order) {
    struct permutation whole = permutation_of(pairing, array, expert, plain);
    int64_t rows = whole.from.size.row / pairing->parts,
            padded = whole.to.size.row / pairing->parts;
    for (int64_t i = 0; i < pairing->parts; i++) {
        struct permutation part = {rows_of_side(whole.from, i * rows, rows),
                                   rows_of_side(whole.to, i * padded, padded), 1, 0};
        if (imports) part = reversed(part);
        if (order)
            nib_reorder_columns(context, &part, order, pairing->strips);
        else
            (void)nib_permute(context, &part);
    }
}
