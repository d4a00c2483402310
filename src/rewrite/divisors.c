#include "rewrite/divisors.h"

#include "runtime/numbers.h"

#include <limits.h>

static const char *const NAMES[] = {"act.scales", "gelu_impl.scales"};
static const char *const DIVIDED[] = {"c_proj", "dense_4h_to_h", "down_proj", "fc_out"};

// transformers leaves the divisors of these unset if a checkpoint has none. vLLM takes none at all.
static const char SCALED_MODELS[] = "bloom falcon gpt_bigcode gpt_neox gptj mpt starcoder2";

bool nib_is_activation_divisor(const nib_tensor *tensor) {
    return tensor->rank == 1 && is_among(tensor->name, "*.act.scales *.gelu_impl.scales");
}

static bool is_divided(const char *name) {
    for (size_t i = 0; i < COUNT(DIVIDED); i++)
        if (same(last_part(name, '.'), DIVIDED[i])) return is_among(name, "*.mlp.* *.ffn.*");
    return false;
}

const nib_tensor *nib_divisors_of(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    for (size_t i = 0; i < COUNT(NAMES) && is_divided(layer->name); i++) {
        char name[PATH_MAX];
        (void)snprintf(name, sizeof name, "%.*s%s", parent_length(layer->name), layer->name,
                       NAMES[i]);
        const nib_tensor *tensor = nib_checkpoint_tensor(checkpoint, name);
        if (tensor && tensor->rank == 1 && tensor->elements == layer->columns) return tensor;
    }
    return NULL;
}

static bool is_folded(const struct job *job, const nib_tensor *tensor) {
    int module = parent_length(tensor->name) - 1;
    while (tensor->name[module - 1] != '.') module--;
    for (size_t i = 0; i < COUNT(DIVIDED); i++) {
        char name[PATH_MAX];
        (void)snprintf(name, sizeof name, "%.*s%s", module, tensor->name, DIVIDED[i]);
        const nib_layer *layer = nib_checkpoint_layer(job->checkpoint, name);
        if (layer && !same(layer->convention, "float") &&
            nib_divisors_of(job->checkpoint, layer) == tensor)
            return same(job->convention, "float");
    }
    return false;
}

static bool holds_divisors(const struct job *job) {
    return nib_traits_of(job->convention)->holds_divisors && has_model(job, SCALED_MODELS);
}

// Refuses those that are neither folded nor all 1.
static nib_status do_without(struct job *job) {
    for (size_t i = 0; i < nib_checkpoint_tensor_count(job->checkpoint); i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(job->checkpoint, i);
        if (!nib_is_activation_divisor(tensor) || is_folded(job, tensor)) continue;
        nib_matrix stored, values = {NULL, NIB_F32, 1, tensor->elements, tensor->elements};
        NEED(values.data = nib_pool_take(&job->pool, (size_t)tensor->elements, sizeof(float)));
        TRY(nib_tensor_matrix(job->context, tensor, &stored));
        TRY(nib_convert_matrix(job->context, &stored, &values));
        for (int64_t column = 0; column < tensor->elements; column++)
            if (((float *)values.data)[column] != 1)
                return REFUSE(job, tensor->name,
                              "only transformers' loader of awq divides by it; bf16 can fold it "
                              "into the next layer's weights");
    }
    return NIB_OK;
}

nib_status nib_check_divisors_for_vllm(struct job *job) {
    if (!holds_divisors(job)) return NIB_OK;
    if (is_only_for(job, "vllm")) return do_without(job);
    return REFUSE(job, job->input,
                  "in %s, transformers needs this type of model to have act.scales, and vLLM takes "
                  "none; try compressed-tensors",
                  job->convention);
}

nib_status nib_add_divisors(struct job *job) {
    if (!holds_divisors(job)) return do_without(job);
    for (size_t i = 0; i < nib_checkpoint_layer_count(job->checkpoint); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(job->checkpoint, i);
        const nib_tensor *stored = nib_divisors_of(job->checkpoint, layer);
        if (stored && !is_only_for(job, "vllm")) TRY(nib_add_copy(job, stored));
        if (stored || !is_divided(layer->name) || !is_for(job, "transformers")) continue;
        float *ones = nib_pool_take(&job->pool, (size_t)layer->columns, sizeof *ones);
        NEED(ones);
        for (int64_t column = 0; column < layer->columns; column++) ones[column] = 1;
        const char *name = nib_pool_print(&job->pool, "%.*s%s", parent_length(layer->name),
                                          layer->name, NAMES[has_model(job, "bloom")]);
        TRY(nib_add_copy(job, &(nib_tensor){name, .dtype = "F32", .bits = 32, .rank = 1,
                                            .shape = &layer->columns, .elements = layer->columns,
                                            .bytes = 4 * layer->columns, .data = ones}));
    }
    return NIB_OK;
}
