#include "rewrite/architectures.h"

#include "runtime/context.h"
#include "runtime/numbers.h"

#include <inttypes.h>

const char nib_tower_words[] = "vision|visual|image|img|video|audio|speech|sound|projector|"
                               "connector|resampler|perceiver|qformer|merger|aligner";

// The names that are a linear layer, stored as [N, K], in every model that uses them.
static const char PROJECTIONS[] =
    "[qkvo]_proj out_proj qkv_proj gate_proj up_proj down_proj gate_up_proj w[123] fc[12] dense "
    "query key value query_key_value dense_h_to_4h dense_4h_to_h q_[ab]_proj kv_a_proj_with_mqa "
    "kv_b_proj w[qkvo] [wW]qkv W_pack W[io] fc_in fc_out [qkvo] wi wi_[01] [qkv]_lin out_lin "
    "lin[12] c_fc_[01] in_proj in_proj_qkv in_proj_z in_proj_qkvz input_linear output_linear";

// transformers renames, splits or ties these models' layers in ways that a config cannot follow.
static const char REARRANGED_MODELS[] =
    "axk2 bailing_hybrid bark blip cohere_asr_v2 cosmos3* deepseek_v4 dory ergo glm5_next* "
    "gradium* gte hrm_text hy_v4* ibert jina_embeddings_v3 kimi_linear lara_mini lfm3_vl_vision "
    "liquid_codec lw_detr mask2former maskformer minimax_m3_vl* mistral_large4* molmo3* "
    "nemo_speechlm nomic_bert oneformer param2moe pi05 pp_doclayout* radio rf_detr sarvam_moe "
    "unlimited_ocr vision-encoder-decoder zamba*";

static const char *const FUSED[] = {
    "[qkv]_proj",      "gate_proj up_proj",
    "w1 w3",           "q_a_proj kv_a_proj_with_mqa",
    "query key value", "w[qkv]",
    "wi_[01]",         "in_proj_qkv in_proj_z",
};

