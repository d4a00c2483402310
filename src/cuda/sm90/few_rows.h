// The kernel for a few rows, which only has to keep memory busy.
//
// A block takes one pair of panels, so that even a small weight has a block for most processors,
// and its warps share out the steps of each stage. The ring is small enough for the next kernel's
// block to fill its own meanwhile.
#ifndef NIB_CUDA_SM90_FEW_ROWS_H
#define NIB_CUDA_SM90_FEW_ROWS_H

#include "cuda/sm90/finish.h"
#include "cuda/sm90/ring.h"
#include "cuda/sm90/step.h"

// In an unsorted list, every tile's worth of an expert's slots is a batch, which belongs to the
// block of its first slot. Lists its slots, and returns how many they are.
INLINE int list_own_slots(const row_list &rows, int tile_rows, batch own, int32_t *listed) {
    uint32_t earlier_lanes = (1u << lane_index()) - 1;
    int before = 0, count = 0;
    ROLLED for (int first = 0; first < rows.count; first += WARP) {
        int slot = first + lane_index();
        bool matches = slot < rows.count && expert_of(rows.source, slot) == own.expert;
        before += count_bits(warp_ballot(matches && slot < own.first_row));
        uint32_t later = warp_ballot(matches && slot >= own.first_row);
        int row = count + count_bits(later & earlier_lanes);
        if (warp_index() == 0 && (later >> lane_index() & 1) && row < tile_rows) listed[row] = slot;
        count += count_bits(later);
    }
    bool is_wanted = own.expert < rows.source.experts || rows.has_skipped;
    return is_wanted && before % tile_rows == 0 ? min_int(count, tile_rows) : 0;
}

template <int CODEC_INDEX, nib_dtype DTYPE, int KERNEL_INDEX> struct few_rows_consumer {
    static constexpr int OCTETS = KERNEL_SHAPE[KERNEL_INDEX].rows / OCTET;
    // Powers of two fold exactly, and other scales cost less when they are applied to the sums.
    using format = decoder<CODEC_INDEX, DTYPE,
                           DTYPE == NIB_BF16 && CODEC[CODEC_INDEX].scale == NIB_SCALE_E8M0>;
    static constexpr int CODE_BYTES = step_bytes(format::BITS);
    static constexpr int OWN_STEPS = own_steps(KERNEL_INDEX, CODEC_INDEX);
    // Whether the loop has no registers left to hold the multipliers in.
    static constexpr bool LOADS_LATE = OCTETS > 1 && format::OFFSETS &&format::SCALES_GROUPS;

    const ring_job &job;
    int first_own;            // of the warp's steps in a stage
    int inputs_at[OCTETS];    // in a stage, for ldmatrix
    group_state groups[2][2]; // of each panel
    float sums[2][OCTETS][4];

    // Takes UNITS that share their groups, from unit `first` of the warp's steps.
    template <int UNITS>
    DEVICE void multiply_units(const step_codes<format::BITS> codes[2], const words4 inputs[OCTETS],
                               int first) {
        UNROLLED_FOR (member, 2) {
            float unscaled[OCTETS][4] = {};
            UNROLLED_FOR (u, UNITS) {
                int unit = (first + u) % STEP_UNITS;
                words4 weights = format::fragment(groups[member], codes[member], unit);
                UNROLLED_FOR (octet, OCTETS)
                    mma(DTYPE, format::SCALES_GROUPS ? unscaled[octet] : sums[member][octet],
                        weights, inputs[octet].word[unit % 2 * 2],
                        inputs[octet].word[unit % 2 * 2 + 1]);
            }
            if (format::SCALES_GROUPS)
                UNROLLED_FOR (octet, OCTETS)
                    add_scaled(sums[member][octet], unscaled[octet], groups[member]);
        }
    }

    // Headers are looked for every UNITS.
    template <int UNITS> DEVICE void multiply(step_range steps) {
        const packed &weight = job.product.weight;
        ring_cursor at = ring_at(job, 0, 0);
        ROLLED for (int step = steps.first; step < steps.end; step += job.stage_steps) {
            wait_for_phase(at.full, at.parity);
            UNROLLED_FOR (s, OWN_STEPS) {
                if (step + first_own + s >= steps.end) break;
                const uint8_t *own = at.stage + job.codes_at + (first_own + s) * CODE_BYTES;
                step_codes<format::BITS> codes[] = {own, own + job.stage_steps * CODE_BYTES};
                words4 inputs[OCTETS];
                UNROLLED_FOR (i, STEP_UNITS / UNITS) {
                    int unit = s * STEP_UNITS + i * UNITS;
                    if (unit % 2 == 0)
                        UNROLLED_FOR (octet, OCTETS)
                            inputs[octet] =
                                load_matrices(at.stage + inputs_at[octet] + unit * UNIT * 2);
                    if (UNITS == 1 || begins_groups<format>(job.plan, unit))
                        UNROLLED_FOR (member, 2)
                            read_staged_header<format>(
                                weight, at.stage + job.headers_at + member * job.header_bytes,
                                step * STEP_UNITS, first_own * STEP_UNITS + unit, groups[member]);
                    multiply_units<UNITS>(codes, inputs, unit);
                }
            }
            release(at.empty(), true);
            at.advance();
        }
    }

    DEVICE void run(const item &work) {
        const tile_job &product = job.product;
        // One ldmatrix brings two units. Rows past the last repeat it.
        UNROLLED_FOR (octet, OCTETS)
            inputs_at[octet] = min_int(octet * OCTET + lane_index() % OCTET, work.rows.rows - 1) *
                                   row_pitch(job.stage_steps) +
                               first_own * ROW_BYTES + lane_index() / OCTET * 16;
        float multipliers[2][2];
        UNROLLED_FOR (member, 2) {
            int panel = panel_of(job.plan, work, 0, member);
            if (warp_index() == 0) prefetch_terms(product, work, panel);
            format::start(product.weight, lane_notes(product.weight, work, panel), groups[member]);
            if (!LOADS_LATE)
                load_multipliers<format>(lane_notes(product.weight, work, panel),
                                         multipliers[member]);
        }
        step_range steps = steps_of(product.weight, job.plan, work);
        steps.end = uniform(steps.end);
        if (fixed_units<format>() ? fixed_units<format>() == 1 : job.plan.header_units == 1)
            multiply<1>(steps);
        else
            multiply<2>(steps);
        UNROLLED_FOR (member, LOADS_LATE ? 2 : 0)
            load_multipliers<format>(
                lane_notes(product.weight, work, panel_of(job.plan, work, 0, member)),
                multipliers[member]);
        if (steps.first < steps.end)
            UNROLLED_FOR (i, 8 * OCTETS)
                sums[i % 2][i / 8][i / 2 % 4] *= multipliers[i % 2][i / 4 % 2];
    }
};

