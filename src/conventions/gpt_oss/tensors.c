// gpt-oss: nibblas's own MXFP4 planes, with an axis for the bytes of each block.
#include "conventions/convention.h"

static nib_status describe(nib_context *context, struct scheme *scheme) {
    const nib_format *format = &scheme->whole.format;
    if (strcmp(scheme->stored.format, "mxfp4") != 0)
        return nib_refuse_format(context, &scheme->stored, "mxfp4");
    TRY(nib_require_whole_groups(context, format, &scheme->stored));
    ADD_TENSOR(scheme, NIB_CODES, "_blocks", "U8", scheme->stored.rows,
               scheme->whole.sizes.scale_columns, format->block_columns / 2);
    nib_add_plain_scales(scheme, "_scales");
    return NIB_OK;
}

const struct convention nib_gpt_oss_convention = {"gpt-oss", NULL, describe};
