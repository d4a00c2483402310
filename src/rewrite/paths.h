// Making paths, and listing what is at them.
#ifndef NIB_REWRITE_PATHS_H
#define NIB_REWRITE_PATHS_H

#include "container/mapping.h"
#include "runtime/pool.h"

// Returned by value, so that one call can take two. Empty, and so of no file, if it is too long.
struct path {
    char text[PATH_MAX];
};

__attribute__((format(printf, 1, 2))) struct path nib_path(const char *format, ...);

// Whether `path` is `folder` or lies inside it, by any name.
bool nib_is_within(const char *path, const char *folder);

// Whether there is anything at `path`, and whether it is a folder. Neither follows a link.
bool nib_exists(const char *path);
bool nib_is_folder(const char *path);

// Makes what it can of the folders between `root` and the file `name`.
void nib_make_subfolders(const char *root, const char *name);

// The lists below are of const char *.
static inline const char *name_at(const struct list *names, size_t index) {
    return ((const char **)names->items)[index];
}

bool nib_is_listed(const struct list *names, const char *name);
void nib_sort_names(struct list *names, size_t first);
bool nib_is_in_sorted(const struct list *names, const char *name);

// Appends the names that are in `root`/`inner`, in order and from `root` on. `inner` may be "".
nib_status nib_list_folder(nib_context *context, struct pool *pool, const char *root,
                           const char *inner, struct list *names);

// The same, with the files of every subfolder in place of it.
nib_status nib_list_tree(nib_context *context, struct pool *pool, const char *root,
                         const char *inner, struct list *names);

#endif
