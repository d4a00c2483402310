// Checkpoints of floats, some of which have settings all the same.
#include "conventions/settings.h"

// An engine quantizes the weights of these methods while it loads them.
const struct traits nib_float_traits = {
    .name = "float",
    .methods = {{"online, experts_int8, fp8_per_tensor, fp8_per_block, fp8_per_channel, "
                 "int8_per_channel_weight_only, nvfp4_per_token, nvfp4_weight_only, lut_b_moe, "
                 "mxfp4_hadamard32",
                 NULL, "online"}},
    .suffixes = {{".weight", NIB_CODES, NO_PROOF}},
    .target = "bf16",
};