// Models whose gate_up_proj has all gate rows first, and whose loaders also read one tensor for
// each expert, under these names. Shapes cannot tell the first: gpt-oss alternates gate and up.
static const struct split {
    const char *models, *gate, *up, *down;
    bool in_transformers; // and not only in vLLM
} SPLITS[] = {
    {"qwen2_moe qwen3_moe qwen3_next qwen3_5_moe* qwen3_omni_moe* deepseek_v2 deepseek_v3 "
     "deepseek_v32 glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa olmoe flex_olmo dots1 afmoe "
     "ernie4_5_moe exaone_moe hunyuan_v1_moe cohere2_moe solar_open jamba llama4 llama4_text",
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

bool nib_is_weight(const nib_tensor *tensor) {
    for (int role = 0; tensor->layer && role < NIB_ROLES; role++)
        if (tensor->layer->tensors[role] == tensor) return true;
    return false;
}

bool nib_is_in_tower(const char *name) {
    for (const char *word = nib_tower_words; *word; word += *word == '|') {
        char alone[16] = {0};
        for (size_t length = 0; *word && *word != '|'; word++) alone[length++] = *word;
        if (strstr(name, alone)) return true;
    }
    return false;
}

bool nib_is_embedding(const char *name) {
    return !nib_is_head(name) &&
           is_among(last_part(name, '.'), "*embed* *emb wte wpe shared *attention_bias");
}

bool nib_is_head(const char *name) {
    return is_among(name,
                    "*lm_head* *embed_out output *.head head score classifier* mtp.* *.mtp.*");
}

bool nib_is_stored_transposed(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    if (!layer->experts) return nib_is_conv1d(checkpoint, layer);
    return is_among(layer->name, "*.experts.gate_up_proj *.experts.down_proj") &&
           (same(layer->convention, "gpt-oss") || is_model(checkpoint, "gpt_oss llama4*"));
}

static const struct split *split_of(const nib_checkpoint *checkpoint) {
    for (size_t i = 0; i < COUNT(SPLITS); i++)
        if (is_model(checkpoint, SPLITS[i].models)) return &SPLITS[i];
    return NULL;
}

// Granite's stacks lie beside its router, in no module named "experts".
static bool is_granite_stack(const char *name) {
    return is_among(name, "*_moe.input_linear *_moe.output_linear");
}

struct stacks {
    const nib_layer *gate_up, *down;
};

// Whether it is one of a block's two stacks. No shapes fit both [2I, H] with [H, I] and their
// transposes, so these also prove the axes.
static bool find_stacks(const nib_checkpoint *checkpoint, const nib_layer *stack,
                        struct stacks *found) {
    bool is_granite = is_granite_stack(stack->name);
    if (!is_granite && !nib_experts_prefix(stack->name)) return false;
    const nib_layer *gate_up =
        nib_sibling(checkpoint, stack, is_granite ? "input_linear" : "gate_up_proj");
    const nib_layer *down =
        nib_sibling(checkpoint, stack, is_granite ? "output_linear" : "down_proj");
    *found = (struct stacks){gate_up, down};
    if (!gate_up || !down || (stack != gate_up && stack != down)) return false;
    return !gate_up->members && !down->members && gate_up->experts == down->experts &&
           down->bytes > 0 && gate_up->rows == 2 * down->columns && gate_up->columns == down->rows;
}

bool nib_can_split(const nib_checkpoint *checkpoint, const nib_layer *stack,
                   bool for_transformers) {
    const struct split *split = split_of(checkpoint);
    struct stacks both;
    return split && (split->in_transformers || !for_transformers) &&
           find_stacks(checkpoint, stack, &both) && !both.gate_up->extras[NIB_BIAS] &&
           !both.down->extras[NIB_BIAS];
}

bool nib_is_gpt_oss_stack(const nib_checkpoint *checkpoint, const nib_layer *stack) {
    return is_model(checkpoint, "gpt_oss") && find_stacks(checkpoint, stack, &(struct stacks){0});
}

bool nib_is_rearranged(const nib_checkpoint *checkpoint) {
    return is_model(checkpoint, REARRANGED_MODELS);
}

bool nib_must_split(const nib_checkpoint *checkpoint) { return is_model(checkpoint, "llama4*"); }

static bool is_in_block(const char *name) { return is_among(name, "*.[0-9]*.*"); }

const char *nib_why_float(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    const char *name = layer->name, *own = last_part(name, '.');
    if (nib_is_in_tower(name)) return "part of a vision or audio tower";
    if (nib_is_head(name)) return "an output head";
    if (nib_is_embedding(name)) return "an embedding";
    if (is_among(name, "*.gate *router* *expert_gate *.gate.*")) return "a router";
    if (layer->experts && !nib_experts_prefix(name) && !is_among(own, "*_linear *_proj"))
        return "not a matrix";
    if (layer->experts) return NULL;
    if (nib_is_conv1d(checkpoint, layer))
        return "a transposed Conv1D, which compressed-tensors cannot hold";
    bool is_known =
        is_among(own, PROJECTIONS) || (nib_may_be_conv1d(layer) && layer->axes != NIB_AXES_UNKNOWN);
    const nib_tensor *bias = layer->extras[NIB_BIAS];
    if (!is_known || !is_in_block(name) || is_among(name, "*.indexer.* *adapter* *lora*") ||
        !is_among(layer->tensors[NIB_CODES]->name, "*.weight"))
        return "not known as a linear layer";
    if (layer->axes == NIB_AXES_TRANSPOSED || (bias && bias->elements != layer->rows))
        return "stored transposed, which compressed-tensors cannot hold";
    return layer->bytes ? NULL : "empty";
}

nib_status nib_list_matrices(struct pool *pool, const nib_checkpoint *checkpoint,
                             const nib_layer *layer, struct list *matrices) {
    if (!layer->experts) {
        NEED(APPEND(pool, matrices, struct matrix, layer->name, layer, .rows = layer->rows));
        return NIB_OK;
    }
    const struct split *split = split_of(checkpoint);
    bool is_down = is_among(layer->name, "*.down_proj *.output_linear");
    const char *module = is_granite_stack(layer->name) ? "experts." : "";
    int64_t rows = is_down ? layer->rows : layer->rows / 2;
    for (int64_t expert = 0; expert < layer->experts; expert++)
        for (int64_t first = 0; first < layer->rows; first += rows) {
            const char *own = is_down ? split->down : first ? split->up : split->gate;
            const char *name =
                nib_pool_print(pool, "%.*s%s%" PRId64 ".%s", parent_length(layer->name),
                               layer->name, module, expert, own);
            NEED(name && APPEND(pool, matrices, struct matrix, name, layer, expert, first, rows));
        }
    return NIB_OK;
}

nib_status nib_fusion_key(struct pool *pool, const char *name, const char **key) {
    *key = NULL;
    for (size_t i = 0; i < COUNT(FUSED) && !*key; i++)
        if (is_among(last_part(name, '.'), FUSED[i]))
            NEED(*key = nib_pool_print(pool, "%.*s%s", parent_length(name), name, FUSED[i]));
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
