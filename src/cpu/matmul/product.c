// Shares a row block between threads: first its rows, to prepare them, and then its panels.
#include "cpu/matmul/plan.h"
#include "runtime/parallel.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum {
    READ_COST = 6, // reading a weight takes as long as multiplying it by this many rows
    // Less than this is not worth a thread: activations to prepare, and bytes of weight by rows.
    LEAST_INPUTS = 16 << 10,
    LEAST_PRODUCT = 256 << 10,
};

// Products that multiply the rows which the first one prepares.
struct group {
    struct run runs[MOST_SHARED];
    int count;
    int64_t panels; // of them all
};

static void *y_row(const struct run *run, int64_t row) {
    return matrix_at(&run->product->y, run->block->y_rows ? run->block->y_rows[row] : row, 0);
}

static const void *x_row(const struct run *run, int64_t row) {
    return matrix_at(&run->product->x, run->block->x_rows ? run->block->x_rows[row] : row, 0);
}

static void find_row(const struct run *run, int64_t row, struct row_job *job) {
    const struct product *product = run->product;
    const struct cpu_weight *weight = cpu_weight_of(product->weight);
    job->x = x_row(run, row);
    job->next_x = x_row(run, smaller(row + 1, run->block->rows - 1));
    if (!product->gating) return;
    float factor = product->gate_factors ? product->gate_factors[row] : 1;
    weight->tier->activate(product->gating, job->x, factor, job->spare, weight->common.columns);
    job->x = job->spare;
}

static void prepare_tile(const struct group *group, const struct plan *plan, int64_t tile,
                         float *scratch) {
    const struct run *run = plan->run;
    struct row_job job = {
        .weight = plan->weight,
        .layout = plan->layout,
        .margins = weak_margins(plan->weight, plan->batch.expert),
        .precision = run->product->precision,
        .form = plan->form,
        .widens = plan->widens,
        .dtype = run->product->x.dtype,
        .values = scratch,
        .spare = scratch + row_floats(plan->weight),
        .tile = tile_input(plan, tile),
    };
    for (; job.row < job.tile.rows; job.row++) {
        int64_t row = plan->batch.first_row + first_row_of(plan, tile) + job.row;
        job.state = &run->workspace->states[row];
        job.state->floats = run->workspace->outliers + row * outlier_room(plan->weight);
        job.state->y = y_row(run, row);
        find_row(run, row, &job);
        plan->weight->tier->prepare_row(&job);
        for (const struct run *other = run + 1; other < group->runs + group->count; other++) {
            other->workspace->states[row] = *job.state;
            other->workspace->states[row].y = y_row(other, row);
        }
    }
}

// A tile's rows share cache lines, so the range that holds its first row prepares all of it.
static void prepare_rows(const void *argument, int worker, nib_range rows) {
    const struct group *group = argument;
    const struct run *run = group->runs;
    for (int64_t b = 0; b < run->block->batch_count; b++) {
        struct batch batch = run->block->batches[b];
        if (batch.first_row + batch.rows <= rows.begin || batch.first_row >= rows.end) continue;
        struct plan plan = plan_batch(run, batch);
        for (int64_t tile = 0; tile < plan.tiles; tile++) {
            int64_t first = batch.first_row + first_row_of(&plan, tile);
            if (first >= rows.begin && first < rows.end)
                prepare_tile(group, &plan, tile, worker_scratch(run, worker));
        }
    }
}

static bool has_float_rows(const struct run *run, struct batch batch) {
    if (!weak_margins(cpu_weight_of(run->product->weight), batch.expert)) return false;
    const struct row_state *states = run->workspace->states + batch.first_row;
    for (int64_t row = 0; row < batch.rows; row++)
        if (states[row].outlier_count == WHOLE_ROW) return true;
    return false;
}

// Items are panels, counted through all the products and then all the batches.
static void multiply_items(const void *argument, int worker, nib_range items) {
    const struct group *group = argument;
    int64_t b = items.begin / group->panels;
    for (int64_t first = b * group->panels; first < items.end; b++) {
        for (const struct run *run = group->runs; run < group->runs + group->count; run++) {
            int64_t panels = cpu_weight_of(run->product->weight)->panels;
            nib_range part = {larger(items.begin - first, 0), smaller(items.end - first, panels)};
            first += panels;
            if (part.begin >= part.end) continue;
            struct plan plan = plan_batch(run, run->block->batches[b]);
            plan.has_float_rows = has_float_rows(run, plan.batch);
            nib_cpu_multiply_panels(&plan, part, worker_scratch(run, worker));
        }
    }
}

// Of one panel. Reading it from memory overlaps with multiplying.
static int64_t cost_of(struct batch batch) { return larger(batch.rows, READ_COST) + 1; }

static void multiply_row_block(const nib_context *context, const struct group *group) {
    const struct run *run = group->runs;
    const struct row_block *block = run->block;
    int64_t panels = group->panels, total = 0;
    for (int64_t b = 0; b < block->batch_count; b++) total += cost_of(block->batches[b]);
    int64_t work =
        total * smaller(panels * cpu_weight_of(run->product->weight)->panel_bytes, INT32_MAX);
    int workers =
        (int)smaller(nib_workers_now(context, work / LEAST_PRODUCT), block->batch_count * panels);

    int64_t ends[workers], b = 0, before = 0;
    for (int i = 0; i < workers; i++) {
        int64_t due = total * panels * (i + 1) / workers;
        while (before + cost_of(block->batches[b]) * panels < due)
            before += cost_of(block->batches[b++]) * panels;
        ends[i] = b * panels + divide_up(due - before, cost_of(block->batches[b]));
    }
    nib_run_shares(context, workers, ends, multiply_items, group);
}

