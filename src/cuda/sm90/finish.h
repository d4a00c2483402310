// From sums, as a lane holds them, to outputs.
#ifndef NIB_CUDA_SM90_FINISH_H
#define NIB_CUDA_SM90_FINISH_H

#include "cuda/sm90/job.h"

// Of the lane's two outputs in a panel.
struct output_terms {
    uint32_t first;
    float biases[2];
};

INLINE const uint8_t *bias_at(const tile_job &job, const item &work, int64_t output) {
    bool has_bias =
        job.bias.data && output < job.weight.rows && work.rows.expert < job.weight.experts;
    return has_bias ? matrix_at(&job.bias, work.rows.expert, output) : nullptr;
}

// They are wanted last, when nothing could hide a trip to memory.
INLINE void prefetch_terms(const tile_job &job, const item &work, int panel) {
    prefetch(lane_notes(job.weight, work, panel));
    if (const uint8_t *bias = bias_at(job, work, (int64_t)panel * PANEL)) prefetch(bias);
}

// What sums of the decoder's fragments must still be multiplied by.
template <typename format> INLINE void load_multipliers(const output_note *notes, float values[2]) {
    UNROLLED_FOR (side, 2)
        values[side] = notes[side].multiplier * power_of_two(-format::shift_of(notes[side]));
}

INLINE output_terms load_terms(const tile_job &job, const item &work, int panel) {
    output_terms terms = {(uint32_t)panel * PANEL + lane_output()};
    UNROLLED_FOR (side, 2) {
        if (const uint8_t *bias = bias_at(job, work, terms.first + side))
            terms.biases[side] = load_float(bias, job.bias.dtype, 0);
    }
    return terms;
}

// gated() is exact to f32, and would take a tenth of a long product's time for a bf16 result.
INLINE float quick_gated(const sigmoid_gate &form, float gate, float up) {
    gate = at_most(gate, form.limit);
    up = at_most(at_least(up, -form.limit), form.limit) + form.beta;
    float exponent = gate * fused(gate * form.cubic, gate, form.linear);
    return gate * quick_reciprocal(1 + quick_exp2(exponent)) * up;
}

// `values` are those of one row in a pair of panels.
INLINE void store_gated(const tile_job &job, const schedule &plan, uint16_t *row,
                        const output_terms terms[2], const float values[2][2]) {
    bool interleaved = job.gate.interleaved;
    uint32_t both = pair_from_floats(
        NIB_BF16, quick_gated(plan.gate, values[0][0], interleaved ? values[0][1] : values[1][0]),
        quick_gated(plan.gate, interleaved ? values[1][0] : values[0][1], values[1][1]));
    UNROLLED_FOR (i, 2) {
        uint32_t column = interleaved ? terms[i].first / 2 : terms[0].first + i;
        if (column < (uint32_t)job.y.matrix.columns) row[column] = (uint16_t)(both >> 16 * i);
    }
}

// ---- Straight from registers -----------------------------------------------------------------

// Each of a lane's rows of y, or -1.
template <int OCTETS>
INLINE void find_rows(const tile_job &job, const batch &rows, int found[OCTETS][2]) {
    const int32_t *slots = job.y.slots_per_row ? job.rows.slots : nullptr;
    UNROLLED_FOR (i, 2 * OCTETS) {
        int row = i / 2 * OCTET + lane_index() % 4 * 2 + i % 2;
        int &place = found[i / 2][i % 2];
        place = row < rows.rows ? rows.first_row + row : -1;
        if (slots && place >= 0) place = slots[place];
    }
}

// For a y of DTYPE, whose pairs are whole and aligned, and whose stride fits an int.
template <nib_dtype DTYPE, bool GATED, int PANELS, int OCTETS>
INLINE void store_sums(const tile_job &job, const schedule &plan, const int rows[OCTETS][2],
                       const output_terms terms[PANELS], const float sums[PANELS][4 * OCTETS]) {
    const nib_matrix &y = job.y.matrix;
    UNROLLED_FOR (i, 2 * OCTETS) {
        int index = rows[i / 2][i % 2];
        uint16_t *row = (uint16_t *)y.data + (int64_t)max_int(index, 0) * (int)y.stride;
        float values[PANELS][2];
        UNROLLED_FOR (v, 2 * PANELS)
            values[v / 2][v % 2] =
                sums[v / 2][i / 2 * 4 + v % 2 * 2 + i % 2] + terms[v / 2].biases[v % 2];
        if constexpr (GATED) {
            if (index >= 0) store_gated(job, plan, row, terms, values);
        } else {
            UNROLLED_FOR (p, PANELS) {
                uint32_t pair = pair_from_floats(DTYPE, values[p][0], values[p][1]);
                if (index >= 0 && terms[p].first < (uint32_t)y.columns)
                    *(uint32_t *)(row + terms[p].first) = pair;
            }
        }
    }
}

