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

template <class Parameter>
void launch_with(void (*body)(Parameter), launch_shape shape, const Parameter &given) {
    auto call = [](const void *function, const void *parameter) {
        reinterpret_cast<void (*)(Parameter)>(const_cast<void *>(function))(
            *static_cast<const Parameter *>(parameter));
    };
    int previous = 0;
    nib_device_select(open_machine().device, &previous);
    nib_device_launch(reinterpret_cast<const void *>(body), call, shape, &given, sizeof(Parameter),
                      open_machine().stream);
    nib_device_select(previous, &previous);
}

inline void launch(kernel *body, launch_shape shape, uint32_t *global) {
    launch_with(body, shape, global);
}

#endif
