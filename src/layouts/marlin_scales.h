// The values of Marlin's scales. Each check reads a stack of rows, and each recoding is of a run
// that has passed its check. A run may be recoded in place.
#ifndef NIB_LAYOUTS_MARLIN_SCALES_H
#define NIB_LAYOUTS_MARLIN_SCALES_H

#include "layouts/grid.h"

// Evenly spaced runs of entries in each expert.
struct runs {
    nib_plane plane;
    int64_t experts, count, length;
};

// As few runs as the strides allow.
static inline struct runs runs_of(nib_plane plane, int64_t experts, int64_t rows, int64_t columns,
                                  int64_t entry_bytes) {
    if (plane.row_bytes == columns * entry_bytes)
        return (struct runs){plane, experts, 1, rows * columns};
    return (struct runs){plane, experts, rows, columns};
}

// Floats are rounded to `to`, and then multiplied by 2^exponent.
struct rescaling {
    nib_dtype from, to;
    int exponent;
};

// Marlin shifts FP8's bits into a wider float without fixing their exponent. The scale does that.
static inline int fp8_exponent(nib_dtype dtype) { return dtype == NIB_F16 ? 8 : 120; }

nib_status nib_check_half_dtype(nib_context *context, nib_dtype dtype);

// Refuses finite values that would not stay so.
nib_status nib_check_rescaling(nib_context *context, const char *name, struct runs runs,
                               struct rescaling rescaling);
void nib_rescale(const nib_context *context, struct rescaling rescaling, void *to, const void *from,
                 int64_t count);

// All experts' scales are lifted by one power of two, so that fewer fall under 2^-6.
nib_status nib_check_nvfp4_encoding(nib_context *context, struct runs runs,
                                    const float *global_scale, nib_dtype dtype, int *lift);
void nib_encode_nvfp4_scales(const nib_context *context, uint8_t *to, const uint8_t *from,
                             int64_t count, int lift);
float nib_encode_global_scale(float global_scale, nib_dtype dtype, int lift);

nib_status nib_check_nvfp4_decoding(nib_context *context, const uint8_t *scales, int64_t count);
void nib_decode_nvfp4_scales(uint8_t *to, const uint8_t *from, int64_t count);
float nib_decode_global_scale(float global_scale, nib_dtype dtype);

#endif
