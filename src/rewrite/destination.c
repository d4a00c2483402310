// Decides where an output may go without costing the user anything.
#include "container/gguf.h"
#include "conventions/names.h"
#include "rewrite/file_kinds.h"
#include "rewrite/folder.h"

#include <errno.h>
#include <fcntl.h>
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

// Gives the real path of something that need not exist, and makes its parents.
static nib_status resolve(struct folder *folder, const char *path, const char *input,
                          const char **resolved) {
    char real[PATH_MAX];
    if (realpath(path, real)) {
        if (nib_is_within(real, input))
            return refuse(folder, path, "the output would be the input, or lie inside it");
        NEED(*resolved = nib_pool_print(folder->pool, "%s", real));
        return NIB_OK;
    }
    if (errno != ENOENT) return cannot_use(folder, path);
    if (nib_exists(path)) return refuse(folder, path, "the output is a link to nothing");

    char *above = nib_pool_print(folder->pool, "%s", path);
    char *name = nib_pool_print(folder->pool, "%s", path);
    NEED(above && name);
    NEED(above = nib_pool_print(folder->pool, "%s", dirname(above)));
    if (same(above, path)) return refuse(folder, path, "the current folder no longer exists");
    const char *parent = above;
    TRY(resolve(folder, above, input, &parent));
    if (!nib_exists(parent)) NEED(APPEND(folder->pool, &folder->parents, const char *, parent));
    if (mkdir(parent, 0777) != 0 && errno != EEXIST) return cannot_use(folder, parent);
    if (realpath(path, real)) return resolve(folder, path, input, resolved); // it ends in ".."
    NEED(*resolved = nib_pool_print(folder->pool, "%s/%s", parent, basename(name)));
    return NIB_OK;
}

// ---- What is there ---------------------------------------------------------------------------

// Only its plain subfolders: what a link leads to is not in the output folder.
static nib_status list_subfolder(struct folder *folder, const char *name, struct list *names) {
    char real[PATH_MAX];
    struct path path = nib_path("%s/%s", folder->path, name);
    if (!realpath(path.text, real) || !same(real, path.text) || !nib_is_folder(real)) return NIB_OK;
    return nib_list_folder(folder->context, folder->pool, folder->path, name, names);
}

static nib_status check_access(const struct folder *folder, const char *path) {
    if (faccessat(AT_FDCWD, path, W_OK | X_OK, AT_EACCESS) == 0) return NIB_OK;
    return FAIL_IN(folder->context, path, NIB_IO_ERROR, "cannot write in this folder: %s",
                   strerror(errno));
}

static nib_status add_old(struct folder *folder, const char *name) {
    struct path path = nib_path("%s/%s", folder->path, name);
    if (nib_is_folder(path.text)) return NIB_OK;
    NEED(APPEND(folder->pool, &folder->old, const char *, name));
    *strrchr(path.text, '/') = '\0';
    return check_access(folder, path.text);
}

static nib_status list_old_checkpoint(struct folder *folder, struct list names) {
    TRY(list_subfolder(folder, TEMPLATE_FOLDER, &names));
    for (size_t i = 0; i < names.count; i++)
        if (nib_is_checkpoint_file(name_at(&names, i))) TRY(add_old(folder, name_at(&names, i)));

    // If the list of modules cannot be read, their folders are left alone.
    struct list modules = {0}, inner = {0};
    NEED(nib_list_modules(folder->context, folder->pool, folder->path, &modules) !=
         NIB_OUT_OF_MEMORY);
    for (size_t i = 0; i < modules.count; i++)
        TRY(list_subfolder(folder, name_at(&modules, i), &inner));
    for (size_t i = 0; i < inner.count; i++) {
        const char *name = name_at(&inner, i), *own = last_part(name, '/');
        bool belongs = nib_is_checkpoint_file(own) || same(own, "pytorch_model.bin");
        if (belongs && !nib_is_checkpoint_file(name)) TRY(add_old(folder, name));
    }
    nib_sort_names(&folder->old, 0);
    return NIB_OK;
}

// Gives the names at the top of the output folder. Hidden files do not make it occupied, nor does
// the "lost+found" of an empty disk.
static nib_status judge_contents(struct folder *folder, struct list *names) {
    const char *path = folder->path;
    folder->old.count = 0;
    folder->exists = nib_exists(path);
    if (!folder->exists) return NIB_OK;
    if (!nib_is_folder(path)) return OCCUPIED(folder, path, ", and is not a folder");
    TRY(nib_list_folder(folder->context, folder->pool, path, "", names));
    bool has_anything = false, has_weights = false;
    for (size_t i = 0; i < names->count; i++) {
        has_anything |= !is_among(name_at(names, i), ".* lost+found");
        has_weights |= is_among(name_at(names, i), "*.safetensors");
    }
    if (!has_anything) return NIB_OK;
    if (!has_weights || !nib_is_listed(names, "config.json"))
        return OCCUPIED(folder, path,
                        " and is not a checkpoint, so even --force will not replace it");
    if (!folder->force) return OCCUPIED(folder, path, "; --force replaces it");
    return list_old_checkpoint(folder, *names);
}

