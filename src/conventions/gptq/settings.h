// What AWQ's settings share with GPTQ's.
#ifndef NIB_CONVENTIONS_GPTQ_SETTINGS_H
#define NIB_CONVENTIONS_GPTQ_SETTINGS_H

#include "conventions/description.h"
#include "conventions/settings.h"

struct grid {
    int64_t bits, group;
    bool symmetric, act_order;
    nib_dialect dialect;
};

typedef nib_status grid_namer(struct settings *settings, const struct grid *grid,
                              struct scheme *scheme);

// Reads the usual grid, on top of `defaults`, and those that `dynamic` gives to some layers.
nib_status nib_read_grids(struct settings *settings, json_object *object, struct grid defaults,
                          grid_namer *name);

method_reader nib_read_gptq;

// Sets "bits" and "group_size".
void nib_write_grid(struct json object, const nib_format *format);

#endif
