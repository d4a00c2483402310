// gpt-oss: nibblas's own MXFP4 planes, with an axis for the bytes of each block.
#include "conventions/tensors.h"

static nib_status describe(nib_context *context, struct storage *storage) {
    const nib_format *format = &storage->whole.format;
    if (strcmp(storage->stored.format, "mxfp4") != 0)
        return nib_refuse_format(context, &storage->stored, "mxfp4");
    TRY(nib_require_whole_groups(context, format, &storage->stored));
    ADD_TENSOR(storage, NIB_CODES, "_blocks", "U8", storage->stored.rows,
               storage->whole.sizes.scale_columns, format->block_columns / 2);
    nib_add_plain_scales(storage, "_scales");
    return NIB_OK;
}

const struct convention nib_gpt_oss_convention = {"gpt-oss", NULL, describe};
