// The layouts that other libraries' kernels read: vLLM's Marlin, AMD's AITER and NVIDIA's scale
// swizzle, in both directions. They are part of libnibblas.
//
//   one array:      nib_arrange, nib_restore, nib_quantize_arranged
//   a whole layer:  nib_marlin_prepare, nib_marlin_import
//
// On a GPU context, the calls for one array take device memory, except with a `perm`. The other
// calls that touch arrays give NIB_UNSUPPORTED there.
#ifndef NIBBLAS_LAYOUTS_H
#define NIBBLAS_LAYOUTS_H

#include <nibblas/nibblas.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- One array -------------------------------------------------------------------------------

// A borrowed compact array [experts, rows, columns]. Each expert is arranged on its own.
typedef struct nib_grid {
    void *data;
    int64_t rows, columns;
    int64_t entry_bytes;
    int64_t experts; // 0 means 1
} nib_grid;

// Layouts go by name. P is 32 / bits, up(a, m) rounds a up to a multiple of m, and m | a means
// that m divides a:
//
//   layout                     plain                arranged                    needs
//   aiter-weight               u8 [R, C]            the same                    16 | R, 32 | C
//   aiter-scales               u8 [R, C]            u8 [up(R, 256), up(C, 8)]
//   a16w4-weight               u8 [R, C]            the same                    16 | R, 64 | C
//   a16w4-weight-gate-up       u8 [R, C]            the same                    32 | R, 64 | C
//   a16w4-scales, -gate-up     u8 [R, C]            u8 [R, up(C, 8)]            32 | R
//   nvidia-scales              u8 [R, C]            u8 [up(R, 128), up(C, 4)]
//   gptq-4bit, -8bit           u8 [K, N]            i32 [K / P, N]              P | K
//   marlin-4bit, -8bit         i32 [K / P, N]       i32 [K / 16, 16 N / P]      16 | K, 64 | N
//   marlin-zeros-4bit, -8bit   u8 [groups, N]       i32 [groups, N / P]         64 | N
//   marlin-group-scales        16-bit [groups, N]   the same                    64 | N
//   marlin-channel-scales      16-bit [1, N]        the same                    32 | N
//   marlin-byte-scales         u8 [N, groups]       u8 [groups, N]              64 | N
//
// Padding is zeros, but 0x7F in the a16w4 scales. Marlin reads a bias, or a single group of scales,
// as marlin-channel-scales, and the scales of the MX formats and NVFP4 as marlin-byte-scales.

// The names above; NULL past the last.
NIB_API const char *nib_layout_at(size_t index);

// Each sets all but `data` in its last argument. A restored shape still includes any padding.
NIB_API nib_status nib_arranged_shape(nib_context *context, const char *layout,
                                      const nib_grid *plain, nib_grid *arranged);
NIB_API nib_status nib_restored_shape(nib_context *context, const char *layout,
                                      const nib_grid *arranged, nib_grid *plain);

typedef struct nib_layout_options {
    size_t size;
    const int32_t *perm; // marlin-4bit and -8bit: [experts, K]; arranged input k is plain perm[k]
} nib_layout_options;

NIB_API nib_status nib_arrange(nib_context *context, const char *layout, const nib_grid *plain,
                               const nib_grid *arranged, const nib_layout_options *options);

// Undoes nib_arrange. The shape of `plain` says how much of `arranged` was padding.
NIB_API nib_status nib_restore(nib_context *context, const char *layout, const nib_grid *arranged,
                               const nib_grid *plain, const nib_layout_options *options);

// As nib_quantize and then nib_arrange, in one pass, for mxfp4, mxfp8 and nvfp4. The layouts are
// AITER's or NVIDIA's, or NULL to leave a plane plain; only 4-bit codes can have one. A plane with
// a layout has zero strides, and room for its arranged shape.
NIB_API nib_status nib_quantize_arranged(nib_context *context, const nib_matrix *weights,
                                         const nib_quantized *quantized, const char *code_layout,
                                         const char *scale_layout,
                                         const nib_quantize_options *options);

// ---- Marlin: whole layers --------------------------------------------------------------------

// A dense layer is one of these. An MoE layer is two: gate_up, and then down.
typedef struct nib_linear {
    nib_quantized weight;
    nib_matrix bias; // [experts, N]; absent if `data` is NULL and it has no rows
} nib_linear;

