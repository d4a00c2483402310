// The blocks in which ggml, llama.cpp and GGUF files hold a weight. This is part of libnibblas, and
// needs nothing of ggml's.
//
//   blocks and plain arrays:     nib_from_ggml, nib_to_ggml
//   blocks and a packed weight:  nib_ggml_pack, nib_ggml_fill, nib_ggml_read
//
// These calls only move bits, so any bytes come back as they were. They need a CPU context.
#ifndef NIBBLAS_GGML_H
#define NIBBLAS_GGML_H

#include <nibblas/nibblas.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Types -----------------------------------------------------------------------------------

// A type goes by its number in `enum ggml_type`, which GGUF files also use.
typedef struct nib_ggml_type {
    const char *name;   // such as "Q4_K"
    const char *format; // such as "q4_k"; NULL if nibblas has no format for it, as for IQ2_XS
    int64_t block_columns, block_bytes;
} nib_ggml_type;

// All zeros for a number that is not known.
NIB_API nib_ggml_type nib_ggml_describe(int type);

// The type that holds a format, or -1.
NIB_API int nib_ggml_type_of(const char *format);

// ---- Plain arrays ----------------------------------------------------------------------------

// A borrowed weight, or stack of experts, whose rows are whole blocks. The blocks need no
// alignment.
typedef struct nib_ggml_tensor {
    int type;
    int64_t rows, columns; // ggml's ne[1] and ne[0]
    int64_t experts;       // ne[2]; 0 means 1
    nib_plane blocks;      // data, nb[1] and nb[2]; zero strides mean that it is compact
    float *global_scale;   // NVFP4: one multiplier per expert, kept apart by GGUF; NULL means 1
} nib_ggml_tensor;

// Gives the tensor's format and shape, with no planes, for nib_quantized_allocate, nib_packed_size
// or nib_weight_create. The tensor's data may be null.
NIB_API nib_status nib_ggml_shape(nib_context *context, const nib_ggml_tensor *tensor,
                                  nib_quantized *shape);

// Each fills its last argument, which has the other's format and shape. A shard must begin and end
// between blocks.
NIB_API nib_status nib_from_ggml(nib_context *context, const nib_ggml_tensor *tensor,
                                 const nib_quantized *quantized);
NIB_API nib_status nib_to_ggml(nib_context *context, const nib_quantized *quantized,
                               const nib_ggml_tensor *tensor);

// ---- Packed weights --------------------------------------------------------------------------

// Each thread works through a strip of a few rows in the context's scratch, so these make no second
// copy of the weight. The blocks must lie outside the weight's memory.

// As nib_pack, for one tensor.
NIB_API nib_status nib_ggml_pack(nib_context *context, const nib_ggml_tensor *tensor,
                                 const nib_pack_options *options, nib_weight **weight);

// As nib_weight_fill: packs some experts or outputs, with all their inputs, into their place.
NIB_API nib_status nib_ggml_fill(nib_context *context, nib_weight *weight,
                                 const nib_ggml_tensor *piece, int64_t first_expert,
                                 int64_t first_row);

// The way back: fills the piece's blocks from outputs that have been packed. It leaves the piece's
// global_scale alone. Other calls may multiply by the weight, or read it, meanwhile.
NIB_API nib_status nib_ggml_read(nib_context *context, const nib_weight *weight,
                                 const nib_ggml_tensor *piece, int64_t first_expert,
                                 int64_t first_row);

#ifdef __cplusplus
}
#endif

#endif
