#include "model/experts.h"

#include "model/layer.h"
#include "runtime/numbers.h"

#include <inttypes.h>

// Models whose gate_up_proj has all gate rows first, and whose loaders also read one tensor for
// each expert, under these names. Shapes cannot tell the first: gpt-oss alternates gate and up.
static const struct split {
    const char *models, *names[PROJECTIONS];
    bool in_transformers; // and not only in vLLM
} SPLITS[] = {
    {"afmoe axk[12] bailing_hybrid beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 "
     "ernie4_5_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe glm5_next* "
     "glm_moe_dsa hunyuan_v1_moe hy_v3 jamba kimi_k25 kolibri1* laguna llama4 llama4_text mellum "
     "mimo_v2_flash minicpm5_moe olmoe qwen2_moe qwen3_5_moe* qwen3_moe qwen3_next qwen3_omni_moe* "
     "qwen4_moe* sarvam_mla solar_open",
     {"gate_proj", "up_proj", "down_proj"},
     true},
    {"mixtral phimoe minimax minimax_m2 lfm2_moe", {"w1", "w3", "w2"}, true},
    {"qwen3_vl_moe* granitemoe granitemoeshared granitemoehybrid",
     {"gate_proj", "up_proj", "down_proj"},
     false},
};

// How stacks' names end, and the first and last projection in each.
static const struct layout {
    const char *ending;
    enum projection first, last;
} LAYOUTS[] = {
    {"experts.gate_proj", GATE, GATE}, {"switch_mlp.gate_proj", GATE, GATE},
    {"experts.w1", GATE, GATE},        {"experts.up_proj", UP, UP},
    {"switch_mlp.up_proj", UP, UP},    {"experts.w3", UP, UP},
    {"experts.down_proj", DOWN, DOWN}, {"switch_mlp.down_proj", DOWN, DOWN},
    {"experts.w2", DOWN, DOWN},        {"experts.gate_up_proj", GATE, UP},
    {"input_linear", GATE, UP},        {"output_linear", DOWN, DOWN},
};

static bool holds(const struct layout *layout, enum projection which) {
    return layout && layout->first <= which && which <= layout->last;
}

static const nib_layer *stack_of(const nib_layer *layer) {
    return layer->stack ? layer->stack : layer;
}

static const struct layout *layout_of(const nib_layer *stack) {
    for (size_t i = 0; stack->experts && i < COUNT(LAYOUTS); i++)
        if (ends_with(stack->name, LAYOUTS[i].ending)) return &LAYOUTS[i];
    return NULL;
}

struct matrix nib_projection_in(const nib_checkpoint *checkpoint, const nib_layer *layer,
                                enum projection which) {
    const struct layout *layout = layout_of(stack_of(layer));
    if (!holds(layout, which)) return (struct matrix){0};
    struct matrix matrix = whole_layer(layer);
    if (layout->first == layout->last) return matrix;
    matrix.rows /= 2;
    matrix.alternates = nib_alternates_gate_and_up(checkpoint);
    if (which == UP) matrix.first_row = matrix.alternates ? 1 : matrix.rows;
    return matrix;
}

const nib_layer *nib_find_stack(const nib_checkpoint *checkpoint, const nib_layer *layer,
                                enum projection which) {
    layer = stack_of(layer);
    const struct layout *own = layout_of(layer);
    for (size_t i = 0; holds(own, which) && i < COUNT(LAYOUTS); i++) {
        if (!holds(&LAYOUTS[i], which)) continue;
        char name[NAME_ROOM];
        (void)snprintf(name, sizeof name, "%.*s%s",
                       (int)(strlen(layer->name) - strlen(own->ending)), layer->name,
                       LAYOUTS[i].ending);
        const nib_layer *stack = nib_checkpoint_layer(checkpoint, name);
        if (stack && stack->experts) return stack;
    }
    return NULL;
}

nib_part nib_matrix_part(const struct matrix *matrix, int64_t expert, nib_range rows) {
    expert += matrix->expert;
    if (matrix->alternates) rows = (nib_range){2 * rows.begin, 2 * rows.end - 1};
    nib_part part = {.rows = {matrix->first_row + rows.begin, matrix->first_row + rows.end}};
    if (matrix->layer->experts) part.experts = (nib_range){expert, expert + 1};
    return part;
}

static const struct split *split_of(const nib_checkpoint *checkpoint) {
    for (size_t i = 0; i < COUNT(SPLITS); i++)
        if (is_model(checkpoint, SPLITS[i].models)) return &SPLITS[i];
    return NULL;
}

// Granite's stacks lie beside its router, in no module of their own.
static bool is_granite_stack(const char *name) {
    return is_among(name, "*_moe.input_linear *_moe.output_linear");
}

