// nibblas multiplies by quantized LLM weights while they stay packed.
//
//   floats --nib_quantize--> nib_quantized --nib_pack--> nib_weight --> nib_matmul, nib_moe
//
// A weight has N rows (outputs) and K columns (inputs), and a product is y = x W^T + bias.
//
// - A call that fails returns a status, leaves its reason in nib_last_error(), and fills no array.
// - The structs that describe arrays serve inputs and outputs alike. Inputs are only read, and an
//   output that overlaps one is refused. No array needs more alignment than its C pointer type.
// - In an options struct, set `size` to its sizeof, and leave a field zero for its default. A null
//   pointer in place of the struct means all defaults.
// - Destroying NULL does nothing.
#ifndef NIBBLAS_NIBBLAS_H
#define NIBBLAS_NIBBLAS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NIB_API __attribute__((visibility("default")))

#define NIB_VERSION "0.1.0"

// The version of the library that is running, in the form of NIB_VERSION.
NIB_API const char *nib_version(void);

// ---- Status ----------------------------------------------------------------------------------

typedef enum nib_status {
    NIB_OK = 0,
    NIB_INVALID_ARGUMENT = 1,
    NIB_UNSUPPORTED = 2, // well formed, but past a limit or not something that nibblas does
    NIB_OUT_OF_MEMORY = 3,
    NIB_IO_ERROR = 4,  // a file could not be opened, read or written
    NIB_BAD_FILE = 5,  // a file is truncated or inconsistent
    NIB_CANCELLED = 6, // a progress callback said to stop
    NIB_EXISTS = 7,    // an output would replace something
} nib_status;

// Such as "out of memory".
NIB_API const char *nib_status_name(nib_status status);

// ---- Context ---------------------------------------------------------------------------------

// Holds scratch memory, threading and the last error. It serves one call at a time: give each
// calling thread its own.
typedef struct nib_context nib_context;

// Called on the calling thread only. It must outlive all that it gave memory to, weights included.
// `alignment` is a power of two.
typedef struct nib_allocator {
    void *(*allocate)(void *state, size_t bytes, size_t alignment); // NULL when out of memory
    void (*release)(void *state, void *memory);
    void *state;
} nib_allocator;

typedef void nib_task(void *argument, int index);

// Must have the effect of `for (i = 0; i < count; i++) task(argument, i)`, in any order and on any
// threads. Tasks never wait for each other, and `count` is at most the context's thread count.
typedef void nib_parallel_for(void *pool, int count, nib_task *task, void *argument);

// A tier is the set of kernels for one instruction set, such as "avx2".
typedef struct nib_context_options {
    size_t size;
    int threads;     // default: the CPUs that affinity and the cgroup quota allow
    const char *isa; // the highest tier to use; default: $NIBBLAS_ISA, else the best that runs
    nib_allocator allocator;        // default: the C library's
    nib_parallel_for *parallel_for; // default: OpenMP
    void *pool;                     // passed to parallel_for
} nib_context_options;

// When this fails, `*context` is NULL or a context that holds the message. Destroy it either way.
NIB_API nib_status nib_context_create(const nib_context_options *options, nib_context **context);
NIB_API void nib_context_destroy(nib_context *context);

// Why the context's most recent failing call failed. Never NULL, even for a null context.
NIB_API const char *nib_last_error(const nib_context *context);

// Zero restores the default. No result depends on the count.
NIB_API nib_status nib_set_threads(nib_context *context, int threads);
NIB_API int nib_threads(const nib_context *context);

// How many threads this thread's short calls use at present. That is less than nib_threads while
// other work holds some of the CPUs, unless the context has its own parallel_for. Give short work
// of your own no more, whether through OpenMP or nib_run_tasks.
NIB_API int nib_ready_threads(const nib_context *context);

// Has the effect of `for (i = 0; i < count; i++) task(argument, i)` on the context's threads.
// `count` is at most nib_threads. The tasks must neither use this context nor wait for each other.
NIB_API nib_status nib_run_tasks(nib_context *context, int count, nib_task *task, void *argument);

