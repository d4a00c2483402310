#include "model/selection.h"

// A thread's share of a band is still in its cache when it is packed.
enum { BAND_BYTES_EACH = 384 << 10, MOST_BAND_BYTES = 16 << 20, BLOCK_ROWS = 128 };

nib_status nib_select(nib_context *context, const nib_layer *layer, const nib_part *part,
                      nib_axes axes, struct selection *selection) {
    REQUIRE_CONTEXT(context);
    TRY(nib_require_host(context));
    REQUIRE(context, layer, "layer is null");
    REQUIRE(context, (unsigned)axes <= NIB_AXES_TRANSPOSED, "unknown axes %d", (int)axes);
    *selection = (struct selection){.layer = layer};
    if (layer->fault) return FAIL(context, layer_of(layer)->status, "%s", layer->fault);
    if (axes == NIB_AXES_UNKNOWN || layer_of(layer)->quantized) axes = layer->axes;
    selection->transposed = axes == NIB_AXES_TRANSPOSED;
    selection->band_bytes = smaller((int64_t)context->threads * BAND_BYTES_EACH, MOST_BAND_BYTES);
    bool swapped = selection->transposed != (layer->axes == NIB_AXES_TRANSPOSED);
    selection->rows = swapped ? layer->columns : layer->rows;
    selection->columns = swapped ? layer->rows : layer->columns;
    return resolve_part(context, part, layer->experts, selection->rows, selection->columns,
                        &selection->part);
}

struct selection nib_narrow(const struct selection *selection, int64_t expert, nib_range rows) {
    struct selection piece = *selection;
    if (selection->layer->members) {
        piece.layer = selection->layer->members[expert];
        expert = 0;
    }
    piece.part.experts = (nib_range){expert, expert + 1};
    piece.part.rows = rows;
    return piece;
}

nib_range nib_next_band(const struct selection *selection, int64_t begin) {
    const nib_layer *layer = selection->layer;
    int64_t weights = larger(layer->experts, 1) * layer->rows * layer->columns;
    int64_t row_bytes =
        divide_up(length_of(selection->part.columns) * divide_up(8 * layer->bytes, weights), 8);
    int64_t end = round_up(begin + divide_up(selection->band_bytes, row_bytes), BLOCK_ROWS);
    return (nib_range){begin, smaller(end, selection->part.rows.end)};
}
