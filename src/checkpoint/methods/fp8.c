// The settings of block FP8, and of gpt-oss, which has none.
#include "checkpoint/settings.h"

nib_status nib_read_fp8(struct settings *settings, json_object *object) {
    settings->checkpoint->config.convention = "fp8";
    bool blocks = nib_member(object, "weight_block_size") != NULL;
    if (blocks) TRY(nib_read_block(settings, object, "weight_block_size"));
    TRY(nib_read_choice(settings, object, "fmt", "e4m3", NULL));
    TRY(nib_add_fallback(settings, blocks ? "fp8-block" : "fp8-tensor"));

    int fp4_experts = 0;
    TRY(nib_read_choice(settings, object, "expert_dtype", "fp8, fp4", &fp4_experts));
    TRY(nib_read_choice(settings, settings->model, "expert_dtype", "fp8, fp4", &fp4_experts));
    return fp4_experts ? nib_add_fallback(settings, "mxfp4") : NIB_OK;
}

nib_status nib_read_gpt_oss(struct settings *settings, json_object *object) {
    (void)object;
    settings->checkpoint->config.convention = "gpt-oss";
    return nib_add_fallback(settings, "mxfp4");
}
