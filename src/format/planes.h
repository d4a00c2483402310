// The size and place of each plane, from its format alone.
#ifndef NIB_FORMAT_PLANES_H
#define NIB_FORMAT_PLANES_H

#include "format/format.h"

// Each plane of an allocation begins at a multiple of this.
enum { PLANE_ALIGNMENT = 64 };

// The name of its field in nib_quantized.
const char *nib_plane_name(nib_plane_role role);

// Given a view's format and shape, fills in the rest of it, but for the planes' pointers and
// strides. Returns false if its size overflows.
bool nib_measure_view(struct view *view);

// Points the planes that a view has into `memory`, and clears the others. The codes come first.
void nib_place_planes(const struct view *view, uint8_t *memory, nib_quantized *quantized);

#endif
