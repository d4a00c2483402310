// Describes the output's quantization, in its convention's terms.
#include "rewrite/description.h"

#include "conventions/names.h"
#include "model/fusions.h"
#include "rewrite/tails.h"

#include <ctype.h>
#include <inttypes.h>

enum { MOST_SCHEMES = 64 };

// The targets that are quantized alike. The first scheme is the experts', or else the first
// layer's.
struct description {
    struct job *job;
    struct target *const *targets;
    const struct target *schemes[MOST_SCHEMES];
    size_t scheme_count;
    bool has_head, has_act_order, has_float_tower;
    bool is_renamed; // loaders may know its modules by other names than its tensors have
    struct tails tails;
};

static bool are_alike(const struct target *one, const struct target *other) {
    return same(one->stored.format, other->stored.format) && one->activations == other->activations;
}

static nib_status add_scheme(struct description *all, const struct target *target) {
    for (size_t i = 0; i < all->scheme_count; i++)
        if (are_alike(all->schemes[i], target)) return NIB_OK;
    if (all->scheme_count == MOST_SCHEMES)
        return REFUSE(all->job, all->job->input, "it has more than %d formats", MOST_SCHEMES);
    all->schemes[all->scheme_count++] = target;
    return NIB_OK;
}

static nib_status find_schemes(struct description *all) {
    for (size_t i = 0; i < all->job->targets.count && !all->scheme_count; i++)
        if (nib_experts_prefix(all->targets[i]->source.name)) TRY(add_scheme(all, all->targets[i]));
    for (size_t i = 0; i < all->job->floats.count; i++)
        all->has_float_tower |= nib_is_in_tower(float_at(all->job, i));
    all->is_renamed = all->has_float_tower || has_model(all->job, "modernbert*") ||
                      !is_among(all->targets[0]->source.name, "model.layers.*");
    for (size_t i = 0; i < all->job->targets.count; i++) {
        const struct target *target = all->targets[i];
        TRY(add_scheme(all, target));
        all->has_head |= same(last_part(target->source.name, '.'), "lm_head");
        all->has_act_order |= target->stored.act_order;
        all->has_float_tower &= !nib_is_in_tower(target->source.name);
    }
    return NIB_OK;
}

// Output heads, which may be tied, and so not stored.
static const char HEADS[] = "lm_head|lm_head[.]out_proj|embed_out|output_projection|proj_out|"
                            "decoder|pred_layer[.]proj|vocab_projector|ctc_head";

// Whether a float layer needs a name that outlasts renaming. One pattern serves a whole tower.
static bool needs_tail(const struct description *all, const char *name) {
    return all->is_renamed && !nib_is_embedding(name) &&
           !(all->has_float_tower && nib_is_in_tower(name));
}

static const char *truth(bool value) { return value ? "true" : "false"; }

// A head that is tied to the embeddings has no tensor, yet loaders must leave it alone too.
static void list_floats(struct text *text, const struct description *all) {
    if (!all->has_head) nib_text_string(text, "lm_head");
    if (has_model(all->job, "whisper")) nib_text_string(text, "proj_out");
    for (size_t i = 0; i < all->job->floats.count; i++)
        if (!is_among(float_at(all->job, i), "lm_head *embed_tokens"))
            nib_text_string(text, float_at(all->job, i));
}

// The tail as a pattern. Beside a tower, transformers renames "model" to "language_model".
static void list_tail(struct text *text, const struct description *all, const char *name,
                      const char *end) {
    const char *tail = nib_tail_of(&all->tails, name);
    bool is_loose = tail && is_among(tail, "model.*");
    if (tail) nib_text_regex(text, is_loose ? "re:.*" : "re:(.*[.])?", tail, end);
}

// The tail as plain text. A dot before its number keeps block 1 from matching block 11.
static const char *plain_tail(const struct description *all, const char *name) {
    const char *tail = nib_tail_of(&all->tails, name);
    return !tail ? name : tail - (tail > name && isdigit((unsigned char)*tail));
}

// ---- compressed-tensors ----------------------------------------------------------------------

#define FP8_INPUTS "{\"num_bits\":8,\"type\":\"float\",\"symmetric\":true,"

