#include "rewrite/activations.h"

#include "conventions/dtypes.h"
#include "conventions/names.h"
#include "runtime/numbers.h"

#include <math.h>

static const char INPUT_SCALES[] =
    "*input_scale *input_global_scale *[._]activation_scale *.qscale_act *.input_scale_2";
static const char OTHER_SCALES[] =
    "*input_zero_point *.input_scale_ub *.output_scale *.output_zero_point "
    "*.output_global_scale *_proj.[kv]_bias *.prob_output_scale";
static const char ATTENTION_SCALES[] = "[qkv]_scale kv_scale prob_scale [qkv]_zero_point";

bool nib_is_activation_tensor(const nib_tensor *tensor, const struct declared *declared) {
    if (is_among(last_part(tensor->name, '.'), ATTENTION_SCALES))
        return declared->kv_cache || tensor->elements == 1; // some models learn a vector so named
    return is_among(tensor->name, INPUT_SCALES) || is_among(tensor->name, OTHER_SCALES);
}

static nib_status cannot_carry(const struct job *job, const nib_tensor *tensor) {
    return REFUSE(job, tensor->name, "this activation or KV-cache scale cannot be carried into %s",
                  job->convention);
}

// A stack has one scale, or one for each expert. `matrix` is NULL for a scale of no layer.
static nib_status read_scalar(const struct job *job, const nib_tensor *tensor,
                              const struct matrix *matrix, float *value) {
    bool each = matrix && tensor->elements == larger(matrix->layer->experts, 1);
    if ((tensor->elements != 1 && !each) || dtype_named(tensor->dtype) < 0)
        return cannot_carry(job, tensor);
    const char *data = (const char *)tensor->data + (each ? matrix->expert * tensor->bits / 8 : 0);
    if (same(tensor->dtype, "F32")) {
        memcpy(value, data, sizeof *value);
        return NIB_OK;
    }
    nib_quantized half = {same(tensor->dtype, "F16") ? "f16" : "bf16", 1, 1,
                          .codes.data = (void *)data};
    return nib_dequantize(job->context, &half, &(nib_matrix){value, NIB_F32, 1, 1, 0});
}

static nib_status add_scalar(struct job *job, const nib_tensor *source, const struct matrix *matrix,
                             const char *name, bool inverts) {
    static const int64_t ONE = 1;
    float *value = nib_pool_take(&job->pool, 1, sizeof *value);
    NEED(value);
    TRY(read_scalar(job, source, matrix, value));
    if (inverts) *value = 1 / *value;
    if (!isfinite(*value))
        return FAIL_IN(job->context, source->name, NIB_BAD_FILE, "the scale would be %g",
                       (double)*value);
    nib_tensor tensor = {name,          .dtype = "F32", .bits = 32,
                         .shape = &ONE, .bytes = 4,     .data = value};
    tensor.rank = nib_traits_of(job->convention)->static_scales.rank;
    return nib_add_copy(job, &tensor);
}

// Dynamic quantization has no tensors.
static enum activations dynamic_activations(const struct job *job, struct target *target,
                                            const struct declared *declared) {
    char *format = target->stored.format;
    const struct traits *from = nib_traits_of(target->source.layer->convention);
    bool is_forced = nib_traits_of(job->convention)->lacks_weight_only_fp8;
    if (same(format, "fp8-tensor") && is_forced) // which would need a static input scale
        memcpy(format, "fp8-channel", sizeof "fp8-channel");
    if (!is_forced && !(declared->activations && from->format_sets_activations))
        return ACTIVATIONS_FLOAT;
    if (same(format, "mxfp8")) return ACTIVATIONS_MXFP8;
    if (is_among(format, "fp8-tensor fp8-channel")) return ACTIVATIONS_FP8_TOKEN;
    return same(format, "fp8-block") ? ACTIVATIONS_FP8_GROUP : ACTIVATIONS_FLOAT;
}

nib_status nib_carry_input_scale(struct job *job, struct target *target,
                                 const struct declared *declared) {
    const nib_layer *layer = target->source.layer;
    const nib_tensor *divisor = layer->extras[NIB_INPUT_GLOBAL_SCALE];
    const nib_tensor *scale = layer->extras[NIB_INPUT_SCALE];
    if (!scale && !divisor) {
        target->activations = dynamic_activations(job, target, declared);
        return NIB_OK;
    }
    const struct static_scales *from = &nib_traits_of(layer->convention)->static_scales;
    const struct static_scales *to = &nib_traits_of(job->convention)->static_scales;
    bool is_nvfp4 = same(layer->format, "nvfp4") && (from->nvfp4_multiplies ? !divisor : !scale);
    if (!to->fp8_formats || (!is_nvfp4 && (divisor || !is_among(layer->format, to->fp8_formats))))
        return cannot_carry(job, scale ? scale : divisor);
    target->activations = is_nvfp4 ? ACTIVATIONS_NVFP4 : ACTIVATIONS_FP8_STATIC;
    const char *suffix = is_nvfp4 ? to->nvfp4_suffix : "input_scale";
    bool inverts = is_nvfp4 && to->nvfp4_multiplies == (divisor != NULL);
    return add_scalar(job, scale ? scale : divisor, &target->source,
                      nib_pool_print(&job->pool, "%s.%s", target->source.name, suffix), inverts);
}

nib_status nib_carry_tensor(struct job *job, const nib_tensor *tensor,
                            const struct declared *declared) {
    const nib_layer *layer = tensor->layer;
    if (layer && !same(layer->convention, "float") &&
        (tensor == layer->extras[NIB_INPUT_SCALE] ||
         tensor == layer->extras[NIB_INPUT_GLOBAL_SCALE]))
        return NIB_OK;
    const char *own = last_part(tensor->name, '.');
    const struct static_scales *to = &nib_traits_of(job->convention)->static_scales;
    if (!is_among(own, "[kv]_scale") || !declared->fp8_kv_cache || !to->fp8_formats)
        return cannot_carry(job, tensor);

    int attention = parent_length(tensor->name);
    if (is_among(tensor->name, "*.[kv]_proj.?_scale")) attention -= (int)strlen("k_proj.");
    const char *projection = !to->kv_in_projections ? "" : own[0] == 'k' ? "k_proj." : "v_proj.";
    job->has_kv_scales = true;
    return add_scalar(
        job, tensor, NULL,
        nib_pool_print(&job->pool, "%.*s%s%s", attention, tensor->name, projection, own), false);
}
