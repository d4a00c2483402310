#include "model/quantizer.h"

#include "ops/arrays.h"
#include "runtime/arena.h"

#include <string.h>

enum { SCANNED_AT_ONCE = 16 << 20 }; // elements that stay resident while the largest is sought

// N and K of the whole layer, with its axes as the piece takes them.
static int64_t axis_length(const struct selection *piece, bool inputs) {
    const nib_tensor *tensor = piece->layer->tensors[NIB_CODES];
    return tensor->shape[tensor->rank - (inputs != piece->transposed ? 1 : 2)];
}

nib_status nib_begin_expert(struct quantizer *quantizer, const struct selection *piece) {
    nib_context *context = quantizer->context;
    bool global = quantizer->format.has_global_scale;
    if (!is_scaled_whole(&quantizer->format)) return NIB_OK;
    nib_matrix all;
    TRY(nib_tensor_matrix(context, piece->layer->tensors[NIB_CODES], &all));
    all.stride = piece->layer->rows * piece->layer->columns;
    int32_t bits = 0;
    for (int64_t first = 0; first < all.stride; first += SCANNED_AT_ONCE) {
        const void *values = matrix_at(&all, piece->part.experts.begin, first);
        int64_t count = smaller(SCANNED_AT_ONCE, all.stride - first);
        bits = (int32_t)larger(bits, nib_largest_bits(context, values, all.dtype, count, global));
        if (all.stride > SCANNED_AT_ONCE)
            nib_release_pages(values, (size_t)(count * dtype_bytes(all.dtype)));
    }
    memcpy(&quantizer->largest, &bits, sizeof bits);
    return NIB_OK;
}

static nib_status make_planes(struct quantizer *quantizer, nib_quantized *quantized) {
    nib_plane_sizes sizes;
    struct buffer *planes = &quantizer->planes;
    TRY(nib_quantized_sizes(quantizer->context, quantized, &sizes));
    TRY(nib_grow(quantizer->context, planes, sizes.placed_bytes));
    return nib_quantized_place(quantizer->context, quantized, planes->memory, planes->bytes);
}

// The whole blocks that a range touches. A block of 0 is the whole axis.
static nib_range whole_blocks(nib_range range, int64_t block, int64_t length) {
    if (!block) return (nib_range){0, length};
    return (nib_range){range.begin - range.begin % block,
                       smaller(round_up(range.end, block), length)};
}

nib_status nib_quantize_piece(struct quantizer *quantizer, const struct selection *piece,
                              nib_quantized *quantized) {
    nib_context *context = quantizer->context;
    const nib_format *format = &quantizer->format;
    struct selection window = *piece;
    window.part.rows =
        whole_blocks(piece->part.rows, larger(format->block_rows, 1), axis_length(piece, false));
    window.part.columns =
        whole_blocks(piece->part.columns, format->block_columns, axis_length(piece, true));
    nib_matrix floats;
    TRY(nib_view_floats(context, &window, &quantizer->floats, &floats));

    nib_quantized whole = {.format = quantizer->name,
                           .rows = floats.rows,
                           .columns = floats.columns,
                           .scale_dtype = float_dtype(piece->layer)};
    nib_quantize_options options = {.size = sizeof options,
                                    .rounding = quantizer->rounding,
                                    .largest =
                                        is_scaled_whole(format) ? &quantizer->largest : NULL};
    TRY(make_planes(quantizer, &whole));
    TRY(nib_blame_on(context, piece->layer->name,
                     nib_layer_quantize(context, piece->layer, &floats, &whole, &options)));
    whole.row_origin = window.part.rows.begin;
    whole.column_origin = window.part.columns.begin;
    return nib_shard(context, &whole, within(piece->part.rows, window.part.rows),
                     within(piece->part.columns, window.part.columns), quantized);
}

void nib_close_quantizer(struct quantizer *quantizer) {
    nib_drop(quantizer->context, &quantizer->floats);
    nib_drop(quantizer->context, &quantizer->planes);
}