template <int CODEC_INDEX, nib_dtype DTYPE, int KERNEL_INDEX>
static KERNEL(threads_of(KERNEL_INDEX), KERNEL_SHAPE[KERNEL_INDEX].blocks)
    multiply_few_rows(PARAMETER ring_job job) {
    using consumer = few_rows_consumer<CODEC_INDEX, DTYPE, KERNEL_INDEX>;
    constexpr int OCTETS = consumer::OCTETS;
    const tile_job &product = job.product;
    begin_product(product);
    if (first_item() >= job.plan.items) return wait_for_earlier_launch();
    item work = item_at(product, job.plan, first_item());
    listed_rows *list = (listed_rows *)(shared_memory() + job.barriers_at + BARRIER_BYTES);
    int32_t *listed = list->rows;
    if (is_routed(product.rows) && !product.rows.batches)
        work.rows.rows = list_own_slots(product.rows, OCTETS * OCTET, work.rows, listed);
    else if (thread_index() < work.rows.rows)
        listed[thread_index()] = work.rows.first_row + thread_index();
    if (work.rows.rows == 0) return wait_for_earlier_launch();
    start_ring(job);

    int warp = uniform(warp_index());
    if (warp == job.consumers) {
        const uint8_t **sources = list->sources;
        if (lane_index() < work.rows.rows)
            sources[lane_index()] = matrix_at(
                &product.x.matrix, row_in(product.x, product.rows, listed[lane_index()]), 0);
        sync_warp();
        auto copy_rows = [&](const ring_cursor &at, const item &, int step) {
            int bytes = min_int(job.stage_steps, product.weight.steps - step) * ROW_BYTES;
            arrive_expecting(at.full, work.rows.rows * bytes);
            ROLLED for (int row = 0; row < work.rows.rows; row++)
                copy_bytes(at.stage + row * row_pitch(job.stage_steps),
                           sources[row] + step * ROW_BYTES, bytes, at.full);
        };
        if (lane_index() == 0) produce(job, [&](int) { return work; }, copy_rows);
        return;
    }
    consumer own = {job, warp * consumer::OWN_STEPS};
    own.run(work);
    wait_for_earlier_launch();
    sync_first(job.consumers * WARP);
    UNROLLED_FOR (i, 2 * OCTETS)
        *part_at(job.plan, warp, i % 2, 0, i / 2) = as_words(own.sums[i % 2][i / 2]);
    join_parts<DTYPE, 4>(product, job.plan, work, job.consumers, job.consumers,
                         [&](int row) { return listed[row]; });
}

#endif
