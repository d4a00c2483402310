// A file that is mapped into memory.
#ifndef NIB_CONTAINER_MAPPING_H
#define NIB_CONTAINER_MAPPING_H

#include "runtime/blame.h"

#include <limits.h>

struct mapping {
    const char *path;
    const char *bytes; // NULL for an empty file
    size_t size;
};

// Maps `mapping->path`. If that failed, unmapping does nothing.
nib_status nib_map(nib_context *context, struct mapping *mapping);
void nib_unmap(const struct mapping *mapping);

bool nib_begins_with(const struct mapping *mapping, const char *start);

// The length of the UTF-8 byte-order mark that a text begins with, or 0.
size_t nib_byte_order_mark(const struct mapping *mapping);

// Joins the first `folder_length` bytes of `folder` and a name.
nib_status nib_join(nib_context *context, const char *folder, size_t folder_length,
                    const char *name, char path[PATH_MAX]);

// Takes the pages that hold some bytes of a file out of resident memory. They stay readable.
void nib_release_pages(const void *data, size_t bytes);

#endif
