#include "rewrite/damage.h"

#include "container/mapping.h"
#include "conventions/dtypes.h"
#include "conventions/names.h"
#include "format/format.h"
#include "runtime/numbers.h"

// Attention masks, clipping bounds, and what is added to logits or is a logarithm.
static const char MAY_BE_INFINITE[] = "*mask *masks masked_bias min max *_min *_max min_* max_* "
                                      "*bound *bounds *clip* *limit *threshold *logits_bias "
                                      "*logit_bias *correction_bias *_log";

bool nib_may_be_infinite(const char *name) {
    return is_among(last_part(name, '.'), MAY_BE_INFINITE);
}

// An element is NaN or infinite if its bits under `mask` are at least `least`, and NaN if they are
// also above `infinity`.
static const struct encoding {
    const char *dtypes;
    int bytes;
    uint64_t mask, least, infinity;
} ENCODINGS[] = {
    {"BF16", 2, 0x7FFF, 0x7F80, 0x7F80},
    {"F16", 2, 0x7FFF, 0x7C00, 0x7C00},
    {"F32 C64", 4, 0x7FFFFFFF, 0x7F800000, 0x7F800000},
    {"F8_E4M3", 1, 0x7F, 0x7F, 0x7E},
    {"F8_E8M0", 1, 0xFF, 0xFF, 0xFE},
    {"F8_E5M2", 1, 0x7F, 0x7C, 0x7C},
    {"F64", 8, INT64_MAX, 0x7FFULL << 52, 0x7FFULL << 52},
};

// Each width counts in its own type, a run at a time, which the compiler makes into vectors.
#define COUNT_AS(type)                                                                             \
    for (int64_t first = 0; first < count; first += RUN) {                                         \
        type in_run = 0, element;                                                                  \
        for (int64_t i = first, end = smaller(first + RUN, count); i < end; i++) {                 \
            memcpy(&element, data + i * (int64_t)sizeof element, sizeof element);                  \
            in_run += (type)(element & (type)mask) >= (type)least;                                 \
        }                                                                                          \
        found += (int64_t)in_run;                                                                  \
    }

static int64_t count_from(const uint8_t *data, int64_t count, int bytes, uint64_t mask,
                          uint64_t least) {
    enum { RUN = 240 };
    int64_t found = 0;
    if (bytes == 1) COUNT_AS(uint8_t)
    if (bytes == 2) COUNT_AS(uint16_t)
    if (bytes == 4) COUNT_AS(uint32_t)
    if (bytes == 8) COUNT_AS(uint64_t)
    return found;
}

// NULL for a dtype that has no such values, or is not checked in this way.
static const struct encoding *encoding_of(const char *dtype) {
    for (size_t i = 0; i < COUNT(ENCODINGS); i++)
        if (is_among(dtype, ENCODINGS[i].dtypes)) return &ENCODINGS[i];
    return NULL;
}

// Some conventions store a layer's one-byte floats as integers.
static const char *true_dtype(const nib_tensor *tensor) {
    const nib_layer *layer = tensor->layer;
    if (layer && same(layer->convention, "bitsandbytes")) // whose codes may be typed as floats
        return layer->tensors[NIB_CODES] == tensor ? "U8" : tensor->dtype;
    if (!layer || !is_among(tensor->dtype, "U8 U32")) return tensor->dtype;
    const nib_tensor *codes = layer->tensors[NIB_CODES], *scales = layer->tensors[NIB_SCALES];
    if (codes && same(codes->name, tensor->name) && is_among(layer->format, "*fp8*"))
        return "F8_E4M3";
    if (!scales || !same(scales->name, tensor->name)) return tensor->dtype;
    return is_among(layer->format, "mx*") ? "F8_E8M0" : "F8_E4M3";
}

int64_t nib_count_damage(const nib_tensor *tensor, const void *data, int64_t bytes) {
    const char *dtype = true_dtype(tensor);
    // llama-imatrix stores NaN for each statistic that a layer does not have.
    if (ends_with(tensor->name, ".weight.stats")) return 0;
    if (ends_with(dtype, "FNUZ")) // its only NaN is where negative zero would be
        return count_from(data, bytes, 1, 0xFF, 0x80) - count_from(data, bytes, 1, 0xFF, 0x81);
    const struct encoding *type = encoding_of(dtype);
    if (!type) return 0;
    int64_t count = bytes / type->bytes;
    int64_t found = count_from(data, count, type->bytes, type->mask, type->least);
    if (!found || !nib_may_be_infinite(tensor->name)) return found;
    return count_from(data, count, type->bytes, type->mask, type->infinity + 1);
}

nib_status nib_refuse_damage(nib_context *context, const nib_tensor *tensor, const void *data,
                             int64_t bytes) {
    if (!nib_count_damage(tensor, data, bytes)) return NIB_OK;
    return FAIL_IN(context, tensor->name, NIB_BAD_FILE,
                   "it holds NaN or infinity; nibblas inspect lists all the input's damage");
}

static int64_t count_in_plane(const nib_plane *plane, const char *dtype, int64_t rows,
                              int64_t columns) {
    const struct encoding *type = encoding_of(dtype);
    int64_t found = 0, stride = plane->row_bytes ? plane->row_bytes : columns * type->bytes;
    if (stride == columns * type->bytes) {
        columns *= rows;
        rows = 1;
    }
    for (int64_t row = 0; row < rows; row++)
        found += count_from((const uint8_t *)plane->data + row * stride, columns, type->bytes,
                            type->mask, type->least);
    return found;
}

// In the codes, or else in all the other planes. Codes that take no scale are plain tensors.
static nib_status count_in_planes(nib_context *context, const nib_quantized *quantized,
                                  bool in_codes, int64_t *count) {
    nib_plane_sizes sizes;
    TRY(nib_quantized_sizes(context, quantized, &sizes));
    *count = 0;
    FOR_EACH_ROLE (role) {
        nib_plane plane = nib_quantized_plane(quantized, role);
        nib_plane_extent extent = sizes.planes[role];
        const char *dtype = name_of_entry(extent.entry);
        if (dtype && plane.data && sizes.scale_bytes && in_codes == (role == NIB_PLANE_CODES))
            *count += count_in_plane(&plane, dtype, extent.rows, extent.columns);
    }
    return NIB_OK;
}

nib_status nib_count_bad_codes(nib_context *context, const nib_quantized *quantized,
                               int64_t *count) {
    return count_in_planes(context, quantized, true, count);
}

nib_status nib_count_bad_scales(nib_context *context, const nib_quantized *quantized,
                                int64_t *count) {
    return count_in_planes(context, quantized, false, count);
}
