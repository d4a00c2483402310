// Turns a row of activations into the form that a tile kernel multiplies.
#ifndef NIB_CPU_MATMUL_KERNELS_PREPARE_H
#define NIB_CPU_MATMUL_KERNELS_PREPARE_H

#include "cpu/matmul/kernels/outliers.h"

#include <math.h>

enum { UNIT_VECTORS = UNIT / LANES };

// Where a byte of one row of digits lies within a unit of a tile's activations. An override whose
// instruction wants another order defines its own first.
#ifndef input_offset
INLINE int input_offset(enum form form, int rows, int digit_row, int byte) {
    return (void)rows, digit_row * steps_per_unit(form) * 4 + byte;
}
#endif

// The activations' share of a sum's excess, from one of its units, which must be one vector.
// An override whose form has_excess() defines this first.
#ifndef input_excess
_Static_assert(!(FORMS_TAKEN >> FORM_WINOGRAD & 1), "include the override before the shared code");
#define input_excess(form, whole, is_last, limit) splat_int(0)
#endif

INLINE int note_offset(enum form form, int rows, int row, enum note note) {
    return (notes_before(form, note) * rows + row) * 4;
}

// Returns the largest magnitude.
INLINE float load_row_as(nib_dtype dtype, const uint8_t *x, float *values, int64_t count) {
    enum { AT_ONCE = 2 * LANES };
    vint largest = {0};
    int64_t k = 0;
    for (; k + AT_ONCE <= count; k += AT_ONCE) {
        vfloat first = load_floats(x + k * dtype_bytes(dtype), dtype, LANES);
        vfloat second = load_floats(x + (k + LANES) * dtype_bytes(dtype), dtype, LANES);
        largest = max_int(largest, max_int(magnitude_bits(first), magnitude_bits(second)));
        store(values + k, as_int(first));
        store(values + k + LANES, as_int(second));
    }
    for (; k < count; k += LANES) {
        vfloat last = load_floats(x + k * dtype_bytes(dtype), dtype, count - k);
        largest = max_int(largest, magnitude_bits(last));
        store(values + k, as_int(last));
    }
    return as_float(splat_int(largest_lane(largest)))[0];
}

// Brings a row near either end of the f32 range inward, so that its scales and sums fit, and
// notes the factor that undoes this. Returns the largest magnitude that results.
static float load_row(const struct row_job *job, float *values) {
    int64_t count = job->weight->common.columns;
    float largest = job->dtype == NIB_F32   ? load_row_as(NIB_F32, job->x, values, count)
                    : job->dtype == NIB_F16 ? load_row_as(NIB_F16, job->x, values, count)
                                            : load_row_as(NIB_BF16, job->x, values, count);
    if (!isfinite(largest)) {
        memset(values, 0, (size_t)count * sizeof *values);
        job->state->factor = NAN;
        return 0;
    }
    float factor = largest > 0x1p80f ? 0x1p50f : largest < 0x1p-80f ? 0x1p-50f : 1;
    job->state->factor = factor;
    if (factor == 1) return largest;
    for (int64_t k = 0; k < count; k += LANES) *(vfloat *)(values + k) *= 1 / factor;
    return largest / factor;
}

// Leaves in `values` what integers can hold.
static void set_aside_floats(const struct row_job *job, float *values, float largest) {
    int64_t columns = job->weight->common.columns;
    take_out_outliers(job, values);
    if (!job->margins || !lacks_margin(job->margins, values, columns, largest)) return;
    job->state->outlier_count = WHOLE_ROW;
    load_row(job, job->state->floats);
    memset(values, 0, (size_t)columns * sizeof *values);
}

