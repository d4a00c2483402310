// Quantizes LANES rows at once, transposed, so that each lane runs the scale rule of one block and
// nothing is reduced across lanes.
#ifndef NIB_CPU_QUANTIZE_KERNELS_QUANTIZE_H
#define NIB_CPU_QUANTIZE_KERNELS_QUANTIZE_H

#include "cpu/quantize/kernels/fitted.h"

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
        if (kind == RULE_FITTED) {
            quantize_fitted_window(job, rule, window, &next, values, entries, column);
            continue;
        }
        for (int64_t k = 0; k < window.columns; k += width, column++) {
            int64_t count = smaller(width, window.columns - k);
            if (!is_one_block(job)) prefetch_share_of(job, &next, count / 2);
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
