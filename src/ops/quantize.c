// Floats to plain arrays, and back.
#include "ops/quantize.h"

#include "ops/statistics.h"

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
    bool mx = view->rule == RULE_MX;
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
    REQUIRE(context, is_scaled_whole(&view->format), "largest is for nvfp4 and fp8-tensor, not %s",
            view->arrays.format);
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

nib_status nib_begin_quantize(nib_context *context, const nib_quantized *quantized,
                              const nib_quantize_options *options, struct quantize_call *call) {
    REQUIRE_CONTEXT(context);
    *call = (struct quantize_call){0};
    TRY(read_options(context, options, &call->options, sizeof call->options));
    TRY(nib_check_view(context, quantized, VIEW_PLANES, &call->view));
    TRY(check_whole(context, quantized));
    TRY(check_rounding(context, &call->view, call->options.rounding));
    TRY(check_global_scale(context, &call->view, call->options.global_scale));
    TRY(check_largest(context, &call->view, &call->options));
    nib_view_regions(&call->view, call->planes);
    return NIB_OK;
}

nib_status nib_finish_quantize(nib_context *context, const nib_matrix *weights,
                               const struct quantize_call *call) {
    nib_matrix source;
    TRY(check_floats(context, &call->view, call->planes, weights, &source));
    TRY(check_planes_apart(context, &call->view, call->planes, &call->options));
    nib_quantize_options options = call->options;
    nib_matrix statistics;
    TRY(nib_check_statistics(context, call, &options, &statistics));
    return context->backend->quantize(context, &source, &call->view, &options, &call->arrangement);
}

nib_status nib_quantize(nib_context *context, const nib_matrix *weights,
                        const nib_quantized *quantized, const nib_quantize_options *options) {
    struct quantize_call call;
    TRY(nib_begin_quantize(context, quantized, options, &call));
    return nib_finish_quantize(context, weights, &call);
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
