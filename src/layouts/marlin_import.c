#include "format/planes.h"
#include "layouts/marlin.h"

// The plain side of a linear, with no data. Only whether there is a g_idx is read from it yet.
static nib_status describe_plain(nib_context *context, const nib_marlin_linear *marlin,
                                 struct pairing *pairing, nib_linear *plain) {
    static const int32_t UNWRITTEN = 0;
    TRY(nib_check_half_dtype(context, marlin->dtype));
    nib_quantized weight = {.format = marlin->format,
                            .rows = marlin->rows,
                            .columns = marlin->columns,
                            .experts = larger(marlin->codes.experts, 1),
                            .scale_dtype = marlin->dtype,
                            .row_origin = marlin->row_origin};
    if (marlin->perm.data || marlin->g_idx.data) {
        weight.g_idx = &UNWRITTEN;
        weight.g_idx_stride = weight.columns;
        weight.groups = marlin->scales.rows;
    }
    TRY(nib_check_view(context, &weight, VIEW_SHAPE, &pairing->view));
    weight.g_idx = NULL;
    if (marlin->bias.data)
        pairing->bias = (nib_matrix){NULL, marlin->dtype, weight.experts, weight.rows, weight.rows};
    pairing->marlin = *marlin;
    *plain = (nib_linear){weight, pairing->bias};
    return NIB_OK;
}

// Any padding will do, since engines add some of their own.
static nib_status check_marlin(nib_context *context, const nib_marlin_linear *marlin,
                               struct pairing *pairing) {
    nib_shape *padded = &pairing->padded;
    TRY(nib_marlin_repacked_shape(context, &marlin->codes, pairing->view.format.bits, padded));
    REQUIRE(context,
            padded->rows >= marlin->rows && padded->rows % (pairing->parts * SHORT_SIDE) == 0 &&
                (pairing->view.arrays.g_idx ? padded->columns == marlin->columns
                                            : padded->columns >= marlin->columns),
            "marlin.codes holds %" PRId64 " x %" PRId64 " codes, which is no padding of %" PRId64
            " x %" PRId64,
            padded->rows, padded->columns, marlin->rows, marlin->columns);
    nib_marlin_describe(pairing);
    return nib_marlin_take_arrays(context, marlin, pairing);
}

static nib_status check_order(nib_context *context, const struct pairing *pairing, int64_t expert) {
    const nib_quantized *arrays = &pairing->view.arrays;
    const int32_t *sorted = (const int32_t *)expert_in(&pairing->marlin.g_idx, expert);
    for (int64_t k = 0; k < arrays->columns; k++)
        REQUIRE(context, sorted[k] >= 0 && sorted[k] < arrays->groups,
                "marlin.g_idx[%" PRId64 "] is %" PRId32 ", outside the %" PRId64 " groups", k,
                sorted[k], arrays->groups);
    return nib_invert_order(context, (const int32_t *)expert_in(&pairing->marlin.perm, expert),
                            arrays->columns, pairing->indices);
}

// Marlin keeps a scale for each output, where the format may have one for many.
static nib_status check_blocks(nib_context *context, struct pairing *pairing, int64_t expert) {
    const struct view *view = &pairing->view;
    nib_plane spare = spare_scales(pairing);
    nib_marlin_move(context, pairing, SCALES, expert, spare, true, NULL);
    for (int64_t row = 1; row < view->arrays.rows; row++)
        REQUIRE(context,
                scale_row(view, row) != scale_row(view, row - 1) ||
                    memcmp(plane_row(&spare, 0, row), plane_row(&spare, 0, row - 1),
                           (size_t)spare.row_bytes) == 0,
                "outputs %" PRId64 " and %" PRId64 " have different scales, which %s cannot hold%s",
                row - 1, row, view->arrays.format,
                view->format.block_rows ? "" : "; import it as fp8-channel");
    return NIB_OK;
}

static nib_status check_values(nib_context *context, struct pairing *pairing) {
    const nib_grid *scales = &pairing->marlin.scales;
    if (pairing->view.format.has_global_scale)
        TRY(nib_check_nvfp4_decoding(context, scales->data, grid_bytes(scales)));
    for (int64_t expert = 0; expert < scales->experts; expert++) {
        if (has_act_order(pairing)) TRY(check_order(context, pairing, expert));
        if (pairing->view.format.block_rows != 1) TRY(check_blocks(context, pairing, expert));
    }
    return NIB_OK;
}

// Takes the arrays and strides of `given` for the linear that `plain` describes.
static nib_status take_plain(nib_context *context, const nib_linear *given, nib_linear *plain,
                             struct pairing *pairing) {
    nib_quantized *weight = &plain->weight;
    weight->codes = given->weight.codes;
    weight->scales = given->weight.scales;
    weight->zeros = given->weight.zeros;
    weight->global_scale = given->weight.global_scale;
    REQUIRE(context, weight->global_scale || !pairing->view.format.has_global_scale,
            "global_scale is NULL, but importing %s writes it", weight->format);
    REQUIRE(context, given->weight.g_idx || !has_act_order(pairing),
            "g_idx is NULL, but importing act-order writes it");
    if (has_act_order(pairing)) weight->g_idx = given->weight.g_idx;
    TRY(nib_check_unwritten_view(context, weight, &pairing->view));
    if (!plain->bias.rows) return NIB_OK;
    REQUIRE(context, given->bias.dtype == plain->bias.dtype, "bias has dtype %d; expected %d",
            (int)given->bias.dtype, (int)plain->bias.dtype);
    TRY(nib_check_matrix(context, "bias", &given->bias, weight->experts, weight->rows,
                         &pairing->bias));
    plain->bias = given->bias;
    return NIB_OK;
}

