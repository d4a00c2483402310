// What the GPU takes from src/format: its kernels' table, and the three steps of a scale rule.
#include "cuda/common/weight.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

using block_values = const float *;
using block_codes = int32_t *;
using block_entries = int32_t *;

#include "format/rules.h"

namespace {

int failures = 0;

void expect(bool holds, const char *format, const char *claim) {
    if (!holds) std::printf("%s: it is not true that %s\n", format, claim), failures++;
}

view view_of(nib_context *context, const char *name, int64_t columns) {
    view made = {.arrays = {.format = name, .rows = 1, .columns = columns, .experts = 1}};
    if (nib_format_describe(context, name, &made.format) != NIB_OK ||
        nib_quantized_sizes(context, &made.arrays, &made.sizes) != NIB_OK)
        std::abort();
    for (const descriptor &row : DESCRIPTORS)
        if (std::strncmp(name, row.name, std::strlen(row.name)) == 0) made.rule = row.rule;
    return made;
}

nib_status plan(nib_context *context, const view &source) {
    nib_weight weight = {.rows = 1, .experts = 1};
    return nib_cuda_plan_weight(context, &source, &weight);
}

void check_unlisted_pairings(nib_context *context) {
    view byte_scales = view_of(context, "int4-g32", 64),
         unsigned_scales = view_of(context, "q6_k", 64);
    view float_scales = view_of(context, "mxfp4", 64), wider = float_scales;
    byte_scales.format.scale = NIB_SCALE_E8M0;
    unsigned_scales.format.planes[NIB_PLANE_SUB_SCALES].entry = NIB_ENTRY_UNSIGNED;
    float_scales.format.scale = NIB_SCALE_FLOAT;
    wider.format.block_columns = 64;
    for (const view &source : {byte_scales, unsigned_scales, float_scales, wider})
        expect(plan(context, source) == NIB_UNSUPPORTED &&
                   std::strstr(nib_last_error(context), "no GPU kernel"),
               source.arrays.format, "a variant with no kernel is refused");
}

// The bytes that GGUF takes for 256 weights.
void check_sizes(nib_context *context) {
    constexpr int ROWS = 64, BLOCKS = 32;
    static const struct {
        const char *name;
        size_t bytes;
    } SIZES[] = {{"q4_0", 144},   {"q4_1", 160},   {"q5_0", 176}, {"q5_1", 192}, {"q8_0", 272},
                 {"q2_k", 84},    {"q3_k", 110},   {"q4_k", 144}, {"q5_k", 176}, {"q6_k", 210},
                 {"iq4_nl", 144}, {"iq4_xs", 136}, {"f32", 1024}};
    for (auto [name, bytes] : SIZES) {
        view source = view_of(context, name, 256 * BLOCKS);
        nib_weight weight = {.rows = ROWS, .experts = 1};
        expect(nib_cuda_plan_weight(context, &source, &weight) == NIB_OK &&
                   weight.bytes <= ROWS * (BLOCKS * bytes + 2 * sizeof(output_note)),
               name, "it is packed at its own size");
    }
}

// Taken a value at a time and backwards, the steps must give what the CPU gives for the block.
void check_steps(nib_context *context, const char *name, nib_rounding rounding) {
    constexpr int VALUES = UNIT;
    float values[VALUES], wanted[VALUES];
    for (int k = 0; k < VALUES; k++) values[k] = sinf(1.7f * (float)k) + 0.3f;
    view target = view_of(context, name, VALUES);
    nib_matrix from = {values, NIB_F32, 1, VALUES}, to = {wanted, NIB_F32, 1, VALUES};
    nib_quantize_options options = {sizeof options, rounding};
    nib_quantized planes = target.arrays;
    if (nib_quantized_allocate(context, &planes) ||
        nib_quantize(context, &from, &planes, &options) || nib_dequantize(context, &planes, &to))
        std::abort();

    rule steps = rule_for(&target, NIB_F32, rounding);
    if (planes.global_scale) steps.global = *planes.global_scale;
    int32_t sub_scale = 0, minimum = 0;
    block whole = {
        .values = values, .count = VALUES, .sub_scales = &sub_scale, .minimums = &minimum};
    const int32_t largest = largest_magnitude_bits(&whole);
    if (target.format.block_rows != 1) steps.largest = &largest;
    encoder chosen = {};
    if (has_sub_blocks(&target.format)) {
        free_fits fits = {};
        sub_block_shape shape = sub_block_shape_of(&target.format);
        grid outer = choose_block_grid(&steps, shape, &whole, &fits);
        chosen = choose_sub_block_grid(&steps, shape, &whole, 0, outer, &fits);
    } else {
        chosen = choose_grid(&steps, &whole);
    }
    for (int k = VALUES - 1; k >= 0; k--) {
        float value = decode_value(target.format.planes[NIB_PLANE_CODES].entry,
                                   target.format.zero == NIB_ZERO_OFFSET,
                                   encode_value(&steps, &chosen, values[k]), chosen.grid);
        expect(value * steps.global == wanted[k], name, "the three steps give the library's value");
    }
    nib_quantized_release(context, &planes);
}

} // namespace

int main() {
    nib_context *context = nullptr;
    if (nib_context_create(nullptr, &context) != NIB_OK) return EXIT_FAILURE;
    for (size_t i = 0; const char *name = nib_format_at(i); i++) {
        view source = view_of(context, name, 64);
        expect(plan(context, source) == NIB_OK, name, "it has a kernel");
        for (nib_rounding rounding : {NIB_ROUNDING_DEFAULT, NIB_ROUNDING_SEARCH})
            if (source.format.scale) check_steps(context, name, rounding);
    }
    check_unlisted_pairings(context);
    check_sizes(context);
    nib_context_destroy(context);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
