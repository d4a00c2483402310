// The buffers that llama.cpp loads weights into.
#ifndef NIB_GGML_BUFFERS_H
#define NIB_GGML_BUFFERS_H

#include "weights.h"

// The type to give a device, with `device` left to fill in.
extern struct ggml_backend_buffer_type weight_buffers;

bool is_our_buffer_type(ggml_backend_buffer_type_t type);

// Whether a tensor, or the one that it views, lies in a buffer that only this back end may read.
bool is_sealed(const struct ggml_tensor *tensor);

// NULL unless the tensor, or the one that it views, is packed now.
struct packed *packing_of(const struct ggml_tensor *tensor);

// If this thread has accepted weights for which no buffer was then asked, llama.cpp is only
// measuring a model. The second call says whether that is so.
void expect_buffer(void);
bool stop_expecting_buffer(void);

#endif
