// How the back end gets into a process.
#ifndef NIB_GGML_LOADING_H
#define NIB_GGML_LOADING_H

#include "tensors.h"

// What ggml_backend_load calls. NULL if the back end refuses, which it logs.
EXPORTED ggml_backend_reg_t ggml_backend_init(void);

// Why the back end cannot run with this process's ggml, or NULL if it can.
EXPORTED const char *ggml_nibblas_refusal(void);

#endif
