// Makes a stack of the experts that are stored one each.
#include "model/layer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DIGITS = 9 };

// Takes the index out of a name such as "mlp.experts.3.up_proj". Returns it, or -1.
static int64_t split_name(const char *name, char stack[NAME_ROOM]) {
    static const char EXPERTS[] = "experts.";
    for (const char *at = strstr(name, EXPERTS); at; at = strstr(at + 1, EXPERTS)) {
        const char *index = at + strlen(EXPERTS);
        size_t digits = strspn(index, "0123456789");
        if (!digits || digits > MOST_DIGITS || (digits > 1 && *index == '0') ||
            index[digits] != '.')
            continue;
        (void)snprintf(stack, NAME_ROOM, "%.*s%s", (int)(index - name), name, index + digits + 1);
        return strtol(index, NULL, 10);
    }
    return -1;
}

static bool is_stack(const struct layer *layer) {
    return !layer->quantized && !layer->public.tensors[NIB_CODES];
}

// Counts the layer into its stack's `experts`.
static nib_status count_member(const struct settings *settings, nib_layer *member) {
    char name[NAME_ROOM];
    layer_of(member)->index = member->experts ? -1 : split_name(member->name, name);
    if (layer_of(member)->index < 0) return NIB_OK;
    struct layer *stack = layer_of(nib_checkpoint_layer(settings->checkpoint, name));
    if (!stack) TRY(nib_add_layer(settings->checkpoint, name, &stack));
    if (!is_stack(stack)) return NIB_OK;
    member->stack = &stack->public;
    stack->public.experts++;
    stack->public.bytes += member->bytes;
    return NIB_OK;
}

static nib_status place_member(const struct settings *settings, const nib_layer *member) {
    nib_layer *stack = &layer_of(member->stack)->public;
    if (!stack->members)
        NEED(stack->members = (const nib_layer *const *)nib_pool_take(
                 settings->pool, (size_t)stack->experts, sizeof(nib_layer *)));
    int64_t index = layer_of(member)->index;
    if (index < stack->experts) ((const nib_layer **)stack->members)[index] = member;
    return NIB_OK;
}

static bool are_alike(const nib_layer *a, const nib_layer *b) {
    return strcmp(a->format, b->format) == 0 && a->rows == b->rows && a->columns == b->columns &&
           a->scale_dtype == b->scale_dtype && a->axes == b->axes &&
           !a->tensors[NIB_G_IDX] == !b->tensors[NIB_G_IDX];
}

static nib_status describe(const struct settings *settings, struct layer *stack) {
    nib_layer *public = &stack->public;
    for (int64_t expert = 0; expert < public->experts; expert++) {
        if (public->members[expert]) continue;
        public->members = NULL;
        return nib_fault(settings, stack, NIB_BAD_FILE, "expert %" PRId64 " is missing", expert);
    }
    const nib_layer *first = public->members[0];
    public->convention = first->convention;
    public->format = first->format;
    public->rows = first->rows;
    public->columns = first->columns;
    public->scale_dtype = first->scale_dtype;
    public->axes = first->axes;
    stack->quantized = layer_of(first)->quantized;
    stack->may_be_faulty = true;
    for (int64_t expert = 0; expert < public->experts; expert++) {
        const nib_layer *member = public->members[expert];
        if (member->fault)
            return nib_fault(settings, stack, layer_of(member)->status,
                             "expert %" PRId64 " cannot be read", expert);
        if (!are_alike(first, member))
            return nib_fault(settings, stack, NIB_UNSUPPORTED,
                             "expert %" PRId64 " (%" PRId64 " x %" PRId64
                             " of %s) is stored unlike expert 0 (%" PRId64 " x %" PRId64
                             " of %s); read them one at a time",
                             expert, member->rows, member->columns, member->format, first->rows,
                             first->columns, first->format);
    }
    return NIB_OK;
}

nib_status nib_stack_experts(const struct settings *settings) {
    const struct catalog *layers = &settings->checkpoint->layers;
    size_t stored = layers->count;
    for (size_t i = 0; i < stored; i++) TRY(count_member(settings, layers->items[i]));
    for (size_t i = 0; i < stored; i++) {
        const nib_layer *layer = layers->items[i];
        if (layer->stack) TRY(place_member(settings, layer));
    }
    for (size_t i = stored; i < layers->count; i++) TRY(describe(settings, layers->items[i]));
    return NIB_OK;
}
