#include "rewrite/folder.h"

#include "conventions/names.h"
#include "rewrite/system.h"

#include <fcntl.h>
#include <unistd.h>

#define UNFINISHED "%s/new/%s.partial"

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
    return nib_path("%.*s", (int)(last_part(folder->path, '/') - folder->path), folder->path);
}

nib_status nib_folder_begin(struct folder *folder) {
    struct path home = folder->exists ? nib_path("%s", folder->path) : parent_of(folder);
    if (!folder->exists) TRY(nib_staging_sweep(folder->context, folder->pool, home.text));
    if (!nib_staging_create(folder->pool, &folder->staging, home.text)) {
        NEED(errno != ENOMEM);
        return cannot_write(folder->context, folder,
                            folder->exists ? "in this folder" : "in the folder above it");
    }
    if (!folder->exists) return NIB_OK;
    return nib_staging_claim(folder->context, folder->pool, &folder->staging, folder->path);
}

nib_status nib_folder_create(struct folder *folder, const char *name, int64_t bytes) {
    NEED(APPEND(folder->pool, &folder->files, const char *, name));
    if (!folder->path) return NIB_OK;
    nib_make_subfolders(nib_path("%s/new", folder->staging.path).text, name);
    int file = open(nib_path(UNFINISHED, folder->staging.path, name).text,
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
                            struct file_range place, const void *data) {
    if (!folder->path) return NIB_OK;
    int file = open(nib_path(UNFINISHED, folder->staging.path, name).text, O_WRONLY | O_CLOEXEC);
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
    return nib_folder_write(folder->context, folder, name,
                            (struct file_range){.bytes = (int64_t)bytes}, data);
}

static nib_status flush_files(const struct folder *folder) {
    for (size_t i = 0; i < folder->files.count; i++) {
        const char *name = name_at(&folder->files, i);
        if (nib_system_flush(nib_path(UNFINISHED, folder->staging.path, name).text) != 0)
            return cannot_write(folder->context, folder, name);
    }
    return NIB_OK;
}

nib_status nib_folder_commit(struct folder *folder) {
    struct staging *staging = &folder->staging;
    struct list *names = &folder->files;
    TRY(flush_files(folder));

    // Hours may have passed, in which something may have been put there.
    TRY(nib_folder_review(folder));
    if (folder->exists)
        TRY(nib_staging_claim(folder->context, folder->pool, staging, folder->path));
    struct path built = nib_path("%s/new", staging->path);
    for (size_t i = 0; i < names->count; i++)
        if (rename(nib_path(UNFINISHED, staging->path, name_at(names, i)).text,
                   nib_path("%s/%s", built.text, name_at(names, i)).text) != 0)
            return cannot_write(folder->context, folder, name_at(names, i));
    (void)nib_system_flush(built.text); // not every file system flushes folders
    if (folder->exists ? !nib_staging_swap(staging, folder->path, &folder->old, names)
                       : rename(built.text, folder->path) != 0)
        return cannot_write(folder->context, folder, "the folder");
    (void)nib_system_flush(folder->exists ? folder->path : parent_of(folder).text);
    return NIB_OK;
}

struct path nib_path_beside(const struct folder *folder, const char *name) {
    return nib_path("%s%s", parent_of(folder).text, name);
}

nib_status nib_files_commit(struct folder *folder) {
    const struct list *names = &folder->files;
    TRY(flush_files(folder));
    for (size_t i = 0; i < names->count; i++) TRY(nib_files_review(folder, name_at(names, i)));
    // Without its first part, an older model cannot load as a mixture with the new one.
    if (names->count > 1) (void)unlink(nib_path_beside(folder, name_at(names, 0)).text);
    for (size_t i = names->count; i-- > 0;) {
        const char *name = name_at(names, i);
        if (rename(nib_path(UNFINISHED, folder->staging.path, name).text,
                   nib_path_beside(folder, name).text) != 0)
            return cannot_write(folder->context, folder, name);
    }
    for (size_t i = 0; i < folder->old.count; i++)
        (void)unlink(nib_path_beside(folder, name_at(&folder->old, i)).text);
    (void)nib_system_flush(parent_of(folder).text);
    return NIB_OK;
}

void nib_folder_end(struct folder *folder) {
    nib_staging_remove(&folder->staging);
    for (size_t i = folder->parents.count; i > 0; i--)
        (void)rmdir(name_at(&folder->parents, i - 1)); // unless the output is in it
}
