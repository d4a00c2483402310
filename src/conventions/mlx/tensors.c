// MLX: nibblas's own planes, with the codes typed as words. Its integers have offsets.
#include "conventions/tensors.h"

enum { LARGEST_GROUP = 128, SMALLEST_GROUP = 32 };

static nib_status adapt(nib_context *context, const nib_format *format, nib_stored *stored) {
    if (!is_integer(format->element)) return NIB_OK;
    int64_t group = LARGEST_GROUP;
    while (group > SMALLEST_GROUP && (format->block_columns % group || stored->columns % group))
        group /= 2;
    TRY(nib_require_multiple(context, stored, "inputs to a group", format->block_columns, group));
    // A zero point times a 16-bit scale needs more than 16 bits.
    if (format->zero == NIB_ZERO_POINT) stored->scale_dtype = NIB_F32;
    nib_name_unsigned(stored, format->bits, group, "-offset");
    return NIB_OK;
}

static nib_status describe(nib_context *context, struct storage *storage) {
    const nib_format *format = &storage->whole.format;
    nib_stored *stored = &storage->stored;
    bool affine = format->zero == NIB_ZERO_OFFSET;
    if (!affine && format->scale != NIB_SCALE_E8M0 && format->scale != NIB_SCALE_E4M3)
        return nib_refuse_format(context, stored, "integers with offsets, mxfp4, mxfp8 and nvfp4");
    TRY(nib_require_whole_groups(context, format, stored));

    const char *dtype = affine ? nib_scale_dtype_name(storage) : "U8";
    int64_t groups = storage->whole.sizes.scale_columns;
    ADD_TENSOR(storage, NIB_CODES, ".weight", "U32", stored->rows,
               words_for(storage, stored->columns));
    ADD_TENSOR(storage, NIB_SCALES, ".scales", dtype, stored->rows, groups);
    if (affine) ADD_TENSOR(storage, NIB_ZEROS, ".biases", dtype, stored->rows, groups);
    return NIB_OK;
}

const struct convention nib_mlx_convention = {"mlx", adapt, describe};