// Stores one vector of integer activations, and adds each of its digits to `sums`.
INLINE void store_integers(enum form form, uint8_t *unit, int rows, int row, int part, vint whole,
                           vint sums[2]) {
    vint upper = second_pairs();
    if (is_short_form(form)) {
        vint paired = pick(upper, odds(0, whole, whole), evens(0, whole, whole));
        store_halves(unit + input_offset(form, rows, row, part * LANES * 2), paired);
        sums[0] += whole;
        return;
    }
    vint high = round_to_int(to_float(whole) * (1.0f / DIGIT_BASE));
    UNROLLED_FOR (d, digits_of(form)) {
        vint digit = is_byte_form(form) ? whole : d ? high : whole - high * DIGIT_BASE;
        store_bytes(unit + input_offset(form, rows, row * digits_of(form) + d, part * LANES),
                    digit);
        sums[d] += SPLIT_SUMS ? pick(upper, shift_left(digit, 16), digit) : digit;
    }
}

// A sum starts at whatever cancels the offset of the decoded weights.
INLINE void note_sums(enum form form, int32_t offset, vint sums[2][LANES], int count, vint *notes) {
    if (is_short_form(form)) {
        notes[NOTE_SUM] = reduce_first(REDUCE_SUM, sums[0], count);
        notes[NOTE_START] = notes[NOTE_SUM] * -offset;
        return;
    }
    UNROLLED_FOR (d, digits_of(form)) {
        vint both = reduce_first(REDUCE_SUM, sums[d], count);
        vint low = SPLIT_SUMS ? shift_left(both, 16) >> 16 : both, high = (both - low) >> 16;
        notes[NOTE_START + d] = start_bytes(low * -offset, high * -offset);
        notes[NOTE_SUM] = d ? notes[NOTE_SUM] + (low + high) * DIGIT_BASE : low + high;
    }
}

// The activations of up to LANES segments or sub-blocks, whose notes are finished together.
struct unnoted {
    vint sums[2][LANES];
    uint8_t *notes[LANES];
};

INLINE bool raises_sums(enum form form, const struct row_job *job) {
    const struct cpu_weight *weight = job->weight;
    return may_raise_sums(form) && !folds_scales(weight, form) &&
           (weight->common.format.zero == NIB_ZERO_NONE ||
            (job->widens && absorbs_zeros(weight, form)));
}

// Writes the notes before `end`. Those of sub-blocks have no scales.
INLINE void write_notes(enum form form, const struct row_job *job, struct unnoted *unnoted,
                        int count, enum note end, vfloat scales) {
    vint notes[NOTES] = {[NOTE_SCALE] = as_int(scales)};
    note_sums(form, sum_offset(job->weight), unnoted->sums, count, notes);
    if (has_excess(form))
        notes[NOTE_START] =
            wrapping_sum(notes[NOTE_START], -reduce_first(REDUCE_SUM, unnoted->sums[1], count));
    if (end != NOTES) notes[NOTE_SUM] = as_int(to_float(notes[NOTE_SUM]));
    if (end == NOTES && raises_sums(form, job)) {
        notes[NOTE_START] += as_int(splat(ROUNDER));
        notes[NOTE_SUM] = as_int(scales * -ROUNDER);
    }
    const int rows = job->tile.rows, row = job->row;
    _Pragma("GCC unroll 4") for (int i = 0; i < count; i++) {
        uint8_t *target = unnoted->notes[i];
        UNROLLED_FOR (note, NOTES)
            if (note < (int)end && (note != NOTE_SECOND_START || digits_of(form) > 1))
                *(int32_t *)(target + note_offset(form, rows, row, (enum note)note)) =
                    notes[note][i];
    }
}

// How far a row has been quantized.
struct row_cursor {
    const float *values;
    uint8_t *target;
    const uint8_t *ahead; // in the next row
    int64_t pace;         // its bytes per unit
    int rows, row, limit;
};