static const char *const ACTIVATIONS[] = {
    [ACTIVATIONS_FLOAT] = "null",
    [ACTIVATIONS_FP8_STATIC] = FP8_INPUTS "\"dynamic\":false,\"strategy\":\"tensor\"}",
    [ACTIVATIONS_FP8_TOKEN] = FP8_INPUTS "\"dynamic\":true,\"strategy\":\"token\"}",
    [ACTIVATIONS_FP8_GROUP] =
        FP8_INPUTS "\"dynamic\":true,\"strategy\":\"group\",\"group_size\":128}",
    [ACTIVATIONS_MXFP8] = FP8_INPUTS "\"dynamic\":true,\"strategy\":\"group\",\"group_size\":32,"
                                     "\"scale_dtype\":\"torch.uint8\"}",
    [ACTIVATIONS_NVFP4] = "{\"num_bits\":4,\"type\":\"float\",\"symmetric\":true,"
                          "\"dynamic\":\"local\",\"strategy\":\"tensor_group\",\"group_size\":16,"
                          "\"scale_dtype\":\"torch.float8_e4m3fn\"}",
};

// transformers decompresses all experts by the first group that mentions them, and lets float ones
// through only if that group is FP8. This one matches no module, so it changes nothing else.
static const char FLOAT_EXPERTS[] =
    "\"float_experts\":{\"targets\":[\"re:no experts are quantized\"],\"weights\":" FP8_INPUTS
    "\"dynamic\":false,\"strategy\":\"channel\"},\"format\":\"float-quantized\"}";

static const char *compression_of(const struct target *scheme) {
    const char *format = scheme->stored.format;
    return same(format, "nvfp4")       ? "nvfp4-pack-quantized"
           : same(format, "mxfp4")     ? "mxfp4-pack-quantized"
           : same(format, "mxfp8")     ? "mxfp8-quantized"
           : is_among(format, "fp8-*") ? "float-quantized"
                                       : "pack-quantized";
}

static void describe_weights(struct text *text, const struct target *scheme, bool act_order) {
    const nib_format *format = &scheme->format;
    bool is_integer = is_among(scheme->stored.format, "*int*");
    nib_text_add(text, "{\"num_bits\":%d,\"type\":\"%s\",\"symmetric\":%s,\"dynamic\":false,",
                 format->bits, is_integer ? "int" : "float", truth(format->zero == NIB_ZERO_NONE));
    if (format->block_rows > 1)
        nib_text_add(text, "\"strategy\":\"block\",\"block_structure\":[%" PRId64 ",%" PRId64 "]",
                     format->block_rows, format->block_columns);
    else if (format->block_columns)
        nib_text_add(text, "\"strategy\":\"%s\",\"group_size\":%" PRId64,
                     format->has_global_scale ? "tensor_group" : "group", format->block_columns);
    else
        nib_text_add(text, "\"strategy\":\"%s\"", format->block_rows ? "channel" : "tensor");
    if (format->scale != NIB_SCALE_FLOAT)
        nib_text_add(text, ",\"scale_dtype\":\"torch.%s\"",
                     format->scale == NIB_SCALE_E8M0 ? "uint8" : "float8_e4m3fn");
    nib_text_add(text, act_order ? ",\"actorder\":\"group\"}" : "}");
}

static bool is_first_scheme_the_experts(const struct description *all) {
    for (size_t i = 0; i < all->job->targets.count; i++)
        if (nib_is_single_expert(all->targets[i]->source.name) !=
            are_alike(all->schemes[0], all->targets[i]))
            return false;
    return all->scheme_count > 1;
}

// Patterns are short, and still match where a loader renames the modules.
static const char *pattern_of(const struct description *all, size_t scheme) {
    if (!same(all->job->convention, "compressed-tensors") || !is_first_scheme_the_experts(all))
        return all->scheme_count == 1 ? "Linear" : NULL;
    return scheme == 0 ? SINGLE_EXPERTS : all->scheme_count == 2 ? "Linear" : NULL;
}

