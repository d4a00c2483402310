// Compiles every kernel for the including tier, and defines its table as TIER.
#include "cpu/matmul/kernels/activations.h"
#include "cpu/matmul/kernels/finish.h"
#include "cpu/matmul/kernels/multiply.h"
#include "cpu/matmul/kernels/pack.h"
#include "cpu/matmul/kernels/sample.h"
#include "cpu/matmul/kernels/unpack.h"
#include "cpu/matmul/kernels/widen.h"

_Static_assert(!(FOLDS_SCALES && SPLIT_SUMS), "folding takes 32-bit sums");

// clang-format off
#define EACH_HEIGHT(X, source, form)                                                               \
    X(source, form, 1) X(source, form, 2)  X(source, form, 3)  X(source, form, 4)                  \
    X(source, form, 5) X(source, form, 6)  X(source, form, 7)  X(source, form, 8)                  \
    X(source, form, 9) X(source, form, 10) X(source, form, 11) X(source, form, 12)
#define EACH_INTEGER_FORM(X, source)                                                               \
    EACH_HEIGHT(X, source, FORM_BYTES) EACH_HEIGHT(X, source, FORM_DIGITS)                         \
    EACH_HEIGHT(X, source, FORM_SHORTS)
#define EACH_FLOAT_FORM(X, source)                                                                 \
    EACH_HEIGHT(X, source, FORM_FLOATS) EACH_HEIGHT(X, source, FORM_BF16)
#define EACH_KERNEL(X)                                                                             \
    EACH_INTEGER_FORM(X, NIB_ELEMENT_E2M1)   EACH_FLOAT_FORM(X, NIB_ELEMENT_E4M3)                  \
    EACH_INTEGER_FORM(X, NIB_ELEMENT_INT4)   EACH_FLOAT_FORM(X, NIB_ELEMENT_BF16)                  \
    EACH_INTEGER_FORM(X, NIB_ELEMENT_INT8)   EACH_HEIGHT(X, NIB_ELEMENT_F16, FORM_FLOATS)          \
    EACH_INTEGER_FORM(X, WIDENED)            EACH_FLOAT_FORM(X, WIDENED)                           \
    EACH_HEIGHT(X, WIDENED, FORM_WINOGRAD)                                                          \
    EACH_HEIGHT(X, NIB_ELEMENT_INT4, FORM_WINOGRAD) EACH_HEIGHT(X, NIB_ELEMENT_INT8, FORM_WINOGRAD)
// clang-format on

// Whether the tier ever multiplies this source in this form. Other kernels compile to nothing.
INLINE bool uses(int source, enum form form) {
    if (source != WIDENED) return takes_form(source, form);
    bool used = false;
    UNROLLED_FOR (element, WIDENED) used |= ever_widens(element, form);
    return used;
}

INLINE void run_kernel(int source, enum form form, int rows, const struct tile_job *job) {
    if (!uses(source, form)) return;
    int tallest = tile_rows(form, source == WIDENED);
    bool only_tall = source == WIDENED || form == FORM_WINOGRAD;
    if (rows > tallest || (only_tall && 2 * rows < tallest)) return;
    int streams = source == WIDENED ? 1 : streams_for(form, rows);
    struct shape shape = {.source = source, .form = form, .rows = rows, .streams = streams};
    // The loop stands twice, so that its shape is a constant in each.
    if ((source == NIB_ELEMENT_E2M1 || source == WIDENED) &&
        (folds_scales(job->weight, form) || joins_twins(job->weight, form))) {
        shape.folded = FOLDS_SCALES;
        shape.twinned = SPLIT_SUMS;
        multiply_tile(shape, job);
    } else {
        multiply_tile(shape, job);
    }
}

// The constants halve the time to compile: a compiler inlines all that it cannot rule out at once.
#define DEFINE_KERNEL(source, form, rows)                                                          \
    static void multiply_##source##_##form##_##rows(const struct tile_job *job) {                  \
        if ((rows) <= TALLEST_TILE && (FORMS_TAKEN >> (form) & 1))                                 \
            run_kernel(source, form, rows, job);                                                   \
        else                                                                                       \
            __builtin_trap();                                                                      \
    }
#define LIST_KERNEL(source, form, rows)                                                            \
    [source][form][(rows) - 1] = multiply_##source##_##form##_##rows,

EACH_KERNEL(DEFINE_KERNEL)

extern const struct quantize_kernels QUANTIZE_KERNELS;
extern const struct shuffle_kernels SHUFFLE_KERNELS;

const struct tier TIER = {
    .name = TIER_NAME,
    .lanes = LANES,
    .quantize = &QUANTIZE_KERNELS,
    .shuffle = &SHUFFLE_KERNELS,
    .tile_rows = tile_rows,
    .chunk_bytes = CHUNK_BYTES,
    .fast_segment_units = FAST_SEGMENT_UNITS,
    .splits_sums = SPLIT_SUMS,
    .form_for = form_for,
    .streams_for = streams_for,
    .widens = widens_weight,
    .prepare_row = prepare_row,
    .widen = widen,
    .multiply = {EACH_KERNEL(LIST_KERNEL)},
    .multiply_floats = multiply_floats,
    .finish = finish,
    .unpack_panel = unpack_panel,
    .sample_peaks = sample_peaks,
    .pack_panel = pack_panel,
    .activate = activate,
    .add_scaled = add_scaled,
    .score = score,
};