// The tier that the context quantizes and packs with. A product uses its weight's.
NIB_API const char *nib_isa(const nib_context *context);

// The tiers that this machine runs, from "portable" up; NULL past the last.
NIB_API const char *nib_isa_at(size_t index);

// ---- Float matrices --------------------------------------------------------------------------

typedef enum nib_dtype { NIB_F32 = 0, NIB_F16 = 1, NIB_BF16 = 2 } nib_dtype;

// A borrowed row-major matrix.
typedef struct nib_matrix {
    void *data;
    nib_dtype dtype;
    int64_t rows, columns;
    int64_t stride; // elements from one row to the next; 0 means `columns`
} nib_matrix;

// ---- Formats ---------------------------------------------------------------------------------

// Formats go by name:
//
//   mxfp4, mxfp8, nvfp4
//   fp8-tensor, fp8-channel, fp8-block
//   intB-G           (code - 2^(B - 1)) * scale
//   uintB-G          (code - zero) * scale
//   uintB-G-offset   code * scale + offset
//   nf4-G, bnb-fp4-G table[code] * scale, with bitsandbytes' tables
//   nf4, bnb-fp4     the same in groups of 64
//   bf16, f16, f32
//
// where B is 2, 3, 4, 5, 6 or 8, and G is "channel", or "g" and a multiple of 16, as in
// "int4-g128". A block is the elements that share a scale.
//
// GGUF's formats have f16 scales and offsets, of either sign. These have blocks of 32:
//
//   q4_0, q5_0, q8_0                 (code - 8) * scale, with 16 and 128 for the other two
//   q4_1, q5_1                       code * scale + offset
//   iq4_nl                           table[code] * scale; see NIB_ELEMENT_IQ4
//
// These divide blocks of 256 into sub-blocks, whose width and integers are on the right:
//
//   q2_k         code * scale * sub-scale + offset * minimum    16     0 to 15
//   q4_k, q5_k   the same                                       32     0 to 63
//   q3_k         (code - 4) * scale * sub-scale                 16   -32 to 31
//   q6_k         (code - 32) * scale * sub-scale                16  -128 to 127
//   iq4_xs       table[code] * scale * sub-scale                32   -32 to 31
//
// The offset of q2_k, q4_k and q5_k is GGUF's `dmin` with its sign flipped. Every product is exact
// in f32, and a sum is rounded once. GGUF's MXFP4 and NVFP4 are mxfp4 and nvfp4.

// The names of the common formats, which include every kind; NULL past the last.
NIB_API const char *nib_format_at(size_t index);

// ---- Quantized weights as plain arrays -------------------------------------------------------

// One of the arrays that a weight is stored as, borrowed: [experts, rows, columns]. Zero strides
// mean that it is compact.
typedef struct nib_plane {
    void *data;
    int64_t row_bytes, expert_bytes;
} nib_plane;

// A borrowed view of a quantized weight, or of a stack of experts.
//
// In a shard, each plane points at the entry that holds the shard's first element, and the origin
// says where that element lay in the whole weight, which places it within its byte and its block.
typedef struct nib_quantized {
    const char *format;
    int64_t rows, columns; // N and K, per expert
    int64_t experts;       // 0 means 1
    nib_plane codes;       // [N, K]; codes that share a byte fill it from the low end
    nib_plane scales;      // one per block
    nib_plane zeros;       // zero points or offsets, one per block
    nib_dtype scale_dtype; // of float scales and offsets, unless the format fixes theirs
    float *global_scale;   // nvfp4: one multiplier per expert; NULL means 1
    int64_t row_origin, column_origin;

    // Act-order, for the int and uint formats, scatters a group's inputs: input k takes
    // the scale in column g_idx[k].
    const int32_t *g_idx; // [K], or NULL
    int64_t g_idx_stride; // elements from one expert's g_idx to the next; 0 means that they share
    int64_t groups;       // columns of `scales` with g_idx; 0 means K / group, rounded up

    // These are ignored unless the format has them.
    nib_plane sub_scales, minimums; // a byte per sub-block: int8_t where it may be negative
    nib_plane high_bits;            // [N, K], packed as the codes are; see NIB_PLANE_HIGH_BITS
} nib_quantized;

