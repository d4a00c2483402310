#define _GNU_SOURCE // NOLINT: the C library's own switch for fallocate
#include "rewrite/system.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int nib_system_flush(const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return -1;
    int result = fsync(file), error = errno;
    close(file);
    errno = error;
    return result;
}

int nib_system_reserve(int file, int64_t bytes) {
    if (bytes == 0 || fallocate(file, 0, 0, bytes) == 0) return 0;
    return errno == ENOSPC || errno == EDQUOT ? -1 : ftruncate(file, bytes);
}

void nib_system_start_flush(int file, int64_t offset, int64_t bytes) {
    (void)sync_file_range(file, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

// It cleans up after memory has run out, so it cannot use nftw or opendir, which allocate.
static int remove_within(int parent, const char *name) {
    if (unlinkat(parent, name, 0) == 0) return 0;
    int folder = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0) return -1;
    _Alignas(struct dirent64) char entries[1024];
    for (long bytes; (bytes = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;)
        for (long at = 0; at < bytes;) {
            const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
            if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
                (void)remove_within(folder, entry->d_name);
            at += entry->d_reclen;
        }
    close(folder);
    return unlinkat(parent, name, AT_REMOVEDIR);
}

int nib_system_remove_tree(const char *path) { return remove_within(AT_FDCWD, path); }
