// A tile's rows share cache lines, so one thread usually prepares a whole tile. In two cases a row
// is prepared alone and then copied: when it is a token that several experts take, and when tiles
// are too few for the threads.
#include "cpu/matmul/prepare.h"

#include "cpu/matmul/interleave.h"
#include "runtime/parallel.h"

#include <string.h>

enum {
    LEAST_INPUTS = 16 << 10, // to prepare, that are worth a thread
    GATING_COST = 2,         // as a multiple of preparing
    COPIES_PER_PREPARATION = 2,
};

static void *y_row(const struct run *run, int64_t row) {
    return matrix_at(&run->product->y, run->block->y_rows ? run->block->y_rows[row] : row, 0);
}

static int64_t x_index(const struct run *run, int64_t row) {
    return run->block->x_rows ? run->block->x_rows[row] : row;
}

static float gate_factor(const struct product *product, int64_t row) {
    return product->gate_factors ? product->gate_factors[row] : 1;
}

static struct row_job job_for(const struct plan *plan, int worker) {
    float *scratch = worker_scratch(plan->run, worker);
    return (struct row_job){
        .weight = plan->weight,
        .layout = plan->layout,
        .margins = weak_margins(plan->weight, plan->batch.expert),
        .precision = plan->run->product->precision,
        .form = plan->form,
        .widens = plan->widens,
        .dtype = plan->run->product->x.dtype,
        .values = scratch,
        .spare = scratch + row_floats(plan->weight),
    };
}

// Into the job's tile, from a row of the row block.
static void prepare_row(const struct run *run, int64_t row, struct row_job *job) {
    const struct product *product = run->product;
    const struct cpu_weight *weight = job->weight;
    job->x = matrix_at(&product->x, x_index(run, row), 0);
    job->next_x = matrix_at(&product->x, x_index(run, smaller(row + 1, run->block->rows - 1)), 0);
    if (product->gating) {
        weight->tier->activate(product->gating, job->x, gate_factor(product, row), job->spare,
                               weight->common.columns);
        job->x = job->spare;
    }
    job->state = &run->workspace->states[row];
    job->state->floats = run->workspace->outliers + row * outlier_room(weight);
    weight->tier->prepare_row(job);
}

// Gives each product its own copy of a row's state.
static void share_state(const struct group *group, int64_t row, struct row_state state) {
    for (const struct run *run = group->runs; run < group->runs + group->count; run++) {
        state.y = y_row(run, row);
        run->workspace->states[row] = state;
    }
}

static struct tile_input lone_row(const struct plan *plan, uint8_t *rows, int64_t index) {
    return (struct tile_input){rows + index * prepared_room(plan->weight), 1};
}

// ---- Tokens that several experts take --------------------------------------------------------

// Otherwise the expert has a say in how a row is prepared.
static bool takes_any_token(const struct plan *plan) {
    return plan->weight->layout_count == 1 && (plan->run->product->precision == NIB_FAST ||
                                               !weak_margins(plan->weight, plan->batch.expert));
}

static bool is_of_kind(const struct plan *plan, const struct lone_rows *kind) {
    return plan->form == kind->form && plan->widens == kind->widens && takes_any_token(plan);
}

// NULL unless the tokens have been prepared as the batch needs them.
static const struct lone_rows *tokens_for(const struct plan *plan) {
    const struct prepared_tokens *tokens = plan->run->workspace->tokens;
    for (int i = 0; tokens && i < tokens->count; i++)
        if (is_of_kind(plan, &tokens->kinds[i])) return &tokens->kinds[i];
    return NULL;
}

static void prepare_tokens(const void *argument, int worker, nib_range range) {
    const struct plan *plan = argument;
    const nib_matrix *x = &plan->run->product->x;
    const struct prepared_tokens *tokens = plan->run->workspace->tokens;
    struct row_job job = job_for(plan, worker);
    for (int64_t token = range.begin; token < range.end; token++) {
        job.x = matrix_at(x, token, 0);
        job.next_x = matrix_at(x, smaller(token + 1, x->rows - 1), 0);
        job.tile = lone_row(plan, tokens->kinds[tokens->count].prepared, token);
        job.state = &tokens->states[token];
        job.state->floats = tokens->outliers + token * outlier_room(plan->weight);
        plan->weight->tier->prepare_row(&job);
    }
}