// Whether it is one of a block's two joined stacks. No shapes fit both [2I, H] with [H, I] and
// their transposes, so these also prove the axes. `found->up` is left NULL.
static bool find_joined(const nib_checkpoint *checkpoint, const nib_layer *stack,
                        struct projections *found) {
    bool is_granite = is_granite_stack(stack->name);
    if (!is_granite && !nib_experts_prefix(stack->name)) return false;
    const nib_layer *gate_up =
        nib_sibling(checkpoint, stack, is_granite ? "input_linear" : "gate_up_proj");
    const nib_layer *down =
        nib_sibling(checkpoint, stack, is_granite ? "output_linear" : "down_proj");
    *found = (struct projections){gate_up, .down = down};
    if (!gate_up || !down || (stack != gate_up && stack != down)) return false;
    return !gate_up->members && !down->members && gate_up->experts == down->experts &&
           down->bytes > 0 && gate_up->rows == 2 * down->columns && gate_up->columns == down->rows;
}

bool nib_find_projections(const nib_checkpoint *checkpoint, const nib_layer *stack,
                          struct projections *found) {
    if (!stack->experts || !is_among(stack->name, "*.experts.* *.switch_mlp.*")) return false;
    const nib_layer *gate = nib_sibling(checkpoint, stack, "gate_proj");
    const nib_layer *up = nib_sibling(checkpoint, stack, "up_proj");
    const nib_layer *down = nib_sibling(checkpoint, stack, "down_proj");
    *found = (struct projections){gate, up, down};
    if (!gate || !up || !down || (stack != gate && stack != up && stack != down)) return false;
    return gate->experts == down->experts && up->experts == down->experts && down->bytes > 0 &&
           gate->rows == down->columns && gate->columns == down->rows && up->rows == gate->rows &&
           up->columns == gate->columns;
}

bool nib_can_split(const nib_checkpoint *checkpoint, const nib_layer *stack,
                   bool for_transformers) {
    const struct split *split = split_of(checkpoint);
    struct projections all;
    return split && (split->in_transformers || !for_transformers) && !stack->members &&
           (find_joined(checkpoint, stack, &all) ||
            nib_find_projections(checkpoint, stack, &all)) &&
           !all.gate->extras[NIB_BIAS] && !all.down->extras[NIB_BIAS];
}

bool nib_is_gpt_oss_stack(const nib_checkpoint *checkpoint, const nib_layer *stack) {
    return is_model(checkpoint, "gpt_oss") &&
           find_joined(checkpoint, stack, &(struct projections){0});
}

bool nib_alternates_gate_and_up(const nib_checkpoint *checkpoint) {
    return is_model(checkpoint, "gpt_oss");
}

bool nib_must_split(const nib_checkpoint *checkpoint) { return is_model(checkpoint, "llama4*"); }

bool nib_reads_only_stacks(const nib_checkpoint *checkpoint) {
    return is_model(checkpoint,
                    "diffusion_gemma gemma4* glm4v_moe_text gpt_oss granitemoe* hy_v4* "
                    "inkling* lara_mini llama4* minimax_m3_vl_text mistral4 muse_spark* "
                    "openai_privacy_filter qwen3_vl_moe* zaya");
}

int nib_experts_parent(const char *name) {
    int length = parent_length(name);
    if (is_granite_stack(name)) return length;
    do length--;
    while (length > 0 && name[length - 1] != '.');
    return length;
}

const char *nib_expert_name(struct pool *pool, const nib_layer *stack, int64_t expert,
                            const char *projection) {
    return nib_pool_print(pool, "%.*sexperts.%" PRId64 ".%s", nib_experts_parent(stack->name),
                          stack->name, expert, projection);
}

nib_status nib_list_matrices(struct pool *pool, const nib_checkpoint *checkpoint,
                             const nib_layer *layer, struct list *matrices) {
    if (!layer->experts) {
        NEED(APPEND(pool, matrices, struct matrix, layer->name, layer, .rows = layer->rows));
        return NIB_OK;
    }
    const struct split *split = split_of(checkpoint);
    for (int64_t expert = 0; expert < layer->experts; expert++)
        for (enum projection which = GATE; which < PROJECTIONS; which++) {
            struct matrix matrix = nib_projection_in(checkpoint, layer, which);
            if (!matrix.layer) continue;
            matrix.expert = expert;
            NEED(matrix.name = nib_expert_name(pool, layer, expert, split->names[which]));
            NEED(nib_pool_append(pool, matrices, &matrix, sizeof matrix));
        }
    return NIB_OK;
}

bool nib_is_single_expert(const char *name) {
    return is_among(last_part(name, '.'), "*_proj w[123] fc[12]") &&
           is_among(name, "*.experts.[0-9]*.*");
}

int nib_experts_prefix(const char *name) {
    const char *found = strstr(name, ".experts.");
    return found ? (int)(found - name + (int)strlen(".experts")) : 0;
}
