// The settings of gpt-oss, which only name the method. Its original release has none.
#include "conventions/settings.h"
#include "conventions/description.h"

// Other models with this method name their tensors as Quark does.
static nib_status read_settings(struct settings *settings, json_object *object) {
    (void)object;
    TRY(nib_add_fallback(settings, (struct scheme){.format = "mxfp4"}));
    return nib_add_fallback(settings, (struct scheme){"mxfp4", .convention = "quark"});
}

static nib_status write_settings(const struct description *model, struct json config) {
    set_string(config, "quant_method", "mxfp4");
    nib_list_floats(model, config, "modules_to_not_convert");
    return NIB_OK;
}

const struct traits nib_gpt_oss_traits = {
    .name = "gpt-oss",
    .methods = {{"mxfp4, gpt_oss_mxfp4", read_settings, NULL}},
    .suffixes = {{"_blocks", NIB_CODES, PROOF_HERE},
                 {".blocks", NIB_CODES, PROOF_HERE},
                 {"_scales", NIB_SCALES, PROOF_HERE},
                 {".scales", NIB_SCALES, PROOF_HERE}},
    .code_axes = OUTPUTS_BY_BLOCKS,
    .implied_format = "mxfp4",
    .write = write_settings,
};