nib_status nib_folder_choose(struct folder *folder, const char *path, const char *input) {
    TRY(resolve(folder, path, input, &folder->path));
    if (nib_is_folder(folder->path)) {
        TRY(nib_folder_spare(folder, input));
        TRY(nib_staging_sweep(folder->context, folder->pool, folder->path));
    }
    return judge_contents(folder, &(struct list){0});
}

// ---- What would be in the way ----------------------------------------------------------------

static bool have_same_bytes(const char *one, const char *other) {
    enum { CHUNK = 8192 };
    char chunks[2][CHUNK];
    int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK, files[] = {open(one, flags), open(other, flags)};
    ssize_t length = 0;
    bool are_same = files[0] >= 0 && files[1] >= 0;
    do {
        length = are_same ? read(files[0], chunks[0], CHUNK) : -1;
        are_same = length >= 0 && read(files[1], chunks[1], CHUNK) == length &&
                   memcmp(chunks[0], chunks[1], (size_t)length) == 0;
    } while (are_same && length > 0);
    for (int i = 0; i < 2; i++)
        if (files[i] >= 0) close(files[i]);
    return are_same;
}

nib_status nib_folder_offer(struct folder *folder, const char *name, const char *source,
                            enum holding *holding) {
    *holding = HOLDS_NOTHING;
    if (!folder->exists) return NIB_OK;
    struct path path = nib_path("%s/%s", folder->path, name);
    *holding = !nib_exists(path.text) || nib_is_in_sorted(&folder->old, name) ? HOLDS_NOTHING
               : have_same_bytes(path.text, source)                           ? HOLDS_THE_SAME
                                                                              : HOLDS_ANOTHER;
    if (*holding == HOLDS_THE_SAME) NEED(APPEND(folder->pool, &folder->shared, const char *, name));
    return NIB_OK;
}

static nib_status refuse_file(const struct folder *folder, const char *name, const char *harm) {
    return OCCUPIED(folder, folder->path,
                    " and holds " QUOTED ", which %s. --force removes only the old checkpoint: "
                    "move it away, or name another folder",
                    name, harm);
}

static nib_status check_place(const struct folder *folder, const char *name) {
    for (const char *end = name; *end;) {
        end += 1 + strcspn(end + 1, "/");
        struct path path = nib_path("%s/%.*s", folder->path, (int)(end - name), name);
        const char *step = path.text + strlen(folder->path) + 1;
        if (!nib_exists(path.text) || nib_is_in_sorted(&folder->old, step)) return NIB_OK;
        if (!*end || !nib_is_folder(path.text))
            return refuse_file(folder, step, "the input's would overwrite");
        TRY(check_access(folder, path.text));
    }
    return NIB_OK;
}

nib_status nib_folder_review(struct folder *folder) {
    struct list names = {0};
    TRY(judge_contents(folder, &names));
    for (size_t i = 0; i < names.count; i++) {
        const char *name = name_at(&names, i);
        if (is_among(name, ADAPTER_CONFIG " [!.]*.safetensors") &&
            !nib_is_in_sorted(&folder->old, name) && !nib_is_listed(&folder->shared, name))
            return refuse_file(folder, name, "loaders would take for a part of the new model");
    }
    for (size_t i = 0; i < folder->files.count; i++)
        TRY(check_place(folder, name_at(&folder->files, i)));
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

// ---- GGUF ------------------------------------------------------------------------------------

nib_status nib_files_choose(struct folder *folder, const char *path) {
    if (!ends_with(path, ".gguf"))
        return refuse(folder, path,
                      "the output of a GGUF model is a file, whose name ends in .gguf");
    return resolve(folder, path, "", &folder->path);
}

// An empty file counts, since it may be the caller's way to reserve the name.
static bool holds_gguf(const char *path) {
    char start[sizeof GGUF_MAGIC] = "";
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status;
    bool is_plain = file >= 0 && fstat(file, &status) == 0 && S_ISREG(status.st_mode);
    ssize_t length = is_plain ? read(file, start, strlen(GGUF_MAGIC)) : -1;
    if (file >= 0) close(file);
    return length == 0 || same(start, GGUF_MAGIC);
}

nib_status nib_files_review(const struct folder *folder, const char *name) {
    struct path path = nib_path_beside(folder, name);
    if (!nib_exists(path.text)) return NIB_OK;
    if (!holds_gguf(path.text))
        return OCCUPIED(folder, path.text, " and is not GGUF, so even --force will not replace it");
    return folder->force ? NIB_OK : OCCUPIED(folder, path.text, "; --force replaces it");
}
