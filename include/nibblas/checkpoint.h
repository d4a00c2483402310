// Reads safetensors and GGUF checkpoints by mapping them into memory. Link with nibblas_checkpoint.
//
//   folder --nib_checkpoint_open--> nib_layer --nib_layers_pack--> nib_weight
//                                       |------nib_layer_read----> nib_quantized
#ifndef NIBBLAS_CHECKPOINT_H
#define NIBBLAS_CHECKPOINT_H

#include <nibblas/conventions.h>

#ifdef __cplusplus
extern "C" {
#endif

// A file past one of these limits is refused with NIB_UNSUPPORTED.
enum {
    NIB_MAX_HEADER_BYTES = 100000000, // of one file's header, or of an index
    NIB_MAX_FIELD_BYTES = 65536,      // of a shape, or of any other field that is not a string
    NIB_MAX_FIELD_DEPTH = 16,         // of the arrays and objects within such a field
    NIB_MAX_CONFIG_BYTES = 16 << 20,  // of a configuration file
    NIB_MAX_CONFIG_DEPTH = 64,        // of its arrays and objects
    NIB_MAX_GGUF_ENTRIES = 1 << 18,   // the keys of one GGUF file, and also its tensors
    NIB_MAX_GGUF_ALIGNMENT = 2 << 20,
};

// The tensors of one model, in one file or many. It keeps nothing of its context, and many
// threads may read it at once. Its files must not change while it is open.
typedef struct nib_checkpoint nib_checkpoint;

// Opens a .safetensors file, a .json index of shards, a GGUF file or any part of a split one, a
// folder that holds one of these, or a model's folder in a Hugging Face cache. Every header is
// checked, and so is every layer against the configuration beside them. No weight is read. When
// this fails, `*checkpoint` is NULL.
NIB_API nib_status nib_checkpoint_open(nib_context *context, const char *path,
                                       nib_checkpoint **checkpoint);

// The same, except that a configuration or a layer that is inconsistent or unsupported does not
// fail the call: each has its `fault` set instead.
NIB_API nib_status nib_checkpoint_survey(nib_context *context, const char *path,
                                         nib_checkpoint **checkpoint);

NIB_API void nib_checkpoint_close(nib_checkpoint *checkpoint);

typedef struct nib_config {
    const char *folder;       // that holds the files; in a cache, the snapshot's
    const char *text;         // config.json without any byte-order mark, or NULL if there is none
    const char *model_type;   // or NULL
    const char *convention;   // as conventions.h names it; "float" if nothing is quantized
    const char *quantization; // the JSON object that describes it, from whichever file, or NULL
    const char *fault;        // why the configuration cannot be followed, or NULL
    const char *dialect; // the method that the settings name, if it only borrows the convention
    const char *architecture; // the first of its `architectures`, or NULL
    const char *altered;      // why the values may not be those that transformers expects, or NULL
    bool is_gguf; // then `model_type` is its general.architecture, and no other file is read
} nib_config;

// It lasts until the checkpoint is closed.
NIB_API const nib_config *nib_checkpoint_config(const nib_checkpoint *checkpoint);

// One key of a GGUF file. All of it lasts until its checkpoint is closed.
typedef struct nib_metadata {
    const char *key;
    const char *dtype; // as safetensors spells it, or "STRING": a 64-bit length, and those bytes
    bool is_array;
    int64_t count, bytes; // of its values, which follow each other
    const void *data;     // read-only, little-endian, and at any alignment
} nib_metadata;

// The keys in the order of the file, or of its first part; NULL past the last.
NIB_API const nib_metadata *nib_checkpoint_metadata_at(const nib_checkpoint *checkpoint,
                                                       size_t index);

// ---- Tensors ---------------------------------------------------------------------------------

// A tensor as it is stored. All of it lasts until its checkpoint is closed.
typedef struct nib_tensor {
    const char *name;  // as in the file: it may hold control characters
    const char *file;  // the path of the file that holds it
    const char *dtype; // as safetensors spells it, such as "BF16" or "F8_E4M3"; or as ggml does
    int bits;          // per element; 0 for ggml's blocks, such as "Q4_K"
    size_t rank;
    const int64_t *shape; // [rank], in elements
    int64_t elements, bytes;
    const void *data;              // read-only, row-major, little-endian, and at any alignment
    const struct nib_layer *layer; // the layer that it belongs to, or NULL
} nib_tensor;

NIB_API size_t nib_checkpoint_tensor_count(const nib_checkpoint *checkpoint);

// The tensors in strcmp order of their names; NULL past the last.
NIB_API const nib_tensor *nib_checkpoint_tensor_at(const nib_checkpoint *checkpoint, size_t index);

// NULL when no tensor has this name.
NIB_API const nib_tensor *nib_checkpoint_tensor(const nib_checkpoint *checkpoint, const char *name);

// What a tensor with this suffix, such as ".qweight", holds in a convention; NIB_ROLES if it is no
// part of a weight. Other conventions' suffixes count too, except that of their global scale.
NIB_API nib_role nib_suffix_role(const char *convention, const char *suffix);

// Views an F32, F16 or BF16 tensor as a read-only matrix whose columns are the last axis, so that
// a bias is [1, N] and a stack of experts is [experts * N, K].
NIB_API nib_status nib_tensor_matrix(nib_context *context, const nib_tensor *tensor,
                                     nib_matrix *matrix);

// Takes the tensor's pages out of the process's resident memory. Its data stays readable.
NIB_API void nib_tensor_release(const nib_tensor *tensor);

// ---- Layers ----------------------------------------------------------------------------------

// How a float tensor's last two axes are stored. A quantized layer's are given as standard, since
// it can only be read one way.
typedef enum nib_axes {
    NIB_AXES_UNKNOWN = 0,    // nothing says which holds the inputs; read as if standard
    NIB_AXES_STANDARD = 1,   // [N, K]
    NIB_AXES_TRANSPOSED = 2, // [K, N], as in GPT-2's Conv1D and in some stacked experts
} nib_axes;

// The tensors beside a layer's weight. Only the bias enters a product.
typedef enum nib_extra {
    NIB_BIAS,
    NIB_INPUT_SCALE,        // or "activation_scale"; in ModelOpt's NVFP4, a global multiplier
    NIB_INPUT_GLOBAL_SCALE, // "input_global_scale": compressed-tensors' global divisor
    NIB_INPUT_ZERO_POINT,
    NIB_OUTPUT_SCALE, // in GGUF, the ".scale" that llama.cpp applies beside the product
    NIB_OUTPUT_ZERO_POINT,
    NIB_K_SCALE, // of the KV cache, whether it is named after this projection or its attention
    NIB_V_SCALE,
    NIB_EXTRAS,
} nib_extra;

// What a layer is for, by its name and its model's type. Files do not say.
typedef enum nib_layer_role {
    NIB_LAYER_OTHER = 0,     // a convolution, a table, or a float matrix with an unfamiliar name
    NIB_LAYER_LINEAR = 1,    // a dense projection
    NIB_LAYER_EXPERT = 2,    // a projection of one routed expert, or a stack of them
    NIB_LAYER_ROUTER = 3,    // chooses experts, or weighs a shared one
    NIB_LAYER_EMBEDDING = 4, // of tokens, positions or patches
    NIB_LAYER_HEAD = 5,      // gives logits, or a task's scores
} nib_layer_role;

// A quantized weight, or any float tensor of two or three axes. All of it lasts until its
// checkpoint is closed.
//
// Experts that are stored one each, as in "mlp.experts.3.up_proj", are layers, and so is their
// stack, "mlp.experts.up_proj", which has `members` and no tensors of its own.
typedef struct nib_layer {
    const char *name;       // the module's path, or a tensor's name if that has no ".weight"
    const char *convention; // whose arrangement it has; "float" if it is not quantized
    const char *format;
    int64_t experts;       // 0 for a dense layer
    int64_t rows, columns; // N and K, even if the axes are transposed
    nib_dtype scale_dtype;
    nib_axes axes;
    int64_t bytes; // of `tensors` and `tables`, or of the members'

    const nib_tensor *tensors[NIB_ROLES]; // NULL where it has none
    const nib_tensor *extras[NIB_EXTRAS];
    const struct nib_layer *const *members; // [experts], or NULL
    const struct nib_layer *stack;          // the stack that it is a member of, or NULL

    // Why it cannot be read, or NULL. Its format may then be "". Only nib_checkpoint_survey gives
    // such layers, apart from a stack whose experts differ in format or shape, and a ggml type that
    // has no format. The `format` is then that type's name in lower case, such as "iq2_xs".
    const char *fault;

    nib_layer_role role;
    bool in_tower; // it handles images or sound, in a model that has other blocks for text
    bool in_draft; // it only predicts further tokens, for speculative decoding

    // The layers of its module that engines run as one product, as they do q_proj, k_proj and
    // v_proj, in order of their names. A layer that runs alone is the only one in its set.
    const struct nib_layer *const *fused; // [fused_count]
    size_t fused_count;

    // bitsandbytes: the tables that its codes, and any nested scales, index. Those scales' own
    // scales are its NIB_GLOBAL_SCALE, and its quant_state is its NIB_SHAPE.
    const nib_tensor *tables[NIB_SCALES + 1];
} nib_layer;

NIB_API size_t nib_checkpoint_layer_count(const nib_checkpoint *checkpoint);

// The layers in strcmp order of their names; NULL past the last.
NIB_API const nib_layer *nib_checkpoint_layer_at(const nib_checkpoint *checkpoint, size_t index);

// NULL when no layer has this name. A head that is tied to the embedding, and so not stored, is
// found under the name that its model gives it, such as "lm_head", or "output" in GGUF. The result
// is then the embedding's own layer.
NIB_API const nib_layer *nib_checkpoint_layer(const nib_checkpoint *checkpoint, const char *name);

// The calls below need a CPU context, and a layer that a checkpoint gave: a copy will not do.

// As nib_import_size and nib_import. Planes that point into the mapping are read-only, and last
// until the checkpoint is closed. To learn whether a layer has act-order, read one row.
NIB_API nib_status nib_layer_read_size(nib_context *context, const nib_layer *layer,
                                       const nib_part *part, size_t *bytes);
NIB_API nib_status nib_layer_read(nib_context *context, const nib_layer *layer,
                                  const nib_part *part, void *memory, size_t memory_bytes,
                                  nib_quantized *quantized);

// Fills `weights`, which is [experts * N, K] of the part, with the values of any layer. Bad values
// in the file (NIB_BAD_FILE) are found as it goes, and so may leave it partly filled.
NIB_API nib_status nib_layer_expand(nib_context *context, const nib_layer *layer,
                                    const nib_part *part, const nib_matrix *weights);

typedef struct nib_layers_options {
    size_t size;
    const nib_part *parts;        // one for each layer; default: all of each
    const char *format;           // quantize float layers to this; other layers keep their own
    nib_rounding rounding;        // default: NIB_ROUNDING_SEARCH, as in nib_quantize_checkpoint
    nib_axes axes;                // of float layers, from a caller who knows; default: the layer's
    const nib_pack_options *pack; // where the weight will live
    bool usual_rule;              // take NIB_ROUNDING_DEFAULT as nib_quantize does
} nib_layers_options;

// Packs `count` layers as one weight, with their outputs one after another. It works through them a
// band of outputs at a time, and releases the pages that it has read.
//
// A float layer, or any part of it, is quantized to the values that nib_quantize_checkpoint gives
// it. So a global scale is that of its whole fused set, and float scales have the layer's dtype.
// Those of integers are also exact in f16, unless the weights are outside its range.
NIB_API nib_status nib_layers_pack(nib_context *context, const nib_layer *const *layers,
                                   size_t count, const nib_layers_options *options,
                                   nib_weight **weight);

// Quantizes a float layer as packing does, but into the compact planes of `quantized`. That names
// the format, and has the layer's N and K, and its experts from `first_expert` on. Of the options,
// only the rounding and the axes apply.
NIB_API nib_status nib_layer_quantize(nib_context *context, const nib_layer *layer,
                                      int64_t first_expert, const nib_quantized *quantized,
                                      const nib_layers_options *options);

// nib_tensor_release, for the layer's tensors or its members'.
NIB_API void nib_layer_release(const nib_layer *layer);

#ifdef __cplusplus
}
#endif

#endif
