// Fills row blocks with batches, and sizes their scratch.
#include "cpu/matmul/plan.h"
#include "runtime/parallel.h"

enum {
    BATCH_ROWS = 264,   // enough to repay widening, and few enough to keep their sums in cache
    BLOCK_BATCHES = 4,  // of that size, at most
    NARROW_WEIGHT = 32, // outputs per row of x
    LEAST_SHARED_ROWS = 6,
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

int64_t nib_cpu_add_to_row_block(const nib_context *context, const struct cpu_weight *weight,
                                 struct row_block *block, int64_t expert, int64_t rows) {
    int64_t tallest = tallest_batch(weight), batches = divide_up(rows, tallest);
    int64_t room = smaller(block->room, tallest * smaller(context->threads, BLOCK_BATCHES));
    // Threads share the rows if there are too few panels to go round, or if the weight is so narrow
    // that passing it between cores costs less than passing the activations.
    int64_t wanted = larger(divide_up(4 * ((int64_t)context->threads - 1), weight->panels),
                            smaller(context->threads, NARROW_WEIGHT * rows / weight->common.rows));
    batches = larger(batches, smaller(wanted, rows / LEAST_SHARED_ROWS));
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
    workspace.outliers = take(arena, rows * outlier_room(weight), sizeof(float));
    return workspace;
}
