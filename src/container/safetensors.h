// One safetensors file: a 64-bit length, that much JSON, and then the data of the tensors.
#ifndef NIB_CONTAINER_SAFETENSORS_H
#define NIB_CONTAINER_SAFETENSORS_H

#include "container/checkpoint.h"

// Maps the file, checks it, and adds its tensors to the checkpoint.
nib_status nib_read_safetensors(nib_context *context, nib_checkpoint *checkpoint, const char *path);

// Makes the start of a file in which the data of these tensors follows in this order, without gaps.
nib_status nib_make_safetensors_header(nib_context *context, struct pool *pool,
                                       const nib_tensor *const *tensors, size_t count,
                                       char **header, size_t *bytes);

// The text of an index that leads from each tensor to its `file`, or NULL when out of memory.
const char *nib_make_safetensors_index(struct pool *pool, const nib_tensor *const *tensors,
                                       size_t count);

#endif
