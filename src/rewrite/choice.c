#include "rewrite/choice.h"

#include "conventions/names.h"
#include "conventions/pattern.h"
#include "format/format.h"
#include "model/fusions.h"
#include "rewrite/loaders.h"

#include <inttypes.h>
#include <stdlib.h>

static const char STACKED[] = "stacked experts that the loaders cannot read quantized";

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

struct ignoring {
    const char *pattern;
    struct matcher matcher;
    struct pattern_set expression; // if the pattern begins with "re:"
    bool matched;
};

// A shell pattern may match any run of whole parts, such as "layers.0" or "down_proj".
static nib_status match(struct ignoring *ignoring, const char *name, int64_t *rank) {
    enum { STEPS_PER_NAME = 100000 };
    if (strncmp(ignoring->pattern, "re:", 3) == 0) {
        ignoring->matcher.steps = STEPS_PER_NAME;
        nib_set_look_up(&ignoring->expression, name, rank);
        return nib_set_match(&ignoring->matcher, &ignoring->expression, name, rank);
    }
    char loose[PATH_MAX], dotted[PATH_MAX];
    (void)snprintf(loose, sizeof loose, "*.%s.*", ignoring->pattern);
    (void)snprintf(dotted, sizeof dotted, ".%s.weight.", name);
    if (fnmatch(loose, dotted, 0) == 0) *rank = 0;
    return NIB_OK;
}

static nib_status mark_matches(struct ignoring *ignoring, struct list *choices) {
    if (strncmp(ignoring->pattern, "re:", 3) == 0)
        TRY(nib_set_add_pattern(&ignoring->matcher, &ignoring->expression, ignoring->pattern + 3,
                                0));
    for (size_t i = 0; i < choices->count; i++) {
        struct choice *choice = (struct choice *)choices->items + i;
        const char *name = choice->matrix.name, *stack = choice->matrix.layer->name;
        int64_t rank = NO_RANK;
        TRY(match(ignoring, name, &rank));
        if (stack != name) TRY(match(ignoring, stack, &rank));
        if (rank == NO_RANK) continue;
        ignoring->matched = true;
        if (!choice->reason || choice->reason == STACKED) choice->reason = "ignored as asked";
    }
    return NIB_OK;
}

static nib_status ignore_matches(struct job *job, const char *pattern, struct list *choices) {
    REQUIRE(job->context, pattern, "a pattern to ignore is null");
    struct ignoring ignoring = {pattern, .matcher.context = job->context};
    nib_status status = mark_matches(&ignoring, choices);
    nib_close_set(&ignoring.expression);
    nib_close_matcher(&ignoring.matcher);
    if (status == NIB_UNSUPPORTED)
        return FAIL_IN(job->context, pattern, NIB_INVALID_ARGUMENT, "bad regular expression: %s",
                       job->context->message);
    TRY(status);
    // A tied model does not store its lm_head.
    if (ignoring.matched || (same(pattern, "lm_head") && !job->config->is_gguf)) return NIB_OK;
    return nib_report_note(job->report, pattern, "this pattern to ignore matches no layer");
}

nib_status nib_ignore_as_asked(struct job *job, struct list *choices) {
    REQUIRE(job->context, job->options.ignore || !job->options.ignore_count,
            "options.ignore is null, but ignore_count is %zu", job->options.ignore_count);
    for (size_t i = 0; i < job->options.ignore_count; i++)
        TRY(ignore_matches(job, job->options.ignore[i], choices));
    return NIB_OK;
}

static nib_status check_shape(struct job *job, const nib_format *format, struct choice *choice) {
    int64_t rows = choice->matrix.rows, columns = choice->matrix.layer->columns;
    int64_t per_word = is_integer(format->element) ? 32 / format->bits : 1;
    int64_t row_step = format->zero == NIB_ZERO_NONE ? 1 : per_word;
    int64_t column_step = format->block_columns ? format->block_columns : per_word;
    if (format->block_rows > 1) { // edge blocks may be short, but not where another layer follows
        bool is_last = !choice->fusion || is_among(choice->matrix.name, "*.kv_a_proj_with_mqa");
        row_step = is_last ? 1 : format->block_rows;
        column_step = 1;
    }
    if (columns % column_step == 0 && rows % row_step == 0) return NIB_OK;
    bool inputs = columns % column_step != 0;
    NEED(choice->reason = nib_pool_print(
             &job->pool, "%" PRId64 " %s are not a multiple of %" PRId64, inputs ? columns : rows,
             inputs ? "inputs" : "outputs", inputs ? column_step : row_step));
    return NIB_OK;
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

static void keep_modules_whole(struct choice *choices, size_t count) {
    for (size_t first = 0, end = 0; first < count; first = end) {
        bool is_float = false;
        for (; end < count && are_one_module(&choices[first], &choices[end]); end++)
            is_float |= choices[end].reason != NULL;
        for (size_t i = first; i < end && is_float; i++)
            if (!choices[i].reason) choices[i].reason = "fused with a layer that stays float";
    }
}

static nib_status add_layer(struct job *job, const nib_layer *layer, const nib_format *format,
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
        bool is_mxfp4 = format->element == NIB_ELEMENT_E2M1 && format->scale == NIB_SCALE_E8M0;
        if (nib_can_split(job->checkpoint, layer, is_for(job, "transformers"))) {
            matrices = (struct list){0};
            TRY(nib_list_matrices(&job->pool, job->checkpoint, layer, &matrices));
        } else if (!is_mxfp4 || !nib_is_gpt_oss_stack(job->checkpoint, layer)) {
            reason = STACKED;
        }
    }
    for (size_t i = 0; i < matrices.count; i++) {
        struct choice choice = {((struct matrix *)matrices.items)[i], .reason = reason};
        TRY(nib_fusion_key(&job->pool, job->checkpoint, choice.matrix.name, &choice.fusion));
        if (!reason) TRY(check_shape(job, format, &choice));
        if (!choice.fusion) choice.fusion = choice.matrix.name;
        NEED(nib_pool_append(&job->pool, choices, &choice, sizeof choice));
    }
    return NIB_OK;
}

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
        if (choices[i].reason != STACKED) continue;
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

nib_status nib_choose_matrices(struct job *job, const nib_format *format, struct list *choices) {
    job->convention = nib_compressed_tensors_traits.name;
    for (size_t i = 0; i < nib_checkpoint_layer_count(job->checkpoint); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(job->checkpoint, i);
        if (!layer->members) TRY(add_layer(job, layer, format, choices));
    }
    TRY(nib_ignore_as_asked(job, choices));
    if (choices->count) qsort(choices->items, choices->count, sizeof(struct choice), by_fusion);
    keep_modules_whole(choices->items, choices->count);
    choose_convention(job, choices->items, choices->count);
    return note_float_stacks(job, choices->items, choices->count);
}
