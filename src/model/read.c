// Reads a part of a layer as plain arrays, or as floats.
#include "model/read.h"

#include "model/bitsandbytes.h"
#include "model/gguf.h"

#include <string.h>

// ---- Floats ----------------------------------------------------------------------------------

nib_status nib_stored_floats(nib_context *context, const struct selection *piece,
                             nib_matrix *floats) {
    const nib_tensor *tensor = piece->layer->tensors[NIB_CODES];
    const nib_part *part = &piece->part;
    nib_range rows = piece->transposed ? part->columns : part->rows;
    nib_range columns = piece->transposed ? part->rows : part->columns;
    TRY(nib_tensor_matrix(context, tensor, floats));
    floats->stride = floats->columns;
    floats->data = matrix_at(
        floats, part->experts.begin * tensor->shape[tensor->rank - 2] + rows.begin, columns.begin);
    floats->rows = length_of(rows);
    floats->columns = length_of(columns);
    return NIB_OK;
}

static size_t transposed_bytes(const struct selection *piece) {
    const nib_part *part = &piece->part;
    return (size_t)(length_of(part->rows) * length_of(part->columns) *
                    piece->layer->tensors[NIB_CODES]->bits / 8);
}

static nib_status transpose_into(nib_context *context, const struct selection *piece, void *memory,
                                 nib_matrix *floats) {
    nib_matrix stored;
    TRY(nib_stored_floats(context, piece, &stored));
    *floats = (nib_matrix){memory, stored.dtype, stored.columns, stored.rows, stored.rows};
    return nib_transpose_matrix(context, &stored, floats);
}

nib_status nib_view_floats(nib_context *context, const struct selection *piece,
                           struct buffer *buffer, nib_matrix *floats) {
    if (!piece->transposed) return nib_stored_floats(context, piece, floats);
    TRY(nib_grow(context, buffer, transposed_bytes(piece)));
    return transpose_into(context, piece, buffer->memory, floats);
}

// ---- Layers that hold their own tensors --------------------------------------------------------

static nib_stored stored_for(const struct selection *selection) {
    nib_stored stored = nib_stored_of(layer_of(selection->layer));
    stored.act_order = selection->act_order;
    return stored;
}

static nib_status own_size(nib_context *context, const struct selection *selection, size_t *bytes) {
    if (same(selection->layer->convention, "gguf"))
        return nib_gguf_read_size(context, selection, bytes);
    if (same(selection->layer->convention, "bitsandbytes"))
        return nib_bitsandbytes_read_size(context, selection, bytes);
    if (selection->transposed) {
        *bytes = transposed_bytes(selection) * (size_t)length_of(selection->part.experts);
        return NIB_OK;
    }
    nib_stored stored = stored_for(selection);
    return nib_blame_on(context, selection->layer->name,
                        nib_import_size(context, &stored, &selection->part, bytes));
}

// The view of a selection, without its planes.
static nib_quantized shape_of(const struct selection *selection) {
    const nib_part *part = &selection->part;
    return (nib_quantized){.format = selection->layer->format,
                           .experts = length_of(part->experts),
                           .rows = length_of(part->rows),
                           .columns = length_of(part->columns),
                           .scale_dtype = selection->layer->scale_dtype,
                           .row_origin = part->rows.begin,
                           .column_origin = part->columns.begin};
}

static nib_status read_transposed(nib_context *context, const struct selection *selection,
                                  uint8_t *memory, nib_quantized *quantized) {
    const nib_part *part = &selection->part;
    int64_t each = (int64_t)transposed_bytes(selection);
    *quantized = shape_of(selection);
    quantized->codes = (nib_plane){memory, each / quantized->rows, each};
    for (int64_t expert = part->experts.begin; expert < part->experts.end;
         expert++, memory += each) {
        struct selection piece = nib_narrow(selection, expert, part->rows);
        TRY(transpose_into(context, &piece, memory, &(nib_matrix){0}));
    }
    return NIB_OK;
}

