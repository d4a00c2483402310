// A mapped file, and the messages that name it.
#ifndef NIB_CONTAINER_SOURCE_H
#define NIB_CONTAINER_SOURCE_H

#include "runtime/context.h"

#include <errno.h>
#include <limits.h>
#include <string.h>

struct source {
    const char *path;
    const char *bytes; // NULL for an empty file
    size_t size;
};

// Maps `source->path`. Unmapping a source that failed to map does nothing.
nib_status nib_source_map(nib_context *context, struct source *source);
void nib_source_unmap(const struct source *source);

// The length of the UTF-8 byte-order mark that a text begins with, or 0.
size_t nib_byte_order_mark(const struct source *source);

// Joins the first `folder_length` bytes of `folder` and a name.
nib_status nib_join(nib_context *context, const char *folder, size_t folder_length,
                    const char *name, char path[PATH_MAX]);

// Takes the pages that hold some bytes of a source out of resident memory. They stay readable.
void nib_release_pages(const void *data, size_t bytes);

// Leaves "path: message" in the context, with what is not printable UTF-8 escaped.
__attribute__((format(printf, 3, 4))) void nib_blame(nib_context *context, const char *path,
                                                     const char *format, ...);

// FAIL, for a message that holds text from a file.
#define FAIL_IN(context, path, status, ...) (nib_blame(context, path, __VA_ARGS__), (status))

// Fails with the system's words for errno.
static inline nib_status nib_system_error(nib_context *context, const char *path) {
    nib_status status = errno == ENOMEM ? NIB_OUT_OF_MEMORY : NIB_IO_ERROR;
    return FAIL_IN(context, path, status, "%s", strerror(errno));
}

// Puts a layer's name before the message of a call that failed.
static inline nib_status nib_blame_on(nib_context *context, const char *name, nib_status status) {
    return status == NIB_OK ? NIB_OK : FAIL_IN(context, name, status, "%s", context->message);
}

// Quotes text from a file, cut short so that the rest of the message still fits.
#define QUOTED "\"%.120s\""

#endif
