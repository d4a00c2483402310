// The public calls on ggml's blocks.
#include "layouts/ggml_blocks.h"
#include "ops/arrays.h"
#include "ops/strips.h"
#include "ops/view.h"
#include "runtime/parallel.h"

#include <string.h>

// A checked tensor, and the way that its rows are to move.
struct move {
    nib_ggml_tensor tensor; // with every default filled in
    struct view view;
    struct region region;
    int64_t row_blocks;
    block_mover *mover;
};

static nib_status check_shape(nib_context *context, const nib_ggml_tensor *tensor,
                              struct view *view) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, tensor);
    nib_ggml_type type = nib_ggml_describe(tensor->type);
    if (!type.name)
        return FAIL(context, NIB_UNSUPPORTED, "ggml's type %d is not known", tensor->type);
    if (!type.format)
        return FAIL(context, NIB_UNSUPPORTED, "nibblas has no format for ggml's %s", type.name);
    nib_quantized shape = {.format = type.format,
                           .rows = tensor->rows,
                           .columns = tensor->columns,
                           .experts = tensor->experts};
    TRY(nib_check_view(context, &shape, VIEW_SHAPE, view));
    REQUIRE(context, tensor->columns % type.block_columns == 0,
            "%" PRId64 " columns are no whole number of %s's blocks of %" PRId64, tensor->columns,
            type.name, type.block_columns);
    REQUIRE(context, !tensor->global_scale || view->format.has_global_scale,
            "global_scale is given, but %s has none", type.name);
    return NIB_OK;
}

nib_status nib_ggml_shape(nib_context *context, const nib_ggml_tensor *tensor,
                          nib_quantized *shape) {
    struct view view;
    TRY(check_shape(context, tensor, &view));
    REQUIRE_POINTER(context, shape);
    *shape = view.arrays;
    return NIB_OK;
}

static nib_status plan_move(nib_context *context, const nib_ggml_tensor *tensor, bool to_planes,
                            struct move *move) {
    TRY(check_shape(context, tensor, &move->view));
    TRY(nib_require_host(context));
    nib_ggml_type type = nib_ggml_describe(tensor->type);
    struct block_movers movers = nib_ggml_movers(tensor->type);
    move->mover = to_planes ? movers.to_planes : movers.to_blocks;
    move->row_blocks = tensor->columns / type.block_columns;
    move->view.arrays.global_scale = tensor->global_scale;
    move->tensor = *tensor;
    move->tensor.experts = move->view.arrays.experts;

    nib_plane *blocks = &move->tensor.blocks;
    int64_t row_bytes = move->row_blocks * type.block_bytes, expert_bytes = 0, bytes = 0;
    REQUIRE(context, blocks->data, "blocks.data is NULL");
    if (!blocks->row_bytes) blocks->row_bytes = row_bytes;
    REQUIRE(context,
            blocks->row_bytes >= row_bytes &&
                checked_multiply_add(tensor->rows, blocks->row_bytes, 0, &expert_bytes),
            "blocks.row_bytes is %" PRId64 ", but a row takes %" PRId64, blocks->row_bytes,
            row_bytes);
    if (!blocks->expert_bytes) blocks->expert_bytes = expert_bytes;
    expert_bytes -= blocks->row_bytes - row_bytes;
    REQUIRE(context,
            blocks->expert_bytes >= expert_bytes &&
                checked_multiply_add(move->tensor.experts, blocks->expert_bytes, 0, &bytes),
            "blocks.expert_bytes is %" PRId64 ", but an expert takes %" PRId64,
            blocks->expert_bytes, expert_bytes);
    move->region = (struct region){"blocks", blocks->data, move->tensor.experts, expert_bytes,
                                   blocks->expert_bytes};
    return NIB_OK;
}

// ---- Plain arrays ----------------------------------------------------------------------------

static void move_row(const struct move *move, uint8_t *blocks, const struct view *view,
                     int64_t expert, int64_t row) {
    uint8_t *planes[NIB_PLANE_ROLES] = {0};
    FOR_EACH_ROLE (role) {
        const nib_plane *plane = strided_plane(&view->arrays, role);
        if (plane && plane->data) planes[role] = plane_row(plane, expert, row);
    }
    move->mover(blocks, planes, move->row_blocks);
}

static void move_rows(const void *argument, int worker, nib_range rows) {
    (void)worker;
    const struct move *move = argument;
    for (int64_t i = rows.begin; i < rows.end; i++) {
        int64_t expert = i / move->tensor.rows, row = i % move->tensor.rows;
        move_row(move, plane_row(&move->tensor.blocks, expert, row), &move->view, expert, row);
    }
}

