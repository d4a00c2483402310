// The layer table: how tensors are gathered into layers, and what each layer turns out to be.
#ifndef NIB_MODEL_LAYER_H
#define NIB_MODEL_LAYER_H

#include "container/checkpoint.h"
#include "conventions/settings.h"
#include "model/queries.h"

// How bitsandbytes has cut up a flattened weight, and then any nested scales.
struct flat_blocks {
    bool is_nf4;
    int64_t size, nested_size; // the second is 0 if the scales are floats
    float nested_offset;
};

struct layer {
    nib_layer public;
    nib_status status; // of its fault
    nib_dialect dialect;
    struct flat_blocks blocks;
    bool quantized, unpacked, zeros_borrow, scale_per_half;
    int64_t index;               // among the members of its stack
    const struct fusion *fusion; // or NULL
    const nib_layer *itself;     // the fused set of a layer that runs alone
    bool is_parameter;           // its tensors' names go on from its own without a dot
    bool may_be_faulty;          // a stack whose experts are sound, but unlike each other
    char format[FORMAT_BYTES];
};

static inline struct layer *layer_of(const nib_layer *layer) { return (struct layer *)layer; }

// Adds a layer that has only a name, which must be new.
nib_status nib_add_layer(nib_checkpoint *checkpoint, const char *name, struct layer **layer);

// Keeps the layer's first fault. It fails only when memory runs out.
__attribute__((format(printf, 4, 5))) nib_status nib_fault(const struct settings *settings,
                                                           struct layer *layer, nib_status status,
                                                           const char *format, ...);

// Gives a tensor to one of a layer's slots. It is a fault if that is full.
nib_status nib_claim(const struct settings *settings, struct layer *layer, nib_tensor *tensor,
                     const nib_tensor **slot);

// Makes a fault of the context's message, which says what is not supported, and adds the way out.
nib_status nib_refuse_layer(const struct settings *settings, struct layer *layer);

// Fills in the checkpoint's configuration and the settings. Close them whatever the result.
nib_status nib_read_settings(struct settings *settings);
void nib_close_settings(struct settings *settings);

// Takes the format and the shape from the one tensor that holds the weight.
void nib_identify_by_tensor(struct layer *layer);

// The steps of building the table, in order.
nib_status nib_gather_layers(const struct settings *settings);
nib_status nib_fault_unclaimed(const struct settings *settings);
nib_status nib_identify_layer(struct settings *settings, struct layer *layer);
nib_status nib_find_axes(const struct settings *settings);
nib_status nib_check_bias(const struct settings *settings, struct layer *layer);
nib_status nib_stack_experts(const struct settings *settings);
void nib_find_roles(const nib_checkpoint *checkpoint);
nib_status nib_find_fused_sets(nib_checkpoint *checkpoint); // of layers that are sorted by now
nib_status nib_tie_head(const struct settings *settings);

// The layer's tensors, for nib_import.
nib_stored nib_stored_of(const struct layer *layer);

#endif
