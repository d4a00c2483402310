// Plans a weight, and builds it with no output filled.
#include "cuda/common/weight.h"
#include "format/act_order.h"

#include <stdlib.h>

constexpr int THREADS = 256;

struct upload_job {
    int32_t *target;
    int count;
    int32_t values[PARAMETER_INTEGERS];
};

static KERNEL(THREADS, 1) store_integers(PARAMETER upload_job job) {
    for (int i = thread_index(); i < job.count; i += THREADS) job.target[i] = job.values[i];
}

static void upload(queue &work, int32_t *target, const int32_t *values, int64_t count) {
    for (int64_t first = 0; first < count; first += PARAMETER_INTEGERS) {
        upload_job job = {target + first, (int)smaller(PARAMETER_INTEGERS, count - first), {}};
        memcpy(job.values, values + first, job.count * sizeof *values);
        launch(work, store_integers, threads_for(1, THREADS), job);
    }
}

static KERNEL(WARP, 1) do_nothing(PARAMETER int) {}

// A product that is launched early reads its weight while the kernel before it may still run. This
// takes that place, and does not itself begin until the weight is whole.
void nib_cuda_settle_weights(queue &work) { launch(work, do_nothing, threads_for(1, WARP), 0); }

static nib_status take_integers(nib_context *context, int64_t count, int32_t **integers) {
    *integers = (int32_t *)calloc(count, sizeof(int32_t));
    if (*integers) return NIB_OK;
    return FAIL(context, NIB_OUT_OF_MEMORY, "cannot allocate %zu bytes for the act-order",
                count * sizeof(int32_t));
}

// Kernels know only evenly spaced headers, so under act-order the span divides every group but the
// last, and an uneven group repeats its header.
static nib_status measure_groups(nib_context *context, const view *source, int64_t *units,
                                 int64_t *span) {
    int32_t *counts = nullptr;
    TRY(take_integers(context, source->sizes.scale_columns, &counts));
    *units = *span = 0;
    for (int64_t order = 0; order < order_count(source); order++) {
        count_group_inputs(source, order, counts);
        int64_t end = 0;
        for (int64_t group = 0; group < source->sizes.scale_columns; group++) {
            if (counts[group]) *span = common_divisor(*span, end);
            end += divide_up(counts[group], UNIT);
        }
        *units = larger(*units, end);
    }
    free(counts);
    return NIB_OK;
}

// No value of a table is subnormal in f16, or halfway between two 16-bit floats.
static void fill_tables(nib_element element, packed *weight) {
    static const float NF4[] = NF4_VALUES(AS_IS), FP4[] = BNB_FP4_VALUES(AS_IS);
    for (int code = 0; code < 16; code++) {
        uint32_t bits = 0;
        memcpy(&bits, element == NIB_ELEMENT_NF4 ? &NF4[code] : &FP4[code], sizeof bits);
        uint32_t size = bits & F32_MAGNITUDE, rebased = size ? size - ((127 - 15) << 23) : 0;
        const uint32_t halves[] = {(bits >> 16 & 0x8000) | (rebased + 0x1000) >> 13,
                                   (bits + 0x8000) >> 16};
        for (int i = 0; i < 4; i++)
            weight->tables[i / 2][i % 2][code / 4] |= (halves[i / 2] >> i % 2 * 8 & 0xFF)
                                                      << code % 4 * 8;
    }
}

// Everything but the arrays and `reordered`.
static nib_status measure(nib_context *context, const view *source, int64_t rows, nib_dtype dtype,
                          packed *weight) {
    nib_format format = as_packed(source->format, dtype);
    int index = CODEC.index_of(format);
    if (index < 0)
        return FAIL(context, NIB_UNSUPPORTED, "no GPU kernel reads %s; multiply it on the CPU",
                    source->arrays.format);
    int sub_bits =
        format.planes[NIB_PLANE_SUB_SCALES].bits + format.planes[NIB_PLANE_MINIMUMS].bits;
    *weight = {
        .codec = index,
        .bits = format.bits,
        .scale_type = source->scale_type,
        .has_zero_points = format.zero == NIB_ZERO_POINT,
        .has_offsets = format.zero == NIB_ZERO_OFFSET,
        .is_rounded = format.bits != source->format.bits,
        .scale_bytes = (int)source->sizes.scale_bytes,
        .header_bytes = PANEL * (int)(source->sizes.scale_bytes + source->sizes.zero_bytes) +
                        PANEL * groups_per_block(&format) * sub_bits / 8,
        .rows = rows,
        .experts = (int)source->arrays.experts,
        .columns = (int)source->arrays.columns,
        .panels = (int)divide_up(rows, PANEL),
    };
    if (has_table(format.element)) fill_tables(format.element, weight);
    int64_t units = 0, span = format.block_columns / UNIT;
    if (source->arrays.g_idx) {
        weight->orders = (int)order_count(source);
        TRY(measure_groups(context, source, &units, &span));
    } else {
        // A kernel with a fixed span needs the first group whole. Sub-blocks are read by steps.
        int64_t cut = span ? source->column_phase : 0;
        int whole_units = has_sub_blocks(&format) ? STEP_UNITS : (int)larger(CODEC[index].span, 1);
        weight->lead = (int)cut % (whole_units * UNIT);
        weight->phase = (int)(cut - weight->lead) / UNIT;
        units = divide_up(weight->lead + weight->columns, UNIT);
    }
    weight->steps = (int)divide_up(units, STEP_UNITS);
    units = (int64_t)weight->steps * STEP_UNITS;
    weight->span = (int)(span ? span : larger(units, 1));
    // Exact for units below 2^25: even groups of one input make at most 2^24.
    weight->span_shift = 25;
    while (1 << (weight->span_shift - 25) < weight->span) weight->span_shift++;
    weight->span_reciprocal = (uint32_t)divide_up(int64_t{1} << weight->span_shift, weight->span);
    weight->headers = (int)divide_up(weight->phase + units, weight->span);
    return NIB_OK;
}

