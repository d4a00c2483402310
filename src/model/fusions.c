#include "model/fusions.h"

#include "model/layer.h"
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

// Counts the layers of the set that begins at `first`, and lists them if there is a `set`.
static size_t list_set(const struct catalog *layers, size_t first, const nib_layer **set) {
    const struct layer *leader = layers->items[first];
    size_t count = 0, parent = (size_t)parent_length(leader->public.name);
    for (size_t i = first; i < layers->count; i++) {
        const struct layer *layer = layers->items[i];
        if (strncmp(layer->public.name, leader->public.name, parent) != 0) break;
        if (layer->fusion != leader->fusion || strchr(layer->public.name + parent, '.')) continue;
        if (set) set[count] = &layer->public;
        count++;
    }
    return count;
}

nib_status nib_find_fused_sets(nib_checkpoint *checkpoint) {
    const struct catalog *layers = &checkpoint->layers;
    for (size_t i = 0; i < layers->count; i++) {
        struct layer *layer = layers->items[i];
        if (layer->public.fused) continue;
        layer->itself = &layer->public;
        const nib_layer **set = &layer->itself;
        size_t count = layer->fusion ? list_set(layers, i, NULL) : 1;
        if (count > 1) {
            NEED(set = (const nib_layer **)nib_pool_take(&checkpoint->pool, count, sizeof(void *)));
            list_set(layers, i, set);
        }
        for (size_t member = 0; member < count; member++) {
            layer_of(set[member])->public.fused = set;
            layer_of(set[member])->public.fused_count = count;
        }
    }
    return NIB_OK;
}
