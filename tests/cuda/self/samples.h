// Each of the emulator's checks must fire on a kernel with that fault, in every order of threads,
// and none on the kernel that mends it.
#ifndef TESTS_CUDA_SELF_SAMPLES_H
#define TESTS_CUDA_SELF_SAMPLES_H

#include "launch.h"

#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <sys/wait.h>
#include <unistd.h>

inline volatile uint32_t *shared() { return reinterpret_cast<uint32_t *>(shared_memory()); }
inline uint32_t read(const volatile uint32_t *word) { return *word; }
inline words4 *as_words4(void *memory) { return static_cast<words4 *>(memory); }
inline void idle(uint32_t *) {}

struct sample {
    const char *name, *message; // no message: it must pass
    kernel *body;
    bool is_host = false;
};

// Runs it in a child, which a fault ends.
inline bool behaves(const sample &tried, unsigned order, launch_shape shape, uint32_t *global) {
    int ends[2];
    if (pipe(ends) != 0) abort();
    pid_t child = fork();
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        vary_order(order);
        tried.is_host ? tried.body(global) : launch(tried.body, shape, global);
        _exit(0);
    }
    close(ends[1]);
    std::string said;
    char text[4096];
    for (ssize_t count = 0; (count = ::read(ends[0], text, sizeof text)) > 0;)
        said.append(text, count);
    close(ends[0]);
    int status = 0;
    waitpid(child, &status, 0);
    if (tried.message ? status != 0 && said.find(tried.message) != said.npos : status == 0)
        return true;
    (void)fprintf(stderr, "FAILED %s, in order %u: expected %s, got:\n%s\n", tried.name, order,
                  tried.message ? tried.message : "no fault", said.c_str());
    return false;
}

// The samples that are kernels are launched with `shape`.
inline bool all_behave(std::span<const sample> samples, launch_shape shape, uint32_t *global) {
    bool passed = true;
    for (const sample &tried : samples)
        for (unsigned order = 0; order < 3; order++) passed &= behaves(tried, order, shape, global);
    return passed;
}

#endif
