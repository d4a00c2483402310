// Finds the files of a checkpoint, from a folder or an index of shards.
#ifndef NIB_CONTAINER_FILES_H
#define NIB_CONTAINER_FILES_H

#include "container/checkpoint.h"

// Adds their tensors to the checkpoint, and sets its folder.
nib_status nib_read_files(nib_context *context, nib_checkpoint *checkpoint, const char *given);

#endif
