#include "rewrite/job.h"

#include "container/watch.h"
#include "conventions/names.h"
#include "rewrite/gguf.h"
#include "rewrite/loaders.h"
#include "rewrite/side_files.h"
#include "runtime/options.h"

#include <inttypes.h>

static const int64_t USUAL_SHARD_BYTES = 5000000000;

nib_status nib_refuse_quantizing_options(const struct job *job) {
    const nib_rewrite_options *asked = &job->options;
    REQUIRE(job->context,
            !asked->rounding && !asked->ignore_count && !asked->imatrix && !asked->format_count &&
                asked->bits == 0 && !asked->file_bytes && !asked->importance_count &&
                !asked->layer_count,
            "options.rounding and those after it are for quantizing, not converting");
    return NIB_OK;
}

static nib_status spare_inputs(const struct job *job) {
    const char *file = NULL;
    for (size_t i = 0; i < nib_checkpoint_tensor_count(job->checkpoint); i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(job->checkpoint, i);
        if (tensor->file != file) TRY(nib_folder_spare(&job->folder, file = tensor->file));
    }
    return NIB_OK;
}

static nib_status report_targets(struct job *job) {
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *target = target_at(job, i);
        const nib_stored *stored = &target->stored;
        nib_layer_report layer = {target->source.name, stored->format,  stored->experts,
                                  stored->rows,        stored->columns, .bytes = bytes_of(target)};
        bool is_measured = !job->only_plans && same(target->source.layer->convention, "float");
        TRY(nib_report_layer(job->report, layer, is_measured ? &target->energy : NULL));
    }
    job->report->shown.original_bytes = nib_tensor_bytes(job->checkpoint);
    return nib_report_sort(job->report, job->convention, false);
}

static nib_status begin_gguf(struct job *job, const char *output, planner *plan,
                             const char *request) {
    if (!job->options.shard_bytes) job->options.shard_bytes = INT64_MAX;
    TRY(plan(job, request));
    return nib_begin_gguf(job, output);
}

static nib_status begin_folder(struct job *job, const char *output, planner *plan,
                               const char *request) {
    if (!job->options.shard_bytes) job->options.shard_bytes = USUAL_SHARD_BYTES;
    if (output && ends_with(output, ".gguf")) return REFUSE(job, job->input, NEEDS_GGUF);
    if (is_one_of_several(job->input))
        return REFUSE(job, job->input, "it is only one shard of a model: name its folder");
    TRY(nib_refuse_adapter(job));
    TRY(nib_read_model(job));
    TRY(plan(job, request));
    TRY(nib_suit_loaders(job));

    if (output) TRY(nib_folder_choose(&job->folder, output, job->input));
    if (job->folder.exists) TRY(spare_inputs(job));
    if (output) TRY(nib_folder_begin(&job->folder));
    TRY(nib_add_side_files(job));
    TRY(nib_write_headers(job));
    TRY(nib_write_configs(job));
    return output ? nib_folder_review(&job->folder) : NIB_OK;
}

static nib_status run_job(struct job *job, const char *output, planner *plan, const char *request) {
    NEED(job->report);
    TRY(nib_watch_begin(job->context));
    TRY(nib_checkpoint_open(job->context, job->input, &job->checkpoint));
    job->config = nib_checkpoint_config(job->checkpoint);
    TRY((job->config->is_gguf ? begin_gguf : begin_folder)(job, output, plan, request));
    if (job->only_plans) return nib_watch_check(job->context, report_targets(job));
    TRY(nib_run_pieces(job->context, &job->pieces, job->options.progress,
                       job->options.progress_state));
    TRY(nib_watch_check(job->context, report_targets(job)));
    return (job->config->is_gguf ? nib_files_commit : nib_folder_commit)(&job->folder);
}

static nib_status manage(struct job job, const char *output, planner *plan, const char *request,
                         const nib_rewrite_options *options, nib_report **report) {
    nib_context *context = job.context;
    if (report) *report = NULL;
    REQUIRE_CONTEXT(context);
    TRY(read_options(context, options, &job.options, sizeof job.options));
    REQUIRE(context, output ? output[0] != 0 : job.only_plans, "the output is %s",
            output ? "empty" : "null");
    REQUIRE(context, job.options.shard_bytes >= 0, "options.shard_bytes is %" PRId64,
            job.options.shard_bytes);
    const char *loader = job.options.loader;
    REQUIRE(context, !loader || is_among(loader, "transformers vllm nibblas"),
            "unknown loader \"%.64s\": expected transformers, vllm or nibblas", loader);

    job.folder = (struct folder){.context = context, .pool = &job.pool, .force = job.options.force};
    job.report = nib_report_create();
    nib_status status = run_job(&job, output, plan, request);
    if (status != NIB_OK && status != NIB_CANCELLED) status = nib_watch_check(context, status);
    nib_watch_end(context);
    nib_folder_end(&job.folder);
    nib_checkpoint_close(job.checkpoint);
    nib_checkpoint_close(job.imatrix);
    nib_pool_release(&job.pool);
    return nib_report_deliver(context, status, job.report, report);
}

nib_status nib_rewrite(nib_context *context, const char *input, const char *output, planner *plan,
                       const char *request, const nib_rewrite_options *options,
                       nib_report **report) {
    return manage((struct job){context, .input = input}, output, plan, request, options, report);
}

nib_status nib_rehearse(nib_context *context, const char *input, const char *output, planner *plan,
                        const char *request, const nib_rewrite_options *options,
                        nib_report **report) {
    struct job job = {context, .input = input, .only_plans = true};
    return manage(job, output, plan, request, options, report);
}
