#include "rewrite/staging.h"

#include "conventions/names.h"
#include "rewrite/file_kinds.h"
#include "rewrite/system.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define PREFIX ".nibblas-partial-"

bool nib_staging_create(struct pool *pool, struct staging *staging, const char *folder) {
    char *path = nib_pool_print(pool, "%s/" PREFIX "XXXXXX", folder);
    if (!path) errno = ENOMEM;
    if (!path || !mkdtemp(path)) return false;
    staging->path = path;

    // The lock takes its name once it is held, so no other run can win it first. A file system
    // without locks refuses that run too.
    struct path first_name = nib_path("%s/new", path);
    staging->lock = open(first_name.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (staging->lock < 0) return false;
    (void)flock(staging->lock, LOCK_EX | LOCK_NB);
    return rename(first_name.text, nib_path("%s/lock", path).text) == 0 &&
           mkdir(first_name.text, 0777) == 0;
}

nib_status nib_staging_claim(nib_context *context, struct pool *pool, struct staging *staging,
                             const char *folder) {
    const char *path = nib_pool_print(pool, "%s/" PREFIX "inside", folder);
    NEED(path);
    if (rename(staging->path, path) == 0) {
        staging->path = path;
        return NIB_OK;
    }
    if (errno != ENOTEMPTY && errno != EEXIST) return nib_system_error(context, folder);
    return FAIL_IN(context, folder, NIB_EXISTS,
                   "another run is writing the output. If none is, look through its folder %s, "
                   "and remove that",
                   last_part(path, '/'));
}

// ---- Swapping --------------------------------------------------------------------------------

static int rank(const void *name) {
    const char *text = *(const char *const *)name;
    return nib_is_weight_file(text) ? 2 : same(text, "config.json");
}

static int weights_last(const void *left, const void *right) { return rank(left) - rank(right); }

static void sort(struct list *names) {
    if (names->count) qsort(names->items, names->count, sizeof(char *), weights_last);
}

// Makes the subfolders that the file needs, and removes those that it leaves empty.
static bool move(const char *from, const char *to, const char *name) {
    struct path source = nib_path("%s/%s", from, name);
    nib_make_subfolders(to, name);
    if (rename(source.text, nib_path("%s/%s", to, name).text) != 0) return false;
    for (char *end = strrchr(source.text, '/'); end > source.text + strlen(from);
         end = strrchr(source.text, '/')) {
        *end = '\0';
        (void)rmdir(source.text);
    }
    return true;
}

// Some sorted files, of which the first `inside` are in the folder and the others are outside.
struct transfer {
    const char *folder, *outside;
    const struct list *names;
    size_t inside;
};

static bool move_in(struct transfer *files) {
    for (; files->inside < files->names->count; files->inside++)
        if (!move(files->outside, files->folder, name_at(files->names, files->inside)))
            return false;
    return true;
}

static bool move_out(struct transfer *files) {
    for (; files->inside > 0; files->inside--)
        if (!move(files->folder, files->outside, name_at(files->names, files->inside - 1)))
            return false;
    return true;
}

bool nib_staging_swap(struct staging *staging, const char *folder, struct list *old,
                      struct list *new) {
    struct path built = nib_path("%s/new", staging->path);
    struct path leaving = nib_path("%s/old", staging->path),
                gone = nib_path("%s/gone", staging->path);
    struct transfer before = {folder, leaving.text, old, old->count};
    struct transfer after = {folder, built.text, new, 0};
    sort(old);
    sort(new);
    bool is_out =
        mkdir(leaving.text, 0700) == 0 && move_out(&before) && rename(leaving.text, gone.text) == 0;
    if (is_out) (void)nib_system_flush(folder); // so that a power cut keeps this order too
    if (is_out && move_in(&after)) return true;

    int error = errno;
    staging->is_needed = (is_out && !(move_out(&after) && rename(gone.text, leaving.text) == 0)) ||
                         !move_in(&before);
    errno = error;
    return false;
}

// ---- Cleaning up -----------------------------------------------------------------------------

// The lock goes last, so that a removal which is itself cut short gets finished.
void nib_staging_remove(struct staging *staging) {
    static const char *const PARTS[] = {"new", "old", "gone", "lock"};
    if (!staging->path) return;
    for (size_t i = 0; i < sizeof PARTS / sizeof *PARTS && !staging->is_needed; i++)
        (void)nib_system_remove_tree(nib_path("%s/%s", staging->path, PARTS[i]).text);
    if (staging->lock >= 0) close(staging->lock);
    (void)rmdir(staging->path);
    staging->path = NULL;
}

// Nothing moves if the user has since put a file of one of the names there.
static nib_status recover(nib_context *context, struct pool *pool, struct staging *staging,
                          const char *folder) {
    bool is_out = nib_exists(nib_path("%s/gone", staging->path).text);
    struct path outside = nib_path("%s/%s", staging->path, is_out ? "new" : "old");
    if (!nib_exists(outside.text)) return NIB_OK;
    staging->is_needed = true;
    struct list names = {0};
    TRY(nib_list_tree(context, pool, outside.text, "", &names));
    for (size_t i = 0; i < names.count; i++)
        if (nib_exists(nib_path("%s/%s", folder, name_at(&names, i)).text)) return NIB_OK;
    sort(&names);
    staging->is_needed = !move_in(&(struct transfer){folder, outside.text, &names, 0});
    return NIB_OK;
}

nib_status nib_staging_sweep(nib_context *context, struct pool *pool, const char *folder) {
    struct list names = {0};
    nib_status status = nib_list_folder(context, pool, folder, "", &names);
    if (status == NIB_IO_ERROR) return NIB_OK; // a folder can be writable without being readable
    for (size_t i = 0; i < names.count && status == NIB_OK; i++) {
        if (!is_among(name_at(&names, i), PREFIX "??????")) continue;
        struct path path = nib_path("%s/%s", folder, name_at(&names, i));
        struct stat found;
        if (lstat(path.text, &found) != 0 || !S_ISDIR(found.st_mode) || found.st_uid != geteuid())
            continue;
        struct staging left = {path.text, .lock = open(nib_path("%s/lock", path.text).text,
                                                       O_RDWR | O_CLOEXEC | O_NOFOLLOW)};
        if (left.lock < 0) continue;
        left.is_needed = flock(left.lock, LOCK_EX | LOCK_NB) != 0;
        if (!left.is_needed) status = recover(context, pool, &left, folder);
        nib_staging_remove(&left);
    }
    return status;
}
