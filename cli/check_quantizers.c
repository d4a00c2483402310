// Quantizing and dequantizing must be near the truth, and give the same bytes on every tier.
#include "check.h"
#include "trial.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// Two blocks of 128 each way, with ragged ends that fill no vector.
enum { EXPERTS = 2, ROWS = 131, COLUMNS = 171 };

static const char *const ROUNDINGS[] = {"default", "search", "floor", "rceil", "even", "ceil"};
enum { ROUNDINGS_OF_EVERY_FORMAT = 2 };

// Well above what any rule leaves on Gaussian weights, and far below what a wrong code would.
static double tolerable_error(const nib_format *format) {
    if (format->scale == NIB_SCALE_NONE) return 0.003;
    return fmax(ldexp(4, -format->bits), 0.05);
}

static double error_of(const struct layer *layer, const nib_matrix *weights) {
    struct energy energy = distance_from(layer, weights);
    return sqrt(energy.error / energy.total);
}

static void check_dequantizer(struct check *check, const struct layer *layer, nib_dtype dtype,
                              bool is_ordinary) {
    static const double ROUNDING_ERROR[] = {[NIB_F32] = 2e-7, [NIB_F16] = 5e-4, [NIB_BF16] = 4e-3};
    nib_matrix portable = new_matrix(dtype, (int64_t)EXPERTS * ROWS, COLUMNS);
    nib_matrix other = new_matrix(dtype, (int64_t)EXPERTS * ROWS, COLUMNS);
    for (size_t i = 0; i < check->tier_count; i++) {
        struct tier_check *tier = &check->tiers[i];
        const nib_matrix *decoded = i == 0 ? &portable : &other;
        memset(decoded->data, 0xFF, matrix_bytes(decoded));
        must(tier->context, nib_dequantize(tier->context, &layer->quantized, decoded));
        if (i > 0)
            judge(check, tier, memcmp(other.data, portable.data, matrix_bytes(&other)) == 0,
                  "dequantized bytes differ from the portable tier's");
        else if (is_ordinary)
            judge(check, tier, error_of(layer, decoded) <= ROUNDING_ERROR[dtype],
                  "dequantized values differ from the reference");
    }
    free(portable.data);
    free(other.data);
}

static void check_rounding(struct check *check, const nib_matrix *weights, const char *rule,
                           bool is_ordinary) {
    (void)snprintf(check->subject, sizeof check->subject, "%s %s weights, rounding %s",
                   is_ordinary ? "Gaussian" : "extreme", DTYPE_NAMES[weights->dtype], rule);
    nib_context *context = check->tiers[0].context;
    nib_rounding rounding = NIB_ROUNDING_DEFAULT;
    must(context, nib_rounding_from_name(context, rule, &rounding));

    struct layer portable = new_layer(context, check->format, weights, EXPERTS);
    quantize_layer(context, &portable, weights, rounding);
    if (is_ordinary)
        judge(check, &check->tiers[0],
              error_of(&portable, weights) <= tolerable_error(&portable.format),
              "quantized weights are far from their source");
    for (size_t i = 1; i < check->tier_count; i++) {
        struct layer other = new_layer(context, check->format, weights, EXPERTS);
        quantize_layer(check->tiers[i].context, &other, weights, rounding);
        judge(check, &check->tiers[i], same_planes(&portable, &other),
              "quantized bytes differ from the portable tier's");
        nib_quantized_release(context, &other.quantized);
    }
    if (rounding == NIB_ROUNDING_DEFAULT)
        check_dequantizer(check, &portable, weights->dtype, is_ordinary);
    nib_quantized_release(context, &portable.quantized);
}

void check_quantizers(struct check *check) {
    nib_context *context = check->tiers[0].context;
    nib_format format;
    must(context, nib_format_describe(context, check->format, &format));
    size_t rules = format.scale == NIB_SCALE_E8M0 ? COUNT(ROUNDINGS) : ROUNDINGS_OF_EVERY_FORMAT;

    for (int dtype = 0; dtype < DTYPES; dtype++) {
        nib_matrix weights =
            gaussian_matrix(&check->seed, (nib_dtype)dtype, (int64_t)EXPERTS * ROWS, COLUMNS, 1);
        for (size_t i = 0; i < rules; i++) check_rounding(check, &weights, ROUNDINGS[i], true);
        add_extremes(&weights);
        bool would_overflow = has_f16_range(&format) && dtype != NIB_F16; // refused
        for (size_t i = 0; i < rules && !would_overflow; i++)
            check_rounding(check, &weights, ROUNDINGS[i], false);
        free(weights.data);
    }
}
