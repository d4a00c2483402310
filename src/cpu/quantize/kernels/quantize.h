// Quantizes LANES rows at once, transposed, so that each lane runs the scale rule of one block and
// nothing is reduced across lanes.
#ifndef NIB_CPU_QUANTIZE_KERNELS_QUANTIZE_H
#define NIB_CPU_QUANTIZE_KERNELS_QUANTIZE_H

#include "cpu/lookahead.h"
#include "cpu/quantize/jobs.h"
#include "cpu/tiers/lanes.h"
#include "format/rules.h"

// Some rows and columns of one expert. Lanes past the last row repeat it.
struct window {
    int64_t expert, first_row, rows, first_column, columns;
};

// The floats that will be read next, and the memory that codes will go to.
struct next_rows {
    struct lookahead floats, codes;
};

INLINE struct next_rows rows_after(const struct quantize_job *job, int64_t expert,
                                   int64_t first_row) {
    const nib_quantized *arrays = &job->target->arrays;
    int64_t row = first_row + LANES, bytes = dtype_bytes(job->weights->dtype);
    const uint8_t *codes = job->codes_place ? job->codes_place + first_row * arrays->codes.row_bytes
                                            : plane_row(&arrays->codes, expert, row);
    return (struct next_rows){
        {matrix_at(job->weights, expert * arrays->rows + row, 0), job->weights->stride * bytes,
         arrays->columns * bytes, 0},
        {codes, arrays->codes.row_bytes, job->target->sizes.code_row_bytes, 0}};
}

// As much of them as some columns are of the rows in hand.
INLINE void prefetch_share_of(const struct quantize_job *job, struct next_rows *next,
                              int64_t columns) {
    look_ahead(&next->floats, columns * LANES * dtype_bytes(job->weights->dtype));
    look_ahead(&next->codes, columns * LANES * job->target->format.bits / 8);
}

// Prefetches go between blocks, where they overlap the arithmetic, unless a row is all one block.
INLINE bool is_one_block(const struct quantize_job *job) {
    return !job->target->format.block_columns && job->target->format.block_rows == 1;
}

// Takes a vector from each row. bf16 is transposed in pairs, at half the shuffles.
INLINE void load_square(nib_dtype dtype, const uint8_t *const rows[LANES], int64_t first,
                        int64_t count, vint *values) {
    int64_t bytes = dtype_bytes(dtype);
    vint words[LANES];
    UNROLLED_FOR (i, LANES) {
        const uint8_t *next = rows[i] + first * bytes;
        words[i] = dtype == NIB_BF16 ? load_clipped(next, count * bytes)
                                     : as_int(load_floats(next, dtype, count));
    }
    transpose(words);
    UNROLLED_FOR (i, LANES) {
        if (dtype == NIB_BF16)
            values[2 * i] = shift_left(words[i], 16), values[2 * i + 1] = words[i] & ~0xFFFF;
        else
            values[i] = words[i];
    }
}

INLINE void load_window_as(nib_dtype dtype, const struct quantize_job *job, struct window window,
                           struct next_rows *next, vint *values) {
    int64_t first_row = window.expert * job->target->arrays.rows + window.first_row;
    const uint8_t *rows[LANES];
    for (int i = 0; i < LANES; i++)
        rows[i] =
            matrix_at(job->weights, first_row + smaller(i, window.rows - 1), window.first_column);
    int64_t step = dtype == NIB_BF16 ? 2 * LANES : LANES, k = 0;
    for (; k + step <= window.columns; k += step) {
        if (is_one_block(job)) prefetch_share_of(job, next, step);
        load_square(dtype, rows, k, step, values + k);
    }
    if (k < window.columns) load_square(dtype, rows, k, window.columns - k, values + k);
}

INLINE void load_window(const struct quantize_job *job, struct window window,
                        struct next_rows *next, vint *values) {
    UNROLLED_FOR (dtype, 3) {
        if (job->weights->dtype == (nib_dtype)dtype)
            load_window_as((nib_dtype)dtype, job, window, next, values);
    }
}

// Which bits of each waiting entry go to a plane.
enum part { ALL_BITS, LOW_BITS, HIGH_BITS };

