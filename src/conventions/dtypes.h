// The float dtypes under safetensors' names.
#ifndef NIB_CONVENTIONS_DTYPES_H
#define NIB_CONVENTIONS_DTYPES_H

#include <nibblas/nibblas.h>

#include <string.h>

static inline const char *name_of_dtype(nib_dtype dtype) {
    return dtype == NIB_F32 ? "F32" : dtype == NIB_F16 ? "F16" : "BF16";
}

// The nib_dtype of this name, or -1.
static inline int dtype_named(const char *name) {
    for (int dtype = NIB_F32; name && dtype <= NIB_BF16; dtype++)
        if (strcmp(name, name_of_dtype((nib_dtype)dtype)) == 0) return dtype;
    return -1;
}

#endif
