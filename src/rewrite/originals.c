#include "rewrite/originals.h"

#include "model/layer.h"
#include "rewrite/damage.h"
#include "runtime/json.h"
#include "runtime/numbers.h"

#include <inttypes.h>

// What quantizing adds or takes away: scales for activations and for the KV cache.
static const char SCALES[] = "*input_scale *input_global_scale *output_scale *activation_scale "
                             "*_zero_point *.[qkv]_scale *.kv_scale *.prob_scale *.act.scales "
                             "*_quantizer.*";

// What models compute for themselves, and only some versions of transformers save.
static const char BUFFERS[] = "*inv_freq *position_ids *.masked_bias *.attn.bias *.attention.bias "
                              "*.causal_mask *.cos_cached *.sin_cached";

// A tied head is the embedding again, so a checkpoint is whole with or without it.
static nib_status is_tied_head(const struct pairing *pairing, const char *name, bool *is_tied) {
    const char *text = nib_checkpoint_config(pairing->original)->text;
    *is_tied = nib_may_be_tied(name);
    if (!*is_tied || !text) return NIB_OK;
    struct parsed config;
    TRY(nib_json_parse(text, &config));
    NEED(config.value);
    json_object *tied = json_object_object_get(config.value, "tie_word_embeddings");
    if (!tied)
        tied = json_object_object_get(json_object_object_get(config.value, "text_config"),
                                      "tie_word_embeddings");
    *is_tied = !tied || json_object_get_boolean(tied);
    json_object_put(config.value);
    return NIB_OK;
}

static nib_status report_lone_layer(struct pairing *pairing, const char *name, bool is_missing) {
    bool is_tied = false;
    TRY(is_tied_head(pairing, name, &is_tied));
    if (is_tied || is_among(name, BUFFERS) || is_among(name, SCALES)) return NIB_OK;
    return (is_missing && nib_is_in_draft(name) ? nib_report_note : nib_report_problem)(
        pairing->report, name,
        is_missing ? "only the original has this layer" : "the original has no such layer");
}

// Whether it is the bias of experts that `other` has with a bias too, under whatever name.
static bool is_bias_in_both(const nib_tensor *tensor, const nib_checkpoint *other) {
    const nib_layer *layer = tensor->layer;
    if (!layer || layer->extras[NIB_BIAS] != tensor) return false;
    for (enum projection which = GATE; which < PROJECTIONS; which++) {
        const nib_layer *stack = nib_find_stack(other, layer, which);
        if (stack) return (stack->members ? stack->members[0] : stack)->extras[NIB_BIAS] != NULL;
    }
    return false;
}

// ---- What only the original has --------------------------------------------------------------

static bool is_one_each(const nib_layer *stack) {
    return stack->experts && !stack->tensors[NIB_CODES];
}

// Where the checkpoint has `stack` in place of the original's `layer`, and stores it one expert
// each.
static nib_status find_missing_experts(struct pairing *pairing, const nib_layer *layer,
                                       const nib_layer *stack) {
    int64_t first = layer->stack ? layer_of(layer)->index : 0;
    for (int64_t expert = first; expert < first + larger(layer->experts, 1); expert++) {
        const char *name =
            nib_expert_name(pairing->pool, stack, expert, last_part(stack->name, '.'));
        NEED(name);
        if (!stored_layer(pairing->checkpoint, name)) TRY(report_lone_layer(pairing, name, true));
    }
    return NIB_OK;
}

static nib_status find_missing_layer(struct pairing *pairing, const nib_layer *layer) {
    const nib_layer *namesake = stored_layer(pairing->checkpoint, layer->name);
    if ((namesake && !is_one_each(namesake)) ||
        nib_checkpoint_tensor(pairing->checkpoint, layer->name))
        return NIB_OK;
    int wanted = 0, found = 0;
    for (enum projection which = GATE; which < PROJECTIONS; which++) {
        const nib_layer *stack = nib_find_stack(pairing->checkpoint, layer, which);
        wanted += nib_projection_in(pairing->original, layer, which).layer != NULL;
        found += stack != NULL;
        if (stack && is_one_each(stack)) TRY(find_missing_experts(pairing, layer, stack));
    }
    return namesake || (wanted && found == wanted) ? NIB_OK
                                                   : report_lone_layer(pairing, layer->name, true);
}

