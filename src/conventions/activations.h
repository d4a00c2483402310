// What settings say of the quantization of activations and of the KV cache. nibblas itself applies
// neither, but carries them from one convention into another.
#ifndef NIB_CONVENTIONS_ACTIVATIONS_H
#define NIB_CONVENTIONS_ACTIVATIONS_H

#include <nibblas/checkpoint.h>

// How an engine is told to quantize a layer's inputs.
enum activations {
    ACTIVATIONS_FLOAT,
    ACTIVATIONS_FP8_STATIC,
    ACTIVATIONS_FP8_TOKEN,
    ACTIVATIONS_FP8_GROUP,
    ACTIVATIONS_MXFP8,
    ACTIVATIONS_NVFP4,
};

// Which of them a checkpoint's settings ask for.
struct declared {
    bool activations, kv_cache, fp8_kv_cache;
};

nib_status nib_read_declared(const nib_config *config, struct declared *declared);

#endif