// Prepares all the tokens for each kind of batch that, to judge by this row block, will take them
// often enough to repay the copies. Returns how many of its rows then need only a copy.
static int64_t prepare_common_tokens(const nib_context *context, const struct run *run) {
    struct prepared_tokens *tokens = run->workspace->tokens;
    const struct row_block *block = run->block;
    const nib_matrix *x = &run->product->x;
    int64_t copied = 0, rows[FORMS][2] = {0};
    for (int64_t b = 0; tokens && b < block->batch_count; b++) {
        struct plan plan = plan_batch(run, block->batches[b]);
        if (!takes_any_token(&plan)) continue;
        int64_t *count = &rows[plan.form][plan.widens];
        *count += plan.batch.rows;
        if (!tokens_for(&plan)) {
            if (tokens->count == COUNT(tokens->kinds) ||
                2 * *count * tokens->slots <= 3 * x->rows * block->rows)
                continue;
            tokens->kinds[tokens->count].form = plan.form;
            tokens->kinds[tokens->count].widens = plan.widens;
            nib_run_ranges(context, x->rows * x->columns / LEAST_INPUTS, x->rows, prepare_tokens,
                           &plan);
            tokens->count++;
        }
        copied += *count;
        *count = 0;
    }
    return copied;
}

// ---- A tile to a thread ----------------------------------------------------------------------

static void prepare_tile(const struct group *group, const struct plan *plan, int64_t tile,
                         int worker) {
    const struct run *run = plan->run;
    const struct lone_rows *tokens = tokens_for(plan);
    struct row_job job = job_for(plan, worker);
    for (job.tile = tile_input(plan, tile); job.row < job.tile.rows; job.row++) {
        int64_t row = plan->batch.first_row + first_row_of(plan, tile) + job.row;
        if (tokens) {
            nib_cpu_interleave_row(plan, lone_row(plan, tokens->prepared, x_index(run, row)), tile,
                                   job.row, (nib_range){0, plan->layout->segment_count});
            job.state = &run->workspace->tokens->states[x_index(run, row)];
        } else {
            prepare_row(run, row, &job);
        }
        share_state(group, row, *job.state);
    }
}

static bool meets(struct batch batch, nib_range rows) {
    return batch.first_row + batch.rows > rows.begin && batch.first_row < rows.end;
}

// The range that holds a tile's first row prepares all of it.
static void prepare_tiles(const void *argument, int worker, nib_range rows) {
    const struct group *group = argument;
    const struct run *run = group->runs;
    for (int64_t b = 0; b < run->block->batch_count; b++) {
        if (!meets(run->block->batches[b], rows)) continue;
        struct plan plan = plan_batch(run, run->block->batches[b]);
        for (int64_t tile = 0; tile < plan.tiles; tile++) {
            int64_t first = plan.batch.first_row + first_row_of(&plan, tile);
            if (first >= rows.begin && first < rows.end) prepare_tile(group, &plan, tile, worker);
        }
    }
}

// ---- A row to a thread -----------------------------------------------------------------------

static void prepare_lone_rows(const void *argument, int worker, nib_range rows) {
    const struct group *group = argument;
    const struct run *run = group->runs;
    for (int64_t b = 0; b < run->block->batch_count; b++) {
        struct batch batch = run->block->batches[b];
        if (!meets(batch, rows)) continue;
        struct plan plan = plan_batch(run, batch);
        struct row_job job = job_for(&plan, worker);
        int64_t end = smaller(rows.end, batch.first_row + batch.rows);
        for (int64_t row = larger(rows.begin, batch.first_row); row < end; row++) {
            job.tile = lone_row(&plan, run->workspace->lone_rows, row);
            prepare_row(run, row, &job);
            share_state(group, row, *job.state);
        }
    }
}

