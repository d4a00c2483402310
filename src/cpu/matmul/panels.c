// The order in which one thread runs tiles over panels, which decides what stays in cache.
#include "cpu/matmul/plan.h"

enum {
    PREFETCH_BYTES = 8 << 10, // what one core reads during a memory access
    STREAM_BYTES = 1 << 20,
    // A chunk of f32 activations must fit the second-level cache. The third feeds the rest in time.
    FLOAT_CHUNK_BYTES = 512 << 10,
    INPUT_CHUNK_BYTES = 2 << 20,
    CACHED_BATCH_BYTES = 512 << 10, // so few activations stay in the second without strips
    // So few rows take about as long as reading the weights. Short chunks keep that reading steady.
    SHORT_BATCH_ROWS = 64,
    SHORT_CHUNK_BYTES = 16 << 10, // of packed weights, or twice as many if they are widened
};

static const struct row_state *states_of(const struct plan *plan, int64_t tile) {
    return plan->run->workspace->states + plan->batch.first_row + first_row_of(plan, tile);
}

// Rows that integers would spoil went through the tile as zeros.
__attribute__((cold, noinline)) static void redo_in_floats(const struct plan *plan, int64_t tile,
                                                           int64_t panel, float *sums) {
    const struct tier *tier = plan->weight->tier;
    const struct row_state *states = states_of(plan, tile);
    for (int64_t row = 0; row < tile_input(plan, tile).rows; row++)
        if (states[row].outlier_count == WHOLE_ROW)
            tier->multiply_floats(plan->weight, plan->batch.expert, panel, states[row].floats,
                                  sums + row * sums_stride(tier));
}

static inline void finish_tile(const struct plan *plan, int64_t tile, int64_t panel, float *sums) {
    if (plan->has_float_rows) redo_in_floats(plan, tile, panel, sums);
    const struct run *run = plan->run;
    plan->weight->tier->finish(&(struct finish_job){
        .weight = plan->weight,
        .expert = plan->batch.expert,
        .panel = panel,
        .rows = tile_input(plan, tile).rows,
        .sums = sums,
        .states = states_of(plan, tile),
        .bias = run->product->bias,
        .dtype = run->product->y.dtype,
    });
}

// Panels that are read together come from the two halves of a span, so that each is part of one
// long stream. A span is short enough to lie in one memory node.
static int64_t panel_at_turn(const struct cpu_weight *weight, int streams, int64_t turn) {
    if (streams == 1) return turn;
    int64_t span = 2 * divide_up(STREAM_BYTES, weight->panel_bytes), first = turn - turn % span;
    return first + (turn - first) / 2 +
           turn % 2 * divide_up(smaller(span, weight->panels - first), 2);
}

// One tile reads each weight once, straight from memory.
static void stream_panels(const struct plan *plan, nib_range turns, float *sums) {
    const struct cpu_weight *weight = plan->weight;
    const struct tier *tier = weight->tier;
    struct tile_job job = {
        .weight = weight,
        .layout = plan->layout,
        .segments = {0, plan->layout->segment_count},
        .input = tile_input(plan, 0),
        .prefetch_pace = weight->panel_bytes / plan->layout->units,
        .sums = sums,
    };
    int streams = tier->streams_for(plan->form, job.input.rows);
    for (int64_t turn = turns.begin; turn < turns.end; turn += streams) {
        int64_t first = panel_at_turn(weight, streams, turn);
        int64_t last = panel_at_turn(weight, streams, smaller(turn + streams, turns.end) - 1);
        job.panel = panel_of(weight, plan->batch.expert, first);
        job.stream_bytes = (last - first) * weight->panel_bytes;
        job.prefetch = job.panel + PREFETCH_BYTES;
        plan->kernels[job.input.rows - 1](&job);
        finish_tile(plan, 0, first, sums);
        if (last != first) finish_tile(plan, 0, last, sums + panel_width(tier));
    }
}

// How far a short batch prefetches, and the most that its chunks take of a panel.
static int64_t short_chunk_bytes(const struct plan *plan) {
    return smaller(SHORT_CHUNK_BYTES << plan->widens, plan->weight->panel_bytes);
}

static bool is_short(const struct plan *plan) { return plan->batch.rows <= SHORT_BATCH_ROWS; }