static void describe_groups(struct text *text, const struct description *all, bool with_format) {
    nib_text_add(text, "\"config_groups\":{");
    for (size_t s = 0; s < all->scheme_count; s++) {
        const struct target *scheme = all->schemes[s];
        const char *pattern = pattern_of(all, s);
        bool act_order = false;
        nib_text_next(text);
        nib_text_add(text, "\"group_%zu\":{\"targets\":[", s);
        if (pattern) nib_text_string(text, pattern);
        for (size_t i = 0; i < all->job->targets.count; i++) {
            const struct target *target = all->targets[i];
            if (!are_alike(scheme, target)) continue;
            act_order |= target->stored.act_order;
            if (!pattern || nib_is_head(target->source.name))
                nib_text_string(text, target->source.name);
            // transformers would take a pattern that mentions experts for theirs.
            if (!pattern && all->is_renamed && !strstr(target->source.name, "experts"))
                list_tail(text, all, target->source.name, "$");
        }
        nib_text_add(text, "],\"weights\":");
        describe_weights(text, scheme, act_order);
        nib_text_add(text, ",\"input_activations\":%s", ACTIVATIONS[scheme->activations]);
        if (with_format)
            nib_text_add(text, ",\"output_activations\":null,\"format\":\"%s\"",
                         compression_of(scheme));
        nib_text_add(text, "}");
    }
    if (with_format && all->job->has_float_scheme) nib_text_add(text, ",%s", FLOAT_EXPERTS);
    nib_text_add(text, "},\"kv_cache_scheme\":%s",
                 ACTIVATIONS[all->job->has_kv_scales ? ACTIVATIONS_FP8_STATIC : ACTIVATIONS_FLOAT]);
}

// transformers matches `ignore` against its own names, so most floats get a pattern too.
static void list_renamed_floats(struct text *text, const struct description *all) {
    bool has_router = false;
    for (size_t i = 0; i < all->job->floats.count; i++) {
        const char *name = float_at(all->job, i);
        has_router |= is_among(name, "*.block_sparse_moe.gate *.router.layer");
        if (needs_tail(all, name)) list_tail(text, all, name, "$");
        if (ends_with(name, ".experts")) list_tail(text, all, name, "[.]"); // each of them, in vLLM
    }
    if (!all->has_head && all->is_renamed) nib_text_add(text, ",\"re:.*(%s)$\"", HEADS);
    if (has_router) nib_text_regex(text, "re:.*", ".router", "$");
    if (all->has_float_tower) nib_text_add(text, ",\"re:.*(%s)\"", nib_tower_words);
}

static void describe_compressed_tensors(struct text *text, const struct description *all) {
    const char *compression = compression_of(all->schemes[0]);
    for (size_t i = 1; i < all->scheme_count; i++)
        if (!same(compression, compression_of(all->schemes[i]))) compression = "mixed-precision";
    nib_text_add(text,
                 "{\"quant_method\":\"compressed-tensors\",\"format\":\"%s\","
                 "\"quantization_status\":\"compressed\",",
                 compression);
    if (all->job->loading == LOADING_EXPANDED) nib_text_add(text, "\"dequantize\":true,");
    describe_groups(text, all, true);
    nib_text_add(text, ",\"ignore\":[");
    list_floats(text, all);
    list_renamed_floats(text, all);
    nib_text_add(text, "]}");
}

// ---- GPTQ and AWQ ----------------------------------------------------------------------------

static void describe_grid(struct text *text, const struct target *scheme) {
    int64_t group = scheme->format.block_columns;
    nib_text_add(text, "\"bits\":%d,\"group_size\":%" PRId64, scheme->format.bits,
                 group ? group : -1);
}

static void describe_gptq_scheme(struct text *text, const struct target *scheme) {
    describe_grid(text, scheme);
    nib_text_add(text, ",\"sym\":%s", truth(scheme->format.zero == NIB_ZERO_NONE));
}

