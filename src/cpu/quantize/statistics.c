#include "cpu/quantize/statistics.h"

#include "runtime/parallel.h"

#include <math.h>
#include <string.h>

// Each input's second moment is raised by this share of itself and of the mean, so that feedback
// never leans on a direction that the samples barely show. With the median in place of the mean, a
// massive input's error would move the weights of the others far off.
#define USUAL_DAMPING 0.01f

// Only just enough to factor a singular matrix in f32, which then shows its rank.
#define PROBE_DAMPING 0x1p-14f

// In units of the largest moment. Anything under it counts as an input that is always zero.
#define LEAST_MOMENT 0x1p-60f

// Within a group. An input that the samples never showed is still worth rounding well.
#define LEAST_IMPORTANCE 0x1p-16f

enum {
    LEAST_RANK = 4,        // fewer samples than this mislead more than they tell
    LEAST_STEPS = 1 << 22, // fused steps, to be worth a thread
};

static int64_t slab_rows(const nib_context *context) {
    return (int64_t)SLAB_BANDS * context->tier->lanes;
}

void nib_lay_out_preparation(struct preparation *preparation, struct arena *arena) {
    int64_t columns = preparation->target->arrays.columns, rows = slab_rows(preparation->context);
    preparation->importance = take(arena, columns, sizeof(float));
    if (!preparation->options->hessian) return;
    preparation->order = take(arena, columns, sizeof(int32_t));
    preparation->keys = take(arena, columns + 1, sizeof(uint64_t));
    preparation->factor = take(arena, factor_floats(rows, divide_up(columns, rows)), sizeof(float));
}

// ---- Importance ------------------------------------------------------------------------------

// Only ratios within a group matter, so each group's largest becomes 1. Returns whether any differ.
static bool scale_importance(const struct view *target, const float *given, float *scaled) {
    int64_t columns = target->arrays.columns, width = group_width(target);
    bool differs = false;
    for (int64_t first = 0; first < columns; first += width) {
        int64_t end = smaller(first + width, columns);
        float top = 0;
        for (int64_t k = first; k < end; k++) top = fmaxf(top, given[k]);
        for (int64_t k = first; k < end; k++) {
            scaled[k] = top > 0 ? fmaxf(given[k] / top, LEAST_IMPORTANCE) : 1;
            differs |= scaled[k] < 1;
        }
    }
    return differs;
}

// ---- The order of the inputs -----------------------------------------------------------------

// One expert's second moments, on their way to a factor.
struct moments {
    const struct preparation *preparation;
    nib_matrix given;
    int64_t live;       // inputs that are not always zero
    double unit;        // makes the largest moment 1
    float mean;         // of the live inputs
    float own, typical; // the damping, as shares of an input's own moment and of the mean
    int64_t above;      // the slab whose columns are being finished
};

static const float *row_at(const struct moments *moments, int64_t place) {
    return (const float *)matrix_at(&moments->given, moments->preparation->order[place], 0);
}

static float moment_at(const struct moments *moments, int64_t place) {
    return (float)(row_at(moments, place)[moments->preparation->order[place]] * moments->unit);
}

// Shell's sort, since qsort may allocate.
static void sort_keys(uint64_t *keys, int64_t count) {
    for (int64_t gap = count; gap > 1;) {
        gap = gap < 5 ? 1 : gap * 5 / 11;
        for (int64_t i = gap; i < count; i++) {
            uint64_t key = keys[i];
            int64_t j = i;
            for (; j >= gap && keys[j - gap] > key; j -= gap) keys[j] = keys[j - gap];
            keys[j] = key;
        }
    }
}

// Sorts by an input's second moment, and keeps an index in its low half.
static uint64_t key_of(const struct moments *moments, int64_t input, int64_t index) {
    uint32_t bits;
    memcpy(&bits, matrix_at(&moments->given, input, input), sizeof bits);
    return (uint64_t)(bits & INT32_MAX) << 32 | (uint64_t)index;
}

// From the least second moment, which is rounded last, when no other input can make up for it. A
// group's inputs stay together, and it takes the place of its largest.
static void order_inputs(const struct moments *moments) {
    const struct preparation *preparation = moments->preparation;
    int64_t columns = moments->given.columns, width = group_width(preparation->target);
    int64_t groups = divide_up(columns, width);
    uint64_t *by_group = preparation->keys, *by_input = by_group + groups;
    memset(by_group, 0, (size_t)groups * sizeof *by_group);
    for (int64_t k = 0; k < columns; k++) {
        uint64_t key = key_of(moments, k, k / width);
        if (key > by_group[k / width]) by_group[k / width] = key;
    }
    sort_keys(by_group, groups);
    for (int64_t g = 0, place = 0; g < groups; g++) {
        int64_t first = (int64_t)(by_group[g] & INT32_MAX) * width;
        int64_t count = smaller(width, columns - first);
        for (int64_t i = 0; i < count; i++) by_input[i] = key_of(moments, first + i, first + i);
        sort_keys(by_input, count);
        for (int64_t i = 0; i < count; i++)
            preparation->order[place++] = (int32_t)(by_input[i] & INT32_MAX);
    }
}

static bool is_live(const struct moments *moments, int64_t place) {
    return moment_at(moments, place) >= LEAST_MOMENT;
}

