// Quantizes a slab of whole rows with statistics of their inputs. Every grid is chosen first, by
// weighted error, so that the inputs can then be rounded in any order while groups stay in place.
#ifndef NIB_CPU_QUANTIZE_KERNELS_CALIBRATED_H
#define NIB_CPU_QUANTIZE_KERNELS_CALIBRATED_H

#include "cpu/quantize/kernels/factor.h"
#include "cpu/quantize/kernels/quantize.h"
#include "runtime/arena.h"

// LANES rows of a slab.
struct row_band {
    struct window window;
    vint *values, *entries[NIB_PLANE_ROLES]; // the values become their codes
    struct encoder *encoders;                // one for each group
};

struct slab {
    struct rule rule;
    int64_t group_width;
    int band_count;
    struct row_band bands[SLAB_BANDS];
    struct slab_column *errors; // in the factor's order
};

static void lay_out_slab(const struct view *target, struct arena *arena, struct slab *slab) {
    int64_t columns = target->arrays.columns, width = group_columns(&target->format);
    slab->group_width = width ? width : columns;
    for (struct row_band *band = slab->bands; band < slab->bands + SLAB_BANDS; band++) {
        band->values = take(arena, waiting_vectors(columns), sizeof(vint));
        FOR_EACH_ROLE (role)
            band->entries[role] = take(arena, waiting_entries(target, role, columns), sizeof(vint));
        band->encoders = take(arena, divide_up(columns, slab->group_width), sizeof(struct encoder));
    }
    slab->errors = take(arena, round_up(columns, SLAB), sizeof *slab->errors);
}

static int64_t slab_scratch(const struct view *target) {
    struct arena arena = {0};
    lay_out_slab(target, &arena, &(struct slab){0});
    return (int64_t)arena.used;
}

// ---- Grids -----------------------------------------------------------------------------------

// Sets the encoder of each of a block's groups. As in format/rules.h, the constants that the loops
// over values would branch on are restated.
static void choose_weighted_grids(struct rule rule, const nib_format *format, struct block *given,
                                  struct encoder *encoders) {
    struct block block = *given;
    if (!block.importance) __builtin_unreachable();
    rule.rounding = NIB_ROUNDING_SEARCH;
    if (!is_fitted(rule.kind)) *encoders = choose_grid(&rule, &block);
    UNROLLED_FOR (levels, 3) {
        struct rule known = rule;
        if (!restate_levels(levels, &known)) continue;
        if (rule.kind == RULE_FITTED) *encoders = choose_fitted_grid(&known, &block);
        if (rule.kind != RULE_SUB_BLOCKS) continue;
        struct sub_block_shape shape = sub_block_shape_of(format);
        struct free_fits fits;
        struct grid whole = choose_block_grid(&known, shape, &block, &fits);
        for (int i = 0; (int64_t)i * shape.width < block.count; i++)
            encoders[i] = choose_sub_block_grid(&known, shape, &block, i, whole, &fits);
    }
    *given = block;
}

static void begin_band(const struct quantize_job *job, struct rule rule, const float *importance,
                       const struct row_band *band) {
    const nib_format *format = &job->target->format;
    struct window window = band->window;
    struct next_rows next = rows_after(job, window.expert, window.first_row);
    load_window(job, window, &next, band->values);
    const int32_t *maxima = maxima_of(job, window.expert, window.first_row);
    int64_t width = format->block_columns ? format->block_columns : window.columns;
    for (int64_t k = 0, column = 0; k < window.columns; k += width, column++) {
        int64_t group = column * groups_per_block(format);
        struct block block = {.values = (vfloat *)band->values + k,
                              .count = smaller(width, window.columns - k),
                              .sub_scales = band->entries[NIB_PLANE_SUB_SCALES] + group,
                              .minimums = band->entries[NIB_PLANE_MINIMUMS] + group,
                              .importance = importance + k};
        rule.largest = maxima ? maxima + column : NULL;
        choose_weighted_grids(rule, format, &block, band->encoders + group);
        band->entries[NIB_PLANE_SCALES][column] = block.scale;
        band->entries[NIB_PLANE_ZEROS][column] = block.zero;
    }
}

// ---- Rounding --------------------------------------------------------------------------------

