// Prefetches a run of each of some rows, in the order of memory, a few lines at a time. Kernels
// that cross many rows at once then leave memory nothing to do but stream.
#ifndef NIB_CPU_LOOKAHEAD_H
#define NIB_CPU_LOOKAHEAD_H

#include "runtime/context.h"

struct lookahead {
    const uint8_t *row;
    int64_t row_bytes, run_bytes, done_bytes;
};

static inline void look_ahead(struct lookahead *ahead, int64_t bytes) {
    for (; bytes > 0; bytes -= CACHE_LINE) {
        __builtin_prefetch(ahead->row + ahead->done_bytes, 0, 2);
        ahead->done_bytes += CACHE_LINE;
        if (ahead->done_bytes >= ahead->run_bytes)
            ahead->done_bytes = 0, ahead->row += ahead->row_bytes;
    }
}

#endif
