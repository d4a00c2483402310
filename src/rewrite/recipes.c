#include "rewrite/recipes.h"

#include "container/gguf.h"
#include "conventions/names.h"
#include "runtime/numbers.h"

#include <strings.h>

// A format's own name means its middle recipe, as it does to llama-quantize.
static const struct recipe RECIPES[] = {
    {"q2_k", "q2_k", 10},   {"q3_k_s", "q3_k", 11},   {"q3_k_m", "q3_k", 12},
    {"q3_k_l", "q3_k", 13}, {"iq4_xs", "iq4_xs", 30}, {"iq4_nl", "iq4_nl", 25},
    {"q4_0", "q4_0", 2},    {"q4_1", "q4_1", 3},      {"q4_k_s", "q4_k", 14},
    {"q4_k_m", "q4_k", 15}, {"q5_0", "q5_0", 8},      {"q5_1", "q5_1", 9},
    {"q5_k_s", "q5_k", 16}, {"q5_k_m", "q5_k", 17},   {"q6_k", "q6_k", 18},
    {"q8_0", "q8_0", 7},    {"mxfp4", "mxfp4", 38},   {"mxfp4_moe", "q8_0", 38},
    {"f16", "f16", 1},      {"bf16", "bf16", 32},
};

enum condition {
    ALWAYS,
    IN_TWO_BLOCKS, // the first ones
    IN_FOUR_BLOCKS,
    IN_A_SIXTEENTH,
    IN_AN_EIGHTH,
    IN_AN_EIGHTH_WITH_IMATRIX,
    IN_AN_EIGHTH_WITHOUT_IMATRIX,
    IN_HALF, // the first and the last eighth, and every third block between
    SHARING_VALUES,
    IN_80_BLOCKS, // as in Llama's 70B, where the values are a very small part
    WITH_8_EXPERTS,
};

#define VALUES "*.attn_v *.attn_qkv *.attn_qkv_gate *.attn_kv_b "
#define DOWN "*.ffn_down* "
#define OUTPUT "*.attn_output "

// The first that applies to a layer counts. Recipes and layers are shell patterns.
static const struct raise {
    const char *recipes, *layers;
    enum condition condition;
    const char *format;
} RAISES[] = {
    {"mxfp4_moe", "*_exps *_chexps", ALWAYS, "mxfp4"},
    {"*q*", VALUES "*.attn_k", WITH_8_EXPERTS, "q8_0"},
    {"q3_k_l", OUTPUT, WITH_8_EXPERTS, "q3_k"},
    {"q[234]_k* iq4_*", OUTPUT, WITH_8_EXPERTS, "q5_k"},
    {"q[45]_k_m", VALUES DOWN, IN_HALF, "q6_k"},
    {"q[234]_k*", VALUES, IN_80_BLOCKS, "q5_k"},
    {"q4_k_s", VALUES, IN_FOUR_BLOCKS, "q5_k"},
    {"q4_k_s", DOWN, IN_AN_EIGHTH, "q5_k"},
    {"iq4_*", DOWN, IN_AN_EIGHTH_WITHOUT_IMATRIX, "q5_k"},
    {"q4_0", DOWN, IN_AN_EIGHTH_WITH_IMATRIX, "q4_1"},
    {"q5_0", DOWN, IN_AN_EIGHTH_WITH_IMATRIX, "q5_1"},
    {"iq4_*", VALUES, SHARING_VALUES, "q5_k"},
    {"q3_k_l", VALUES DOWN OUTPUT, ALWAYS, "q5_k"},
    {"q3_k_m", VALUES, IN_TWO_BLOCKS, "q5_k"},
    {"q3_k_m", DOWN, IN_A_SIXTEENTH, "q5_k"},
    {"q3_k_m", VALUES DOWN OUTPUT, ALWAYS, "q4_k"},
    {"q2_k", VALUES, SHARING_VALUES, "q4_k"},
    {"q2_k", VALUES DOWN OUTPUT, ALWAYS, "q3_k"},
};

// A recipe, with what it asks of a model.
struct mixture {
    const struct recipe *recipe;
    int64_t blocks, experts;
    bool shares_values; // four or more heads use each one's
    bool is_tied;       // the embedding is also the head
    bool has_imatrix;
};

const struct recipe *nib_find_recipe(const char *name) {
    for (const struct recipe *one = RECIPES; one < RECIPES + COUNT(RECIPES); one++)
        if (strcasecmp(name, one->name) == 0 ||
            (ends_with(one->name, "_m") && strcasecmp(name, one->format) == 0))
            return one;
    return NULL;
}

static nib_status refuse_name(nib_context *context, const char *name) {
    char names[256];
    for (size_t i = 0, used = 0; i < COUNT(RECIPES); i++)
        used += (size_t)snprintf(names + used, sizeof names - used, " %s", RECIPES[i].name);
    return FAIL_IN(context, name, NIB_UNSUPPORTED, "nibblas writes GGUF only as one of:%s", names);
}

static int64_t setting_of(const nib_checkpoint *checkpoint, const char *name, int64_t fallback) {
    char key[128];
    const char *architecture = checkpoint->config.model_type;
    (void)snprintf(key, sizeof key, "%.64s.%s", architecture ? architecture : "", name);
    int64_t value = nib_metadata_integer(nib_find_metadata(&checkpoint->gguf->metadata, key), 0);
    return value > 0 && value <= INT32_MAX ? value : fallback;
}

