// Moves runs of ggml's blocks to and from a row of each plane.
#ifndef NIB_LAYOUTS_GGML_BLOCKS_H
#define NIB_LAYOUTS_GGML_BLOCKS_H

#include <nibblas/ggml.h>

// `planes` is by role.
typedef void block_mover(uint8_t *blocks, uint8_t *const planes[NIB_PLANE_ROLES], int64_t count);

struct block_movers {
    block_mover *to_planes, *to_blocks;
};

// For a type that has a format.
struct block_movers nib_ggml_movers(int type);

#endif
