#include "checkpoint/layer.h"

#include "runtime/numbers.h"

#include <stdarg.h>
#include <string.h>

nib_status nib_add_layer(nib_context *context, nib_checkpoint *checkpoint, const char *name,
                         struct layer **layer) {
    struct layer *made = nib_store_named(context, checkpoint, sizeof *made, name);
    if (!made) return NIB_OUT_OF_MEMORY;
    *made = (struct layer){.public = {.name = (const char *)(made + 1),
                                      .convention = "float",
                                      .format = made->format}};
    *layer = made;
    return nib_store_append(context, checkpoint, &checkpoint->layers, made->public.name, made);
}

nib_status nib_fault(const struct settings *settings, struct layer *layer, nib_status status,
                     const char *format, ...) {
    if (layer->public.fault) return NIB_OK;
    char reason[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);

    nib_context *context = settings->context;
    nib_blame(context, layer->public.name, "%s", reason);
    layer->status = status;
    layer->public.fault = nib_store_named(context, settings->checkpoint, 0, context->message);
    return layer->public.fault ? NIB_OK : NIB_OUT_OF_MEMORY;
}

size_t nib_checkpoint_layer_count(const nib_checkpoint *checkpoint) {
    return checkpoint ? checkpoint->layers.count : 0;
}

const nib_layer *nib_checkpoint_layer_at(const nib_checkpoint *checkpoint, size_t index) {
    return index < nib_checkpoint_layer_count(checkpoint) ? checkpoint->layers.items[index] : NULL;
}

const nib_layer *nib_checkpoint_layer(const nib_checkpoint *checkpoint, const char *name) {
    return checkpoint && name ? nib_look_up(checkpoint->layers.by_name, name) : NULL;
}

const nib_layer *nib_sibling(const nib_checkpoint *checkpoint, const nib_layer *layer,
                             const char *name) {
    char whole[NAME_ROOM];
    (void)snprintf(whole, sizeof whole, "%.*s%s", parent_length(layer->name), layer->name, name);
    return nib_checkpoint_layer(checkpoint, whole);
}

void nib_tensor_release(const nib_tensor *tensor) {
    if (tensor) nib_release_pages(tensor->data, (size_t)tensor->bytes);
}

void nib_layer_release(const nib_layer *layer) {
    if (!layer) return;
    for (int role = 0; role < NIB_ROLES; role++) nib_tensor_release(layer->tensors[role]);
    for (int64_t expert = 0; layer->members && expert < layer->experts; expert++)
        nib_layer_release(layer->members[expert]);
}

// Releases the share of a tensor that lies between two fractions of `whole`.
static void release_share(const nib_tensor *tensor, int64_t begin, int64_t end, int64_t whole) {
    int64_t each = tensor->bytes / whole;
    nib_release_pages((const char *)tensor->data + begin * each, (size_t)((end - begin) * each));
}

void nib_release_part(const nib_layer *layer, const nib_part *part, bool ends_expert) {
    int64_t expert = layer->members ? 0 : part->experts.begin;
    if (layer->members) layer = layer->members[part->experts.begin];
    int64_t experts = larger(layer->experts, 1), first = expert * layer->rows;
    if (!ends_expert && layer->axes != NIB_AXES_TRANSPOSED && !has_outputs_last(layer->convention))
        release_share(layer->tensors[NIB_CODES], first + part->rows.begin, first + part->rows.end,
                      experts * layer->rows);
    for (int role = 0; ends_expert && role < NIB_ROLES; role++)
        if (layer->tensors[role]) release_share(layer->tensors[role], expert, expert + 1, experts);
}
