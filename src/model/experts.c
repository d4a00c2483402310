#include "model/experts.h"

#include "runtime/numbers.h"

#include <inttypes.h>

// Models whose gate_up_proj has all gate rows first, and whose loaders also read one tensor for
// each expert, under these names. Shapes cannot tell the first: gpt-oss alternates gate and up.
static const struct split {
    const char *models, *gate, *up, *down;
    bool in_transformers; // and not only in vLLM
} SPLITS[] = {
    {"afmoe axk[12] bailing_hybrid beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 "
     "ernie4_5_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe glm5_next* "
     "glm_moe_dsa hunyuan_v1_moe hy_v3 jamba kimi_k25 kolibri1* laguna llama4 llama4_text mellum "
     "mimo_v2_flash minicpm5_moe olmoe qwen2_moe qwen3_5_moe* qwen3_moe qwen3_next qwen3_omni_moe* "
     "qwen4_moe* sarvam_mla solar_open",
     "gate_proj", "up_proj", "down_proj", true},
    {"mixtral phimoe minimax minimax_m2 lfm2_moe", "w1", "w3", "w2", true},
    {"qwen3_vl_moe* granitemoe granitemoeshared granitemoehybrid", "gate_proj", "up_proj",
     "down_proj", false},
};

nib_part nib_matrix_part(const struct matrix *matrix, int64_t expert, nib_range rows) {
    expert += matrix->expert;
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

nib_status nib_list_matrices(struct pool *pool, const nib_checkpoint *checkpoint,
                             const nib_layer *layer, struct list *matrices) {
    if (!layer->experts) {
        NEED(APPEND(pool, matrices, struct matrix, layer->name, layer, .rows = layer->rows));
        return NIB_OK;
    }
    const struct split *split = split_of(checkpoint);
    bool is_down = is_among(layer->name, "*.down_proj *.output_linear");
    bool is_up = is_among(layer->name, "*.up_proj");
    bool is_joined = is_among(layer->name, "*.gate_up_proj *.input_linear");
    int64_t rows = is_joined ? layer->rows / 2 : layer->rows;
    for (int64_t expert = 0; expert < layer->experts; expert++)
        for (int64_t first = 0; first < layer->rows; first += rows) {
            const char *own = is_down ? split->down : is_up || first ? split->up : split->gate;
            const char *name =
                nib_pool_print(pool, "%.*sexperts.%" PRId64 ".%s", nib_experts_parent(layer->name),
                               layer->name, expert, own);
            NEED(name && APPEND(pool, matrices, struct matrix, name, layer, expert, first, rows));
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
