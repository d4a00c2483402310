// The named layouts of single arrays.
#include "layouts/grid.h"
#include "ops/quantize.h"

// How the caller sees one side. A tiling along the columns keeps its shape; the others have a row
// to each line.
struct appearance {
    const struct tiling *tiling;
    int bits, entry_bytes;
};

enum { E8M0_ONE = 0x7F };

static const struct named_layout {
    const char *name;
    struct appearance plain, arranged;
    struct place needs, pads_to; // multiples of rows and of columns
    bool gate_up;
    uint8_t fill;
} LAYOUTS[] = {
    // clang-format off
    {"aiter-weight",          {&ROW_MAJOR,     8, 1}, {&AITER_WEIGHT,    8, 1}, {16, 32}, {  1, 1}, false, 0},
    {"aiter-scales",          {&ROW_MAJOR,     8, 1}, {&AITER_SCALES,    8, 1}, { 1,  1}, {256, 8}, false, 0},
    {"a16w4-weight",          {&ROW_MAJOR,     8, 1}, {&AITER_WEIGHT,    8, 1}, {16, 64}, {  1, 1}, false, 0},
    {"a16w4-weight-gate-up",  {&ROW_MAJOR,     8, 1}, {&AITER_WEIGHT,    8, 1}, {32, 64}, {  1, 1}, true,  0},
    {"a16w4-scales",          {&ROW_MAJOR,     8, 1}, {&AITER_SCALES,    8, 1}, {32,  1}, {  1, 8}, false, E8M0_ONE},
    {"a16w4-scales-gate-up",  {&ROW_MAJOR,     8, 1}, {&AITER_SCALES,    8, 1}, {32,  1}, {  1, 8}, true,  E8M0_ONE},
    {"nvidia-scales",         {&ROW_MAJOR,     8, 1}, {&NVIDIA_SCALES,   8, 1}, { 1,  1}, {128, 4}, false, 0},
    {"gptq-4bit",             {&COLUMN_MAJOR,  8, 1}, {&GPTQ_4BIT,       4, 4}, { 1,  8}, {  1, 1}, false, 0},
    {"gptq-8bit",             {&COLUMN_MAJOR,  8, 1}, {&GPTQ_8BIT,       8, 4}, { 1,  4}, {  1, 1}, false, 0},
    {"marlin-4bit",           {&GPTQ_4BIT,     4, 4}, {&MARLIN_4BIT,     4, 4}, {64, 16}, {  1, 1}, false, 0},
    {"marlin-8bit",           {&GPTQ_8BIT,     8, 4}, {&MARLIN_8BIT,     8, 4}, {64, 16}, {  1, 1}, false, 0},
    {"marlin-zeros-4bit",     {&COLUMN_MAJOR,  8, 1}, {&MARLIN_NIBBLES,  4, 4}, {64,  1}, {  1, 1}, false, 0},
    {"marlin-zeros-8bit",     {&COLUMN_MAJOR,  8, 1}, {&MARLIN_BYTES,    8, 4}, {64,  1}, {  1, 1}, false, 0},
    {"marlin-group-scales",   {&COLUMN_MAJOR, 16, 2}, {&MARLIN_GROUPS,  16, 2}, {64,  1}, {  1, 1}, false, 0},
    {"marlin-channel-scales", {&COLUMN_MAJOR, 16, 2}, {&MARLIN_CHANNEL, 16, 2}, {32,  1}, {  1, 1}, false, 0},
    {"marlin-byte-scales",    {&ROW_MAJOR,     8, 1}, {&MARLIN_BYTES,    8, 1}, {64,  1}, {  1, 1}, false, 0},
    // clang-format on
};

const char *nib_layout_at(size_t index) {
    return index < COUNT(LAYOUTS) ? LAYOUTS[index].name : NULL;
}

static nib_status find_layout(nib_context *context, const char *name,
                              const struct named_layout **layout) {
    REQUIRE(context, name, "the layout's name is NULL");
    for (*layout = LAYOUTS; *layout < LAYOUTS + COUNT(LAYOUTS); ++*layout)
        if (strcmp(name, (*layout)->name) == 0) return NIB_OK;
    return FAIL(context, NIB_INVALID_ARGUMENT,
                "unknown layout \"%.64s\": expected one such as aiter-weight, aiter-scales, "
                "a16w4-scales-gate-up, nvidia-scales or marlin-4bit",
                name);
}

static struct place size_of(struct appearance form, const nib_grid *grid) {
    if (form.tiling->along == COLUMNS) return (struct place){grid->rows, grid->columns};
    int depth = tile_bits(form.tiling, COLUMNS);
    return (struct place){(grid->columns * form.entry_bytes * 8 / form.bits) >> depth,
                          grid->rows << depth};
}

