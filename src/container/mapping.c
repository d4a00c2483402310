#include "container/mapping.h"

#include "container/watch.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static nib_status map_descriptor(nib_context *context, int descriptor, struct mapping *mapping) {
    struct stat file;
    if (fstat(descriptor, &file) != 0 || !S_ISREG(file.st_mode))
        return FAIL_IN(context, mapping->path, NIB_IO_ERROR, "not a regular file");
    if (file.st_size == 0) return NIB_OK;

    void *bytes = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED && errno == ENOMEM) return nib_system_error(context, mapping->path);
    if (bytes == MAP_FAILED)
        return FAIL_IN(context, mapping->path, NIB_IO_ERROR, "cannot map: %s", strerror(errno));
    struct mapping mapped = {mapping->path, bytes, (size_t)file.st_size};
    nib_status status = nib_watch_add(context, &mapped, &file);
    if (status == NIB_OK)
        *mapping = mapped;
    else
        munmap(bytes, mapped.size);
    return status;
}

nib_status nib_map(nib_context *context, struct mapping *mapping) {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    int descriptor = open(mapping->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return nib_system_error(context, mapping->path);
    nib_status status = map_descriptor(context, descriptor, mapping);
    close(descriptor);
    return status;
}

void nib_unmap(const struct mapping *mapping) {
    if (!mapping->bytes) return;
    nib_watch_forget(mapping);
    munmap((void *)mapping->bytes, mapping->size);
}

bool nib_begins_with(const struct mapping *mapping, const char *start) {
    return mapping->size >= strlen(start) && memcmp(mapping->bytes, start, strlen(start)) == 0;
}

size_t nib_byte_order_mark(const struct mapping *mapping) {
    static const char MARK[] = "\xEF\xBB\xBF";
    return nib_begins_with(mapping, MARK) ? strlen(MARK) : 0;
}

nib_status nib_join(nib_context *context, const char *folder, size_t folder_length,
                    const char *name, char path[PATH_MAX]) {
    const char *slash = folder_length && folder[folder_length - 1] != '/' ? "/" : "";
    if (snprintf(path, PATH_MAX, "%.*s%s%s", (int)folder_length, folder, slash, name) < PATH_MAX)
        return NIB_OK;
    return FAIL_IN(context, folder, NIB_IO_ERROR, "the path to " QUOTED " is too long", name);
}

void nib_release_pages(const void *data, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), lead = (uintptr_t)data % page;
    // A smaller tensor shares its page with others, which would only fault it back in.
    if (bytes >= page) (void)madvise((char *)data - lead, lead + bytes, MADV_DONTNEED);
}
