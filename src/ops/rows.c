// Looks up rows of an embedding, packed or as plain arrays.
#include "ops/view.h"

// `sources` are the regions of the embedding.
static nib_status look_up(nib_context *context, struct lookup lookup, nib_weight_info shape,
                          const nib_matrix *y, const struct region *sources, size_t count) {
    REQUIRE(context, shape.experts == 1, "the embedding has %" PRId64 " experts; expected 1",
            shape.experts);
    TRY(nib_check_matrix(context, "y", y, ANY, shape.columns, &lookup.y));
    TRY(nib_check_count(context, "the number of ids", y->rows, 0, INT32_MAX));
    REQUIRE(context, lookup.ids || !y->rows, "ids is NULL");
    struct region ids = array_region("ids", lookup.ids, y->rows * 4);
    TRY(nib_check_apart(context, matrix_region("y", &lookup.y), &ids, 1));
    TRY(nib_check_apart(context, matrix_region("y", &lookup.y), sources, count));
    for (int64_t i = 0; i < readable(context, lookup.ids, y->rows); i++)
        REQUIRE(context, lookup.ids[i] >= 0 && lookup.ids[i] < shape.rows,
                "ids[%" PRId64 "] is %" PRId32 ", but the embedding has %" PRId64 " rows", i,
                lookup.ids[i], shape.rows);
    if (!y->rows) return NIB_OK;
    const struct backend *backend = context->backend;
    return (lookup.weight ? backend->gather_rows : backend->dequantize_rows)(context, &lookup);
}

nib_status nib_gather_rows(nib_context *context, const nib_weight *weight, const int32_t *ids,
                           const nib_matrix *y) {
    REQUIRE_CONTEXT(context);
    TRY(check_weight(context, "weight", weight));
    struct region source = weight_region(weight);
    return look_up(context, (struct lookup){.weight = weight, .ids = ids},
                   nib_weight_describe(weight), y, &source, 1);
}

// The planes' contents go unchecked, since that would read every row.
nib_status nib_dequantize_rows(nib_context *context, const nib_quantized *quantized,
                               const int32_t *ids, const nib_matrix *y) {
    REQUIRE_CONTEXT(context);
    struct view view;
    struct region planes[VIEW_REGIONS];
    TRY(nib_check_view(context, quantized, VIEW_PLANES, &view));
    nib_view_regions(&view, planes);
    nib_weight_info shape = {
        .rows = quantized->rows, .columns = quantized->columns, .experts = view.arrays.experts};
    return look_up(context, (struct lookup){.source = &view, .ids = ids}, shape, y, planes,
                   VIEW_REGIONS);
}
