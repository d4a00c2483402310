// What the conventions allow, but transformers 5.27 or vLLM 0.36 does not load as it was meant. The
// tests in tests/sweep hold all of this against the loaders themselves.
#ifndef NIB_REWRITE_LOADERS_H
#define NIB_REWRITE_LOADERS_H

#include "rewrite/job.h"

// Why one of the job's loaders can take this layer only as floats, or NULL.
const char *nib_why_float_in_loaders(const struct job *job, const nib_layer *layer);

// The same for the model's head or its embedding, whatever their format.
const char *nib_why_table_is_float(const struct job *job, const nib_layer *layer);

// Whether the job's loaders run a matrix in a format whose blocks fit it.
bool nib_loaders_run(const struct job *job, const struct matrix *matrix, const char *format);

// Whether they load this model with layers in several formats.
bool nib_loaders_mix(const struct job *job);

// A loader may read several modules by one scheme. `mixes` is the answer of the call above.
enum sharing { OWN_SCHEME, EXPERTS_SCHEME, COMMON_SCHEME, SCHEMES };
enum sharing nib_scheme_of(const struct job *job, const char *name, bool mixes);

// Renames a target's format to one that vLLM runs, where repeating its scales gives one.
void nib_widen_for_vllm(const struct job *job, struct target *target);

// Adjusts a finished plan so that the job's loaders read it, or refuses it.
nib_status nib_suit_loaders(struct job *job);

// ---- Each loader's share ---------------------------------------------------------------------

// Their refusals give the cause. nib_suit_loaders adds the way out.
const char *nib_why_float_in_transformers(const struct job *job, const nib_layer *layer);
const char *nib_why_float_in_vllm(const struct job *job, const nib_layer *layer);
bool nib_transformers_runs(const struct job *job, const struct matrix *matrix, const char *format);
bool nib_vllm_runs(const struct matrix *matrix, const char *format);
bool nib_transformers_mixes(const struct job *job);
bool nib_vllm_mixes(const struct job *job);
nib_status nib_suit_transformers(struct job *job);
nib_status nib_suit_vllm(struct job *job);

// Whether it is one expert of those that loaders join into a stack.
bool nib_is_joined(const struct job *job, const char *name);

// Whether the output has layers of several formats, apart from such experts.
bool nib_is_mixed(const struct job *job);

// Whether the model takes no text. Most such fail in some way if their layers stay packed.
bool nib_lacks_tokens(const struct job *job);

// Types of model whose code in a loader fails on some outputs, whatever the config says.
struct failure {
    const char *conventions; // patterns, as `models` are
    enum { ALWAYS, WHEN_MIXED, WHEN_PARTIAL } when;
    const char *models;
};

// The first that applies to the model or to its text part, or NULL.
const struct failure *nib_failure_of(const struct job *job, const struct failure *failures,
                                     size_t count, bool is_mixed);

nib_status nib_check_failures(const struct job *job, const struct failure *failures, size_t count,
                              const char *loader);

#endif
