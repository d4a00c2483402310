// A layer that was left unquantized.
#include "conventions/tensors.h"

static nib_status describe(nib_context *context, struct storage *storage) {
    if (storage->whole.format.scale != NIB_SCALE_NONE)
        return nib_refuse_format(context, &storage->stored, "bf16 and f16");
    nib_add_plain_codes(storage, ".weight");
    return NIB_OK;
}

const struct convention nib_float_convention = {"float", NULL, describe};
