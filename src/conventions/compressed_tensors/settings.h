// What ModelOpt's settings borrow from those of compressed-tensors.
#ifndef NIB_CONVENTIONS_COMPRESSED_TENSORS_SETTINGS_H
#define NIB_CONVENTIONS_COMPRESSED_TENSORS_SETTINGS_H

#include "conventions/description.h"

// Adds a member to "config_groups". Without a `pattern` for its layers, it lists them.
struct json nib_write_config_group(const struct description *model, struct json groups,
                                   size_t index, const char *pattern);

void nib_write_kv_cache_scheme(const struct description *model, struct json config);

#endif