// Quantizes a segment or a sub-block, and leaves room for its notes, which end at `end`.
INLINE void quantize_units(enum form form, int64_t units, float reciprocal, enum note end,
                           struct row_cursor *at, struct unnoted *unnoted, int index) {
    enum { TARGET_AHEAD = 2048 }; // a tile's first row finds every line cold
    vint sum[2] = {0};
    unnoted->notes[index] = at->target;
    at->target += note_offset(form, at->rows, 0, end);
    while (units--) {
        UNROLLED_FOR (part, UNIT_VECTORS) {
            vfloat value = as_float(load(at->values + part * LANES));
            vint whole =
                as_int(fused(value, splat(reciprocal), splat(ROUNDER))) - as_int(splat(ROUNDER));
            store_integers(form, at->target, at->rows, at->row, part, whole, sum);
            if (has_excess(form))
                sum[1] = wrapping_sum(sum[1], input_excess(form, whole, !units, at->limit));
        }
        __builtin_prefetch(at->ahead);
        __builtin_prefetch(at->target + TARGET_AHEAD, 1);
        at->ahead += at->pace;
        at->values += UNIT;
        at->target += at->rows * unit_bytes(form);
    }
    UNROLLED_FOR (d, 2) unnoted->sums[d][index] = sum[d];
}

// Up to LANES segments, each scaled to fill the form's integers.
struct scaled_segments {
    const struct segment *segments;
    int count;
    vfloat scales, reciprocals;
    struct row_cursor at;
};

// If all of LANES have the same number of units, that is `each`, a constant; if not, it is 0.
INLINE struct scaled_segments scale_segments(enum form form, int each, const struct row_job *job,
                                             const float *values, float worth, int64_t first) {
    const struct segment *segments = job->layout->segments + first;
    const int count = each ? LANES : (int)smaller(LANES, job->layout->segment_count - first);
    values += (int64_t)segments->first_unit * UNIT;

    if (count < 1) __builtin_unreachable();
    vint maxima[LANES];
    const float *next = values;
    for (int i = 0; i < count; i++) {
        vint largest = as_int(splat(0x1p-110f)); // keeps the scale and its reciprocal normal
        for (int64_t units = each ? each : units_in(&segments[i]); units > 0; units--, next += UNIT)
            UNROLLED_FOR (part, UNIT_VECTORS)
                largest = max_int(largest, load(next + part * LANES) & F32_MAGNITUDE);
        maxima[i] = largest;
    }
    int limit = is_byte_form(form) ? job->weight->byte_limit : LARGEST_SHORT;
    vfloat largest = as_float(reduce_first(REDUCE_MAX, maxima, count));
    if (folds_scales(job->weight, form)) worth *= FOLDED_WORTH;
    vfloat scales = largest * worth / (float)limit;
    // Two bits fewer make a scale's product with ROUNDER exact.
    if (is_byte_form(form)) scales = as_float((as_int(scales) + 2) & ~3);

    int64_t pace = UNIT * dtype_bytes(job->dtype);
    struct row_cursor at = {
        .values = values,
        .target = segment_input(job->weight, job->tile, form, job->layout, first),
        .ahead = (const uint8_t *)job->next_x + segments->first_unit * pace,
        .pace = pace,
        .rows = job->tile.rows,
        .row = job->row,
        .limit = limit,
    };
    return (struct scaled_segments){segments, count, scales, (float)limit / largest, at};
}

INLINE void quantize_segments(enum form form, int each, const struct row_job *job,
                              const float *values, float worth, int64_t first) {
    struct scaled_segments scaled = scale_segments(form, each, job, values, worth, first);
    struct unnoted unnoted;
    for (int i = 0; i < scaled.count; i++)
        quantize_units(form, each ? each : units_in(&scaled.segments[i]), scaled.reciprocals[i],
                       NOTES, &scaled.at, &unnoted, i);
    write_notes(form, job, &unnoted, scaled.count, NOTES, scaled.scales);
}

// Each sub-block has `units`, a constant.
INLINE void quantize_sub_blocks(enum form form, int units, const struct row_job *job,
                                const float *values, float worth, int64_t first) {
    const enum note end = sub_block_notes_end(job->weight->common.format.zero);
    struct scaled_segments scaled = scale_segments(form, 0, job, values, worth, first);
    struct unnoted unnoted;
    int count = 0;
    for (int i = 0; i < scaled.count; i++) {
        for (int64_t left = units_in(&scaled.segments[i]); left > 0; left -= units) {
            quantize_units(form, units, scaled.reciprocals[i], end, &scaled.at, &unnoted, count++);
            if (count < LANES && (left > units || i + 1 < scaled.count)) continue;
            write_notes(form, job, &unnoted, count, end, splat(0));
            count = 0;
        }
        ((float *)scaled.at.target)[scaled.at.row] = scaled.scales[i];
        scaled.at.target += scaled.at.rows * sizeof(float);
    }
}

