// A layer's tensors usually fit only one scheme. Patterns are matched only when they fit several,
// which keeps opening linear in the layers, and does not depend on how a loader renames modules.
#include "conventions/settings.h"

#include <inttypes.h>
#include <string.h>

enum { STEPS_PER_LAYER = 50000 };

nib_status nib_name_integers(struct settings *settings, nib_zero_kind zero, int64_t bits,
                             int64_t group, struct scheme *scheme) {
    if (bits < 2 || bits == 7 || bits > 8)
        return MISCONFIGURED(
            settings, NIB_UNSUPPORTED,
            "the weights have %" PRId64 " bits, but nibblas reads only 2 to 6 and 8", bits);
    if (group != -1 && (group <= 0 || group % 16 || group > 1 << 24))
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "the group size is %" PRId64 ", but nibblas reads only -1 and "
                             "multiples of 16 up to 2^24",
                             group);
    char block[12] = "channel";
    if (group > 0) (void)snprintf(block, sizeof block, "g%d", (int)group);
    (void)snprintf(scheme->format, sizeof scheme->format, "%sint%d-%s%s",
                   zero == NIB_ZERO_NONE ? "" : "u", (int)bits, block,
                   zero == NIB_ZERO_OFFSET ? "-offset" : "");
    return NIB_OK;
}

nib_status nib_name_fp8_blocks(struct settings *settings, json_object *object, const char *key,
                               struct scheme *scheme) {
    int64_t block[2];
    TRY(nib_read_block(settings, object, key, block));
    if (block[1] % 32)
        return nib_refuse_member(settings, object, key, "blocks whose width is a multiple of 32");
    // Finer blocks are MXFP8's, provided that their scales turn out to be E8M0.
    bool is_mx = block[0] % 128 || block[1] % 128;
    if (block[0] != (is_mx ? 1 : 128) || block[1] != (is_mx ? 32 : 128))
        scheme->dialect.block_rows = block[0], scheme->dialect.block_columns = block[1];
    return name_format(scheme, is_mx ? "mxfp8" : "fp8-block");
}

nib_status nib_name_nvfp4(struct settings *settings, int64_t group, struct scheme *scheme) {
    if (group <= 0 || group % 16)
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "the group size is %" PRId64 ", but NVFP4's is a multiple of 16",
                             group);
    scheme->dialect.block_columns = group == 16 ? 0 : group;
    return name_format(scheme, "nvfp4");
}

static bool are_same_text(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

static bool are_same_dialect(const nib_dialect *a, const nib_dialect *b) {
    return a->transposed == b->transposed && a->other_sign == b->other_sign &&
           a->other_order == b->other_order && a->scales_divide == b->scales_divide &&
           a->needs_order == b->needs_order && a->planar == b->planar &&
           a->skewed_zeros == b->skewed_zeros && a->block_rows == b->block_rows &&
           a->block_columns == b->block_columns;
}

static bool are_equal(const struct scheme *a, const struct scheme *b) {
    return are_same_text(a->refusal, b->refusal) && are_same_text(a->format, b->format) &&
           are_same_text(a->convention, b->convention) && a->unpacked == b->unpacked &&
           a->one_scale == b->one_scale && a->scale_per_half == b->scale_per_half &&
           are_same_dialect(&a->dialect, &b->dialect);
}

nib_status nib_add_scheme(struct settings *settings, const struct scheme *scheme,
                          struct scheme **added) {
    size_t index = 0;
    while (index < settings->scheme_count && !are_equal(&settings->schemes[index], scheme)) index++;
    if (index == MOST_SCHEMES)
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "the different ways of quantizing are past the limit of %d",
                             MOST_SCHEMES);
    if (index == settings->scheme_count) settings->schemes[settings->scheme_count++] = *scheme;
    settings->schemes[index].fallback |= scheme->fallback;
    *added = &settings->schemes[index];
    return NIB_OK;
}

nib_status nib_add_override(struct settings *settings, nib_status status,
                            const struct scheme *scheme, struct scheme **added) {
    if (status != NIB_UNSUPPORTED)
        return status == NIB_OK ? nib_add_scheme(settings, scheme, added) : status;
    struct scheme refused = {.refusal = nib_pool_copy(settings->pool, settings->context->message)};
    return refused.refusal ? nib_add_scheme(settings, &refused, added) : NIB_OUT_OF_MEMORY;
}

nib_status nib_add_fallback(struct settings *settings, struct scheme scheme) {
    scheme.fallback = true;
    return nib_add_scheme(settings, &scheme, &(struct scheme *){NULL});
}

nib_status nib_add_pattern(struct settings *settings, struct scheme *scheme, const char *pattern,
                           int64_t rank) {
    nib_status status = nib_set_add_pattern(&settings->matcher, &scheme->rules, pattern, rank);
    if (status != NIB_UNSUPPORTED) return status;
    return MISCONFIGURED(settings, status, "cannot use the pattern " QUOTED ": %s", pattern,
                         settings->context->message);
}

nib_status nib_choose_scheme(struct settings *settings, const char *name, const bool *fits,
                             const struct scheme **scheme) {
    const struct scheme *best = NULL, *fallback = NULL;
    int64_t rank = NO_RANK;
    size_t fitting = 0;
    bool any_refusal = false;
    for (size_t i = 0; i < settings->scheme_count; i++) {
        int64_t before = rank;
        nib_set_look_up(&settings->schemes[i].rules, name, &rank);
        if (rank < before) best = &settings->schemes[i];
        any_refusal |= settings->schemes[i].refusal != NULL;
        if (!fits[i]) continue;
        fitting++;
        *scheme = &settings->schemes[i];
        if ((*scheme)->fallback && !fallback) fallback = *scheme;
    }
    if (fitting == 1 && !any_refusal && (!best || best == *scheme)) return NIB_OK;

    settings->matcher.steps += STEPS_PER_LAYER;
    for (size_t i = 0; i < settings->scheme_count; i++) {
        const struct scheme *one = &settings->schemes[i];
        int64_t before = rank;
        if (fits[i] || one->refusal)
            TRY(nib_set_match(&settings->matcher, &one->rules, name, &rank));
        if (rank < before) best = one;
    }
    *scheme = best ? best : fitting == 1 ? *scheme : fallback;
    return NIB_OK;
}
