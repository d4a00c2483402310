// NVIDIA ModelOpt: nibblas's own planes, with scales in f32.
#include "conventions/tensors.h"

static nib_status adapt(nib_context *context, const nib_format *format, nib_stored *stored) {
    if (format->element != NIB_ELEMENT_E4M3 && !format->has_global_scale)
        return nib_refuse_format(context, stored, "nvfp4, mxfp8 and the fp8 formats");
    stored->scale_dtype = NIB_F32;
    return nib_require_whole_groups(context, format, stored);
}

static nib_status describe(nib_context *context, struct storage *storage) {
    const nib_format *format = &storage->whole.format;
    const nib_plane_sizes *sizes = &storage->whole.sizes;
    if (format->element == NIB_ELEMENT_INT8 && format->zero == NIB_ZERO_NONE)
        storage->codes = CODES_SIGNED;
    else if (format->element != NIB_ELEMENT_E4M3 && format->element != NIB_ELEMENT_E2M1)
        return nib_refuse_format(context, &storage->stored, "FP4, FP8 and int8");

    nib_add_plain_codes(storage, ".weight");
    const char *dtype = nib_scale_dtype_name(storage);
    if (format->block_rows > 1)
        ADD_TENSOR(storage, NIB_SCALES, ".weight_scale", dtype, sizes->scale_rows, 1,
                   sizes->scale_columns, 1);
    else if (format->block_rows == 1 && !format->block_columns)
        ADD_TENSOR(storage, NIB_SCALES, ".weight_scale", dtype, sizes->scale_rows);
    else
        nib_add_plain_scales(storage, ".weight_scale");
    if (format->has_global_scale)
        nib_add_tensor(storage, NIB_GLOBAL_SCALE, ".weight_scale_2", "F32", NULL, 0);
    return NIB_OK;
}

const struct convention nib_modelopt_convention = {"modelopt", adapt, describe};
