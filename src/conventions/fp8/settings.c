// The settings of FP8 and its offshoots.
#include "conventions/settings.h"

// Mistral's names for the block's sides.
static nib_status restate_mistral_block(struct settings *settings, json_object *object) {
    int64_t rows = 0, columns = 0;
    TRY(nib_read_choice(settings, object, "qformat_weight", "fp8_e4m3", NULL));
    TRY(nib_read_integer(settings, object, "block_size_out", &rows));
    TRY(nib_read_integer(settings, object, "block_size_in", &columns));
    if (nib_find_choice("block", json_object_get_string(nib_member(object, "qscheme_weight"))) < 0)
        return NIB_OK;
    bool failed = false;
    set_string((struct json){object, &failed}, "weight_block_size",
               nib_pool_print(settings->pool, "%lldx%lld", (long long)rows, (long long)columns));
    return failed ? NIB_OUT_OF_MEMORY : NIB_OK;
}

static nib_status read_expert_formats(struct settings *settings, json_object *object) {
    static const char DTYPES[] = "fp8, fp4, mxfp4";
    const char *model = settings->config->model_type;
    int fp4 = model && is_among(model, "deepseek_v4*");
    TRY(nib_read_choice(settings, object, "expert_dtype", DTYPES, &fp4));
    TRY(nib_read_choice(settings, object, "store_dtype", DTYPES, &fp4));
    TRY(nib_read_choice(settings, settings->model, "expert_dtype", DTYPES, &fp4));
    if (fp4) TRY(nib_add_fallback(settings, (struct scheme){.format = "mxfp4"}));
    int nvfp4 = -1;
    TRY(nib_read_choice(settings, object, "moe_quant_algo", "NVFP4", &nvfp4));
    return nvfp4 < 0
               ? NIB_OK
               : nib_add_fallback(settings, (struct scheme){"nvfp4", .convention = "modelopt"});
}

static nib_status read_fp8(struct settings *settings, json_object *object) {
    TRY(restate_mistral_block(settings, object));
    TRY(nib_read_choice(settings, object, "fmt", "e4m3, float8_e4m3fn", NULL));
    // Only GPTQModel's weight_scale_inv is what its name says.
    int inverse = -1;
    TRY(nib_read_choice(settings, object, "weight_scale_semantics", "inverse", &inverse));
    nib_dialect dialect = {.scales_divide = inverse == 0};
    struct scheme blocks = {.dialect = dialect};
    bool has_blocks = nib_member(object, "weight_block_size") != NULL;
    if (has_blocks) {
        TRY(nib_name_fp8_blocks(settings, object, "weight_block_size", &blocks));
        TRY(nib_add_fallback(settings, blocks));
    }
    // transformers gives one scale to each embedding that it is asked to convert.
    if (!has_blocks || inverse == 0 || !nib_is_blank(nib_member(object, "modules_to_convert")))
        TRY(nib_add_fallback(settings, (struct scheme){"fp8-tensor", .dialect = dialect}));
    if (inverse == 0)
        TRY(nib_add_fallback(settings, (struct scheme){"fp8-channel", .dialect = dialect}));
    if (!has_blocks && inverse < 0)
        TRY(nib_add_fallback(settings, (struct scheme){"fp8-channel", .scale_per_half = true}));
    return read_expert_formats(settings, object);
}

static nib_status read_fbgemm(struct settings *settings, json_object *object) {
    (void)object;
    settings->transposes_stacks = true;
    return nib_add_fallback(settings, (struct scheme){.format = "fp8-channel"});
}

static nib_status read_mxfp8(struct settings *settings, json_object *object) {
    struct scheme scheme = {.format = "mxfp8"};
    if (nib_member(object, "weight_block_size"))
        TRY(nib_name_fp8_blocks(settings, object, "weight_block_size", &scheme));
    TRY(nib_add_fallback(settings, scheme));
    // transformers saves its default block of 128 x 128 whatever the method.
    TRY(nib_add_fallback(settings, (struct scheme){.format = "mxfp8"}));
    return read_expert_formats(settings, object);
}

// Block FP8, with the experts in signed nibbles.
static nib_status read_w4afp8(struct settings *settings, json_object *object) {
    struct scheme dense = {.format = "fp8-block"};
    struct scheme experts = {.convention = "compressed-tensors", .dialect.other_sign = true};
    int64_t group = 128;
    if (nib_member(object, "weight_block_size"))
        TRY(nib_name_fp8_blocks(settings, object, "weight_block_size", &dense));
    TRY(nib_read_integer(settings, object, "group_size", &group));
    TRY(nib_name_integers(settings, NIB_ZERO_NONE, 4, group, &experts));
    TRY(nib_add_fallback(settings, dense));
    return nib_add_fallback(settings, experts);
}

const struct traits nib_fp8_traits = {
    .name = "fp8",
    .methods = {{"fp8, deepseek_v4_fp8, mistral", read_fp8, NULL},
                {"fbgemm_fp8", read_fbgemm, "fbgemm_fp8"},
                {"mxfp8", read_mxfp8, "mxfp8"},
                {"w4afp8", read_w4afp8, "w4afp8"}},
    .keys = "qformat_weight", // Mistral's
    .suffixes = {{".weight_scale_inv", NIB_SCALES, PROOF_ANYWHERE},
                 {"_scale_inv", NIB_SCALES, PROOF_HERE},
                 {".qscale_weight", NIB_SCALES, PROOF_ANYWHERE},
                 {".scale", NIB_SCALES, NO_PROOF}},
    .has_e8m0_bytes = true,
    .format_sets_activations = true,
    .has_fp8_kv_cache = true,
};
