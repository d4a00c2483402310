#include "rewrite/loaders.h"

#include "model/fusions.h"
#include "rewrite/divisors.h"
#include "rewrite/supplies.h"
#include "runtime/numbers.h"

#include <inttypes.h>
#include <linkhash.h>

#define CANNOT "vLLM 0.36 cannot load "

// Its models of these types rename, join or add modules in ways that a config cannot follow.
static const struct failure FAILURES[] = {
    {"*", ALWAYS, "ergo molmo3 zamba2 zaya"},
    {"gptq* awq", ALWAYS, "embedding_gemma2 falcon_h1 granitemoehybrid"},
    {"gptq*", ALWAYS,
     "bert cohere2_vision exaone lfm3_vl mamba2 minicpm3 paddleocr_vl roberta whisper"},
    {"modelopt", ALWAYS, "exaone_moe modernbert-decoder"},
    {"*", WHEN_MIXED, "bert exaone falcon_h1 granitemoehybrid minicpm3 roberta whisper"},
    {"gptq*", WHEN_MIXED, "axk1 colpali gpt_oss hrm_text lfm2_moe lfm3 paligemma"},
    {"*", WHEN_PARTIAL, "exaone whisper"},
};

const char *nib_why_float_in_vllm(const struct job *job, const nib_layer *layer) {
    if (same(job->convention, "awq") && layer->rows % 8) return "awq holds outputs only in eights";
    bool is_rearranged = has_model(job, "bloom") && ends_with(layer->name, ".query_key_value");
    return is_rearranged ? "vLLM rearranges it while loading" : NULL;
}

bool nib_vllm_mixes(const struct job *job) {
    return !nib_failure_of(job, FAILURES, COUNT(FAILURES), true);
}

// Its integer kernels take no groups of 16.
bool nib_vllm_runs(const struct matrix *matrix, const char *format) {
    if (is_among(format, "*int*-g16")) return false;
    if (matrix->layer->role == NIB_LAYER_EMBEDDING) return is_among(format, "int[48]-*");
    return !nib_is_single_expert(matrix->name) || !is_among(format, "uint8* *int*-channel");
}

// ---- Experts ---------------------------------------------------------------------------------

// On Hopper it wants groups for integer experts, and everywhere input scales for FP8 ones that have
// one scale per tensor. Rows and columns swap between projections, so all choose the same group.
void nib_widen_for_vllm(const struct job *job, struct target *target) {
    nib_stored *stored = &target->stored;
    if (!is_for(job, "vllm") || !nib_is_single_expert(target->source.name)) return;
    if (same(stored->format, "fp8-tensor") && target->activations != ACTIVATIONS_FP8_STATIC)
        (void)snprintf(stored->format, sizeof stored->format, "fp8-channel");
    if (!is_among(stored->format, "*int?-channel")) return;
    static const char *const ENDINGS[] = {"-g128", "-g64", "-g32"};
    for (size_t i = 0; i < COUNT(ENDINGS); i++) {
        int group = 128 >> i;
        if (stored->rows % group || stored->columns % group) continue;
        memcpy(strchr(stored->format, '-'), ENDINGS[i], strlen(ENDINGS[i]) + 1);
        return;
    }
}

// It has no weight-only product for FP8 experts, and scales their inputs as finely as the weights.
static nib_status suit_experts(struct job *job) {
    bool quantizes_inputs = false;
    for (size_t i = 0; i < job->targets.count; i++) {
        struct target *target = target_at(job, i);
        const char *format = target->stored.format;
        if (!nib_is_single_expert(target->source.name)) continue;
        if (is_among(format, "*int?-channel"))
            return REFUSE(job, target->source.name,
                          CANNOT "integer experts without groups, and none of 32 fit these; try "
                                 "an FP8 format");
        if (!is_among(format, "fp8-*") || target->activations != ACTIVATIONS_FLOAT) continue;
        target->activations =
            same(format, "fp8-block") ? ACTIVATIONS_FP8_GROUP : ACTIVATIONS_FP8_TOKEN;
        quantizes_inputs = true;
    }
    if (!quantizes_inputs) return NIB_OK;
    return nib_report_note(job->report, NULL,
                           "the config has the experts' inputs quantized on the fly, since vLLM "
                           "runs FP8 experts in no other way");
}

// It asks about a block's experts by the name of their module.
static nib_status list_float_experts(struct job *job) {
    for (size_t i = 0, count = job->floats.count; i < count; i++) {
        const char *name = float_at(job, i);
        if (!is_among(name, "*.experts.0.down_proj *.experts.0.w2 *.experts.0.fc2")) continue;
        NEED(name = nib_pool_print(&job->pool, "%.*s", nib_experts_prefix(name), name));
        NEED(APPEND(&job->pool, &job->floats, const char *, name));
    }
    return NIB_OK;
}

// In gpt-oss's own convention, it takes the experts of every block for quantized.
static nib_status check_gpt_oss(const struct job *job) {
    for (size_t i = 0; i < job->floats.count; i++)
        if (ends_with(float_at(job, i), ".experts"))
            return REFUSE(job, float_at(job, i),
                          "they stay float, but " CANNOT "float gpt-oss experts beside mxfp4 ones; "
                          "ignore all experts or none");
    return NIB_OK;
}

// ---- Fused modules ---------------------------------------------------------------------------

