#include "model/scales.h"

#include "conventions/part.h"
#include "model/queries.h"
#include "ops/arrays.h"

enum { RUN = 256, MOST_SCANNED = 1 << 20 };

// Beside a weight of 2^-8, the spacing of f16's least numbers, 2^-24, loses nothing. A layer of far
// smaller weights keeps its own scales. Its first weights decide, so that all its pieces agree.
static bool suits_f16(const nib_context *context, const nib_layer *layer) {
    static const int32_t LEAST_BITS = (127 - 8) << 23;
    const nib_tensor *tensor = layer->tensors[NIB_CODES];
    int64_t count = smaller(tensor->elements, MOST_SCANNED);
    for (int64_t first = 0; first < count; first += RUN)
        if (nib_largest_bits(context, (const char *)tensor->data + first * tensor->bits / 8,
                             float_dtype(layer), smaller(RUN, count - first), false) >= LEAST_BITS)
            return true;
    return false;
}

// Converts up to RUN scales, in place if need be.
static void convert_run(const nib_context *context, void *to, nib_dtype to_dtype, const void *from,
                        nib_dtype from_dtype, int64_t count) {
    float values[RUN];
    nib_convert_floats(context, values, NIB_F32, from, from_dtype, count);
    nib_convert_floats(context, to, to_dtype, values, NIB_F32, count);
}

// Quantizes with f16 scales, and widens them to the planes' own dtype.
static nib_status quantize_in_halves(nib_context *context, const nib_matrix *weights,
                                     nib_quantized halves, int64_t scales,
                                     const nib_quantize_options *options) {
    nib_dtype dtype = halves.scale_dtype;
    uint8_t *data = halves.scales.data;
    halves.scale_dtype = NIB_F16;
    TRY(nib_quantize(context, weights, &halves, options));
    for (int64_t end = scales; end > 0; end -= RUN) {
        int64_t first = larger(end - RUN, 0);
        convert_run(context, data + first * dtype_bytes(dtype), dtype, data + first * 2, NIB_F16,
                    end - first);
    }
    return NIB_OK;
}

struct requantizing {
    nib_context *context;
    nib_matrix weights;
    const nib_quantized *quantized;
    const nib_quantize_options *options;
    nib_format format;
    nib_plane_sizes sizes;
};

// A group that is too large for f16 gets its own scale back.
static nib_status redo_group(const struct requantizing *job, int64_t group) {
    const nib_quantized *all = job->quantized;
    int64_t row = group / job->sizes.scale_columns;
    int64_t width = job->format.block_columns ? job->format.block_columns : all->columns;
    int64_t column = group % job->sizes.scale_columns * width;
    nib_matrix weights = {matrix_at(&job->weights, row, column), job->weights.dtype, 1,
                          smaller(width, all->columns - column), 0};
    nib_quantized one = {all->format, 1, weights.columns, .scale_dtype = all->scale_dtype};
    FOR_EACH_ROLE (role) {
        nib_plane_extent extent = job->sizes.planes[role];
        if (!extent.entry) continue;
        int64_t entry = is_block_plane(&job->format, role) ? column / width : column;
        uint8_t *data = nib_quantized_plane(all, role).data;
        data += row * extent.row_bytes + entry * extent.entry_bits / 8;
        nib_quantized_set_plane(&one, role, (nib_plane){.data = data});
    }
    nib_status status = quantize_in_halves(job->context, &weights, one, 1, job->options);
    return status == NIB_UNSUPPORTED ? nib_quantize(job->context, &weights, &one, job->options)
                                     : status;
}

// f16 holds a bf16 scale unless it is very small, and then bf16 holds the f16 one.
static nib_status redo_groups(const struct requantizing *job, int64_t scales) {
    nib_dtype dtype = job->quantized->scale_dtype;
    for (int64_t first = 0; first < scales; first += RUN) {
        uint16_t own[RUN] = {0}, kept[RUN] = {0};
        int64_t count = smaller(RUN, scales - first);
        if (dtype == NIB_BF16) {
            memcpy(own, (uint8_t *)job->quantized->scales.data + first * 2, (size_t)count * 2);
            convert_run(job->context, kept, NIB_F16, own, dtype, count);
            convert_run(job->context, kept, dtype, kept, NIB_F16, count);
            if (memcmp(own, kept, sizeof own) == 0) continue;
        }
        for (int64_t i = 0; i < count; i++)
            if (dtype == NIB_F32 || own[i] != kept[i]) TRY(redo_group(job, first + i));
    }
    return NIB_OK;
}

nib_status nib_quantize_portably(nib_context *context, const nib_layer *layer,
                                 const nib_matrix *weights, const nib_quantized *quantized,
                                 const nib_quantize_options *options) {
    struct requantizing job = {context, .quantized = quantized, .options = options};
    TRY(nib_quantized_sizes(context, quantized, &job.sizes));
    TRY(nib_format_describe(context, quantized->format, &job.format));
    if (!is_integer(job.format.element) || !has_plain_planes(&job.format) ||
        job.format.zero == NIB_ZERO_OFFSET || quantized->scale_dtype == NIB_F16 ||
        !suits_f16(context, layer))
        return nib_quantize(context, weights, quantized, options);

    int64_t scales = quantized->rows * job.sizes.scale_columns;
    nib_status status = quantized->scale_dtype == NIB_F32
                            ? quantize_in_halves(context, weights, *quantized, scales, options)
                            : NIB_UNSUPPORTED;
    if (status != NIB_UNSUPPORTED) return status;
    TRY(nib_quantize(context, weights, quantized, options));
    job.weights = *weights;
    if (!job.weights.stride) job.weights.stride = weights->columns;
    return redo_groups(&job, scales);
}
