// What the conventions share in describing their tensors.
#include "conventions/tensors.h"

const char *nib_scale_dtype_name(const struct storage *storage) {
    nib_entry entry = storage->whole.sizes.planes[NIB_PLANE_SCALES].entry;
    return entry == NIB_ENTRY_E8M0 ? "U8" : name_of_entry(entry);
}

void nib_add_plain_codes(struct storage *storage, const char *suffix) {
    const struct view *whole = &storage->whole;
    const char *dtype = name_of_entry(whole->sizes.planes[NIB_PLANE_CODES].entry);
    if (!dtype) dtype = whole->format.bits < 8 ? "U8" : "I8";
    ADD_TENSOR(storage, NIB_CODES, suffix, dtype, whole->arrays.rows,
               smaller(whole->sizes.code_row_bytes, whole->arrays.columns));
}

void nib_add_plain_scales(struct storage *storage, const char *suffix) {
    const struct view *whole = &storage->whole;
    bool per_tensor = !whole->format.block_rows;
    int64_t shape[] = {whole->sizes.scale_rows, whole->sizes.scale_columns};
    nib_add_tensor(storage, NIB_SCALES, suffix, nib_scale_dtype_name(storage), shape,
                   per_tensor ? 0 : 2);
}

void nib_name_unsigned(nib_stored *stored, int bits, int64_t group, const char *ending) {
    char block[16] = "channel";
    if (group) (void)snprintf(block, sizeof block, "g%d", (int)group);
    (void)snprintf(stored->format, sizeof stored->format, "uint%c-%s%.7s", '0' + bits, block,
                   ending);
}

nib_status nib_refuse_format(nib_context *context, const nib_stored *stored, const char *held) {
    return FAIL(context, NIB_UNSUPPORTED, "%s cannot hold %s, only %s", stored->convention,
                stored->format, held);
}

nib_status nib_require_multiple(nib_context *context, const nib_stored *stored, const char *axis,
                                int64_t length, int64_t unit) {
    if (length % unit == 0) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED,
                "%s cannot hold %s with %" PRId64 " %s, which is not a multiple of %" PRId64,
                stored->convention, stored->format, length, axis, unit);
}

nib_status nib_require_whole_groups(nib_context *context, const nib_format *format,
                                    nib_stored *stored) {
    if (format->block_rows != 1 || !format->block_columns) return NIB_OK;
    return nib_require_multiple(context, stored, "inputs", stored->columns, format->block_columns);
}
