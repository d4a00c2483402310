#define _GNU_SOURCE // NOLINT: the C library's own switch for sched_getaffinity
#include "runtime/system.h"

#include "runtime/numbers.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifdef _OPENMP
#include <omp.h>
#endif

long nib_system_process(void) { return getpid(); }

enum { HUGE_PAGE = 2 << 20, TEXT_BYTES = 4096, MOST_CPUS = 8192 };

// Leaves `text` empty if the file cannot be read. Unlike stdio, this cannot run out of memory.
static void read_text(const char *folder, const char *name, char text[TEXT_BYTES]) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    int file = length < PATH_MAX ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    text[file < 0 ? 0 : larger(read(file, text, TEXT_BYTES - 1), 0)] = '\0';
    if (file >= 0) close(file);
}

// The CPUs' worth of time that one cgroup grants. Version 2 keeps both figures in one file.
static int64_t cgroup_quota(const char *folder, bool version_2) {
    char text[TEXT_BYTES], *rest = text;
    read_text(folder, version_2 ? "cpu.max" : "cpu.cfs_quota_us", text);
    int64_t quota = strtoll(text, &rest, 10);
    if (!version_2) read_text(folder, "cpu.cfs_period_us", text);
    int64_t period = strtoll(version_2 ? rest : text, NULL, 10);
    return quota > 0 && period > 0 ? divide_up(quota, period) : INT_MAX;
}

// The tightest quota from a cgroup up to the root of its hierarchy.
static int64_t inherited_quota(const char *group, bool version_2) {
    const char *root = version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    char folder[PATH_MAX];
    (void)snprintf(folder, sizeof folder, "%s%s", root, group);
    int64_t quota = INT_MAX;
    for (; strlen(folder) >= strlen(root); *strrchr(folder, '/') = '\0')
        quota = smaller(quota, cgroup_quota(folder, version_2));
    return quota;
}

static int64_t process_quota(void) {
    char text[TEXT_BYTES], *rest = text;
    read_text("/proc/self", "cgroup", text);
    int64_t quota = INT_MAX;
    while (rest) { // each line is "id:controller,controller:/group"
        char *line = strsep(&rest, "\n");
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        while (line && controllers) {
            const char *name = strsep(&controllers, ",");
            if (!*name || strcmp(name, "cpu") == 0)
                quota = smaller(quota, inherited_quota(line, !*name));
        }
    }
    return quota;
}

int nib_system_cpus(void) {
    cpu_set_t sets[MOST_CPUS / CPU_SETSIZE];
    int allowed = sched_getaffinity(0, sizeof sets, sets) == 0 ? CPU_COUNT_S(sizeof sets, sets) : 1;
#ifdef _OPENMP
    // OMP_PROC_BIND pins this thread to one of the CPUs that the process was given.
    if (omp_get_proc_bind() != omp_proc_bind_false) allowed = omp_get_num_procs();
#endif
    return (int)smaller(allowed, process_quota());
}

bool nib_system_has_nodes(void) { return access("/sys/devices/system/node/node1", F_OK) == 0; }

int64_t nib_system_time(void) {
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t nib_system_delay(void) {
    char text[TEXT_BYTES];
    read_text("/proc/thread-self", "schedstat", text);
    const char *second = strchr(text, ' ');
    return second ? strtoll(second, NULL, 10) : 0;
}

bool nib_system_is_forked(void) {
    enum { FIELDS_FROM_NAME_TO_FLAGS = 7, PF_FORKNOEXEC = 0x40 };
    char text[TEXT_BYTES];
    read_text("/proc/self", "stat", text);
    const char *field = strrchr(text, ')'); // the name before it may hold spaces
    for (int i = 0; field && i < FIELDS_FROM_NAME_TO_FLAGS; i++) field = strchr(field + 1, ' ');
    return field && (strtoul(field, NULL, 10) & PF_FORKNOEXEC);
}

void *nib_system_allocate(size_t bytes, size_t alignment) {
    bool huge = bytes >= HUGE_PAGE;
    void *memory = NULL;
    if (posix_memalign(&memory, huge ? HUGE_PAGE : alignment, bytes) != 0) return NULL;
    if (huge) (void)madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

#ifdef __aarch64__
bool nib_system_has(enum arm_feature feature) {
    return feature == ARM_DOTPROD ? getauxval(AT_HWCAP) & HWCAP_ASIMDDP
                                  : getauxval(AT_HWCAP2) & HWCAP2_I8MM;
}
#endif