// Set the format, the shape and any scale_dtype first. This points the planes, and global_scale if
// the format has one, into one new allocation.
NIB_API nib_status nib_quantized_allocate(nib_context *context, nib_quantized *quantized);

// Releases what nib_quantized_allocate gave, through a context with the same allocator. Pass the
// struct that it filled, and not a shard of it.
NIB_API void nib_quantized_release(nib_context *context, nib_quantized *quantized);

// Checks everything that nib_pack would, g_idx and zero points included, and packs nothing.
NIB_API nib_status nib_quantized_check(nib_context *context, const nib_quantized *quantized);

typedef struct nib_range {
    int64_t begin, end; // `end` is not included
} nib_range;

// Views some outputs and inputs of every expert, without copying. A cut may fall anywhere.
NIB_API nib_status nib_shard(nib_context *context, const nib_quantized *whole, nib_range rows,
                             nib_range columns, nib_quantized *shard);

// ---- Quantizing ------------------------------------------------------------------------------

// How a block's scale is chosen. Elements always round to nearest, ties to even. FLOOR to CEIL are
// for the MX formats only, and go by the block's largest magnitude.
typedef enum nib_rounding {
    NIB_ROUNDING_DEFAULT = 0, // the format's usual rule: for the MX formats, RCEIL kept finite
    NIB_ROUNDING_FLOOR = 1,   // it falls in the element's top binade, and may be clipped
    NIB_ROUNDING_RCEIL = 2,   // the least scale at which it fits
    NIB_ROUNDING_EVEN = 3,    // FLOOR, once it is rounded to the element's precision
    NIB_ROUNDING_CEIL = 4,    // FLOOR, once it is rounded up to a power of two
    NIB_ROUNDING_SEARCH = 5,  // the best of several candidates, never with more squared error
} nib_rounding;

// From "default", "floor", "rceil", "even", "ceil" or "search".
NIB_API nib_status nib_rounding_from_name(nib_context *context, const char *name,
                                          nib_rounding *rounding);

// From AITER's `round_mode`, 0 to 3.
NIB_API nib_status nib_rounding_from_aiter(nib_context *context, int mode, nib_rounding *rounding);

typedef struct nib_quantize_options {
    size_t size;
    nib_rounding rounding;
    const float *global_scale; // nvfp4: the multiplier to use for each expert; default: computed

    // nvfp4 and fp8-tensor: each expert's largest magnitude, if `weights` is only a part of it
    const float *largest;

    // Statistics of the layer's inputs x, of which one may be given, on the CPU only. They are f32,
    // in any unit, for each expert or once for all. Scales are then searched for. An expert whose
    // statistics tell nothing gets NIB_ROUNDING_SEARCH, and formats without scales ignore them.
    const nib_matrix
        *importance;           // [experts, K]: weights each input's error, such as the sum of x^2
    const nib_matrix *hessian; // [experts * K, K]: x'x, undamped, for error feedback (GPTQ)

    // Lets the call fill planes before it refuses weights as too large, and so read them only once.
    bool may_fill_on_failure;
} nib_quantize_options;

// Fills the planes of `quantized` from `weights`, which is [experts * N, K]. Finite weights that a
// 16-bit format or f16 scales cannot hold are NIB_UNSUPPORTED.
NIB_API nib_status nib_quantize(nib_context *context, const nib_matrix *weights,
                                const nib_quantized *quantized,
                                const nib_quantize_options *options);

// Fills `weights`, which is [experts * N, K].
NIB_API nib_status nib_dequantize(nib_context *context, const nib_quantized *quantized,
                                  const nib_matrix *weights);