// One side may go without global scales only if the other's are all 1.
static nib_status move_global_scales(nib_context *context, float *to, const float *from,
                                     int64_t experts) {
    for (int64_t expert = 0; expert < experts; expert++) {
        float scale = from ? from[expert] : 1;
        REQUIRE(context, to || scale == 1,
                "the global scale of expert %" PRId64 " is %g; give the output a global_scale",
                expert, (double)scale);
        if (to) to[expert] = scale;
    }
    return NIB_OK;
}

static nib_status move_whole(nib_context *context, const nib_ggml_tensor *tensor,
                             const nib_quantized *quantized, bool to_planes) {
    enum { LEAST_ELEMENTS = 256 << 10 }; // to be worth a thread
    struct move move;
    TRY(plan_move(context, tensor, to_planes, &move));
    const nib_quantized shape = move.view.arrays, *arrays = &move.view.arrays;
    TRY(nib_check_view(context, quantized, to_planes ? VIEW_PLANES : VIEW_CONTENTS, &move.view));
    REQUIRE(context,
            strcmp(arrays->format, shape.format) == 0 && arrays->experts == shape.experts &&
                arrays->rows == shape.rows && arrays->columns == shape.columns,
            "the arrays are %s [%" PRId64 ", %" PRId64 ", %" PRId64
            "], but the blocks are %s [%" PRId64 ", %" PRId64 ", %" PRId64 "]",
            arrays->format, arrays->experts, arrays->rows, arrays->columns, shape.format,
            shape.experts, shape.rows, shape.columns);
    REQUIRE(context, !arrays->g_idx && !move.view.column_phase,
            "ggml's blocks cannot hold a g_idx, or a shard that begins within a block");
    struct region planes[VIEW_REGIONS];
    nib_view_regions(&move.view, planes);
    TRY(nib_check_apart(context, move.region, planes, VIEW_REGIONS));
    TRY(move_global_scales(context, to_planes ? arrays->global_scale : tensor->global_scale,
                           to_planes ? tensor->global_scale : arrays->global_scale, shape.experts));
    int64_t rows = shape.experts * shape.rows;
    nib_run_ranges(context, rows * shape.columns / LEAST_ELEMENTS, rows, move_rows, &move);
    return NIB_OK;
}

nib_status nib_from_ggml(nib_context *context, const nib_ggml_tensor *tensor,
                         const nib_quantized *quantized) {
    return move_whole(context, tensor, quantized, true);
}

nib_status nib_to_ggml(nib_context *context, const nib_quantized *quantized,
                       const nib_ggml_tensor *tensor) {
    return move_whole(context, tensor, quantized, false);
}

// ---- Packed weights --------------------------------------------------------------------------

static void move_strip(const void *argument, const struct view *strip, int64_t expert,
                       int64_t first_row) {
    const struct move *move = argument;
    for (int64_t row = 0; row < strip->arrays.rows; row++)
        move_row(move, plane_row(&move->tensor.blocks, expert, first_row + row), strip, 0, row);
}

nib_status nib_ggml_fill(nib_context *context, nib_weight *weight, const nib_ggml_tensor *piece,
                         int64_t first_expert, int64_t first_row) {
    struct move move;
    TRY(plan_move(context, piece, true, &move));
    struct strips strips = {&move.view, first_expert, first_row, move_strip, &move};
    return nib_fill_by_strips(context, weight, &strips, move.region);
}

nib_status nib_ggml_read(nib_context *context, const nib_weight *weight,
                         const nib_ggml_tensor *piece, int64_t first_expert, int64_t first_row) {
    struct move move;
    TRY(plan_move(context, piece, false, &move));
    struct strips strips = {&move.view, first_expert, first_row, move_strip, &move};
    return nib_read_by_strips(context, weight, &strips, move.region);
}

nib_status nib_ggml_pack(nib_context *context, const nib_ggml_tensor *tensor,
                         const nib_pack_options *options, nib_weight **weight) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, weight);
    *weight = NULL;
    struct move move;
    nib_pack_options chosen;
    TRY(plan_move(context, tensor, true, &move));
    TRY(read_options(context, options, &chosen, sizeof chosen));
    // Creating the weight already writes to its memory.
    TRY(nib_check_apart(context,
                        array_region("memory", chosen.memory, (int64_t)chosen.memory_bytes),
                        &move.region, 1));
    TRY(nib_weight_create(context, &move.view.arrays, 1, options, weight));
    nib_status status = nib_ggml_fill(context, *weight, tensor, 0, 0);
    if (status != NIB_OK) {
        nib_weight_destroy(*weight);
        *weight = NULL;
    }
    return status;
}
