// compressed-tensors: nibblas's own planes, but for zero points in words along N, two's complement
// in unpacked integers, and a global scale that divides.
#include "conventions/tensors.h"

static nib_status describe_integers(nib_context *context, struct storage *storage) {
    const nib_format *format = &storage->whole.format;
    const nib_stored *stored = &storage->stored;
    int64_t n = stored->rows, k = stored->columns, groups = storage->whole.sizes.scale_columns;
    const char *bytes = stored->dialect.other_sign ? "U8" : "I8";
    if (stored->unpacked) {
        if (format->bits != 8) return nib_refuse_format(context, stored, "8 bits when unpacked");
        ADD_TENSOR(storage, NIB_CODES, ".weight", bytes, n, k);
        storage->codes = CODES_SIGNED;
        storage->byte_zeros = true;
    } else {
        ADD_TENSOR(storage, NIB_CODES, ".weight_packed", "I32", n, words_for(storage, k));
        ADD_TENSOR(storage, NIB_SHAPE, ".weight_shape", "I64", 2);
        storage->needs[NIB_SHAPE] = USUAL;
    }
    ADD_TENSOR(storage, NIB_ZEROS, ".weight_zero_point", storage->byte_zeros ? bytes : "I32",
               storage->byte_zeros ? n : words_for(storage, n), groups);
    ADD_TENSOR(storage, NIB_G_IDX, ".weight_g_idx", "I32", k);
    if (format->zero == NIB_ZERO_NONE) storage->needs[NIB_ZEROS] = TOLERATED;
    if (!stored->act_order) storage->needs[NIB_G_IDX] = TOLERATED;
    storage->unset_g_idx = true;
    return NIB_OK;
}

static nib_status describe(nib_context *context, struct storage *storage) {
    const nib_format *format = &storage->whole.format;
    if (format->scale == NIB_SCALE_NONE || format->zero == NIB_ZERO_OFFSET)
        return nib_refuse_format(context, &storage->stored, "quantized formats without offsets");

    if (format->block_rows)
        nib_add_plain_scales(storage, ".weight_scale");
    else
        ADD_TENSOR(storage, NIB_SCALES, ".weight_scale", nib_scale_dtype_name(storage), 1);
    if (is_integer(format->element)) return describe_integers(context, storage);

    nib_add_plain_codes(storage, format->bits < 8 ? ".weight_packed" : ".weight");
    if (format->has_global_scale)
        ADD_TENSOR(storage, NIB_GLOBAL_SCALE, ".weight_global_scale", "F32", 1);
    storage->divides = true;
    return NIB_OK;
}

const struct convention nib_compressed_tensors_convention = {"compressed-tensors",
                                                             nib_require_whole_groups, describe};
