// Turns a mapped file that shrinks or changes during a long call into an error.
//
// Reading a page that a file has lost raises SIGBUS, and no check beforehand rules that out. So
// there is a handler, only while some context is watched. It gives zeros for the lost pages of
// watched files, and passes every other signal to the handler that was there before.
#ifndef NIB_CONTAINER_WATCH_H
#define NIB_CONTAINER_WATCH_H

#include "container/mapping.h"

#include <sys/stat.h>

#define CHANGED_MEANWHILE "the file was truncated or changed while it was being read: run again"

// From now on, watches the files that are mapped with this context.
nib_status nib_watch_begin(nib_context *context);
void nib_watch_end(const nib_context *context);

// `file` is what the file was when it was mapped. Does nothing unless the context is watched.
nib_status nib_watch_add(nib_context *context, const struct mapping *mapping,
                         const struct stat *file);
void nib_watch_forget(const struct mapping *mapping);

// Whether zeros were read in place of some page. It is quick, and does not see every change.
bool nib_watch_has_fired(const nib_context *context);

// Gives `status`, unless a file has changed. That explains any other failure, so it comes first.
nib_status nib_watch_check(nib_context *context, nib_status status);

#endif