// ---- Packed weights --------------------------------------------------------------------------

// A weight arranged for the kernels of the tier that packed it. It keeps nothing of its source or
// its context, and many threads may multiply by it at once. It cannot be stored or moved.
typedef struct nib_weight nib_weight;

typedef struct nib_pack_options {
    size_t size;
    void *memory;        // where the weight will live; default: from the context's allocator
    size_t memory_bytes; // at least what nib_packed_size gives
} nib_pack_options;

// Packs `count` parts as one weight, with their outputs one after another. The parts must agree
// in format, scale dtype, experts and inputs. Each keeps its own scales and global scale. Their
// g_idx may differ on the CPU, but not on a GPU.
NIB_API nib_status nib_pack(nib_context *context, const nib_quantized *parts, size_t count,
                            const nib_pack_options *options, nib_weight **weight);

// Expands a run of a dense weight's inputs into rows of W^T, [inputs, N]. The values are
// nib_dequantize's, but one NaN makes all of its output NaN. CPU only.
NIB_API nib_status nib_unpack_transposed(nib_context *context, const nib_weight *weight,
                                         int64_t first_input, const nib_matrix *transposed);

NIB_API void nib_weight_destroy(nib_weight *weight);

typedef struct nib_weight_info {
    const char *format;
    const char *isa; // the tier that packed it, or "cuda"
    int64_t rows, columns, experts;
    size_t bytes;
} nib_weight_info;

// All zeros for a null weight.
NIB_API nib_weight_info nib_weight_describe(const nib_weight *weight);

// ---- Embeddings ------------------------------------------------------------------------------

// Row i of y [count, K] gets the values of row ids[i] of a dense weight, so one packed weight
// serves as both the embedding and a tied head. The CPU refuses an id that names no row, and a GPU
// gives NaN for it. One NaN makes all of its row NaN. Otherwise the values are nib_dequantize's on
// the CPU; a GPU gives those that its products use, and y must be f16 or bf16.
NIB_API nib_status nib_gather_rows(nib_context *context, const nib_weight *weight,
                                   const int32_t *ids, const nib_matrix *y);

// The same from plain arrays, with nib_dequantize's values. It reads only the rows that ids names.
NIB_API nib_status nib_dequantize_rows(nib_context *context, const nib_quantized *quantized,
                                       const int32_t *ids, const nib_matrix *y);

// ---- Dense product ---------------------------------------------------------------------------

typedef enum nib_precision {
    NIB_ACCURATE = 0, // relative error 1e-4, and the same bits on every CPU
    NIB_FAST = 1,     // may round x to 8 bits: relative error 1e-2
} nib_precision;

typedef struct nib_matmul_options {
    size_t size;
    nib_precision precision;
    const nib_matrix *bias; // [1, N]; for nib_matmul_experts, [experts, N]
} nib_matmul_options;

// y [M, N] = x [M, K] W^T + bias. A row's bits depend on neither the other rows nor the threads.
NIB_API nib_status nib_matmul(nib_context *context, const nib_weight *weight, const nib_matrix *x,
                              const nib_matrix *y, const nib_matmul_options *options);

// y [M, K] = x [M, N] W, for one of a weight's experts: the gradient of a product's input. It
// transposes W a block at a time, in f32, or in bf16 if x is bf16. NIB_FAST rounds both x and W to
// 8 bits, for a relative error of 1.5e-2. Each call allocates about 16 MiB at most for a block, and
// two f32 copies of y if there are several blocks. CPU only.
NIB_API nib_status nib_matmul_backward(nib_context *context, const nib_weight *weight,
                                       int64_t expert, const nib_matrix *x, const nib_matrix *y,
                                       nib_precision precision);

// One of several dense products of the same x, such as attention's queries, keys and values.
typedef struct nib_projection {
    const nib_weight *weight;
    const nib_matrix *bias; // [1, N], or NULL
    nib_matrix y;           // [M, N]
} nib_projection;

