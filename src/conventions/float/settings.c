// Checkpoints of floats, some of which have settings all the same.
#include "conventions/settings.h"

// An engine quantizes these while it loads them.
static nib_status read_nothing(struct settings *settings, json_object *object) {
    (void)settings, (void)object;
    return NIB_OK;
}

const struct traits nib_float_traits = {
    .name = "float",
    .methods = {{"online, experts_int8, fp8_per_tensor, fp8_per_block, fp8_per_channel, "
                 "int8_per_channel_weight_only, nvfp4_per_token, nvfp4_weight_only, lut_b_moe, "
                 "mxfp4_hadamard32",
                 read_nothing, "online"}},
    .suffixes = {{".weight", NIB_CODES, NO_PROOF}},
};
