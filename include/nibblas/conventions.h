// Moves quantized weights between nibblas's plain arrays and the tensors that checkpoints hold.
// It is part of the core library, for engines with their own loaders, and needs a CPU context.
//
//   nib_stored --nib_import--> nib_quantized --nib_export--> nib_stored
//
// Conventions go by name:
//
//   float                bf16, f16
//   gptq, gptq-v2        int and uint of 2, 3, 4 or 8 bits, with or without act-order
//   awq                  uint4
//   compressed-tensors   every quantized format but those with offsets, with or without act-order
//   modelopt             nvfp4, mxfp8, fp8-tensor, fp8-channel, fp8-block
//   fp8                  fp8-block, fp8-tensor
//   gpt-oss, quark       mxfp4
//   mlx                  uint with offsets, mxfp4, mxfp8, nvfp4
//
// nib_import also reads these, which nib_stored_plan never chooses: 5 and 6 bits in gptq, mxfp4
// and int8 in modelopt, and mxfp4, mxfp8 and every fp8 format in fp8 and quark.
#ifndef NIBBLAS_CONVENTIONS_H
#define NIBBLAS_CONVENTIONS_H

#include <nibblas/nibblas.h>

#ifdef __cplusplus
extern "C" {
#endif

// The names of the conventions; NULL past the last.
NIB_API const char *nib_convention_at(size_t index);

// What a tensor holds, in its convention's own arrangement.
typedef enum nib_role {
    NIB_CODES,
    NIB_SCALES,
    NIB_ZEROS, // zero points or offsets
    NIB_GLOBAL_SCALE,
    NIB_G_IDX,
    NIB_SHAPE, // N and K, where a convention records them
    NIB_ROLES,
} nib_role;

enum { NIB_MAX_RANK = 5 };

// A borrowed compact tensor, little-endian and at any alignment.
typedef struct nib_array {
    const char *suffix; // follows the layer's name, as ".qweight" does
    const char *dtype;  // as safetensors spells it; NULL where the layer has no such tensor
    size_t rank;
    int64_t shape[NIB_MAX_RANK];
    int64_t bytes;
    void *data;
} nib_array;

// How a producer departs from a convention. Such a layer can be imported, but not exported.
typedef struct nib_dialect {
    bool transposed; // codes in bytes, and their scales, have their last two axes swapped
    bool other_sign; // integers are two's complement where the convention's are not, or the reverse
    bool other_order; // a word's nibbles are in AWQ's order where the convention's are not, or the
                      // reverse
    bool scales_divide; // f32 scales are divisors, whose reciprocals may be off by one ulp
    bool needs_order;   // a g_idx of zeros is refused, and not taken for a placeholder
    bool planar;       // each 32 codes or zero points have their low bits, and then their high bits
    bool skewed_zeros; // 3-bit zeros_borrow as GPTQModel had it before 7.0, with other constants
    int64_t block_rows, block_columns; // that a scale covers, if more than in the format; or 0
} nib_dialect;

// A layer as a convention stores it.
typedef struct nib_stored {
    const char *convention;
    char format[32];
    int64_t experts;       // the tensors' first axis; 0 if they have none
    int64_t rows, columns; // N and K, per expert
    nib_dtype scale_dtype; // for nib_stored_plan; afterwards the tensor's own dtype counts
    bool act_order;        // plan a g_idx, and import it even if it reorders nothing
    bool unpacked; // compressed-tensors: 8-bit integers as I8 ("int-quantized"), not in I32 words
    bool zeros_borrow; // gptq: 1 was subtracted from whole words, as by GPTQModel, so 0 is allowed
    nib_array tensors[NIB_ROLES];
    nib_dialect dialect;
} nib_stored;

// Fills in `tensors`, all but their data, from the other fields. Where the convention holds the
// same values in another form, `format` and `scale_dtype` change to it: AWQ makes int4-g128 into
// uint4-g128 with f16 scales. Where it cannot hold them, the result is NIB_UNSUPPORTED.
NIB_API nib_status nib_stored_plan(nib_context *context, nib_stored *stored);

// Checks the tensors' dtypes and shapes, as importing and exporting do, and reads no data. They may
// differ from the plan as real files do: in the float type of the scales, in axes of length 1, in
// one scale that serves the whole layer, and in lacking a g_idx or a recorded shape.
NIB_API nib_status nib_stored_check(nib_context *context, const nib_stored *stored);

// Part of a layer. A cut may fall anywhere. A range of {0, 0} means the whole axis, and a null
// pointer in place of the struct means the whole layer.
typedef struct nib_part {
    nib_range experts, rows, columns;
} nib_part;

// The memory that nib_import needs for this part. It reads no data, and may be 0.
NIB_API nib_status nib_import_size(nib_context *context, const nib_stored *stored,
                                   const nib_part *part, size_t *bytes);

// Views a part as nib_shard would, and reads only that part. A plane whose stored bytes are already
// nibblas's points into the tensors; the others are made in `memory`, which needs no alignment.
// The format's name is `stored->format` itself. g_idx is NULL unless it reorders some input,
// or `act_order` is set.
// Values that are inconsistent or ambiguous give NIB_BAD_FILE, after `memory` may have been used.
NIB_API nib_status nib_import(nib_context *context, const nib_stored *stored, const nib_part *part,
                              void *memory, size_t memory_bytes, nib_quantized *quantized);

// Writes `piece`, some experts or outputs with all their inputs, into its place in the tensors.
// Where outputs share words, pieces must meet at a multiple of 8 rows, or of 32 with 2, 3, 5 or 6
// bits. In fp8-block they must meet at a multiple of 128.
//
// The piece may have another format with the same elements, such as fp8-tensor for fp8-channel, or
// int4-g128 for uint4-g64. Every value is kept exactly, or the result is NIB_UNSUPPORTED. The one
// exception is compressed-tensors' global scale, which is a reciprocal and may move by one ulp.
NIB_API nib_status nib_export(nib_context *context, const nib_quantized *piece,
                              const nib_stored *stored, int64_t first_expert, int64_t first_row);

// Fills `y` [K, N] from `x` [N, K] of the same dtype, for floats that are stored transposed.
NIB_API nib_status nib_transpose_matrix(nib_context *context, const nib_matrix *x,
                                        const nib_matrix *y);

#ifdef __cplusplus
}
#endif

#endif
