// Tells which axis of a stored matrix holds the inputs. A file does not say, and for a square
// matrix neither does the shape.
#include "model/layer.h"
#include "runtime/numbers.h"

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

bool nib_is_stored_transposed(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    if (!layer->experts) return nib_is_conv1d(checkpoint, layer);
    return is_among(layer->name, "*.experts.*_proj") &&
           (same(layer->convention, "gpt-oss") || is_model(checkpoint, "gpt_oss llama4*"));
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

static nib_axes by_bias(const nib_layer *layer) {
    const nib_tensor *bias = layer->extras[NIB_BIAS];
    // A convolution has three axes and a bias too, but that bias has one.
    if (!bias || bias->rank != (layer->experts ? 2 : 1)) return NIB_AXES_UNKNOWN;
    return by_length(layer, bias->shape[bias->rank - 1]);
}

static nib_axes axes_of_module(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    if (!ends_with(layer->tensors[NIB_CODES]->name, ".weight")) return NIB_AXES_UNKNOWN;
    if (!nib_may_be_conv1d(layer))
        return checkpoint->config.model_type ? NIB_AXES_STANDARD : NIB_AXES_UNKNOWN;
    if (is_model(checkpoint, CONV1D_MODELS)) return NIB_AXES_TRANSPOSED;
    if (is_model(checkpoint, LINEAR_MODELS)) return NIB_AXES_STANDARD;
    const nib_layer *oblong = nib_sibling(checkpoint, layer, "c_attn");
    return oblong && !layer_of(oblong)->quantized ? by_bias(oblong) : NIB_AXES_UNKNOWN;
}

static nib_axes axes_of_pair(const nib_layer *first, const nib_layer *second) {
    if (!first || !second || !first->experts || !second->experts) return NIB_AXES_UNKNOWN;
    if (first->rows == 2 * second->columns && first->columns == second->rows)
        return NIB_AXES_STANDARD;
    return first->columns == 2 * second->rows && first->rows == second->columns
               ? NIB_AXES_TRANSPOSED
               : NIB_AXES_UNKNOWN;
}

// Whether the settings leave room for experts with this inner size.
static bool may_be_inner(json_object *model, int64_t length) {
    static const char *const KEYS[] = {"moe_intermediate_size",  "expert_intermediate_size",
                                       "expert_ffn_hidden_size", "moe_ffn_hidden_size",
                                       "intermediate_size",      "ffn_hidden_size"};
    bool is_stated = false;
    for (size_t i = 0; i < COUNT(KEYS); i++) {
        json_object *size = nib_member(model, KEYS[i]);
        if (!json_object_is_type(size, json_type_int)) continue;
        if (json_object_get_int64(size) == length) return true;
        is_stated = true;
    }
    return !is_stated;
}

// The axes that put the experts' outer width along the rows. The other axis, which holds `parts` of
// the inner size, must agree too: another tower's inner size may be this one's width.
static nib_axes by_width(const struct settings *settings, const nib_layer *layer, int64_t parts) {
    json_object *text = nib_member(settings->model, "text_config");
    json_object *model = text ? text : settings->model;
    json_object *latent = nib_member(model, "moe_latent_size");
    nib_axes axes =
        by_length(layer, json_object_get_int64(latent ? latent : nib_member(model, "hidden_size")));
    int64_t other = axes == NIB_AXES_STANDARD ? layer->columns : layer->rows;
    return may_be_inner(model, other / parts) ? axes : NIB_AXES_UNKNOWN;
}

static nib_axes axes_of_stack(const struct settings *settings, const nib_layer *layer) {
    const char *name = last_part(layer->name, '.');
    for (size_t i = 0; i < COUNT(PAIRS); i++) {
        if (strcmp(name, PAIRS[i][0]) != 0 && strcmp(name, PAIRS[i][1]) != 0) continue;
        nib_axes axes = axes_of_pair(nib_sibling(settings->checkpoint, layer, PAIRS[i][0]),
                                     nib_sibling(settings->checkpoint, layer, PAIRS[i][1]));
        if (axes != NIB_AXES_UNKNOWN) return axes;
    }
    if (same(name, "down_proj")) return by_width(settings, layer, 1);
    if (same(name, "gate_up_proj")) return opposite(by_width(settings, layer, 2));
    return is_among(name, "gate_proj up_proj") ? opposite(by_width(settings, layer, 1))
                                               : NIB_AXES_UNKNOWN;
}

static nib_axes axes_of(const struct settings *settings, const nib_layer *layer) {
    nib_axes told = by_bias(layer);
    if (told != NIB_AXES_UNKNOWN) return told;
    return layer->experts ? axes_of_stack(settings, layer)
                          : axes_of_module(settings->checkpoint, layer);
}

// Its `axes` say which ways its tensors fit the format.
static nib_status settle_quantized(const struct settings *settings, struct layer *layer) {
    nib_layer *public = &layer->public;
    nib_axes told = axes_of(settings, public);
    if (public->axes == NIB_AXES_UNKNOWN) {
        bool usually = layer->is_parameter && (settings->transposes_stacks ||
                                               is_model(settings->checkpoint, "gpt_oss llama4*"));
        public->axes = told != NIB_AXES_UNKNOWN ? told
                       : usually                ? NIB_AXES_TRANSPOSED
                                                : NIB_AXES_STANDARD;
    }
    if (told != opposite(public->axes)) return NIB_OK;
    (void)FAIL(settings->context, NIB_UNSUPPORTED,
               "its experts are stored %s, so their blocks run along the outputs, as in no format "
               "that nibblas runs",
               told == NIB_AXES_TRANSPOSED ? "transposed" : "unlike their scales");
    return nib_refuse_layer(settings, layer);
}

nib_status nib_find_axes(const struct settings *settings) {
    const struct catalog *layers = &settings->checkpoint->layers;
    for (size_t i = 0; i < layers->count; i++) {
        struct layer *layer = layers->items[i];
        if (!layer->quantized)
            layer->public.axes = axes_of(settings, &layer->public);
        else if (layer->public.experts)
            TRY(settle_quantized(settings, layer));
    }
    // Only now, since a layer is judged by its sibling's stored shape too.
    for (size_t i = 0; i < layers->count; i++) {
        struct layer *layer = layers->items[i];
        if (layer->public.axes != NIB_AXES_TRANSPOSED) continue;
        int64_t inputs = layer->public.rows;
        layer->public.rows = layer->public.columns;
        layer->public.columns = inputs;
        layer->dialect.transposed = layer->quantized;
        if (layer->quantized) layer->public.axes = NIB_AXES_STANDARD;
    }
    return NIB_OK;
}
