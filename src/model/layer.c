#include "model/layer.h"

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

nib_status nib_refuse_layer(const struct settings *settings, struct layer *layer) {
    nib_status status = nib_add_way_out(settings->context);
    return nib_fault(settings, layer, status, "%s", settings->context->message);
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
