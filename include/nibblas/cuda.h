// nibblas on NVIDIA GPUs of compute capability 8.0 and later. Link nibblas_cuda beside nibblas.
//
// A context from nib_cuda_context_create makes the calls of nibblas.h work on a device:
//
// - Structs, names and g_idx are host memory, and are read before the call returns. Every other
//   array is device memory, and its values are not checked. It is aligned to its element size.
// - x is f16 or bf16. NIB_FAST means NIB_ACCURATE.
// - Calls queue work on the context's stream and never wait for it, so a graph can capture them.
// - Products never allocate. They fail with NIB_OUT_OF_MEMORY unless nib_reserve_scratch has been
//   given what their scratch query says. No other call needs scratch.
// - Only creating a context, nib_reserve_scratch, nib_quantized_allocate and packing without
//   options.memory allocate device memory. They and the matching releases may wait for the device.
//   During a capture, you may create a context, and reserve scratch for one that has none.
// - An error that a launch reports is NIB_UNSUPPORTED, and may leave the output partly written.
//
// The host never reads device memory, so values that the CPU refuses have a meaning instead:
//
// - An expert_map entry that names no local expert skips its slots.
// - A 4-bit zero point over 15, or a sub-scale or minimum over 63, makes that output NaN.
// - NaN in correction_bias ranks that expert last.
// - A given global scale that is not finite or is under 2^-120 is stored, with unspecified codes.
// - Weights too large for f16 scales get a NaN scale, and for a 16-bit format become infinity.
// - A value over 15 that is arranged in 4 bits keeps its low bits.
#ifndef NIBBLAS_CUDA_H
#define NIBBLAS_CUDA_H

#include <nibblas/nibblas.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct nib_cuda_options {
    size_t size;
    int device;              // the calling thread's current device is left as it was
    void *stream;            // a cudaStream_t; default: the legacy default stream
    nib_allocator allocator; // of device memory; default: cudaMalloc and cudaFree
    bool without_cublas;     // never load cuBLASLt, which is otherwise used if it is installed
} nib_cuda_options;

// The variable NIBBLAS_CUDA_FAMILY=sm90 gives a Hopper card its own kernels in place of sm80's.
// Gives NIB_UNSUPPORTED where there is no driver or no suitable device. When this fails,
// `*context` is NULL or a CPU context that holds the message. Destroy it either way.
NIB_API nib_status nib_cuda_context_create(const nib_cuda_options *options, nib_context **context);

// A context's calls share its scratch: order the new stream's work after the old one's.
NIB_API nib_status nib_cuda_set_stream(nib_context *context, void *stream);

// ---- For benchmarks and tests ----------------------------------------------------------------

// Overrides launch choices. A zero field leaves the choice to the library, and so does a family or
// tile that the card cannot run.
typedef struct nib_cuda_tuning {
    size_t size;
    const char *tile;      // from nib_cuda_tile_at; a format that lacks it takes the one before
    int splits;            // of K across blocks, as far as K and the scratch allow
    int64_t cublas_rows;   // the fewest rows that go to cuBLASLt
    int64_t strip_outputs; // the most outputs expanded for cuBLASLt at a time
    int64_t chunk_rows;    // the most rows or slots that go through the scratch at a time
    const char *family;    // of kernels: "sm80" or "sm90"; default: the tile's, or the usual one
} nib_cuda_tuning;

// NULL restores the defaults. Scratch sizes depend on the tuning.
NIB_API nib_status nib_cuda_set_tuning(nib_context *context, const nib_cuda_tuning *tuning);

// The kernels' tiles, as rows by outputs, such as "16x128" or "16x128 sm90"; NULL past the last.
NIB_API const char *nib_cuda_tile_at(size_t index);

#ifdef __cplusplus
}
#endif

#endif