// Short segments are mostly loop overhead, unless their length is a constant.
INLINE void quantize_row(enum form form, const struct row_job *job, const float *values,
                         float worth) {
    const struct layout *layout = job->layout;
    for (int64_t first = 0; first < layout->segment_count; first += LANES) {
        const struct segment *segments = layout->segments + first;
        bool even = first + LANES <= layout->segment_count &&
                    segments[LANES].first_unit - segments->first_unit == LANES * layout->longest;
        if (job->weight->sub_block_units == 1)
            quantize_sub_blocks(form, 1, job, values, worth, first);
        else if (job->weight->sub_block_units)
            quantize_sub_blocks(form, MOST_SUB_BLOCK_UNITS, job, values, worth, first);
        else if (even && layout->longest == 1)
            quantize_segments(form, 1, job, values, worth, first);
        else if (even && layout->longest == 2)
            quantize_segments(form, 2, job, values, worth, first);
        else if (even && layout->longest == 4)
            quantize_segments(form, 4, job, values, worth, first);
        else
            quantize_segments(form, 0, job, values, worth, first);
    }
}

INLINE void interleave_floats(enum form form, const struct row_job *job, const float *values,
                              float worth) {
    uint8_t *target = job->tile.data + job->row * unit_bytes(form);
    int64_t stride = job->tile.rows * unit_bytes(form), units = job->layout->units;
    vint least = no_least();
    for (int64_t unit = 0; unit < units; unit++, target += stride) {
        __builtin_prefetch((const uint8_t *)job->next_x + unit * UNIT * dtype_bytes(job->dtype));
        UNROLLED_FOR (part, UNIT_VECTORS) {
            vfloat value = as_float(load(values + unit * UNIT + part * LANES)) * worth;
            if (form == FORM_FLOATS) {
                store(target + part * VECTOR, as_int(value));
                continue;
            }
            store_halves(target + part * VECTOR / 2, encode_bf16(value));
            least = lower_least(least, as_int(value));
        }
    }
    if (form == FORM_BF16) job->state->least = least_magnitude(least);
}

// Returns the row as floats, by position in the layout, less what was set aside.
INLINE float *order_row(const struct row_job *job) {
    const struct layout *layout = job->layout;
    int64_t columns = job->weight->common.columns;
    float *values = job->values + MOST_LEAD;
    // The last vector of the row comes with zeros. Padding is less than MOST_LEAD at either end.
    UNROLLED_FOR (i, MOST_LEAD / LANES) {
        store(job->values + i * LANES, splat_int(0));
        store(values + round_up(columns, LANES) + i * LANES, splat_int(0));
    }

    float largest = load_row(job, values);
    job->state->outlier_count = 0;
    if (job->precision == NIB_ACCURATE && !is_float_form(job->form))
        set_aside_floats(job, values, largest);

    float *ordered = values - layout->lead;
    if (layout->input_at) {
        for (int64_t position = 0; position < layout->units * UNIT; position += LANES)
            store(job->spare + position, gather(values, load(layout->input_at + position)));
        ordered = job->spare;
    }

    return ordered;
}

// `worth` is that of one unit of the kernel's sums, which the activations carry.
INLINE void store_row(const struct row_job *job, const float *ordered, float worth) {
    UNROLLED_FOR (form, FORMS) {
        if (!(FORMS_TAKEN >> form & 1) || job->form != (enum form)form) continue;
        if (is_float_form((enum form)form))
            interleave_floats((enum form)form, job, ordered, worth);
        else
            quantize_row((enum form)form, job, ordered, worth);
    }
}

INLINE void prepare_row(const struct row_job *job) {
    store_row(job, order_row(job), code_worth(job->weight->common.format.element));
}

#endif
