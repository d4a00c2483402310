// What Hopper adds to common/device.h. Under nvcc, ptx.h beside this file defines the primitives.
#ifndef NIB_CUDA_SM90_DEVICE_H
#define NIB_CUDA_SM90_DEVICE_H

#include "cuda/common/device.h"

constexpr int WARPGROUP_WARPS = 4, WARPGROUP = WARPGROUP_WARPS * WARP;

// ---- Threads ---------------------------------------------------------------------------------

// bar.sync 1: among the first `threads` of the block, which are whole warps.
PRIMITIVE void sync_first(int threads);

// setmaxnreg, by a whole warpgroup.
template <int COUNT> PRIMITIVE void give_up_registers();
template <int COUNT> PRIMITIVE void take_registers();

// barrier.cluster, with release and acquire. It waits for every thread that has not exited.
PRIMITIVE void sync_cluster();

// Reads the place that `shared` has in this block, but in block `rank` of the cluster. That block
// must not exit before the read.
PRIMITIVE words4 load_from_block(const words4 *shared, int rank);

// ---- Barriers in shared memory (mbarrier) ----------------------------------------------------

struct alignas(8) barrier {
    uint64_t state;
};

// With the fence that lets copies signal it. A sync_block must follow before others use it.
PRIMITIVE void start_barrier(barrier *shared, int arrivals);
PRIMITIVE void arrive(barrier *shared);

// Arrives, and keeps the phase open until copies have brought `bytes` more.
PRIMITIVE void arrive_expecting(barrier *shared, int bytes);

// Until the latest phase of this parity is complete. A new barrier counts as past a phase of 1.
PRIMITIVE void wait_for_phase(barrier *shared, int parity);

// ---- Tensor copies (TMA) ---------------------------------------------------------------------

constexpr int MOST_AXES = 5, MOST_BOX = 256, BOX_ALIGNMENT = 128, SWIZZLE_ALIGNMENT = 1024;

// An array in global memory, and the box that one copy takes from it. Axis 0 is contiguous.
struct tensor_shape {
    const void *data;  // 16-byte aligned
    int element_bytes; // 2 or 8
    int axes;          // 2 or MOST_AXES
    bool swizzled;     // the 128-byte swizzle, for a box whose axis 0 is that long
    int64_t sizes[MOST_AXES];
    int64_t strides[MOST_AXES]; // in bytes, multiples of 16 under 2^40; the first is not read
    int box[MOST_AXES];         // each 1 to MOST_BOX, and the first a multiple of 16 bytes
};

// It must reach a kernel within its parameter.
struct alignas(64) tensor_map {
    uint64_t opaque[16];
};

extern "C" const char *nib_device_map_tensor(const tensor_shape *shape, tensor_map *map);

PRIMITIVE void prefetch_map(const tensor_map *map);

// cp.async.bulk.tensor: the box that begins at `corner` arrives compact, with zeros for what lies
// outside the array, and all its bytes count towards `done`. The corner is 16-byte aligned on axis
// 0. `shared` has BOX_ALIGNMENT, or SWIZZLE_ALIGNMENT. `read_once` is a hint to the L2 cache.
PRIMITIVE void copy_box_2d(void *shared, const tensor_map *map, int column, int row, barrier *done);
PRIMITIVE void copy_box_5d(void *shared, const tensor_map *map, const int corner[MOST_AXES],
                           barrier *done, bool read_once);

// cp.async.bulk, likewise. Both addresses and `bytes` are multiples of 16.
PRIMITIVE void copy_bytes(void *shared, const void *global, int bytes, barrier *done);

// ---- Products by a warpgroup (wgmma) ---------------------------------------------------------

// Describes a B operand: rows of 128 bytes as a swizzled copy leaves them, from a `shared` that has
// SWIZZLE_ALIGNMENT. It gives their first 16 inputs, and adding NEXT_INPUTS gives the next 16.
PRIMITIVE uint64_t describe_rows(const void *shared);
constexpr uint64_t NEXT_INPUTS = 2;

// wgmma.fence: before products that use registers which the thread has touched.
PRIMITIVE void fence_products();

// wgmma.mma_async.m64nROWSk16, for 16, 32, 64, 96 or 128 ROWS: sums += a b. Each warp's `a` and
// every four of its ROWS / 2 `sums` are laid out as for mma(). None of them may be touched, nor B
// overwritten, until the product is complete. Another product may add to the same sums.
template <int ROWS>
PRIMITIVE void start_product(nib_dtype dtype, float *sums, const words4 &a, uint64_t b);
PRIMITIVE void commit_products();

// Until at most PENDING of the warp's latest groups are incomplete.
template <int PENDING> PRIMITIVE void wait_for_products();

// Keeps the compiler from moving accesses to a register across the primitives above.
PRIMITIVE void pin(float &value);
PRIMITIVE void pin(uint32_t &value);

// ex2.approx.ftz, which is good to about 2^-22.
PRIMITIVE float quick_exp2(float value);

#ifdef __CUDACC__
#include "cuda/sm90/ptx.h"
#else
// An emulator takes the templates' constants as arguments.
void set_registers(int count, bool takes);
void start_product(int rows, nib_dtype dtype, float *sums, const words4 &a, uint64_t b);
void wait_for_products(int pending);

template <int COUNT> void give_up_registers() { set_registers(COUNT, false); }
template <int COUNT> void take_registers() { set_registers(COUNT, true); }
template <int PENDING> void wait_for_products() { wait_for_products(PENDING); }

template <int ROWS> void start_product(nib_dtype dtype, float *sums, const words4 &a, uint64_t b) {
    start_product(ROWS, dtype, sums, a, b);
}
#endif

#endif
