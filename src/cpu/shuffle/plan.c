// Finds the shuffle, the block and the offsets that turn one tiling into another.
#include "cpu/shuffle/permute.h"

// Beside an index bit, a position may hold a bit within an entry, or whatever a slot began with.
enum { WITHIN_ENTRY = 2 * AXIS_BITS, SLOT = WITHIN_ENTRY + POSITION_BITS, FREE = -1 };

enum {
    LEAST_BLOCK_BYTES = 2 << 10,
    LEAST_BLOCKS = 16, // along an axis, for a ragged one not to matter
    LEAST_PREFETCHED_BYTES = 256 << 10,
    PREFETCH_BYTES = 8 << 10,
    PAGE_BYTES = 4 << 10,
};

// The index bits that a shuffle's slots hold as it loads and as it stores.
struct slots {
    int loaded[MOST_SLOTS], stored[MOST_SLOTS];
};

static uint64_t flag(int bit) { return (uint64_t)1 << bit; }

// Gives the set of what the positions in a side's vector hold.
static uint64_t list_positions(const struct tiling *tiling, int bits, int held[POSITION_BITS]) {
    int within = __builtin_ctz((unsigned)bits / 4);
    int next = (int)tiling->along * AXIS_BITS + tile_bits(tiling, tiling->along);
    uint64_t set = 0;
    for (int i = 0; i < POSITION_BITS; i++) {
        held[i] = i < within                   ? WITHIN_ENTRY + i
                  : i - within < tiling->count ? tiling->order[i - within]
                                               : next++;
        set |= flag(held[i]);
    }
    return set;
}

// Follows the bits through the steps. A slot that ends where it is not needed is left FREE.
static bool fits(const struct shuffle *shuffle, const struct permutation *permutation, int bits,
                 struct slots *slots) {
    int held[POSITION_BITS], wanted[POSITION_BITS];
    uint64_t inside = list_positions(&permutation->from.tiling, bits, held);
    list_positions(&permutation->to.tiling, bits, wanted);
    for (int i = 0; i < MOST_SLOTS; i++) slots->loaded[i] = FREE, slots->stored[i] = SLOT + i;
    for (const char *step = shuffle->steps; *step; step += STEP_LETTERS) {
        int level = step_level(step), top = level ? POSITION_BITS - 1 : 0, leaving = held[top];
        for (int i = top; i > level; i--) held[i] = held[i - 1];
        held[level] = slots->stored[step_slot(step)];
        slots->stored[step_slot(step)] = leaving;
    }
    for (int i = 0; i < POSITION_BITS; i++) {
        if (held[i] >= SLOT && !(inside & flag(wanted[i])))
            slots->loaded[held[i] - SLOT] = wanted[i];
        else if (held[i] != wanted[i])
            return false;
    }
    return true;
}

static struct place step_of(int bit) {
    return moved((struct place){0, 0}, bit / AXIS_BITS, (int64_t)1 << bit % AXIS_BITS);
}

static struct place holding(struct place block, int bit) {
    if (bit >= WITHIN_ENTRY) return block;
    struct place step = step_of(bit);
    return (struct place){larger(block.row, 2 * step.row), larger(block.column, 2 * step.column)};
}

static struct place least_block(struct place block, const struct side *side, int bits) {
    int held[POSITION_BITS];
    list_positions(&side->tiling, bits, held);
    for (int i = 0; i < POSITION_BITS; i++) block = holding(block, held[i]);
    for (int i = 0; i < side->tiling.count; i++) block = holding(block, side->tiling.order[i]);
    return side->gate_rows ? holding(block, R4) : block;
}

static int64_t bytes_in(struct place block, int bits) {
    return block.row * block.column * bits / 8;
}

// Doubles the block, unless that would leave much more to the slow path at the edges.
static bool grow(struct place *block, int axis, int bits, struct place size) {
    int64_t length = on_axis(*block, axis), whole = on_axis(size, axis);
    if (2 * bytes_in(*block, bits) > MOST_BLOCK_BYTES || 2 * length > whole) return false;
    if (whole % (2 * length) >= length && whole < 2 * length * LEAST_BLOCKS) return false;
    *block = moved(*block, axis, length);
    return true;
}

// A block covers whole cache lines where it can, and is large enough to repay finding it.
static struct place choose_block(const struct permutation *permutation, int bits, int least_bytes) {
    const struct side *sides[] = {&permutation->from, &permutation->to};
    struct place block = {1, 1}, size = {smaller(sides[0]->size.row, sides[1]->size.row),
                                         smaller(sides[0]->size.column, sides[1]->size.column)};
    int along = sides[1]->tiling.along;
    for (int i = 0; i < 2; i++) block = least_block(block, sides[i], bits);
    for (int i = 0; i < 2; i++) {
        // Lines a page apart evict each other, which costs a write the more.
        int64_t wanted = i && sides[i]->line_bytes % PAGE_BYTES == 0 ? 2 * CACHE_LINE : CACHE_LINE;
        while (line_bits_in(sides[i], block) < 8 * wanted &&
               grow(&block, sides[i]->tiling.along, bits, size)) {
        }
    }
    while (bytes_in(block, bits) < LEAST_BLOCK_BYTES &&
           (grow(&block, along, bits, size) || grow(&block, !along, bits, size))) {
    }
    while (bytes_in(block, bits) < least_bytes) {
        int axis = size.row / block.row > size.column / block.column ? ROWS : COLUMNS;
        block = moved(block, axis, on_axis(block, axis));
    }
    return block;
}

