// Every quant_method that transformers, vLLM, AutoRound and GPTQModel define.
#include "conventions/settings.h"
#include "runtime/numbers.h"

#include <string.h>

// An engine quantizes these while it loads them, so the file holds floats.
static nib_status read_nothing(struct settings *settings, json_object *object) {
    (void)settings, (void)object;
    return NIB_OK;
}

static nib_status read_gptq_or_awq(struct settings *settings, json_object *object) {
    return (nib_member(object, "zero_point") ? nib_read_awq : nib_read_gptq)(settings, object);
}

static const struct {
    const char *names;
    method_reader *read;
    const char *dialect; // NULL if it is a convention's own method
} METHODS[] = {
    {"gptq", nib_read_gptq, NULL},
    {"gptq_marlin, auto_gptq", nib_read_gptq, "gptq_marlin"},
    {"awq", nib_read_awq, NULL},
    {"awq_marlin, auto_awq", nib_read_awq, "awq_marlin"},
    {"moe_wna16", read_gptq_or_awq, "moe_wna16"},
    {"auto-round, auto_round, intel/auto-round, inc", nib_read_auto_round, "auto-round"},
    {"compressed-tensors", nib_read_compressed_tensors, NULL},
    {"compressed_tensors, sparseml", nib_read_compressed_tensors, "sparseml"},
    {"modelopt, modelopt_fp4, modelopt_fp8, modelopt_mxfp8, modelopt_int8, modelopt_mixed",
     nib_read_modelopt, NULL},
    {"fp8, deepseek_v4_fp8, mistral", nib_read_fp8, NULL},
    {"fbgemm_fp8", nib_read_fbgemm, "fbgemm_fp8"},
    {"mxfp8", nib_read_mxfp8, "mxfp8"},
    {"w4afp8", nib_read_w4afp8, "w4afp8"},
    {"mxfp4, gpt_oss_mxfp4", nib_read_gpt_oss, NULL},
    {"quark", nib_read_quark, NULL},
    {"mlx", nib_read_mlx, NULL},
    {"metal", nib_read_mlx, "metal"},
    {"torchao", nib_read_torchao, "torchao"},
    {"online, experts_int8, fp8_per_tensor, fp8_per_block, fp8_per_channel, "
     "int8_per_channel_weight_only, nvfp4_per_token, nvfp4_weight_only, lut_b_moe, "
     "mxfp4_hadamard32",
     read_nothing, "online"},
};

static const struct {
    const char *names, *reason;
} REFUSED[] = {
    {"bitsandbytes, bitsandbytes_4bit, bitsandbytes_8bit, aqlm, vptq, higgs, exl3",
     "nibblas runs no format with its codebooks or scales"},
    {"gguf", "nibblas does not read GGML's blocks"},
    {"hqq, sinq", "its zero points are not integers"},
    {"spqr", "it keeps outliers apart from the codes"},
    {"bitnet, gemma", "it has codes of 2 bits, and needs its activations rounded"},
    {"fp_quant, paroquant", "it rotates the activations"},
    {"eetq, qqq, nvfp4, fouroversix, humming, quanto, inkling2",
     "its tensors are arranged for its own kernels"},
};

nib_status nib_add_way_out(nib_context *context) {
    size_t length = strlen(context->message);
    (void)snprintf(context->message + length, MESSAGE_BYTES - length,
                   "; start from the model's float weights, which nibblas can quantize");
    return NIB_UNSUPPORTED;
}

static nib_status read_or_refuse(struct settings *settings, const char *method,
                                 json_object *object) {
    for (size_t i = 0; i < COUNT(METHODS); i++) {
        if (nib_find_choice(METHODS[i].names, method) < 0) continue;
        settings->config->dialect = METHODS[i].dialect;
        return METHODS[i].read(settings, object);
    }
    const char *reason = "nibblas does not know it";
    for (size_t i = 0; i < COUNT(REFUSED); i++)
        if (nib_find_choice(REFUSED[i].names, method) >= 0) reason = REFUSED[i].reason;
    return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                         "the quant_method " QUOTED " cannot be read: %s", method, reason);
}

nib_status nib_read_method(struct settings *settings, const char *method, json_object *object) {
    nib_status status = read_or_refuse(settings, method, object);
    return status == NIB_UNSUPPORTED ? nib_add_way_out(settings->context) : status;
}
