// Fills row blocks with batches, and sizes their scratch.
#include "cpu/matmul/prepare.h"
#include "runtime/parallel.h"

enum {
    BATCH_ROWS = 264,   // enough to repay widening, and few enough to keep their sums in cache
    BLOCK_BATCHES = 4,  // of that size, at most
    NARROW_WEIGHT = 32, // outputs per row of x
    LEAST_SHARED_ROWS = 6,
    BATCH_COST = 16,      // reading and decoding a panel again costs as much as this many rows
    BATCH_ROOM = 2 << 20, // for prepared rows, of which most forms fill half
};

struct row_block nib_cpu_take_row_block(const nib_context *context, struct arena *arena,
                                        int64_t rows) {
    int64_t room = smaller(rows, BATCH_ROWS * smaller(context->threads, BLOCK_BATCHES));
    return (struct row_block){.batches = take(arena, room, sizeof(struct batch)), .room = room};
}

// Long rows stay in cache only in a shorter batch. Each batch reads the weight again, which costs
// little if the weight is narrow.
static int64_t tallest_batch(const struct cpu_weight *weight) {
    int64_t least = larger(smaller(weight->common.rows / 8, BATCH_ROWS), MOST_TILE_ROWS);
    return smaller(larger(BATCH_ROOM / prepared_room(weight), least), BATCH_ROWS);
}

// More batches end sooner if there are too few panels to go round, or to go round evenly.
static int64_t quickest_cut(int64_t threads, int64_t panels, int64_t rows, int64_t least) {
    enum { ENOUGH_EACH = 8 };
    int64_t best = least, best_time = INT64_MAX;
    for (int64_t batches = least; threads > 1 && batches <= rows / LEAST_SHARED_ROWS; batches++) {
        int64_t each = divide_up(panels * batches, threads);
        // Threads never keep quite in step, which costs about half a panel.
        int64_t time = (2 * each + 1) * (divide_up(rows, batches) + BATCH_COST);
        if (time < best_time) best = batches, best_time = time;
        if (each >= ENOUGH_EACH) break;
    }
    return best;
}

int64_t nib_cpu_add_to_row_block(const nib_context *context, const struct cpu_weight *weight,
                                 struct breadth breadth, struct row_block *block, int64_t expert,
                                 int64_t rows) {
    int64_t threads = context->threads, tallest = tallest_batch(weight);
    int64_t room = smaller(block->room, tallest * smaller(threads, BLOCK_BATCHES));
    // Threads also share the rows if the weight is so narrow that passing it between cores costs
    // less than passing the activations.
    int64_t narrow = smaller(threads / breadth.experts, NARROW_WEIGHT * rows / weight->common.rows);
    int64_t batches = larger(divide_up(rows, tallest), smaller(narrow, rows / LEAST_SHARED_ROWS));
    int64_t blocks = divide_up(rows, room);
    batches = larger(batches, quickest_cut(threads, breadth.panels * breadth.experts, rows / blocks,
                                           batches / blocks) *
                                  blocks);
    int64_t added = 0;
    for (; batches > 0; batches--) {
        int64_t count = divide_up(rows - added, batches);
        if (block->rows + count > room) break;
        block->batches[block->batch_count++] = (struct batch){expert, block->rows, count};
        block->rows += count;
        added += count;
    }
    return added;
}

struct workspace nib_cpu_take_workspace(const nib_context *context, struct arena *arena,
                                        const struct cpu_weight *weight, int64_t rows) {
    int64_t preparing = 2 * row_floats(weight) * 4;
    int64_t multiplying =
        widened_bytes(weight) + smaller(rows, BATCH_ROWS) * sums_stride(weight->tier) * 4;
    struct workspace workspace = {.worker_bytes = worker_stride(larger(preparing, multiplying))};
    workspace.prepared = take(arena, rows, (size_t)prepared_room(weight));
    workspace.states = take(arena, rows * MOST_SHARED, sizeof(struct row_state));
    workspace.workers = take(arena, context->threads, (size_t)workspace.worker_bytes);
    int64_t few = context->threads / THREADS_TO_A_TILE;
    workspace.lone_rows =
        take(arena, smaller(rows, few * MOST_TILE_ROWS), (size_t)prepared_room(weight));
    workspace.activated = take(arena, smaller(rows, few) * row_floats(weight), sizeof(float));
    workspace.outliers = take(arena, rows * outlier_room(weight), sizeof(float));
    return workspace;
}

struct prepared_tokens nib_cpu_take_tokens(struct arena *arena, const struct cpu_weight *weight,
                                           int64_t tokens, int64_t top_k) {
    if (top_k == 1) tokens = 0;
    struct prepared_tokens taken = {.states = take(arena, tokens, sizeof(struct row_state))};
    for (size_t i = 0; i < COUNT(taken.kinds); i++)
        taken.kinds[i].prepared = take(arena, tokens, (size_t)prepared_room(weight));
    taken.outliers = take(arena, tokens * outlier_room(weight), sizeof(float));
    return taken;
}
