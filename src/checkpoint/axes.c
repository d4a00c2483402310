// Tells which axis of a stored matrix holds the inputs. A file does not say, and for a square
// matrix neither does the shape.
#include "checkpoint/layer.h"

#include <string.h>

// Modules with these names are Conv1D, which stores [K, N], in GPT-2 and its descendants.
static const char CONV1D_NAMES[] = "c_attn q_attn c_proj c_fc c_fc2";
static const char CONV1D_MODELS[] = "gpt2 gpt-sw3 openai-gpt imagegpt decision_transformer clvp";
static const char LINEAR_MODELS[] = "gpt_bigcode gpt_neo starcoder2 qwen exaone";

// The two products of stacked experts: [2I, H] and then [H, I].
static const char *const PAIRS[][2] = {{"gate_up_proj", "down_proj"},
                                       {"input_linear", "output_linear"}};

bool nib_may_be_conv1d(const nib_layer *layer) {
    return is_among(last_part(layer->name, '.'), CONV1D_NAMES);
}

bool nib_is_conv1d(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    return nib_may_be_conv1d(layer) && is_model(checkpoint, CONV1D_MODELS);
}

// The layer's rows and columns are still those of its tensor.
static nib_axes by_length(const nib_layer *layer, int64_t outputs) {
    if (layer->rows == layer->columns) return NIB_AXES_UNKNOWN;
    return layer->rows == outputs      ? NIB_AXES_STANDARD
           : layer->columns == outputs ? NIB_AXES_TRANSPOSED
                                       : NIB_AXES_UNKNOWN;
}

static nib_axes opposite(nib_axes axes) {
    return axes == NIB_AXES_UNKNOWN    ? axes
           : axes == NIB_AXES_STANDARD ? NIB_AXES_TRANSPOSED
                                       : NIB_AXES_STANDARD;
}

static nib_axes axes_of_module(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    if (!checkpoint->config.model_type || !ends_with(layer->tensors[NIB_CODES]->name, ".weight"))
        return NIB_AXES_UNKNOWN;
    if (nib_is_conv1d(checkpoint, layer)) return NIB_AXES_TRANSPOSED;
    bool is_linear = !nib_may_be_conv1d(layer) || is_model(checkpoint, LINEAR_MODELS);
    return is_linear ? NIB_AXES_STANDARD : NIB_AXES_UNKNOWN;
}

static nib_axes axes_of_pair(const nib_layer *first, const nib_layer *second) {
    if (!first || !second || !first->experts || !second->experts) return NIB_AXES_UNKNOWN;
    if (first->rows == 2 * second->columns && first->columns == second->rows)
        return NIB_AXES_STANDARD;
    return first->columns == 2 * second->rows && first->rows == second->columns
               ? NIB_AXES_TRANSPOSED
               : NIB_AXES_UNKNOWN;
}

static nib_axes axes_of_stack(const struct settings *settings, const nib_layer *layer) {
    const char *name = last_part(layer->name, '.');
    for (size_t i = 0; i < sizeof PAIRS / sizeof *PAIRS; i++) {
        if (strcmp(name, PAIRS[i][0]) != 0 && strcmp(name, PAIRS[i][1]) != 0) continue;
        nib_axes axes = axes_of_pair(nib_sibling(settings->checkpoint, layer, PAIRS[i][0]),
                                     nib_sibling(settings->checkpoint, layer, PAIRS[i][1]));
        if (axes != NIB_AXES_UNKNOWN) return axes;
    }
    json_object *text = nib_member(settings->model, "text_config");
    int64_t hidden =
        json_object_get_int64(nib_member(text ? text : settings->model, "hidden_size"));
    if (strcmp(name, "down_proj") == 0) return by_length(layer, hidden);
    bool first = nib_find_choice("gate_up_proj, gate_proj, up_proj", name) >= 0;
    return first ? opposite(by_length(layer, hidden)) : NIB_AXES_UNKNOWN;
}

static nib_axes axes_of(const struct settings *settings, const nib_layer *layer) {
    const nib_tensor *bias = layer->extras[NIB_BIAS];
    nib_axes axes = layer->experts ? axes_of_stack(settings, layer)
                                   : axes_of_module(settings->checkpoint, layer);
    // A convolution has three axes and a bias too, but that bias has one.
    if (!bias || bias->rank != (layer->experts ? 2 : 1)) return axes;
    nib_axes told = by_length(layer, bias->shape[bias->rank - 1]);
    return told != NIB_AXES_UNKNOWN ? told : axes;
}

nib_status nib_find_axes(const struct settings *settings) {
    const struct catalog *layers = &settings->checkpoint->layers;
    for (size_t i = 0; i < layers->count; i++) {
        struct layer *layer = layers->items[i];
        if (!layer->quantized)
            layer->public.axes = axes_of(settings, &layer->public);
        else if (layer->public.experts &&
                 axes_of_stack(settings, &layer->public) == NIB_AXES_TRANSPOSED)
            TRY(nib_fault(
                settings, layer, NIB_UNSUPPORTED,
                "its quantized experts are stored transposed, which nibblas does not read"));
    }
    // Only now, since a layer is judged by its sibling's stored shape too.
    for (size_t i = 0; i < layers->count; i++) {
        nib_layer *layer = layers->items[i];
        if (layer->axes != NIB_AXES_TRANSPOSED) continue;
        int64_t inputs = layer->rows;
        layer->rows = layer->columns;
        layer->columns = inputs;
    }
    return NIB_OK;
}
