// An output folder that appears whole or not at all.
//
// It is built as ".nibblas-partial-XXXXXX/new" beside its place, under file names that no loader
// looks for. The builder holds a lock there, so a later run can tell what a killed one left.
#ifndef NIB_REWRITE_FOLDER_H
#define NIB_REWRITE_FOLDER_H

#include "checkpoint/source.h"
#include "rewrite/pool.h"

struct folder {
    nib_context *context;
    struct pool *pool;
    const char *path; // where it will be, with no link in it
    bool replaces;    // a checkpoint is there now
    char *staging;    // NULL until it is begun
    int lock;
    struct list files; // of const char *, the names
};

// Whether `path` is `folder` or lies inside it, by any name.
bool nib_is_within(const char *path, const char *folder);

// Decides whether the output may go to `path`, and changes nothing but its missing parents.
nib_status nib_folder_choose(struct folder *folder, const char *path, const char *input,
                             bool force);

// Refuses an output whose replacement would take this input file with it.
nib_status nib_folder_spare(const struct folder *folder, const char *input_file);

nib_status nib_folder_begin(struct folder *folder);

// Makes a file of its final size. `name` must last as long as the folder, and may be in a
// subfolder.
nib_status nib_folder_create(struct folder *folder, const char *name, int64_t bytes);

// Where compact data goes in a file: in `lines` equal runs, `stride` apart.
struct place {
    int64_t offset, bytes, lines, stride;
};

// Any thread may call this, with a context of its own.
nib_status nib_folder_write(nib_context *context, const struct folder *folder, const char *name,
                            struct place place, const void *data);

// Both of the above, for a whole file.
nib_status nib_folder_add(struct folder *folder, const char *name, const void *data, size_t bytes);

// Flushes every file, and moves the folder into place.
nib_status nib_folder_commit(struct folder *folder);

// Removes what is left: an unfinished output, or the one that was replaced.
void nib_folder_end(struct folder *folder);

#endif
