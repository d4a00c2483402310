// Quantizes a slab of whole rows with statistics of their inputs, a group at a time. A group's grid
// is chosen only once the errors of the groups before it have moved its weights, since a search
// gains most from finding a grid that these very values happen to fit.
#ifndef NIB_CPU_QUANTIZE_KERNELS_CALIBRATED_H
#define NIB_CPU_QUANTIZE_KERNELS_CALIBRATED_H

#include "cpu/quantize/kernels/factor.h"
#include "cpu/quantize/kernels/quantize.h"
#include "runtime/arena.h"

// What a block's sub-blocks need to choose their grids.
struct divided_block {
    struct grid whole;
    struct free_fits fits;
};

// LANES rows of a slab.
struct row_band {
    struct window window;
    vint *values, *entries[NIB_PLANE_ROLES]; // the values become their codes
    struct divided_block *divided;
    const int32_t *maxima;
    vfloat *aims;           // the weights of the group in hand, as errors have moved them
    struct encoder encoder; // of that group
};

struct slab {
    struct rule rule;
    const nib_format *format;
    const struct statistics *statistics;
    int64_t columns, group_width;
    int band_count;
    struct row_band bands[SLAB_BANDS];
    // In the factor's order. The second starts with the first tile of the group in hand.
    struct slab_column *errors, *from_other_groups;
};

static void lay_out_slab(const struct view *target, struct arena *arena, struct slab *slab) {
    const nib_format *format = slab->format = &target->format;
    int64_t columns = slab->columns = target->arrays.columns;
    int64_t width = slab->group_width = group_width(target);
    int64_t divided = has_sub_blocks(format) ? divide_up(columns, format->block_columns) : 0;
    for (struct row_band *band = slab->bands; band < slab->bands + SLAB_BANDS; band++) {
        band->values = take(arena, waiting_vectors(columns), sizeof(vint));
        FOR_EACH_ROLE (role)
            band->entries[role] = take(arena, waiting_entries(target, role, columns), sizeof(vint));
        band->divided = take(arena, divided, sizeof *band->divided);
        band->aims = take(arena, width, sizeof *band->aims);
    }
    slab->errors = take(arena, columns, sizeof *slab->errors);
    slab->from_other_groups = take(arena, width + 2 * TILE_INPUTS, sizeof *slab->errors);
}

static int64_t slab_scratch(const struct view *target) {
    struct arena arena = {0};
    lay_out_slab(target, &arena, &(struct slab){0});
    return (int64_t)arena.used;
}

static nib_range inputs_of_group(const struct slab *slab, int64_t group) {
    int64_t first = group * slab->group_width;
    return (nib_range){first, smaller(first + slab->group_width, slab->columns)};
}

// ---- Grids -----------------------------------------------------------------------------------
//
// As in format/rules.h, the constants that the loops over values would branch on are restated.

INLINE struct block weighted_block(const struct slab *slab, const vfloat *values,
                                   nib_range inputs) {
    const float *importance = slab->statistics->importance + inputs.begin;
    if (!importance) __builtin_unreachable();
    return (struct block){values, inputs.end - inputs.begin, .importance = importance};
}

// A block's own scale must serve all its sub-blocks, so it comes from the weights as they are.
static void choose_divided_grids(const struct slab *slab, const struct row_band *band) {
    const int64_t width = slab->format->block_columns;
    for (int64_t k = 0, column = 0; k < slab->columns; k += width, column++) {
        struct block block = weighted_block(slab, (vfloat *)band->values + k,
                                            (nib_range){k, smaller(k + width, slab->columns)});
        struct divided_block *divided = &band->divided[column];
        UNROLLED_FOR (levels, 3) {
            struct rule rule = slab->rule;
            rule.rounding = NIB_ROUNDING_SEARCH;
            if (!restate_levels(levels, &rule)) continue;
            divided->whole =
                choose_block_grid(&rule, sub_block_shape_of(slab->format), &block, &divided->fits);
        }
        band->entries[NIB_PLANE_SCALES][column] = block.scale;
        band->entries[NIB_PLANE_ZEROS][column] = block.zero;
    }
}

