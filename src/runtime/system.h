// Everything that depends on the operating system.
#ifndef NIB_RUNTIME_SYSTEM_H
#define NIB_RUNTIME_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// How many CPUs this thread may use, by its affinity and its process's cgroup quota.
int nib_system_cpus(void);

// In nanoseconds, on a clock that never goes back.
int64_t nib_system_time(void);

// The nanoseconds that this thread has spent waiting for a CPU, or 0 if the kernel does not tell.
int64_t nib_system_delay(void);

// Whether memory comes in several nodes, each nearer to some of the CPUs.
bool nib_system_has_nodes(void);

long nib_system_process(void);

// Whether this process came from fork() with no exec() since.
bool nib_system_is_forked(void);

#ifdef __aarch64__
enum arm_feature { ARM_DOTPROD, ARM_I8MM };

// Whether the CPU has it and the operating system allows it.
bool nib_system_has(enum arm_feature feature);
#endif

// Memory for free(). Large blocks ask for huge pages, which weights stream faster from.
void *nib_system_allocate(size_t bytes, size_t alignment);

#endif
