#include "layouts/marlin.h"

static nib_status check_linear(nib_context *context, const nib_linear *plain,
                               const nib_marlin_options *options, struct pairing *pairing) {
    bool reads = options->memory != NIB_MARLIN_SHAPES_ONLY;
    struct view *view = &pairing->view;
    TRY(nib_check_view(context, &plain->weight, reads ? VIEW_CONTENTS : VIEW_SHAPE, view));
    pairing->bias = plain->bias;
    if (reads && (plain->bias.data || plain->bias.rows))
        TRY(nib_check_matrix(context, "bias", &plain->bias, view->arrays.experts, view->arrays.rows,
                             &pairing->bias));
    return NIB_OK;
}

static nib_status choose_padding(nib_context *context, struct pairing *pairings, size_t count) {
    const nib_quantized *first = &pairings[0].view.arrays;
    if (count == 1) {
        TRY(nib_marlin_padded_shape(context, (nib_shape){first->rows, first->columns},
                                    pairings[0].group, &pairings[0].padded));
    } else {
        int64_t hidden = first->columns, inner = pairings[1].view.arrays.columns, padded = 0;
        // The hidden size is never padded, so it must hold whole tiles and whole groups.
        int64_t multiple = larger(SHORT_SIDE, pairings[0].group);
        if (hidden % multiple)
            return FAIL(context, NIB_UNSUPPORTED,
                        "the hidden size is %" PRId64 ", but Marlin's MoE needs a multiple of "
                        "%" PRId64 " for %s",
                        hidden, multiple, first->format);
        TRY(nib_marlin_padded_intermediate(context, inner, pairings[1].group, &padded));
        if (hidden % LONG_SIDE) padded = round_up(padded, LONG_SIDE); // a tile has one long side
        pairings[0].padded = (nib_shape){first->rows / inner * padded, hidden};
        pairings[1].padded = (nib_shape){hidden, padded};
    }
    for (size_t i = 0; i < count; i++) {
        const nib_quantized *arrays = &pairings[i].view.arrays;
        if (arrays->g_idx && pairings[i].padded.columns != arrays->columns)
            return FAIL(context, NIB_UNSUPPORTED,
                        "Marlin needs these %" PRId64 " inputs padded to %" PRId64
                        ", which act-order does not allow",
                        arrays->columns, pairings[i].padded.columns);
    }
    return NIB_OK;
}

static struct rescaling scale_rescaling(const struct pairing *pairing) {
    nib_dtype dtype = pairing->marlin.dtype;
    return (struct rescaling){pairing->view.arrays.scale_dtype, dtype,
                              has_fp8_scales(&pairing->view) ? fp8_exponent(dtype) : 0};
}

static struct rescaling bias_rescaling(const struct pairing *pairing) {
    return (struct rescaling){pairing->bias.dtype, pairing->marlin.dtype, 0};
}

static nib_status check_values(nib_context *context, const struct pairing *pairing, int *lift) {
    const struct view *view = &pairing->view;
    const nib_matrix *bias = &pairing->bias;
    if (view->format.scale == NIB_SCALE_FLOAT)
        TRY(nib_check_rescaling(context, "scales", scale_runs(view), scale_rescaling(pairing)));
    if (view->format.has_global_scale)
        TRY(nib_check_nvfp4_encoding(context, scale_runs(view), view->arrays.global_scale,
                                     pairing->marlin.dtype, lift));
    if (!bias->rows) return NIB_OK;
    nib_plane rows = {bias->data, bias->stride * dtype_bytes(bias->dtype), 0};
    return nib_check_rescaling(context, "bias", (struct runs){rows, 1, bias->rows, bias->columns},
                               bias_rescaling(pairing));
}

// The codes come first, so their pointer is the allocation's.
static void take_arrays(struct arena *arena, nib_marlin_linear *marlin) {
    for (int i = 0; i < MARLIN_ARRAYS; i++) {
        nib_grid *grid = marlin_array(marlin, i);
        if (grid->rows) grid->data = take(arena, grid_bytes(grid), 1);
    }
}

static nib_status allocate(nib_context *context, struct pairing *pairings, size_t count) {
    for (size_t i = 0; i < count; i++) {
        struct arena measured = {0};
        take_arrays(&measured, &pairings[i].marlin);
        void *memory = NULL;
        nib_status status = nib_allocate(context, measured.used, &memory);
        if (status != NIB_OK && i) nib_marlin_release(context, &pairings[0].marlin);
        TRY(status);
        take_arrays(&(struct arena){.memory = memory}, &pairings[i].marlin);
    }
    return NIB_OK;
}

// One expert's scales in Marlin's encoding, with a row for each output.
static nib_plane encoded_scales(const nib_context *context, const struct pairing *pairing,
                                int64_t expert, int lift) {
    const struct view *view = &pairing->view;
    struct rescaling rescaling = scale_rescaling(pairing);
    bool is_float = view->format.scale == NIB_SCALE_FLOAT;
    if (is_float ? rescaling.from == rescaling.to && !rescaling.exponent
                 : !view->format.has_global_scale)
        return plane_of_expert(&view->arrays.scales, expert);

    struct runs runs = scale_runs(view);
    for (int64_t i = 0; i < runs.count; i++) {
        const uint8_t *run = plane_row(&runs.plane, expert, i);
        if (is_float)
            nib_rescale(context, rescaling, pairing->spare + 2 * i * runs.length, run, runs.length);
        else
            nib_encode_nvfp4_scales(context, pairing->spare + i * runs.length, run, runs.length,
                                    lift);
    }
    nib_plane spare = spare_scales(pairing);
    // Going backward, no block's scales are overwritten before its last output has them.
    for (int64_t row = view->format.block_rows == 1 ? 0 : view->arrays.rows - 1; row > 0; row--)
        memmove(plane_row(&spare, 0, row), plane_row(&spare, 0, scale_row(view, row)),
                (size_t)spare.row_bytes);
    return spare;
}

