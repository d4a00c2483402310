// What Hopper's kernels are told, and how a block finds its share of a product.
#ifndef NIB_CUDA_SM90_JOB_H
#define NIB_CUDA_SM90_JOB_H

#include "cuda/common/product.h"
#include "cuda/sm90/device.h"

constexpr int OCTET = 8; // rows, whose sums a lane has four of for each panel

// gate * sigmoid(gate * (linear + cubic * gate^2)) * (up + beta), with gate and up limited. The
// exponent's factors are for a power of two.
struct sigmoid_gate {
    float linear, cubic, limit, beta;
};

// An item is a tile of one batch. Tiles are finished by pairs of panels, so that a pair can be the
// gates and the ups of the same activations.
struct schedule {
    int tile_rows, pairs;
    int tile_advance, pair_distance; // in panels: from tile to tile, and within a pair
    int band;                        // of batches, which go through the tiles side by side
    int whole_items, items;          // those past the whole ones are half as high
    int split_steps;                 // of K, for each block of a cluster
    int header_units;                // a power of two that no header begins within
    sigmoid_gate gate;
};

// A stage of the ring holds rows, then codes [panel][step], and then headers [panel].
struct ring_job {
    tensor_map rows_map, codes_map, headers_map;
    tile_job product;
    schedule plan;
    int consumers, slices; // warps, and how many sets of them share a stage's steps
    int stages, stage_steps;
    int stage_bytes, codes_at, headers_at, weight_bytes;
    int header_bytes; // of one panel's stage
    int barriers_at;
    bool read_once, stores_directly;
};

typedef void ring_kernel(ring_job job);

struct item {
    batch rows;
    int first_panel;
};

// The grid's first dimension is the cluster.
INLINE int first_item() { return (int)(block_index().z * grid_size().y + block_index().y); }
INLINE int item_stride() { return (int)(grid_size().z * grid_size().y); }

// Of an unsorted list, this gives the slot that may open the batch, as its `first_row`.
INLINE item item_at(const tile_job &job, const schedule &plan, int index) {
    int half = index - plan.whole_items;
    uint32_t tile = half < 0 ? index : plan.whole_items + half / 2;
    uint32_t band_tiles = plan.band * job.output_tiles;
    int first = (int)(tile / band_tiles) * plan.band;
    uint32_t height = min_int(plan.band, job.rows.batch_count - first);
    int batch_index = first + (int)(tile % band_tiles % height);
    int first_panel = (int)(tile % band_tiles / height) * plan.tile_advance;
    if (job.rows.batches) return {job.rows.batches[batch_index], first_panel};
    if (is_routed(job.rows))
        return {{expert_of(job.rows, batch_index), batch_index, 1}, first_panel};
    int rows = half < 0 ? plan.tile_rows : plan.tile_rows / 2;
    int row = batch_index * plan.tile_rows + (half < 0 ? 0 : half % 2 * rows);
    return {{0, row, max_int(min_int(rows, job.rows.count - row), 0)}, first_panel};
}

// Within the expert. It may lie past the last.
INLINE int panel_of(const schedule &plan, const item &work, int pair, int member) {
    return work.first_panel + pair + member * plan.pair_distance;
}

// Counted through all experts, and kept within the weight.
INLINE int64_t stored_panel(const packed &weight, const item &work, int panel) {
    return (int64_t)min_int(work.rows.expert, weight.experts - 1) * weight.panels +
           min_int(panel, weight.panels - 1);
}

INLINE const output_note *lane_notes(const packed &weight, const item &work, int panel) {
    return weight.notes + stored_panel(weight, work, panel) * PANEL + lane_output();
}

struct step_range {
    int first, end;
};

// Skipped slots have none, which leaves their sums zero.
INLINE step_range steps_of(const packed &weight, const schedule &plan, const item &work) {
    int first = (int)block_index().x * plan.split_steps;
    if (work.rows.expert == weight.experts) return {first, first};
    return {first, min_int(first + plan.split_steps, weight.steps)};
}

// The routing is the one thing that a block needs before it can ask for weights. The next kernel
// is held back until it is there, so that it need not wait for it again.
INLINE void begin_product(const tile_job &job) {
    if (is_routed(job.rows) && !job.rows_are_settled) wait_for_earlier_launch();
    allow_next_launch();
}

#endif
