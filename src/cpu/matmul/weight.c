#include "cpu/matmul/weight.h"

#include "cpu/cpu.h"
#include "cpu/matmul/margins.h"
#include "format/act_order.h"
#include "runtime/arena.h"
#include "runtime/parallel.h"
#include "runtime/system.h"

#include <math.h>
#include <string.h>

// Integer activations share a scale over a segment, so a longer one is faster and less exact.
// Only `fast` may leave the choice to the tier, since it decides the bits.
static int64_t most_segment_units(const struct cpu_weight *weight, nib_precision precision) {
    if (!has_integer_values(weight->common.format.element)) return MOST_SEGMENT_UNITS;
    // Longer sums of 5 and 6 bits would pass the 16 bits that AVX2 has for them.
    int bits = weight->common.format.bits;
    if (!weight->sub_block_units && (bits == 5 || bits == 6)) return bits == 5 ? 2 : 1;
    // In a short row, too few segments average out the one that holds its largest value. A row
    // must be longer still if its activations give up some of their range.
    if (weight->sub_block_units && weight->common.columns < 256) return MOST_SUB_BLOCK_UNITS;
    int64_t short_row = 512 << (LARGEST_DIGIT - weight->byte_limit) / 3;
    if (precision == NIB_ACCURATE || weight->common.columns < short_row) return 4;
    return weight->sub_block_units ? MOST_SEGMENT_UNITS : weight->tier->fast_segment_units;
}

// Groups are padded to a multiple of this many inputs.
static int64_t grain_of(const nib_format *format) {
    return has_sub_blocks(format) ? group_columns(format) : UNIT;
}

// Without a g_idx, padding in front keeps the units aligned with the source's bytes and groups.
static int64_t lead_of(const struct view *source) {
    return source->arrays.g_idx ? 0 : source->column_phase % grain_of(&source->format);
}

static void count_positions(const struct view *source, int64_t expert, int32_t *counts) {
    if (source->arrays.g_idx) {
        count_group_inputs(source, expert, counts);
        return;
    }
    int64_t left = lead_of(source) + source->arrays.columns, width = source->format.block_columns;
    for (int64_t group = 0; group < source->sizes.scale_columns; left -= counts[group++]) {
        int64_t skipped = group == 0 && width ? source->column_phase % width - lead_of(source) : 0;
        counts[group] = (int32_t)(width ? smaller(left, width - skipped) : left);
    }
}

// Cuts the groups into segments, and returns the bytes of a panel. It only counts them if the
// layout has no arrays yet.
static int64_t lay_out_groups(const struct cpu_weight *weight, nib_precision precision,
                              const struct view *source, const int32_t *counts,
                              struct layout *layout) {
    int64_t width = panel_width(weight->tier), bytes = 0;
    int64_t most = most_segment_units(weight, precision);
    layout->segment_count = layout->units = layout->longest = 0;
    for (int64_t group = 0; group < source->sizes.scale_columns; group++) {
        if (!counts[group]) continue;
        int64_t first = layout->units, header = bytes;
        int64_t end = first + round_up(counts[group], grain_of(&source->format)) / UNIT;
        bytes += width * (weight->scale_bytes + weight->zero_bytes);
        if (weight->sub_block_units)
            bytes += width * 4 * entry_words(sub_blocks_of(source->format.element));

        for (; layout->units < end; layout->segment_count++) {
            int64_t units = smaller(most, end - layout->units);
            if (layout->segments) {
                layout->segments[layout->segment_count] = (struct segment){
                    (uint32_t)bytes, (uint32_t)header, (uint32_t)layout->units, (uint32_t)group,
                    weight->sub_block_units ? (uint32_t)sub_blocks_in(weight, layout->units - first)
                                            : 0};
                for (int64_t unit = layout->units; unit < layout->units + units; unit++)
                    layout->segment_of_unit[unit] = (uint32_t)layout->segment_count;
            }
            layout->longest = larger(layout->longest, units);
            layout->units += units;
            bytes += units * width * UNIT * weight->common.format.bits / 8;
        }
    }
    if (layout->segments)
        layout->segments[layout->segment_count] =
            (struct segment){(uint32_t)bytes, (uint32_t)bytes, (uint32_t)layout->units, 0, 0};
    return bytes;
}