static nib_status read_own(nib_context *context, const struct selection *selection,
                           struct buffer buffer, nib_quantized *quantized) {
    if (same(selection->layer->convention, "gguf"))
        return nib_gguf_read(context, selection, buffer.memory, quantized);
    if (same(selection->layer->convention, "bitsandbytes"))
        return nib_bitsandbytes_read(context, selection, buffer.memory, quantized);
    if (selection->transposed) return read_transposed(context, selection, buffer.memory, quantized);
    nib_stored stored = stored_for(selection);
    TRY(nib_blame_on(
        context, selection->layer->name,
        nib_import(context, &stored, &selection->part, buffer.memory, buffer.bytes, quantized)));
    quantized->format = selection->layer->format;
    return NIB_OK;
}

// ---- Stacks of members -----------------------------------------------------------------------

struct gathered {
    nib_quantized quantized;
    nib_plane_sizes sizes;
    struct buffer one; // for importing one member
};

static struct selection member_of(const struct selection *selection, int64_t expert) {
    return nib_narrow(selection, selection->part.experts.begin + expert, selection->part.rows);
}

static nib_status carve(nib_context *context, const struct selection *selection,
                        struct arena *arena, struct gathered *stack) {
    nib_quantized *quantized = &stack->quantized;
    nib_plane_sizes *sizes = &stack->sizes;
    *stack = (struct gathered){.quantized = shape_of(selection)};
    int64_t experts = quantized->experts;
    for (int64_t expert = 0; expert < experts; expert++) {
        struct selection member = member_of(selection, expert);
        size_t bytes = 0;
        TRY(own_size(context, &member, &bytes));
        if (bytes > stack->one.bytes) stack->one.bytes = bytes;
    }
    stack->one.memory = take(arena, 1, stack->one.bytes);

    nib_format format;
    TRY(nib_format_describe(context, quantized->format, &format));
    if (selection->act_order) {
        static const int32_t SOME_ORDER = 0;
        quantized->g_idx = &SOME_ORDER; // sizing asks only whether there is one
        quantized->g_idx_stride = quantized->columns;
        quantized->groups =
            format.block_columns ? divide_up(selection->layer->columns, format.block_columns) : 1;
    }
    TRY(nib_quantized_sizes(context, quantized, sizes));
    void *planes = take(arena, 1, sizes->placed_bytes);
    if (planes) TRY(nib_quantized_place(context, quantized, planes, sizes->placed_bytes));
    if (selection->act_order)
        quantized->g_idx = take(arena, experts * quantized->columns, sizeof(int32_t));
    return NIB_OK;
}

static bool has_g_idx_tensors(const struct selection *selection) {
    return selection->layer->members[0]->tensors[NIB_G_IDX] != NULL;
}

static nib_status stack_size(nib_context *context, struct selection selection, size_t *bytes) {
    struct arena measured = {0};
    selection.act_order = has_g_idx_tensors(&selection);
    TRY(carve(context, &selection, &measured, &(struct gathered){0}));
    *bytes = measured.used + CACHE_LINE;
    return NIB_OK;
}

// One row of each member tells.
static nib_status find_act_order(nib_context *context, struct selection *selection,
                                 struct buffer buffer) {
    nib_range row = {selection->part.rows.begin, selection->part.rows.begin + 1};
    for (int64_t expert = selection->part.experts.begin;
         has_g_idx_tensors(selection) && !selection->act_order &&
         expert < selection->part.experts.end;
         expert++) {
        struct selection member = nib_narrow(selection, expert, row);
        nib_quantized quantized;
        TRY(read_own(context, &member, buffer, &quantized));
        selection->act_order = quantized.g_idx != NULL;
    }
    return NIB_OK;
}

static void copy_planes(struct gathered *stack, int64_t expert, const nib_quantized *member) {
    FOR_EACH_ROLE (role) {
        nib_plane_extent extent = stack->sizes.planes[role];
        nib_plane from = nib_quantized_plane(member, role);
        nib_plane to = {nib_quantized_plane(&stack->quantized, role).data, extent.row_bytes,
                        extent.rows * extent.row_bytes};
        nib_quantized_set_plane(&stack->quantized, role, to);
        for (int64_t row = 0; from.data && row < extent.rows; row++)
            memcpy(plane_row(&to, expert, row), plane_row(&from, 0, row), (size_t)extent.row_bytes);
    }
}

