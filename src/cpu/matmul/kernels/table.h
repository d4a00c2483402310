// Compiles the shared kernels of a product with the including tier's words. The tier then defines
// its table as SHARED_ENTRIES, followed by the entries that it overrides.
#ifndef NIB_CPU_MATMUL_KERNELS_TABLE_H
#define NIB_CPU_MATMUL_KERNELS_TABLE_H

#include "cpu/attention/kernels/attend.h"
#include "cpu/matmul/kernels/activations.h"
#include "cpu/matmul/kernels/finish.h"
#include "cpu/matmul/kernels/pack.h"
#include "cpu/matmul/kernels/sample.h"
#include "cpu/matmul/kernels/transpose.h"
#include "cpu/matmul/kernels/unpack.h"

#define TILE(name) plain_##name
#include "cpu/matmul/kernels/loop.h"

_Static_assert(!(FOLDS_SCALES && SPLIT_SUMS), "folding takes 32-bit sums");

// Whether the tier ever multiplies this source in this form. Other kernels compile to nothing.
INLINE bool uses(int source, enum form form) {
    if (source != WIDENED) return takes_form(source, form);
    bool used = false;
    UNROLLED_FOR (element, ELEMENTS) used |= ever_widens(element, form);
    return used;
}

INLINE bool uses_height(int source, enum form form, int rows) {
    source = without_sub_blocks(source);
    int tallest = tile_rows(form, source == WIDENED);
    return uses(source, form) && rows <= tallest && (source != WIDENED || 2 * rows >= tallest);
}

// These are constants, since a compiler inlines all that it cannot rule out at once.
#define IS_WIDENED(source) ((source) % IN_SUB_BLOCKS == WIDENED)
#define TALLEST(source, form)                                                                      \
    (IS_WIDENED(source) || (form) > FORM_SHORTS                                                    \
         ? TALLEST_TILE                                                                            \
         : TALLEST_DECODING_TILE / ((form) == FORM_DIGITS ? 2 : 1))
#define MAY_FOLD(source, form)                                                                     \
    (FOLDS_SCALES && (form) == FORM_BYTES &&                                                       \
     ((int)(source) == NIB_ELEMENT_E2M1 || (int)(source) == WIDENED))

// These make entries of the table from tile##_multiply and tile##_widen, which loop.h defines.
#define DEFINE_KERNEL(tile, source, form, rows)                                                    \
    __attribute__((unused)) static void tile##_##source##_##form##_##rows(                         \
        const struct tile_job *job) {                                                              \
        if ((rows) > TALLEST(source, form) || !(FORMS_TAKEN >> (form) & 1))                        \
            __builtin_trap();                                                                      \
        else if (!uses_height(source, form, rows))                                                 \
            return;                                                                                \
        else if (MAY_FOLD(source, form) && folds_scales(job->weight, form))                        \
            tile##_multiply(shape_of(source, form, rows, true), job);                              \
        else                                                                                       \
            tile##_multiply(shape_of(source, form, rows, false), job);                             \
    }
#define LIST_KERNEL(tile, source, form, rows)                                                      \
    .multiply[source][form][(rows) - 1] = tile##_##source##_##form##_##rows,

#define DEFINE_WIDEN(tile, form)                                                                   \
    __attribute__((unused)) static void tile##_widen_##form(const struct tile_job *job,            \
                                                            uint8_t *widened) {                    \
        UNROLLED_FOR (element, ELEMENTS)                                                           \
            if (ever_widens(element, form) &&                                                      \
                job->weight->common.format.element == (nib_element)element)                        \
                tile##_widen(element, form, job, widened);                                         \
    }
#define LIST_WIDEN(tile, form) .widen[form] = tile##_widen_##form,

// clang-format off
#define HEIGHTS_FROM_5(X, ...)                                                                     \
    X(__VA_ARGS__, 5) X(__VA_ARGS__, 6)  X(__VA_ARGS__, 7)  X(__VA_ARGS__, 8)                      \
    X(__VA_ARGS__, 9) X(__VA_ARGS__, 10) X(__VA_ARGS__, 11) X(__VA_ARGS__, 12)
#define HEIGHTS_FROM_3(X, ...) X(__VA_ARGS__, 3) X(__VA_ARGS__, 4) HEIGHTS_FROM_5(X, __VA_ARGS__)
#define EACH_HEIGHT(X, ...)    X(__VA_ARGS__, 1) X(__VA_ARGS__, 2) HEIGHTS_FROM_3(X, __VA_ARGS__)

