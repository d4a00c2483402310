#include "fiber.h"

#include <cstdlib>
#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace emulator {
namespace {

enum { GUARD_BYTES = 64 << 10, COLOR_BYTES = 17 * 64, COLORS = 64 };

fiber *leaving, *arriving;

void arrive(void *fake_stack) {
    __sanitizer_finish_switch_fiber(fake_stack, &leaving->stack, &leaving->stack_bytes);
}

void begin() {
    arrive(nullptr);
    void (*entry)() = arriving->entry;
    arriving->entry = nullptr;
    entry();
}

// __builtin_longjmp may not share a function with __builtin_setjmp.
__attribute__((noinline)) void jump(fiber &to) {
    if (!to.entry) __builtin_longjmp(to.registers, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {const_cast<void *>(to.stack), 0, to.stack_bytes};
    makecontext(&context, begin, 0);
    setcontext(&context);
}

} // namespace

fiber new_fiber(void (*entry)()) {
    void *pages = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages, GUARD_BYTES, PROT_NONE) != 0) abort();
    // Stacks whose tops lay a power of two apart would all want the same few lines of the cache.
    static size_t count;
    size_t bytes = STACK_BYTES - count++ % COLORS * COLOR_BYTES;
    return {{}, static_cast<char *>(pages) + GUARD_BYTES, bytes, entry};
}

void switch_fiber(fiber &from, fiber &to) {
    if (&from == &to) return;
    void *fake_stack = nullptr;
    leaving = &from;
    arriving = &to;
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
    if (!__builtin_setjmp(from.registers)) jump(to);
    arrive(fake_stack);
}

} // namespace emulator