static nib_status read_stack(nib_context *context, struct selection selection, struct buffer buffer,
                             nib_quantized *quantized) {
    struct gathered stack;
    struct arena arena = {.memory =
                              (uint8_t *)buffer.memory + -(uintptr_t)buffer.memory % CACHE_LINE};
    TRY(find_act_order(context, &selection, buffer));
    TRY(carve(context, &selection, &arena, &stack));
    const nib_quantized *to = &stack.quantized;
    for (int64_t expert = 0; expert < to->experts; expert++) {
        struct selection member = member_of(&selection, expert);
        nib_quantized from;
        TRY(read_own(context, &member, stack.one, &from));
        copy_planes(&stack, expert, &from);
        if (to->g_idx && from.g_idx)
            memcpy((int32_t *)to->g_idx + expert * to->columns, from.g_idx,
                   (size_t)to->columns * sizeof(int32_t));
    }
    *quantized = *to;
    return NIB_OK;
}

// ---- Any layer -------------------------------------------------------------------------------

// One expert of a stack is read from its member, which may need no copy.
static struct selection simplest(const struct selection *selection) {
    return length_of(selection->part.experts) == 1 ? member_of(selection, 0) : *selection;
}

static nib_status size_of(nib_context *context, const struct selection *selection, size_t *bytes) {
    struct selection simple = simplest(selection);
    return simple.layer->members ? stack_size(context, simple, bytes)
                                 : own_size(context, &simple, bytes);
}

static nib_status read_into(nib_context *context, const struct selection *selection,
                            struct buffer buffer, nib_quantized *quantized) {
    struct selection simple = simplest(selection);
    return simple.layer->members ? read_stack(context, simple, buffer, quantized)
                                 : read_own(context, &simple, buffer, quantized);
}

nib_status nib_read_selection(nib_context *context, const struct selection *selection,
                              struct buffer *buffer, nib_quantized *quantized) {
    size_t bytes = 0;
    TRY(size_of(context, selection, &bytes));
    TRY(nib_grow(context, buffer, bytes));
    return read_into(context, selection, *buffer, quantized);
}

nib_status nib_peek(nib_context *context, const nib_layer *layer, const nib_part *part,
                    bool *act_order, float *global_scale) {
    struct selection first;
    struct buffer buffer = {0};
    nib_quantized row = {0};
    TRY(nib_select(context, layer, part, NIB_AXES_UNKNOWN, &first));
    nib_status status = nib_read_selection(context, &first, &buffer, &row);
    *act_order = row.g_idx != NULL;
    *global_scale = status == NIB_OK && row.global_scale ? *row.global_scale : 0;
    nib_drop(context, &buffer);
    return status;
}

nib_status nib_layer_read_size(nib_context *context, const nib_layer *layer, const nib_part *part,
                               size_t *bytes) {
    struct selection selection;
    TRY(nib_select(context, layer, part, NIB_AXES_UNKNOWN, &selection));
    REQUIRE(context, bytes, "bytes is null");
    return size_of(context, &selection, bytes);
}

nib_status nib_layer_read(nib_context *context, const nib_layer *layer, const nib_part *part,
                          void *memory, size_t memory_bytes, nib_quantized *quantized) {
    struct selection selection;
    size_t bytes = 0;
    TRY(nib_select(context, layer, part, NIB_AXES_UNKNOWN, &selection));
    REQUIRE(context, quantized, "quantized is null");
    TRY(size_of(context, &selection, &bytes));
    REQUIRE(context, (memory ? memory_bytes : 0) >= bytes,
            "memory has %zu bytes, but the part needs %zu", memory ? memory_bytes : 0, bytes);
    return read_into(context, &selection, (struct buffer){memory, memory_bytes}, quantized);
}