static void take_arrays(struct arena *arena, const struct pairing *pairing, nib_linear *plain) {
    const nib_quantized *arrays = &pairing->view.arrays;
    nib_place_planes(&pairing->view, take(arena, 1, pairing->view.sizes.placed_bytes),
                     &plain->weight);
    if (has_act_order(pairing))
        plain->weight.g_idx = take(arena, arrays->experts * arrays->columns, sizeof(int32_t));
    if (plain->bias.rows) plain->bias.data = take(arena, arrays->experts * arrays->rows, 2);
}

static nib_status allocate(nib_context *context, struct pairing *pairings, size_t count,
                           nib_linear *plain) {
    for (size_t i = 0; i < count; i++) {
        struct arena measured = {0};
        nib_linear allocated = plain[i];
        take_arrays(&measured, &pairings[i], &allocated);
        void *memory = NULL;
        nib_status status = nib_allocate(context, measured.used, &memory);
        if (status != NIB_OK && i) nib_quantized_release(context, &plain[0].weight);
        TRY(status);
        take_arrays(&(struct arena){.memory = memory}, &pairings[i], &allocated);
        TRY(take_plain(context, &allocated, &plain[i], &pairings[i]));
    }
    return NIB_OK;
}

static void import_scales(nib_context *context, struct pairing *pairing, int64_t expert) {
    const struct view *view = &pairing->view;
    nib_dtype dtype = pairing->marlin.dtype;
    nib_plane scales = plane_of_expert(&view->arrays.scales, expert), spare = spare_scales(pairing);
    bool spans_rows = view->format.block_rows != 1;
    nib_marlin_move(context, pairing, SCALES, expert, spans_rows ? spare : scales, true, NULL);
    for (int64_t row = 0; spans_rows && row < view->arrays.rows; row++)
        if (!row || scale_row(view, row) != scale_row(view, row - 1))
            memcpy(plane_row(&scales, 0, scale_row(view, row)), plane_row(&spare, 0, row),
                   (size_t)spare.row_bytes);

    struct runs runs = scale_runs(view);
    for (int64_t i = 0; i < runs.count; i++) {
        uint8_t *run = plane_row(&scales, 0, i);
        if (has_fp8_scales(view))
            nib_rescale(context, (struct rescaling){dtype, dtype, -fp8_exponent(dtype)}, run, run,
                        runs.length);
        if (view->format.has_global_scale) nib_decode_nvfp4_scales(run, run, runs.length);
    }
    if (view->format.has_global_scale)
        view->arrays.global_scale[expert] = nib_decode_global_scale(
            ((const float *)pairing->marlin.global_scale.data)[expert], dtype);
}

// Writes g_idx, and gives where each input lies in Marlin's order.
static const int32_t *unsort_inputs(nib_context *context, const struct pairing *pairing,
                                    int64_t expert) {
    const int32_t *sorted = (const int32_t *)expert_in(&pairing->marlin.g_idx, expert);
    int32_t *g_idx = (int32_t *)expert_g_idx(&pairing->view, expert);
    (void)check_order(context, pairing, expert);
    for (int64_t k = 0; k < pairing->marlin.columns; k++) g_idx[k] = sorted[pairing->indices[k]];
    return pairing->indices;
}

static void import_expert(nib_context *context, struct pairing *pairing, int64_t expert) {
    const nib_quantized *arrays = &pairing->view.arrays;
    nib_marlin_move(context, pairing, CODES, expert, plane_of_expert(&arrays->codes, expert), true,
                    has_act_order(pairing) ? unsort_inputs(context, pairing, expert) : NULL);
    import_scales(context, pairing, expert);
    if (pairing->marlin.zeros.rows)
        nib_marlin_move(context, pairing, ZEROS, expert, plane_of_expert(&arrays->zeros, expert),
                        true, NULL);
    if (pairing->bias.rows)
        nib_marlin_move(context, pairing, BIAS, expert,
                        (nib_plane){matrix_at(&pairing->bias, expert, 0), 2, 0}, true, NULL);
}

static nib_status import(nib_context *context, struct pairing *pairings, size_t count,
                         const nib_linear *given, nib_linear *plain) {
    TRY(nib_marlin_take_scratch(context, pairings, count));
    for (size_t i = 0; i < count; i++) {
        TRY(check_values(context, &pairings[i]));
        if (given) TRY(take_plain(context, &given[i], &plain[i], &pairings[i]));
    }
    TRY(given ? nib_marlin_check_apart(context, pairings, count, true)
              : allocate(context, pairings, count, plain));
    for (size_t i = 0; i < count; i++)
        for (int64_t expert = 0; expert < plain[i].weight.experts; expert++)
            import_expert(context, &pairings[i], expert);
    return NIB_OK;
}

nib_status nib_marlin_import(nib_context *context, const nib_marlin_linear *marlin, size_t count,
                             nib_linear *plain, const nib_marlin_options *options) {
    nib_marlin_options chosen;
    struct pairing pairings[MOST_LINEARS] = {0};
    nib_linear made[MOST_LINEARS];
    TRY(nib_marlin_check_call(context, plain, marlin, count, options, &chosen));
    for (size_t i = 0; i < count; i++)
        TRY(describe_plain(context, &marlin[i], &pairings[i], &made[i]));
    TRY(nib_marlin_check_layer(context, pairings, count));
    for (size_t i = 0; i < count; i++) TRY(check_marlin(context, &marlin[i], &pairings[i]));
    if (chosen.memory != NIB_MARLIN_SHAPES_ONLY)
        TRY(import(context, pairings, count, chosen.memory == NIB_MARLIN_FILL ? plain : NULL,
                   made));
    memcpy(plain, made, count * sizeof *plain);
    return NIB_OK;
}