static void prepare_row_block(const nib_context *context, const struct group *group) {
    const struct run *run = group->runs;
    const struct row_block *block = run->block;
    int64_t portions = block->rows * run->product->weight->columns / LEAST_INPUTS;
    if (portions > 1 && block->batch_count == 1)
        portions = smaller(portions, plan_batch(run, block->batches[0]).tiles);
    nib_run_ranges(context, portions, block->rows, prepare_rows, group);
}

// Beside a smaller weight, most row blocks would be prepared as pairs only to be prepared again.
static const float LEAST_PAIRED_WEIGHT = 0x1p-90f;

// Where `fast` only rounds activations to bf16, it takes nothing from those that are bf16 already.
static bool may_take_pairs(const struct product *product) {
    const struct cpu_weight *weight = cpu_weight_of(product->weight);
    return product->x.dtype == NIB_BF16 && weight->least >= LEAST_PAIRED_WEIGHT &&
           weight->tier->form_for(weight->common.format.element, NIB_FAST, 1) == FORM_BF16;
}

// Pairs take subnormals as zero. There are none if the last place of every product is normal.
static bool pairs_flush_nothing(const struct run *run) {
    float least = INFINITY;
    for (int64_t row = 0; row < run->block->rows; row++)
        if (run->workspace->states[row].least < least) least = run->workspace->states[row].least;
    return least >= FLT_MIN &&
           (double)least * cpu_weight_of(run->product->weight)->least >= FLT_MIN * 0x1p16;
}

static void multiply_section(const nib_context *context, const struct product *product,
                             const struct row_block *block, const struct workspace *workspace) {
    struct product tried = *product;
    if (may_take_pairs(product)) tried.precision = NIB_FAST;
    struct group group = {{{&tried, block, workspace}}, 1, cpu_weight_of(tried.weight)->panels};
    prepare_row_block(context, &group);
    if (tried.precision != product->precision && !pairs_flush_nothing(group.runs)) {
        group.runs->product = product;
        prepare_row_block(context, &group);
    }
    multiply_row_block(context, &group);
}

// A weight in sections, each with its own order of inputs, runs them one after another.
void nib_cpu_multiply(const nib_context *context, const struct product *product,
                      const struct row_block *block, const struct workspace *workspace) {
    if (!product->weight->section_count) multiply_section(context, product, block, workspace);
    int64_t first = 0;
    for (size_t i = 0; i < product->weight->section_count; i++) {
        struct product part = *product;
        part.weight = product->weight->sections[i];
        part.y = columns_of(product->y, first, part.weight->rows);
        nib_matrix bias =
            product->bias ? columns_of(*product->bias, first, part.weight->rows) : (nib_matrix){0};
        part.bias = product->bias ? &bias : NULL;
        multiply_section(context, &part, block, workspace);
        first += part.weight->rows;
    }
}

void nib_cpu_take_workspaces(const nib_context *context, struct arena *arena,
                             const struct product *products, int count, int64_t rows,
                             struct workspace *workspaces) {
    const struct arena start = *arena;
    for (int i = 0; i < count; i++) {
        struct arena turn = start;
        workspaces[i] =
            nib_cpu_take_workspace(context, &turn, cpu_weight_of(products[i].weight), rows);
        if (turn.used > arena->used) *arena = turn;
    }
}

// Whether the rows that it prepares depend on no more than its weight's format and columns.
static bool prepares_plainly(const struct product *product, const struct row_block *block) {
    const nib_weight *weight = product->weight;
    if (weight->section_count || weight->has_g_idx || may_take_pairs(product)) return false;
    for (int64_t b = 0; product->precision == NIB_ACCURATE && b < block->batch_count; b++)
        if (cpu_weight_of(weight)->has_weak_columns[block->batches[b].expert]) return false;
    return true;
}

static bool prepare_alike(const struct run *first, const struct run *other) {
    const nib_weight *a = first->product->weight, *b = other->product->weight;
    const struct row_block *block = first->block;
    if (strcmp(a->format_name, b->format_name) != 0 || a->scale_type != b->scale_type ||
        a->column_phase != b->column_phase || cpu_weight_of(a)->tier != cpu_weight_of(b)->tier ||
        !prepares_plainly(first->product, block) || !prepares_plainly(other->product, block))
        return false;
    for (int64_t i = 0; i < block->batch_count; i++)
        if (plan_batch(first, block->batches[i]).tiles !=
            plan_batch(other, block->batches[i]).tiles)
            return false;
    return true;
}

void nib_cpu_multiply_shared(const nib_context *context, const struct product *products, int count,
                             const struct row_block *block, const struct workspace *workspaces) {
    bool done[MOST_SHARED] = {0};
    for (int first = 0; first < count; first++) {
        if (done[first]) continue;
        struct group group = {0};
        struct workspace own[MOST_SHARED];
        for (int i = first; i < count; i++) {
            struct workspace *workspace = &own[group.count];
            *workspace = workspaces[first];
            workspace->states += group.count * block->rows;
            struct run run = {&products[i], block, workspace};
            if (i > first && (done[i] || !prepare_alike(group.runs, &run))) continue;
            done[i] = true;
            group.runs[group.count++] = run;
            group.panels += cpu_weight_of(products[i].weight)->panels;
        }
        if (group.count == 1) {
            nib_cpu_multiply(context, &products[first], block, &workspaces[first]);
            continue;
        }
        prepare_row_block(context, &group);
        multiply_row_block(context, &group);
    }
}