// Strips follow the lines of both sides if they can, and otherwise the plain side's.
static int choose_axis(const struct permutation *permutation, struct place block) {
    const struct side *from = &permutation->from, *to = &permutation->to;
    bool is_tall = smaller(from->size.row, to->size.row) > block.row;
    return is_tall && from->tiling.along == ROWS && to->tiling.along == ROWS ? ROWS : COLUMNS;
}

// Lists the block's bits that are not taken, with those that move least on the side first.
static int list_others(struct place block, uint64_t taken, const struct side *side, int *others) {
    int count = 0;
    for (int bit = 0; bit < 2 * AXIS_BITS; bit++) {
        struct place step = step_of(bit);
        if (taken & flag(bit) || step.row >= block.row || step.column >= block.column) continue;
        int at = count++;
        for (; at && offset_of(side, step_of(others[at - 1])) > offset_of(side, step); at--)
            others[at] = others[at - 1];
        others[at] = bit;
    }
    return count;
}

// The offset of each combination of these bits.
static void combine(const struct side *side, const int *bits, int count, int64_t *offsets) {
    offsets[0] = 0;
    for (int i = 0; i < count; i++) {
        int64_t stride = offset_of(side, step_of(bits[i])) / 8;
        for (int j = 0; j < 1 << i; j++) offsets[(1 << i) + j] = offsets[j] + stride;
    }
}

// A block touches too many lines for the hardware to follow. Where a strip is one piece of memory
// (two, with gate rows), the next is fetched in order; elsewhere, a later block is.
static void plan_prefetches(const struct shuffle_plan *plan, const struct side *side,
                            struct footprint *footprint) {
    int64_t runs = lines_in(side, plan->block), bytes = line_bits_in(side, plan->block) / 8;
    int64_t stride = side->line_bytes;
    bool follows_lines = (int)side->tiling.along == plan->axis;
    footprint->ahead_step = footprint->block_step;
    footprint->ahead = larger(PREFETCH_BYTES / (runs * bytes), 1) * footprint->block_step;
    if (follows_lines && runs > 1 && line_bits_in(side, side->size) / 7 >= side->line_bytes) {
        int64_t pieces = side->gate_rows ? 2 : 1;
        footprint->ahead_step = bytes *= runs / pieces;
        footprint->ahead = footprint->strip_step;
        stride *= side->gate_rows;
        runs = pieces;
    } else if (!follows_lines) {
        bytes += CACHE_LINE - 16; // a run need not begin a cache line
    }
    int count = 0;
    for (int64_t run = 0; run < runs; run++)
        for (int64_t at = 0; at < bytes; at += CACHE_LINE)
            footprint->lines[count++] = run * stride + at;
    footprint->lines_per_round = (int)divide_up(count, plan->rounds);
    while (count % plan->rounds) footprint->lines[count++] = 0;
}

static int64_t block_step(const struct side *side, struct place block, int axis) {
    return offset_of(side, moved((struct place){0, 0}, axis, on_axis(block, axis))) / 8;
}

void nib_plan_shuffle(const struct tier *tier, const struct permutation *permutation,
                      struct shuffle_plan *plan) {
    int bits = (int)larger(permutation->from.bits, permutation->to.bits);
    struct slots slots;
    plan->shuffle = tier->shuffle->shuffles; // which has one for every pair that the library joins
    while (!fits(plan->shuffle, permutation, bits, &slots)) plan->shuffle++;
    int count = plan->shuffle->slots, parts = tier->lanes / 4;
    plan->block = choose_block(permutation, bits, (16 * parts) << count);
    plan->axis = choose_axis(permutation, plan->block);

    int held[POSITION_BITS], others[2 * AXIS_BITS] = {0}, *outer = others;
    uint64_t taken = list_positions(&permutation->from.tiling, bits, held) |
                     list_positions(&permutation->to.tiling, bits, held);
    // The side with more lines has each finished at once, since they may not all stay in cache.
    const struct side *from = &permutation->from, *to = &permutation->to;
    bool from_leads = lines_in(from, plan->block) > lines_in(to, plan->block);
    int outer_count = list_others(plan->block, taken, from_leads ? from : to, others);
    for (int i = 0; i < count; i++)
        if (slots.loaded[i] == FREE) slots.loaded[i] = *outer++, outer_count--;
    for (int i = 0; i < count; i++)
        if (slots.stored[i] >= SLOT) slots.stored[i] = slots.loaded[slots.stored[i] - SLOT];
    plan->rounds = (1 << outer_count) / parts;

    for (int is_to = 0; is_to < 2; is_to++) {
        const struct side *side = is_to ? to : from;
        const int *inner = is_to ? slots.stored : slots.loaded;
        struct footprint *footprint = is_to ? &plan->to : &plan->from;
        footprint->stage = compact_side(side->tiling, bits, plan->block, NULL);
        footprint->block_step = block_step(side, plan->block, plan->axis);
        footprint->strip_step = block_step(side, plan->block, !plan->axis);
        footprint->lines_per_round = 0;
        footprint->ahead = footprint->ahead_step = 0;
        if (permutation->experts * bytes_in(side->size, bits) >= LEAST_PREFETCHED_BYTES)
            plan_prefetches(plan, side, footprint);
        combine(side, inner, count, footprint->direct.vectors);
        combine(side, outer, outer_count, footprint->direct.rounds);
        combine(&footprint->stage, inner, count, footprint->staged.vectors);
        combine(&footprint->stage, outer, outer_count, footprint->staged.rounds);
    }
}
