// The settings of bitsandbytes. Each 4-bit layer states its own format; see model/bitsandbytes.c.
#include "conventions/settings.h"

static nib_status read_settings(struct settings *settings, json_object *object) {
    bool has_8_bits = false;
    TRY(nib_read_flag(settings, object, "load_in_8bit", &has_8_bits));
    if (!has_8_bits) return NIB_OK;
    return nib_refuse_member(settings, object, "load_in_8bit", "bitsandbytes' 4-bit weights");
}

const struct traits nib_bitsandbytes_traits = {
    .name = "bitsandbytes",
    .methods = {{"bitsandbytes, bitsandbytes_4bit", read_settings, NULL}},
};
