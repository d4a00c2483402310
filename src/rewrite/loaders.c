// What is right by the convention, but known not to load in transformers.
#include "rewrite/job.h"

#include "rewrite/names.h"

nib_status nib_note_loaders(struct job *job) {
    if (!same(job->convention, "compressed-tensors")) return NIB_OK;
    bool has_act_order = false, has_odd_experts = false;
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *target = ((struct target **)job->targets.items)[i];
        has_act_order |= target->stored.act_order;
        has_odd_experts |= nib_experts_prefix(target->source.name) &&
                           is_among(target->stored.format, "nvfp4 mxfp8 fp8-block uint*");
    }
    if (has_act_order)
        TRY(nib_report_note(job->report, NULL,
                            "recent releases of compressed-tensors no longer read act-order"));
    if (has_odd_experts && !nib_must_split(job->checkpoint))
        TRY(nib_report_note(job->report, NULL,
                            "transformers misreads experts in this format, from any producer"));
    return NIB_OK;
}
