#include "cpu/shuffle/permute.h"

#include "runtime/parallel.h"

#include <string.h>

enum { LEAST_BYTES = 256 << 10 }; // worth a thread

// Lines at an edge are too short to repay a call.
static inline void copy_bytes(uint8_t *to, const uint8_t *from, int64_t bytes) {
    for (; bytes >= 16; bytes -= 16, to += 16, from += 16) memcpy(to, from, 16);
    if (bytes & 8) memcpy(to, from, 8);
    if (bytes & 4) memcpy(to + (bytes & 8), from + (bytes & 8), 4);
    if (bytes & 2) memcpy(to + (bytes & 12), from + (bytes & 12), 2);
    if (bytes & 1) to[bytes - 1] = from[bytes - 1];
}

// Copies a line of `bits` bits on the side to or from its stage, which may have wider entries.
static inline void copy_line(uint8_t *restrict to, int to_bits, const uint8_t *restrict from,
                             int from_bits, int64_t bits) {
    int64_t bytes = bits >> 3;
    if (from_bits == to_bits) {
        copy_bytes(to, from, bytes);
        if (bits & 4) to[bytes] = from[bytes] & 15;
    } else if (from_bits < to_bits) {
        for (int64_t i = 0; i < bytes; i++) to[2 * i] = from[i] & 15, to[2 * i + 1] = from[i] >> 4;
    } else {
        for (int64_t i = 0; i < bytes; i++) to[i] = (uint8_t)(from[2 * i] | from[2 * i + 1] << 4);
    }
}

// One side of the block in hand.
struct cursor {
    const struct side *side;
    const struct footprint *footprint;
    struct place left; // from the block's corner to the side's far one
    int64_t offset, ahead;
};

static struct cursor begin_strip(const struct shuffle_plan *plan, const struct side *side,
                                 const struct footprint *footprint, int64_t strip) {
    int across = !plan->axis;
    int64_t offset = strip * footprint->strip_step;
    return (struct cursor){side, footprint,
                           moved(side->size, across, -strip * on_axis(plan->block, across)), offset,
                           offset + footprint->ahead};
}

static void advance(const struct shuffle_plan *plan, struct cursor *cursor) {
    cursor->left = moved(cursor->left, plan->axis, -on_axis(plan->block, plan->axis));
    cursor->offset += cursor->footprint->block_step;
    cursor->ahead += cursor->footprint->ahead_step;
}

// Whether a block may begin anywhere along the axis, and still begin a byte.
static bool slides(const struct side *side, int axis) {
    bool is_whole = side->bits >= 8 || (int)side->tiling.along != axis;
    return is_whole && !tile_bits(&side->tiling, axis) && !side->gate_rows;
}

// A last block that would be cut overlaps the one before instead, where both sides allow it.
static void step_back(const struct shuffle_plan *plan, struct cursor *from, struct cursor *to) {
    int axis = plan->axis;
    int64_t left = on_axis(to->left, axis), missing = on_axis(plan->block, axis) - left;
    if (missing <= 0 || left != on_axis(from->left, axis) ||
        left == on_axis(to->side->size, axis) || !slides(from->side, axis) ||
        !slides(to->side, axis))
        return;
    struct cursor *both[] = {from, to};
    for (int i = 0; i < 2; i++) {
        both[i]->left = moved(both[i]->left, axis, missing);
        both[i]->offset -= offset_of(both[i]->side, moved((struct place){0, 0}, axis, missing)) / 8;
    }
}

// The block where it lies, if it is whole and its entries need no widening; otherwise its stage.
static struct stream stream_at(const struct cursor *cursor, uint8_t *stage) {
    const struct footprint *footprint = cursor->footprint;
    const struct side *side = cursor->side;
    bool direct = cursor->left.row >= footprint->stage.size.row &&
                  cursor->left.column >= footprint->stage.size.column &&
                  side->bits == footprint->stage.bits;
    return (struct stream){direct ? side->data + cursor->offset : stage,
                           direct ? &footprint->direct : &footprint->staged,
                           side->data + cursor->ahead, footprint->lines,
                           footprint->lines_per_round};
}

static void copy_stage(const struct cursor *cursor, uint8_t *stage, bool is_to_stage) {
    const struct side side = *cursor->side, staged = cursor->footprint->stage;
    struct place part = {smaller(cursor->left.row, staged.size.row),
                         smaller(cursor->left.column, staged.size.column)};
    if (part.row <= 0 || part.column <= 0) return;
    int64_t bits = line_bits_in(&side, part), lines = lines_in(&side, part);
    uint8_t *first = side.data + cursor->offset;
    for (int64_t i = 0; i < lines; i++, stage += staged.line_bytes) {
        uint8_t *line = first + separated_row(side.gate_rows, i) * side.line_bytes;
        if (is_to_stage)
            copy_line(stage, staged.bits, line, side.bits, bits);
        else
            copy_line(line, side.bits, stage, staged.bits, bits);
    }
}

static int64_t strips_in(const struct shuffle_plan *plan, const struct permutation *permutation) {
    int across = !plan->axis;
    return divide_up(on_axis(permutation->to.size, across), on_axis(plan->block, across));
}

static void move_strip(const struct shuffle_plan *plan, const struct permutation *permutation,
                       int64_t strip) {
    _Alignas(CACHE_LINE) uint8_t input[MOST_BLOCK_BYTES], output[MOST_BLOCK_BYTES];
    struct cursor from = begin_strip(plan, &permutation->from, &plan->from, strip);
    struct cursor to = begin_strip(plan, &permutation->to, &plan->to, strip);
    for (; on_axis(to.left, plan->axis) > 0; advance(plan, &from), advance(plan, &to)) {
        step_back(plan, &from, &to);
        struct stream source = stream_at(&from, input), target = stream_at(&to, output);
        if (source.data == input) {
            memset(input, permutation->fill, (size_t)plan->from.stage.expert_bytes);
            copy_stage(&from, input, true);
        }
        plan->shuffle->run(&source, &target, plan->rounds);
        if (target.data == output) copy_stage(&to, output, false);
    }
}

void nib_run_shuffle(const struct shuffle_plan *plan, const struct permutation *permutation) {
    for (int64_t strip = 0; strip < strips_in(plan, permutation); strip++)
        move_strip(plan, permutation, strip);
}

struct job {
    const struct permutation *permutation;
    struct shuffle_plan plan;
    int64_t strips; // per expert
};

static void move_strips(const void *argument, int worker, nib_range strips) {
    (void)worker;
    const struct job *job = argument;
    struct permutation one;
    for (int64_t i = strips.begin; i < strips.end; i++) {
        if (i == strips.begin || i % job->strips == 0)
            one = expert_of(*job->permutation, i / job->strips);
        move_strip(&job->plan, &one, i % job->strips);
    }
}

nib_status nib_cpu_permute(nib_context *context, const struct permutation *permutation) {
    const struct side *to = &permutation->to;
    struct job job;
    job.permutation = permutation;
    nib_plan_shuffle(context->tier, permutation, &job.plan);
    job.strips = strips_in(&job.plan, permutation);
    int64_t bytes = permutation->experts * to->size.row * to->size.column * to->bits / 8;
    nib_run_ranges(context, bytes / LEAST_BYTES, permutation->experts * job.strips, move_strips,
                   &job);
    return NIB_OK;
}
