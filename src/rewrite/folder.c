#include "rewrite/folder.h"

#include "checkpoint/names.h"
#include "rewrite/system.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define STAGING_PREFIX ".nibblas-partial-"
#define UNFINISHED "%s/new/%s.partial"

// Returned by value, so that one call can take two. Empty, and so of no file, if it is too long.
struct path {
    char text[PATH_MAX];
};

__attribute__((format(printf, 1, 2))) static struct path path(const char *format, ...) {
    struct path made;
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(made.text, PATH_MAX, format, arguments) >= PATH_MAX) made.text[0] = '\0';
    va_end(arguments);
    return made;
}

static nib_status cannot_write(nib_context *context, const struct folder *folder,
                               const char *name) {
    return FAIL_IN(context, folder->path, NIB_IO_ERROR, "cannot write %s: %s", name,
                   strerror(errno));
}

// Closes a file after a step that succeeded or not, and keeps the first error.
static bool close_after(int file, bool succeeded) {
    int error = errno;
    bool closed = file >= 0 && close(file) == 0;
    if (!succeeded) errno = error;
    return succeeded && closed;
}

static struct path parent_of(const struct folder *folder) {
    return path("%.*s", (int)(last_part(folder->path, '/') - folder->path), folder->path);
}

// The lock goes last, so that a removal which is itself cut short gets finished.
static void remove_staging(const char *staging, int lock) {
    (void)nib_system_remove_tree(path("%s/new", staging).text);
    (void)unlink(path("%s/lock", staging).text);
    if (lock >= 0) close(lock);
    (void)rmdir(staging);
}

static void sweep_leftovers(const char *parent) {
    DIR *listing = opendir(parent);
    if (!listing) return;
    for (const struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
        if (!is_among(entry->d_name, STAGING_PREFIX "??????")) continue;
        struct path staging = path("%s%s", parent, entry->d_name);
        struct stat status;
        if (lstat(staging.text, &status) != 0 || !S_ISDIR(status.st_mode) ||
            status.st_uid != geteuid())
            continue;
        int lock = open(path("%s/lock", staging.text).text, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
        if (lock < 0) continue;
        if (flock(lock, LOCK_EX | LOCK_NB) == 0)
            remove_staging(staging.text, lock);
        else
            close(lock);
    }
    closedir(listing);
}

nib_status nib_folder_begin(struct folder *folder) {
    struct path parent = parent_of(folder);
    sweep_leftovers(parent.text);
    char *staging = nib_pool_print(folder->pool, "%s" STAGING_PREFIX "XXXXXX", parent.text);
    NEED(staging);
    if (!mkdtemp(staging)) return cannot_write(folder->context, folder, "beside it");
    folder->staging = staging;

    // The lock takes its name once it is held, so no other run can win it first. A file system
    // without locks refuses that run too.
    struct path first_name = path("%s/new", staging);
    folder->lock = open(first_name.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    (void)flock(folder->lock, LOCK_EX | LOCK_NB);
    if (folder->lock < 0 || rename(first_name.text, path("%s/lock", staging).text) != 0 ||
        mkdir(first_name.text, 0777) != 0)
        return cannot_write(folder->context, folder, "beside it");
    return NIB_OK;
}

nib_status nib_folder_create(struct folder *folder, const char *name, int64_t bytes) {
    NEED(APPEND(folder->pool, &folder->files, const char *, name));
    const char *slash = strchr(name, '/');
    if (slash)
        (void)mkdir(path("%s/new/%.*s", folder->staging, (int)(slash - name), name).text, 0777);
    int file = open(path(UNFINISHED, folder->staging, name).text,
                    O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (close_after(file, file >= 0 && nib_system_reserve(file, bytes) == 0)) return NIB_OK;
    return cannot_write(folder->context, folder, name);
}

static bool write_all(int file, int64_t offset, const char *data, int64_t bytes) {
    enum { WORTH_FLUSHING = 256 << 10 };
    for (int64_t done = 0; done < bytes;) {
        ssize_t written = pwrite(file, data + done, (size_t)(bytes - done), offset + done);
        if (written < 0 && errno != EINTR) return false;
        if (written > 0) done += written;
    }
    if (bytes >= WORTH_FLUSHING) nib_system_start_flush(file, offset, bytes);
    return true;
}

// A file is open only for one write, since there may be more shards than descriptors.
nib_status nib_folder_write(nib_context *context, const struct folder *folder, const char *name,
                            struct place place, const void *data) {
    int file = open(path(UNFINISHED, folder->staging, name).text, O_WRONLY | O_CLOEXEC);
    bool written = file >= 0;
    int64_t lines = place.stride * place.lines > place.bytes ? place.lines : 1;
    int64_t run = place.bytes / lines;
    for (int64_t i = 0; written && i < lines; i++)
        written =
            write_all(file, place.offset + i * place.stride, (const char *)data + i * run, run);
    return close_after(file, written) ? NIB_OK : cannot_write(context, folder, name);
}

nib_status nib_folder_add(struct folder *folder, const char *name, const void *data, size_t bytes) {
    TRY(nib_folder_create(folder, name, (int64_t)bytes));
    return nib_folder_write(folder->context, folder, name, (struct place){.bytes = (int64_t)bytes},
                            data);
}

static bool flush(const char *name) {
    int file = open(name, O_RDONLY | O_CLOEXEC);
    return close_after(file, file >= 0 && fsync(file) == 0);
}

// Leaves the old output at `built`. Where it takes three steps, the old output waits under a
// visible name that no run removes.
static bool swap_in(const struct folder *folder, const char *built) {
    struct stat old;
    if (stat(folder->path, &old) == 0) (void)chmod(built, old.st_mode & 07777);
    if (!folder->replaces) return rename(built, folder->path) == 0;
    if (nib_system_exchange(built, folder->path) == 0) return true;
    struct path aside = path("%s.replaced-%s", folder->path, last_part(folder->staging, '-'));
    if (rename(folder->path, aside.text) != 0) return false;
    bool placed = rename(built, folder->path) == 0;
    int error = errno;
    (void)rename(aside.text, placed ? built : folder->path);
    errno = error;
    return placed;
}

nib_status nib_folder_commit(struct folder *folder) {
    const char *const *names = (const char *const *)folder->files.items;
    struct path built = path("%s/new", folder->staging);
    for (size_t i = 0; i < folder->files.count; i++)
        if (!flush(path(UNFINISHED, folder->staging, names[i]).text))
            return cannot_write(folder->context, folder, names[i]);
    for (size_t i = 0; i < folder->files.count; i++)
        if (rename(path(UNFINISHED, folder->staging, names[i]).text,
                   path("%s/%s", built.text, names[i]).text) != 0)
            return cannot_write(folder->context, folder, names[i]);
    (void)flush(built.text); // not every file system flushes folders
    if (!swap_in(folder, built.text)) return cannot_write(folder->context, folder, "the folder");
    (void)flush(parent_of(folder).text);
    return NIB_OK;
}

void nib_folder_end(struct folder *folder) {
    if (folder->staging) remove_staging(folder->staging, folder->lock);
    folder->staging = NULL;
}
