// Names what users have in place of safetensors, and says what to do with it.
#ifndef NIB_CONTAINER_FOREIGN_H
#define NIB_CONTAINER_FOREIGN_H

#include "container/mapping.h"

// Each fails if it recognizes the file: by its contents, or the last by its name.
nib_status nib_refuse_lfs_pointer(nib_context *context, const struct mapping *mapping);
nib_status nib_refuse_foreign_bytes(nib_context *context, const struct mapping *mapping);
nib_status nib_refuse_foreign_name(nib_context *context, const char *folder, const char *name);

#endif