static void choose_group_grid(const struct slab *slab, struct row_band *band, int64_t group,
                              bool has_moved) {
    const nib_range inputs = inputs_of_group(slab, group);
    struct block block = weighted_block(
        slab, has_moved ? band->aims : (vfloat *)band->values + inputs.begin, inputs);
    struct rule rule = slab->rule;
    rule.rounding = NIB_ROUNDING_SEARCH;
    rule.largest = band->maxima ? band->maxima + group : NULL;
    if (!is_fitted(rule.kind)) band->encoder = choose_grid(&rule, &block);
    UNROLLED_FOR (levels, 3) {
        struct rule known = rule;
        if (!restate_levels(levels, &known)) continue;
        if (rule.kind == RULE_FITTED) band->encoder = choose_fitted_grid(&known, &block);
        if (rule.kind != RULE_SUB_BLOCKS) continue;
        const int each = groups_per_block(slab->format);
        const struct divided_block *divided = &band->divided[group / each];
        struct free_fit fit =
            has_moved ? fit_sub_block(&known, &block) : divided->fits.at[group % each];
        struct sub_entries chosen = choose_sub_entries(&known, sub_block_shape_of(slab->format),
                                                       &block, divided->whole, fit);
        block.sub_scales = band->entries[NIB_PLANE_SUB_SCALES];
        block.minimums = band->entries[NIB_PLANE_MINIMUMS];
        band->encoder = keep_sub_entries(&known, &block, (int)group, divided->whole, chosen);
    }
    if (rule.kind == RULE_SUB_BLOCKS) return;
    band->entries[NIB_PLANE_SCALES][group] = block.scale;
    band->entries[NIB_PLANE_ZEROS][group] = block.zero;
}

// ---- Rounding --------------------------------------------------------------------------------

