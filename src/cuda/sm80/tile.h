// The product's one kernel body.
//
// Weights are the A operand and rows the 8-wide B, so a few rows waste little. No two warps share
// a weight: codes go straight to registers, a stage ahead. Activations and headers come through
// a ring of cp.async stages in shared memory.
#ifndef NIB_CUDA_SM80_TILE_H
#define NIB_CUDA_SM80_TILE_H

#include "cuda/common/decode.h"
#include "cuda/sm80/finish.h"

template <int CODEC_INDEX, nib_dtype DTYPE, int TILE_INDEX> struct tile_pipeline {
    static constexpr int ROWS = TILE[TILE_INDEX].rows, PANELS = TILE[TILE_INDEX].panels;
    static constexpr int WARPS = TILE[TILE_INDEX].warps, THREADS = WARPS * WARP;
    static constexpr int OUTPUTS = outputs_of(TILE_INDEX);
    static constexpr int STEPS = stage_steps(TILE_INDEX, CODEC_INDEX);
    static constexpr int ROW_BYTES = stage_row_bytes(TILE_INDEX, CODEC_INDEX);
    static constexpr int SUMS_ROW_BYTES = sums_row_bytes(TILE_INDEX);
    using format = decoder<CODEC_INDEX, DTYPE, DTYPE == NIB_BF16 && ROWS >= FOLDING_ROWS>;
    // With no branch between groups the compiler overlaps them, which many rows lack registers for.
    static constexpr int SPAN = format::SCALES_GROUPS && ROWS >= FOLDING_ROWS ? 0 : format::SPAN;
    static constexpr int CODE_BYTES = step_bytes(format::BITS), OCTETS = ROWS / 8;
    // A thread copies the same 16 bytes of every ROWS_PER_PASS-th row.
    static constexpr int RUNS = STEPS * STEP / RUN, ROWS_PER_PASS = THREADS / RUNS;
    static constexpr int PASSES = (ROWS + ROWS_PER_PASS - 1) / ROWS_PER_PASS;

    struct stage_codes {
        step_codes<format::BITS> steps[STEPS][PANELS];
    };

    const tile_job &job;
    int first_step, end_step, batch_rows;
    const uint8_t *next_codes;    // of the warp's first panel
    const uint8_t *first_headers; // of that panel
    uint32_t x_runs[PASSES];      // where the rows begin
    int last_panel;               // of the expert, counted from the warp's first
    int units_left;               // under the current header
    group_state groups[PANELS][2];
    float sums[PANELS][OCTETS][4], group_sums[PANELS][OCTETS][4];

    static DEVICE int row_of_pass(int pass) {
        return (int)((uint32_t)thread_index() / RUNS) + pass * ROWS_PER_PASS;
    }

    static DEVICE int own_run() { return (int)((uint32_t)thread_index() % RUNS); }

    // Panels past the last repeat it. Their sums are never stored.
    DEVICE int clamped(int p) const { return p == 0 ? 0 : min_int(p, last_panel); }

    DEVICE void start(batch rows, int first_panel) {
        const packed &weight = job.weight;
        first_step = (int)block_index().y * job.split_steps;
        end_step = min_int(first_step + job.split_steps, weight.steps);
        batch_rows = rows.rows;
        int unit = first_step * STEP_UNITS;
        units_left = (header_of(weight, unit) + 1) * weight.span - weight.phase - unit;

        int own_panel = min_int(first_panel + warp_index() * PANELS, weight.panels - 1);
        last_panel = weight.panels - 1 - own_panel;
        int64_t panel = (int64_t)rows.expert * weight.panels + own_panel;
        next_codes = codes_at(weight, format::BITS, panel, first_step);
        first_headers = header_at(weight, panel, 0);
        UNROLLED_FOR (p, PANELS)
            format::start(weight, weight.notes + (panel + clamped(p)) * PANEL + lane_output(),
                          groups[p]);
        UNROLLED_FOR (pass, PASSES) {
            int row =
                row_in(job.x, job.rows, rows.first_row + min_int(row_of_pass(pass), rows.rows - 1));
            x_runs[pass] = (uint32_t)(row * (job.x.matrix.stride / RUN));
        }
    }

    // ---- Loading -----------------------------------------------------------------------------

    DEVICE int header_bytes() const { return format::header_bytes(job.weight); }

    DEVICE int panel_header_bytes() const { return job.stage_headers * header_bytes(); }

    DEVICE uint8_t *stage_at(int slot) const {
        return shared_memory() + slot * (ROWS * ROW_BYTES + WARPS * PANELS * panel_header_bytes());
    }

    DEVICE uint8_t *staged_headers(uint8_t *stage, int p) const {
        return stage + ROWS * ROW_BYTES + (warp_index() * PANELS + p) * panel_header_bytes();
    }

    DEVICE void load_codes(int step, stage_codes &codes) {
        UNROLLED_FOR (p, PANELS) {
            const uint8_t *source =
                next_codes + (int64_t)(clamped(p) * job.weight.steps) * CODE_BYTES;
            UNROLLED_FOR (s, STEPS) {
                if (step + s < end_step) codes.steps[s][p] = {source + s * CODE_BYTES, true};
            }
        }
        next_codes += STEPS * CODE_BYTES;
    }

    DEVICE void copy_rows(int step, uint8_t *stage) const {
        int run = step * (STEP / RUN) + own_run();
        bool within = run * RUN < (int)job.x.matrix.columns;
        const words4 *runs = (const words4 *)job.x.matrix.data + (within ? run : 0);
        UNROLLED_FOR (pass, PASSES) {
            int row = row_of_pass(pass);
            if (ROWS < ROWS_PER_PASS && row >= ROWS) break;
            copy_async(stage + row * ROW_BYTES + own_run() * 16, runs + x_runs[pass],
                       within && row < batch_rows ? 16 : 0);
        }
    }

    DEVICE void copy_headers(int step, uint8_t *stage) const {
        int first = format::header_of(job.weight, step * STEP_UNITS);
        int last = format::header_of(job.weight, min_int(step + STEPS, end_step) * STEP_UNITS - 1);
        int bytes = (last - first + 1) * header_bytes();
        ROLLED for (int at = lane_index() * 16; at < bytes; at += WARP * 16) {
            UNROLLED_FOR (p, PANELS)
                copy_async(staged_headers(stage, p) + at,
                           first_headers + at +
                               (int64_t)(clamped(p) * job.weight.headers + first) * header_bytes(),
                           16);
        }
    }

    // Past the end it commits an empty group, so that the count to wait for never changes.
    DEVICE void copy_stage(int step, int slot) const {
        if (step < end_step) {
            copy_rows(step, stage_at(slot));
            if (format::SCALE != NIB_SCALE_NONE) copy_headers(step, stage_at(slot));
        }
        commit_copies();
    }

    // ---- Multiplying -------------------------------------------------------------------------

    DEVICE void begin_group(const uint8_t *headers) {
        UNROLLED_FOR (p, PANELS) {
            format::read_header(job.weight, headers + p * panel_header_bytes(),
                                job.weight.span - units_left, groups[p]);
            UNROLLED_FOR (i, OCTETS * 4) group_sums[p][i / 4][i % 4] = 0;
        }
    }

    DEVICE void end_group() {
        UNROLLED_FOR (p, PANELS) {
            UNROLLED_FOR (i, OCTETS * 4) {
                float &sum = sums[p][i / 4][i % 4];
                if (format::SCALES_GROUPS)
                    sum = fused(group_sums[p][i / 4][i % 4], groups[p][i % 4 / 2].scale, sum);
            }
        }
    }

    DEVICE void multiply_octet(const words4 weights[PANELS], int octet, uint32_t b0, uint32_t b1) {
        UNROLLED_FOR (p, PANELS)
            mma(DTYPE, (format::SCALES_GROUPS ? group_sums : sums)[p][octet], weights[p], b0, b1);
    }

    // One ldmatrix brings a unit of 16 rows, or two units of 8 rows, which `inputs` keeps.
    DEVICE void multiply_unit(const uint8_t *stage, int unit, const words4 weights[PANELS],
                              words4 &inputs) {
        int matrix = lane_index() / 8, row = lane_index() % 8;
        const uint8_t *first = stage + row * ROW_BYTES + unit * UNIT * 2;
        if constexpr (ROWS == 8) {
            if (unit % 2 == 0) inputs = load_matrices(first + matrix * 16);
            multiply_octet(weights, 0, inputs.word[unit % 2 * 2], inputs.word[unit % 2 * 2 + 1]);
        } else {
            UNROLLED_FOR (i, OCTETS / 2) {
                inputs =
                    load_matrices(first + (2 * i + matrix / 2) * 8 * ROW_BYTES + matrix % 2 * 16);
                multiply_octet(weights, 2 * i, inputs.word[0], inputs.word[1]);
                multiply_octet(weights, 2 * i + 1, inputs.word[2], inputs.word[3]);
            }
        }
    }

    // Called after each unit, or each step of sub-blocks, with the number of the next unit within
    // the stage.
    DEVICE bool passes_header(int unit) {
        if constexpr (SPAN != 0) return unit % SPAN == 0;
        units_left -= format::SUB_SPAN ? STEP_UNITS : 1;
        if (format::SCALE == NIB_SCALE_NONE || units_left) return false;
        units_left = job.weight.span;
        return true;
    }

    DEVICE void multiply_stage(int step, uint8_t *stage, const stage_codes &codes) {
        const uint8_t *headers = staged_headers(stage, 0);
        words4 inputs = {};
        auto multiply = [&](int s, int u) {
            words4 weights[PANELS];
            UNROLLED_FOR (p, PANELS) weights[p] = format::fragment(groups[p], codes.steps[s][p], u);
            multiply_unit(stage, s * STEP_UNITS + u, weights, inputs);
        };
        auto advance = [&](int unit) {
            if constexpr (format::SUB_SPAN != 0) {
                if (unit % STEP_UNITS) return;
                if (passes_header(unit)) headers += header_bytes();
                end_group();
                begin_group(headers);
            } else {
                if (!passes_header(unit)) return;
                end_group();
                begin_group(headers += header_bytes());
            }
        };
        begin_group(headers);
        UNROLLED_FOR (s, STEPS) {
            if (s > 0 && step + s >= end_step) break;
            if (s > 0) advance(s * STEP_UNITS);
            // A step within one group runs with no branch between its units.
            if (format::SCALE == NIB_SCALE_FLOAT && units_left >= STEP_UNITS) {
                UNROLLED_FOR (u, STEP_UNITS) multiply(s, u);
                units_left -= STEP_UNITS - 1;
                continue;
            }
            UNROLLED_FOR (u, STEP_UNITS) {
                if (u > 0) advance(s * STEP_UNITS + u);
                multiply(s, u);
            }
        }
        end_group();
        (void)passes_header(0);
    }

    DEVICE void run() {
        stage_codes next = {};
        load_codes(first_step, next);
        ROLLED for (int slot = 0; slot < STAGES - 1; slot++)
            copy_stage(first_step + slot * STEPS, slot);
        int slot = 0, free_slot = STAGES - 1;
        ROLLED for (int step = first_step; step < end_step; step += STEPS) {
            stage_codes codes = next;
            load_codes(step + STEPS, next);
            wait_for_copies(STAGES - 2);
            sync_block(); // this stage has arrived, and every warp has left the one before
            copy_stage(step + (STAGES - 1) * STEPS, free_slot);
            multiply_stage(step, stage_at(slot), codes);
            free_slot = slot;
            slot = slot + 1 == STAGES ? 0 : slot + 1;
        }
        wait_for_copies(0);
        sync_block();
    }

    // Leaves the sums in shared memory as [row][output], where the stages were.
    DEVICE void share_sums() const {
        UNROLLED_FOR (p, PANELS) {
            UNROLLED_FOR (i, OCTETS * 4) {
                int side = i % 4 / 2, row = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
                int output = (warp_index() * PANELS + p) * PANEL + lane_output() + side;
                float sum = sums[p][i / 4][i % 4];
                ((float *)(shared_memory() + row * SUMS_ROW_BYTES))[output] =
                    format::SCALES_GROUPS ? sum : sum * groups[p][side].scale;
            }
        }
        sync_block();
    }
};

