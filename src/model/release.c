// Takes what has been read out of resident memory, so that reading a model does not fill it.
#include "container/mapping.h"
#include "model/layer.h"
#include "runtime/numbers.h"

void nib_tensor_release(const nib_tensor *tensor) {
    if (tensor) nib_release_pages(tensor->data, (size_t)tensor->bytes);
}

void nib_layer_release(const nib_layer *layer) {
    if (!layer) return;
    for (int role = 0; role < NIB_ROLES; role++) nib_tensor_release(layer->tensors[role]);
    for (int64_t expert = 0; layer->members && expert < layer->experts; expert++)
        nib_layer_release(layer->members[expert]);
}

// Releases the share of a tensor that lies between two fractions of `whole`.
static void release_share(const nib_tensor *tensor, int64_t begin, int64_t end, int64_t whole) {
    int64_t each = tensor->bytes / whole;
    nib_release_pages((const char *)tensor->data + begin * each, (size_t)((end - begin) * each));
}

void nib_release_expert(const nib_layer *layer, int64_t expert) {
    if (layer->members) nib_layer_release(layer->members[expert]);
    for (int role = 0; role < NIB_ROLES; role++)
        if (layer->tensors[role])
            release_share(layer->tensors[role], expert, expert + 1, larger(layer->experts, 1));
}

void nib_release_part(const nib_layer *layer, const nib_part *part) {
    int64_t expert = layer->members ? 0 : part->experts.begin;
    if (layer->members) layer = layer->members[part->experts.begin];
    int64_t first = expert * layer->rows, rows = larger(layer->experts, 1) * layer->rows;
    if (part->rows.end == layer->rows)
        nib_release_expert(layer, expert);
    else if (layer->axes != NIB_AXES_TRANSPOSED && !has_outputs_last(layer->convention) &&
             !layer_of(layer)->dialect.transposed)
        for (int role = 0; role <= NIB_ZEROS; role++)
            if (layer->tensors[role])
                release_share(layer->tensors[role], first + part->rows.begin,
                              first + part->rows.end, rows);
}