// Gives an input the codes nearest to its weights plus `shifts`. Returns what the codes miss of the
// weights themselves, but nothing for a block that is not finite, which must spoil no other.
INLINE struct slab_column round_input(const struct slab *slab, int64_t input,
                                      struct slab_column shifts) {
    const struct rule *rule = &slab->rule;
    struct slab_column errors = {0};
    for (int b = 0; b < slab->band_count; b++) {
        const struct encoder *encoder = &slab->bands[b].encoder;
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

// The same without rounding. No weight moves to where an f16 scale could not follow it.
INLINE struct slab_column move_input(const struct slab *slab, int64_t input, int64_t in_group,
                                     struct slab_column shifts) {
    struct slab_column errors = {0};
    for (int b = 0; b < slab->band_count; b++) {
        vfloat weight = as_float(slab->bands[b].values[input]), aim = weight + shifts.band[b];
        vint moves = magnitude(aim) < 0x1p14f;
        slab->bands[b].aims[in_group] = pick_float(moves, aim, weight);
        errors.band[b] = pick_float(moves, -shifts.band[b], splat(0));
    }
    return errors;
}

// Adds what the errors at some places give each input of the tile that begins at `first`.
static void add_errors(const struct slab *slab, nib_range places, int64_t first,
                       struct slab_column totals[TILE_INPUTS]) {
    struct slab_column sums[TILE_INPUTS];
    UNROLLED_FOR (i, TILE_INPUTS) {
        UNROLLED_FOR (b, SLAB_BANDS) sums[i].band[b] = totals[i].band[b];
    }
    float *factor = slab->statistics->factor;
    for (int64_t s = (places.end - 1) / SLAB; s >= places.begin / SLAB; s--) {
        const float *factors = factor_slab(factor, SLAB, s) + first * SLAB;
        const float *next = factor_slab(factor, SLAB, larger(s - 2, first / SLAB));
        for (int64_t row = smaller(SLAB, places.end - s * SLAB) - 1;
             row >= larger(places.begin - s * SLAB, 0); row--) {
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
// GPTQ, in the form that needs no inverse. Unless it `rounds`, it only finds the group's aims.
static void feed_back(const struct slab *slab, int64_t group, nib_range places, bool rounds) {
    const int64_t start = places.begin / TILE_INPUTS * TILE_INPUTS;
    for (int64_t first = (places.end - 1) / TILE_INPUTS * TILE_INPUTS; first >= start;
         first -= TILE_INPUTS) {
        struct slab_column sums[TILE_INPUTS];
        memcpy(sums, slab->from_other_groups + first - start, sizeof sums);
        const int64_t end = smaller(first + TILE_INPUTS, places.end);
        add_errors(slab, (nib_range){end, places.end}, first, sums);
        for (int64_t i = end - first - 1; i >= larger(places.begin - first, 0); i--) {
            const float *factors = factor_entry(slab->statistics->factor, SLAB, first + i, first);
            int64_t input = slab->statistics->order[first + i];
            UNROLLED_FOR (b, SLAB_BANDS) sums[i].band[b] /= factors[i * SLAB];
            slab->errors[first + i] =
                rounds ? round_input(slab, input, sums[i])
                       : move_input(slab, input, input - group * slab->group_width, sums[i]);
            for (int64_t j = 0; j < i; j++)
                add_multiple(&sums[j], &slab->errors[first + i], factors[j * SLAB]);
        }
    }
}

static void round_with_feedback(struct slab *slab) {
    for (nib_range places = {.begin = slab->columns}; places.begin > 0;) {
        int64_t group = slab->statistics->order[places.begin - 1] / slab->group_width;
        nib_range inputs = inputs_of_group(slab, group);
        places = (nib_range){places.begin - (inputs.end - inputs.begin), places.begin};
        struct slab_column *sums = slab->from_other_groups;
        for (int64_t first = places.begin / TILE_INPUTS * TILE_INPUTS; first < places.end;
             first += TILE_INPUTS, sums += TILE_INPUTS) {
            memset(sums, 0, TILE_INPUTS * sizeof *sums);
            add_errors(slab, (nib_range){places.end, slab->columns}, first, sums);
        }
        bool has_moved = places.end < slab->columns;
        if (has_moved) feed_back(slab, group, places, false);
        for (int b = 0; b < slab->band_count; b++)
            choose_group_grid(slab, &slab->bands[b], group, has_moved);
        feed_back(slab, group, places, true);
    }
}

static void round_to_nearest(struct slab *slab) {
    for (int64_t group = 0; group * slab->group_width < slab->columns; group++) {
        for (int b = 0; b < slab->band_count; b++)
            choose_group_grid(slab, &slab->bands[b], group, false);
        nib_range inputs = inputs_of_group(slab, group);
        for (int64_t k = inputs.begin; k < inputs.end; k++)
            round_input(slab, k, (struct slab_column){0});
    }
}

static void quantize_slab(const struct quantize_job *job, const struct statistics *statistics,
                          int64_t expert, int64_t first_row, void *scratch) {
    const struct view *target = job->target;
    int64_t rows = smaller(SLAB, target->arrays.rows - first_row);
    struct slab slab = {rule_for(target, job->weights->dtype, NIB_ROUNDING_SEARCH),
                        .statistics = statistics, .band_count = (int)divide_up(rows, LANES)};
    slab.rule.global = global_scale(target, expert);
    lay_out_slab(target, &(struct arena){.memory = scratch}, &slab);
    for (int64_t b = 0, row = first_row; b < slab.band_count; b++, row += LANES) {
        struct row_band *band = &slab.bands[b];
        band->window =
            (struct window){expert, row, smaller(LANES, first_row + rows - row), 0, slab.columns};
        band->maxima = maxima_of(job, expert, row);
        struct next_rows next = rows_after(job, expert, row);
        load_window(job, band->window, &next, band->values);
        if (has_sub_blocks(slab.format)) choose_divided_grids(&slab, band);
    }
    if (statistics->factor)
        round_with_feedback(&slab);
    else
        round_to_nearest(&slab);
    for (const struct row_band *band = slab.bands; band < slab.bands + slab.band_count; band++) {
        store_codes(target, band->window, band->values, band->entries[NIB_PLANE_HIGH_BITS]);
        store_block_planes(target, band->window, band->entries);
    }
}

#endif
