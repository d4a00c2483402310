#include "rewrite/choice.h"

#include "conventions/names.h"
#include "model/fusions.h"
#include "rewrite/loaders.h"

#include <stdlib.h>

const char nib_stacked[] = "stacked experts that the loaders cannot read quantized";

// Whether its module holds a tensor besides the weight and the bias, which may depend on them.
static bool has_other_tensors(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    size_t length = strlen(layer->name), first = 0, end = nib_checkpoint_tensor_count(checkpoint);
    while (first < end) { // to the first name that begins with the layer's and a dot
        size_t middle = first + (end - first) / 2;
        const char *name = nib_checkpoint_tensor_at(checkpoint, middle)->name;
        int order = strncmp(name, layer->name, length);
        if (order < 0 || (order == 0 && (unsigned char)name[length] < '.'))
            first = middle + 1;
        else
            end = middle;
    }
    for (const nib_tensor *tensor; (tensor = nib_checkpoint_tensor_at(checkpoint, first));
         first++) {
        if (strncmp(tensor->name, layer->name, length) != 0 || tensor->name[length] != '.') break;
        if (tensor->layer != layer && !strchr(tensor->name + length + 1, '.')) return true;
    }
    return false;
}

const char *nib_why_float(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    if (layer->in_tower) return "part of a vision or audio tower";
    if (layer->role == NIB_LAYER_HEAD || layer->in_draft) return "an output head";
    if (layer->role == NIB_LAYER_EMBEDDING) return "an embedding";
    if (layer->role == NIB_LAYER_ROUTER) return "a router";
    if (layer->experts) return layer->role == NIB_LAYER_EXPERT ? NULL : "not a matrix";
    if (nib_is_conv1d(checkpoint, layer))
        return "a transposed Conv1D, which compressed-tensors cannot hold";
    if (layer->role == NIB_LAYER_OTHER) return "not known as a linear layer";
    const nib_tensor *bias = layer->extras[NIB_BIAS];
    if (layer->axes == NIB_AXES_TRANSPOSED || (bias && bias->elements != layer->rows))
        return "stored transposed, which compressed-tensors cannot hold";
    return has_other_tensors(checkpoint, layer) ? "its module has tensors of an unknown kind"
                                                : NULL;
}

static int by_fusion(const void *left, const void *right) {
    const struct choice *a = left, *b = right;
    int order = strcmp(a->fusion, b->fusion);
    return order ? order : strcmp(a->matrix.name, b->matrix.name);
}

// An engine runs fused projections, and all the experts of a block, as one module in one format.
static bool are_one_module(const struct choice *one, const struct choice *other) {
    size_t prefix = (size_t)nib_experts_prefix(one->fusion);
    return prefix ? strncmp(one->fusion, other->fusion, prefix + 1) == 0
                  : same(one->fusion, other->fusion);
}

size_t nib_end_of_module(const struct list *choices, size_t first) {
    size_t end = first + 1;
    while (end < choices->count &&
           are_one_module(choice_at(choices, first), choice_at(choices, end)))
        end++;
    return end;
}

void nib_keep_modules_whole(const struct list *choices) {
    for (size_t first = 0, end = 0; first < choices->count; first = end) {
        end = nib_end_of_module(choices, first);
        bool is_float = false;
        for (size_t i = first; i < end; i++) is_float |= choice_at(choices, i)->reason != NULL;
        for (size_t i = first; i < end && is_float; i++)
            if (!choice_at(choices, i)->reason)
                choice_at(choices, i)->reason = "fused with a layer that stays float";
    }
}

// A head or an embedding stays float unless it is asked for, and the loaders can take it.
static void judge_table(const struct job *job, struct choice *choice) {
    const nib_layer *layer = choice->matrix.layer;
    if (!is_among(layer->name, "lm_head *embed_tokens") || layer->experts || layer->in_tower ||
        layer->in_draft || has_other_tensors(job->checkpoint, layer))
        return;
    choice->obstacle = nib_why_table_is_float(job, layer);
    choice->is_optional = !choice->obstacle;
}

