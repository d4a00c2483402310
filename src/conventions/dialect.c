// Changes the tensors that a convention describes to those of a dialect.
#include "conventions/tensors.h"

enum { MOST_BLOCK = 1 << 30 };

static bool is_multiple(int64_t stored, int64_t block) {
    return !stored || (block && stored > 0 && stored <= MOST_BLOCK && stored % block == 0);
}

// The field that the layer cannot have, or NULL.
static const char *misfit(const struct storage *storage) {
    const nib_dialect *dialect = &storage->stored.dialect;
    const nib_format *format = &storage->whole.format;
    const nib_array *codes = &storage->stored.tensors[NIB_CODES];
    bool has_zero_points =
        storage->stored.tensors[NIB_ZEROS].dtype && format->zero != NIB_ZERO_OFFSET;
    bool is_two_axes = codes->rank == 2U + (storage->stored.experts > 0);
    if (dialect->transposed &&
        (!is_two_axes || !strchr(codes->dtype, '8') || storage->stored.act_order))
        return "transposed";
    if (dialect->other_sign &&
        (!has_zero_points || storage->codes == CODES_TRANSPOSED || is_odd_integer(format)))
        return "other_sign";
    if (dialect->other_order &&
        (!has_zero_points || storage->codes == CODES_TRANSPOSED || format->bits != 4))
        return "other_order";
    if (dialect->planar && (!has_runs(storage) || storage->stored.rows % RUN_FIELDS ||
                            storage->stored.columns % RUN_FIELDS))
        return "planar";
    if (dialect->skewed_zeros && (format->bits != 3 || !storage->stored.zeros_borrow))
        return "skewed_zeros";
    if (dialect->scales_divide &&
        (format->scale != NIB_SCALE_FLOAT || storage->stored.scale_dtype != NIB_F32))
        return "scales_divide";
    bool can_share =
        format->zero == NIB_ZERO_NONE && format->scale != NIB_SCALE_NONE && !storage->groups_first;
    if (!is_multiple(dialect->block_rows, can_share ? format->block_rows : 0)) return "block_rows";
    if (!is_multiple(dialect->block_columns, can_share ? format->block_columns : 0))
        return "block_columns";
    return NULL;
}

static void reshape(struct storage *storage, nib_role role, int64_t rows, int64_t columns) {
    const nib_array *tensor = &storage->stored.tensors[role];
    bool swaps = storage->stored.dialect.transposed;
    ADD_TENSOR(storage, role, tensor->suffix, tensor->dtype, swaps ? columns : rows,
               swaps ? rows : columns);
}

nib_status nib_follow_dialect(nib_context *context, struct storage *storage) {
    nib_stored *stored = &storage->stored;
    const nib_plane_sizes *sizes = &storage->whole.sizes;
    const char *field = misfit(storage);
    if (field)
        return FAIL(context, NIB_UNSUPPORTED, "%s in %s cannot have the dialect's %s",
                    stored->format, stored->convention, field);
    bool is_coarse = rows_per_scale(storage) > 1 || groups_per_scale(storage) > 1;
    if (!is_coarse && !stored->dialect.transposed) return NIB_OK;

    stored->tensors[NIB_G_IDX] = (nib_array){0};
    if (is_coarse) stored->tensors[NIB_ZEROS] = (nib_array){0};
    reshape(storage, NIB_SCALES, divide_up(sizes->scale_rows, rows_per_scale(storage)),
            divide_up(sizes->scale_columns, groups_per_scale(storage)));
    if (!stored->dialect.transposed) return NIB_OK;
    storage->groups_first = true;
    reshape(storage, NIB_CODES, stored->rows, sizes->code_row_bytes);
    if (stored->tensors[NIB_ZEROS].dtype)
        reshape(storage, NIB_ZEROS, stored->rows, sizes->scale_columns);
    return NIB_OK;
}
