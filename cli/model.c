// A linear layer is a quantized matrix, or a float one named "*.weight", that is not an embedding.
// Most float ones are stored as [outputs, inputs], but GPT-2's Conv1D is the other way round. Names
// do not tell the two apart, since other models use the same ones. Biases do: a Conv1D always has
// one, as long as its outputs.
#include "model.h"

#include "matrix.h"
#include "output.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

static const char *const EMBEDDINGS[] = {"*embed*",     "*emb.weight",    "*wte.weight",
                                         "*wpe.weight", "*shared.weight", "*attention_bias.weight"};

// The axes of a weight that may be its outputs, as a set.
enum { FIRST_AXIS = 1, SECOND_AXIS = 2, EITHER_AXIS = 3 };

static bool is_quantized(const nib_tensor *tensor) {
    return tensor->layer && tensor->layer->tensors[NIB_CODES] == tensor &&
           strcmp(tensor->layer->convention, "float") != 0;
}

static bool is_weight(const nib_tensor *tensor) {
    return is_quantized(tensor) || (tensor->rank >= 2 && fnmatch("*.weight", tensor->name, 0) == 0);
}

static const nib_tensor *bias_of(const nib_checkpoint *checkpoint, const nib_tensor *weight) {
    size_t size = strlen(weight->name) + 1;
    char *name = allocate(1, (int64_t)size, 1);
    (void)snprintf(name, size, "%.*sbias", (int)(size - sizeof "weight"), weight->name);
    const nib_tensor *bias = nib_checkpoint_tensor(checkpoint, name);
    free(name);
    return bias;
}

static int output_axes(const nib_tensor *weight, const nib_tensor *bias) {
    if (!bias) return FIRST_AXIS;
    return (bias->elements == weight->shape[0] ? FIRST_AXIS : 0) |
           (bias->elements == weight->shape[1] ? SECOND_AXIS : 0);
}

// What the layers whose bias fits one axis alone say about those where it fits both.
static int usual_output_axes(const nib_checkpoint *checkpoint) {
    int seen = 0;
    for (size_t i = 0; i < nib_checkpoint_tensor_count(checkpoint); i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(checkpoint, i);
        if (!is_weight(tensor) || tensor->rank != 2 || is_quantized(tensor)) continue;
        const nib_tensor *bias = bias_of(checkpoint, tensor);
        if (bias && output_axes(tensor, bias) != EITHER_AXIS) seen |= output_axes(tensor, bias);
    }
    return seen ? seen : FIRST_AXIS;
}

// Fills `layer`, or returns why the weight is not a linear layer.
static const char *read_layer(nib_context *context, const nib_checkpoint *checkpoint,
                              const nib_tensor *weight, int usual_axes, struct linear *layer) {
    for (size_t i = 0; i < COUNT(EMBEDDINGS); i++)
        if (fnmatch(EMBEDDINGS[i], weight->name, 0) == 0) return "an embedding";
    if (is_quantized(weight) && !weight->layer->experts) {
        *layer = (struct linear){weight->name, .quantized = weight->layer,
                                 .outputs = weight->layer->rows, .inputs = weight->layer->columns};
        return NULL;
    }
    if (weight->rank != 2) return "not a matrix";
    if (weight->elements == 0) return "empty";
    if (nib_tensor_matrix(context, weight, &layer->stored) != NIB_OK) return "not F32, F16 or BF16";

    int axes = output_axes(weight, bias_of(checkpoint, weight));
    if (axes == EITHER_AXIS) axes = usual_axes;
    if (axes != FIRST_AXIS && axes != SECOND_AXIS) return "unclear which axis is the outputs";
    layer->name = weight->name;
    layer->is_transposed = axes == SECOND_AXIS;
    layer->outputs = weight->shape[layer->is_transposed];
    layer->inputs = weight->shape[!layer->is_transposed];
    return NULL;
}

static int by_shape(const void *left, const void *right) {
    const struct linear *a = left;
    const struct linear *b = right;
    if (a->outputs != b->outputs) return a->outputs < b->outputs ? -1 : 1;
    if (a->inputs != b->inputs) return a->inputs < b->inputs ? -1 : 1;
    return strcmp(a->name, b->name);
}

struct model open_model(nib_context *context, const char *path) {
    struct model model = {0};
    if (nib_checkpoint_open(context, path, &model.checkpoint) != NIB_OK)
        DIE(EXIT_TROUBLE, "%s", nib_last_error(context));
    size_t tensors = nib_checkpoint_tensor_count(model.checkpoint);
    model.layers = allocate(1, (int64_t)tensors, sizeof *model.layers);
    model.skipped = allocate(1, (int64_t)tensors, sizeof *model.skipped);

    int usual_axes = usual_output_axes(model.checkpoint);
    for (size_t i = 0; i < tensors; i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(model.checkpoint, i);
        if (!is_weight(tensor)) continue;
        const char *reason = read_layer(context, model.checkpoint, tensor, usual_axes,
                                        &model.layers[model.layer_count]);
        if (reason)
            model.skipped[model.skipped_count++] = (struct skipped){tensor->name, reason};
        else
            model.layer_count++;
    }
    if (model.layer_count == 0)
        DIE(EXIT_TROUBLE, "%s: no linear layer in F32, F16 or BF16 among its %s", path,
            counted((int64_t)tensors, "tensor").text);
    qsort(model.layers, model.layer_count, sizeof *model.layers, by_shape);
    for (size_t i = 0; i < model.layer_count; i++)
        if (model.layers[i].quantized) model.format = model.layers[i].quantized->format;
    return model;
}

nib_matrix weights_of(nib_context *context, const struct linear *layer) {
    if (!layer->quantized) return layer->is_transposed ? transposed(&layer->stored) : layer->stored;
    nib_matrix weights = new_matrix(NIB_BF16, layer->outputs, layer->inputs);
    must(context, nib_layer_expand(context, layer->quantized, NULL, &weights));
    return weights;
}

void close_model(const struct model *model) {
    free(model->layers);
    free(model->skipped);
    nib_checkpoint_close(model->checkpoint);
}
