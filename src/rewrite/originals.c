#include "rewrite/originals.h"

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

static int by_name(const void *left, const void *right) {
    return strcmp(((const struct matrix *)left)->name, ((const struct matrix *)right)->name);
}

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

// Whether `other` has this layer's experts too, but stacked where the layer is one of them, or one
// each where it is a stack.
static nib_status is_laid_out_otherwise(struct pairing *pairing, const nib_layer *layer,
                                        const nib_checkpoint *other, bool *otherwise) {
    static const char *const DOWN[] = {"down_proj", "w2"};
    int prefix = nib_experts_prefix(layer->name);
    for (size_t i = 0; prefix && i < COUNT(DOWN); i++) {
        const char *name = nib_pool_print(pairing->pool, "%.*s.%s", prefix, layer->name, DOWN[i]);
        NEED(name);
        const nib_layer *stack = nib_checkpoint_layer(other, name);
        if (stack) *otherwise |= layer->experts ? stack->members != NULL : !stack->members;
    }
    return NIB_OK;
}

static nib_status report_lone_layer(struct pairing *pairing, const nib_layer *layer,
                                    const nib_checkpoint *other, bool can_pair_experts) {
    bool is_missing = other == pairing->checkpoint, is_harmless = false;
    if (is_among(layer->name, BUFFERS) || is_among(layer->name, SCALES)) return NIB_OK;
    TRY(is_tied_head(pairing, layer->name, &is_harmless));
    if (is_harmless) return NIB_OK;
    is_harmless = is_missing && nib_is_in_draft(layer->name);
    if (!can_pair_experts) TRY(is_laid_out_otherwise(pairing, layer, other, &is_harmless));
    return (is_harmless ? nib_report_note : nib_report_problem)(
        pairing->report, layer->name,
        is_missing ? "only the original has this layer" : "the original has no such layer");
}

static nib_status list_experts(struct pairing *pairing, const nib_layer *stack) {
    size_t first = pairing->experts.count;
    TRY(nib_list_matrices(pairing->pool, pairing->original, stack, &pairing->experts));
    const nib_layer *namesake = nib_checkpoint_layer(pairing->checkpoint, stack->name);
    for (size_t i = first; i < pairing->experts.count && (!namesake || namesake->members); i++) {
        const char *name = ((const struct matrix *)pairing->experts.items)[i].name;
        if (!nib_checkpoint_layer(pairing->checkpoint, name))
            TRY(report_lone_layer(pairing, &(nib_layer){.name = name}, pairing->checkpoint, true));
    }
    return NIB_OK;
}

static nib_status find_missing_tensors(struct pairing *pairing) {
    for (size_t i = 0; i < nib_checkpoint_tensor_count(pairing->original); i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(pairing->original, i);
        const char *name = tensor->name;
        if (nib_is_weight(tensor) || nib_checkpoint_tensor(pairing->checkpoint, name) ||
            is_among(name, SCALES) || is_among(name, BUFFERS))
            continue;
        TRY((nib_is_in_draft(name) ? nib_report_note : nib_report_problem)(
            pairing->report, name, "only the original has this tensor"));
    }
    return NIB_OK;
}

nib_status nib_pair_checkpoints(struct pairing *pairing) {
    const nib_checkpoint *checkpoint = pairing->checkpoint, *original = pairing->original;
    for (size_t i = 0; i < nib_checkpoint_layer_count(original); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(original, i);
        if (layer->members) continue;
        if (layer->experts && nib_can_split(original, layer, false))
            TRY(list_experts(pairing, layer));
        else if (!nib_checkpoint_layer(checkpoint, layer->name) &&
                 !nib_checkpoint_tensor(checkpoint, layer->name))
            TRY(report_lone_layer(pairing, layer, checkpoint, false));
    }
    if (pairing->experts.count)
        qsort(pairing->experts.items, pairing->experts.count, sizeof(struct matrix), by_name);
    return find_missing_tensors(pairing);
}

static nib_status report_shape(struct pairing *pairing, const char *name, const int64_t *shape,
                               size_t rank) {
    const char *message = rank ? "the original has another shape:" : "the original is a scalar";
    for (size_t axis = 0; axis < rank && axis < NIB_MAX_RANK; axis++)
        NEED(message = nib_pool_print(pairing->pool, "%s%s %" PRId64, message, axis ? " x" : "",
                                      shape[axis]));
    return nib_report_problem(pairing->report, name, message);
}

nib_status nib_pair_layer(struct pairing *pairing, const nib_layer *layer,
                          struct matrix *original) {
    const nib_layer *namesake = nib_checkpoint_layer(pairing->original, layer->name);
    struct matrix whole = {layer->name, namesake, .rows = namesake ? namesake->rows : 0};
    const struct list *split = &pairing->experts;
    const struct matrix *found = namesake ? &whole : NULL;
    if (!found && split->count)
        found = bsearch(&whole, split->items, split->count, sizeof whole, by_name);
    if (!found && nib_checkpoint_tensor(pairing->original, layer->name))
        return nib_pair_tensor(pairing, layer->tensors[NIB_CODES], &(const nib_tensor *){NULL});
    if (!found) return report_lone_layer(pairing, layer, pairing->original, split->count > 0);
    int64_t shape[] = {namesake ? namesake->experts : 0, found->rows, found->layer->columns};
    if (shape[0] != layer->experts || shape[1] != layer->rows || shape[2] != layer->columns)
        return report_shape(pairing, layer->name, shape + !shape[0], 3 - !shape[0]);
    if (!nib_may_be_infinite(layer->name)) *original = *found; // a mask has no norm
    return NIB_OK;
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
    if (!namesake && (is_among(tensor->name, BUFFERS) || is_zero_bias(tensor))) return NIB_OK;
    if (!namesake)
        return nib_report_problem(pairing->report, tensor->name, "the original has no such tensor");
    bool matches = namesake->rank == tensor->rank;
    for (size_t axis = 0; matches && axis < tensor->rank; axis++)
        matches = namesake->shape[axis] == tensor->shape[axis];
    if (!matches) return report_shape(pairing, tensor->name, namesake->shape, namesake->rank);
    *original = namesake;
    return NIB_OK;
}
