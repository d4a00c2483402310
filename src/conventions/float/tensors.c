// A layer that was left unquantized.
#include "conventions/convention.h"

static nib_status describe(nib_context *context, struct scheme *scheme) {
    if (scheme->whole.format.scale != NIB_SCALE_NONE)
        return nib_refuse_format(context, &scheme->stored, "bf16 and f16");
    nib_add_plain_codes(scheme, ".weight");
    return NIB_OK;
}

const struct convention nib_float_convention = {"float", NULL, describe};