// Gives the bits of nib_matmul for each projection, and takes no more scratch than the largest. On
// the CPU, weights of one format prepare x once and share one turn of the threads.
NIB_API nib_status nib_matmul_shared(nib_context *context, const nib_projection *projections,
                                     size_t count, const nib_matrix *x, nib_precision precision);

// ---- Mixture of experts ----------------------------------------------------------------------

// Each token has `top_k` slots, each with a chosen expert. An id that names none skips its slot.
typedef struct nib_routing {
    int32_t *ids;   // [tokens, top_k]
    float *weights; // [tokens, top_k]; nib_matmul_experts does not read it
    int64_t tokens, top_k;
} nib_routing;

typedef enum nib_scoring { NIB_SCORING_SOFTMAX = 0, NIB_SCORING_SIGMOID = 1 } nib_scoring;

// The default, softmax renormalized over the chosen experts, is also "top-k, then softmax".
typedef struct nib_route_options {
    size_t size;
    nib_scoring scoring;
    bool unnormalized;            // leave the chosen scores as they are, instead of summing to 1
    const float *correction_bias; // [experts], added to the scores for choosing only
    int64_t groups, top_groups;   // choose within the best `top_groups` of `groups` equal groups
    float scaling_factor;         // multiplies the final weights; default 1
} nib_route_options;

// Fills `routing` from `logits` [tokens, experts], best expert first; ties go to the lower index.
NIB_API nib_status nib_route(nib_context *context, const nib_matrix *logits,
                             const nib_routing *routing, const nib_route_options *options);

// Row t * top_k + s of y is the product with expert ids[t, s], or zeros for a skipped slot.
// x has one row per token, or one per slot.
NIB_API nib_status nib_matmul_experts(nib_context *context, const nib_weight *weight,
                                      const nib_matrix *x, const nib_routing *routing,
                                      const nib_matrix *y, const nib_matmul_options *options);

typedef enum nib_activation {
    NIB_SILU = 0,           // gate * sigmoid(gate) * up
    NIB_GELU = 1,           // with erf
    NIB_GELU_TANH = 2,      // with the tanh approximation
    NIB_CLAMPED_SWIGLU = 3, // see nib_swiglu
    NIB_RELU2 = 4,          // max(up, 0)^2, with no gate: gate_up has I rows
} nib_activation;

// With g = min(gate, limit): g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + beta).
typedef struct nib_swiglu {
    float alpha, limit, beta;
} nib_swiglu;

typedef struct nib_moe_options {
    size_t size;
    nib_precision precision;
    nib_activation activation;
    const nib_swiglu *swiglu;       // for NIB_CLAMPED_SWIGLU; default: gpt-oss's {1.702, 7, 1}
    bool interleaved;               // gate and up rows alternate; default: all gate rows first
    bool weight_on_input;           // router weights scale gate_up's output, not down's
    const nib_matrix *gate_up_bias; // [experts, 2I]
    const nib_matrix *down_bias;    // [experts, H]
    const int32_t *expert_map;      // [global_experts]: an id's local expert, or -1 if elsewhere
    int64_t global_experts;
} nib_moe_options;

// A row of y [tokens, H] is the sum over its slots of weight * down(activation(gate_up(x))).
// gate_up is [experts, 2I, H] and down [experts, H, I], for hidden size H and intermediate size I.
NIB_API nib_status nib_moe(nib_context *context, const nib_weight *gate_up, const nib_weight *down,
                           const nib_matrix *x, const nib_routing *routing, const nib_matrix *y,
                           const nib_moe_options *options);

typedef struct nib_mlp_options {
    size_t size;
    nib_precision precision;
    nib_activation activation;
    const nib_swiglu *swiglu;
    const nib_matrix *gate_bias, *up_bias, *down_bias; // [experts, N], each for its weight
} nib_mlp_options;

