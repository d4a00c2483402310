// The steps that plan a quantized output. choice.h tells what each one decides.
#include "rewrite/budget.h"
#include "rewrite/fitting.h"
#include "rewrite/gguf.h"
#include "rewrite/imatrix.h"
#include "rewrite/recipes.h"
#include "rewrite/requests.h"
#include "rewrite/supplies.h"
#include "rewrite/targets.h"

#include <inttypes.h>
#include <math.h>

static nib_status check_options(struct job *job, const char *format) {
    const nib_rewrite_options *options = &job->options;
    nib_context *context = job->context;
    REQUIRE(context, options->bits >= 0 && isfinite(options->bits), "options.bits is %g",
            options->bits);
    REQUIRE(context, options->file_bytes >= 0, "options.file_bytes is %" PRId64,
            options->file_bytes);
    REQUIRE(context, options->bits == 0 || !options->file_bytes, "give bits or a size, not both");
    REQUIRE(context, format || has_budget(job) || options->format_count || options->layer_count,
            "the format is null, and there are neither bits nor a size to choose formats by");
    REQUIRE(context, !format || !has_budget(job) || !job->config->is_gguf,
            "in GGUF, bits or a size take the place of a recipe: leave out the format");
    return nib_rounding_from_name(context, options->rounding ? options->rounding : "search",
                                  &job->rounding);
}

static nib_status list_choices(struct job *job, const char *format, struct list *choices) {
    if (job->config->is_gguf) return nib_list_gguf_choices(job, format, choices);
    const struct recipe *recipe = format ? nib_find_recipe(format) : NULL;
    if (recipe && !is_among(recipe->name, "mxfp4 *f16")) return REFUSE(job, job->input, NEEDS_GGUF);
    if (format) TRY(nib_accept_format(job, &format));
    return nib_list_choices(job, format, choices);
}

static nib_status require_work(struct job *job, const struct list *choices) {
    if (!choices->count) return REFUSE(job, job->input, "it holds no matrix to quantize");
    const struct choice *example =
        choices->items; // best one that a user would expect to be quantized
    for (size_t i = 0; i < choices->count; i++) {
        if (!choice_at(choices, i)->reason) return NIB_OK;
        if (is_among(example->reason, "an?* a?router fused* *matrix"))
            example = choice_at(choices, i);
    }
    return REFUSE(job, job->input, "no layer can be quantized; for example, " QUOTED ": %s",
                  example->matrix.name, example->reason);
}

// A recipe has several formats, of which not all may take the rounding.
static nib_status check_rounding(struct job *job, const struct list *choices) {
    for (size_t i = 0; i < choices->count; i++)
        if (!choice_at(choices, i)->reason)
            TRY(nib_try_rounding(job->context, choice_at(choices, i)->format, job->rounding));
    return NIB_OK;
}

static nib_status plan_quantizing(struct job *job, const char *format) {
    bool is_gguf = job->config->is_gguf;
    struct list choices = {0};
    TRY(check_options(job, format));
    TRY(nib_read_supplies(job));
    const char *start = format || !has_budget(job) ? format : is_gguf ? "q8_0" : "int4-g32";
    TRY(list_choices(job, start, &choices));
    TRY(nib_apply_requests(job, &choices));
    TRY(nib_fit_formats(job, &choices));
    TRY(is_gguf ? check_rounding(job, &choices) : nib_settle_stacks(job, &choices));
    TRY(nib_check_given(job, &choices));
    TRY(require_work(job, &choices));
    if (has_budget(job)) TRY(nib_meet_budget(job, format, &choices));
    if (is_gguf) nib_settle_gguf(job, format, &choices);
    TRY(nib_add_choices(job, &choices));
    if (job->imatrix) TRY(nib_review_imatrix(job));
    return job->only_plans ? nib_report_plan(job) : NIB_OK;
}

nib_status nib_quantize_checkpoint(nib_context *context, const char *input, const char *output,
                                   const char *format, const nib_rewrite_options *options,
                                   nib_report **report) {
    return nib_rewrite(context, input, output, plan_quantizing, format, options, report);
}

nib_status nib_plan_checkpoint(nib_context *context, const char *input, const char *output,
                               const char *format, const nib_rewrite_options *options,
                               nib_report **report) {
    return nib_rehearse(context, input, output, plan_quantizing, format, options, report);
}