// A stable counting sort of the inputs by group. Gives the order.
static const int32_t *sort_inputs(const struct pairing *pairing, int64_t expert) {
    const nib_quantized *arrays = &pairing->view.arrays;
    const int32_t *g_idx = expert_g_idx(&pairing->view, expert);
    int32_t *sorted = (int32_t *)expert_in(&pairing->marlin.g_idx, expert);
    int32_t *perm = (int32_t *)expert_in(&pairing->marlin.perm, expert), *ends = pairing->indices;
    memset(ends, 0, (size_t)arrays->groups * sizeof *ends);
    for (int64_t k = 0; k < arrays->columns; k++) ends[g_idx[k]]++;
    for (int64_t group = 1; group < arrays->groups; group++) ends[group] += ends[group - 1];
    for (int32_t k = (int32_t)arrays->columns - 1; k >= 0; k--) {
        int32_t place = --ends[g_idx[k]];
        perm[place] = k;
        sorted[place] = g_idx[k];
    }
    return perm;
}

static void prepare_expert(nib_context *context, struct pairing *pairing, int64_t expert,
                           int lift) {
    const nib_quantized *arrays = &pairing->view.arrays;
    const nib_marlin_linear *marlin = &pairing->marlin;
    nib_marlin_move(context, pairing, CODES, expert, plane_of_expert(&arrays->codes, expert), false,
                    has_act_order(pairing) ? sort_inputs(pairing, expert) : NULL);
    nib_marlin_move(context, pairing, SCALES, expert,
                    encoded_scales(context, pairing, expert, lift), false, NULL);
    if (marlin->zeros.rows)
        nib_marlin_move(context, pairing, ZEROS, expert, plane_of_expert(&arrays->zeros, expert),
                        false, NULL);
    if (marlin->bias.rows) {
        nib_rescale(context, bias_rescaling(pairing), pairing->spare,
                    matrix_at(&pairing->bias, expert, 0), arrays->rows);
        nib_marlin_move(context, pairing, BIAS, expert, (nib_plane){pairing->spare, 2, 0}, false,
                        NULL);
    }
    if (marlin->global_scale.rows)
        ((float *)marlin->global_scale.data)[expert] =
            nib_encode_global_scale(global_scale(&pairing->view, expert), marlin->dtype, lift);
}

static nib_status prepare(nib_context *context, struct pairing *pairings, size_t count,
                          const nib_marlin_linear *given) {
    int lifts[MOST_LINEARS] = {0};
    for (size_t i = 0; i < count; i++) {
        if (given) TRY(nib_marlin_take_arrays(context, &given[i], &pairings[i]));
        TRY(check_values(context, &pairings[i], &lifts[i]));
    }
    TRY(nib_marlin_take_scratch(context, pairings, count));
    TRY(given ? nib_marlin_check_apart(context, pairings, count, false)
              : allocate(context, pairings, count));
    for (size_t i = 0; i < count; i++)
        for (int64_t expert = 0; expert < pairings[i].view.arrays.experts; expert++)
            prepare_expert(context, &pairings[i], expert, lifts[i]);
    return NIB_OK;
}

nib_status nib_marlin_prepare(nib_context *context, const nib_linear *plain, size_t count,
                              nib_marlin_linear *marlin, const nib_marlin_options *options) {
    nib_marlin_options chosen;
    struct pairing pairings[MOST_LINEARS] = {0};
    TRY(nib_marlin_check_call(context, plain, marlin, count, options, &chosen));
    for (size_t i = 0; i < count; i++) TRY(check_linear(context, &plain[i], &chosen, &pairings[i]));
    if (chosen.dtype == NIB_F32)
        chosen.dtype = pairings[0].view.scale_type == SCALE_F16 ? NIB_F16 : NIB_BF16;
    TRY(nib_check_half_dtype(context, chosen.dtype));
    pairings[0].marlin.interleaved = chosen.interleaved;
    TRY(nib_marlin_check_layer(context, pairings, count));
    TRY(choose_padding(context, pairings, count));
    for (size_t i = 0; i < count; i++) {
        pairings[i].marlin.dtype = chosen.dtype;
        nib_marlin_describe(&pairings[i]);
    }
    if (chosen.memory != NIB_MARLIN_SHAPES_ONLY)
        TRY(prepare(context, pairings, count, chosen.memory == NIB_MARLIN_FILL ? marlin : NULL));
    for (size_t i = 0; i < count; i++) marlin[i] = pairings[i].marlin;
    return NIB_OK;
}

void nib_marlin_release(nib_context *context, nib_marlin_linear *marlin) {
    if (!context || !marlin || !marlin->codes.data) return;
    context->allocator.release(context->allocator.state, marlin->codes.data);
    for (int i = 0; i < MARLIN_ARRAYS; i++) marlin_array(marlin, i)->data = NULL;
}
