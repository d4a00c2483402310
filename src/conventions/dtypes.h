// The float dtypes under safetensors' names.
#ifndef NIB_CONVENTIONS_DTYPES_H
#define NIB_CONVENTIONS_DTYPES_H

#include <nibblas/nibblas.h>

#include <string.h>

static inline const char *name_of_dtype(nib_dtype dtype) {
    return dtype == NIB_F32 ? "F32" : dtype == NIB_F16 ? "F16" : "BF16";
}

// NULL for an entry that has no dtype of its own.
static inline const char *name_of_entry(nib_entry entry) {
    static const char *const NAMES[NIB_ENTRY_BNB_FP4 + 1] = {
        [NIB_ENTRY_E4M3] = "F8_E4M3", [NIB_ENTRY_E8M0] = "F8_E8M0", [NIB_ENTRY_F32] = "F32",
        [NIB_ENTRY_F16] = "F16",      [NIB_ENTRY_BF16] = "BF16",
    };
    return NAMES[entry];
}

// The nib_dtype of this name, or -1.
static inline int dtype_named(const char *name) {
    for (int dtype = NIB_F32; name && dtype <= NIB_BF16; dtype++)
        if (strcmp(name, name_of_dtype((nib_dtype)dtype)) == 0) return dtype;
    return -1;
}

#endif
