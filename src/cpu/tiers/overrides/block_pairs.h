// NVFP4 in `fast` on AVX2, which keeps two 16-bit sums in each lane. Its blocks are so short that
// scaling each would take half as long as multiplying it. So a segment is a pair of blocks, one in
// each of the two sums. The step that adds those then applies both scales.
#ifndef NIB_CPU_TIERS_OVERRIDES_BLOCK_PAIRS_H
#define NIB_CPU_TIERS_OVERRIDES_BLOCK_PAIRS_H

#include "cpu/matmul/kernels/table.h"

enum {
    BLOCK_BYTES = PANEL + UNIT * PANEL / 2, // packed, with its scales
    PAIR_FACTOR = 64, // makes every scale from 0.125 up a 16-bit integer; activations undo it
};

// Takes each lane's low half from one vector, and its high half from another.
INLINE vint blend_halves(vint low, vint high) {
    return (vint)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xAA);
}

// Whether each block is one unit under an E4M3 scale.
INLINE bool pairs_blocks(const struct cpu_weight *weight) {
    return weight->common.format.element == NIB_ELEMENT_E2M1 &&
           weight->common.scale_type == SCALE_E4M3 && weight->common.format.block_columns == UNIT;
}

// Each block is one unit and one segment, until this joins them in twos.
static void join_pairs(const struct cpu_weight *weight, struct layout *layout) {
    if (!pairs_blocks(weight)) return;
    layout->segment_count = divide_up(layout->units, 2);
    layout->longest = smaller(layout->units, 2);
    for (int64_t s = 1; s <= layout->segment_count; s++)
        layout->segments[s] = layout->segments[smaller(2 * s, layout->units)];
    for (int64_t unit = 0; unit < layout->units; unit++) layout->segment_of_unit[unit] /= 2;
}

// `codes` is the first block. The segment's first unit takes the first two of every four inputs of
// both blocks, and its second unit the other two.
INLINE vint decode_pair(const uint8_t *codes, int unit, int vector, int step) {
    const uint8_t *words = codes + (step / 2 * PANEL_VECTORS + vector) * VECTOR + 2 * unit;
    vint word = blend_halves(load(words), load(words + BLOCK_BYTES - 2));
    return decode_bytes(NIB_ELEMENT_E2M1, word, step % 2);
}

// Puts activations in that order. A last block that is left over stays as it is.
INLINE void interleave_pairs(float *values, int64_t units) {
    for (; units >= 2; units -= 2, values += 2 * UNIT) {
        vint mixed[2][UNIT / LANES];
        UNROLLED_FOR (unit, 2) {
            UNROLLED_FOR (part, UNIT / LANES) {
                const float *from = values + part * LANES + 2 * unit;
                mixed[unit][part] = pick(second_pairs(), load(from + UNIT - 2), load(from));
            }
        }
        UNROLLED_FOR (unit, 2)
            UNROLLED_FOR (part, UNIT / LANES)
                store(values + unit * UNIT + part * LANES, mixed[unit][part]);
    }
}

struct pair_header {
    vfloat scales[2][PANEL_VECTORS]; // times PAIR_FACTOR
    vint factors[PANEL_VECTORS];     // both as 16-bit integers, or negative if they are not such
};

enum { PAIR_HEADER_BYTES = sizeof(struct pair_header) };

// A last block is paired with itself.
INLINE void read_pair_scales(const uint8_t *packed, int64_t units, struct pair_header *header) {
    UNROLLED_FOR (block, 2)
        UNROLLED_FOR (v, PANEL_VECTORS)
            header->scales[block][v] =
                load_e4m3_scale(packed + block * (units - 1) * BLOCK_BYTES, v, PAIR_FACTOR);
}

INLINE void find_pair_factors(struct pair_header *header) {
    UNROLLED_FOR (v, PANEL_VECTORS) {
        vfloat first = header->scales[0][v], second = header->scales[1][v];
        vint low = round_to_int(first), high = round_to_int(second);
        vint inexact = (to_float(low) != first) | (to_float(high) != second);
        header->factors[v] = low | shift_left(high, 16) | inexact;
    }
}

// Both ways round the exact sum once.
INLINE vfloat weigh_pair(bool by_factors, const struct pair_header *header, int vector, vint sum) {
    if (by_factors) return to_float(weigh_halves(sum, header->factors[vector]));
    return fused(to_float(weigh_halves(sum, splat_int(1))), header->scales[0][vector],
                 to_float(sum >> 16) * header->scales[1][vector]);
}

