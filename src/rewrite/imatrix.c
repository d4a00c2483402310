// In GGUF, a weight has the tensors "NAME.in_sum2", [experts, K], and "NAME.counts", the tokens
// that each expert saw. The older file is read as the first of those alone. Its numbers take 4
// bytes:
//
//   the number of entries
//   for each:  the length of a name, the name, a number of calls, a number of floats, the floats
//   perhaps the name of the text, which is not read
#include "rewrite/imatrix.h"

#include "container/gguf.h"
#include "conventions/names.h"
#include "runtime/numbers.h"

#include <float.h>
#include <inttypes.h>

#define SUMS ".in_sum2"
#define NOT_AN_IMATRIX "not an importance matrix, or not a whole one: make it with llama-imatrix"

enum {
    LEAST_TOKENS = 4, // fewer mislead more than they tell
    MOST_ENTRIES = 1 << 18,
};

// ---- Opening ---------------------------------------------------------------------------------

// NULL if the file ends first, or has already.
static const char *take_bytes(struct mapping *rest, uint64_t bytes) {
    const char *taken = bytes <= rest->size ? rest->bytes : NULL;
    rest->bytes = taken ? taken + bytes : NULL;
    rest->size = taken ? rest->size - bytes : 0;
    return taken;
}

static uint32_t take_number(struct mapping *rest) {
    uint32_t number = 0;
    const char *bytes = take_bytes(rest, sizeof number);
    if (bytes) memcpy(&number, bytes, sizeof number);
    return number;
}

static nib_status read_entries(nib_context *context, nib_checkpoint *imatrix, struct mapping rest) {
    uint32_t entries = take_number(&rest);
    for (uint32_t i = 0; i < entries; i++) {
        uint32_t length = take_number(&rest);
        const char *weight = take_bytes(&rest, length);
        take_number(&rest);
        int64_t count = take_number(&rest);
        const char *sums = take_bytes(&rest, (uint64_t)count * sizeof(float));
        if (!sums || !count || length > MOST_NAME_BYTES || entries > MOST_ENTRIES)
            return FAIL_IN(context, rest.path, NIB_BAD_FILE, NOT_AN_IMATRIX);
        char name[NAME_ROOM];
        (void)snprintf(name, sizeof name, "%.*s" SUMS, (int)length, weight);
        nib_tensor tensor = {.name = name, .dtype = "F32", .elements = count, .data = sums};
        tensor.file = rest.path;
        TRY(nib_catalog_tensor(context, imatrix, &tensor));
    }
    return NIB_OK;
}

nib_status nib_open_imatrix(struct job *job) {
    nib_context *context = job->context;
    const char *path = job->options.imatrix;
    REQUIRE(context, path[0], "the imatrix's path is empty");
    if (!job->config->is_gguf)
        return REFUSE(job, job->input,
                      "an imatrix names the tensors of a GGUF file: quantize that");
    const struct mapping *mapping = NULL;
    TRY(nib_create_checkpoint(context, &job->imatrix));
    TRY(nib_add_mapping(context, job->imatrix, path, &mapping));
    // Both kinds are found under both endings.
    TRY(nib_begins_with(mapping, GGUF_MAGIC) ? nib_read_gguf(context, job->imatrix, mapping)
                                             : read_entries(context, job->imatrix, *mapping));
    for (size_t i = 0; i < nib_checkpoint_tensor_count(job->imatrix); i++)
        if (ends_with(nib_checkpoint_tensor_at(job->imatrix, i)->name, SUMS)) return NIB_OK;
    return FAIL_IN(context, path, NIB_BAD_FILE, NOT_AN_IMATRIX);
}

// ---- Layers ----------------------------------------------------------------------------------

static const nib_tensor *tensor_for(const struct job *job, const nib_layer *layer,
                                    const char *ending) {
    char name[NAME_ROOM];
    (void)snprintf(name, sizeof name, "%s%s", layer->tensors[NIB_CODES]->name, ending);
    return nib_checkpoint_tensor(job->imatrix, name);
}

static nib_status check_sums(const struct job *job, const nib_tensor *sums, int64_t expected) {
    const char *path = job->options.imatrix;
    if (!same(sums->dtype, "F32"))
        return FAIL_IN(job->context, path, NIB_BAD_FILE, QUOTED " is not F32", sums->name);
    if (sums->elements != expected)
        return REFUSE(job, path,
                      QUOTED " has %" PRId64 " values, but the layer has %" PRId64
                             " inputs: the imatrix is of another model",
                      sums->name, sums->elements, expected);
    for (int64_t i = 0; i < expected; i++)
        if (!(float_in(sums->data, i) >= 0 && float_in(sums->data, i) <= FLT_MAX))
            return FAIL_IN(job->context, path, NIB_BAD_FILE,
                           QUOTED " holds %g: make the imatrix again, from a BF16 or F32 model",
                           sums->name, (double)float_in(sums->data, i));
    nib_release_pages(sums->data, (size_t)expected * sizeof(float));
    return NIB_OK;
}

// Only ratios matter, so the sums are not divided by their counts.
nib_status nib_find_importance(struct job *job, const nib_layer *layer,
                               const void *const **importance) {
    const nib_tensor *sums = tensor_for(job, layer, SUMS);
    const nib_tensor *counts = tensor_for(job, layer, ".counts");
    int64_t experts = larger(layer->experts, 1);
    *importance = NULL;
    if (!sums) return NIB_OK;
    TRY(check_sums(job, sums, experts * layer->columns));
    if (counts &&
        (!same(counts->dtype, "F32") || (counts->elements != 1 && counts->elements != experts)))
        return FAIL_IN(job->context, job->options.imatrix, NIB_BAD_FILE,
                       QUOTED " is not one F32, or one for each expert", counts->name);
    const void **rows = (const void **)nib_pool_take(&job->pool, (size_t)experts, sizeof *rows);
    NEED(rows);
    for (int64_t expert = 0; expert < experts; expert++)
        if (!counts || float_in(counts->data, expert % counts->elements) >= LEAST_TOKENS)
            rows[expert] = (const char *)sums->data + expert * layer->columns * 4;
    *importance = rows;
    return NIB_OK;
}

// ---- The whole model -------------------------------------------------------------------------

nib_status nib_review_imatrix(struct job *job) {
    struct tally served = {0}, lacking = {0}, foreign = {0};
    for (size_t i = 0; i < job->targets.count; i++) {
        const nib_layer *layer = target_at(job, i)->source.layer;
        if (tensor_for(job, layer, SUMS)) add_to_tally(&served, layer->name);
        // llama-imatrix leaves these two out unless it is asked.
        else if (layer->role != NIB_LAYER_EMBEDDING && layer->role != NIB_LAYER_HEAD)
            add_to_tally(&lacking, layer->name);
    }
    if (!served.count)
        return REFUSE(job, job->options.imatrix,
                      "it names none of the layers to quantize: the imatrix is of another model");
    for (size_t i = 0; i < nib_checkpoint_tensor_count(job->imatrix); i++) {
        const char *name = nib_checkpoint_tensor_at(job->imatrix, i)->name;
        if (!ends_with(name, SUMS)) continue;
        char weight[NAME_ROOM];
        (void)snprintf(weight, sizeof weight, "%.*s", (int)(strlen(name) - strlen(SUMS)), name);
        if (!nib_checkpoint_tensor(job->checkpoint, weight)) add_to_tally(&foreign, name);
    }
    TRY(nib_report_tally(job->report, lacking,
                         "layers that the imatrix lacks, which take a plain search"));
    return nib_report_tally(job->report, foreign,
                            "entries of the imatrix that the model has no tensor for");
}
