#include "format/format.h"

#include <stdlib.h>
#include <string.h>

// A name that ends in '-' is a family: its block's width follows, as "g128" or "channel".
static const struct {
    const char *name;
    nib_format format;
} FORMATS[] = {
    // clang-format off
    //               element           bits scale            zero            block     global scale
    {"mxfp4",       {NIB_ELEMENT_E2M1,  4,  NIB_SCALE_E8M0,  NIB_ZERO_NONE,  1,   32,  false}},
    {"mxfp8",       {NIB_ELEMENT_E4M3,  8,  NIB_SCALE_E8M0,  NIB_ZERO_NONE,  1,   32,  false}},
    {"nvfp4",       {NIB_ELEMENT_E2M1,  4,  NIB_SCALE_E4M3,  NIB_ZERO_NONE,  1,   16,  true}},
    {"fp8-tensor",  {NIB_ELEMENT_E4M3,  8,  NIB_SCALE_FLOAT, NIB_ZERO_NONE,  0,   0,   false}},
    {"fp8-channel", {NIB_ELEMENT_E4M3,  8,  NIB_SCALE_FLOAT, NIB_ZERO_NONE,  1,   0,   false}},
    {"fp8-block",   {NIB_ELEMENT_E4M3,  8,  NIB_SCALE_FLOAT, NIB_ZERO_NONE,  128, 128, false}},
    {"int4-",       {NIB_ELEMENT_INT4,  4,  NIB_SCALE_FLOAT, NIB_ZERO_NONE,  1,   0,   false}},
    {"int8-",       {NIB_ELEMENT_INT8,  8,  NIB_SCALE_FLOAT, NIB_ZERO_NONE,  1,   0,   false}},
    {"uint4-",      {NIB_ELEMENT_INT4,  4,  NIB_SCALE_FLOAT, NIB_ZERO_POINT, 1,   0,   false}},
    {"uint8-",      {NIB_ELEMENT_INT8,  8,  NIB_SCALE_FLOAT, NIB_ZERO_POINT, 1,   0,   false}},
    {"bf16",        {NIB_ELEMENT_BF16,  16, NIB_SCALE_NONE,  NIB_ZERO_NONE,  0,   0,   false}},
    {"f16",         {NIB_ELEMENT_F16,   16, NIB_SCALE_NONE,  NIB_ZERO_NONE,  0,   0,   false}},
    // clang-format on
};

static const char *const COMMON_NAMES[] = {
    "mxfp4",
    "nvfp4",
    "int4-g32",
    "int4-g128",
    "int4-channel",
    "uint4-g32",
    "uint4-g128",
    "uint4-g64-offset",
    "mxfp8",
    "fp8-tensor",
    "fp8-channel",
    "fp8-block",
    "int8-g32",
    "int8-g128",
    "int8-channel",
    "uint8-g32",
    "uint8-g64-offset",
    "bf16",
    "f16",
};

static const char UNKNOWN[] = "expected mxfp4, mxfp8, nvfp4, fp8-tensor, fp8-channel, fp8-block, "
                              "bf16, f16, or an integer format such as int4-g128, int8-channel, "
                              "uint4-g32 or uint4-g64-offset";

const char *nib_format_at(size_t index) {
    return index < sizeof COMMON_NAMES / sizeof *COMMON_NAMES ? COMMON_NAMES[index] : NULL;
}

// What follows `prefix`, or NULL if the text does not begin with it.
static const char *after(const char *text, const char *prefix) {
    while (*prefix && *text == *prefix) text++, prefix++;
    return *prefix ? NULL : text;
}

static const char *parse_group(const char *text, nib_format *format) {
    const char *rest = after(text, "channel");
    if (text[0] == 'g' && text[1] >= '1' && text[1] <= '9') {
        char *end = NULL;
        format->block_columns = strtoll(text + 1, &end, 10);
        if (format->block_columns > MOST_COLUMNS) return "the group size is over 2^24";
        if (format->block_columns % UNIT) return "the group size is not a multiple of 16";
        rest = end;
    }
    if (rest && format->zero == NIB_ZERO_POINT && strcmp(rest, "-offset") == 0) {
        format->zero = NIB_ZERO_OFFSET;
        return NULL;
    }
    return rest && !*rest ? NULL : UNKNOWN;
}

const char *nib_format_parse(const char *name, nib_format *format) {
    for (size_t i = 0; i < sizeof FORMATS / sizeof *FORMATS; i++) {
        const char *rest = after(name, FORMATS[i].name);
        if (!rest) continue;
        *format = FORMATS[i].format;
        if (rest[-1] == '-') return parse_group(rest, format);
        if (!*rest) return NULL;
    }
    return UNKNOWN;
}
