#include "model/fusions.h"

#include "runtime/numbers.h"

// The first match counts.
static const struct fusion FUSED[] = {
    {"OlmoHybrid* Ricursive*", "[qkvg]_proj", "qkv_proj|in_proj_qkvz|qkg_proj"},
    {"Step5*", "[qkvg]_proj sparse_indexer_[qkz]", "qkv_proj|qkvg_proj|qkv_indexer_proj"},
    {"AliceAI* BailingMoeV3* Glm5Next*", "[qkvb]_proj [fg]_a_proj",
     "qkv_proj|qkvb_proj|in_proj_qkvgfab|in_proj_qkvbfg_a"},
    {"Glm5Next*", "wk weights_proj", "wk_weights_proj"},
    {"MiniMaxM3*", "[qkv]_proj index_[qk]_proj", "qkv_proj"},
    {"MuseSpark*", "[qkv]_proj o_gate_proj", "qkv_proj"},
    {"GLM4V* ChatGLM*", "gate_proj dense_h_to_4h", "merged_proj"},
    {"Dots*", "fc[13]", "fc13"},
    {"Qwen4*", "key_proj value_proj", "kv_proj"},
    {"Qwen4*", "input_mix_weight_down block_inject_weight", "input_mix_weight_down_block_inject"},
    {"*", "[qkv]_proj", "qkv_proj|qk_proj|kv_proj|qkv|merged_kv"},
    {"*", "gate_proj up_proj", "gate_up_proj|up_gate_proj|merged_linear"},
    {"*", "w1 w3", "gate_up_proj|w13"},
    {"*", "q_a_proj kv_a_proj_with_mqa", "fused_qkv_a_proj"},
    {"*", "query key value", "qkv_proj"},
    {"*", "[qkv]", "qkv|qkv_proj"},
    {"*", "w[qkv]", "qkv_proj|merged_qkv"},
    {"*", "c_fc_[01]", "gate_up_proj"},
    {"*", "wi_[01]", "wi"},
    {"*", "in_proj_qkv in_proj_z", "in_proj_qkvz"},
    {"*", "in_proj_[ab]", "in_proj_ba"},
    {"*", "wq_a wkv wgate", "fused_wqa_wkv|fused_wkv_wgate"},
    {"*", "w[qkvr]_d[uv] gate_attn attn_sink_proj", "qkvr"},
    {"*", "mlp_w13 mlp_w2", "mlp"},
    {"*", "key_value_projection key_gate_projection", "key_projection"},
};

const struct fusion *nib_fusion_of(const nib_checkpoint *checkpoint, const char *name) {
    const char *architecture = nib_checkpoint_config(checkpoint)->architecture;
    for (size_t i = 0; i < COUNT(FUSED); i++)
        if (is_among(last_part(name, '.'), FUSED[i].set) &&
            is_among(architecture ? architecture : "", FUSED[i].architectures))
            return &FUSED[i];
    return NULL;
}

nib_status nib_fusion_key(struct pool *pool, const nib_checkpoint *checkpoint, const char *name,
                          const char **key) {
    const struct fusion *fusion = nib_fusion_of(checkpoint, name);
    *key = NULL;
    if (fusion) NEED(*key = nib_pool_print(pool, "%.*s%s", parent_length(name), name, fusion->set));
    return NIB_OK;
}
