// The file calls that differ between systems. Each gives 0, or -1 and errno.
#ifndef NIB_REWRITE_SYSTEM_H
#define NIB_REWRITE_SYSTEM_H

#include <stdint.h>

// Puts a file or a folder on the disk.
int nib_system_flush(const char *path);

// Sets a new file's size. Where the file system can, this claims the space, so that a disk which
// is too small shows at once.
int nib_system_reserve(int file, int64_t bytes);

// Starts a range on its way to the disk, so that the last fsync has little to wait for.
void nib_system_start_flush(int file, int64_t offset, int64_t bytes);

// Removes a folder and all in it. No link is followed.
int nib_system_remove_tree(const char *path);

#endif
