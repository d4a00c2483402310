// Quantizes, converts and inspects whole checkpoints. Link with nibblas_checkpoint.
//
// Every call streams on the context's threads, in memory (from malloc) that does not grow with the
// tensors. An input is never modified, and an output loads whole or not at all. If something is in
// its way, the result is NIB_EXISTS.
//
// An input that is truncated or changed during a call gives NIB_IO_ERROR. For that, a SIGBUS
// handler is installed until the call returns. It passes all other faults to the one before it.
#ifndef NIBBLAS_REWRITE_H
#define NIBBLAS_REWRITE_H

#include <nibblas/checkpoint.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Progress --------------------------------------------------------------------------------

// Called on the calling thread, many times a second, with the work in bytes. Returning false ends
// the call with NIB_CANCELLED, and leaves no output.
typedef bool nib_progress(void *state, int64_t done, int64_t total);

// ---- Reports ---------------------------------------------------------------------------------

// A matrix of weights, or a stack of them. Names are as in the files: see nib_tensor.name.
typedef struct nib_layer_report {
    const char *name;
    const char *format; // a format's name, or that of a ggml type such as "iq2_xs"
    int64_t experts;    // 0 unless it is a stack
    int64_t rows, columns;
    int64_t bytes;      // as stored, with scales and zero points
    double error;       // |decoded - original| / |original| in the L2 norm; NaN if not measured
    const char *reason; // why nib_quantize_checkpoint left it float; otherwise NULL
} nib_layer_report;

// The layers of one format together.
typedef struct nib_format_report {
    const char *format;
    int64_t layers, weights, bytes;
} nib_format_report;

// A layer of the input that will be quantized. A stack of experts is one, however it is stored.
typedef struct nib_planned_layer {
    const char *name; // as nib_checkpoint_layer takes it
    const char *format;
    int64_t experts; // 0 unless it is a stack
    int64_t rows, columns;
    int64_t bytes;         // as stored, with scales and zero points
    int64_t fused;         // alike for layers that share a format, and each expert's global scale
    nib_dtype scale_dtype; // in which float scales are stored, unless the format fixes theirs
} nib_planned_layer;

typedef struct nib_finding {
    const char *name; // of the layer or tensor; NULL if it concerns the whole checkpoint
    const char *message;
} nib_finding;

// Describes the checkpoint that a call wrote or inspected. It owns all that it points to.
typedef struct nib_report {
    const char *convention;         // such as "gptq"; "float" if no layer is quantized
    const nib_layer_report *layers; // by name; compared with an original, the worst error first
    size_t layer_count;
    const nib_format_report *formats; // the most weights first
    size_t format_count;
    const nib_finding *problems; // what is wrong with an inspected checkpoint
    size_t problem_count;
    const nib_finding *notes; // what was left out, and what other tools will not load
    size_t note_count;
    int64_t bytes;          // of all its tensors
    int64_t original_bytes; // of the input's or the original's tensors; 0 without one
    double error;           // of the measured quantized layers as one vector; NaN if there are none
    bool error_is_estimate; // it and the layers' errors come from a sample of the larger layers

    int64_t file_bytes; // of an output's GGUF or safetensors files, with their headers
    const nib_planned_layer *planned; // by name; only nib_plan_checkpoint gives them
    size_t planned_count;
} nib_report;

NIB_API void nib_report_destroy(nib_report *report);

// In the calls below, an input is what nib_checkpoint_open takes. `report` may be NULL; otherwise
// `*report` is the caller's to destroy, or NULL when the call fails.

// ---- Inspecting ------------------------------------------------------------------------------

typedef struct nib_inspect_options {
    size_t size;
    const char *against; // the original checkpoint, to measure each layer's error from
    nib_progress *progress;
    void *progress_state;
    const nib_checkpoint *opened; // the checkpoint at `path`, if the caller has it open already
} nib_inspect_options;

