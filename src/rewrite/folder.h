// An output folder that loads whole or not at all.
//
// It is built in a hidden folder, under file names that no loader looks for. A new output is then
// renamed into place. A folder that exists stays the same folder, and only its files change.
//
// A GGUF output is built in the same way, but its files then go beside `path`, with no folder.
//
// Where no path was chosen, making and writing files does nothing.
#ifndef NIB_REWRITE_FOLDER_H
#define NIB_REWRITE_FOLDER_H

#include "rewrite/staging.h"

struct folder {
    nib_context *context;
    struct pool *pool;
    bool force;
    const char *path; // where it will be, with no link in it
    bool exists;
    bool has_further_weights; // safetensors files beside the model's own
    struct staging staging;

    // Of const char *.
    struct list files;   // the output's
    struct list old;     // those of the checkpoint that it replaces, sorted
    struct list shared;  // the output's that are there already
    struct list parents; // the folders that were made for it, from the top down
};

// Decides whether the output may go to `path`, and makes its missing parents.
nib_status nib_folder_choose(struct folder *folder, const char *path, const char *input);

// Tells what stays in the folder under a name that a copy of the file `source` would have.
enum holding { HOLDS_NOTHING, HOLDS_THE_SAME, HOLDS_ANOTHER };
nib_status nib_folder_offer(struct folder *folder, const char *name, const char *source,
                            enum holding *holding);

// Decides again, once the output's files are made: none may cost the user one.
nib_status nib_folder_review(struct folder *folder);

// Refuses an output whose replacement would take this input file with it.
nib_status nib_folder_spare(const struct folder *folder, const char *input_file);

nib_status nib_folder_begin(struct folder *folder);

// Makes a file of its final size. `name` must last as long as the folder, and may be in a
// subfolder.
nib_status nib_folder_create(struct folder *folder, const char *name, int64_t bytes);

// Where compact data goes in a file: in `lines` equal runs, `stride` apart.
struct file_range {
    int64_t offset, bytes, lines, stride;
};

// Any thread may call this, with a context of its own.
nib_status nib_folder_write(nib_context *context, const struct folder *folder, const char *name,
                            struct file_range place, const void *data);

// Both of the above, for a whole file.
nib_status nib_folder_add(struct folder *folder, const char *name, const void *data, size_t bytes);

// Flushes every file, and puts them in place.
nib_status nib_folder_commit(struct folder *folder);

// In place of choosing, reviewing and committing, for a GGUF output. Its first file arrives last.
nib_status nib_files_choose(struct folder *folder, const char *path);
nib_status nib_files_review(const struct folder *folder, const char *name);
nib_status nib_files_commit(struct folder *folder);

// Where a GGUF output's file of this name will be.
struct path nib_path_beside(const struct folder *folder, const char *name);

// Removes what is left: an unfinished output, or the one that was replaced.
void nib_folder_end(struct folder *folder);

#endif