// As nib_moe, for gate and up that were packed apart, in any formats: both are [experts, I, H]. If
// `gate` is NULL, `up` is nib_moe's gate_up. If `routing` is NULL, the layer is dense.
NIB_API nib_status nib_mlp(nib_context *context, const nib_weight *gate, const nib_weight *up,
                           const nib_weight *down, const nib_matrix *x, const nib_routing *routing,
                           const nib_matrix *y, const nib_mlp_options *options);

// ---- Attention -------------------------------------------------------------------------------

// A borrowed array [tokens, heads, size].
typedef struct nib_head_vectors {
    void *data;
    nib_dtype dtype;
    int64_t tokens, heads, size;
    int64_t token_stride, head_stride; // in elements; 0 means that of a compact array
} nib_head_vectors;

typedef struct nib_attention_options {
    size_t size;
    float scale;            // of the scores; default: 1 / sqrt(q's size)
    float softcap;          // a score s becomes softcap * tanh(s / softcap); default: none
    const nib_matrix *mask; // [q's tokens, keys], added to the scores; -infinity hides a key
    const float *sinks;     // [q's heads]: one more score for each softmax, with no value

    // With a mask, key i is token key_tokens[i] of k and v. One that names none is hidden.
    const int32_t *key_tokens;
} nib_attention_options;

// y = softmax(q k^T) v, in f32. q and y have a multiple of the heads of k and v, and share them as
// in NIB_INTERLEAVED. A query that sees no key gives zeros. It is made for prompts: it needs 16
// queries for each head of k to fill its vectors. CPU only.
NIB_API nib_status nib_attention(nib_context *context, const nib_head_vectors *q,
                                 const nib_head_vectors *k, const nib_head_vectors *v,
                                 const nib_head_vectors *y, const nib_attention_options *options);

// ---- Head repetition -------------------------------------------------------------------------

typedef enum nib_head_order {
    NIB_TILED = 0,       // head h copies h % source heads
    NIB_INTERLEAVED = 1, // head h copies h / (heads / source heads)
} nib_head_order;

// A borrowed compact array [tokens, heads, head_bytes], of any element type.
typedef struct nib_heads {
    void *data;
    int64_t tokens, heads, head_bytes;
} nib_heads;

// Fills y with copies of x's heads, as grouped-query attention needs. y has a multiple of them.
NIB_API nib_status nib_repeat_heads(nib_context *context, const nib_heads *x, const nib_heads *y,
                                    nib_head_order order);

// ---- For code that serves every format -------------------------------------------------------

typedef enum nib_element {
    NIB_ELEMENT_E2M1,
    NIB_ELEMENT_INT4, // stored offset binary
    NIB_ELEMENT_INT8, // stored offset binary
    NIB_ELEMENT_E4M3,
    NIB_ELEMENT_BF16,
    NIB_ELEMENT_F16,
    NIB_ELEMENT_INT2, // this and the next three are stored offset binary too
    NIB_ELEMENT_INT3, // 2 bits in the codes, and 1 in the high bits
    NIB_ELEMENT_INT5, // 4 and 1
    NIB_ELEMENT_INT6, // 4 and 2
    NIB_ELEMENT_IQ4,  // 4 bits that index the table of iq4_nl and iq4_xs:
                      // -127 -104 -83 -65 -49 -35 -22 -10 1 13 25 38 53 69 89 113
    NIB_ELEMENT_F32,
    NIB_ELEMENT_NF4,     // 4 bits that index bitsandbytes' table of floats from -1 to 1
    NIB_ELEMENT_BNB_FP4, // the same for its FP4, which is not E2M1
} nib_element;

typedef enum nib_scale_kind {
    NIB_SCALE_NONE,
    NIB_SCALE_E8M0,  // one byte
    NIB_SCALE_E4M3,  // one byte
    NIB_SCALE_FLOAT, // of nib_quantized.scale_dtype
    NIB_SCALE_F16,   // always f16: scale_dtype is ignored
} nib_scale_kind;