// `other` is NULL for a float layer.
static nib_status check_pair(struct job *job, const struct target *first, const char *name,
                             const struct target *other, bool shares_scale) {
    if (!other || !same(first->stored.format, other->stored.format) ||
        first->activations != other->activations)
        return REFUSE(
            job, name,
            "it is %s, but vLLM 0.36 runs it in one format with " QUOTED ", which is %s; try bf16",
            other ? other->stored.format : "float", first->source.name, first->stored.format);
    float scales[2] = {0}; // for those that quantizing will choose, alike for a whole fused set
    for (int i = 0; i < 2 && shares_scale; i++) {
        const struct matrix *source = &(i ? other : first)->source;
        nib_part row = nib_matrix_part(source, 0, (nib_range){0, 1});
        if (source->layer->tensors[NIB_GLOBAL_SCALE])
            TRY(nib_peek(job->context, source->layer, &row, &(bool){0}, &scales[i]));
        if (!first->format.has_global_scale || !nib_given_for(job, source->layer)) continue;
        nib_quantized given;
        TRY(nib_view_given(job->context, job, source->layer, &row, &given));
        scales[i] = given.global_scale ? *given.global_scale : 1;
    }
    if (scales[0] == scales[1]) return NIB_OK;
    return REFUSE(job, name,
                  "its global scale differs from that of " QUOTED
                  ", but vLLM 0.36 keeps one for both; try bf16",
                  first->source.name);
}

// Compares a layer with the first target under the same key, or becomes that target.
static nib_status join(struct job *job, struct lh_table *firsts, const char *key, const char *name,
                       const struct target *target, bool shares_scale) {
    void *first = NULL;
    if (lh_table_lookup_ex(firsts, key, &first))
        return check_pair(job, first, name, target, shares_scale);
    NEED(!target || lh_table_insert(firsts, key, target) == 0);
    return NIB_OK;
}

static nib_status check_layer(struct job *job, struct lh_table *firsts, const char *name,
                              const struct target *target) {
    const char *key = NULL;
    TRY(nib_fusion_key(&job->pool, job->checkpoint, name, &key));
    if (key) TRY(join(job, firsts, key, name, target, true));
    if (!nib_is_single_expert(name)) return NIB_OK;
    NEED(key = nib_pool_print(&job->pool, "%.*s", nib_experts_prefix(name), name));
    return join(job, firsts, key, name, target, false);
}

// It runs a fused set, and all the routed experts of a block, as one module.
static nib_status check_modules(struct job *job) {
    struct lh_table *firsts = lh_kchar_table_new(64, NULL);
    NEED(firsts);
    nib_status status = NIB_OK;
    for (size_t i = 0; i < job->targets.count && status == NIB_OK; i++)
        status = check_layer(job, firsts, target_at(job, i)->source.name, target_at(job, i));
    for (size_t i = 0; i < job->floats.count && status == NIB_OK; i++)
        status = check_layer(job, firsts, float_at(job, i), NULL);
    lh_table_free(firsts);
    return status;
}

// ---- Formats ---------------------------------------------------------------------------------

static nib_status check_format(const struct job *job, const struct target *target) {
    const char *name = target->source.name;
    bool is_gptq = is_among(job->convention, "gptq*");
    if (target->stored.act_order)
        return REFUSE(job, name, "it has act-order, which vLLM 0.36 has dropped");
    nib_layer_role role = target->source.layer->role;
    if (role == NIB_LAYER_EMBEDDING && !nib_vllm_runs(&target->source, target->stored.format))
        return REFUSE(job, name, CANNOT "an embedding in %s; try int8-g32", target->stored.format);
    const char *unread = same(job->convention, "modelopt") ? "fp8-channel fp8-block" : "uint8*";
    if (nib_is_single_expert(name) && is_among(target->stored.format, unread))
        return REFUSE(job, job->input, CANNOT "experts in %s as %s; try %s", target->stored.format,
                      job->convention,
                      same(job->convention, "modelopt") ? "compressed-tensors" : "int8 or uint4");
    if (same(job->convention, "modelopt") && target->format.block_rows > 1 &&
        target->stored.columns % target->format.block_columns)
        return REFUSE(job, name,
                      CANNOT "a short block of inputs as modelopt; try compressed-tensors");
    if (is_gptq && target->format.zero != NIB_ZERO_NONE)
        return REFUSE(job, name,
                      "it has zero points, and " CANNOT "asymmetric gptq; try awq or "
                      "compressed-tensors");
    return NIB_OK;
}

// No config has it leave these formats' inputs float.
static nib_status note_activations(struct job *job) {
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *target = target_at(job, i);
        if (target->activations != ACTIVATIONS_FLOAT || nib_experts_prefix(target->source.name))
            continue;
        if (same(target->stored.format, "mxfp8"))
            return nib_report_note(job->report, NULL,
                                   "vLLM quantizes the inputs of mxfp8 layers too; in fp8-block "
                                   "it leaves them float");
        if (same(target->stored.format, "mxfp4") && is_only_for(job, "vllm"))
            return nib_report_note(job->report, NULL,
                                   "on Blackwell, vLLM quantizes the inputs of mxfp4 layers to 4 "
                                   "bits too; in nvfp4 it leaves them float");
    }
    return NIB_OK;
}

nib_status nib_suit_vllm(struct job *job) {
    if (same(job->convention, "gpt-oss")) return check_gpt_oss(job);
    TRY(nib_check_failures(job, FAILURES, COUNT(FAILURES), "vLLM 0.36"));
    for (size_t i = 0; i < job->targets.count; i++) TRY(check_format(job, target_at(job, i)));
    TRY(nib_check_divisors_for_vllm(job));
    TRY(check_modules(job));
    TRY(list_float_experts(job));
    if (!same(job->convention, "compressed-tensors")) return NIB_OK;
    TRY(suit_experts(job));
    return note_activations(job);
}
