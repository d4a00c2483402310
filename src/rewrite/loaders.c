// What is right by the convention, but known not to load in transformers.
#include "rewrite/job.h"

#include "rewrite/names.h"

struct experts nib_find_experts(const struct job *job) {
    struct experts experts = {0};
    if (nib_must_split(job->checkpoint)) return experts;
    for (size_t i = 0; i < job->targets.count && !experts.format; i++) {
        const struct target *target = ((struct target **)job->targets.items)[i];
        if (nib_experts_prefix(target->source.name)) experts.format = target->stored.format;
    }
    for (size_t i = 0; i < job->floats.count; i++) {
        const char *name = ((const char **)job->floats.items)[i];
        experts.has_float |=
            nib_experts_prefix(name) && nib_checkpoint_layer(job->checkpoint, name);
    }
    experts.are_all_float = experts.has_float && !experts.format;
    return experts;
}

nib_status nib_note_loaders(struct job *job) {
    if (!same(job->convention, "compressed-tensors")) return NIB_OK;
    bool has_act_order = false;
    for (size_t i = 0; i < job->targets.count; i++)
        has_act_order |= ((struct target **)job->targets.items)[i]->stored.act_order;
    if (has_act_order)
        TRY(nib_report_note(job->report, NULL,
                            "compressed-tensors 0.21 no longer reads act-order"));

    struct experts experts = nib_find_experts(job);
    if (!experts.format) return NIB_OK;
    if (is_among(experts.format, "nvfp4 mxfp8 fp8-block uint*"))
        return nib_report_note(job->report, experts.format,
                               "transformers 5.27 misreads experts in this format, whoever wrote "
                               "them: run this model with vLLM or nibblas.hf.load");
    if (experts.has_float && !is_among(experts.format, "fp8-*"))
        return nib_report_note(job->report, NULL,
                               "transformers 5.27 cannot load float experts beside packed ones: "
                               "run this model with vLLM or nibblas.hf.load");
    return NIB_OK;
}