static struct mixture mixture_for(const nib_checkpoint *checkpoint, const struct recipe *recipe) {
    int64_t heads = setting_of(checkpoint, "attention.head_count", 1);
    return (struct mixture){
        .recipe = recipe,
        .blocks = setting_of(checkpoint, "block_count", 1),
        .experts = setting_of(checkpoint, "expert_count", 0),
        .shares_values = heads / setting_of(checkpoint, "attention.head_count_kv", heads) >= 4,
        .is_tied = !stored_layer(checkpoint, "output"),
    };
}

// llama.cpp reads the other tables and heads with operations that take only floats, or they are too
// small to matter.
static const char *why_kept(const nib_layer *layer) {
    if (!same(layer->convention, "float")) return "quantized already";
    if (layer->in_tower) return "part of a vision or audio tower";
    switch (layer->role) {
    case NIB_LAYER_ROUTER: return "a router";
    case NIB_LAYER_OTHER: return "not known as a linear layer";
    case NIB_LAYER_HEAD: return is_among(layer->name, "cls*") ? "a task's head" : NULL;
    case NIB_LAYER_EMBEDDING:
        return is_among(layer->name, "*token_embd value_embd *.embed_tokens") ? NULL
                                                                              : "a small table";
    default: return NULL;
    }
}

static bool holds(enum condition condition, const struct mixture *mixture, int64_t block) {
    int64_t eighth = mixture->blocks / 8;
    switch (condition) {
    case IN_TWO_BLOCKS: return block < 2;
    case IN_FOUR_BLOCKS: return block < 4;
    case IN_A_SIXTEENTH: return block < eighth / 2;
    case IN_AN_EIGHTH: return block < eighth;
    case IN_AN_EIGHTH_WITH_IMATRIX: return block < eighth && mixture->has_imatrix;
    case IN_AN_EIGHTH_WITHOUT_IMATRIX: return block < eighth && !mixture->has_imatrix;
    case IN_HALF:
        return block < eighth || block >= 7 * mixture->blocks / 8 || (block - eighth) % 3 == 2;
    case SHARING_VALUES: return mixture->shares_values;
    case IN_80_BLOCKS: return mixture->blocks == 80 && mixture->shares_values;
    case WITH_8_EXPERTS: return mixture->experts == 8;
    default: return true;
    }
}

static const char *format_in(const struct mixture *mixture, const nib_layer *layer) {
    const struct recipe *recipe = mixture->recipe;
    const char *name = layer->name, *in_block = strstr(name, "blk.");
    if (same(name, "output") || (mixture->is_tied && ends_with(name, "token_embd")))
        return is_among(recipe->format, "q8_0 *f16") ? recipe->format : "q6_k";
    int64_t block = in_block ? strtoll(in_block + strlen("blk."), NULL, 10) : 0;
    for (const struct raise *raise = RAISES; raise < RAISES + COUNT(RAISES); raise++)
        if (is_among(recipe->name, raise->recipes) && is_among(name, raise->layers) &&
            holds(raise->condition, mixture, block))
            return raise->format;
    return recipe->format;
}

// Models that were trained with FP4 experts are published with them, and all else in floats.
static nib_status refuse_quantized(struct job *job, const nib_layer *layer) {
    if (same(layer->convention, "float") ||
        (layer->role == NIB_LAYER_EXPERT && is_among(layer->format, "mxfp4 nvfp4")))
        return NIB_OK;
    return REFUSE(job, job->input,
                  "it is already quantized (" QUOTED " is %s), and a second rounding would add to "
                  "the loss: start from the model's F16 or BF16 file",
                  layer->name, layer->format);
}

nib_status nib_list_gguf_choices(struct job *job, const char *recipe, struct list *choices) {
    const struct gguf *input = job->checkpoint->gguf;
    struct mixture mixture = mixture_for(job->checkpoint, recipe ? nib_find_recipe(recipe) : NULL);
    if (recipe && !mixture.recipe) return refuse_name(job->context, recipe);
    REQUIRE(job->context, is_for(job, "nibblas"), "a GGUF output is for llama.cpp, not %s",
            job->options.loader);
    mixture.has_imatrix = job->imatrix;
    for (size_t i = 0; i < input->tensors.count; i++) {
        const nib_layer *layer = gguf_tensor_at(input, i)->layer;
        if (!is_codes(gguf_tensor_at(input, i))) continue;
        TRY(refuse_quantized(job, layer));
        struct choice choice = {whole_layer(layer), why_kept(layer), layer->name,
                                .format = recipe ? format_in(&mixture, layer) : NULL};
        NEED(nib_pool_append(&job->pool, choices, &choice, sizeof choice));
    }
    return NIB_OK;
}

// That of the format with the most weights.
static const struct recipe *nearest_recipe(const struct list *choices) {
    const struct recipe *best = nib_find_recipe("f16");
    int64_t weights[COUNT(RECIPES)] = {0};
    for (size_t i = 0; i < choices->count; i++) {
        const struct choice *choice = choice_at(choices, i);
        const struct recipe *own = choice->reason ? NULL : nib_find_recipe(choice->format);
        if (!own) continue;
        weights[own - RECIPES] += choice->matrix.layer->tensors[NIB_CODES]->elements;
        if (weights[own - RECIPES] > weights[best - RECIPES]) best = own;
    }
    return best;
}

void nib_settle_gguf(struct job *job, const char *recipe, const struct list *choices) {
    job->file_type = (recipe ? nib_find_recipe(recipe) : nearest_recipe(choices))->file_type;
    job->convention = job->config->convention;
    for (size_t i = 0; i < choices->count; i++) {
        const struct choice *choice = choice_at(choices, i);
        if (!choice->reason && !is_among(choice->format, "*f16 f32")) job->convention = "gguf";
    }
}
