// Shares a row block between threads: first its rows, to prepare them, and then its panels.
#include "cpu/matmul/prepare.h"
#include "runtime/parallel.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum {
    READ_COST = 6,             // reading a weight takes as long as multiplying it by this many rows
    LEAST_PRODUCT = 256 << 10, // bytes of weight by rows, to be worth a thread
    MOST_SLICES = 16,          // no machine has more memory nodes
};

static bool has_float_rows(const struct run *run, struct batch batch) {
    if (!weak_margins(cpu_weight_of(run->product->weight), batch.expert)) return false;
    const struct row_state *states = run->workspace->states + batch.first_row;
    for (int64_t row = 0; row < batch.rows; row++)
        if (states[row].outlier_count == WHOLE_ROW) return true;
    return false;
}

// Items are panels, counted through the products, then the slices and then the batches. With a
// slice of each product, a thread reads the part of each that lies in its own memory node.
struct items {
    const struct group *group;
    int64_t slices;
};

static int64_t slice_start(const struct items *items, const struct run *run, int64_t slice) {
    int64_t panels = cpu_weight_of(run->product->weight)->panels;
    return slice == items->slices ? panels
                                  : panels * slice / items->slices / RANGE_GRAIN * RANGE_GRAIN;
}

static void multiply_batch(const struct items *items, struct batch batch, int worker,
                           nib_range range) {
    const struct group *group = items->group;
    for (int64_t slice = 0, first = 0; slice < items->slices && first < range.end; slice++) {
        for (const struct run *run = group->runs; run < group->runs + group->count; run++) {
            int64_t start = slice_start(items, run, slice),
                    end = slice_start(items, run, slice + 1);
            nib_range part = {start + larger(range.begin - first, 0),
                              smaller(start + range.end - first, end)};
            first += end - start;
            if (part.begin >= part.end) continue;
            struct plan plan = plan_batch(run, batch);
            plan.has_float_rows = has_float_rows(run, batch);
            nib_cpu_multiply_panels(&plan, part, worker_scratch(run, worker));
        }
    }
}

static void multiply_items(const void *argument, int worker, nib_range range) {
    const struct items *items = argument;
    const int64_t panels = items->group->panels;
    for (int64_t b = range.begin / panels; b * panels < range.end; b++)
        multiply_batch(items, items->group->runs->block->batches[b], worker,
                       (nib_range){range.begin - b * panels, range.end - b * panels});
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
    bool slices = group->count > 1 && block->batch_count == 1;
    nib_run_shares(context, workers, ends, multiply_items,
                   &(struct items){group, slices ? smaller(workers, MOST_SLICES) : 1});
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
    struct workspace own = *workspace;
    if (may_take_pairs(product)) tried.precision = NIB_FAST;
    if (tried.precision != product->precision) own.tokens = NULL; // they may be prepared again
    struct group group = {{{&tried, block, &own}}, 1, cpu_weight_of(tried.weight)->panels};
    nib_cpu_prepare_rows(context, &group);
    if (tried.precision != product->precision && !pairs_flush_nothing(group.runs)) {
        group.runs->product = product;
        nib_cpu_prepare_rows(context, &group);
    }
    multiply_row_block(context, &group);
}

// A weight in sections, each with its own order of inputs, runs them one after another.
void nib_cpu_multiply(const nib_context *context, const struct product *product,
                      const struct row_block *block, const struct workspace *workspace) {
    if (!product->weight->section_count) {
        multiply_section(context, product, block, workspace);
        return;
    }
    struct workspace own = *workspace;
    own.tokens = NULL;
    int64_t first = 0;
    for (size_t i = 0; i < product->weight->section_count; i++) {
        struct product part = *product;
        part.weight = product->weight->sections[i];
        part.y = columns_of(product->y, first, part.weight->rows);
        nib_matrix bias =
            product->bias ? columns_of(*product->bias, first, part.weight->rows) : (nib_matrix){0};
        part.bias = product->bias ? &bias : NULL;
        multiply_section(context, &part, block, &own);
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
        nib_cpu_prepare_rows(context, &group);
        multiply_row_block(context, &group);
    }
}
