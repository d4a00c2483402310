// Packs layers a band of outputs at a time, so that the weight is the only large allocation.
#include "model/quantizer.h"
#include "runtime/numbers.h"

// One of the layers that make up the weight.
struct input {
    struct selection selection;
    struct buffer first_rows; // holds the g_idx that the weight is created with
};

struct packing {
    nib_context *context;
    nib_layers_options options;
    size_t count;
    struct input *inputs;
    nib_quantized *shapes;
    struct quantizer quantizer;
    largest_bits largest; // under the scale of the expert in hand
    struct band band;
    struct buffer buffer;
    nib_weight *weight;
};

static bool is_quantizing(const struct packing *packing, const nib_layer *layer) {
    return packing->options.format && !layer_of(layer)->quantized;
}

// Finds the shape that an input will have, with its act-order, from its first row.
static nib_status plan_input(struct packing *packing, struct input *input, nib_quantized *shape) {
    const nib_layer *layer = input->selection.layer;
    const nib_part *part = &input->selection.part;
    if (is_quantizing(packing, layer)) {
        *shape = (nib_quantized){.format = packing->options.format,
                                 .experts = length_of(part->experts),
                                 .columns = length_of(part->columns),
                                 .column_origin = part->columns.begin,
                                 .scale_dtype = float_dtype(layer)};
    } else {
        struct selection first = input->selection;
        first.part.rows.end = first.part.rows.begin + 1;
        TRY(nib_read_selection(packing->context, &first, &input->first_rows, shape));
        input->selection.act_order = shape->g_idx != NULL;
    }
    shape->rows = length_of(part->rows);
    return NIB_OK;
}

// A piece may be cut inside blocks. The result lasts until the next call.
static nib_status quantize_piece(struct packing *packing, const struct selection *piece,
                                 nib_quantized *quantized) {
    const nib_format *format = &packing->quantizer.format;
    struct selection window = *piece;
    window.part.rows = whole_blocks(piece->part.rows, larger(format->block_rows, 1), piece->rows);
    window.part.columns = whole_blocks(piece->part.columns, format->block_columns, piece->columns);
    TRY(nib_quantize_band(packing->context, &packing->quantizer, &window, packing->largest,
                          &packing->band));
    nib_quantized whole = packing->band.quantized;
    whole.row_origin = window.part.rows.begin;
    whole.column_origin = window.part.columns.begin;
    return nib_shard(packing->context, &whole, within(piece->part.rows, window.part.rows),
                     within(piece->part.columns, window.part.columns), quantized);
}

static nib_status fill_expert(struct packing *packing, const struct selection *selection,
                              int64_t expert, int64_t first_row) {
    const nib_part *part = &selection->part;
    bool quantizing = is_quantizing(packing, selection->layer);
    for (int64_t row = part->rows.begin; row < part->rows.end;) {
        nib_range band = nib_next_band(selection, row);
        struct selection piece = nib_narrow(selection, expert, band);
        nib_quantized quantized;
        if (quantizing && row == part->rows.begin)
            TRY(nib_scan_expert(packing->context, &packing->quantizer, &piece, &packing->largest));
        TRY(quantizing
                ? quantize_piece(packing, &piece, &quantized)
                : nib_read_selection(packing->context, &piece, &packing->buffer, &quantized));
        TRY(nib_weight_fill(packing->context, packing->weight, &quantized,
                            expert - part->experts.begin, first_row + row - part->rows.begin));
        row = band.end;
        if (!piece.transposed) nib_release_part(piece.layer, &piece.part);
    }
    nib_release_expert(selection->layer, expert);
    return NIB_OK;
}

static nib_status pack(struct packing *packing, const nib_layer *const *layers) {
    nib_context *context = packing->context;
    const nib_layers_options *options = &packing->options;
    for (size_t i = 0; i < packing->count; i++) {
        struct input *input = &packing->inputs[i];
        TRY(nib_select(context, layers[i], options->parts ? &options->parts[i] : NULL,
                       options->axes, &input->selection));
        TRY(plan_input(packing, input, &packing->shapes[i]));
    }
    TRY(nib_blame_on(context, layers[0]->name,
                     nib_weight_create(context, packing->shapes, packing->count, options->pack,
                                       &packing->weight)));

    int64_t first_row = 0;
    for (size_t i = 0; i < packing->count; first_row += packing->shapes[i++].rows) {
        const struct selection *selection = &packing->inputs[i].selection;
        for (int64_t expert = selection->part.experts.begin; expert < selection->part.experts.end;
             expert++)
            TRY(fill_expert(packing, selection, expert, first_row));
    }
    return NIB_OK;
}

nib_status nib_layers_pack(nib_context *context, const nib_layer *const *layers, size_t count,
                           const nib_layers_options *options, nib_weight **weight) {
    if (weight) *weight = NULL;
    REQUIRE_CONTEXT(context);
    TRY(nib_require_host(context));
    REQUIRE(context, layers && weight, "%s is null", layers ? "weight" : "layers");
    REQUIRE(context, count > 0 && count <= INT32_MAX,
            "count is %zu; a weight needs at least one layer", count);
    struct packing packing = {.context = context, .count = count};
    TRY(nib_read_layers_options(context, options, &packing.options));
    packing.quantizer =
        (struct quantizer){packing.options.format, .rounding = packing.options.rounding};
    if (packing.options.format)
        TRY(nib_format_describe(context, packing.options.format, &packing.quantizer.format));

    struct buffer lists = {0};
    TRY(nib_grow(context, &lists, count * (sizeof *packing.inputs + sizeof *packing.shapes)));
    packing.inputs = memset(lists.memory, 0, lists.bytes);
    packing.shapes = (nib_quantized *)(packing.inputs + count);
    nib_status status = pack(&packing, layers);

    for (size_t i = 0; i < count; i++) nib_drop(context, &packing.inputs[i].first_rows);
    nib_drop(context, &lists);
    nib_drop(context, &packing.buffer);
    nib_drop_band(context, &packing.band);
    if (status == NIB_OK)
        *weight = packing.weight;
    else
        nib_weight_destroy(packing.weight);
    return status;
}
