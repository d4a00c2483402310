// The kernel for many rows.
//
// Weights are wgmma's A operand, which each warp decodes into its own registers, and rows are its B
// operand, which stays in the ring. Half a step is decoded while the half before it is multiplied.
#ifndef NIB_CUDA_SM90_TILE_H
#define NIB_CUDA_SM90_TILE_H

#include "cuda/sm90/finish.h"
#include "cuda/sm90/ring.h"
#include "cuda/sm90/step.h"

template <int CODEC_INDEX, nib_dtype DTYPE, int KERNEL_INDEX> struct consumer {
    static constexpr int ROWS = KERNEL_SHAPE[KERNEL_INDEX].rows, OCTETS = ROWS / OCTET;
    static constexpr int PANELS = KERNEL_SHAPE[KERNEL_INDEX].panels;
    static constexpr int OWN_STEPS = own_steps(KERNEL_INDEX, CODEC_INDEX);
    using format = decoder<CODEC_INDEX, DTYPE, true>;
    using unfolded = decoder<CODEC_INDEX, DTYPE, false>;
    static constexpr bool MAY_NOT_FOLD = DTYPE == NIB_F16 && format::FOLDS;
    static constexpr int CODE_BYTES = step_bytes(format::BITS), HALF_UNITS = STEP_UNITS / 2;

    const ring_job &job;
    ring_cursor at;
    int slice, place; // the warp's share of a stage's steps, and its first panel in the stage
    float sums[PANELS][4 * OCTETS];

    DEVICE int place_of_panel(int p) const { return place + p * job.plan.pairs; }

    DEVICE int panel_at(const item &work, int panel_place) const {
        int member = panel_place >= job.plan.pairs;
        return panel_of(job.plan, work, panel_place - member * job.plan.pairs, member);
    }

    DEVICE const output_note *notes_of(const item &work, int p) const {
        return lane_notes(job.product.weight, work, panel_at(work, place_of_panel(p)));
    }

    // `s` counts the warp's own steps of the stage.
    DEVICE const uint8_t *rows_of(int s) const {
        return at.stage + (slice * OWN_STEPS + s) * job.plan.tile_rows * ROW_BYTES;
    }

    DEVICE step_codes<format::BITS> load_codes(int p, int s) const {
        return {at.stage + job.codes_at +
                (place_of_panel(p) * job.stage_steps + slice * OWN_STEPS + s) * CODE_BYTES};
    }

    // `step` is the stage's first, and `unit` counts from the warp's first.
    template <typename decoding>
    DEVICE void read_headers(group_state groups[PANELS][2], int step, int unit) const {
        const packed &weight = job.product.weight;
        int first = step * STEP_UNITS;
        UNROLLED_FOR (p, PANELS)
            read_staged_header<decoding>(
                weight, at.stage + job.headers_at + place_of_panel(p) * job.header_bytes, first,
                slice * OWN_STEPS * STEP_UNITS + unit, groups[p]);
    }

    template <typename decoding> DEVICE void scale_sums(const item &work) {
        UNROLLED_FOR (p, PANELS) {
            float multipliers[2];
            load_multipliers<decoding>(notes_of(work, p), multipliers);
            UNROLLED_FOR (i, 4 * OCTETS) sums[p][i] *= multipliers[i / 2 % 2];
        }
    }

    // ---- With scales folded ------------------------------------------------------------------

    // A short batch takes a lower product, on the same registers.
    template <int HEIGHT>
    DEVICE void start_products(int rows, const words4 weights[HALF_UNITS][PANELS],
                               uint64_t inputs) {
        constexpr int LOWER = HEIGHT == 128 ? 96 : HEIGHT == 96 ? 64 : HEIGHT / 2;
        if constexpr (HEIGHT > ROWS / 4) {
            if (rows <= LOWER) return start_products<LOWER>(rows, weights, inputs);
        }
        fence_products();
        UNROLLED_FOR (u, HALF_UNITS) {
            UNROLLED_FOR (p, PANELS)
                start_product<HEIGHT>(DTYPE, sums[p], weights[u][p], inputs + u * NEXT_INPUTS);
        }
        commit_products();
    }

    DEVICE void multiply_folded(const item &work, step_range steps) {
        group_state groups[PANELS][2];
        UNROLLED_FOR (p, PANELS) format::start(job.product.weight, notes_of(work, p), groups[p]);
        int height = uniform(work.rows.rows);
        words4 weights[2][HALF_UNITS][PANELS];
        barrier *last = at.empty(); // of the stage whose products may be in flight
        ROLLED for (int step = steps.first; step < steps.end; step += job.stage_steps) {
            wait_for_phase(at.full, at.parity);
            step_codes<format::BITS> codes[OWN_STEPS][PANELS];
            UNROLLED_FOR (i, OWN_STEPS * PANELS)
                codes[i / PANELS][i % PANELS] = load_codes(i % PANELS, i / PANELS);
            UNROLLED_FOR (half, 2 * OWN_STEPS) {
                auto &decoded = weights[half % 2];
                int s = half / 2, first = half % 2 * HALF_UNITS;
                if (begins_groups<format>(job.plan, half * HALF_UNITS))
                    read_headers<format>(groups, step, half * HALF_UNITS);
                wait_for_products<1>();
                if (half == 1) release(last, step > steps.first);
                UNROLLED_FOR (u, HALF_UNITS) {
                    if (u && begins_groups<format>(job.plan, 1))
                        read_headers<format>(groups, step, half * HALF_UNITS + u);
                    UNROLLED_FOR (p, PANELS) {
                        decoded[u][p] = format::fragment(groups[p], codes[s][p], first + u);
                        UNROLLED_FOR (r, 4) pin(decoded[u][p].word[r]);
                    }
                }
                start_products<ROWS>(height, decoded,
                                     describe_rows(rows_of(s)) + first * NEXT_INPUTS);
            }
            last = at.empty();
            at.advance();
        }
        wait_for_products<0>();
        release(last, true);
        UNROLLED_FOR (i, PANELS * 4 * OCTETS) pin(sums[i % PANELS][i / PANELS]);
        scale_sums<format>(work);
    }

    // ---- With scales applied to the sums -----------------------------------------------------

    // The warps of a warpgroup multiply together, so each looks at the outputs of all four.
    DEVICE bool can_fold(const item &work) const {
        bool folds = true;
        UNROLLED_FOR (p, PANELS) {
            int other = place_of_panel(p) / WARPGROUP_WARPS * WARPGROUP_WARPS + lane_index() % 4;
            const output_note *notes = lane_notes(job.product.weight, work, panel_at(work, other));
            folds &= notes[0].folds_f16 && notes[1].folds_f16;
        }
        return !warp_ballot(!folds);
    }

    DEVICE void multiply_unit(const item &work, int step, int s, int unit,
                              group_state groups[PANELS][2]) {
        if (unit == 0 || !format::SUB_SPAN)
            read_headers<unfolded>(groups, step, s * STEP_UNITS + unit);
        words4 weights[PANELS] = {};
        UNROLLED_FOR (u, STEP_UNITS) {
            if (u == unit)
                UNROLLED_FOR (p, PANELS)
                    weights[p] = unfolded::fragment(groups[p], load_codes(p, s), u);
        }
        // One ldmatrix brings two octets. The swizzle turns each row's runs by its place in them.
        int row = lane_index() % OCTET, matrix = lane_index() / OCTET;
        const uint8_t *inputs = rows_of(s) + (matrix / 2 * OCTET + row) * ROW_BYTES +
                                ((unit * 2 + matrix % 2) ^ row) * 16;
        UNROLLED_FOR (i, OCTETS / 2) {
            if (2 * i * OCTET >= work.rows.rows) break;
            words4 b = load_matrices(inputs + 2 * i * OCTET * ROW_BYTES);
            UNROLLED_FOR (k, 2 * PANELS) {
                float unscaled[4] = {};
                mma(DTYPE, unscaled, weights[k / 2], b.word[k % 2 * 2], b.word[k % 2 * 2 + 1]);
                add_scaled(sums[k / 2] + 4 * (2 * i + k % 2), unscaled, groups[k / 2]);
            }
        }
    }

    // Several times slower, for outputs whose scales lie too far apart for f16.
    DEVICE void multiply_unfolded(const item &work, step_range steps) {
        ROLLED for (int step = steps.first; step < steps.end; step += job.stage_steps) {
            wait_for_phase(at.full, at.parity);
            ROLLED for (int s = 0; s < OWN_STEPS; s++) {
                group_state groups[PANELS][2] = {};
                UNROLLED_FOR (p, PANELS) unfolded::find_table(job.product.weight, groups[p]);
                // Each kind of code spills in the other form of this loop.
                if constexpr (format::INTEGERS) {
                    ROLLED for (int unit = 0; unit < STEP_UNITS; unit++)
                        multiply_unit(work, step, s, unit, groups);
                } else {
                    UNROLLED_FOR (unit, STEP_UNITS) multiply_unit(work, step, s, unit, groups);
                }
            }
            release(at.empty(), true);
            at.advance();
        }
        scale_sums<unfolded>(work);
    }

    // ---- Finishing ---------------------------------------------------------------------------

    DEVICE void store_directly(const item &work) const {
        output_terms terms[PANELS];
        UNROLLED_FOR (p, PANELS)
            terms[p] = load_terms(job.product, work, panel_at(work, place_of_panel(p)));
        int rows[OCTETS][2];
        find_rows<OCTETS>(job.product, work.rows, rows);
        if constexpr (DTYPE == NIB_BF16 && PANELS == 2) {
            if (job.product.gated)
                return store_sums<DTYPE, true, PANELS, OCTETS>(job.product, job.plan, rows, terms,
                                                               sums);
        }
        store_sums<DTYPE, false, PANELS, OCTETS>(job.product, job.plan, rows, terms, sums);
    }

    // The parts take the ring's place, so this must be the block's only item.
    DEVICE void store_joined(const item &work) const {
        sync_first(job.consumers * WARP);
        UNROLLED_FOR (i, PANELS * OCTETS) {
            if (i / PANELS * OCTET < work.rows.rows)
                *part_at(job.plan, slice, 0, place_of_panel(i % PANELS), i / PANELS) =
                    as_words(sums[i % PANELS] + i / PANELS * 4);
        }
        join_parts<DTYPE, 2>(job.product, job.plan, work, job.consumers, job.slices,
                             [&](int row) { return work.rows.first_row + row; });
    }

    DEVICE void run() {
        ROLLED for (int index = first_item(); index < job.plan.items; index += item_stride()) {
            item work = item_at(job.product, job.plan, index);
            if (uniform(work.rows.rows) == 0) continue;
            step_range steps = steps_of(job.product.weight, job.plan, work);
            steps.end = uniform(steps.end);
            if (format::ANY_ZERO) steps.first = uniform(steps.first); // or they spill
            UNROLLED_FOR (p, PANELS)
                prefetch_terms(job.product, work, panel_at(work, place_of_panel(p)));
            UNROLLED_FOR (i, PANELS * 4 * OCTETS) sums[i % PANELS][i / PANELS] = 0;
            if (steps.first < steps.end) {
                // Keeps addresses from being worked out, and held, ahead of this loop.
                if (format::INTEGERS) place = uniform(place), slice = uniform(slice);
                if (MAY_NOT_FOLD && !can_fold(work))
                    multiply_unfolded(work, steps);
                else
                    multiply_folded(work, steps);
            }
            wait_for_earlier_launch();
            if (!job.stores_directly) return store_joined(work);
            store_directly(work);
        }
    }
};