// Joins a field of `bits` bits from each of a lane's entries, and writes them to that lane's row.
// High bits begin at `shift`. `words` may be the memory of `entries`.
INLINE void store_fields(const nib_plane *plane, struct window window, enum part part, int bits,
                         int shift, vint *entries, vint *words) {
    int per_word = 32 / bits;
    int64_t count = divide_up(window.columns, per_word),
            bytes = divide_up(window.columns * bits, 8);
    for (int64_t k = window.columns; k < count * per_word; k++) entries[k] = splat_int(0);
    for (int64_t w = 0; w < count; w++) {
        vint word = splat_int(0);
        UNROLLED_FOR (i, per_word) {
            vint field = entries[w * per_word + i];
            if (part == LOW_BITS) field &= (1 << bits) - 1;
            if (part == HIGH_BITS) field >>= shift;
            word |= shift_left(field, i * bits);
        }
        words[w] = word;
    }
    uint8_t *first =
        plane_row(plane, window.expert, window.first_row) + window.first_column * bits / 8;
    for (int64_t w = 0, row_bytes = plane->row_bytes; w < count; w += LANES) {
        transpose(words + w);
        for (int64_t i = 0; i < window.rows; i++)
            store_clipped(first + i * row_bytes + 4 * w, bytes - 4 * w, words[w + i]);
    }
}

static void store_plane(const nib_plane *plane, struct window window, int64_t bits, vint *entries) {
    UNROLLED_FOR (i, 5) {
        if (bits == 2 << i) store_fields(plane, window, ALL_BITS, 2 << i, 0, entries, entries);
    }
}

// `spare` has room for any high bits.
static void store_codes(const struct view *target, struct window window, vint *codes, vint *spare) {
    const nib_quantized *arrays = &target->arrays;
    if (!has_plane(&target->format, NIB_PLANE_HIGH_BITS))
        store_plane(&arrays->codes, window, target->format.bits, codes);
    UNROLLED_FOR (element, ELEMENTS) {
        int low = low_bits_of(element), high = high_bits_of(element);
        if (!high || target->format.element != (nib_element)element) continue;
        store_fields(&arrays->high_bits, window, HIGH_BITS, high, low, codes, spare);
        store_fields(&arrays->codes, window, LOW_BITS, low, 0, codes, codes);
    }
}

// For the whole of a window's rows. Where blocks span rows, the first row of each writes them.
static void store_block_planes(const struct view *target, struct window window,
                               vint *const entries[NIB_PLANE_ROLES]) {
    int64_t block_rows = target->format.block_rows;
    if (block_rows ? window.first_row % block_rows != 0 : window.first_row != 0) return;
    window = (struct window){window.expert, scale_row(target, window.first_row),
                             block_rows == 1 ? window.rows : 1, 0, 0};
    FOR_EACH_ROLE (role) {
        if (!is_block_plane(&target->format, role)) continue;
        window.columns = target->sizes.planes[role].columns;
        store_plane(strided_plane(&target->arrays, role), window,
                    target->sizes.planes[role].entry_bits, entries[role]);
    }
}

// NULL unless blocks span rows.
INLINE const int32_t *maxima_of(const struct quantize_job *job, int64_t expert, int64_t row) {
    const nib_plane_sizes *sizes = &job->target->sizes;
    if (!job->block_maxima) return NULL;
    return job->block_maxima +
           (expert * sizes->scale_rows + scale_row(job->target, row)) * sizes->scale_columns;
}

// Out of line, as are the rules that fit grids. It returns the stored scale.
__attribute__((noinline)) static vint quantize_table_values(struct rule rule, vint *values,
                                                            int64_t count) {
    struct block block = {.values = (vfloat *)values, .count = count, .codes = values};
    quantize_in_table(&rule, &block);
    return block.scale;
}

// The values become their codes, and the block's other entries go to their place in `entries`.
INLINE void quantize_values(enum rule_kind kind, const struct rule *rule, const nib_format *format,
                            vint *values, int64_t count, vint *const entries[NIB_PLANE_ROLES],
                            int64_t column) {
    struct block block = {.values = (vfloat *)values, .count = count, .codes = values};
    if (kind == RULE_SUB_BLOCKS) {
        block.sub_scales = entries[NIB_PLANE_SUB_SCALES] + column * groups_per_block(format);
        block.minimums = entries[NIB_PLANE_MINIMUMS] + column * groups_per_block(format);
        quantize_sub_blocks(*rule, format, &block);
    } else if (rule->kind == RULE_ABSMAX) {
        block.scale = quantize_table_values(*rule, values, count);
    } else {
        quantize_block(rule, &block);
    }
    entries[NIB_PLANE_SCALES][column] = block.scale;
    entries[NIB_PLANE_ZEROS][column] = block.zero;
}

enum { FITTED_WIDTH = 32 };

INLINE struct block fitted_block(vint *values, int64_t columns, int64_t index) {
    vint *first = values + index * FITTED_WIDTH;
    return (struct block){(vfloat *)first, smaller(FITTED_WIDTH, columns - index * FITTED_WIDTH),
                          .codes = first};
}

