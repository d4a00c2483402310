// Sees every load and store of a kernel. Kernels are compiled to call ASan for each one, and the
// linker sends those calls here first.
#include "device_memory.h"
#include "fiber.h"
#include "shared_memory.h"
#include "threads.h"
#include "warpgroups.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker and ASan choose these names
extern "C" const char __executable_start[], __init_array_start[];

namespace emulator {
namespace {

bool is_within(const void *address, const void *begin, size_t bytes) {
    return uintptr_t(address) - uintptr_t(begin) < bytes;
}

// The compiler puts the literals and constant tables of a kernel here.
bool is_constant(const void *address) {
    return is_within(address, __executable_start,
                     uintptr_t(__init_array_start) - uintptr_t(__executable_start));
}

void inspect_memory(const void *address, size_t bytes, access kind) {
    const grid *launched = here.launched;
    if (is_device_memory(address) && kind == access::WRITE)
        return record_device_write(address, bytes);
    if (is_device_memory(address)) return record_device_read(address, bytes, cache::ORDINARY);
    if (is_shared_memory(address)) return record_shared_access(address, bytes, kind);
    if (kind == access::READ &&
        (is_within(address, launched->parameter, launched->parameter_bytes) ||
         is_constant(address)))
        return;
    fault("a kernel %s %p, which is host memory", kind == access::READ ? "reads" : "writes",
          address);
}

inline void inspect(const void *address, size_t bytes, access kind) {
    if (!here.launched) return;
    if (uintptr_t(address) - here.stack >= STACK_BYTES) return inspect_memory(address, bytes, kind);
    if (watches_registers) record_register_access(address, bytes);
}

} // namespace
} // namespace emulator

#define WRAP(name, kind, bytes, parameters, arguments)                                             \
    extern "C" void __real___asan_##name parameters;                                               \
    extern "C" void __wrap___asan_##name parameters {                                              \
        emulator::inspect(address, bytes, emulator::access::kind);                                 \
        __real___asan_##name arguments;                                                            \
    }
#define WRAP_SIZE(bytes)                                                                           \
    WRAP(load##bytes, READ, bytes, (void *address), (address))                                     \
    WRAP(store##bytes, WRITE, bytes, (void *address), (address))

WRAP_SIZE(1)
WRAP_SIZE(2)
WRAP_SIZE(4)
WRAP_SIZE(8)
WRAP_SIZE(16)
WRAP(loadN, READ, bytes, (void *address, size_t bytes), (address, bytes))
WRAP(storeN, WRITE, bytes, (void *address, size_t bytes), (address, bytes))
// NOLINTEND(bugprone-reserved-identifier)