static nib_status add_layer(struct job *job, const nib_layer *layer, const char *format,
                            struct list *choices) {
    if (!same(layer->convention, "float"))
        return REFUSE(job, job->input,
                      "it is already quantized (%s): convert it, or expand it to bf16 first",
                      layer->convention);
    const char *reason = nib_why_float(job->checkpoint, layer);
    if (!reason) reason = nib_why_float_in_loaders(job, layer);
    struct matrix whole = whole_layer(layer);
    struct list matrices = {&whole, 1, 1};
    if (layer->experts && !reason) {
        if (nib_can_split(job->checkpoint, layer, is_for(job, "transformers"))) {
            matrices = (struct list){0};
            TRY(nib_list_matrices(&job->pool, job->checkpoint, layer, &matrices));
        } else if (!nib_is_gpt_oss_stack(job->checkpoint, layer)) {
            reason = nib_stacked;
        }
    }
    for (size_t i = 0; i < matrices.count; i++) {
        struct choice choice = {((struct matrix *)matrices.items)[i], reason, .format = format};
        TRY(nib_fusion_key(&job->pool, job->checkpoint, choice.matrix.name, &choice.fusion));
        choice.is_fused = choice.fusion != NULL;
        if (!choice.fusion) choice.fusion = choice.matrix.name;
        judge_table(job, &choice);
        NEED(nib_pool_append(&job->pool, choices, &choice, sizeof choice));
    }
    return NIB_OK;
}

nib_status nib_list_choices(struct job *job, const char *format, struct list *choices) {
    job->convention = nib_compressed_tensors_traits.name;
    for (size_t i = 0; i < nib_checkpoint_layer_count(job->checkpoint); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(job->checkpoint, i);
        if (!layer->members) TRY(add_layer(job, layer, format, choices));
    }
    if (choices->count) qsort(choices->items, choices->count, sizeof(struct choice), by_fusion);
    return NIB_OK;
}

// ---- Stacks that stay whole ------------------------------------------------------------------

// Only gpt-oss's convention holds quantized stacks, and it holds nothing else.
static void choose_convention(struct job *job, struct choice *choices, size_t count) {
    bool has_stacks = false;
    for (size_t i = 0; i < count; i++)
        has_stacks |= !choices[i].reason && is_whole_stack(&choices[i].matrix);
    if (has_stacks) job->convention = nib_gpt_oss_traits.name;
    for (size_t i = 0; i < count && has_stacks; i++)
        if (!choices[i].reason && !is_whole_stack(&choices[i].matrix))
            choices[i].reason = "gpt-oss's convention quantizes only the experts";
}

// Such stacks are most of their model, so a line in the table of layers is not enough.
static nib_status note_float_stacks(struct job *job, const struct choice *choices, size_t count) {
    const nib_layer *stack = NULL;
    int64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        if (choices[i].reason != nib_stacked) continue;
        stack = choices[i].matrix.layer;
        bytes += stack->bytes;
    }
    if (!stack) return NIB_OK;
    const char *way_out = nib_is_gpt_oss_stack(job->checkpoint, stack)
                              ? "loaders read them only in --format mxfp4"
                          : nib_can_split(job->checkpoint, stack, false)
                              ? "transformers cannot load them quantized; --loader vllm quantizes "
                                "them for vLLM and nibblas"
                              : "no loader is known to read them quantized";
    const char *note =
        nib_pool_print(&job->pool, "the stacked experts, %.0f%% of the input, stay float: %s",
                       100 * (double)bytes / (double)nib_tensor_bytes(job->checkpoint), way_out);
    NEED(note);
    return nib_report_note(job->report, NULL, note);
}

nib_status nib_settle_stacks(struct job *job, struct list *choices) {
    choose_convention(job, choices->items, choices->count);
    return note_float_stacks(job, choices->items, choices->count);
}