static nib_status find_missing_tensors(struct pairing *pairing) {
    for (size_t i = 0; i < nib_checkpoint_tensor_count(pairing->original); i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(pairing->original, i);
        const char *name = tensor->name;
        if (nib_is_weight(tensor) || nib_checkpoint_tensor(pairing->checkpoint, name) ||
            is_among(name, SCALES) || is_among(name, BUFFERS) ||
            is_bias_in_both(tensor, pairing->checkpoint))
            continue;
        TRY((nib_is_in_draft(name) ? nib_report_note : nib_report_problem)(
            pairing->report, name, "only the original has this tensor"));
    }
    return NIB_OK;
}

nib_status nib_pair_checkpoints(struct pairing *pairing) {
    for (size_t i = 0; i < nib_checkpoint_layer_count(pairing->original); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(pairing->original, i);
        if (!layer->members) TRY(find_missing_layer(pairing, layer));
    }
    return find_missing_tensors(pairing);
}

// ---- What the checkpoint has -----------------------------------------------------------------

static nib_status report_shape(struct pairing *pairing, const char *name, const int64_t *shape,
                               size_t rank) {
    const char *message = rank ? "the original has another shape:" : "the original is a scalar";
    for (size_t axis = 0; axis < rank && axis < NIB_MAX_RANK; axis++)
        NEED(message = nib_pool_print(pairing->pool, "%s%s %" PRId64, message, axis ? " x" : "",
                                      shape[axis]));
    return nib_report_problem(pairing->report, name, message);
}

static nib_status add_pair(struct pairing *pairing, struct matrix own, struct matrix original,
                           int64_t experts, struct pairs *pairs) {
    const nib_layer *layer = own.layer;
    int64_t shape[] = {experts, original.rows, original.layer->columns};
    if (shape[0] != layer->experts || shape[1] != own.rows || shape[2] != layer->columns)
        return report_shape(pairing, layer->name, shape + !experts, 3 - !experts);
    if (nib_may_be_infinite(layer->name)) return NIB_OK; // a mask has no norm
    pairs->own[pairs->count] = own;
    pairs->original[pairs->count++] = original;
    return NIB_OK;
}

nib_status nib_pair_layer(struct pairing *pairing, const nib_layer *layer, struct pairs *pairs) {
    const nib_layer *namesake = stored_layer(pairing->original, layer->name);
    if (namesake)
        return add_pair(pairing, whole_layer(layer), whole_layer(namesake), namesake->experts,
                        pairs);
    if (nib_checkpoint_tensor(pairing->original, layer->name))
        return nib_pair_tensor(pairing, layer->tensors[NIB_CODES], &(const nib_tensor *){NULL});
    bool is_lone = true;
    for (enum projection which = GATE; which < PROJECTIONS; which++) {
        struct matrix own = nib_projection_in(pairing->checkpoint, layer, which);
        if (!own.layer) continue;
        const nib_layer *stack = nib_find_stack(pairing->original, layer, which);
        int64_t expert = layer->stack ? layer_of(layer)->index : 0;
        is_lone = !stack || expert >= stack->experts;
        if (is_lone) break;
        struct matrix original = nib_projection_in(pairing->original, stack, which);
        original.expert = expert;
        TRY(add_pair(pairing, own, original, layer->experts ? stack->experts : 0, pairs));
    }
    return is_lone ? report_lone_layer(pairing, layer->name, false) : NIB_OK;
}

// Some quantizers give every layer a bias, of zeros where it had none.
static bool is_zero_bias(const nib_tensor *tensor) {
    const char *bytes = tensor->data;
    return ends_with(tensor->name, ".bias") && tensor->bytes && !bytes[0] &&
           memcmp(bytes, bytes + 1, (size_t)tensor->bytes - 1) == 0;
}

nib_status nib_pair_tensor(struct pairing *pairing, const nib_tensor *tensor,
                           const nib_tensor **original) {
    if (is_among(tensor->name, SCALES)) return NIB_OK;
    const nib_tensor *namesake = nib_checkpoint_tensor(pairing->original, tensor->name);
    if (!namesake && (is_among(tensor->name, BUFFERS) || is_zero_bias(tensor) ||
                      is_bias_in_both(tensor, pairing->original)))
        return NIB_OK;
    if (!namesake)
        return nib_report_problem(pairing->report, tensor->name, "the original has no such tensor");
    bool matches = namesake->rank == tensor->rank;
    for (size_t axis = 0; matches && axis < tensor->rank; axis++)
        matches = namesake->shape[axis] == tensor->shape[axis];
    if (!matches) return report_shape(pairing, tensor->name, namesake->shape, namesake->rank);
    *original = namesake;
    return NIB_OK;
}
