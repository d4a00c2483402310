// Gathers tensors into layers, by the endings of their names.
#include "conventions/dtypes.h"
#include "model/bitsandbytes.h"
#include "runtime/numbers.h"

#include <string.h>

static const struct {
    const char *ending, *layer_ending; // the layer's name has the second in place of the first
    nib_extra extra;
} EXTRAS[] = {
    {".bias", "", NIB_BIAS},
    {"_bias", "", NIB_BIAS},
    {"_bias", "_weight", NIB_BIAS},
    {".input_scale", "", NIB_INPUT_SCALE},
    {".activation_scale", "", NIB_INPUT_SCALE},
    {".qscale_act", "", NIB_INPUT_SCALE},
    {".input_scale_2", "", NIB_INPUT_SCALE},
    {"_input_scale", "", NIB_INPUT_SCALE},
    {"_activation_scale", "", NIB_INPUT_SCALE},
    {".input_global_scale", "", NIB_INPUT_GLOBAL_SCALE},
    {"_input_global_scale", "", NIB_INPUT_GLOBAL_SCALE},
    {"_input_zero_point", "", NIB_INPUT_ZERO_POINT},
    {".input_zero_point", "", NIB_INPUT_ZERO_POINT},
    {".output_scale", "", NIB_OUTPUT_SCALE},
    {".output_zero_point", "", NIB_OUTPUT_ZERO_POINT},
    {".k_scale", "", NIB_K_SCALE},
    {".k_scale", ".k_proj", NIB_K_SCALE},
    {".k_scale", ".qkv_proj", NIB_K_SCALE},
    {".v_scale", "", NIB_V_SCALE},
    {".v_scale", ".v_proj", NIB_V_SCALE},
    {".v_scale", ".qkv_proj", NIB_V_SCALE},
};

// What else a quantized module may hold without changing its product.
static const char HARMLESS[] =
    "k_bias, v_bias, q_scale, kv_scale, input_scale_ub, output_global_scale, "
    "e_score_correction_bias";

struct gathering {
    const struct settings *settings;
    const struct traits *traits; // of the checkpoint's convention
    nib_tensor *tensor;
    char name[NAME_ROOM]; // of the layer last looked for
};

// Looks for the layer whose name is the tensor's, with one ending in place of another.
static struct layer *find_layer(struct gathering *at, const char *ending,
                                const char *layer_ending) {
    size_t length = strlen(at->tensor->name) - strlen(ending);
    memcpy(at->name, at->tensor->name, length);
    memcpy(at->name + length, layer_ending, strlen(layer_ending) + 1);
    return layer_of(nib_checkpoint_layer(at->settings->checkpoint, at->name));
}

static bool has_scale(const struct gathering *at) {
    char name[NAME_ROOM];
    (void)snprintf(name, sizeof name, "%s_scale", at->tensor->name);
    if (nib_checkpoint_tensor(at->settings->checkpoint, name)) return true;
    (void)snprintf(name, sizeof name, "%s_weight_scale", at->tensor->name);
    return nib_checkpoint_tensor(at->settings->checkpoint, name) != NULL;
}

static bool proves_quantized(const struct gathering *at, const struct suffix *suffix,
                             const struct traits *owner) {
    const nib_tensor *tensor = at->tensor;
    if (suffix->proof == PROOF_ANYWHERE) return true;
    // AWQ divides an activation's output by a vector of "scales".
    if (same(suffix->text, ".scales") && tensor->rank == 1) return false;
    if (suffix->proof == PROOF_HERE && owner == at->traits) return true;
    if (suffix->role != NIB_CODES || tensor->rank < 2) return false;
    bool small_float =
        tensor->dtype[0] == 'F' && tensor->bits <= 8 && strcmp(tensor->dtype, "F8_E8M0") != 0;
    return small_float || (nib_find_choice("U8, I8, U32, I32", tensor->dtype) >= 0 &&
                           (*suffix->text || has_scale(at)));
}

static nib_status start_bitsandbytes(struct gathering *at) {
    return nib_start_bitsandbytes(at->settings, at->tensor);
}

static nib_status start_quantized(struct gathering *at) {
    const struct traits *owner = at->traits;
    const struct suffix *suffix = nib_find_suffix(at->tensor->name, &owner);
    if (!proves_quantized(at, suffix, owner) || find_layer(at, suffix->text, "")) return NIB_OK;
    struct layer *layer = NULL;
    TRY(nib_add_layer(at->settings->checkpoint, at->name, &layer));
    layer->quantized = true;
    layer->is_parameter = *suffix->text != '.';
    return NIB_OK;
}

