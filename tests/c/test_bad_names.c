// Bad context options, and names that mean nothing.
#include "support/refusal.h"

#include <stdlib.h>
#include <string.h>

static void assert_context_refused(nib_context_options options, const char *quote) {
    nib_context *made = NULL;
    assert_int_equal(nib_context_create(&options, &made), NIB_INVALID_ARGUMENT);
    if (!strstr(nib_last_error(made), quote))
        fail_msg("\"%s\" is not in \"%s\"", quote, nib_last_error(made));
    nib_context_destroy(made);
}

static void *allocate_nothing(void *state, size_t bytes, size_t alignment) { return NULL; }

static void bad_context_options(void **state) {
    const size_t size = sizeof(nib_context_options);
    assert_int_equal(nib_context_create(NULL, NULL), NIB_INVALID_ARGUMENT);
    assert_context_refused((nib_context_options){.size = 0}, "size");
    assert_context_refused((nib_context_options){.size = 3}, "3");
    assert_context_refused((nib_context_options){size, .threads = -7}, "-7");
    assert_context_refused((nib_context_options){size, .isa = "mmx"}, "mmx");
    assert_context_refused((nib_context_options){size, .allocator.allocate = allocate_nothing},
                           "release");
    INVALID(nib_set_threads(context, -7), "-7");
    assert_int_equal(nib_threads(context), 3);
}

static void the_environment_caps_the_tier(void **state) {
    nib_context *made = NULL;
    setenv("NIBBLAS_ISA", nib_isa(context), 1);
    assert_int_equal(nib_context_create(NULL, &made), NIB_OK);
    assert_string_equal(nib_isa(made), nib_isa(context));
    nib_context_destroy(made);

    setenv("NIBBLAS_ISA", "altivec", 1);
    assert_context_refused((nib_context_options){.size = sizeof(nib_context_options)}, "altivec");
    use_context((nib_context_options){0}); // the option wins
    unsetenv("NIBBLAS_ISA");
}

static void null_objects_are_harmless(void **state) {
    assert_non_null(nib_last_error(NULL));
    assert_non_null(nib_status_name((nib_status)99));
    assert_int_equal(nib_threads(NULL), 0);
    assert_int_equal(nib_weight_describe(NULL).bytes, 0);
    nib_weight_destroy(NULL);
    nib_context_destroy(NULL);
    nib_quantized_release(context, NULL);
    nib_quantized_release(NULL, NULL);

    nib_format format;
    nib_rounding rounding = NIB_ROUNDING_DEFAULT;
    assert_int_equal(nib_set_threads(NULL, 1), NIB_INVALID_ARGUMENT);
    assert_int_equal(nib_reserve_scratch(NULL, 1), NIB_INVALID_ARGUMENT);
    assert_int_equal(nib_format_describe(NULL, "mxfp4", &format), NIB_INVALID_ARGUMENT);
    assert_int_equal(nib_rounding_from_name(NULL, "even", &rounding), NIB_INVALID_ARGUMENT);
    assert_int_equal(nib_rounding_from_aiter(NULL, 0, &rounding), NIB_INVALID_ARGUMENT);
}

static void unknown_formats(void **state) {
    static const char *const NAMES[] = {
        "mxfp5",     "MXFP4",      "mxfp4 ",          "mxfp4-g32",
        "int4",      "int4-",      "int4-g",          "int4-g0",
        "int4-g24",  "int4-g-16",  "int4-g+16",       "int4-g128x",
        "int7-g128", "fp8",        "int4-g32-offset", "uint4-g32-offsets",
        "bf16-g32",  "int4-g0x10", "int8-channel128", "int4-g99999999999999999999984",
    };
    nib_format format = {.bits = -1};
    for (size_t i = 0; i < COUNT(NAMES); i++)
        INVALID(nib_format_describe(context, NAMES[i], &format), NAMES[i]);
    INVALID(nib_format_describe(context, "", &format), "format");
    INVALID(nib_format_describe(context, NULL, &format), "NULL");
    INVALID(nib_format_describe(context, "mxfp4", NULL), "NULL");
    assert_int_equal(format.bits, -1);

    char long_name[10000] = {0};
    memset(long_name, 'q', sizeof long_name - 1);
    INVALID(nib_format_describe(context, long_name, &format), "qqqqqqqq");
}

static void rounding_names_and_aiter_modes(void **state) {
    static const char *const IN_AITER_ORDER[] = {"floor", "rceil", "even", "ceil"};
    static const nib_rounding RULES[] = {NIB_ROUNDING_FLOOR, NIB_ROUNDING_RCEIL, NIB_ROUNDING_EVEN,
                                         NIB_ROUNDING_CEIL};
    nib_rounding by_mode = NIB_ROUNDING_DEFAULT, by_name = NIB_ROUNDING_DEFAULT;
    for (int mode = 0; mode < 4; mode++) {
        OK(nib_rounding_from_aiter(context, mode, &by_mode));
        OK(nib_rounding_from_name(context, IN_AITER_ORDER[mode], &by_name));
        assert_int_equal(by_mode, RULES[mode]);
        assert_int_equal(by_name, RULES[mode]);
    }
    INVALID(nib_rounding_from_aiter(context, 4, &by_mode), "4");
    INVALID(nib_rounding_from_aiter(context, -1, &by_mode), "-1");
    INVALID(nib_rounding_from_aiter(context, INT32_MAX, &by_mode), "2147483647");
    INVALID(nib_rounding_from_aiter(context, 0, NULL), "NULL");
    INVALID(nib_rounding_from_name(context, "nearest", &by_name), "nearest");
    INVALID(nib_rounding_from_name(context, NULL, &by_name), "NULL");
    INVALID(nib_rounding_from_name(context, "even", NULL), "NULL");
    assert_int_equal(by_mode, NIB_ROUNDING_CEIL);
    assert_int_equal(by_name, NIB_ROUNDING_CEIL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        REFUSAL_TEST(bad_context_options),
        REFUSAL_TEST(the_environment_caps_the_tier),
        REFUSAL_TEST(null_objects_are_harmless),
        REFUSAL_TEST(unknown_formats),
        REFUSAL_TEST(rounding_names_and_aiter_modes),
    };
    return RUN_ON_EVERY_TIER(tests);
}
