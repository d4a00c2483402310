#include "rewrite/paths.h"

#include "conventions/names.h"

#include <dirent.h>
#include <stdarg.h>
#include <sys/stat.h>

struct path nib_path(const char *format, ...) {
    struct path made;
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(made.text, PATH_MAX, format, arguments) >= PATH_MAX) made.text[0] = '\0';
    va_end(arguments);
    return made;
}

bool nib_is_within(const char *path, const char *folder) {
    char real[PATH_MAX];
    struct stat outer, inner;
    if (stat(folder, &outer) != 0 || !realpath(path, real)) return false;
    for (char *end = real + strlen(real); end; end = strrchr(real, '/')) {
        *end = '\0';
        if (stat(*real ? real : "/", &inner) != 0) return false;
        if (inner.st_dev == outer.st_dev && inner.st_ino == outer.st_ino) return true;
    }
    return false;
}

bool nib_exists(const char *path) { return lstat(path, &(struct stat){0}) == 0; }

bool nib_is_folder(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

void nib_make_subfolders(const char *root, const char *name) {
    for (const char *end = strchr(name, '/'); end; end = strchr(end + 1, '/'))
        (void)mkdir(nib_path("%s/%.*s", root, (int)(end - name), name).text, 0777);
}

bool nib_is_listed(const struct list *names, const char *name) {
    for (size_t i = 0; i < names->count; i++)
        if (same(name_at(names, i), name)) return true;
    return false;
}

static int by_name(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

void nib_sort_names(struct list *names, size_t first) {
    if (first < names->count)
        qsort((void *)((const char **)names->items + first), names->count - first, sizeof(char *),
              by_name);
}

bool nib_is_in_sorted(const struct list *names, const char *name) {
    return names->count &&
           bsearch((const void *)&name, names->items, names->count, sizeof name, by_name);
}

nib_status nib_list_folder(nib_context *context, struct pool *pool, const char *root,
                           const char *inner, struct list *names) {
    const char *path = nib_pool_print(pool, "%s%s%s", root, *inner ? "/" : "", inner);
    NEED(path);
    DIR *listing = opendir(path);
    if (!listing) return nib_system_error(context, path);
    size_t first = names->count;
    bool has_room = true;
    for (const struct dirent *entry = readdir(listing); entry && has_room;
         entry = readdir(listing)) {
        if (is_among(entry->d_name, ". ..")) continue;
        const char *name = nib_pool_print(pool, "%s%s%s", inner, *inner ? "/" : "", entry->d_name);
        has_room = name && APPEND(pool, names, const char *, name);
    }
    closedir(listing);
    NEED(has_room);
    nib_sort_names(names, first);
    return NIB_OK;
}

nib_status nib_list_tree(nib_context *context, struct pool *pool, const char *root,
                         const char *inner, struct list *names) {
    struct list found = {0};
    TRY(nib_list_folder(context, pool, root, inner, &found));
    for (size_t i = 0; i < found.count; i++) {
        const char *name = name_at(&found, i);
        if (nib_is_folder(nib_path("%s/%s", root, name).text))
            TRY(nib_list_folder(context, pool, root, name, &found));
        else
            NEED(APPEND(pool, names, const char *, name));
    }
    return NIB_OK;
}