INLINE void copy_swizzled_rows(const ring_cursor &at, const item &work, int step) {
    const ring_job &job = at.job;
    arrive_expecting(at.full, job.codes_at);
    ROLLED for (int i = 0; i < job.stage_steps; i++)
        copy_box_2d(at.stage + i * job.plan.tile_rows * ROW_BYTES, &job.rows_map, (step + i) * STEP,
                    work.rows.first_row, at.full);
}

template <int CODEC_INDEX, nib_dtype DTYPE, int KERNEL_INDEX>
static KERNEL(threads_of(KERNEL_INDEX), 1) multiply_tile(PARAMETER ring_job job) {
    constexpr bool TRADES_REGISTERS = KERNEL_INDEX == WIDE_TILE;
    if (thread_index() == job.consumers * WARP) prefetch_map(&job.rows_map);
    start_ring(job);
    begin_product(job.product);
    int warp = uniform(warp_index());
    if (warp >= job.consumers) {
        if constexpr (TRADES_REGISTERS) give_up_registers<PRODUCER_REGISTERS>();
        auto item_for = [&](int index) { return item_at(job.product, job.plan, index); };
        if (thread_index() == job.consumers * WARP)
            produce(job, item_for, [](const ring_cursor &at, const item &work, int step) {
                copy_swizzled_rows(at, work, step);
            });
    } else {
        if constexpr (TRADES_REGISTERS) take_registers<CONSUMER_REGISTERS>();
        int across = job.consumers / job.slices;
        consumer<CODEC_INDEX, DTYPE, KERNEL_INDEX>{job, ring_at(job, 0, 0), warp / across,
                                                   warp % across}
            .run();
    }
}

#endif
