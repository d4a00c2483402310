#include "model/layer.h"

#include <stdarg.h>
#include <string.h>

nib_status nib_add_layer(nib_checkpoint *checkpoint, const char *name, struct layer **layer) {
    struct pool *pool = &checkpoint->pool;
    struct layer *made = *layer = nib_pool_take(pool, 1, sizeof *made);
    NEED(made);
    NEED(name = nib_pool_copy(pool, name));
    made->public = (nib_layer){.name = name, .convention = "float", .format = made->format};
    return nib_add_to_catalog(pool, &checkpoint->layers, name, made);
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
    layer->public.fault = nib_pool_copy(settings->pool, context->message);
    return layer->public.fault ? NIB_OK : NIB_OUT_OF_MEMORY;
}

nib_status nib_claim(const struct settings *settings, struct layer *layer, nib_tensor *tensor,
                     const nib_tensor **slot) {
    tensor->layer = &layer->public;
    if (*slot)
        return nib_fault(settings, layer, NIB_BAD_FILE, "it has both " QUOTED " and " QUOTED,
                         (*slot)->name, tensor->name);
    *slot = tensor;
    return NIB_OK;
}

nib_status nib_refuse_layer(const struct settings *settings, struct layer *layer) {
    nib_status status = nib_add_way_out(settings->context);
    return nib_fault(settings, layer, status, "%s", settings->context->message);
}

bool nib_is_weight(const nib_tensor *tensor) {
    const nib_layer *layer = tensor->layer;
    for (int role = 0; layer && role < NIB_ROLES; role++)
        if (layer->tensors[role] == tensor) return true;
    return layer && (layer->tables[NIB_CODES] == tensor || layer->tables[NIB_SCALES] == tensor);
}

const nib_layer *nib_sibling(const nib_checkpoint *checkpoint, const nib_layer *layer,
                             const char *name) {
    char whole[NAME_ROOM];
    (void)snprintf(whole, sizeof whole, "%.*s%s", parent_length(layer->name), layer->name, name);
    return stored_layer(checkpoint, whole);
}
