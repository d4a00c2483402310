// Checks a nib_quantized, and resolves it into a view.
#ifndef NIB_OPS_VIEW_H
#define NIB_OPS_VIEW_H

#include "ops/checks.h"
#include "runtime/arena.h"

// How much of a nib_quantized a call goes on to use. Each depth includes those before it.
enum view_depth {
    VIEW_SHAPE,    // the format and the sizes
    VIEW_GROUPS,   // the values of g_idx
    VIEW_PLANES,   // the pointers and strides
    VIEW_CONTENTS, // the values of zero points, sub-scales and minimums
};

nib_status nib_check_view(nib_context *context, const nib_quantized *given, enum view_depth depth,
                          struct view *view);

// As VIEW_PLANES, for a view whose g_idx is still to be written.
nib_status nib_check_unwritten_view(nib_context *context, const nib_quantized *given,
                                    struct view *view);

// A region for each plane, by its role, and then one for g_idx.
enum { G_IDX_REGION = NIB_PLANE_ROLES, VIEW_REGIONS };

void nib_view_regions(const struct view *view, struct region regions[VIEW_REGIONS]);

#endif
