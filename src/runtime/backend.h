// What a back end provides, and what it is handed. src/ops has checked every argument.
#ifndef NIB_RUNTIME_BACKEND_H
#define NIB_RUNTIME_BACKEND_H

#include "format/format.h"

// What every back end's weight begins with.
struct nib_weight {
    const struct backend *backend;
    const char *isa;
    int device;
    char format_name[FORMAT_NAME_BYTES];
    nib_format format;
    enum scale_type scale_type;
    int64_t rows, columns, experts, column_phase;
    bool has_g_idx;

    void *memory; // where it begins, once aligned
    size_t bytes;
    nib_allocator allocator;
    void *allocation; // NULL in the caller's memory

    // Parts whose act-orders differ are packed apart, as weights within this one's memory.
    nib_weight **sections;
    size_t section_count; // 0 for an ordinary weight
};

// The weight that holds an output, and that output's place in it.
static inline nib_weight *section_at(const nib_weight *weight, int64_t *row) {
    if (!weight->section_count) return (nib_weight *)weight;
    size_t i = 0;
    while (i + 1 < weight->section_count && *row >= weight->sections[i]->rows)
        *row -= weight->sections[i++]->rows;
    return weight->sections[i];
}

struct pack_job {
    nib_weight *weight;
    const struct view *piece;
    int64_t first_expert, first_row;
};

struct unpack_job {
    const nib_weight *weight;
    int64_t first_input;
    nib_matrix to; // [inputs, N]
};

enum { TRANSPOSED_GROUP = 128 };

// Some outputs of one expert, which become the columns of a weight in f32, bf16 or int8-g128.
struct output_block {
    const nib_weight *weight;  // with no sections
    int64_t expert, first_row; // a multiple of TRANSPOSED_GROUP
};

// Row i of y is row ids[i] of an embedding.
struct lookup {
    const nib_weight *weight; // one of these two is NULL
    const struct view *source;
    const int32_t *ids; // not checked on a device
    nib_matrix y;
};

// The step between the two products of an expert.
struct gating {
    nib_activation activation;
    nib_swiglu swiglu;
    bool interleaved;
};

struct product {
    const nib_weight *weight;
    nib_precision precision;
    nib_matrix x, y;
    const nib_matrix *bias;      // may be NULL
    const struct gating *gating; // if set, x holds the f32 gate and up values of the inputs
    const float *gate_factors;   // by row of the row block, applied before gating; may be NULL
};

enum { MOST_SHARED = 4 }; // products of one x that a back end is handed at once

struct moe {
    struct product gate_up, down; // gate_up.x is the layer's input, and down.y its output
    struct product up;            // if this has a weight, gate_up holds only the gate
    nib_routing routing;          // a dense layer has its tokens, and a top_k of 0
    bool weight_on_input;
    const int32_t *expert_map; // may be NULL
    int64_t global_experts;
};

struct attention {
    nib_head_vectors q, k, v, y;
    int64_t keys;
    const nib_matrix *mask;    // these three may be NULL
    const int32_t *key_tokens; // not checked
    const float *sinks;
    float scale, softcap;
};

// `experts` for a slot to skip.
ANYWHERE int64_t local_expert(int64_t id, int64_t experts, const int32_t *map, int64_t map_size) {
    if (map) id = id >= 0 && id < map_size ? map[id] : -1;
    return id >= 0 && id < experts ? id : experts;
}

// Some rows of a checked matrix.
static inline nib_matrix rows_of(nib_matrix matrix, int64_t first, int64_t count) {
    matrix.data = matrix_at(&matrix, first, 0);
    matrix.rows = count;
    return matrix;
}

static inline nib_matrix columns_of(nib_matrix matrix, int64_t first, int64_t count) {
    matrix.data = matrix_at(&matrix, 0, first);
    matrix.columns = count;
    return matrix;
}