static void carve(packed &weight, arena &space) {
    int64_t panels = (int64_t)weight.experts * weight.panels, positions = positions_of(weight);
    weight.codes = (uint8_t *)take(&space, panels * positions, PANEL * weight.bits / 8);
    weight.header_data = (uint8_t *)take(&space, panels * weight.headers, weight.header_bytes);
    weight.notes = (output_note *)take(&space, panels * PANEL, sizeof(output_note));
    weight.input_at = (int32_t *)take(&space, weight.orders * positions, sizeof(int32_t));
    weight.group_of =
        (int32_t *)take(&space, (int64_t)weight.orders * weight.headers, sizeof(int32_t));
}

// `bytes` gets the size of `memory`, which may be NULL.
static nib_status lay_out(nib_context *context, const view *source, void *memory,
                          gpu_weight *handle, size_t *bytes) {
    const nib_weight &plan = handle->common;
    packed &weight = handle->arrays;
    TRY(measure(context, source, plan.rows, NIB_BF16, &weight));
    int64_t elements = 0;
    if (!checked_multiply_add(plan.experts * weight.panels * PANEL, positions_of(weight), 0,
                              &elements) ||
        elements > INT64_MAX / 16)
        return FAIL(context, NIB_UNSUPPORTED, "a weight of %lld x %lld x %lld is too large to pack",
                    (long long)plan.experts, (long long)plan.rows, (long long)plan.columns);
    arena space = {(uint8_t *)memory, 0};
    carve(weight, space);
    if (weight.is_rounded) {
        TRY(measure(context, source, plan.rows, NIB_F16, &handle->f16_arrays));
        carve(handle->f16_arrays, space);
    }
    *bytes = space.used;
    return NIB_OK;
}

// `tables` has room for an order's groups, positions and headers. Returns whether an input moved.
static bool upload_order(queue &work, const view *source, const packed &weight, int64_t order,
                         int32_t *tables) {
    int groups = (int)source->sizes.scale_columns, positions = positions_of(weight);
    int32_t *counts = tables, *inputs = tables + groups, *header_groups = inputs + positions;
    memset(inputs, -1, positions * sizeof *inputs);
    memset(header_groups, 0, weight.headers * sizeof *header_groups);
    bool moved = sort_inputs(source, order, counts, inputs);
    for (int position = 0; position < positions; position += UNIT)
        if (inputs[position] >= 0)
            header_groups[position / UNIT / weight.span] =
                expert_g_idx(source, order)[inputs[position]];
    upload(work, weight.input_at + order * positions, inputs, positions);
    upload(work, weight.group_of + order * weight.headers, header_groups, weight.headers);
    return moved;
}

static nib_status build(nib_context *context, const view *source, gpu_weight *handle) {
    packed &weight = handle->arrays;
    size_t bytes = 0;
    TRY(lay_out(context, source, handle->common.memory, handle, &bytes));
    int32_t *tables = nullptr;
    if (weight.orders) {
        TRY(take_integers(context, (int64_t)weight.orders * weight.columns, &handle->g_idx));
        TRY(take_integers(
            context, source->sizes.scale_columns + positions_of(weight) + weight.headers, &tables));
    }
    queue work = open_queue(context);
    fill(work, handle->common.memory, 0xFF, bytes); // which makes every multiplier NaN
    for (int64_t order = 0; order < weight.orders; order++) {
        memcpy(handle->g_idx + order * weight.columns, expert_g_idx(source, order),
               weight.columns * sizeof(int32_t));
        weight.reordered |= upload_order(work, source, weight, order, tables);
    }
    free(tables);
    if (!weight.is_rounded) handle->f16_arrays = weight;
    nib_cuda_settle_weights(work);
    return close_queue(work);
}

nib_status nib_cuda_plan_weight(nib_context *context, const view *source, nib_weight *plan) {
    gpu_weight handle = {*plan};
    return lay_out(context, source, nullptr, &handle, &plan->bytes);
}

nib_status nib_cuda_build_weight(nib_context *context, const view *source, const nib_weight *plan,
                                 nib_weight **built) {
    gpu_weight *handle = (gpu_weight *)calloc(1, sizeof *handle);
    if (!handle) return FAIL(context, NIB_OUT_OF_MEMORY, "cannot allocate a weight's handle");
    handle->common = *plan;
    nib_status status = build(context, source, handle);
    if (status == NIB_OK)
        *built = &handle->common;
    else
        nib_cuda_release_handle(&handle->common);
    return status;
}

bool nib_cuda_has_same_groups(const nib_weight *weight, int64_t expert, const int32_t *g_idx) {
    const gpu_weight *handle = (const gpu_weight *)weight;
    const int32_t *kept = handle->g_idx + order_of(handle->arrays, expert) * weight->columns;
    return memcmp(kept, g_idx, weight->columns * sizeof *kept) == 0;
}

void nib_cuda_release_handle(nib_weight *weight) {
    free(((gpu_weight *)weight)->g_idx);
    free(weight);
}