typedef enum nib_zero_kind {
    NIB_ZERO_NONE,
    NIB_ZERO_POINT,  // one byte, in the range of a code
    NIB_ZERO_OFFSET, // a float of the scales' type
} nib_zero_kind;

// A format has the planes that it needs for
//
//   value = (element - zero point) * scale * sub-scale * global scale + offset * minimum
//
// Where it has none, a factor is 1, the offset is 0, and the zero point is the middle code of an
// integer, or else 0.
//
// An integer whose width is no power of two is `low | high << b`, where `low` is its entry in the
// codes, of b bits, and `high` its entry in the high bits. In either plane, input k's entry of n
// bits begins at bit k * n % 8 of byte k * n / 8 of its row.
typedef enum nib_plane_role {
    NIB_PLANE_CODES,
    NIB_PLANE_SCALES,
    NIB_PLANE_ZEROS, // zero points or offsets
    NIB_PLANE_GLOBAL_SCALE,
    NIB_PLANE_SUB_SCALES, // one per sub-block
    NIB_PLANE_MINIMUMS,   // one per sub-block
    NIB_PLANE_HIGH_BITS,  // the rest of each code, if its width is no power of two
    NIB_PLANE_ROLES,      // how many there are
} nib_plane_role;

// The type of a plane's entries.
typedef enum nib_entry {
    NIB_ENTRY_NONE, // the format has no such plane
    NIB_ENTRY_UNSIGNED,
    NIB_ENTRY_E2M1,
    NIB_ENTRY_E4M3,
    NIB_ENTRY_E8M0,
    NIB_ENTRY_F32,
    NIB_ENTRY_F16,
    NIB_ENTRY_BF16,
    NIB_ENTRY_FLOAT,  // of nib_quantized.scale_dtype
    NIB_ENTRY_SIGNED, // an int8_t, in the range of a two's complement number of its bits
    NIB_ENTRY_IQ4,    // see NIB_ELEMENT_IQ4
    NIB_ENTRY_NF4,
    NIB_ENTRY_BNB_FP4,
} nib_entry;

// Codes and high bits share bytes, from the low end up. Any other entry takes whole bytes.
typedef struct nib_plane_format {
    nib_entry entry;
    int bits;                          // of an entry's value; 0 for NIB_ENTRY_FLOAT
    int64_t block_rows, block_columns; // the elements that share an entry; 0 means the whole axis
} nib_plane_format;

// `planes` is the whole description. The fields before it summarize the common planes.
typedef struct nib_format {
    nib_element element;
    int bits; // per element, with any high bits
    nib_scale_kind scale;
    nib_zero_kind zero;
    int64_t block_rows, block_columns; // the elements that share a scale; 0 means the whole axis
    bool has_global_scale;
    nib_plane_format planes[NIB_PLANE_ROLES]; // by role
} nib_format;

NIB_API nib_status nib_format_describe(nib_context *context, const char *name, nib_format *format);

// These get and set a nib_quantized's planes by role. The global scale counts as a plane
// [experts, 1, 1], which is always compact. An unknown role gives an empty plane, and sets nothing.
NIB_API nib_plane nib_quantized_plane(const nib_quantized *quantized, nib_plane_role role);
NIB_API void nib_quantized_set_plane(nib_quantized *quantized, nib_plane_role role,
                                     nib_plane plane);

// The size of one plane of one expert. It is all zeros where the format has no such plane.
typedef struct nib_plane_extent {
    nib_entry entry;               // never NIB_ENTRY_FLOAT, since scale_dtype settles it
    int entry_bits;                // of storage: 8 for a sub-scale whose value has 6
    int64_t rows, columns;         // in entries
    int64_t row_bytes;             // without gaps
    int64_t first_row, first_byte; // where a shard's plane begins within the whole weight's
} nib_plane_extent;

