// Finds codes that no layer has claimed. Left as plain tensors, they would be copied or loaded as
// if they were values, so each becomes a layer with a fault.
#include "model/layer.h"
#include "runtime/numbers.h"

enum { NEIGHBOURS = 16 }; // on each side, in the order of names

// Models have integer tensors of their own, for masks and for looking things up.
static const char LOOKUPS[] = "*bias *mask* *_ids *2eid *idx *index *bucket*";
static const char CODES[] = "*packed* *qweight* *qdata *quantized* *codes *trellis W_q";
static const char SCALES[] = "*scale* *absmax* *codebook* *lookup_table";

static bool has_scales_beside(const struct catalog *tensors, size_t index) {
    const char *name = ((const nib_tensor *)tensors->items[index])->name;
    size_t module = (size_t)parent_length(name), end = index + 1 + NEIGHBOURS;
    for (size_t i = index > NEIGHBOURS ? index - NEIGHBOURS : 0; i < end && i < tensors->count;
         i++) {
        const nib_tensor *other = tensors->items[i];
        if (i != index && strncmp(other->name, name, module) == 0 &&
            !(other->layer && layer_of(other->layer)->quantized) &&
            is_among(other->name + module, SCALES))
            return true;
    }
    return false;
}

static bool holds_codes(const nib_checkpoint *checkpoint, size_t index) {
    const nib_tensor *tensor = checkpoint->tensors.items[index];
    const char *own = last_part(tensor->name, '.');
    if (tensor->layer || !tensor->elements || !strchr("IU", tensor->dtype[0]) ||
        strlen(tensor->name) > MOST_NAME_BYTES)
        return false;
    if (is_among(own, CODES)) return true;
    if (tensor->rank < 2 || tensor->bits > 32 || is_among(own, LOOKUPS)) return false;
    bool is_quantized = !same(checkpoint->config.convention, "float");
    return (is_quantized && !same(tensor->dtype, "I32")) ||
           has_scales_beside(&checkpoint->tensors, index);
}

nib_status nib_fault_unclaimed(const struct settings *settings) {
    nib_checkpoint *checkpoint = settings->checkpoint;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        if (!holds_codes(checkpoint, i)) continue;
        nib_tensor *tensor = checkpoint->tensors.items[i];
        struct layer *layer = layer_of(nib_checkpoint_layer(checkpoint, tensor->name));
        if (!layer) {
            TRY(nib_add_layer(checkpoint, tensor->name, &layer));
            layer->quantized = true;
            layer->public.tensors[NIB_CODES] = tensor;
            layer->public.bytes = tensor->bytes;
        }
        tensor->layer = &layer->public;
        (void)FAIL(settings->context, NIB_UNSUPPORTED,
                   "this %s tensor holds codes in a form that nibblas does not know",
                   tensor->dtype);
        TRY(nib_refuse_layer(settings, layer));
    }
    return NIB_OK;
}
