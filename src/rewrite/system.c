#define _GNU_SOURCE // NOLINT: the C library's own switch for renameat2, fallocate and nftw
#include "rewrite/system.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

#ifdef __APPLE__

int nib_system_exchange(const char *one, const char *other) {
    return renamex_np(one, other, RENAME_SWAP);
}

int nib_system_reserve(int file, int64_t bytes) { return ftruncate(file, bytes); }

void nib_system_start_flush(int file, int64_t offset, int64_t bytes) {
    (void)file, (void)offset, (void)bytes;
}

#else

int nib_system_exchange(const char *one, const char *other) {
    return renameat2(AT_FDCWD, one, AT_FDCWD, other, RENAME_EXCHANGE);
}

int nib_system_reserve(int file, int64_t bytes) {
    if (bytes == 0 || fallocate(file, 0, 0, bytes) == 0) return 0;
    return errno == ENOSPC || errno == EDQUOT ? -1 : ftruncate(file, bytes);
}

void nib_system_start_flush(int file, int64_t offset, int64_t bytes) {
    (void)sync_file_range(file, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

#endif

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

int nib_system_remove_tree(const char *path) {
    enum { OPEN_FOLDERS = 8 };
    return nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}
