// Expands a part of any layer to floats, a band at a time.
#include "model/read.h"

#include <string.h>

nib_status nib_convert_matrix(nib_context *context, const nib_matrix *from, const nib_matrix *to) {
    if (from->dtype == NIB_F32 && to->dtype == NIB_F32) {
        for (int64_t row = 0; row < from->rows; row++)
            memcpy(matrix_at(to, row, 0), matrix_at(from, row, 0),
                   (size_t)from->columns * sizeof(float));
        return NIB_OK;
    }
    // A matrix of 16-bit floats is also a quantized weight.
    const nib_matrix *narrow = from->dtype == NIB_F32 ? to : from;
    nib_quantized view = {.format = narrow->dtype == NIB_F16 ? "f16" : "bf16",
                          .rows = narrow->rows,
                          .columns = narrow->columns,
                          .codes = {narrow->data, narrow->stride * dtype_bytes(narrow->dtype), 0}};
    return narrow == to ? nib_quantize(context, from, &view, NULL)
                        : nib_dequantize(context, &view, to);
}

static nib_status expand_piece(nib_context *context, const struct selection *piece,
                               struct buffer *buffer, const nib_matrix *weights) {
    if (layer_of(piece->layer)->quantized) {
        nib_quantized quantized;
        TRY(nib_read_selection(context, piece, buffer, &quantized));
        return nib_dequantize(context, &quantized, weights);
    }
    nib_matrix floats;
    TRY(nib_view_floats(context, piece, buffer, &floats));
    return nib_convert_matrix(context, &floats, weights);
}

static nib_status expand(nib_context *context, const struct selection *selection,
                         struct buffer *buffer, nib_matrix weights) {
    const nib_part *part = &selection->part;
    int64_t done = 0;
    for (int64_t expert = part->experts.begin; expert < part->experts.end; expert++)
        for (int64_t row = part->rows.begin; row < part->rows.end;) {
            nib_range band = nib_next_band(selection, row);
            struct selection piece = nib_narrow(selection, expert, band);
            nib_matrix target = rows_of(weights, done, length_of(band));
            TRY(expand_piece(context, &piece, buffer, &target));
            done += length_of(band);
            row = band.end;
        }
    return NIB_OK;
}

nib_status nib_layer_expand(nib_context *context, const nib_layer *layer, const nib_part *part,
                            const nib_matrix *weights) {
    struct selection selection;
    TRY(nib_select(context, layer, part, NIB_AXES_UNKNOWN, &selection));
    REQUIRE(context, weights && weights->data, "%s is null", weights ? "weights.data" : "weights");
    REQUIRE(context, (unsigned)weights->dtype <= NIB_BF16, "weights has the unknown dtype %d",
            (int)weights->dtype);
    int64_t rows = length_of(selection.part.experts) * length_of(selection.part.rows),
            columns = length_of(selection.part.columns);
    REQUIRE(context, weights->rows == rows && weights->columns == columns,
            "weights is %" PRId64 " x %" PRId64 ", but the part is %" PRId64 " x %" PRId64,
            weights->rows, weights->columns, rows, columns);
    nib_matrix target = *weights;
    if (!target.stride) target.stride = columns;
    REQUIRE(context, target.stride >= columns && target.stride <= INT64_MAX / 4 / rows,
            "weights has the stride %" PRId64 " for %" PRId64 " columns", target.stride, columns);

    struct buffer buffer = {0};
    nib_status status = expand(context, &selection, &buffer, target);
    nib_drop(context, &buffer);
    return status;
}