// Adds a rule for the first `length` bytes of a name, and then one of some `endings`.
static void add_override(struct text *text, const struct target *target, const char *name,
                         int length, const char *endings) {
    const char *start = nib_pool_print(text->pool, "%.*s", length, name);
    const char *end = nib_pool_print(text->pool, *endings ? "(%s)$" : "%s$", endings);
    text->failed |= !start || !end;
    if (text->failed) return;
    nib_text_regex(text, name > target->source.name ? "+:.*[.]" : "+:", start, end);
    nib_text_add(text, ":{");
    describe_gptq_scheme(text, target);
    nib_text_add(text, "}");
}

// vLLM matches overrides against the module that it runs a layer in, under its own name for it.
static void list_overrides(struct text *text, const struct description *all,
                           const struct target *target) {
    const char *name = target->source.name, *tail = nib_tail_of(&all->tails, name);
    const struct fusion *fusion = nib_fusion_of(all->job->checkpoint, name);
    if (tail && all->is_renamed) name = tail;
    add_override(text, target, name, (int)strlen(name), "");
    if (nib_experts_prefix(name))
        add_override(text, target, name, nib_experts_prefix(name), "");
    else if (fusion)
        add_override(text, target, name, parent_length(name), fusion->modules);
}

// transformers ignores `dynamic`, and swaps the modules whose names end as these do. vLLM looks for
// them within its own names, and for a joined projection's parts even where they are stored as one.
static void describe_gptq_modules(struct text *text, const struct description *all) {
    nib_text_add(text, ",\"block_name_to_quantize\":\"\",\"modules_in_block_to_quantize\":[[");
    for (size_t i = 0; i < all->job->targets.count; i++) {
        const char *name = all->targets[i]->source.name, *tail = plain_tail(all, name);
        if (!nib_is_single_expert(name)) nib_text_string(text, tail);
        for (int part = 0; part < 2 && ends_with(name, ".gate_up_proj"); part++) {
            const char *own = nib_pool_print(text->pool, "%.*s%s_proj", parent_length(name), name,
                                             part ? "up" : "gate");
            text->failed |= !own;
            if (own) nib_text_string(text, own);
        }
    }
    nib_text_add(text, "]]");
}

// transformers reads the zero points of all layers or of none, as the usual scheme says.
static void describe_gptq(struct text *text, const struct description *all) {
    const struct target *usual = all->schemes[0];
    for (size_t i = 0; i < all->scheme_count; i++)
        if (usual->format.zero == NIB_ZERO_NONE && all->schemes[i]->format.zero != NIB_ZERO_NONE)
            usual = all->schemes[i];
    nib_text_add(text, "{\"quant_method\":\"gptq\",\"checkpoint_format\":\"%s\",",
                 same(all->job->convention, "gptq") ? "gptq" : "gptq_v2");
    describe_gptq_scheme(text, usual);
    describe_gptq_modules(text, all);
    nib_text_add(text, ",\"desc_act\":%s,\"lm_head\":%s,\"dynamic\":{", truth(all->has_act_order),
                 truth(all->has_head));
    for (size_t i = 0; i < all->job->floats.count; i++) {
        const char *name = float_at(all->job, i);
        if (nib_is_embedding(name) || nib_is_head(name)) continue;
        nib_text_regex(text, "-:", name, "$");
        nib_text_add(text, ":{}");
    }
    for (size_t i = 0; i < all->job->targets.count; i++)
        if (!are_alike(all->targets[i], usual)) list_overrides(text, all, all->targets[i]);
    nib_text_add(text, "}}");
}

static nib_status describe_awq(struct text *text, const struct description *all) {
    if (all->scheme_count > 1)
        return REFUSE(all->job, all->schemes[1]->source.name,
                      "it is %s and others are %s, but awq has one format for a whole model",
                      all->schemes[1]->stored.format, all->schemes[0]->stored.format);
    nib_text_add(text, "{\"quant_method\":\"awq\",\"version\":\"gemm\",\"zero_point\":true,");
    describe_grid(text, all->schemes[0]);
    nib_text_add(text, ",\"modules_to_not_convert\":[");
    list_floats(text, all);
    // transformers takes these for patterns, and vLLM for parts of names.
    if (all->is_renamed) nib_text_add(text, ",\".*(%s)$\"", HEADS);
    if (all->has_float_tower) nib_text_add(text, ",\".*(%s).*\"", nib_tower_words);
    for (size_t i = 0; i < all->job->floats.count; i++)
        if (needs_tail(all, float_at(all->job, i)))
            nib_text_string(text, plain_tail(all, float_at(all->job, i)));
    nib_text_add(text, "]}");
    return NIB_OK;
}

