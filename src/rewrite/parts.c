#include "rewrite/parts.h"

#include "format/format.h"

nib_status nib_read_part(struct worker *worker, const nib_layer *layer, const nib_part *part,
                         nib_quantized *quantized) {
    size_t bytes = 0;
    TRY(nib_layer_read_size(worker->context, layer, part, &bytes));
    void *memory = nib_worker_take(worker, (int64_t)bytes);
    NEED(memory);
    return nib_layer_read(worker->context, layer, part, memory, bytes, quantized);
}

nib_status nib_part_floats(struct worker *worker, const nib_layer *layer, const nib_part *part,
                           nib_dtype dtype, nib_matrix *floats) {
    int64_t columns = part->columns.end ? part->columns.end - part->columns.begin : layer->columns;
    int64_t row_bytes = columns * dtype_bytes(dtype);
    *floats = (nib_matrix){NULL, dtype, part->rows.end - part->rows.begin, columns, columns};
    if (same(layer->convention, "float") && float_dtype(layer) == dtype && !layer->members &&
        layer->axes != NIB_AXES_TRANSPOSED && columns == layer->columns) {
        int64_t row = part->experts.begin * layer->rows + part->rows.begin;
        floats->data = (char *)layer->tensors[NIB_CODES]->data + row * row_bytes;
        return NIB_OK;
    }
    NEED(floats->data = nib_worker_take(worker, floats->rows * row_bytes));
    return nib_layer_expand(worker->context, layer, part, floats);
}
