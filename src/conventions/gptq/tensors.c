// GPTQ: codes in words along K, and zero points in words along N. Version 1 stores each zero point
// less one.
#include "conventions/tensors.h"

static nib_status adapt(nib_context *context, const nib_format *format, nib_stored *stored) {
    if (format->bits == 5 || format->bits == 6) // its producers order their bits in two ways
        return nib_refuse_format(context, stored, "2, 3, 4 or 8 bits; try compressed-tensors");
    stored->scale_dtype = NIB_F16;
    return NIB_OK;
}

static nib_status describe_v2(nib_context *context, struct storage *storage) {
    const nib_format *format = &storage->whole.format;
    if (!is_integer(format->element) || format->zero == NIB_ZERO_OFFSET)
        return nib_refuse_format(context, &storage->stored, "integers without offsets");
    int64_t n = storage->stored.rows, k = storage->stored.columns;
    int64_t groups = storage->whole.sizes.scale_columns;
    ADD_TENSOR(storage, NIB_CODES, ".qweight", "I32", words_for(storage, k), n);
    ADD_TENSOR(storage, NIB_SCALES, ".scales", nib_scale_dtype_name(storage), groups, n);
    ADD_TENSOR(storage, NIB_ZEROS, ".qzeros", "I32", groups, words_for(storage, n));
    ADD_TENSOR(storage, NIB_G_IDX, ".g_idx", "I32", k);
    storage->needs[NIB_G_IDX] = USUAL;
    storage->codes = CODES_TRANSPOSED;
    storage->groups_first = true;
    return NIB_OK;
}

static nib_status describe_v1(nib_context *context, struct storage *storage) {
    storage->zeros_less_one = true;
    return describe_v2(context, storage);
}

const struct convention nib_gptq_convention = {"gptq", adapt, describe_v1};
const struct convention nib_gptq_v2_convention = {"gptq-v2", adapt, describe_v2};
