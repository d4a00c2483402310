#include "model/roles.h"

#include "model/experts.h"
#include "model/fusions.h"
#include "model/layer.h"
#include "runtime/numbers.h"

const char nib_tower_words[] = "vision|visual|image|img|video|audio|speech|sound|projector|"
                               "connector|resampler|perceiver|qformer|merger|aligner";

static const char VOCABULARY_HEADS[] = "*lm_head *embed_out proj_out *predictions.decoder";
static const char OTHER_HEADS[] = "*lm_head* output *.head head score classifier*";
static const char EMBEDDINGS[] = "*embed* *emb wte wpe shared *attention_bias";

// The names that are a linear layer, stored as [N, K], in every model that uses them.
static const char LINEAR[] =
    "[qkvo]_proj out_proj qkv_proj gate_proj up_proj down_proj gate_up_proj w[123] fc[12] dense "
    "query key value query_key_value dense_h_to_4h dense_4h_to_h q_[ab]_proj kv_a_proj_with_mqa "
    "kv_b_proj w[qkvo] [wW]qkv W_pack W[io] fc_in fc_out [qkvo] wi wi_[01] [qkv]_lin out_lin "
    "lin[12] c_fc_[01] in_proj in_proj_qkv in_proj_z in_proj_qkvz input_linear output_linear "
    "qkv linear_fc[12] att_proj attn_out ff_proj ff_out linear_[qkv] linear_out "
    "intermediate_dense output_dense project_[qkv] attention_out w_[01] w_out [qkv]_head post_proj "
    "linear_[12] layer_[12] pwconv[12] pointwise_conv[12] w[qkvr]_d[uv] wo_ud w13_dn w2_md";

// The same, by the ends of their paths.
static const char NESTED_LINEAR[] = "*.attn.proj *_proj.linear *.ffw_layer_[12].linear";

// GGUF has names of its own. The first row that matches a layer's counts.
static const struct {
    nib_layer_role role;
    const char *names;
} GGUF_ROLES[] = {
    {NIB_LAYER_HEAD, "output cls cls.output *.shared_head_head"},
    {NIB_LAYER_EMBEDDING, "*_embd token_types *.embed_tokens"},
    {NIB_LAYER_ROUTER, "*.ffn_gate_inp *.ffn_gate_inp_shexp *router*"},
    {NIB_LAYER_EXPERT, "*_exps *_chexps"},
    {NIB_LAYER_LINEAR,
     "*[0-9].attn_[qkvo] *[0-9].attn_[qkv]_[ab] *.attn_qkv *.attn_qkv_gate *.attn_out "
     "*.attn_output *.attn_output_[ab] *.attn_gate *.attn_kv *.attn_kv_a_mqa *.attn_kv_b "
     "*.attn_compressor_kv *.attn_compressor_gate *.cross_attn_[qkvo] *.ffn_gate *.ffn_up "
     "*.ffn_down *_shexp *.ffn_latent_up *.ffn_latent_down *.ffn_routed_up *.ffn_routed_down "
     "*.ssm_in *.ssm_x *.ssm_dt *.ssm_out *.ssm_g *_mix_key *_mix_value *_mix_receptance "
     "*.time_mix_gate *.time_mix_output *.shortconv.*_proj *.inp_gate *[0-9].proj *.eh_proj "
     "*.vis_attn_qkv *.vis_attn_output *.vis_gate *.vis_up *.vis_down"},
};

bool nib_is_in_tower(const char *name) {
    for (const char *word = nib_tower_words; *word; word += *word == '|') {
        char alone[16] = {0};
        for (size_t length = 0; *word && *word != '|'; word++) alone[length++] = *word;
        if (strstr(name, alone)) return true;
    }
    return false;
}

bool nib_is_in_draft(const char *name) { return is_among(name, "mtp.* *.mtp.*"); }

bool nib_may_be_tied(const char *name) { return is_among(name, VOCABULARY_HEADS); }