// Gives an input the codes nearest to its weights plus `shifts`. Returns what the codes miss of the
// weights themselves, but nothing for a block that is not finite, which must spoil no other.
INLINE struct slab_column round_input(const struct slab *slab, int64_t input,
                                      struct slab_column shifts) {
    const struct rule *rule = &slab->rule;
    struct slab_column errors = {0};
    int64_t group = (uint32_t)input / (uint32_t)slab->group_width;
    for (int b = 0; b < slab->band_count; b++) {
        const struct encoder *encoder = &slab->bands[b].encoders[group];
        vint *place = &slab->bands[b].values[input];
        vfloat weight = as_float(*place), aim = weight + shifts.band[b];
        // A grid's largest values may be infinite, if they lie past all of its weights.
        *place = encode_value(rule, encoder, pick_float(magnitude(aim) < 0x1p127f, aim, weight));
        vfloat value =
            decode_value(element_of(rule->element).entry, has_offset(rule), *place, encoder->grid);
        vfloat error = weight - value * rule->global;
        errors.band[b] = pick_float(is_finite(error), error, splat(0));
    }
    return errors;
}

// What the errors of all inputs past a tile add to each of the tile's.
static void sum_errors(const struct slab *slab, const struct statistics *statistics, int64_t first,
                       int64_t slabs, struct slab_column totals[TILE_INPUTS]) {
    struct slab_column sums[TILE_INPUTS];
    UNROLLED_FOR (i, TILE_INPUTS) {
        UNROLLED_FOR (b, SLAB_BANDS) sums[i].band[b] = splat(0);
    }
    for (int64_t s = slabs - 1; s >= first / SLAB; s--) {
        const float *factors = factor_slab(statistics->factor, SLAB, s) + first * SLAB;
        const float *next = factor_slab(statistics->factor, SLAB, larger(s - 2, first / SLAB));
        for (int64_t row = SLAB - 1; row >= larger(first + TILE_INPUTS - s * SLAB, 0); row--) {
            __builtin_prefetch(next + first * SLAB + row * TILE_INPUTS);
            add_to_tile(sums, &slab->errors[s * SLAB + row], factors + row, SLAB);
        }
    }
    UNROLLED_FOR (i, TILE_INPUTS) {
        UNROLLED_FOR (b, SLAB_BANDS) totals[i].band[b] = sums[i].band[b];
    }
}

// With moments C C', the error of an output is the sum over j of (sum over i >= j of e[i] C[i][j])
// squared. So the inputs go from the last, and each is rounded to keep its own term least. This is
// GPTQ, in the form that needs no inverse.
static void round_with_feedback(const struct slab *slab, const struct statistics *statistics,
                                int64_t columns) {
    int64_t slabs = divide_up(columns, SLAB);
    memset(slab->errors + columns, 0, (size_t)(slabs * SLAB - columns) * sizeof *slab->errors);
    for (int64_t first = (columns - 1) / TILE_INPUTS * TILE_INPUTS; first >= 0;
         first -= TILE_INPUTS) {
        struct slab_column sums[TILE_INPUTS];
        sum_errors(slab, statistics, first, slabs, sums);
        for (int64_t i = smaller(TILE_INPUTS, columns - first) - 1; i >= 0; i--) {
            const float *factors = factor_entry(statistics->factor, SLAB, first + i, first);
            UNROLLED_FOR (b, SLAB_BANDS) sums[i].band[b] /= factors[i * SLAB];
            slab->errors[first + i] = round_input(slab, statistics->order[first + i], sums[i]);
            for (int64_t j = 0; j < i; j++)
                add_multiple(&sums[j], &slab->errors[first + i], factors[j * SLAB]);
        }
    }
}

static void quantize_slab(const struct quantize_job *job, const struct statistics *statistics,
                          int64_t expert, int64_t first_row, void *scratch) {
    const struct view *target = job->target;
    int64_t rows = smaller(SLAB, target->arrays.rows - first_row), columns = target->arrays.columns;
    struct slab slab = {rule_for(target, job->weights->dtype, NIB_ROUNDING_SEARCH),
                        .band_count = (int)divide_up(rows, LANES)};
    slab.rule.global = global_scale(target, expert);
    lay_out_slab(target, &(struct arena){.memory = scratch}, &slab);
    for (int64_t b = 0, row = 0; b < slab.band_count; b++, row += LANES) {
        slab.bands[b].window =
            (struct window){expert, first_row + row, smaller(LANES, rows - row), 0, columns};
        begin_band(job, slab.rule, statistics->importance, &slab.bands[b]);
    }
    if (statistics->factor)
        round_with_feedback(&slab, statistics, columns);
    else
        for (int64_t k = 0; k < columns; k++) round_input(&slab, k, (struct slab_column){0});
    for (const struct row_band *band = slab.bands; band < slab.bands + slab.band_count; band++) {
        store_codes(target, band->window, band->values, band->entries[NIB_PLANE_HIGH_BITS]);
        store_block_planes(target, band->window, band->entries);
    }
}

#endif