static nib_grid grid_of(struct appearance form, const struct side *side, int64_t experts) {
    if (form.tiling->along == COLUMNS)
        return (nib_grid){side->data, side->size.row, side->size.column, 1, experts};
    return (nib_grid){side->data, lines_in(side, side->size), side->line_bytes / form.entry_bytes,
                      form.entry_bytes, experts};
}

// A layout for arrays of some shape. The permutation arranges, and has no data yet.
struct resolved {
    const struct named_layout *layout;
    struct permutation permutation;
    nib_grid plain, arranged;
};

static nib_status resolve(nib_context *context, const char *name, const nib_grid *given,
                          bool is_arranged, struct resolved *resolved) {
    TRY(find_layout(context, name, &resolved->layout));
    const struct named_layout *layout = resolved->layout;
    struct appearance form = is_arranged ? layout->arranged : layout->plain;
    nib_grid grid;
    TRY(nib_check_grid(context, is_arranged ? "arranged" : "plain", given, form.entry_bytes,
                       &grid));

    struct place size = size_of(form, &grid), needs = layout->needs;
    if (is_arranged)
        needs =
            (struct place){needs.row * layout->pads_to.row, needs.column * layout->pads_to.column};
    nib_grid unit =
        grid_of(form, (struct side[]){compact_side(*form.tiling, form.bits, needs, NULL)}, 1);
    REQUIRE(
        context, grid.rows % unit.rows == 0 && grid.columns % unit.columns == 0,
        "%s is [%" PRId64 ", %" PRId64 "], but %s needs multiples of [%" PRId64 ", %" PRId64 "]",
        is_arranged ? "arranged" : "plain", grid.rows, grid.columns, name, unit.rows, unit.columns);

    struct place padded = {round_up(size.row, layout->pads_to.row),
                           round_up(size.column, layout->pads_to.column)};
    struct side plain = compact_side(*layout->plain.tiling, layout->plain.bits, size, NULL);
    struct side arranged =
        compact_side(*layout->arranged.tiling, layout->arranged.bits, padded, NULL);
    if (layout->gate_up) plain.gate_rows = size.row / 2;
    resolved->permutation = (struct permutation){plain, arranged, grid.experts, layout->fill};
    resolved->plain = grid_of(layout->plain, &plain, grid.experts);
    resolved->arranged = grid_of(layout->arranged, &arranged, grid.experts);
    return NIB_OK;
}

static nib_status give_shape(nib_context *context, const char *layout, const nib_grid *given,
                             bool is_arranged, nib_grid *result) {
    REQUIRE_CONTEXT(context);
    REQUIRE(context, result, "%s is NULL", is_arranged ? "plain" : "arranged");
    struct resolved resolved;
    TRY(resolve(context, layout, given, is_arranged, &resolved));
    void *data = result->data;
    *result = is_arranged ? resolved.plain : resolved.arranged;
    result->data = data;
    return NIB_OK;
}

nib_status nib_arranged_shape(nib_context *context, const char *layout, const nib_grid *plain,
                              nib_grid *arranged) {
    return give_shape(context, layout, plain, false, arranged);
}

nib_status nib_restored_shape(nib_context *context, const char *layout, const nib_grid *arranged,
                              nib_grid *plain) {
    return give_shape(context, layout, arranged, true, plain);
}

static nib_status check_nibbles(nib_context *context, const nib_grid *plain) {
    uint8_t largest = nib_largest_byte(context, plain->data, grid_bytes(plain));
    REQUIRE(context, largest <= 15, "plain holds %d; a 4-bit value is at most 15", largest);
    return NIB_OK;
}

static nib_status permute_in_order(nib_context *context, struct permutation permutation,
                                   const int32_t *perm, bool restores) {
    int64_t columns = permutation.to.size.column, inverse_bytes = round_up(columns * 4, CACHE_LINE);
    TRY(check_on_host(context, "perm"));
    TRY(nib_check_count(context, "K", columns, 1, MOST_COLUMNS));
    TRY(nib_reserve_scratch(context,
                            (size_t)inverse_bytes + nib_reorder_scratch(context, &permutation.to)));
    int32_t *inverse = context->scratch;
    for (int64_t expert = 0; expert < permutation.experts; expert++)
        TRY(nib_invert_order(context, perm + expert * columns, columns, inverse));
    for (int64_t expert = 0; expert < permutation.experts; expert++) {
        const int32_t *order = perm + expert * columns;
        struct permutation one = expert_of(permutation, expert);
        if (restores) TRY(nib_invert_order(context, order, columns, inverse));
        nib_reorder_columns(context, &one, restores ? inverse : order,
                            (uint8_t *)inverse + inverse_bytes);
    }
    return NIB_OK;
}

