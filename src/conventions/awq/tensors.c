// AWQ's GEMM variant: codes and zero points in words along N, with the even outputs first.
#include "conventions/convention.h"

static nib_status adapt(nib_context *context, const nib_format *format, nib_stored *stored) {
    if (format->element != NIB_ELEMENT_INT4 || format->zero == NIB_ZERO_OFFSET) return NIB_OK;
    TRY(nib_require_whole_groups(context, format, stored));
    nib_name_unsigned(stored, format->bits, format->block_columns, "");
    stored->scale_dtype = NIB_F16;
    return NIB_OK;
}

static nib_status describe(nib_context *context, struct scheme *scheme) {
    const nib_stored *stored = &scheme->stored;
    const nib_format *format = &scheme->whole.format;
    if (format->element != NIB_ELEMENT_INT4 || format->zero == NIB_ZERO_OFFSET)
        return nib_refuse_format(context, stored, "4-bit integers without offsets");
    TRY(nib_require_multiple(context, stored, "outputs", stored->rows, NIBBLES_PER_WORD));
    TRY(nib_require_multiple(context, stored, "inputs", stored->columns, 2));
    int64_t groups = scheme->whole.sizes.scale_columns, words = words_for(scheme, stored->rows);
    ADD_TENSOR(scheme, NIB_CODES, ".qweight", "I32", stored->columns, words);
    ADD_TENSOR(scheme, NIB_SCALES, ".scales", nib_scale_dtype_name(scheme), groups, stored->rows);
    ADD_TENSOR(scheme, NIB_ZEROS, ".qzeros", "I32", groups, words);
    scheme->codes = CODES_AWQ;
    scheme->groups_first = true;
    return NIB_OK;
}

const struct convention nib_awq_convention = {"awq", adapt, describe};
