// Opens the back end for one of llama.cpp's contexts, and runs its graphs.
#ifndef NIB_GGML_STREAM_H
#define NIB_GGML_STREAM_H

#include "tensors.h"

// From the environment. Returns what is wrong with it, or NULL.
const char *read_precision(nib_precision *precision);

// NULL if it fails, which it logs.
ggml_backend_t open_stream(ggml_backend_dev_t device, const char *parameters);

// The settings that llama.cpp looks up by name; NULL for any other.
void *find_setting(ggml_backend_reg_t registration, const char *name);

#endif
