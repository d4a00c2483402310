#include "model.h"

#include "matrix.h"
#include "output.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

static bool is_quantized(const nib_layer *layer) { return strcmp(layer->convention, "float") != 0; }

// Whether it holds a quantized layer's codes, or is a module's weight of two or more axes.
static bool is_weight(const nib_tensor *tensor) {
    const nib_layer *layer = tensor->layer;
    if (layer && is_quantized(layer)) return layer->tensors[NIB_CODES] == tensor;
    return tensor->rank >= 2 && fnmatch("*.weight", tensor->name, 0) == 0;
}

static const char *why_skipped(const nib_tensor *weight) {
    const nib_layer *layer = weight->layer;
    if (layer && layer->role == NIB_LAYER_EMBEDDING) return "an embedding";
    if (layer ? layer->experts > 0 : weight->rank != 2) return "not a matrix";
    if (layer) return layer->fault ? "in a type that nibblas leaves to llama.cpp" : NULL;
    return weight->elements ? "not F32, F16 or BF16" : "empty";
}

static int by_shape(const void *left, const void *right) {
    const nib_layer *a = *(const nib_layer *const *)left, *b = *(const nib_layer *const *)right;
    if (a->rows != b->rows) return a->rows < b->rows ? -1 : 1;
    if (a->columns != b->columns) return a->columns < b->columns ? -1 : 1;
    int order = is_quantized(a) && is_quantized(b) ? strcmp(a->format, b->format)
                                                   : is_quantized(a) - is_quantized(b);
    return order ? order : strcmp(a->name, b->name);
}

struct model open_model(nib_context *context, const char *path) {
    struct model model = {0};
    if (nib_checkpoint_open(context, path, &model.checkpoint) != NIB_OK)
        DIE(EXIT_TROUBLE, "%s", nib_last_error(context));
    size_t tensors = nib_checkpoint_tensor_count(model.checkpoint);
    model.layers = (const nib_layer **)allocate(1, (int64_t)tensors, sizeof(void *));
    model.skipped = allocate(1, (int64_t)tensors, sizeof *model.skipped);

    for (size_t i = 0; i < tensors; i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(model.checkpoint, i);
        if (!is_weight(tensor)) continue;
        const char *reason = why_skipped(tensor);
        if (reason)
            model.skipped[model.skipped_count++] = (struct skipped){tensor->name, reason};
        else
            model.layers[model.layer_count++] = tensor->layer;
    }
    if (model.layer_count == 0)
        DIE(EXIT_TROUBLE,
            "%s: no linear layer in F32, F16 or BF16, or in one of nibblas's formats, among its %s",
            path, counted((int64_t)tensors, "tensor").text);
    qsort((void *)model.layers, model.layer_count, sizeof(void *), by_shape);
    for (size_t i = 0; i < model.layer_count; i++)
        if (is_quantized(model.layers[i])) model.format = model.layers[i]->format;
    return model;
}

const char *own_format(const struct model *model, const nib_layer *layer) {
    return is_quantized(layer) ? layer->format : model->format;
}

nib_matrix weights_of(nib_context *context, const nib_layer *layer) {
    nib_matrix stored = {.dtype = NIB_BF16};
    if (!is_quantized(layer))
        must(context, nib_tensor_matrix(context, layer->tensors[NIB_CODES], &stored));
    nib_matrix weights = new_matrix(stored.dtype, layer->rows, layer->columns);
    must(context, nib_layer_expand(context, layer, NULL, &weights));
    return weights;
}

void close_model(const struct model *model) {
    free((void *)model->layers);
    free(model->skipped);
    nib_checkpoint_close(model->checkpoint);
}
