// Floats to plain arrays, and back.
#include "layouts/grid.h"
#include "ops/view.h"

#include <float.h>
#include <string.h>

static const char *const ROUNDING_NAMES[] = {"default", "floor", "rceil", "even", "ceil", "search"};

nib_status nib_rounding_from_name(nib_context *context, const char *name, nib_rounding *rounding) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, name);
    REQUIRE_POINTER(context, rounding);
    size_t found = 0;
    while (found < COUNT(ROUNDING_NAMES) && strcmp(name, ROUNDING_NAMES[found]) != 0) found++;
    REQUIRE(context, found < COUNT(ROUNDING_NAMES),
            "unknown rounding \"%.64s\": expected default, floor, rceil, even, ceil or search",
            name);
    *rounding = (nib_rounding)found;
    return NIB_OK;
}

nib_status nib_rounding_from_aiter(nib_context *context, int mode, nib_rounding *rounding) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, rounding);
    REQUIRE(context, mode >= 0 && mode <= 3, "AITER's round mode is %d; expected 0 to 3", mode);
    *rounding = (nib_rounding)(NIB_ROUNDING_FLOOR + mode);
    return NIB_OK;
}

static nib_status check_whole(nib_context *context, const nib_quantized *quantized) {
    if (quantized->g_idx)
        return FAIL(context, NIB_UNSUPPORTED, "g_idx is given, but quantizing makes no act-order");
    if (quantized->row_origin || quantized->column_origin)
        return FAIL(context, NIB_UNSUPPORTED,
                    "row_origin is %" PRId64 " and column_origin %" PRId64
                    ", but quantizing fills a whole weight",
                    quantized->row_origin, quantized->column_origin);
    return NIB_OK;
}

static nib_status check_rounding(nib_context *context, const struct view *view,
                                 nib_rounding rounding) {
    REQUIRE(context, (unsigned)rounding < COUNT(ROUNDING_NAMES), "unknown rounding %d",
            (int)rounding);
    bool mx = view->format.scale == NIB_SCALE_E8M0;
    REQUIRE(context, mx || rounding == NIB_ROUNDING_DEFAULT || rounding == NIB_ROUNDING_SEARCH,
            "rounding \"%s\" is for mxfp4 and mxfp8, not %s", ROUNDING_NAMES[rounding],
            view->arrays.format);
    return NIB_OK;
}

static nib_status check_global_scale(nib_context *context, const struct view *view,
                                     const float *given) {
    const nib_quantized *arrays = &view->arrays;
    REQUIRE(context, view->format.has_global_scale || !given,
            "global_scale is given, but %s has none", arrays->format);
    REQUIRE(context, !view->format.has_global_scale || arrays->global_scale,
            "global_scale is NULL, but quantizing to %s writes it", arrays->format);
    for (int64_t expert = 0; expert < readable(context, given, arrays->experts); expert++)
        REQUIRE(context, given[expert] >= LEAST_GLOBAL_SCALE && given[expert] <= FLT_MAX,
                "global_scale is %g; it must be finite and at least 2^-120", (double)given[expert]);
    return NIB_OK;
}

static nib_status check_largest(nib_context *context, const struct view *view,
                                const nib_quantize_options *options) {
    if (!options->largest) return NIB_OK;
    const nib_format *format = &view->format;
    REQUIRE(context,
            format->has_global_scale || (format->scale == NIB_SCALE_FLOAT && !format->block_rows),
            "largest is for nvfp4 and fp8-tensor, not %s", view->arrays.format);
    REQUIRE(context, !options->global_scale, "largest and global_scale are both given");
    for (int64_t expert = 0; expert < readable(context, options->largest, view->arrays.experts);
         expert++)
        REQUIRE(context, options->largest[expert] >= 0 && options->largest[expert] <= FLT_MAX,
                "largest is %g; it must be finite and at least 0",
                (double)options->largest[expert]);
    return NIB_OK;
}

static nib_status check_floats(nib_context *context, const struct view *view,
                               const struct region planes[VIEW_REGIONS], const nib_matrix *given,
                               nib_matrix *weights) {
    TRY(nib_check_matrix(context, "weights", given, view->arrays.experts * view->arrays.rows,
                         view->arrays.columns, weights));
    return nib_check_apart(context, matrix_region("weights", weights), planes, VIEW_REGIONS);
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
    TRY(nib_check_plane_layout(context, layout, is_codes, &plain, permutation));
    *region =
        array_region(region->name, plane->data, arrays->experts * permutation->to.expert_bytes);
    return NIB_OK;
}

// From each other and from the options' arrays, though a global scale may be given in its place.
static nib_status check_planes_apart(nib_context *context, const struct view *view,
                                     const struct region planes[VIEW_REGIONS],
                                     const nib_quantize_options *options) {
    for (size_t i = 1; i < VIEW_REGIONS; i++) TRY(nib_check_apart(context, planes[i], planes, i));
    int64_t bytes = view->arrays.experts * 4;
    struct region scale = array_region("options.global_scale", options->global_scale, bytes);
    struct region largest = array_region("options.largest", options->largest, bytes);
    if (options->global_scale != view->arrays.global_scale)
        TRY(nib_check_apart(context, scale, planes, VIEW_REGIONS));
    return nib_check_apart(context, largest, planes, VIEW_REGIONS);
}

nib_status nib_quantize_arranged(nib_context *context, const nib_matrix *weights,
                                 const nib_quantized *quantized, const char *code_layout,
                                 const char *scale_layout, const nib_quantize_options *options) {
    REQUIRE_CONTEXT(context);
    nib_quantize_options chosen;
    struct view view;
    nib_matrix source;
    TRY(read_options(context, options, &chosen, sizeof chosen));
    TRY(nib_check_view(context, quantized, VIEW_PLANES, &view));
    TRY(check_whole(context, quantized));
    TRY(check_rounding(context, &view, chosen.rounding));
    TRY(check_global_scale(context, &view, chosen.global_scale));
    TRY(check_largest(context, &view, &chosen));
    struct region planes[VIEW_REGIONS];
    struct arrangement arrangement = {0};
    nib_view_regions(&view, planes);
    TRY(check_layout(context, &view, true, code_layout, &quantized->codes, &arrangement.codes,
                     &planes[CODES_REGION]));
    TRY(check_layout(context, &view, false, scale_layout, &quantized->scales, &arrangement.scales,
                     &planes[SCALES_REGION]));
    TRY(check_floats(context, &view, planes, weights, &source));
    TRY(check_planes_apart(context, &view, planes, &chosen));
    return context->backend->quantize(context, &source, &view, &chosen, &arrangement);
}

nib_status nib_quantize(nib_context *context, const nib_matrix *weights,
                        const nib_quantized *quantized, const nib_quantize_options *options) {
    return nib_quantize_arranged(context, weights, quantized, NULL, NULL, options);
}

nib_status nib_dequantize(nib_context *context, const nib_quantized *quantized,
                          const nib_matrix *weights) {
    REQUIRE_CONTEXT(context);
    struct view view;
    nib_matrix target;
    TRY(nib_check_view(context, quantized, VIEW_CONTENTS, &view));
    struct region planes[VIEW_REGIONS];
    nib_view_regions(&view, planes);
    TRY(check_floats(context, &view, planes, weights, &target));
    return context->backend->dequantize(context, &view, &target);
}