// Leaves the layouts without these tables if the inputs are in order already.
static void order_inputs(const struct view *source, int64_t expert, int32_t *counts,
                         struct layout layouts[PRECISIONS]) {
    int32_t columns = (int32_t)source->arrays.columns, *input_at = layouts->input_at;
    int32_t positions = (int32_t)layouts->units * UNIT;
    for (int32_t position = 0; position < positions; position++) input_at[position] = columns;
    if (!sort_inputs(source, expert, counts, input_at) && source->column_phase == 0) {
        for (int precision = 0; precision < PRECISIONS; precision++)
            layouts[precision].input_at = layouts[precision].position_of = NULL;
        return;
    }
    for (int32_t position = 0; position < positions; position++)
        if (input_at[position] < columns) layouts->position_of[input_at[position]] = position;
}

// Carves everything but the panels, whose size needs an overflow check.
static struct cpu_weight *carve_weight(const struct cpu_weight *plan, struct arena *arena) {
    struct cpu_weight *weight = take(arena, 1, sizeof *weight);
    struct layout *layouts = take(arena, plan->layout_count * PRECISIONS, sizeof *layouts);
    for (int64_t i = 0; i < plan->layout_count; i++) {
        struct layout layout = {0};
        if (plan->common.has_g_idx) {
            layout.input_at = take(arena, plan->most_units * UNIT, sizeof *layout.input_at);
            layout.position_of = take(arena, plan->common.columns, sizeof *layout.position_of);
        }
        for (int precision = 0; precision < PRECISIONS; precision++) {
            layout.segments = take(arena, plan->most_segments + 1, sizeof *layout.segments);
            layout.segment_of_unit = take(arena, plan->most_units, sizeof *layout.segment_of_unit);
            if (layouts) layouts[i * PRECISIONS + precision] = layout;
        }
    }
    int64_t outputs = plan->common.experts * plan->panels * panel_width(plan->tier);
    float *multipliers = take(arena, outputs, sizeof *multipliers);
    float *margins = take(arena, plan->common.experts * margin_count(plan), sizeof *margins);
    bool *has_weak_columns = take(arena, plan->common.experts, sizeof *has_weak_columns);
    if (!weight) return NULL;
    memset(has_weak_columns, 0, (size_t)plan->common.experts * sizeof *has_weak_columns);
    for (int64_t n = 0; n < outputs; n++) multipliers[n] = NAN;
    *weight = *plan;
    weight->layouts = layouts;
    weight->least = 0x1p-17f; // E4M3's, as kernels decode it; bf16 codes may lower it
    weight->multipliers = multipliers;
    weight->margins = margins;
    weight->has_weak_columns = has_weak_columns;
    weight->data = arena->memory + arena->used;
    return weight;
}

static bool has_known_sub_blocks(const nib_format *format) {
    struct sub_blocks kind = sub_blocks_of(format->element);
    nib_plane_format sub_scales = format->planes[NIB_PLANE_SUB_SCALES];
    return format->scale == NIB_SCALE_F16 &&
           format->block_columns == (int64_t)DIVIDED_BLOCK_UNITS * UNIT &&
           sub_scales.block_columns == (int64_t)kind.units * UNIT &&
           sub_scales.bits == kind.entry_bits &&
           (sub_scales.entry == NIB_ENTRY_UNSIGNED) == kind.has_minimums &&
           format->planes[NIB_PLANE_MINIMUMS].bits == (kind.has_minimums ? kind.entry_bits : 0);
}

static bool has_kernels(const struct tier *tier, const nib_format *format) {
    if (has_sub_blocks(format) && !has_known_sub_blocks(format)) return false;
    return tier
        ->multiply[source_of(format, false)][tier->form_for(format->element, NIB_ACCURATE, 1)][0];
}

nib_status nib_cpu_plan_panels(nib_context *context, const struct view *source,
                               struct cpu_weight *plan) {
    plan->tier = context->tier;
    if (!has_kernels(plan->tier, &source->format))
        return FAIL(context, NIB_UNSUPPORTED, "no CPU kernel reads %s", source->arrays.format);
    plan->scale_bytes = source->sizes.scale_bytes;
    plan->zero_bytes = source->sizes.zero_bytes;
    plan->sub_block_units = has_sub_blocks(&source->format) ? grain_of(&source->format) / UNIT : 0;
    plan->byte_limit =
        plan->tier->byte_limit ? plan->tier->byte_limit(&source->format) : LARGEST_DIGIT;
    plan->panels = divide_up(plan->common.rows, panel_width(context->tier));
    plan->layout_count = order_count(source);

    int64_t groups = source->sizes.scale_columns;
    TRY(nib_reserve_scratch(context, (size_t)groups * sizeof(int32_t)));
    for (int64_t expert = 0; expert < plan->layout_count; expert++) {
        struct layout layout = {0};
        count_positions(source, expert, context->scratch);
        int64_t bytes = lay_out_groups(plan, NIB_ACCURATE, source, context->scratch, &layout);
        plan->panel_bytes = larger(plan->panel_bytes, round_up(bytes, CACHE_LINE));
        plan->most_units = larger(plan->most_units, layout.units);
        plan->most_segments = larger(plan->most_segments, layout.segment_count);
    }

    struct arena arena = {0};
    carve_weight(plan, &arena);
    int64_t bytes = 0;
    if (plan->panel_bytes > UINT32_MAX ||
        !checked_multiply_add(plan->common.experts * plan->panels, plan->panel_bytes,
                              (int64_t)arena.used, &bytes))
        return FAIL(context, NIB_UNSUPPORTED,
                    "a weight of %lld x %lld x %lld in %lld groups is too large to pack",
                    (long long)plan->common.experts, (long long)plan->common.rows,
                    (long long)plan->common.columns, (long long)groups);
    plan->common.bytes = (size_t)bytes;
    return NIB_OK;
}