// The segments from `first` whose activations and widened weights stay in cache.
static nib_range chunk_from(const struct plan *plan, int64_t first) {
    const struct layout *layout = plan->layout;
    int64_t budget = plan->form == FORM_FLOATS ? FLOAT_CHUNK_BYTES : INPUT_CHUNK_BYTES;
    int64_t units = larger(budget * layout->units / (plan->batch.rows * plan->row_bytes), 1);
    const struct tier *tier = plan->weight->tier;
    if (plan->widens)
        units = smaller(units, tier->chunk_bytes / widened_unit_bytes(tier, plan->form));
    if (is_short(plan))
        units = smaller(
            units, divide_up(layout->units * short_chunk_bytes(plan), plan->weight->panel_bytes));
    int64_t left = layout->units - layout->segments[first].first_unit;
    int64_t last = layout->segments[first].first_unit + divide_up(left, divide_up(left, units)) - 1;
    return (nib_range){first, layout->segment_of_unit[last] + 1};
}

// Returns the kernel of a chunk's first tile, having widened the chunk unless that kernel does.
static tile_kernel *begin_chunk(const struct plan *plan, struct tile_job *job) {
    const struct tier *tier = plan->weight->tier;
    int height = tile_input(plan, 0).rows - 1;
    if (!plan->widens) return plan->kernels[height];
    int source = source_of(&plan->weight->common.format, false);
    tile_kernel *both = tier->widen_and_multiply[source][plan->form][height];
    if (both) return both;
    tier->widen[plan->form](job, job->widened);
    job->panel = job->widened;
    return plan->kernels[height];
}

// Runs every tile over one chunk of one panel.
static void multiply_chunk(const struct plan *plan, int64_t panel, struct tile_job *job) {
    const struct tier *tier = plan->weight->tier;
    const struct segment *segments = job->layout->segments;
    int64_t units =
        segments[job->segments.end].first_unit - segments[job->segments.begin].first_unit;
    job->panel = panel_of(plan->weight, plan->batch.expert, panel);
    tile_kernel *first = begin_chunk(plan, job);
    for (int64_t tile = 0; tile < plan->tiles; tile++) {
        job->input = tile_input(plan, tile);
        (tile == 0 ? first : plan->kernels[job->input.rows - 1])(job);
        if (plan->widens) job->panel = job->widened;
        // Finishing at once lets the stores drain behind the next tile.
        if (job->segments.end == job->layout->segment_count)
            finish_tile(plan, tile, panel, job->sums);
        job->sums += job->input.rows * sums_stride(tier);
        job->prefetch += units * job->prefetch_pace;
    }
}

// A chunk of activations stays in cache for all the panels of a strip. Meanwhile the tiles
// prefetch the next strip, in order, since memory is slow to serve scattered chunks. A short batch
// has strips of one panel, and prefetches only the next chunk.
static void multiply_strip(const struct plan *plan, nib_range strip, uint8_t *widened,
                           float *sums) {
    const struct cpu_weight *weight = plan->weight;
    struct tile_job job = {
        .weight = weight,
        .layout = plan->layout,
        .widened = widened,
        .prefetch = is_short(plan) ? panel_of(weight, plan->batch.expert, strip.begin) +
                                         short_chunk_bytes(plan)
                                   : panel_of(weight, plan->batch.expert, strip.end),
        .prefetch_pace = divide_up(weight->panel_bytes, plan->layout->units * plan->tiles),
    };
    while (job.segments.end < plan->layout->segment_count) {
        job.segments = chunk_from(plan, job.segments.end);
        for (int64_t panel = strip.begin; panel < strip.end; panel++) {
            job.sums = sums + (panel - strip.begin) * panel_width(weight->tier);
            multiply_chunk(plan, panel, &job);
        }
    }
}

void nib_cpu_multiply_panels(const struct plan *plan, nib_range panels, uint8_t *scratch) {
    float *sums = (float *)(scratch + widened_bytes(plan->weight));
    if (plan->tiles == 1 && !plan->widens) {
        stream_panels(plan, panels, sums);
        return;
    }
    bool in_strips = !is_short(plan) && plan->batch.rows * plan->row_bytes > CACHED_BATCH_BYTES &&
                     chunk_from(plan, 0).end < plan->layout->segment_count;
    int64_t width = in_strips ? STRIP_PANELS : 1;
    for (int64_t panel = panels.begin; panel < panels.end; panel += width)
        multiply_strip(plan, (nib_range){panel, smaller(panel + width, panels.end)}, scratch, sums);
}