#define EACH_INTEGER_SOURCE(EACH, X, tile, form)                                                   \
    EACH(X, tile, NIB_ELEMENT_E2M1, form) EACH(X, tile, NIB_ELEMENT_INT4, form)                    \
    EACH(X, tile, NIB_ELEMENT_INT5, form) EACH(X, tile, NIB_ELEMENT_INT8, form)                    \
    EACH(X, tile, NIB_ELEMENT_IQ4, form) EACH(X, tile, WIDENED, form)                              \
    EACH(X, tile, NIB_ELEMENT_INT2, form) EACH(X, tile, NIB_ELEMENT_INT3, form)                    \
    EACH(X, tile, NIB_ELEMENT_INT6, form)                                                          \
    EACH(X, tile, INT2_IN_SUB_BLOCKS, form) EACH(X, tile, INT3_IN_SUB_BLOCKS, form)                \
    EACH(X, tile, INT4_IN_SUB_BLOCKS, form) EACH(X, tile, INT5_IN_SUB_BLOCKS, form)                \
    EACH(X, tile, INT6_IN_SUB_BLOCKS, form) EACH(X, tile, IQ4_IN_SUB_BLOCKS, form)                 \
    EACH(X, tile, WIDENED_IN_SUB_BLOCKS, form)
#define EACH_KERNEL(X)                                                                             \
    EACH_INTEGER_SOURCE(EACH_HEIGHT, X, plain, FORM_BYTES)                                         \
    EACH_INTEGER_SOURCE(EACH_HEIGHT, X, plain, FORM_DIGITS)                                        \
    EACH_INTEGER_SOURCE(EACH_HEIGHT, X, plain, FORM_SHORTS)                                        \
    EACH_HEIGHT(X, plain, NIB_ELEMENT_NF4, FORM_FLOATS)                                            \
    EACH_HEIGHT(X, plain, NIB_ELEMENT_BNB_FP4, FORM_FLOATS)                                        \
    EACH_HEIGHT(X, plain, NIB_ELEMENT_E4M3, FORM_FLOATS)                                           \
    EACH_HEIGHT(X, plain, NIB_ELEMENT_BF16, FORM_FLOATS)                                           \
    EACH_HEIGHT(X, plain, NIB_ELEMENT_F16, FORM_FLOATS)                                            \
    EACH_HEIGHT(X, plain, NIB_ELEMENT_F32, FORM_FLOATS)                                            \
    EACH_HEIGHT(X, plain, WIDENED, FORM_FLOATS)
#define EACH_WIDEN(X)                                                                              \
    X(plain, FORM_BYTES) X(plain, FORM_DIGITS) X(plain, FORM_SHORTS) X(plain, FORM_FLOATS)
// clang-format on

EACH_KERNEL(DEFINE_KERNEL)
EACH_WIDEN(DEFINE_WIDEN)

extern const struct quantize_kernels QUANTIZE_KERNELS;
extern const struct shuffle_kernels SHUFFLE_KERNELS;

// In C a later initializer replaces an earlier one, which is how a tier overrides an entry.
#pragma GCC diagnostic ignored "-Woverride-init"

// clang-format off
#define SHARED_ENTRIES                                                                             \
    .lanes = LANES,                                                                                \
    .quantize = &QUANTIZE_KERNELS,                                                                 \
    .shuffle = &SHUFFLE_KERNELS,                                                                   \
    .tile_rows = tile_rows,                                                                        \
    .chunk_bytes = CHUNK_BYTES,                                                                    \
    .fast_segment_units = FAST_SEGMENT_UNITS,                                                      \
    .form_for = form_for,                                                                          \
    .streams_for = streams_for,                                                                    \
    .widens = widens_weight,                                                                       \
    .prepare_row = prepare_row,                                                                    \
    .multiply_floats = multiply_floats,                                                            \
    .finish = finish,                                                                              \
    .transpose_strip = transpose_strip,                                                            \
    .unpack_panel = unpack_panel,                                                                  \
    .sample_peaks = sample_peaks,                                                                  \
    .pack_panel = pack_panel,                                                                      \
    .activate = activate,                                                                          \
    .add_scaled = add_scaled,                                                                      \
    .attend = attend,                                                                              \
    .score = score,                                                                                \
    EACH_WIDEN(LIST_WIDEN) EACH_KERNEL(LIST_KERNEL)
// clang-format on

#endif
