// The settings of MLX, in which any member that is an object overrides the module that it names.
#include "conventions/settings.h"

static const char MODES[] = "affine, mxfp4, mxfp8, nvfp4";

static const struct {
    const char *format;
    int64_t bits, group; // the defaults, and all that the float modes allow
} DEFAULTS[] = {{NULL, 4, 64}, {"mxfp4", 4, 32}, {"mxfp8", 8, 32}, {"nvfp4", 4, 16}};

// An override takes nothing from the settings around it.
static nib_status read_scheme(struct settings *settings, json_object *object,
                              struct scheme *scheme) {
    int mode = 0;
    TRY(nib_read_choice(settings, object, "mode", MODES, &mode));
    int64_t bits = DEFAULTS[mode].bits, group = DEFAULTS[mode].group;
    TRY(nib_read_integer(settings, object, "bits", &bits));
    TRY(nib_read_integer(settings, object, "group_size", &group));
    if (!DEFAULTS[mode].format)
        return nib_name_integers(settings, NIB_ZERO_OFFSET, bits, group, scheme);
    if (bits != DEFAULTS[mode].bits || group != DEFAULTS[mode].group)
        return nib_refuse_member(settings, object,
                                 bits != DEFAULTS[mode].bits ? "bits" : "group_size",
                                 "that of the mode");
    return name_format(scheme, DEFAULTS[mode].format);
}

// MLX converts each type of model in its own way, and for some it changes values under the same
// names. transformers' own "metal" only borrows the convention.
static nib_status note_altered_values(struct settings *settings) {
    static const char KEPT[] = "cohere deepseek_v3 gemma gemma2 gemma3_text gpt_oss granite llama "
                               "mistral mixtral olmo2 olmoe phi phi3 qwen2 qwen2_moe qwen3 "
                               "qwen3_moe smollm3 starcoder2";
    nib_config *config = settings->config;
    const char *model = config->model_type ? config->model_type : "";
    if (config->dialect || is_among(model, KEPT)) return NIB_OK;
    NEED(config->altered = nib_pool_print(
             settings->pool,
             "MLX may have changed the weights of model_type '%.64s' while converting them, so "
             "start from the original; it is known to keep those of %s",
             model, KEPT));
    return NIB_OK;
}

static nib_status read_settings(struct settings *settings, json_object *object) {
    TRY(note_altered_values(settings));
    struct scheme usual = {0};
    TRY(read_scheme(settings, object, &usual));
    TRY(nib_add_fallback(settings, usual));
    json_object_object_foreach(object, name, override) {
        if (!json_object_is_type(override, json_type_object)) continue;
        struct scheme scheme = {0}, *added = NULL;
        TRY(nib_add_override(settings, read_scheme(settings, override, &scheme), &scheme, &added));
        TRY(nib_set_add_name(&added->rules, name, 0));
    }
    return NIB_OK;
}

const struct traits nib_mlx_traits = {
    .name = "mlx",
    .methods = {{"mlx", read_settings, NULL}, {"metal", read_settings, "metal"}},
    .home = IN_QUANTIZATION_MEMBER,
    .keys = "bits",
    .suffixes = {{".scales", NIB_SCALES, PROOF_HERE},
                 {".biases", NIB_ZEROS, PROOF_HERE},
                 {".qbiases", NIB_ZEROS, PROOF_ANYWHERE}},
};