// As quantize_fitted(), for a whole window. Most of its stages are one chain of dependent steps,
// which takes as long as the block's values do unless the chains of several blocks overlap.
INLINE void quantize_in_stages(const struct quantize_job *job, const struct rule *rule,
                               struct next_rows *next, vint *values, int64_t columns, vint *scales,
                               vint *zeros) {
    enum { WIDTH = FITTED_WIDTH, MOST = LEAST_WINDOW / WIDTH };
    struct span spans[MOST];
    struct grid spanning[MOST], grids[MOST];
    int64_t count = divide_up(columns, WIDTH);
    for (int64_t i = 0; i < count; i++) {
        struct block block = fitted_block(values, columns, i);
        prefetch_share_of(job, next, WIDTH / 4);
        spans[i] = span_of(&block, false);
    }
    for (int64_t i = 0; i < count; i++) spanning[i] = spanning_grid(rule, spans[i]);
    for (int64_t i = 0; i < count; i++) {
        prefetch_share_of(job, next, WIDTH / 4);
        struct block block = fitted_block(values, columns, i);
        grids[i] = plain_fitted_grid(rule, &block, spanning[i]);
    }
    for (int64_t i = 0; i < count; i++) grids[i] = in_f16(rule, grids[i]);
    for (int64_t i = 0; i < count && rule->rounding == NIB_ROUNDING_SEARCH; i++) {
        struct block block = fitted_block(values, columns, i);
        grids[i] = search_fitted_grid(rule, &block, spanning[i], grids[i]);
    }
    for (int64_t i = 0; i < count; i++) {
        struct block block = fitted_block(values, columns, i);
        struct encoder encoder = fitted_encoder(rule, &block, grids[i]);
        scales[i] = block.scale, zeros[i] = block.zero;
        prefetch_share_of(job, next, WIDTH / 2);
        encode_block(rule, &encoder, &block);
    }
}

// `kind` is RULE_NONE for all the rules of quantize_block().
INLINE void quantize_rows_as(enum rule_kind kind, const struct quantize_job *job, int64_t expert,
                             int64_t first_row, void *scratch) {
    const struct view *target = job->target;
    const nib_quantized *arrays = &target->arrays;
    int64_t span = quantizer_window(target);
    int64_t width = target->format.block_columns ? target->format.block_columns : span;
    vint *values = scratch, *entries[NIB_PLANE_ROLES], *end = values + waiting_vectors(span);
    FOR_EACH_ROLE (role) {
        entries[role] = end;
        end += waiting_entries(target, role, span);
    }
    struct rule rule = rule_for(target, job->weights->dtype, job->rounding);
    rule.global = global_scale(target, expert);
    const int32_t *maxima = maxima_of(job, expert, first_row);

    struct next_rows next = rows_after(job, expert, first_row);
    struct window window = {expert, first_row, smaller(LANES, arrays->rows - first_row), 0, 0};
    for (; window.first_column < arrays->columns; window.first_column += span) {
        window.columns = smaller(span, arrays->columns - window.first_column);
        load_window(job, window, &next, values);
        int64_t column = scale_column(target, window.first_column);
        UNROLLED_FOR (levels, 3) {
            struct rule known = rule;
            known.kind = RULE_FITTED;
            if (kind == RULE_FITTED && restate_levels(levels, &known))
                quantize_in_stages(job, &known, &next, values, window.columns,
                                   entries[NIB_PLANE_SCALES] + column,
                                   entries[NIB_PLANE_ZEROS] + column);
        }
        for (int64_t k = 0; kind != RULE_FITTED && k < window.columns; k += width, column++) {
            int64_t count = smaller(width, window.columns - k);
            if (!is_one_block(job)) prefetch_share_of(job, &next, count);
            rule.largest = maxima ? maxima + column : NULL;
            quantize_values(kind, &rule, &target->format, values + k, count, entries, column);
        }
        store_codes(target, window, values, entries[NIB_PLANE_HIGH_BITS]);
    }
    store_block_planes(target, window, entries);
}

// Out of line, or the other rules lose registers to these two.
__attribute__((noinline)) static void quantize_divided_rows(const struct quantize_job *job,
                                                            int64_t expert, int64_t first_row,
                                                            void *scratch) {
    quantize_rows_as(RULE_SUB_BLOCKS, job, expert, first_row, scratch);
}

__attribute__((noinline)) static void quantize_fitted_rows(const struct quantize_job *job,
                                                           int64_t expert, int64_t first_row,
                                                           void *scratch) {
    quantize_rows_as(RULE_FITTED, job, expert, first_row, scratch);
}

static void quantize_rows(const struct quantize_job *job, int64_t expert, int64_t first_row,
                          void *scratch) {
    if (has_sub_blocks(&job->target->format))
        quantize_divided_rows(job, expert, first_row, scratch);
    else if (job->target->rule == RULE_FITTED)
        quantize_fitted_rows(job, expert, first_row, scratch);
    else
        quantize_rows_as(RULE_NONE, job, expert, first_row, scratch);
}

#endif
