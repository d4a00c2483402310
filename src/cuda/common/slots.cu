#include "cuda/common/slots.h"

constexpr int THREADS = 512, WARPS = THREADS / WARP, MOST_SHARED_CURSORS = 4096;

struct sort_job {
    slot_source source;
    sorted_slots sorted;
    int count, tile_rows, batch_count;
    int batched_experts; // with or without the one for skipped slots
};

struct prefix {
    int before, total;
};

// The sums of `value` over the threads before this one, and over all.
INLINE prefix scan_block(int value, int32_t warp_totals[WARPS]) {
    int before = 0;
    UNROLLED_FOR (round, 5) {
        int other = (int)shuffle_xor(value, 1 << round);
        if (lane_index() >> round & 1) before += other;
        value += other;
    }
    if (lane_index() == 0) warp_totals[warp_index()] = value;
    sync_block();
    prefix sums = {before, 0};
    UNROLLED_FOR (warp, WARPS) {
        if (warp < warp_index()) sums.before += warp_totals[warp];
        sums.total += warp_totals[warp];
    }
    return sums;
}

// Turns each expert's count into its first row, and lists its batches.
INLINE void lay_out_experts(const sort_job &job, int32_t *cursors, int32_t *warp_totals) {
    int experts = job.source.experts + 1, share = (int)divide_up(experts, THREADS);
    int first = thread_index() * share, end = min_int(first + share, experts);
    int rows = 0, batches = 0;
    for (int e = first; e < end; e++) {
        rows += cursors[e];
        if (e < job.batched_experts) batches += (cursors[e] + job.tile_rows - 1) / job.tile_rows;
    }
    int row = scan_block(rows, warp_totals).before;
    prefix listed = scan_block(batches, warp_totals + WARPS);
    batch *next = job.sorted.batches + listed.before;
    for (int e = first; e < end; e++) {
        int count = cursors[e];
        cursors[e] = row;
        for (int done = 0; e < job.batched_experts && done < count; done += job.tile_rows)
            *next++ = {e, row + done, min_int(job.tile_rows, count - done)};
        row += count;
    }
    for (int i = listed.total + thread_index(); i < job.batch_count; i += THREADS)
        job.sorted.batches[i] = {};
}

// Several ids are in flight at a time, since one block has nothing else to hide their latency.
template <typename Visit> INLINE void for_each_slot(const sort_job &job, Visit visit) {
    constexpr int TOGETHER = 8;
    ROLLED for (int first = thread_index(); first < job.count; first += TOGETHER * THREADS) {
        int32_t ids[TOGETHER];
        UNROLLED_FOR (i, TOGETHER)
            ids[i] = job.source.routing.ids[min_int(first + i * THREADS, job.count - 1)];
        UNROLLED_FOR (i, TOGETHER) {
            if (first + i * THREADS < job.count)
                visit(first + i * THREADS,
                      local_expert(ids[i], job.source.experts, job.source.expert_map,
                                   job.source.global_experts));
        }
    }
}

// A counting sort in one block.
static KERNEL(THREADS, 1) sort_slots(PARAMETER sort_job job) {
    allow_next_launch();
    wait_for_earlier_launch();
    int32_t *warp_totals = (int32_t *)shared_memory();
    int32_t *cursors = job.sorted.cursors ? job.sorted.cursors : warp_totals + 2 * WARPS;
    for (int e = thread_index(); e <= job.source.experts; e += THREADS) cursors[e] = 0;
    sync_block();
    for_each_slot(job, [&](int, int64_t expert) { atomic_add(&cursors[expert], 1); });
    sync_block();
    lay_out_experts(job, cursors, warp_totals);
    sync_block();
    for_each_slot(job, [&](int slot, int64_t expert) {
        job.sorted.slots[atomic_add(&cursors[expert], 1)] = slot;
    });
}

sorted_slots nib_cuda_take_slots(const gpu *state, arena *space, int64_t experts, int64_t tokens,
                                 int64_t top_k) {
    tokens = chunk_tokens(state, tokens, top_k);
    int64_t room = tokens * top_k;
    return {tokens, room, (int32_t *)take(space, room, sizeof(int32_t)),
            (batch *)take(space, room, sizeof(batch)),
            experts < MOST_SHARED_CURSORS ? nullptr
                                          : (int32_t *)take(space, experts + 1, sizeof(int32_t))};
}

row_list nib_cuda_sort_slots(queue &work, const slot_source &source, const sorted_slots &sorted,
                             int tile, bool batch_skipped) {
    int count = (int)(source.routing.tokens * source.routing.top_k);
    int batched_experts = source.experts + batch_skipped;
    tile_shape shape = work.gpu->family->tile_at(tile);
    if (shape.finds_slots && count <= UNSORTED_SLOTS)
        return {count, tile, count, nullptr, nullptr, source, batch_skipped};
    int tile_rows = shape.rows;
    // An expert's first row opens a batch, and so does each tile's worth after it.
    int opened = (int)smaller(count, batched_experts);
    int batch_count = opened + (count - opened) / tile_rows;
    int integers = 2 * WARPS + (sorted.cursors ? 0 : source.experts + 1);
    launch(work, sort_slots, early(work, threads_for(1, THREADS, integers * (int)sizeof(int32_t))),
           sort_job{source, sorted, count, tile_rows, batch_count, batched_experts});
    return {count, tile, batch_count, sorted.batches, sorted.slots, source, batch_skipped};
}
