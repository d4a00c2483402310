// How a batch is cut into tiles, and where its parts lie in the workspace.
#ifndef NIB_CPU_MATMUL_PLAN_H
#define NIB_CPU_MATMUL_PLAN_H

#include "cpu/matmul/margins.h"
#include "cpu/matmul/product.h"

static inline int64_t prepared_bytes(const struct cpu_weight *weight, enum form form) {
    return input_bytes(weight, form, weight->most_segments, weight->most_units);
}

// Room for one row's prepared activations, in the largest form that the weight takes.
static inline int64_t prepared_room(const struct cpu_weight *weight) {
    enum form form = has_integer_values(weight->common.format.element) ? FORM_DIGITS : FORM_FLOATS;
    return round_up(prepared_bytes(weight, form), CACHE_LINE);
}

// Floats of room for one row's outliers, or else for all of the row.
static inline int64_t outlier_room(const struct cpu_weight *weight) {
    _Static_assert(OUTLIERS_PER_WINDOW * sizeof(struct outlier) <= OUTLIER_WINDOW * sizeof(float),
                   "a window's outliers take no more room than its floats");
    return margin_count(weight);
}

static inline int64_t row_floats(const struct cpu_weight *weight) {
    return row_room(weight->tier, weight->most_units * UNIT);
}

static inline int64_t sums_stride(const struct tier *tier) {
    return STRIP_PANELS * panel_width(tier);
}

// With a header. Two joined blocks share one, which is smaller than two.
static inline int64_t widened_unit_bytes(const struct tier *tier, enum form form) {
    return (steps_per_unit(form) + header_steps(form)) * panel_width(tier) * 4;
}

// A chunk ends with the segment that fills it, so it may run over by one. Floats are the largest.
static inline int64_t widened_bytes(const struct cpu_weight *weight) {
    int64_t unit = widened_unit_bytes(weight->tier, FORM_FLOATS);
    return smaller(weight->most_units * unit,
                   weight->tier->chunk_bytes + MOST_SEGMENT_UNITS * unit);
}

struct run {
    const struct product *product;
    const struct row_block *block;
    const struct workspace *workspace;
};

struct plan {
    const struct run *run;
    const struct cpu_weight *weight;
    const struct layout *layout;
    struct batch batch;
    enum form form;
    bool widens;
    tile_kernel *const *kernels; // by height, less one
    int64_t tiles, short_rows, tall_tiles;
    uint8_t *prepared;
    int64_t row_bytes;
    bool has_float_rows; // known once the batch is prepared
};

static inline struct plan plan_batch(const struct run *run, struct batch batch) {
    const struct cpu_weight *weight = cpu_weight_of(run->product->weight);
    const struct tier *tier = weight->tier;
    int element = weight->common.format.element;
    enum form form = tier->form_for(element, run->product->precision, batch.rows);
    // Activations at their full range leave no room for a code.
    if (form == FORM_WINOGRAD_BYTES && weight->byte_limit == LARGEST_DIGIT) form = FORM_BYTES;
    bool widens = tier->widens(weight, form, batch.rows);
    int height = tier->tile_rows(form, widens);
    int64_t tiles = divide_up(batch.rows, height);
    return (struct plan){
        .run = run,
        .weight = weight,
        .layout = layout_of(weight, batch.expert, run->product->precision),
        .batch = batch,
        .form = form,
        .widens = widens,
        .kernels = tier->multiply[source_of(&weight->common.format, widens)][form],
        .tiles = tiles,
        .short_rows = batch.rows / tiles,
        .tall_tiles = batch.rows % tiles,
        .prepared = run->workspace->prepared + batch.first_row * prepared_room(weight),
        .row_bytes = prepared_bytes(weight, form),
    };
}

// Tiles differ in height by at most one. Rows count from the start of the batch.
static inline int64_t first_row_of(const struct plan *plan, int64_t tile) {
    return tile * plan->short_rows + smaller(tile, plan->tall_tiles);
}

static inline struct tile_input tile_input(const struct plan *plan, int64_t tile) {
    return (struct tile_input){plan->prepared + first_row_of(plan, tile) * plan->row_bytes,
                               (int)plan->short_rows + (tile < plan->tall_tiles)};
}

static inline void *worker_scratch(const struct run *run, int worker) {
    return run->workspace->workers + worker * run->workspace->worker_bytes;
}

// Multiplies a prepared batch by some panels, and writes those outputs.
void nib_cpu_multiply_panels(const struct plan *plan, nib_range panels, uint8_t *scratch);

#endif