// ---- Through shared memory -------------------------------------------------------------------
//
// Warps that split K leave their parts as [part][member][pair][octet][lane]. Then the warps of the
// whole cluster share out the pairs and octets, and add the parts in order.

INLINE words4 *part_at(const schedule &plan, int part, int member, int pair, int octet) {
    int octets = plan.tile_rows / OCTET;
    return (words4 *)shared_memory() +
           (((part * 2 + member) * plan.pairs + pair) * octets + octet) * WARP + lane_index();
}

INLINE words4 as_words(const float sums[4]) {
    return {{(uint32_t)as_int(sums[0]), (uint32_t)as_int(sums[1]), (uint32_t)as_int(sums[2]),
             (uint32_t)as_int(sums[3])}};
}

// TOGETHER parts are in flight at a time.
template <int TOGETHER>
INLINE void add_parts(const schedule &plan, int parts, int pair, int octet, float totals[2][4]) {
    int blocks = (int)grid_size().x, part = 0, block = 0;
    ROLLED while (block < blocks) {
        words4 loaded[TOGETHER][2] = {};
        UNROLLED_FOR (i, TOGETHER) {
            if (block < blocks)
                UNROLLED_FOR (member, 2) {
                    const words4 *at = part_at(plan, part, member, pair, octet);
                    loaded[i][member] = blocks > 1 ? load_from_block(at, block) : *at;
                }
            if (++part == parts) part = 0, block++;
        }
        UNROLLED_FOR (i, TOGETHER * 8)
            totals[i / 4 % 2][i % 4] += as_float((vint)loaded[i / 8][i / 4 % 2].word[i % 4]);
    }
}

// `row` counts in the product's list.
template <nib_dtype DTYPE>
INLINE void store_row(const tile_job &job, const schedule &plan, int row,
                      const output_terms terms[2], const float sums[2][2]) {
    const nib_matrix &y = job.y.matrix;
    float factor = job.row_factors ? job.row_factors[row] : 1, values[2][2];
    UNROLLED_FOR (v, 4)
        values[v / 2][v % 2] = fused(sums[v / 2][v % 2], factor, terms[v / 2].biases[v % 2]);
    uint8_t *start = matrix_at(&y, job.y.slots_per_row ? slot_of(job.rows, row) : row, 0);
    if (DTYPE == NIB_BF16 && job.gated)
        return store_gated(job, plan, (uint16_t *)start, terms, values);
    UNROLLED_FOR (p, 2) {
        if (terms[p].first < y.columns)
            store_floats<2>(start + (int64_t)terms[p].first * dtype_bytes(y.dtype), y.dtype,
                            y.columns - terms[p].first, values[p]);
    }
}

// The first `warps` of every block of the cluster call this, once they have left their parts.
// `row_at` gives the place in the product's list of a row of the batch.
template <nib_dtype DTYPE, int TOGETHER, typename RowAt>
INLINE void join_parts(const tile_job &job, const schedule &plan, const item &work, int warps,
                       int parts, RowAt row_at) {
    int warp = uniform(warp_index()), blocks = (int)grid_size().x;
    int pair = warp % plan.pairs, first_octet = warp / plan.pairs * blocks + (int)block_index().x;
    output_terms terms[2] = {};
    if (first_octet * OCTET < work.rows.rows)
        UNROLLED_FOR (member, 2)
            terms[member] = load_terms(job, work, panel_of(plan, work, pair, member));
    if (blocks > 1)
        sync_cluster();
    else
        sync_first(warps * WARP);
    ROLLED for (int octet = first_octet; octet * OCTET < work.rows.rows;
                octet += warps / plan.pairs * blocks) {
        float totals[2][4] = {};
        add_parts<TOGETHER>(plan, parts, pair, octet, totals);
        UNROLLED_FOR (i, 2) {
            int row = octet * OCTET + lane_index() % 4 * 2 + i;
            const float sums[2][2] = {{totals[0][i], totals[0][2 + i]},
                                      {totals[1][i], totals[1][2 + i]}};
            if (row < work.rows.rows) store_row<DTYPE>(job, plan, row_at(row), terms, sums);
        }
    }
    if (blocks > 1) sync_cluster(); // so that no block leaves while its parts are read
}

#endif