static nib_status claim(const struct gathering *at, struct layer *layer, const nib_tensor **slot) {
    return nib_claim(at->settings, layer, at->tensor, slot);
}

static nib_status join_quantized(struct gathering *at) {
    const struct traits *owner = at->traits;
    const struct suffix *suffix = nib_find_suffix(at->tensor->name, &owner);
    struct layer *layer = find_layer(at, suffix->text, "");
    if (!layer || (*suffix->text == '_' && !layer->is_parameter)) return NIB_OK;
    layer->public.bytes += at->tensor->bytes;
    return claim(at, layer, &layer->public.tensors[suffix->role]);
}

static nib_status start_float(struct gathering *at, const char *ending) {
    const nib_tensor *tensor = at->tensor;
    if (dtype_named(tensor->dtype) < 0 || tensor->rank < 2 || tensor->rank > 3 ||
        !tensor->elements || !ends_with(tensor->name, ending) || find_layer(at, ending, ""))
        return NIB_OK;
    struct layer *layer = NULL;
    TRY(nib_add_layer(at->settings->checkpoint, at->name, &layer));
    layer->public.bytes = tensor->bytes;
    return claim(at, layer, &layer->public.tensors[NIB_CODES]);
}

static nib_status start_float_module(struct gathering *at) { return start_float(at, ".weight"); }

// The layer whose module holds a tensor that must not be ignored, or NULL.
static struct layer *spoiled_layer(struct gathering *at) {
    static const char SMOOTHING[] = ".input_quantizer._pre_quant_scale";
    const char *name = at->tensor->name, *last = strrchr(name, '.');
    if (ends_with(name, SMOOTHING)) return find_layer(at, SMOOTHING, "");
    if (!last || nib_find_choice(HARMLESS, last + 1) >= 0) return NULL;
    struct layer *layer = find_layer(at, last, "");
    if (layer && (layer->quantized || same(last, ".pre_quant_scale"))) return layer;
    for (const char *cut = strchr(last, '_'); cut; cut = strchr(cut + 1, '_')) {
        layer = find_layer(at, cut, "");
        if (layer && (layer->is_parameter || is_among(cut, "_weight_scale* _pre_quant_scale")) &&
            layer->public.tensors[NIB_CODES] && layer->public.tensors[NIB_CODES]->rank > 2)
            return layer;
    }
    return NULL;
}

// A stack's name sorts before those of its extras, so it is a layer by the time that they come.
static nib_status place_the_rest(struct gathering *at) {
    for (size_t i = 0; i < COUNT(EXTRAS); i++) {
        if (!ends_with(at->tensor->name, EXTRAS[i].ending)) continue;
        struct layer *layer = find_layer(at, EXTRAS[i].ending, EXTRAS[i].layer_ending);
        // Beside a module "gate", a tensor "gate_bias" is something else.
        if (layer && EXTRAS[i].ending[0] == '_' &&
            (!layer->public.tensors[NIB_CODES] || layer->public.tensors[NIB_CODES]->rank < 3))
            continue;
        if (layer) return claim(at, layer, &layer->public.extras[EXTRAS[i].extra]);
    }
    struct layer *spoiled = spoiled_layer(at);
    if (!spoiled) return start_float(at, "");
    at->tensor->layer = &spoiled->public;
    (void)FAIL(at->settings->context, NIB_UNSUPPORTED, "nibblas does not apply " QUOTED,
               at->tensor->name + strlen(spoiled->public.name));
    return nib_refuse_layer(at->settings, spoiled);
}

nib_status nib_gather_layers(const struct settings *settings) {
    static nib_status (*const PASSES[])(struct gathering *) = {
        start_bitsandbytes, start_quantized, join_quantized, start_float_module, place_the_rest};
    const struct catalog *tensors = &settings->checkpoint->tensors;
    struct gathering at = {settings, .traits = nib_traits_of(settings->config->convention)};
    for (size_t pass = 0; pass < COUNT(PASSES); pass++)
        for (size_t i = 0; i < tensors->count; i++) {
            at.tensor = tensors->items[i];
            if (!at.tensor->layer && strlen(at.tensor->name) <= MOST_NAME_BYTES)
                TRY(PASSES[pass](&at));
        }
    return NIB_OK;
}
