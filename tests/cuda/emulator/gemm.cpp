#include "gemm.h"

#include "device_memory.h"
#include "halves.h"
#include "overlap.h"
#include "threads.h"

#include <cstring>

namespace emulator {
namespace {

enum { ROW_ALIGNMENT = 16, WORKSPACE_ALIGNMENT = 256 };

void check_matrix(const char *name, const void *data, nib_dtype dtype, int64_t rows,
                  int64_t columns, int64_t stride,
                  void (*record)(const void *, size_t) = record_kernel_read) {
    int64_t size = dtype == NIB_F32 ? 4 : 2;
    if (rows < 1 || columns < 1 || stride < columns || stride * size % ROW_ALIGNMENT)
        fault("%s is %ld x %ld with a stride of %ld", name, rows, columns, stride);
    require_device_memory(data, ((rows - 1) * stride + columns) * size, ROW_ALIGNMENT, name);
    for (int64_t row = 0; row < rows; row++)
        record(static_cast<const char *>(data) + row * stride * size, columns * size);
}

float load(const void *data, nib_dtype dtype, int64_t index) {
    if (dtype == NIB_F32) return static_cast<const float *>(data)[index];
    return widen(dtype, static_cast<const uint16_t *>(data)[index]);
}

void check_problem(const gemm &p) {
    if (p.dtype == NIB_F32 || (p.y_dtype != p.dtype && p.y_dtype != NIB_F32))
        fault("cuBLASLt from dtype %d to %d", int(p.dtype), int(p.y_dtype));
    check_matrix("cuBLASLt's x", p.x, p.dtype, p.rows, p.inputs, p.x_stride);
    check_matrix("cuBLASLt's w", p.w, p.dtype, p.outputs, p.inputs, p.w_stride);
    check_matrix("cuBLASLt's y", p.y, p.y_dtype, p.rows, p.outputs, p.y_stride,
                 record_kernel_write);
    if (p.bias) check_matrix("cuBLASLt's bias", p.bias, p.y_dtype, 1, p.outputs, p.y_stride);
    if (!p.workspace_bytes) return;
    record_kernel_write(p.workspace, p.workspace_bytes);
    require_device_memory(p.workspace, p.workspace_bytes, WORKSPACE_ALIGNMENT,
                          "cuBLASLt's workspace");
}

} // namespace

void run_gemm(const gemm &p) {
    begin_kernel(false);
    check_problem(p);
    on_device access;
    if (p.workspace_bytes) memset(p.workspace, 0xFF, p.workspace_bytes);
    for (int64_t m = 0; m < p.rows; m++) {
        for (int64_t n = 0; n < p.outputs; n++) {
            float sum = p.bias ? load(p.bias, p.y_dtype, n) : 0;
            for (int64_t k = 0; k < p.inputs; k++)
                sum +=
                    load(p.x, p.dtype, m * p.x_stride + k) * load(p.w, p.dtype, n * p.w_stride + k);
            if (p.y_dtype == NIB_F32)
                static_cast<float *>(p.y)[m * p.y_stride + n] = sum;
            else
                static_cast<uint16_t *>(p.y)[m * p.y_stride + n] = narrow(p.dtype, sum);
        }
    }
}

} // namespace emulator
