// compressed-tensors: nibblas's own planes, but for zero points in words along N, two's complement
// in unpacked integers, and a global scale that divides.
#include "conventions/convention.h"

static nib_status describe_integers(nib_context *context, struct scheme *scheme) {
    const nib_format *format = &scheme->whole.format;
    const nib_stored *stored = &scheme->stored;
    int64_t n = stored->rows, k = stored->columns, groups = scheme->whole.sizes.scale_columns;
    const char *bytes = stored->dialect.other_sign ? "U8" : "I8";
    if (stored->unpacked) {
        if (format->bits != 8) return nib_refuse_format(context, stored, "8 bits when unpacked");
        ADD_TENSOR(scheme, NIB_CODES, ".weight", bytes, n, k);
        scheme->codes = CODES_SIGNED;
        scheme->byte_zeros = true;
    } else {
        ADD_TENSOR(scheme, NIB_CODES, ".weight_packed", "I32", n, words_for(scheme, k));
        ADD_TENSOR(scheme, NIB_SHAPE, ".weight_shape", "I64", 2);
        scheme->needs[NIB_SHAPE] = USUAL;
    }
    ADD_TENSOR(scheme, NIB_ZEROS, ".weight_zero_point", scheme->byte_zeros ? bytes : "I32",
               scheme->byte_zeros ? n : words_for(scheme, n), groups);
    ADD_TENSOR(scheme, NIB_G_IDX, ".weight_g_idx", "I32", k);
    if (format->zero == NIB_ZERO_NONE) scheme->needs[NIB_ZEROS] = TOLERATED;
    if (!stored->act_order) scheme->needs[NIB_G_IDX] = TOLERATED;
    scheme->unset_g_idx = true;
    return NIB_OK;
}

static nib_status describe(nib_context *context, struct scheme *scheme) {
    const nib_format *format = &scheme->whole.format;
    if (format->scale == NIB_SCALE_NONE || format->zero == NIB_ZERO_OFFSET)
        return nib_refuse_format(context, &scheme->stored, "quantized formats without offsets");

    if (format->block_rows)
        nib_add_plain_scales(scheme, ".weight_scale");
    else
        ADD_TENSOR(scheme, NIB_SCALES, ".weight_scale", nib_scale_dtype_name(scheme), 1);
    if (is_integer(format->element)) return describe_integers(context, scheme);

    nib_add_plain_codes(scheme, format->bits < 8 ? ".weight_packed" : ".weight");
    if (format->has_global_scale)
        ADD_TENSOR(scheme, NIB_GLOBAL_SCALE, ".weight_global_scale", "F32", 1);
    scheme->divides = true;
    return NIB_OK;
}

const struct convention nib_compressed_tensors_convention = {"compressed-tensors",
                                                             nib_require_whole_groups, describe};
