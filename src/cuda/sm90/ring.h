// A ring of stages in shared memory, and the one thread that fills it with tensor copies.
#ifndef NIB_CUDA_SM90_RING_H
#define NIB_CUDA_SM90_RING_H

#include "cuda/sm90/shapes.h"

// A thread's place in the ring.
struct ring_cursor {
    const ring_job &job;
    uint8_t *stage;
    barrier *full;
    int stages_left, parity;

    DEVICE barrier *empty() const { return full + MOST_STAGES; }

    DEVICE void advance() {
        int moves = 1;
        if (--stages_left == 0) moves -= stages_left = job.stages, parity ^= 1;
        stage += moves * job.stage_bytes;
        full += moves;
    }
};

INLINE ring_cursor ring_at(const ring_job &job, int index, int parity) {
    return {job, shared_memory() + index * job.stage_bytes,
            (barrier *)(shared_memory() + job.barriers_at) + index, job.stages - index, parity};
}

INLINE void start_ring(const ring_job &job) {
    if (thread_index() == job.consumers * WARP) prefetch_map(&job.codes_map);
    if (thread_index() == job.consumers * WARP && job.header_bytes) prefetch_map(&job.headers_map);
    if (thread_index() < job.stages) {
        ring_cursor own = ring_at(job, thread_index(), 0);
        start_barrier(own.full, 2);
        start_barrier(own.empty(), job.consumers);
    }
    sync_block();
}

// The warp has finished with a stage, if it held one.
INLINE void release(barrier *empty, bool is_held) {
    sync_warp();
    if (is_held && lane_index() == 0) arrive(empty);
}

INLINE void copy_weights(const ring_cursor &at, const item &work, int step) {
    const ring_job &job = at.job;
    const packed &weight = job.product.weight;
    arrive_expecting(at.full, job.weight_bytes);
    const int codes[] = {0, step * weight.bits, work.first_panel, 0, work.rows.expert};
    copy_box_5d(at.stage + job.codes_at, &job.codes_map, codes, at.full, job.read_once);
    if (!job.header_bytes) return;
    int word = header_of(weight, step * STEP_UNITS) * (weight.header_bytes / MAP_WORD_BYTES);
    const int headers[] = {word, 0, work.first_panel, 0, work.rows.expert};
    copy_box_5d(at.stage + job.headers_at, &job.headers_map, headers, at.full, false);
}

// The first stages' weights are on their way before the rows exist. `copy_rows` arrives at the
// stage's barrier, as copy_weights does.
template <typename ItemFor, typename CopyRows>
INLINE void produce(const ring_job &job, ItemFor item_for, CopyRows copy_rows) {
    const tile_job &product = job.product;
    ring_cursor at = ring_at(job, 0, 1);
    int early = -1;
    ROLLED for (int index = first_item(); index < job.plan.items; index += item_stride()) {
        item work = item_for(index);
        if (work.rows.rows == 0) continue;
        step_range steps = steps_of(product.weight, job.plan, work);
        if (early < 0) {
            early = 0;
            ROLLED for (int step = steps.first; step < steps.end && early < job.stages;
                        step += job.stage_steps) copy_weights(ring_at(job, early++, 1), work, step);
            wait_for_earlier_launch();
        }
        ROLLED for (int step = steps.first; step < steps.end; step += job.stage_steps) {
            if (early > 0) {
                early--;
            } else {
                wait_for_phase(at.empty(), at.parity);
                copy_weights(at, work, step);
            }
            copy_rows(at, work, step);
            at.advance();
        }
    }
    wait_for_earlier_launch();
}

#endif
