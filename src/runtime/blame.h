// Messages that name a file or a layer, and may quote text from one.
#ifndef NIB_RUNTIME_BLAME_H
#define NIB_RUNTIME_BLAME_H

#include "runtime/context.h"

#include <errno.h>
#include <string.h>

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
