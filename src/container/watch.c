#define _GNU_SOURCE // NOLINT: the C library's own switch for MAP_ANONYMOUS and SA_ONSTACK
#include "container/watch.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

// A mapping. Each watched context also has one without a path, which stands for itself.
struct watched {
    struct watched *next;
    const nib_context *context;
    const char *bytes; // NULL once it is unmapped
    size_t size;
    struct stat file;
    bool has_fired;
    char path[];
};

static struct watched *all;
static struct sigaction previous;
static bool is_installed;
static size_t page_bytes;

// A handler may not take a mutex. This lock names its process, so that a forked child can tell
// that the holder did not come along.
static _Atomic pid_t holder;

static void lock(void) {
    for (pid_t self = getpid(); atomic_exchange(&holder, self) == self;) sched_yield();
}

static void unlock(void) { holder = 0; }

// No thread reads a mapping while it holds the lock, so a fault never waits for its own thread.
static bool fill_with_zeros(const void *address) {
    bool filled = false;
    lock();
    for (struct watched *one = all; one && !filled; one = one->next) {
        size_t offset = (uintptr_t)address - (uintptr_t)one->bytes;
        if (!one->bytes || offset >= one->size) continue;
        offset -= offset % page_bytes;
        one->has_fired = true;
        filled = mmap((void *)(one->bytes + offset), one->size - offset, PROT_READ,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
    }
    unlock();
    return filled;
}

static void handle(int number, siginfo_t *info, void *state) {
    int error = errno;
    bool is_fault = info->si_code == BUS_ADRERR,
         is_ours = is_fault && fill_with_zeros(info->si_addr);
    errno = error;
    if (is_ours || (previous.sa_handler == SIG_IGN && info->si_code <= 0)) return;
    if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) {
        (void)signal(number, SIG_DFL);
        (void)raise(number);
    } else if (previous.sa_flags & SA_SIGINFO) {
        previous.sa_sigaction(number, info, state);
    } else {
        previous.sa_handler(number);
    }
}

// A handler that the program put over ours stays. It may pass signals on to ours, so ours must not
// later go over it in turn.
static void update_handler(void) {
    struct sigaction now, ours = {.sa_sigaction = handle, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGBUS, NULL, &now);
    if (now.sa_handler == SIG_DFL || now.sa_handler == SIG_IGN) is_installed = false;
    if (all && !is_installed && now.sa_sigaction != handle) {
        page_bytes = (size_t)sysconf(_SC_PAGESIZE);
        previous = now;
        is_installed = sigaction(SIGBUS, &ours, NULL) == 0;
    } else if (!all && now.sa_sigaction == handle) {
        is_installed = sigaction(SIGBUS, &previous, NULL) != 0;
    }
}

static nib_status add(nib_context *context, const struct mapping *mapping,
                      const struct stat *file) {
    size_t path_bytes = strlen(mapping->path) + 1;
    struct watched *one = malloc(sizeof *one + path_bytes);
    if (!one) return FAIL(context, NIB_OUT_OF_MEMORY, "out of memory");
    *one = (struct watched){NULL, context, mapping->bytes, mapping->size, *file, false};
    memcpy(one->path, mapping->path, path_bytes);
    lock();
    one->next = all;
    all = one;
    update_handler();
    unlock();
    return NIB_OK;
}

// The context's first mapping after `one`, or of all. Only the context's own thread removes it.
static struct watched *next_of(const nib_context *context, struct watched *one) {
    lock();
    for (one = one ? one->next : all; one && one->context != context;) one = one->next;
    unlock();
    return one;
}

nib_status nib_watch_begin(nib_context *context) {
    return add(context, &(struct mapping){.path = ""}, &(struct stat){0});
}

void nib_watch_end(const nib_context *context) {
    lock();
    for (struct watched **link = &all; *link;) {
        struct watched *one = *link;
        if (one->context == context) {
            *link = one->next;
            free(one);
        } else {
            link = &one->next;
        }
    }
    update_handler();
    unlock();
}

nib_status nib_watch_add(nib_context *context, const struct mapping *mapping,
                         const struct stat *file) {
    return next_of(context, NULL) ? add(context, mapping, file) : NIB_OK;
}

void nib_watch_forget(const struct mapping *mapping) {
    lock();
    for (struct watched *one = all; one; one = one->next)
        if (one->bytes == mapping->bytes) one->bytes = NULL;
    unlock();
}

bool nib_watch_has_fired(const nib_context *context) {
    bool has_fired = false;
    lock();
    for (const struct watched *one = all; one; one = one->next)
        has_fired |= one->context == context && one->has_fired;
    unlock();
    return has_fired;
}

// A file that was removed, or replaced by another, is still mapped as it was.
static bool has_changed(const struct watched *one) {
    const struct stat *then = &one->file;
    struct stat now;
    return one->bytes && stat(one->path, &now) == 0 && now.st_dev == then->st_dev &&
           now.st_ino == then->st_ino &&
           ((size_t)now.st_size != one->size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != then->st_mtim.tv_nsec);
}

nib_status nib_watch_check(nib_context *context, nib_status status) {
    for (struct watched *one = next_of(context, NULL); one; one = next_of(context, one)) {
        if (has_changed(one)) return FAIL_IN(context, one->path, NIB_IO_ERROR, CHANGED_MEANWHILE);
        if (one->has_fired)
            return FAIL_IN(context, one->path, NIB_IO_ERROR,
                           "part of the file could not be read: it was truncated, or its disk "
                           "failed");
    }
    return status;
}