INLINE void add_pair_to_totals(struct shape shape, tile_sums sums, struct headers headers,
                               const uint8_t *notes, vfloat *totals) {
    pin_sums(shape, sums);
    struct pair_header read[MOST_STREAMS];
    const struct pair_header *pairs = read;
    bool by_factors = false;
    KEEP_LOADS_BELOW();
    if (shape.source == WIDENED) {
        pairs = (const struct pair_header *)headers.first;
        by_factors = __builtin_expect(!lane_mask((pairs->factors[0] | pairs->factors[1]) < 0), 1);
    }
    UNROLLED_FOR (i, shape.streams)
        if (shape.source != WIDENED)
            read_pair_scales(headers.first + i * headers.stream_bytes, shape.units, &read[i]);
    UNROLLED_FOR (way, 2) { // makes `by_factors` a constant
        if (way != by_factors) continue;
        UNROLLED_FOR (r, shape.rows) {
            vfloat scale = as_float(note(shape, notes, r, NOTE_SCALE));
            UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) {
                vfloat *total = &totals[r * SUMS_STRIDE + v];
                *total =
                    fused(weigh_pair(way, &pairs[v / PANEL_VECTORS], v % PANEL_VECTORS, sums[r][v]),
                          scale, *total);
            }
        }
    }
}

INLINE void multiply_pair_unit(struct shape shape, int unit, const uint8_t *codes,
                               int64_t stream_bytes, const uint8_t *inputs, tile_sums sums) {
    if (shape.source == WIDENED || shape.units == 1) {
        multiply_unit(shape, unit, codes, stream_bytes, inputs, sums);
        return;
    }
    codes -= unit * source_unit_bytes(shape.source, shape.form);
    UNROLLED_FOR (step, steps_per_unit(shape.form)) {
        step_weights weights;
        UNROLLED_FOR (v, shape.streams * PANEL_VECTORS)
            weights[0][v] = decode_pair(codes + v / PANEL_VECTORS * stream_bytes, unit,
                                        v % PANEL_VECTORS, step);
        multiply_rows(shape, weights, inputs, step, sums);
    }
}

INLINE void widen_pairs(const struct tile_job *job, uint8_t *widened) {
    const struct segment *segment = job->layout->segments + job->segments.begin;
    const struct segment *end = job->layout->segments + job->segments.end;
    for (const uint8_t *panel = job->panel; segment < end; segment++) {
        const uint8_t *codes = panel + segment->codes;
        int64_t units = units_in(segment);
        struct pair_header *header =
            (void *)(widened + widened_header_at(FORM_BYTES, false, units));
        read_pair_scales(panel + segment->header, units, header);
        find_pair_factors(header);
        if (units == 1) {
            widen_unit(NIB_ELEMENT_E2M1, FORM_BYTES, true, codes, NULL, NULL, widened);
            return;
        }
        UNROLLED_FOR (unit, 2) {
            UNROLLED_FOR (step, steps_per_unit(FORM_BYTES)) {
                UNROLLED_FOR (v, PANEL_VECTORS) {
                    store(widened, decode_pair(codes, unit, v, step));
                    widened += VECTOR;
                }
            }
        }
        widened += PAIR_HEADER_BYTES;
    }
}

// Every segment is a pair, or else the last block.
#define TILE(name) paired_##name
#define TILE_UNIT multiply_pair_unit
#define TILE_END add_pair_to_totals
#define TILE_UNROLLS(shape, zero, units, length) ((length) == 1 || (units) == 2)
#define TILE_HEADER_BYTES(form) PAIR_HEADER_BYTES
#include "cpu/matmul/kernels/loop.h"

// Other formats share these entries, and go on to the plain code.
INLINE void block_pairs_multiply(struct shape shape, const struct tile_job *job) {
    if (pairs_blocks(job->weight))
        paired_multiply(shape, job);
    else
        plain_multiply(shape, job);
}

static void block_pairs_widen(const struct tile_job *job, uint8_t *widened) {
    if (pairs_blocks(job->weight))
        widen_pairs(job, widened);
    else
        plain_widen_FORM_BYTES(job, widened);
}

static void block_pairs_prepare_row(const struct row_job *job) {
    float *ordered = order_row(job), worth = code_worth(job->weight->common.format.element);
    if (job->form == FORM_BYTES && pairs_blocks(job->weight)) {
        interleave_pairs(ordered, job->layout->units);
        worth /= PAIR_FACTOR;
    }
    store_row(job, ordered, worth);
}

#define EACH_BLOCK_PAIRS_KERNEL(X)                                                                 \
    EACH_HEIGHT(X, block_pairs, NIB_ELEMENT_E2M1, FORM_BYTES)                                      \
    EACH_HEIGHT(X, block_pairs, WIDENED, FORM_BYTES)

EACH_BLOCK_PAIRS_KERNEL(DEFINE_KERNEL)

#define BLOCK_PAIRS_ENTRIES                                                                        \
    .join_segments = join_pairs, .prepare_row = block_pairs_prepare_row,                           \
    .widen[FORM_BYTES] = block_pairs_widen, EACH_BLOCK_PAIRS_KERNEL(LIST_KERNEL)

#endif
