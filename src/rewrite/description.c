#include "rewrite/description.h"

#include "model/fusions.h"

static const char HEAD_NAMES[] = "lm_head|lm_head[.]out_proj|embed_out|output_projection|proj_out|"
                                 "decoder|pred_layer[.]proj|vocab_projector|ctc_head";

static struct module module_named(const struct job *job, const char *name) {
    const struct fusion *fusion = nib_fusion_of(job->checkpoint, name);
    return (struct module){name,
                           .fused_into = fusion ? fusion->modules : NULL,
                           .experts_length = nib_experts_prefix(name),
                           .is_single_expert = nib_is_single_expert(name),
                           .is_embedding = nib_is_embedding(name),
                           .is_head = nib_is_head(name),
                           .is_in_tower = nib_is_in_tower(name)};
}

static nib_status join_group(struct description *model, const struct target *target,
                             struct module *module) {
    struct config_group *group = model->groups, *end = group + model->group_count;
    while (group < end && !(same(group->format_name, target->stored.format) &&
                            group->activations == target->activations))
        group++;
    if (group == model->groups + MOST_CONFIG_GROUPS)
        return REFUSE(target->job, target->job->input, "it has more than %d formats",
                      MOST_CONFIG_GROUPS);
    if (group == end)
        model->groups[model->group_count++] =
            (struct config_group){target->stored.format, target->format, target->activations,
                                  .first_layer = module->name};
    group->has_act_order |= target->stored.act_order;
    module->group = group;
    return NIB_OK;
}

static nib_status list_modules(struct job *job, struct description *model) {
    size_t count = job->targets.count;
    NEED(model->quantized = nib_pool_take(&job->pool, count + 1, sizeof(struct module)));
    NEED(model->floats = nib_pool_take(&job->pool, job->floats.count + 1, sizeof(struct module)));
    for (size_t i = 0; i < job->floats.count; i++)
        model->floats[i] = module_named(job, float_at(job, i));
    for (size_t i = 0; i < count; i++) {
        struct module *module = &model->quantized[i];
        *module = module_named(job, target_at(job, i)->source.name);
        model->has_quantized_head |= same(last_part(module->name, '.'), "lm_head");
        if (module->experts_length && !model->group_count)
            TRY(join_group(model, target_at(job, i), module));
    }
    for (size_t i = 0; i < count; i++)
        TRY(join_group(model, target_at(job, i), &model->quantized[i]));
    return NIB_OK;
}

static bool has_tower(const struct module *modules) {
    while (modules->name && !modules->is_in_tower) modules++;
    return modules->is_in_tower;
}

nib_status nib_describe_output(struct job *job, struct json config, struct json files) {
    if (!job->targets.count) return NIB_OK;
    struct description model = {
        job->context,
        &job->pool,
        files,
        .tied_head = has_model(job, "whisper") ? "proj_out" : NULL,
        .head_names = HEAD_NAMES,
        .has_kv_scales = job->has_kv_scales,
        .asks_to_expand = job->loading == LOADING_EXPANDED,
        .lets_float_experts_through = job->has_float_scheme,
    };
    TRY(list_modules(job, &model));
    if (has_tower(model.floats) && !has_tower(model.quantized)) model.float_tower = nib_tower_words;
    model.is_renamed = has_tower(model.floats) || has_model(job, "modernbert*") ||
                       !is_among(target_at(job, 0)->source.name, "model.layers.*");
    return nib_write_settings(job->convention, &model, set_object(config, "quantization_config"));
}
