// Decides where an output may go without costing the user anything.
#include "checkpoint/names.h"
#include "rewrite/folder.h"
#include "rewrite/side_files.h"

#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static nib_status refuse(const struct folder *folder, const char *path, const char *reason) {
    return FAIL_IN(folder->context, path, NIB_INVALID_ARGUMENT, "%s", reason);
}

#define OCCUPIED(folder, path, ...)                                                                \
    FAIL_IN((folder)->context, path, NIB_EXISTS, "the output exists" __VA_ARGS__)

static nib_status cannot_use(const struct folder *folder, const char *path) {
    return nib_system_error(folder->context, path);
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

// Gives the real path of something that need not exist, and makes its parents.
static nib_status resolve(struct folder *folder, const char *path, const char *input,
                          const char **resolved) {
    char real[PATH_MAX];
    struct stat link;
    if (realpath(path, real)) {
        if (nib_is_within(real, input))
            return refuse(folder, path, "the output would be the input, or lie inside it");
        NEED(*resolved = nib_pool_print(folder->pool, "%s", real));
        return NIB_OK;
    }
    if (errno != ENOENT) return cannot_use(folder, path);
    if (lstat(path, &link) == 0) return refuse(folder, path, "the output is a link to nothing");

    char *above = nib_pool_print(folder->pool, "%s", path);
    char *name = nib_pool_print(folder->pool, "%s", path);
    NEED(above && name);
    NEED(above = nib_pool_print(folder->pool, "%s", dirname(above)));
    if (same(above, path)) return refuse(folder, path, "the current folder no longer exists");
    const char *parent = above;
    TRY(resolve(folder, above, input, &parent));
    if (mkdir(parent, 0777) != 0 && errno != EEXIST) return cannot_use(folder, parent);
    if (realpath(path, real)) return resolve(folder, path, input, resolved); // it ends in ".."
    NEED(*resolved = nib_pool_print(folder->pool, "%s/%s", parent, basename(name)));
    return NIB_OK;
}

struct contents {
    bool has_anything, has_weights, has_config;
    char foreign[NAME_MAX + 1]; // something that is no part of a checkpoint, or empty
};

static nib_status list_contents(const struct folder *folder, const char *path,
                                struct contents *contents) {
    DIR *listing = opendir(path);
    if (!listing) return cannot_use(folder, path);
    nib_status listed = NIB_OK;
    for (const struct dirent *entry = readdir(listing); entry && listed == NIB_OK;
         entry = readdir(listing)) {
        const char *name = entry->d_name;
        if (is_among(name, ". ..")) continue;
        char inner[PATH_MAX];
        struct stat status;
        bool is_file = snprintf(inner, sizeof inner, "%s/%s", path, name) < PATH_MAX &&
                       lstat(inner, &status) == 0 && !S_ISDIR(status.st_mode);
        contents->has_anything = true;
        contents->has_weights |= is_among(name, "*.safetensors");
        contents->has_config |= same(name, "config.json");
        bool belongs = is_file ? nib_is_checkpoint_file(name) : same(name, TEMPLATE_FOLDER);
        if (belongs && !is_file) listed = list_contents(folder, inner, contents);
        if (!belongs) (void)snprintf(contents->foreign, sizeof contents->foreign, "%s", name);
    }
    closedir(listing);
    return listed;
}

nib_status nib_folder_choose(struct folder *folder, const char *path, const char *input,
                             bool force) {
    TRY(resolve(folder, path, input, &folder->path));
    struct stat status, parent;
    if (stat(folder->path, &status) != 0) return NIB_OK;
    if (!S_ISDIR(status.st_mode)) return OCCUPIED(folder, path, ", and is not a folder");
    TRY(nib_folder_spare(folder, input));
    const char *above = nib_pool_print(folder->pool, "%s/..", folder->path);
    NEED(above);
    if (stat(above, &parent) != 0 || parent.st_dev != status.st_dev)
        return refuse(folder, path, "the output is a mount point: name a new folder inside it");

    struct contents contents = {0};
    TRY(list_contents(folder, folder->path, &contents));
    if (!contents.has_anything) return NIB_OK;
    if (!contents.has_weights || !contents.has_config)
        return OCCUPIED(folder, path,
                        " and is not a checkpoint, so even --force will not replace it");
    if (contents.foreign[0])
        return OCCUPIED(folder, path,
                        " and holds " QUOTED ", which is no part of a checkpoint, "
                        "so even --force will not replace it",
                        contents.foreign);
    if (!force) return OCCUPIED(folder, path, "; --force replaces it");
    folder->replaces = true;
    return NIB_OK;
}

nib_status nib_folder_spare(const struct folder *folder, const char *input_file) {
    // A link in the output may be the way to a file that lies elsewhere.
    char step[PATH_MAX], target[PATH_MAX];
    (void)snprintf(step, sizeof step, "%s", input_file);
    enum { MOST_LINKS = 40 };
    bool is_held = nib_is_within(input_file, folder->path);
    for (int i = 0; i < MOST_LINKS && !is_held; i++) {
        ssize_t length = readlink(step, target, sizeof target - 1);
        if (length < 0) break;
        size_t kept = (size_t)(last_part(step, '/') - step);
        (void)snprintf(step + kept, sizeof step - kept, ".");
        is_held = nib_is_within(step, folder->path);
        if (target[0] == '/') kept = 0;
        (void)snprintf(step + kept, sizeof step - kept, "%.*s", (int)length, target);
    }
    if (!is_held) return NIB_OK;
    return FAIL_IN(folder->context, folder->path, NIB_INVALID_ARGUMENT,
                   "the output holds the input " QUOTED, input_file);
}