// Reads every tensor. Problems are findings in the report, not a failing status: NaN or infinity,
// tensors that are missing, inconsistent or unlike the original's, fused projections that disagree.
NIB_API nib_status nib_inspect_checkpoint(nib_context *context, const char *path,
                                          const nib_inspect_options *options, nib_report **report);

// ---- Quantizing and converting ---------------------------------------------------------------

// The layers that a pattern matches take this format, and so do those that are fused with them.
typedef struct nib_format_rule {
    const char *pattern; // as in `ignore`
    const char *format;
} nib_format_rule;

// In these two, a name is one that nib_checkpoint_layer takes for the input.
typedef struct nib_layer_importance {
    const char *name;
    nib_matrix importance; // f32: [1, K], or [experts, K]; see nib_quantize_options
} nib_layer_importance;

typedef struct nib_given_layer {
    const char *name;
    nib_quantized quantized; // of the layer's shape
} nib_given_layer;

typedef struct nib_rewrite_options {
    size_t size;
    bool force;          // replace a checkpoint in the output folder; its other files stay
    int64_t shard_bytes; // the most in one file, unless one tensor is larger; default 5 GB
    nib_progress *progress;
    void *progress_state;

    // An output that transformers or vLLM would not load rightly is refused with
    // NIB_UNSUPPORTED. Name "transformers" or "vllm" to write for that one, or "nibblas" for
    // neither.
    const char *loader;

    // For quantizing only.
    const char *rounding;      // as for nib_rounding_from_name; default "search"
    const char *const *ignore; // layers to leave float: names, shell patterns, or "re:" and a regex
    size_t ignore_count;
    const char *imatrix; // for GGUF: a file from llama-imatrix, which guides the search

    const nib_format_rule *formats; // where several match a layer, the last counts
    size_t format_count;

    // Either has each layer's format chosen, for the least predicted loss that fits.
    double bits;        // per weight: of all tensors in GGUF, and else of the quantized layers
    int64_t file_bytes; // as in nib_report

    // In place of an imatrix. With `bits` or `file_bytes`, all layers must have it in one unit.
    const nib_layer_importance *importance;
    size_t importance_count;

    const nib_given_layer *layers; // written as they are, in place of being rounded
    size_t layer_count;
} nib_rewrite_options;

// Writes a float checkpoint's linear layers in `format` to the folder `output`, as a weight-only
// compressed-tensors checkpoint with the input's config and tokenizer; or gpt-oss's experts in
// "mxfp4", in that model's own convention. The report's errors are estimated from a sample of each
// large layer's rows.
//
// A float GGUF input becomes the GGUF file `output`, with the same metadata. `format` is then one
// of llama-quantize's recipes, such as "q4_k_m". It is split only if shard_bytes is given.
//
// A layer that its format cannot hold takes the nearest one that can. `format` may be NULL if the
// options give formats or a size. Beside a size, it names the family to choose safetensors' from.
NIB_API nib_status nib_quantize_checkpoint(nib_context *context, const char *input,
                                           const char *output, const char *format,
                                           const nib_rewrite_options *options, nib_report **report);

// Tells what nib_quantize_checkpoint would write, or refuses as it would; but it does not read all
// the weights, and so may miss NaN. It leaves no file. If `output` is NULL, no place is checked.
NIB_API nib_status nib_plan_checkpoint(nib_context *context, const char *input, const char *output,
                                       const char *format, const nib_rewrite_options *options,
                                       nib_report **report);

// Writes the same values in the convention `target`: "gptq", "awq", "compressed-tensors" or
// "modelopt"; NIB_UNSUPPORTED if it cannot hold them. Or "bf16", which expands and rounds them.
NIB_API nib_status nib_convert_checkpoint(nib_context *context, const char *input,
                                          const char *output, const char *target,
                                          const nib_rewrite_options *options, nib_report **report);

#ifdef __cplusplus
}
#endif

#endif
