#include "layouts/marlin_scales.h"

#include "ops/arrays.h"
#include "runtime/parallel.h"

#include <math.h>

// An E4M3 byte rises by BINADE for each doubling. Marlin's encoding is the same, but higher.
enum { BINADE = 8, E4M3_LARGEST = 0x7E, MARLIN_EXCESS = 120 };

static const char *dtype_name(nib_dtype dtype) { return dtype == NIB_F16 ? "f16" : "bf16"; }

nib_status nib_check_half_dtype(nib_context *context, nib_dtype dtype) {
    REQUIRE(context, dtype == NIB_F16 || dtype == NIB_BF16,
            "dtype is %d; Marlin takes NIB_F16 or NIB_BF16", (int)dtype);
    return NIB_OK;
}

// ---- Floats ----------------------------------------------------------------------------------

struct rescale_job {
    const nib_context *context;
    struct rescaling rescaling;
    uint8_t *to;
    const uint8_t *from;
    int64_t count;
};

static void rescale(void *argument, int worker) {
    (void)worker;
    enum { CHUNK = 1024 };
    const struct rescale_job *job = argument;
    nib_dtype from = job->rescaling.from, to = job->rescaling.to;
    float values[CHUNK], factor = ldexpf(1, job->rescaling.exponent);
    if (from == to)
        memmove(job->to, job->from, (size_t)job->count * 2);
    else
        nib_convert_floats(job->context, job->to, to, job->from, from, job->count);
    for (int64_t first = 0; job->rescaling.exponent && first < job->count; first += CHUNK) {
        int64_t count = smaller(CHUNK, job->count - first);
        nib_convert_floats(job->context, values, NIB_F32, job->to + 2 * first, to, count);
        for (int64_t i = 0; i < count; i++) values[i] *= factor;
        nib_convert_floats(job->context, job->to + 2 * first, to, values, NIB_F32, count);
    }
}

void nib_rescale(const nib_context *context, struct rescaling rescaling, void *to, const void *from,
                 int64_t count) {
    nib_run_workers(context, 1, rescale,
                    &(struct rescale_job){context, rescaling, to, from, count});
}

nib_status nib_check_rescaling(nib_context *context, const char *name, struct runs runs,
                               struct rescaling rescaling) {
    if (rescaling.from == rescaling.to && rescaling.exponent <= 0) return NIB_OK;
    int32_t bits = 0;
    for (int64_t i = 0; i < runs.experts * runs.count; i++)
        bits = (int32_t)larger(
            bits, nib_largest_bits(context, plane_row(&runs.plane, i / runs.count, i % runs.count),
                                   rescaling.from, runs.length, true));
    float largest = 0, result = 0;
    uint16_t half = 0;
    memcpy(&largest, &bits, sizeof largest);
    rescaling.from = NIB_F32;
    nib_rescale(context, rescaling, &half, &largest, 1);
    nib_convert_floats(context, &result, NIB_F32, &half, rescaling.to, 1);
    if (isfinite(result)) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED, "%s holds %g, which overflows Marlin's %s%s", name,
                (double)largest, dtype_name(rescaling.to),
                rescaling.exponent ? ": FP8 scales must be under 256" : "");
}

static nib_status check_scales(nib_context *context, const nib_grid *given, int64_t entry_bytes,
                               nib_dtype dtype, struct runs *runs) {
    REQUIRE_CONTEXT(context);
    TRY(check_on_host(context, "recoding scales"));
    TRY(nib_check_half_dtype(context, dtype));
    nib_grid scales;
    TRY(nib_check_grid(context, "scales", given, entry_bytes, &scales));
    REQUIRE_POINTER(context, scales.data);
    int64_t length = scales.rows * scales.columns;
    *runs = (struct runs){{scales.data, 0, length * entry_bytes}, scales.experts, 1, length};
    return NIB_OK;
}

static nib_status recode_fp8(nib_context *context, const nib_grid *scales, nib_dtype dtype,
                             int sign) {
    struct runs runs;
    TRY(check_scales(context, scales, 2, dtype, &runs));
    struct rescaling rescaling = {dtype, dtype, sign * fp8_exponent(dtype)};
    TRY(nib_check_rescaling(context, "scales", runs, rescaling));
    nib_rescale(context, rescaling, scales->data, scales->data, runs.experts * runs.length);
    return NIB_OK;
}

nib_status nib_marlin_encode_fp8_scales(nib_context *context, const nib_grid *scales,
                                        nib_dtype dtype) {
    return recode_fp8(context, scales, dtype, 1);
}

nib_status nib_marlin_decode_fp8_scales(nib_context *context, const nib_grid *scales,
                                        nib_dtype dtype) {
    return recode_fp8(context, scales, dtype, -1);
}

// ---- NVFP4 -----------------------------------------------------------------------------------

// The byte that a scale would have if E4M3 had no subnormals, and so went below 0.
static int8_t normalized(uint8_t byte) {
    int8_t twice = (int8_t)(2 * byte - BINADE), four_times = (int8_t)(2 * twice);
    if (byte >= 8) return (int8_t)byte;
    return (int8_t)(byte >= 4 ? twice : byte >= 2 ? four_times : -2 * BINADE);
}

