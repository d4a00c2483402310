// A new checkpoint's layers, as the writers of settings see them.
#ifndef NIB_CONVENTIONS_DESCRIPTION_H
#define NIB_CONVENTIONS_DESCRIPTION_H

#include "conventions/activations.h"
#include "conventions/names.h"
#include "conventions/traits.h"
#include "runtime/blame.h"
#include "runtime/json.h"

enum { MOST_CONFIG_GROUPS = 64 };

// The layers that are quantized alike.
struct config_group {
    const char *format_name;
    nib_format format;
    enum activations activations;
    bool has_act_order;
    const char *first_layer; // for messages
};

struct module {
    const char *name;
    // Loaders rename the modules of many models, and add or drop a prefix to suit the class, but
    // leave the end of a name alone. This is the shortest ending that keeps the block's number and
    // a word, and that no module of another format has. NULL if even the whole name is shared.
    const char *short_name;
    const struct config_group *group; // NULL for floats
    const char *fused_into; // what vLLM calls the product that it is a part of, between bars
    int experts_length;     // of the "….experts" that begins a routed expert's name, or 0
    bool is_single_expert, is_embedding, is_head, is_in_tower;
};

struct description {
    nib_context *context;
    struct pool *pool;
    struct json files; // by name: those that a convention keeps beside config.json

    const struct traits *traits;
    struct module *quantized, *floats; // each list ends with zeros
    // The first is the routed experts', or else the first layer's.
    struct config_group groups[MOST_CONFIG_GROUPS];
    size_t group_count;

    bool has_quantized_head;
    bool is_renamed; // loaders may know the modules by other names than the tensors have
    // A head that is tied to the embeddings has no tensor, yet loaders must leave it alone too.
    const char *tied_head;   // its name, if that is not lm_head
    const char *head_names;  // of any model's head, between bars
    const char *float_tower; // the words in a tower's names, between bars, if all of it is floats
    bool has_kv_scales;

    // What transformers must be told, so that it can run the output.
    bool asks_to_expand, lets_float_experts_through;
};

// Gives the modules their short names, and has the convention describe them.
nib_status nib_write_settings(const char *convention, struct description *model,
                              struct json config);

// ---- For writers -----------------------------------------------------------------------------

// Adds an array with the names of the modules that loaders must leave as floats.
struct json nib_list_floats(const struct description *model, struct json object, const char *key);

// Whether a float module needs a name that outlasts renaming. One pattern serves a whole tower.
bool nib_needs_short_name(const struct description *model, const struct module *module);

// The short name, for loaders that look for it within their own names.
const char *nib_substring_for(const struct module *module);

// A regular expression in which `literal` matches only itself. NULL if a part is, or out of memory.
const char *nib_regex(struct pool *pool, const char *before, const char *literal,
                      const char *after);

#endif