template <int CODEC_INDEX, nib_dtype DTYPE, int TILE_INDEX>
static KERNEL(TILE[TILE_INDEX].warps *WARP, TILE[TILE_INDEX].blocks)
    multiply_tile(PARAMETER tile_job job) {
    using pipeline = tile_pipeline<CODEC_INDEX, DTYPE, TILE_INDEX>;
    auto find_place = [&] {
        return place_tile(job, pipeline::THREADS, pipeline::ROWS, pipeline::OUTPUTS,
                          pipeline::SUMS_ROW_BYTES);
    };
    tile_place place = find_place();
    if (place.rows.rows == 0) return;
    if (place.rows.expert == job.weight.experts) return store_zeros(job, place);
    if (DTYPE == NIB_F16 && job.only_unfit && fits_f16(job, place)) return;
    pipeline tile = {job};
    tile.start(place.rows, (int)(place.first_output / PANEL));
    tile.run();
    tile.share_sums();
    place = find_place(); // again, to spare the loop its registers
    // They come from memory while the splits meet.
    output_terms terms = load_terms(job, place);
    constexpr int ROWS_EACH = pipeline::ROWS * pipeline::OUTPUTS / QUAD / pipeline::THREADS;
    if (grid_size().y == 1 || join_splits<(ROWS_EACH < 4 ? ROWS_EACH : 4)>(job, place))
        store_outputs(job, place, terms);
}

// Instantiates every kernel of one dtype, and returns the one at codec * TILES + tile.
template <nib_dtype DTYPE, int INDEX = 0> static tile_kernel *kernel_at(int index) {
    if constexpr (INDEX < CODECS * TILES) {
        if constexpr (is_compiled(INDEX / TILES) && has_tile(INDEX % TILES, INDEX / TILES, DTYPE))
            if (index == INDEX) return multiply_tile<INDEX / TILES, DTYPE, INDEX % TILES>;
        return kernel_at<DTYPE, INDEX + 1>(index);
    }
    return nullptr;
}

#endif