static int global_exponent(nib_dtype dtype) { return dtype == NIB_F16 ? 7 : 119; }

float nib_encode_global_scale(float global_scale, nib_dtype dtype, int lift) {
    return ldexpf(global_scale, global_exponent(dtype) - lift);
}

float nib_decode_global_scale(float global_scale, nib_dtype dtype) {
    return ldexpf(global_scale, -global_exponent(dtype));
}

nib_status nib_check_nvfp4_encoding(nib_context *context, struct runs runs,
                                    const float *global_scale, nib_dtype dtype, int *lift) {
    int64_t largest = 0;
    for (int64_t i = 0; i < runs.experts * runs.count; i++)
        largest =
            larger(largest,
                   nib_largest_byte(context, plane_row(&runs.plane, i / runs.count, i % runs.count),
                                    runs.length));
    if (largest > E4M3_LARGEST)
        return FAIL(context, NIB_UNSUPPORTED,
                    "scales holds the byte 0x%02X, but Marlin has no negative or NaN NVFP4 scale",
                    (unsigned)largest);
    *lift =
        dtype == NIB_BF16 && largest ? (E4M3_LARGEST - normalized((uint8_t)largest)) / BINADE : 0;
    for (int64_t expert = 0; expert < readable(context, global_scale, runs.experts); expert++)
        if (isinf(nib_encode_global_scale(global_scale[expert], dtype, *lift)))
            return FAIL(context, NIB_UNSUPPORTED,
                        "global_scale is %g, which overflows in Marlin's form for %s",
                        (double)global_scale[expert], dtype_name(dtype));
    return NIB_OK;
}

struct encoding {
    uint8_t *to;
    const uint8_t *from;
    int lift;
};

static void encode_nvfp4(const void *argument, int worker, nib_range range) {
    (void)worker;
    const struct encoding job = *(const struct encoding *)argument;
    for (int64_t i = range.begin; i < range.end; i++) {
        int8_t lifted = (int8_t)(normalized(job.from[i]) + job.lift * BINADE);
        job.to[i] = job.from[i] && lifted >= BINADE ? (uint8_t)(lifted + MARLIN_EXCESS) : 0;
    }
}

void nib_encode_nvfp4_scales(const nib_context *context, uint8_t *to, const uint8_t *from,
                             int64_t count, int lift) {
    enum { LEAST_SCALES = 128 << 10 }; // worth a thread
    nib_run_ranges(context, count / LEAST_SCALES, count, encode_nvfp4,
                   &(struct encoding){to, from, lift});
}

static bool is_foreign(uint8_t byte) {
    return byte && (uint8_t)(byte - MARLIN_EXCESS - BINADE) > E4M3_LARGEST - BINADE;
}

nib_status nib_check_nvfp4_decoding(nib_context *context, const uint8_t *scales, int64_t count) {
    uint8_t found = 0;
    for (int64_t i = 0; i < count; i++) found |= is_foreign(scales[i]);
    if (!found) return NIB_OK;
    while (!is_foreign(*scales)) scales++;
    return FAIL(context, NIB_INVALID_ARGUMENT,
                "scales holds the byte %d; Marlin's NVFP4 scales are 0, or 128 to 246", *scales);
}

void nib_decode_nvfp4_scales(uint8_t *to, const uint8_t *from, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = from[i] ? (uint8_t)(from[i] - MARLIN_EXCESS) : 0;
}

static nib_status check_nvfp4(nib_context *context, const nib_grid *scales,
                              const float *global_scale, nib_dtype dtype, struct runs *runs) {
    TRY(check_scales(context, scales, 1, dtype, runs));
    REQUIRE_POINTER(context, global_scale);
    struct region bytes = array_region("scales", scales->data, runs->experts * runs->length);
    return nib_check_apart(context, array_region("global_scale", global_scale, runs->experts * 4),
                           &bytes, 1);
}

nib_status nib_marlin_encode_nvfp4_scales(nib_context *context, const nib_grid *scales,
                                          float *global_scale, nib_dtype dtype) {
    struct runs runs;
    int lift = 0;
    TRY(check_nvfp4(context, scales, global_scale, dtype, &runs));
    TRY(nib_check_nvfp4_encoding(context, runs, global_scale, dtype, &lift));
    nib_encode_nvfp4_scales(context, scales->data, scales->data, runs.experts * runs.length, lift);
    for (int64_t expert = 0; expert < runs.experts; expert++)
        global_scale[expert] = nib_encode_global_scale(global_scale[expert], dtype, lift);
    return NIB_OK;
}

nib_status nib_marlin_decode_nvfp4_scales(nib_context *context, const nib_grid *scales,
                                          float *global_scale, nib_dtype dtype) {
    struct runs runs;
    TRY(check_nvfp4(context, scales, global_scale, dtype, &runs));
    TRY(nib_check_nvfp4_decoding(context, scales->data, runs.experts * runs.length));
    nib_decode_nvfp4_scales(scales->data, scales->data, runs.experts * runs.length);
    for (int64_t expert = 0; expert < runs.experts; expert++)
        global_scale[expert] = nib_decode_global_scale(global_scale[expert], dtype);
    return NIB_OK;
}
