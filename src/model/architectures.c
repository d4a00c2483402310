#include "model/architectures.h"

#include "model/experts.h"
#include "model/fusions.h"

const char nib_tower_words[] = "vision|visual|image|img|video|audio|speech|sound|projector|"
                               "connector|resampler|perceiver|qformer|merger|aligner";

// The names that are a linear layer, stored as [N, K], in every model that uses them.
static const char PROJECTIONS[] =
    "[qkvo]_proj out_proj qkv_proj gate_proj up_proj down_proj gate_up_proj w[123] fc[12] dense "
    "query key value query_key_value dense_h_to_4h dense_4h_to_h q_[ab]_proj kv_a_proj_with_mqa "
    "kv_b_proj w[qkvo] [wW]qkv W_pack W[io] fc_in fc_out [qkvo] wi wi_[01] [qkv]_lin out_lin "
    "lin[12] c_fc_[01] in_proj in_proj_qkv in_proj_z in_proj_qkvz input_linear output_linear "
    "qkv linear_fc[12] att_proj attn_out ff_proj ff_out linear_[qkv] linear_out "
    "intermediate_dense output_dense project_[qkv] attention_out w_[01] w_out [qkv]_head post_proj "
    "linear_[12] layer_[12] pwconv[12] pointwise_conv[12] w[qkvr]_d[uv] wo_ud w13_dn w2_md";

// The same, by the ends of their paths.
static const char NESTED_PROJECTIONS[] = "*.attn.proj *_proj.linear *.ffw_layer_[12].linear";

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

bool nib_is_in_block(const char *name) { return is_among(name, "*.[0-9]*.*"); }

bool nib_is_embedding(const char *name) {
    return !nib_is_head(name) &&
           is_among(last_part(name, '.'), "*embed* *emb wte wpe shared *attention_bias");
}

bool nib_is_head(const char *name) {
    return is_among(name,
                    "*lm_head* *embed_out output *.head head score classifier* mtp.* *.mtp.*");
}

bool nib_is_router(const char *name) {
    return is_among(name, "*.gate *router* *expert_gate *.gate.*");
}

bool nib_has_trunk(const nib_checkpoint *checkpoint) {
    for (size_t i = 0; i < nib_checkpoint_layer_count(checkpoint); i++) {
        const char *name = nib_checkpoint_layer_at(checkpoint, i)->name;
        if (nib_is_in_block(name) && !nib_is_in_tower(name)) return true;
    }
    return false;
}

bool nib_is_stored_transposed(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    if (!layer->experts) return nib_is_conv1d(checkpoint, layer);
    return is_among(layer->name, "*.experts.*_proj") &&
           (same(layer->convention, "gpt-oss") || is_model(checkpoint, "gpt_oss llama4*"));
}

static bool is_known_as_linear(const nib_checkpoint *checkpoint, const nib_layer *layer) {
    const char *name = layer->name, *own = last_part(name, '.');
    if (!nib_is_in_block(name) || is_among(name, "*.indexer.* *adapter* *lora*") ||
        !is_among(layer->tensors[NIB_CODES]->name, "*.weight"))
        return false;
    if (same(own, "g_proj")) return nib_fusion_of(checkpoint, name) != NULL; // else a small gate
    return is_among(own, PROJECTIONS) || is_among(name, NESTED_PROJECTIONS) ||
           (nib_may_be_conv1d(layer) && layer->axes != NIB_AXES_UNKNOWN);
}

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
    const char *name = layer->name, *own = last_part(name, '.');
    if (nib_is_head(name)) return "an output head";
    if (nib_is_embedding(name)) return "an embedding";
    if (nib_is_router(name)) return "a router";
    if (layer->experts && !nib_experts_prefix(name) && !is_among(own, "*_linear *_proj"))
        return "not a matrix";
    if (layer->experts) return NULL;
    if (nib_is_conv1d(checkpoint, layer))
        return "a transposed Conv1D, which compressed-tensors cannot hold";
    if (!is_known_as_linear(checkpoint, layer)) return "not known as a linear layer";
    const nib_tensor *bias = layer->extras[NIB_BIAS];
    if (layer->axes == NIB_AXES_TRANSPOSED || (bias && bias->elements != layer->rows))
        return "stored transposed, which compressed-tensors cannot hold";
    if (has_other_tensors(checkpoint, layer)) return "its module has tensors of an unknown kind";
    return layer->bytes ? NULL : "empty";
}

bool nib_mlx_keeps_values(const nib_checkpoint *checkpoint) {
    return is_model(checkpoint, "cohere deepseek_v3 gemma gemma2 gemma3_text gpt_oss granite llama "
                                "mistral mixtral olmo2 olmoe phi phi3 qwen2 qwen2_moe qwen3 "
                                "qwen3_moe smollm3 starcoder2");
}
