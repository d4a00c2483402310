// From a tile's sums in shared memory to outputs. It is the same for every format.
#ifndef NIB_CUDA_SM80_FINISH_H
#define NIB_CUDA_SM80_FINISH_H

#include "cuda/sm80/choices.h"

constexpr int QUAD = 4;

// A block's tile. A thread finishes the same four outputs of every `row_step`-th row.
struct tile_place {
    batch rows;
    int64_t first_output;
    int tile_rows, quads, sums_row_bytes;
    int quad, first_row, row_step;
};

// Neighbouring blocks share their rows, and then their expert.
INLINE tile_place place_tile(const tile_job &job, int threads, int rows, int outputs,
                             int sums_row_bytes) {
    int index = (int)(block_index().x / job.output_tiles), quads = outputs / QUAD;
    batch dense = {0, index * rows, min_int(rows, job.rows.count - index * rows)};
    return {job.rows.batches ? job.rows.batches[index] : dense,
            (int64_t)(block_index().x % job.output_tiles) * outputs,
            rows,
            quads,
            sums_row_bytes,
            thread_index() % quads,
            thread_index() / quads,
            threads / quads};
}

INLINE int64_t own_output(const tile_place &place) {
    return place.first_output + place.quad * QUAD;
}

INLINE words4 *own_sums(const tile_place &place, int row) {
    return (words4 *)(shared_memory() + row * place.sums_row_bytes) + place.quad;
}

// Notes are padded to whole panels, so a quad that begins within the weight may read all four.
INLINE const output_note *own_notes(const tile_job &job, const tile_place &place) {
    return job.weight.notes + (int64_t)place.rows.expert * job.weight.panels * PANEL +
           own_output(place);
}

INLINE bool fits_f16(const tile_job &job, const tile_place &place) {
    bool unfit = false;
    if (own_output(place) < job.weight.rows)
        UNROLLED_FOR (i, QUAD) unfit |= !own_notes(job, place)[i].fits_f16;
    return !sync_block_or(unfit);
}

INLINE void store_quad(const tile_job &job, const tile_place &place, int row, const float *values) {
    const nib_matrix &y = job.y.matrix;
    int64_t output = own_output(place);
    store_floats<QUAD>(matrix_at(&y, row_in(job.y, job.rows, place.rows.first_row + row), output),
                       y.dtype, y.columns - output, values);
}

INLINE void store_zeros(const tile_job &job, const tile_place &place) {
    if (own_output(place) >= job.weight.rows || block_index().y > 0) return;
    const float zeros[QUAD] = {};
    ROLLED for (int row = place.first_row; row < place.rows.rows; row += place.row_step)
        store_quad(job, place, row, zeros);
}

// Each turn waits for the second-level cache, so it has ROWS x SPLITS_TOGETHER loads in flight.
template <int ROWS>
INLINE void add_splits(const tile_place &place, const words4 *partial, int first_row) {
    constexpr int SPLITS_TOGETHER = 4;
    int splits = (int)grid_size().y, tile_quads = place.tile_rows * place.quads;
    auto row_of = [&](int r) { return first_row + r * place.row_step; };
    float totals[ROWS][QUAD] = {};
    ROLLED for (int first = 0; first < splits; first += SPLITS_TOGETHER) {
        words4 parts[SPLITS_TOGETHER][ROWS] = {};
        UNROLLED_FOR (i, SPLITS_TOGETHER * ROWS) {
            int split = first + i / ROWS, row = row_of(i % ROWS);
            if (split < splits && row < place.rows.rows)
                parts[i / ROWS][i % ROWS] =
                    load_coherent(partial + split * tile_quads + row * place.quads);
        }
        UNROLLED_FOR (i, SPLITS_TOGETHER * ROWS) {
            UNROLLED_FOR (k, QUAD)
                totals[i % ROWS][k] += as_float((vint)parts[i / ROWS][i % ROWS].word[k]);
        }
    }
    UNROLLED_FOR (r, ROWS) {
        words4 joined;
        UNROLLED_FOR (k, QUAD) joined.word[k] = as_int(totals[r][k]);
        *own_sums(place, row_of(r)) = joined;
    }
}

// Every block of a split tile publishes its sums. The last to arrive adds them all up in order of
// K, so the bits do not depend on which that is. Returns whether it was this one.
template <int ROWS_TOGETHER> INLINE bool join_splits(const tile_job &job, const tile_place &place) {
    uint32_t splits = grid_size().y, tile_quads = place.tile_rows * place.quads;
    words4 *partial =
        job.partial_sums + (int64_t)block_index().x * splits * tile_quads + place.quad;
    ROLLED for (int row = place.first_row; row < place.rows.rows; row += place.row_step)
        partial[block_index().y * tile_quads + row * place.quads] = *own_sums(place, row);
    sync_block();
    if (!sync_block_or(thread_index() == 0 && arrives_last(job.arrivals + block_index().x, splits)))
        return false;
    ROLLED for (int row = place.first_row; row < place.rows.rows;
                row += ROWS_TOGETHER * place.row_step)
        add_splits<ROWS_TOGETHER>(place, partial, row);
    return true;
}

struct output_terms {
    float multipliers[QUAD], biases[QUAD];
};

INLINE output_terms load_terms(const tile_job &job, const tile_place &place) {
    output_terms terms = {};
    int64_t output = own_output(place);
    if (output >= job.weight.rows) return terms;
    UNROLLED_FOR (i, QUAD) terms.multipliers[i] = own_notes(job, place)[i].multiplier;
    UNROLLED_FOR (i, QUAD) {
        if (job.bias.data && output + i < job.weight.rows)
            terms.biases[i] = load_float(job.bias.data, job.bias.dtype,
                                         place.rows.expert * job.bias.stride + output + i);
    }
    return terms;
}

INLINE void store_outputs(const tile_job &job, const tile_place &place, const output_terms &terms) {
    if (own_output(place) >= job.weight.rows) return;
    ROLLED for (int row = place.first_row; row < place.rows.rows; row += place.row_step) {
        float factor = job.row_factors ? job.row_factors[place.rows.first_row + row] : 1;
        words4 sums = *own_sums(place, row);
        float values[QUAD];
        UNROLLED_FOR (i, QUAD)
            values[i] =
                fused(as_float((vint)sums.word[i]) * terms.multipliers[i], factor, terms.biases[i]);
        store_quad(job, place, row, values);
    }
}

#endif