// Returns whether any input is live.
static bool measure_inputs(struct moments *moments) {
    int64_t columns = moments->given.columns;
    float top = row_at(moments, columns - 1)[moments->preparation->order[columns - 1]];
    if (top == 0) return false;
    moments->unit = 1 / (double)top;
    double total = 0;
    for (int64_t i = 0; i < columns; i++) {
        total += moment_at(moments, i);
        moments->live += is_live(moments, i);
    }
    moments->mean = (float)(total / (double)moments->live);
    return true;
}

// ---- Factoring -------------------------------------------------------------------------------

static float damping_at(const struct moments *moments, int64_t place) {
    if (!is_live(moments, place)) return USUAL_DAMPING * moments->mean;
    return moments->own * moment_at(moments, place) + moments->typical * moments->mean;
}

// Copies the lower triangle, in order and damped. Rows that pad the last slab are the identity's.
static void fill_slabs(const void *argument, int worker, nib_range slabs) {
    (void)worker;
    const struct moments *moments = argument;
    const struct preparation *preparation = moments->preparation;
    int64_t rows = slab_rows(preparation->context), columns = moments->given.columns;
    for (int64_t slab = slabs.begin; slab < slabs.end; slab++) {
        float *entries = factor_slab(preparation->factor, rows, slab);
        memset(entries, 0, (size_t)((slab + 1) * rows * rows) * sizeof *entries);
        for (int64_t i = slab * rows; i < (slab + 1) * rows; i++, entries++) {
            entries[i * rows] = i < columns ? moment_at(moments, i) + damping_at(moments, i) : 1;
            if (i >= columns) continue;
            const float *row = row_at(moments, i);
            for (int64_t j = 0; j < i; j++)
                entries[j * rows] = (float)(row[preparation->order[j]] * moments->unit);
        }
    }
}

static void factor_squares(const void *argument, int worker, nib_range below) {
    (void)worker;
    const struct moments *moments = argument;
    const struct preparation *preparation = moments->preparation;
    for (int64_t i = below.begin; i < below.end; i++)
        preparation->context->tier->quantize->factor_square(preparation->factor,
                                                            moments->above + 1 + i, moments->above);
}

static void factor(struct moments *moments, float own, float typical) {
    const nib_context *context = moments->preparation->context;
    int64_t columns = moments->given.columns, rows = slab_rows(context);
    int64_t slabs = divide_up(columns, rows);
    moments->own = own, moments->typical = typical;
    nib_run_ranges(context, columns * columns / 2 / LEAST_ELEMENTS, slabs, fill_slabs, moments);
    for (int64_t above = 0; above < slabs; above++) {
        int64_t below = slabs - 1 - above, steps = below * (above + 1) * rows * rows * rows;
        moments->above = above;
        context->tier->quantize->factor_square(moments->preparation->factor, above, above);
        nib_run_ranges(context, steps / LEAST_STEPS, below, factor_squares, moments);
    }
}

// What is left of an input's moment once the inputs before it have explained all they can. It is at
// least the damping, unless the matrix has a negative eigenvalue, and then it may be NaN.
static float pivot_at(const struct moments *moments, int64_t place) {
    const struct preparation *preparation = moments->preparation;
    float root = *factor_entry(preparation->factor, slab_rows(preparation->context), place, place);
    return root * root;
}

// The live inputs whose pivots pass so many times their damping.
static int64_t count_pivots(const struct moments *moments, float times) {
    int64_t count = 0;
    for (int64_t i = 0; i < moments->given.columns; i++)
        count += is_live(moments, i) && pivot_at(moments, i) > times * damping_at(moments, i);
    return count;
}

// The inputs that would stand clear of their damping, were they not explained by others.
static int64_t count_explained(const struct moments *moments) {
    int64_t count = 0;
    for (int64_t i = 0; i < moments->given.columns; i++) {
        float clear = 4 * damping_at(moments, i);
        count += moment_at(moments, i) > clear && pivot_at(moments, i) < clear;
    }
    return count;
}

// With fewer samples than inputs, feedback would hide errors in directions that only the samples
// lack. The rank shows how many there were, and the damping grows as they get fewer.
static bool factor_safely(struct moments *moments) {
    const int64_t live = moments->live;
    factor(moments, USUAL_DAMPING, USUAL_DAMPING);
    if (count_pivots(moments, 0.5f) == live && 8 * count_explained(moments) <= live) return true;
    factor(moments, PROBE_DAMPING, 0);
    int64_t rank = count_pivots(moments, 16);
    if (rank < smaller(LEAST_RANK, live)) return false;
    float damping = USUAL_DAMPING + 0.5f * (float)(live - rank) / (float)rank;
    factor(moments, damping, damping);
    return count_pivots(moments, 0.5f) == live;
}

struct statistics nib_prepare_statistics(const struct preparation *preparation, int64_t expert) {
    const nib_quantize_options *options = preparation->options;
    const struct view *target = preparation->target;
    float *importance = preparation->importance;
    if (!options->hessian) {
        const float *given = (const float *)matrix_at(options->importance, expert, 0);
        bool differs = scale_importance(target, given, importance);
        return (struct statistics){.importance = differs ? importance : NULL};
    }
    int64_t columns = target->arrays.columns;
    struct moments moments = {preparation,
                              .given = rows_of(*options->hessian, expert * columns, columns)};
    order_inputs(&moments);
    if (!measure_inputs(&moments) || !factor_safely(&moments)) return (struct statistics){0};
    // Feedback makes up for the rest of an input's error, so its pivot is its importance.
    for (int64_t i = 0; i < columns; i++) importance[preparation->order[i]] = pivot_at(&moments, i);
    scale_importance(target, importance, importance);
    return (struct statistics){importance, preparation->factor, preparation->order};
}