// The sizes of a nib_quantized's planes. The first five fields summarize `planes`.
typedef struct nib_plane_sizes {
    int64_t code_row_bytes;
    int64_t scale_rows, scale_columns;        // of `scales` and of `zeros`, per expert
    int64_t scale_bytes, zero_bytes;          // of one entry; 0 where the format has none
    int64_t total_bytes;                      // of all planes and experts, compact
    size_t placed_bytes;                      // the same with padding, as nib_quantized_place takes
    nib_plane_extent planes[NIB_PLANE_ROLES]; // by role
} nib_plane_sizes;

// Reads only the format, the shape, the origin, scale_dtype, groups, and whether there is a g_idx.
NIB_API nib_status nib_quantized_sizes(nib_context *context, const nib_quantized *quantized,
                                       nib_plane_sizes *sizes);

// ---- For engines that manage their own memory ------------------------------------------------

// As nib_quantized_allocate, but in the caller's memory, which has at least
// nib_plane_sizes.placed_bytes and is aligned for a float. Do not release it through nibblas.
NIB_API nib_status nib_quantized_place(nib_context *context, nib_quantized *quantized, void *memory,
                                       size_t bytes);

// The bytes that nib_pack would take. This and nib_weight_create read only g_idx and what
// nib_quantized_sizes reads, so the planes may be null.
NIB_API nib_status nib_packed_size(nib_context *context, const nib_quantized *parts, size_t count,
                                   size_t *bytes);

// Makes a weight for nib_weight_fill. An output that has not been filled gives NaN.
NIB_API nib_status nib_weight_create(nib_context *context, const nib_quantized *parts, size_t count,
                                     const nib_pack_options *options, nib_weight **weight);

// Packs `piece`, some experts or outputs with all their inputs, into its place. It must not span
// parts whose g_idx differ. No other call may use the weight meanwhile.
NIB_API nib_status nib_weight_fill(nib_context *context, nib_weight *weight,
                                   const nib_quantized *piece, int64_t first_expert,
                                   int64_t first_row);

// Describes the plain arrays that a weight's outputs came from, with null planes: from `first_row`
// to the last output of the same act-order. `g_idx` is host memory with room for [experts, K], and
// may be NULL if the weight has no act-order. The format's name lives as long as the weight.
NIB_API nib_status nib_weight_source(nib_context *context, const nib_weight *weight,
                                     int64_t first_row, int32_t *g_idx, nib_quantized *source);

// The inverse of nib_weight_fill: fills the planes of `piece` with exactly what was packed. Where
// outputs share a scale, give it the row_origin that it had, and keep it within one part. The
// scales of a group that no input uses are left as they were. A GPU cannot give back f32.
NIB_API nib_status nib_weight_read(nib_context *context, const nib_weight *weight,
                                   const nib_quantized *piece, int64_t first_expert,
                                   int64_t first_row);

// The most scratch that a call with up to this many rows or tokens takes, in either precision and
// with any routing, at the context's thread count. It stops growing for long prompts.
NIB_API nib_status nib_matmul_scratch_size(nib_context *context, const nib_weight *weight,
                                           int64_t rows, size_t *bytes);
NIB_API nib_status nib_matmul_experts_scratch_size(nib_context *context, const nib_weight *weight,
                                                   int64_t tokens, int64_t top_k, size_t *bytes);
NIB_API nib_status nib_moe_scratch_size(nib_context *context, const nib_weight *gate_up,
                                        const nib_weight *down, int64_t tokens, int64_t top_k,
                                        size_t *bytes);

// As above. `gate` may be NULL, and `top_k` is 0 for a dense layer.
NIB_API nib_status nib_mlp_scratch_size(nib_context *context, const nib_weight *gate,
                                        const nib_weight *up, const nib_weight *down,
                                        int64_t tokens, int64_t top_k, size_t *bytes);

// Grows the context's scratch now, so that calls which need no more never allocate.
NIB_API nib_status nib_reserve_scratch(nib_context *context, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif
