// All that the back end asks of a GPU, its runtime and cuBLASLt.
//
// Under nvcc, ptx.h defines the primitives, and runtime.cu and cublas.cu the host calls. Under a
// plain C++ compiler they are only declared, and the tests link an emulator that defines them.
#ifndef NIB_CUDA_COMMON_DEVICE_H
#define NIB_CUDA_COMMON_DEVICE_H

#include <nibblas/nibblas.h>

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#define PRIMITIVE static DEVICE
#define KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks) void
#define PARAMETER const __grid_constant__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
#define DEVICE inline
#define PRIMITIVE
#define KERNEL(threads, blocks) void
#define PARAMETER const
#define UNROLL
#define ROLLED
#endif

constexpr int WARP = 32, DEFAULT_SHARED_BYTES = 48 << 10, MOST_PARAMETER_BYTES = 4096;

struct alignas(16) words4 {
    uint32_t word[4];
};

struct dimensions {
    uint32_t x, y, z;
};

// ---- In a kernel -----------------------------------------------------------------------------

// Blocks have one dimension, and are whole warps.
PRIMITIVE int thread_index();
PRIMITIVE dimensions block_index();
PRIMITIVE int block_size();
PRIMITIVE dimensions grid_size();

// The launch's dynamic shared memory. Kernels have no static shared memory, so it begins on a
// multiple of 1024 bytes.
PRIMITIVE uint8_t *shared_memory();

// Every thread of the block, or lane of the warp, must arrive.
PRIMITIVE void sync_block();
PRIMITIVE bool sync_block_or(bool vote);
PRIMITIVE void sync_warp();

// shfl.sync.bfly with a full mask.
PRIMITIVE uint32_t shuffle_xor(uint32_t value, int lane_mask);

// shfl.sync.idx with a full mask, from one of the four lanes that share lane / 4.
PRIMITIVE uint32_t shuffle_in_quad(uint32_t value, int member);

// The lanes that vote true, as a mask, and the count of a mask's bits.
PRIMITIVE uint32_t warp_ballot(bool vote);
PRIMITIVE int count_bits(uint32_t mask);

// Gives back a value that all lanes agree on, so that the compiler knows that they do.
PRIMITIVE int uniform(int value);

// A kernel that is launched early may begin once every block of the one before has allowed it, or
// has exited. It must wait before it touches what an unfinished kernel writes, or writes what one
// reads, and some thread must wait before it ends. Before Hopper, these do nothing.
PRIMITIVE void allow_next_launch();
PRIMITIVE void wait_for_earlier_launch();

// Asks for a line in the L2 cache. It reads nothing, but the address must be allocated.
PRIMITIVE void prefetch(const void *global);

// On shared or global memory. Both return the old value.
PRIMITIVE int32_t atomic_add(int32_t *address, int32_t value);
PRIMITIVE int32_t atomic_max(int32_t *address, int32_t value);

// atom.acq_rel.gpu.inc: whether this is the last of `count` arrivals, which leaves the counter
// zero. It orders what the block wrote before a barrier, and what it loads (ld.global.cg) after
// one.
PRIMITIVE bool arrives_last(uint32_t *counter, uint32_t count);
PRIMITIVE words4 load_coherent(const words4 *global);

// ld.global.nc.L1::no_allocate, for what is read once and that the kernel does not write.
PRIMITIVE words4 load_streaming(const words4 *global);

// cp.async.cg of 16 bytes: the first `bytes` from `global`, then zeros. Both are 16-byte aligned.
PRIMITIVE void copy_async(void *shared, const void *global, int bytes);
PRIMITIVE void commit_copies();

// Until at most `pending` (0 to 3) of this thread's latest groups are incomplete.
PRIMITIVE void wait_for_copies(int pending);

// ldmatrix.sync.aligned.m8n8.x4.b16: lane 8i + r gives the address of row r of matrix i.
PRIMITIVE words4 load_matrices(const void *shared_row);

// mma.sync.aligned.m16n8k16.row.col.f32, on f16 or bf16: sums += a b.
PRIMITIVE void mma(nib_dtype dtype, float sums[4], words4 a, uint32_t b0, uint32_t b1);

// prmt.b32 in its default mode, and lop3.b32 with the table of (value & mask) | bits.
PRIMITIVE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector);
PRIMITIVE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits);

// On two f16 or bf16 in a word. They round to nearest even, once, and keep subnormals.
PRIMITIVE uint32_t pair_fma(nib_dtype dtype, uint32_t a, uint32_t b, uint32_t c);
PRIMITIVE uint32_t pair_from_floats(nib_dtype dtype, float low, float high);

// rcp.approx.ftz, which is good to about 2^-22.
PRIMITIVE float quick_reciprocal(float value);

// cvt.f32.f16 of the low 16 bits.
PRIMITIVE float float_from_f16(uint32_t bits);

// ---- On the host -----------------------------------------------------------------------------

struct device_traits {
    int capability; // 90 for 9.0
    int multiprocessors;
    int most_shared_bytes; // for a block that opts in
};

struct launch_shape {
    dimensions grid;
    int threads, shared_bytes;
    bool early;     // on Hopper: it may overlap the kernel before it
    bool clustered; // on Hopper: blocks that differ only in x form a cluster, of at most 8
};

// y [rows, outputs] = x [rows, inputs] w^T + bias, summed in f32 in a fixed order. x and w have
// `dtype`, and y and bias `y_dtype`, which is that or f32. Strides are in elements.
struct gemm {
    nib_dtype dtype, y_dtype;
    int64_t rows, outputs, inputs;
    const void *x, *w, *bias; // 16-byte aligned, like y and every row; bias may be NULL
    void *y;
    int64_t x_stride, w_stride, y_stride;
    void *workspace; // 256-byte aligned
    size_t workspace_bytes;
};

// Those that return text return NULL, or what went wrong.
extern "C" {
const char *nib_device_describe(int device, device_traits *traits);

// Makes `device` the calling thread's, which the calls below work on.
const char *nib_device_select(int device, int *previous);

// While a graph is captured, allocating and waiting are errors unless the thread has relaxed that
// rule. Each call swaps the thread's mode with `*mode`.
constexpr int RELAXED_CAPTURE = 2;
void nib_device_swap_capture_mode(int *mode);

// 256-byte aligned; NULL when out of memory.
void *nib_device_allocate(size_t bytes);
void nib_device_release(void *memory);

// Clears memory and waits, after the stream's work unless a graph is capturing that.
const char *nib_device_clear(void *memory, size_t bytes, void *stream);

const char *nib_device_fill(void *memory, int byte, size_t bytes, void *stream);

// Lets a kernel launch with more than DEFAULT_SHARED_BYTES.
const char *nib_device_allow_shared(const void *kernel, int bytes);

// The kernel takes one parameter, which is copied. Only an emulator needs `call` and `bytes`.
const char *nib_device_launch(const void *kernel, void (*call)(const void *kernel, const void *),
                              launch_shape shape, const void *parameter, size_t bytes,
                              void *stream);

// NULL where cuBLASLt is not installed.
struct cublas *nib_cublas_open(void);
void nib_cublas_close(struct cublas *cublas);

// False, with nothing queued, if cuBLASLt declines the problem.
bool nib_cublas_multiply(struct cublas *cublas, const gemm *problem, void *stream);
}

#ifdef __CUDACC__
#include "cuda/common/ptx.h"
#endif

#endif