static nib_status convert(nib_context *context, const char *name, const nib_grid *plain,
                          const nib_grid *arranged, bool restores,
                          const nib_layout_options *given) {
    REQUIRE_CONTEXT(context);
    nib_layout_options options;
    struct resolved resolved;
    TRY(read_options(context, given, &options, sizeof options));
    TRY(resolve(context, name, plain, false, &resolved));
    TRY(nib_check_grid_like(context, "plain", plain, &resolved.plain));
    TRY(nib_check_grid_like(context, "arranged", arranged, &resolved.arranged));
    struct permutation permutation = resolved.permutation;
    permutation.from.data = resolved.plain.data = plain->data;
    permutation.to.data = resolved.arranged.data = arranged->data;
    REQUIRE(context, !options.perm || permutation.to.tiling.count == MARLIN_4BIT.count,
            "perm is for marlin-4bit and marlin-8bit, not %s", name);

    struct region regions[] = {
        grid_region("arranged", &resolved.arranged), grid_region("plain", &resolved.plain),
        array_region("perm", options.perm, permutation.experts * permutation.to.size.column * 4)};
    struct region inputs[] = {regions[!restores], regions[2]};
    TRY(nib_check_apart(context, regions[restores], inputs, COUNT(inputs)));
    if (restores) permutation = reversed(permutation);
    if (permutation.to.bits < permutation.from.bits) TRY(check_nibbles(context, &resolved.plain));
    if (options.perm) return permute_in_order(context, permutation, options.perm, restores);
    return nib_permute(context, &permutation);
}

nib_status nib_arrange(nib_context *context, const char *layout, const nib_grid *plain,
                       const nib_grid *arranged, const nib_layout_options *options) {
    return convert(context, layout, plain, arranged, false, options);
}

nib_status nib_restore(nib_context *context, const char *layout, const nib_grid *arranged,
                       const nib_grid *plain, const nib_layout_options *options) {
    return convert(context, layout, plain, arranged, true, options);
}

// ---- Quantizing straight into layouts --------------------------------------------------------

// How a plane of `plain`'s shape, at its `data`, moves into a layout.
static nib_status check_plane_layout(nib_context *context, const char *name, bool is_codes,
                                     const nib_grid *plain, struct permutation *permutation) {
    const struct named_layout *layout;
    TRY(find_layout(context, name, &layout));
    const struct tiling *tiling = layout->arranged.tiling;
    REQUIRE(context,
            is_codes ? tiling == &AITER_WEIGHT
                     : tiling == &AITER_SCALES || tiling == &NVIDIA_SCALES,
            "a quantizer cannot write its %s as %s", is_codes ? "codes" : "scales", name);
    struct resolved resolved;
    TRY(resolve(context, name, plain, false, &resolved));
    *permutation = resolved.permutation;
    permutation->to.data = plain->data;
    return NIB_OK;
}

// Gives the plane's way into its layout, if it has one, and the memory that it then covers.
static nib_status check_layout(nib_context *context, const struct view *view, bool is_codes,
                               const char *layout, const nib_plane *plane,
                               struct permutation *permutation, struct region *region) {
    if (!layout) return NIB_OK;
    const nib_quantized *arrays = &view->arrays;
    REQUIRE(context, view->sizes.scale_bytes == 1 && (!is_codes || view->format.bits == 4),
            "the %s of %s cannot be quantized into %.64s", region->name, arrays->format, layout);
    REQUIRE(context, !plane->row_bytes && !plane->expert_bytes,
            "%s has strides of %" PRId64 " and %" PRId64 " bytes, but a layout is compact",
            region->name, plane->row_bytes, plane->expert_bytes);
    int64_t columns = is_codes ? view->sizes.code_row_bytes : view->sizes.scale_columns;
    nib_grid plain = {plane->data, arrays->rows, columns, 1, arrays->experts};
    TRY(check_plane_layout(context, layout, is_codes, &plain, permutation));
    *region =
        array_region(region->name, plane->data, arrays->experts * permutation->to.expert_bytes);
    return NIB_OK;
}

nib_status nib_quantize_arranged(nib_context *context, const nib_matrix *weights,
                                 const nib_quantized *quantized, const char *code_layout,
                                 const char *scale_layout, const nib_quantize_options *options) {
    struct quantize_call call;
    TRY(nib_begin_quantize(context, quantized, options, &call));
    TRY(check_layout(context, &call.view, true, code_layout, &quantized->codes,
                     &call.arrangement.codes, &call.planes[NIB_PLANE_CODES]));
    TRY(check_layout(context, &call.view, false, scale_layout, &quantized->scales,
                     &call.arrangement.scales, &call.planes[NIB_PLANE_SCALES]));
    return nib_finish_quantize(context, weights, &call);
}