// ---- gpt-oss ---------------------------------------------------------------------------------

static void describe_gpt_oss(struct text *text, const struct description *all) {
    nib_text_add(text, "{\"quant_method\":\"mxfp4\",\"modules_to_not_convert\":[");
    list_floats(text, all);
    nib_text_add(text, "]}");
}

// ---- ModelOpt --------------------------------------------------------------------------------

static void describe_algorithm(struct text *text, const struct target *scheme) {
    const char *format = scheme->stored.format;
    nib_text_add(text, "\"quant_algo\":\"%s\"",
                 same(format, "nvfp4")         ? (scheme->activations ? "NVFP4" : "W4A16_NVFP4")
                 : same(format, "mxfp4")       ? "W4A16_MXFP4"
                 : same(format, "mxfp8")       ? "MXFP8"
                 : same(format, "fp8-tensor")  ? "FP8"
                 : same(format, "fp8-channel") ? "FP8_PER_CHANNEL_PER_TOKEN"
                 : same(format, "fp8-block")   ? "FP8_PB_WO"
                                               : "W8A16");
    if (scheme->format.block_columns)
        nib_text_add(text, ",\"group_size\":%" PRId64, scheme->format.block_columns);
}

static void describe_algorithms(struct text *text, const struct description *all) {
    if (all->scheme_count == 1) {
        describe_algorithm(text, all->schemes[0]);
        return;
    }
    nib_text_add(text, "\"quant_algo\":\"MIXED_PRECISION\",\"quantized_layers\":{");
    for (size_t i = 0; i < all->job->targets.count; i++) {
        nib_text_string(text, all->targets[i]->source.name);
        nib_text_add(text, ":{");
        describe_algorithm(text, all->targets[i]);
        nib_text_add(text, "}");
    }
    nib_text_add(text, "}");
}

// `own_file` is hf_quant_config.json, which says the same in older words.
static void describe_modelopt(struct text *text, struct text *own_file,
                              const struct description *all) {
    static const char PRODUCER[] =
        "\"producer\":{\"name\":\"modelopt\",\"converted_by\":\"nibblas\"}";
    nib_text_add(text, "{\"quant_method\":\"modelopt\",%s,", PRODUCER);
    describe_algorithms(text, all);
    nib_text_next(text);
    describe_groups(text, all, false);
    nib_text_add(text, ",\"ignore\":[");
    list_floats(text, all);
    nib_text_add(text, "]}");

    nib_text_add(own_file, "{%s,\"quantization\":{", PRODUCER);
    describe_algorithms(own_file, all);
    nib_text_add(own_file, ",\"kv_cache_quant_algo\":%s,\"exclude_modules\":[",
                 all->job->has_kv_scales ? "\"FP8\"" : "null");
    list_floats(own_file, all);
    nib_text_add(own_file, "]}}");
}

static nib_status describe(struct description *all, struct text *text, struct text *modelopt_file) {
    const char *convention = all->job->convention;
    TRY(find_schemes(all));
    TRY(nib_open_tails(all->job, &all->tails));
    if (same(convention, "compressed-tensors")) describe_compressed_tensors(text, all);
    if (same(convention, "awq")) TRY(describe_awq(text, all));
    if (same(convention, "modelopt")) describe_modelopt(text, modelopt_file, all);
    if (same(convention, "gpt-oss")) describe_gpt_oss(text, all);
    if (is_among(convention, "gptq*")) describe_gptq(text, all);
    return text->failed || modelopt_file->failed ? NIB_OUT_OF_MEMORY : NIB_OK;
}

nib_status nib_describe_output(struct job *job, struct text *text, struct text *modelopt_file) {
    if (!job->targets.count) return NIB_OK;
    struct description all = {job, .targets = (struct target **)job->targets.items};
    nib_status status = describe(&all, text, modelopt_file);
    nib_close_tails(&all.tails);
    return status;
}
