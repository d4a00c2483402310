// GPTQ: codes in words along K, and zero points in words along N. Version 1 stores each zero point
// less one.
#include "conventions/convention.h"

static nib_status adapt(nib_context *context, const nib_format *format, nib_stored *stored) {
    (void)context, (void)format;
    stored->scale_dtype = NIB_F16;
    return NIB_OK;
}

static nib_status describe_v2(nib_context *context, struct scheme *scheme) {
    const nib_format *format = &scheme->whole.format;
    if (!is_integer(format->element) || format->zero == NIB_ZERO_OFFSET)
        return nib_refuse_format(context, &scheme->stored, "integers without offsets");
    int64_t n = scheme->stored.rows, k = scheme->stored.columns;
    int64_t groups = scheme->whole.sizes.scale_columns;
    ADD_TENSOR(scheme, NIB_CODES, ".qweight", "I32", words_for(scheme, k), n);
    ADD_TENSOR(scheme, NIB_SCALES, ".scales", nib_scale_dtype_name(scheme), groups, n);
    ADD_TENSOR(scheme, NIB_ZEROS, ".qzeros", "I32", groups, words_for(scheme, n));
    ADD_TENSOR(scheme, NIB_G_IDX, ".g_idx", "I32", k);
    scheme->needs[NIB_G_IDX] = USUAL;
    scheme->codes = CODES_TRANSPOSED;
    scheme->groups_first = true;
    return NIB_OK;
}

static nib_status describe_v1(nib_context *context, struct scheme *scheme) {
    scheme->zeros_less_one = true;
    return describe_v2(context, scheme);
}

const struct convention nib_gptq_convention = {"gptq", adapt, describe_v1};
const struct convention nib_gptq_v2_convention = {"gptq-v2", adapt, describe_v2};
