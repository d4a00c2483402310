// AMD Quark's MXFP4: nibblas's own planes.
#include "conventions/tensors.h"

static nib_status adapt(nib_context *context, const nib_format *format, nib_stored *stored) {
    (void)format;
    return strcmp(stored->format, "mxfp4") == 0 ? NIB_OK
                                                : nib_refuse_format(context, stored, "mxfp4");
}

// Its MXFP4 models keep some layers in FP8.
static nib_status describe(nib_context *context, struct storage *storage) {
    const nib_format *format = &storage->whole.format;
    if (format->element != NIB_ELEMENT_E4M3) TRY(adapt(context, format, &storage->stored));
    TRY(nib_require_whole_groups(context, format, &storage->stored));
    nib_add_plain_codes(storage, ".weight");
    nib_add_plain_scales(storage, ".weight_scale");
    return NIB_OK;
}

const struct convention nib_quark_convention = {"quark", adapt, describe};
