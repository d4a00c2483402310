// Launches a test's own kernel on the emulator.
#ifndef TESTS_CUDA_SELF_LAUNCH_H
#define TESTS_CUDA_SELF_LAUNCH_H

#include "cuda/common/device.h"
#include "machine.h"

using kernel = void(uint32_t *global);

inline void select_card() {
    int previous = 0;
    nib_device_select(open_machine().device, &previous);
}

inline void launch(kernel *body, launch_shape shape, uint32_t *global) {
    auto call = [](const void *function, const void *parameter) {
        reinterpret_cast<kernel *>(const_cast<void *>(function))(
            *static_cast<uint32_t *const *>(parameter));
    };
    int previous = 0;
    nib_device_select(open_machine().device, &previous);
    nib_device_launch(reinterpret_cast<const void *>(body), call, shape, &global, sizeof global,
                      open_machine().stream);
    nib_device_select(previous, &previous);
}

#endif
