// Opens a checkpoint: its files, then its configuration, then its layers.
#include "container/files.h"
#include "model/gguf.h"

#include <string.h>

static int by_name(const void *left, const void *right) {
    return strcmp(**(const char *const *const *)left, **(const char *const *const *)right);
}

static nib_status configure(struct settings *settings, bool lenient) {
    nib_status status = nib_read_settings(settings);
    if (status == NIB_OK || status == NIB_OUT_OF_MEMORY || !lenient) return status;
    NEED(settings->config->fault = nib_pool_copy(settings->pool, settings->context->message));
    return NIB_OK;
}

static nib_status find_safetensors_layers(struct settings *settings, bool lenient) {
    struct catalog *layers = &settings->checkpoint->layers;
    TRY(configure(settings, lenient));
    TRY(nib_gather_layers(settings));
    TRY(nib_fault_unclaimed(settings));
    for (size_t i = 0; i < layers->count; i++) TRY(nib_identify_layer(settings, layers->items[i]));
    TRY(nib_find_axes(settings));
    for (size_t i = 0; i < layers->count; i++) TRY(nib_check_bias(settings, layers->items[i]));
    return nib_stack_experts(settings);
}

static nib_status find_layers(struct settings *settings, bool lenient) {
    struct catalog *layers = &settings->checkpoint->layers;
    TRY(settings->checkpoint->gguf ? nib_find_gguf_layers(settings)
                                   : find_safetensors_layers(settings, lenient));
    nib_sort_catalog(layers, 0, by_name);
    nib_find_roles(settings->checkpoint);
    TRY(nib_find_fused_sets(settings->checkpoint));
    TRY(nib_tie_head(settings));

    for (size_t i = 0; !lenient && i < layers->count; i++) {
        const struct layer *layer = layers->items[i];
        if (layer->public.fault && !layer->may_be_faulty)
            return FAIL(settings->context, layer->status, "%s", layer->public.fault);
    }
    return NIB_OK;
}

static nib_status fill(nib_context *context, nib_checkpoint *checkpoint, const char *path,
                       bool lenient) {
    TRY(nib_read_files(context, checkpoint, path));
    nib_sort_catalog(&checkpoint->tensors, 0, by_name);
    struct settings settings = {context, checkpoint, &checkpoint->config,
                                .pool = &checkpoint->pool};
    nib_status status = find_layers(&settings, lenient);
    nib_close_settings(&settings);
    return status;
}

static nib_status open_checkpoint(nib_context *context, const char *path, bool lenient,
                                  nib_checkpoint **checkpoint) {
    if (checkpoint) *checkpoint = NULL;
    REQUIRE_CONTEXT(context);
    REQUIRE(context, checkpoint, "checkpoint is null");
    REQUIRE(context, path && path[0], "path is %s", path ? "empty" : "null");

    nib_checkpoint *opened = NULL;
    nib_status status = nib_create_checkpoint(context, &opened);
    if (status == NIB_OK) status = fill(context, opened, path, lenient);
    if (status == NIB_OK)
        *checkpoint = opened;
    else
        nib_checkpoint_close(opened);
    if (status != NIB_OUT_OF_MEMORY) return status;
    return FAIL_IN(context, path, status, "out of memory while opening it");
}

nib_status nib_checkpoint_open(nib_context *context, const char *path,
                               nib_checkpoint **checkpoint) {
    return open_checkpoint(context, path, false, checkpoint);
}

nib_status nib_checkpoint_survey(nib_context *context, const char *path,
                                 nib_checkpoint **checkpoint) {
    return open_checkpoint(context, path, true, checkpoint);
}