// Each part is a share of the segments of every tile.
static void copy_lone_rows(const void *argument, int worker, nib_range parts) {
    (void)worker;
    const struct run *run = argument;
    for (int64_t b = 0; b < run->block->batch_count; b++) {
        struct plan plan = plan_batch(run, run->block->batches[b]);
        int64_t count = plan.layout->segment_count, most = plan.weight->most_segments;
        nib_range segments = {parts.begin * count / most, parts.end * count / most};
        for (int64_t tile = 0, row = plan.batch.first_row; tile < plan.tiles; tile++)
            for (int i = 0; i < tile_input(&plan, tile).rows; i++)
                nib_cpu_interleave_row(&plan, lone_row(&plan, run->workspace->lone_rows, row++),
                                       tile, i, segments);
    }
}

// ---- A piece of a row to a thread, for its activation ----------------------------------------

enum { PIECE = 256 };

static void activate_pieces(const void *argument, int worker, nib_range pieces) {
    (void)worker;
    const struct run *run = argument;
    const struct product *product = run->product;
    const struct cpu_weight *weight = cpu_weight_of(product->weight);
    const int64_t columns = weight->common.columns, each = divide_up(columns, PIECE);
    for (int64_t piece = pieces.begin; piece < pieces.end; piece++) {
        int64_t row = piece / each, first = piece % each * PIECE;
        size_t bytes = (size_t)smaller(PIECE, columns - first) * sizeof(float);
        const float *x = (const float *)matrix_at(&product->x, x_index(run, row), 0);
        float gate_up[2 * PIECE] = {0};
        if (product->gating->interleaved) {
            memcpy(gate_up, x + 2 * first, 2 * bytes);
        } else {
            memcpy(gate_up, x + first, bytes);
            if (product->gating->activation != NIB_RELU2)
                memcpy(gate_up + PIECE, x + columns + first, bytes);
        }
        weight->tier->activate(product->gating, gate_up, gate_factor(product, row), gate_up, PIECE);
        memcpy(run->workspace->activated + row * row_floats(weight) + first, gate_up, bytes);
    }
}

static void activate_and_prepare(const nib_context *context, const struct run *run,
                                 int64_t portions) {
    struct product product = *run->product;
    struct row_block block = *run->block;
    const struct cpu_weight *weight = cpu_weight_of(product.weight);
    int64_t columns = weight->common.columns;
    nib_run_ranges(context, portions, block.rows * divide_up(columns, PIECE), activate_pieces, run);
    product.x =
        (nib_matrix){run->workspace->activated, NIB_F32, block.rows, columns, row_floats(weight)};
    product.gating = NULL;
    block.x_rows = NULL;
    nib_cpu_prepare_rows(context, &(struct group){.runs = {{&product, &block, run->workspace}}, 1});
}

// ---- The choice ------------------------------------------------------------------------------

// Up to `most`.
static int64_t count_tiles(const struct run *run, int64_t most) {
    int64_t tiles = 0;
    for (int64_t b = 0; b < run->block->batch_count && tiles < most; b++)
        tiles += plan_batch(run, run->block->batches[b]).tiles;
    return smaller(tiles, most);
}

void nib_cpu_prepare_rows(const nib_context *context, const struct group *group) {
    const struct run *run = group->runs;
    const struct cpu_weight *weight = cpu_weight_of(run->product->weight);
    const int64_t rows = run->block->rows, columns = weight->common.columns;
    int64_t copied = prepare_common_tokens(context, run);
    int64_t gated = run->product->gating ? GATING_COST * rows : 0;
    int64_t portions =
        (rows - copied + copied / COPIES_PER_PREPARATION + gated) * columns / LEAST_INPUTS;
    int workers = nib_workers_now(context, portions);
    int64_t tiles = workers > 1 ? count_tiles(run, workers) : 1;

    if (gated && workers >= THREADS_TO_A_TILE * rows) {
        activate_and_prepare(context, run, portions);
    } else if (!copied && workers >= THREADS_TO_A_TILE * tiles && rows > tiles) {
        nib_run_ranges(context, portions, rows, prepare_lone_rows, group);
        nib_run_ranges(context, portions, weight->most_segments, copy_lone_rows, run);
    } else {
        nib_run_ranges(context, tiles > 1 ? portions : 0, rows, prepare_tiles, group);
    }
}