nib_status nib_cpu_plan_weight(nib_context *context, const struct view *source,
                               nib_weight *common) {
    struct cpu_weight plan = {.common = *common};
    TRY(nib_cpu_plan_panels(context, source, &plan));
    common->bytes = plan.common.bytes;
    return NIB_OK;
}

struct placement {
    uint8_t *data;
    int64_t bytes;
    int workers;
};

static void touch_share(void *argument, int worker) {
    enum { PAGE = 4096 };
    const struct placement *place = argument;
    int64_t each = place->bytes / place->workers;
    for (int64_t at = worker * each; at < (worker + 1) * each; at += PAGE) place->data[at] = 0;
}

// A page lies in the memory node of the thread that first writes it. Packing may come in any
// pieces, so each thread first touches the share of the panels that it will read in a product. With
// one node, that extra pass would only slow packing.
static void place_panels(const nib_context *context, const struct cpu_weight *weight) {
    enum { LEAST_PLACED = 4 << 20 }; // two huge pages
    int64_t bytes = weight->common.experts * weight->panels * weight->panel_bytes;
    if (bytes < LEAST_PLACED || !nib_system_has_nodes()) return;
    int workers = nib_workers_for(context, bytes, LEAST_ELEMENTS);
    nib_run_workers(context, workers, touch_share,
                    &(struct placement){weight->data, bytes, workers});
}

nib_status nib_cpu_build_weight(nib_context *context, const struct view *source,
                                const nib_weight *common, nib_weight **built) {
    struct cpu_weight plan = {.common = *common};
    TRY(nib_cpu_plan_panels(context, source, &plan));
    plan.common.bytes = common->bytes; // with the caller's allowance for alignment
    struct cpu_weight *weight = carve_weight(&plan, &(struct arena){.memory = common->memory});
    for (int64_t expert = 0; expert < weight->layout_count; expert++) {
        struct layout *layouts = weight->layouts + expert * PRECISIONS;
        count_positions(source, expert, context->scratch);
        for (int precision = 0; precision < PRECISIONS; precision++) {
            layouts[precision].lead = lead_of(source);
            lay_out_groups(weight, (nib_precision)precision, source, context->scratch,
                           &layouts[precision]);
        }
        if (weight->tier->join_segments) weight->tier->join_segments(weight, &layouts[NIB_FAST]);
        if (weight->common.has_g_idx) order_inputs(source, expert, context->scratch, layouts);
    }
    place_panels(context, weight);
    *built = &weight->common;
    return NIB_OK;
}

// The handle holds no panels. Its sizes are those that scratch must have for any section.
nib_weight *nib_cpu_join_sections(const nib_weight *plan) {
    struct cpu_weight *joined = plan->memory;
    *joined = *cpu_weight_of(plan->sections[0]);
    joined->common = *plan;
    for (size_t i = 1; i < plan->section_count; i++) {
        const struct cpu_weight *section = cpu_weight_of(plan->sections[i]);
        joined->most_units = larger(joined->most_units, section->most_units);
        joined->most_segments = larger(joined->most_segments, section->most_segments);
    }
    return &joined->common;
}

bool nib_cpu_has_same_groups(const nib_weight *common, int64_t expert, const int32_t *g_idx) {
    const struct cpu_weight *weight = cpu_weight_of(common);
    const struct layout *layout = layout_of(weight, expert, NIB_FAST);
    for (int64_t k = 0; k < weight->common.columns; k++)
        if (group_of_input(layout, k) != g_idx[k]) return false;
    return true;
}