struct arrangement; // these three come with runtime/permutation.h
struct permutation;
struct side;
struct transpose_job; // in runtime/transpose.h

struct backend {
    const char *name;
    bool on_host; // if not, g_idx is the only array that the host may read

    nib_status (*quantize)(nib_context *context, const nib_matrix *weights,
                           const struct view *target, const nib_quantize_options *options,
                           const struct arrangement *arrangement);
    nib_status (*dequantize)(nib_context *context, const struct view *source,
                             const nib_matrix *weights);

    // Given a plan that describes a weight like `source`, sets its bytes.
    nib_status (*plan_weight)(nib_context *context, const struct view *source, nib_weight *plan);
    // Builds the weight just planned, with no output filled, in the plan's cache-aligned memory.
    nib_status (*build_weight)(nib_context *context, const struct view *source,
                               const nib_weight *plan, nib_weight **weight);
    // Whether the inputs of one of a piece's experts fall in the same groups as the weight's.
    bool (*has_same_groups)(const nib_weight *weight, int64_t expert, const int32_t *g_idx);
    nib_status (*pack)(nib_context *context, const struct pack_job *job);
    nib_status (*read)(nib_context *context, const struct pack_job *job); // its inverse
    void (*read_order)(const nib_weight *weight, int64_t expert, int32_t *g_idx);

    nib_status (*matmul)(nib_context *context, const struct product *product);
    nib_status (*matmul_experts)(nib_context *context, const struct product *product,
                                 const nib_routing *routing);
    nib_status (*mlp)(nib_context *context, const struct moe *layer);
    size_t (*matmul_scratch)(const nib_context *context, const nib_weight *weight, int64_t rows);
    size_t (*experts_scratch)(const nib_context *context, const nib_weight *weight, int64_t tokens,
                              int64_t top_k);
    // It reads only the layer's weights, and the routing's shape.
    size_t (*mlp_scratch)(const nib_context *context, const struct moe *layer);

    nib_status (*gather_rows)(nib_context *context, const struct lookup *lookup);
    nib_status (*dequantize_rows)(nib_context *context, const struct lookup *lookup);

    nib_status (*route)(nib_context *context, const nib_matrix *logits, const nib_routing *routing,
                        const nib_route_options *options);
    nib_status (*repeat_heads)(nib_context *context, const nib_heads *x, const nib_heads *y,
                               nib_head_order order);
    nib_status (*permute)(nib_context *context, const struct permutation *permutation);

    // Only a back end on the host has these. ops/arrays.h explains them.
    void (*convert_floats)(const nib_context *context, void *to, nib_dtype to_dtype,
                           const void *from, nib_dtype from_dtype, int64_t count);
    int32_t (*largest_magnitude)(const nib_context *context, const void *values, nib_dtype dtype,
                                 int64_t count, bool finite_only);
    void (*transpose)(const nib_context *context, const struct transpose_job *job);
    size_t (*reorder_scratch)(const nib_context *context, const struct side *to);
    void (*reorder_columns)(const nib_context *context, const struct permutation *permutation,
                            const int32_t *order, uint8_t *scratch);

    // These may be NULL.
    nib_status (*matmul_shared)(nib_context *context, const struct product *products, int count);
    nib_status (*attention)(nib_context *context, const struct attention *attention);
    // Makes the handle of a weight whose plan has sections, in the first `joined_bytes` of its
    // memory.
    nib_weight *(*join_sections)(const nib_weight *plan);
    size_t joined_bytes;
    void (*unpack)(const nib_context *context, const struct unpack_job *job);
    void (*transpose_strip)(const struct output_block *job, const struct view *strip,
                            int64_t first_input);
    // Reserves the scratch that packing will take. The job's weight is only a plan.
    nib_status (*reserve_for_pack)(nib_context *context, const struct pack_job *job);
    void (*release_handle)(nib_weight *weight); // if it lies outside the weight's memory
    void (*close)(nib_context *context);
};

#endif
