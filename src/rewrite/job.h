// One rewrite. A planner lists the output's tensors and the pieces of work that fill them. Only
// then is anything written, so every tensor has its place and pieces can finish in any order.
#ifndef NIB_REWRITE_JOB_H
#define NIB_REWRITE_JOB_H

#include "conventions/activations.h"
#include "model/experts.h"
#include "model/roles.h"
#include "rewrite/folder.h"
#include "rewrite/report.h"

// A tensor of the output.
struct entry {
    nib_tensor tensor; // its `file` is set with `offset`; its `data` is what a copy reads
    int64_t offset;
};

// What the config asks of transformers, so that it can run the output.
enum loading { LOADING_USUAL, LOADING_EXPANDED, LOADING_AS_BF16 };

// A quantized layer of the output, or a stack of them.
struct target {
    struct job *job;
    struct matrix source;
    nib_stored stored; // without data
    nib_format format;
    enum activations activations;
    struct entry *entries[NIB_ROLES];
    struct energy energy;
};

struct job {
    nib_context *context;
    struct pool pool;
    nib_rewrite_options options;
    nib_rounding rounding; // that the options name
    const char *input;
    nib_checkpoint *checkpoint;
    nib_checkpoint *imatrix; // its tensors, or NULL
    struct list supplies;    // what the options hold for single layers: see supplies.h
    const nib_config *config;
    struct list model_types; // of const char *: the model's own, and those of its parts
    const char *text_type;   // of the part that handles text, or NULL
    const char *dtype;       // in which the config has it run, or NULL
    bool has_own_head;       // the config says that it is not tied to the embedding
    bool only_plans;
    struct folder folder;
    struct report *report;

    const char *convention; // of the output
    bool keeps_config;      // the input's description of its quantization is still true
    uint32_t file_type;     // of a GGUF output
    bool has_kv_scales;
    bool has_float_scheme; // to let floats through where transformers decompresses experts
    enum loading loading;
    struct list entries, targets; // of pointers
    struct list floats;           // of const char *: the modules that are not quantized
    struct list pieces;
};

static inline struct target *target_at(const struct job *job, size_t index) {
    return ((struct target **)job->targets.items)[index];
}

// As stored, with scales and zero points.
static inline int64_t bytes_of(const struct target *target) {
    int64_t bytes = 0;
    for (int role = 0; role < NIB_ROLES; role++)
        if (target->stored.tensors[role].dtype) bytes += target->stored.tensors[role].bytes;
    return bytes;
}

static inline const char *float_at(const struct job *job, size_t index) {
    return ((const char **)job->floats.items)[index];
}

// Whether "transformers" or "vllm" must be able to load the output.
static inline bool is_for(const struct job *job, const char *loader) {
    return !job->options.loader || same(job->options.loader, loader);
}

// Whether the caller named this loader, so that no other need load the output.
static inline bool is_only_for(const struct job *job, const char *loader) {
    return job->options.loader && is_for(job, loader);
}

// Whether the type of the model, or of any part of it, matches one of some patterns.
static inline bool has_model(const struct job *job, const char *models) {
    for (size_t i = 0; i < job->model_types.count; i++)
        if (is_among(((const char **)job->model_types.items)[i], models)) return true;
    return false;
}

// `request` is the format or the convention that the caller asked for.
typedef nib_status planner(struct job *job, const char *request);

// The bodies of the public calls.
nib_status nib_rewrite(nib_context *context, const char *input, const char *output, planner *plan,
                       const char *request, const nib_rewrite_options *options,
                       nib_report **report);
nib_status nib_rehearse(nib_context *context, const char *input, const char *output, planner *plan,
                        const char *request, const nib_rewrite_options *options,
                        nib_report **report);

// A refusal that concerns one layer or tensor.
#define REFUSE(job, name, ...) FAIL_IN((job)->context, name, NIB_UNSUPPORTED, __VA_ARGS__)

// ---- For planners ----------------------------------------------------------------------------

// All that `tensor` points to must outlive the job.
nib_status nib_add_entry(struct job *job, nib_tensor tensor, struct entry **entry);
nib_status nib_add_copy(struct job *job, const nib_tensor *tensor);

// Records a layer that stays as it is. Its tensors are copied one by one.
nib_status nib_add_float(struct job *job, const nib_layer *layer, const char *reason);

// Plans the tensors of a target whose source is set, and the format and shape in its `stored`.
nib_status nib_plan_target(const struct job *job, struct target *target);

// The same, and adds them to the output.
nib_status nib_add_target(struct job *job, struct target *target);

// ---- For pieces ------------------------------------------------------------------------------

nib_status nib_write_entry(struct worker *worker, const struct job *job, const struct entry *entry,
                           struct file_range place, const void *data);

// Writes the rows of the target that a piece covers.
nib_status nib_write_rows(struct worker *worker, const struct target *target,
                          const struct piece *piece, const nib_quantized *rows);

// ---- The steps of nib_rewrite ----------------------------------------------------------------

nib_status nib_refuse_quantizing_options(const struct job *job);

// Fills in what the input's config says of the model.
nib_status nib_read_model(struct job *job);

// Where the file that begins with entry `first` is full.
size_t nib_end_of_shard(const struct job *job, size_t first);

// Deals the entries into safetensors files, and writes their headers and index.
nib_status nib_write_headers(struct job *job);

nib_status nib_write_configs(struct job *job);

#endif
