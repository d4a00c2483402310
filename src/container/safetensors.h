// One safetensors file: a 64-bit length, that much JSON, and then the data of the tensors.
#ifndef NIB_CONTAINER_SAFETENSORS_H
#define NIB_CONTAINER_SAFETENSORS_H

#include "container/checkpoint.h"

// Maps the file, checks it, and adds its tensors to the checkpoint.
nib_status nib_read_safetensors(nib_context *context, nib_checkpoint *checkpoint, const char *path);

#endif
