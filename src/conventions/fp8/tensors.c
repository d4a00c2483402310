// The FP8 checkpoints of DeepSeek and Qwen. Despite its name, the blocks' scale multiplies.
#include "conventions/tensors.h"

static nib_status adapt(nib_context *context, const nib_format *format, nib_stored *stored) {
    if (format->element != NIB_ELEMENT_E4M3 || format->block_rows == 1)
        return nib_refuse_format(context, stored, "fp8-block and fp8-tensor");
    stored->scale_dtype = NIB_F32;
    return NIB_OK;
}

// Reading takes more, since some of these checkpoints have MX formats, or a scale for each output.
static nib_status describe(nib_context *context, struct storage *storage) {
    const nib_format *format = &storage->whole.format;
    if (format->element != NIB_ELEMENT_E4M3 && format->scale != NIB_SCALE_E8M0)
        return nib_refuse_format(context, &storage->stored, "FP8 and mxfp4");
    nib_add_plain_codes(storage, ".weight");
    nib_add_plain_scales(storage, format->block_rows ? ".weight_scale_inv" : ".weight_scale");
    return NIB_OK;
}

const struct convention nib_fp8_convention = {"fp8", adapt, describe};