// The same as Marlin's kernels read it, padded to Np by Kp. An absent array is all zeros.
typedef struct nib_marlin_linear {
    const char *format;
    int64_t rows, columns; // N and K, before padding
    nib_dtype dtype;       // of the activations, the bias and float scales: NIB_F16 or NIB_BF16
    bool interleaved;      // in gate_up, gate and up rows alternate
    int64_t row_origin;    // as in nib_quantized; it places the blocks of fp8-block

    nib_grid codes;        // i32 [Kp / 16, 16 Np / P]
    nib_grid scales;       // [groups, Np]
    nib_grid zeros;        // i32 [groups, Np / P]
    nib_grid bias;         // [1, Np]
    nib_grid global_scale; // f32 [1, 1]
    nib_grid g_idx, perm;  // i32 [1, K]: under act-order, the sorted groups and their inputs
} nib_marlin_linear;

// Where a call's results go.
typedef enum nib_marlin_memory {
    NIB_MARLIN_ALLOCATE = 0,    // into one new allocation for each linear
    NIB_MARLIN_SHAPES_ONLY = 1, // nowhere: all is set but the pointers to arrays, which are NULL
    NIB_MARLIN_FILL = 2,        // into arrays that the caller has added to those shapes
} nib_marlin_memory;

typedef struct nib_marlin_options {
    size_t size;
    nib_marlin_memory memory;
    nib_dtype dtype;  // for preparing; default: f16 if the scales are f16, and otherwise bf16
    bool interleaved; // for preparing
} nib_marlin_options;

// Pads, repacks, permutes and re-encodes a layer of `count` linears: 1 if dense, and 2 for MoE.
// Float scales and biases are rounded to the dtype. What Marlin cannot hold is NIB_UNSUPPORTED.
NIB_API nib_status nib_marlin_prepare(nib_context *context, const nib_linear *plain, size_t count,
                                      nib_marlin_linear *marlin, const nib_marlin_options *options);

// Releases what nib_marlin_prepare allocated for one linear.
NIB_API void nib_marlin_release(nib_context *context, nib_marlin_linear *marlin);

// Undoes nib_marlin_prepare, or vLLM's preparation, giving weights for nib_pack. Under act-order it
// writes g_idx too, as [experts, K]. nib_quantized_release releases a weight with its bias.
NIB_API nib_status nib_marlin_import(nib_context *context, const nib_marlin_linear *marlin,
                                     size_t count, nib_linear *plain,
                                     const nib_marlin_options *options);

// ---- Marlin: the separate steps --------------------------------------------------------------

// In these, `group` is the inputs that share a scale, or -1 or 0 for all of them.

typedef struct nib_shape {
    int64_t rows, columns; // N and K
} nib_shape;

// The smallest shape of whole tiles and groups that holds `shape`.
NIB_API nib_status nib_marlin_padded_shape(nib_context *context, nib_shape shape, int64_t group,
                                           nib_shape *padded);

// The padded shape of a weight, from that of its repacked codes.
NIB_API nib_status nib_marlin_repacked_shape(nib_context *context, const nib_grid *codes, int bits,
                                             nib_shape *padded);

// The intermediate size that Marlin pads an MoE layer to, if its hidden size is a multiple of 128.
// At an odd multiple of 64, nib_marlin_prepare pads it to 128, as vLLM does for NVFP4.
NIB_API nib_status nib_marlin_padded_intermediate(nib_context *context, int64_t intermediate,
                                                  int64_t group, int64_t *padded);

// Whether vLLM gives a layer to Marlin. `whole_columns` is K before sharding, or 0 for the same.
NIB_API bool nib_marlin_supports_dense(nib_shape shape, int64_t whole_columns, int64_t group,
                                       bool with_padding);
NIB_API bool nib_marlin_supports_moe(int64_t hidden, int64_t intermediate, int64_t group,
                                     bool with_padding, bool weight_on_input);

// Copies what fits of `from`, and fills the rest of `to` with zeros. Each row is `parts` equal
// runs that are padded or cut separately: 2 for gate and up, and otherwise 1.
NIB_API nib_status nib_pad(nib_context *context, const nib_grid *from, const nib_grid *to,
                           int64_t parts);

// These work in place, before or after a permutation, and `dtype` is that of the activations.
// FP8's scales, of that dtype, take on its exponent bias.
NIB_API nib_status nib_marlin_encode_fp8_scales(nib_context *context, const nib_grid *scales,
                                                nib_dtype dtype);
NIB_API nib_status nib_marlin_decode_fp8_scales(nib_context *context, const nib_grid *scales,
                                                nib_dtype dtype);

// NVFP4's scales change encoding, and `global_scale` [experts] makes up the difference. Those that
// stay under 2^-6 become 0.
NIB_API nib_status nib_marlin_encode_nvfp4_scales(nib_context *context, const nib_grid *scales,
                                                  float *global_scale, nib_dtype dtype);
NIB_API nib_status nib_marlin_decode_nvfp4_scales(nib_context *context, const nib_grid *scales,
                                                  float *global_scale, nib_dtype dtype);

#ifdef __cplusplus
}
#endif

#endif