static bool is_output(const char *name) {
    return nib_may_be_tied(name) || is_among(name, OTHER_HEADS);
}

bool nib_is_head(const char *name) { return is_output(name) || nib_is_in_draft(name); }

bool nib_is_embedding(const char *name) {
    return is_among(last_part(name, '.'), EMBEDDINGS) && !is_output(name);
}

static bool is_in_block(const char *name) { return is_among(name, "*.[0-9]*.*"); }

// Some MLPs call their own, far wider, projection "gate".
static bool is_router(const nib_layer *layer) {
    enum { MOST_EXPERTS = 1024 };
    return is_among(layer->name, "*router* *expert_gate *.gate.*") ||
           (ends_with(layer->name, ".gate") && layer->rows <= MOST_EXPERTS);
}

static bool is_known_as_linear(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    const char *name = layer->name, *own = last_part(name, '.');
    if (!is_in_block(name) || is_among(name, "*.indexer.* *adapter* *lora*") ||
        !ends_with(layer->tensors[NIB_CODES]->name, ".weight"))
        return false;
    if (same(own, "g_proj")) return nib_fusion_of(checkpoint, name) != NULL; // else a small gate
    return is_among(own, LINEAR) || is_among(name, NESTED_LINEAR) ||
           (nib_may_be_conv1d(layer) && layer->axes != NIB_AXES_UNKNOWN);
}

static void describe_gguf_layer(nib_layer *layer) {
    for (size_t i = 0; i < COUNT(GGUF_ROLES) && !layer->role; i++)
        if (is_among(layer->name, GGUF_ROLES[i].names)) layer->role = GGUF_ROLES[i].role;
    if (!layer->role && layer_of(layer)->quantized) layer->role = NIB_LAYER_LINEAR;
    layer->in_tower = is_among(layer->name, "v.* a.* mm.*");
    layer->in_draft = strstr(layer->name, ".nextn.") != NULL;
}

static nib_layer_role role_of(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    const char *name = layer->name;
    if (is_output(name)) return NIB_LAYER_HEAD;
    if (nib_is_embedding(name)) return NIB_LAYER_EMBEDDING;
    if (is_router(layer)) return NIB_LAYER_ROUTER;
    bool is_product = layer_of(layer)->quantized ||
                      (layer->experts ? nib_experts_prefix(name) ||
                                            is_among(last_part(name, '.'), "*_linear *_proj")
                                      : is_known_as_linear(checkpoint, layer));
    if (!is_product) return NIB_LAYER_OTHER;
    return layer->experts || layer->stack ? NIB_LAYER_EXPERT : NIB_LAYER_LINEAR;
}

// The layer that speaks for it. Like experts are judged once, since there may be 100,000.
static const nib_layer *representative_of(const nib_layer *layer) {
    const nib_layer *stack = layer->stack ? layer->stack : layer;
    return stack->members && !stack->fault ? stack->members[0] : layer;
}

void nib_find_roles(const nib_checkpoint *checkpoint) {
    const struct catalog *layers = &checkpoint->layers;
    bool has_trunk = false;
    for (size_t i = 0; i < layers->count; i++) {
        struct layer *layer = layers->items[i];
        nib_layer *public = &layer->public;
        if (representative_of(public) != public) continue;
        if (checkpoint->gguf) {
            describe_gguf_layer(public);
        } else {
            public->role = role_of(checkpoint, public);
            public->in_tower = nib_is_in_tower(public->name);
            public->in_draft = nib_is_in_draft(public->name);
            layer->fusion = nib_fusion_of(checkpoint, public->name);
        }
        has_trunk |= !public->in_tower && is_in_block(public->name);
    }
    for (size_t i = 0; i < layers->count; i++) {
        struct layer *layer = layers->items[i];
        const nib_layer *judged = representative_of(&layer->public);
        layer->public.role = judged->role;
        layer->public.in_tower = judged->in_tower && has_trunk;
        layer->public.in_draft = judged->in_draft;
        layer->fusion = layer_of(judged)->fusion;
    }
}
