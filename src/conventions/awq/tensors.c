// AWQ's GEMM variant: codes and zero points in words along N, with the even outputs first.
#include "conventions/tensors.h"

static nib_status adapt(nib_context *context, const nib_format *format, nib_stored *stored) {
    if (format->element != NIB_ELEMENT_INT4 || format->zero == NIB_ZERO_OFFSET) return NIB_OK;
    TRY(nib_require_whole_groups(context, format, stored));
    nib_name_unsigned(stored, format->bits, format->block_columns, "");
    stored->scale_dtype = NIB_F16;
    return NIB_OK;
}

static nib_status describe(nib_context *context, struct storage *storage) {
    const nib_stored *stored = &storage->stored;
    const nib_format *format = &storage->whole.format;
    if (format->element != NIB_ELEMENT_INT4 || format->zero == NIB_ZERO_OFFSET)
        return nib_refuse_format(context, stored, "4-bit integers without offsets");
    TRY(nib_require_multiple(context, stored, "outputs", stored->rows, NIBBLES_PER_WORD));
    TRY(nib_require_multiple(context, stored, "inputs", stored->columns, 2));
    int64_t groups = storage->whole.sizes.scale_columns, words = words_for(storage, stored->rows);
    ADD_TENSOR(storage, NIB_CODES, ".qweight", "I32", stored->columns, words);
    ADD_TENSOR(storage, NIB_SCALES, ".scales", nib_scale_dtype_name(storage), groups, stored->rows);
    ADD_TENSOR(storage, NIB_ZEROS, ".qzeros", "I32", groups, words);
    storage->codes = CODES_AWQ;
    storage->groups_first = true;
    return NIB_OK;
}

const struct convention nib_awq_convention = {"awq", adapt, describe};
