// From the smallest options, it takes the steps that save the most loss for each byte: first along
// each item's convex hull, which is the best choice up to the first step that does not fit, and
// then any that fit in what is left.
#include "rewrite/knapsack.h"

#include "runtime/context.h"

#include <stdlib.h>

struct step {
    size_t item, from, to;
    double gain; // for each byte
};

int64_t nib_chosen_bytes(const struct item *items, size_t count) {
    int64_t bytes = 0;
    for (size_t i = 0; i < count; i++) bytes += items[i].bytes[items[i].chosen];
    return bytes;
}

static size_t smallest_of(const struct item *item) {
    size_t best = 0;
    for (size_t i = 1; i < item->options; i++)
        if (item->bytes[i] != item->bytes[best] ? item->bytes[i] < item->bytes[best]
                                                : item->losses[i] < item->losses[best])
            best = i;
    return best;
}

// Zero unless the other option is both larger and better.
static double gain_of(const struct item *item, size_t from, size_t to) {
    int64_t bytes = item->bytes[to] - item->bytes[from];
    double saved = item->losses[from] - item->losses[to];
    return bytes > 0 && saved > 0 ? saved / (double)bytes : 0;
}

static int best_first(const void *left, const void *right) {
    const struct step *a = left, *b = right;
    if (a->gain != b->gain) return a->gain > b->gain ? -1 : 1;
    if (a->item != b->item) return a->item < b->item ? -1 : 1;
    return (a->to > b->to) - (a->to < b->to);
}

// From what is chosen now. `steps` has room for all the options.
static size_t list_steps(const struct item *items, size_t count, bool on_hull, struct step *steps) {
    size_t listed = 0;
    for (size_t i = 0; i < count; i++)
        for (size_t from = items[i].chosen;;) {
            struct step best = {0};
            for (size_t to = 0; to < items[i].options; to++) {
                struct step step = {i, from, to, gain_of(&items[i], from, to)};
                if (!on_hull && step.gain > 0) steps[listed++] = step;
                if (step.gain > best.gain) best = step;
            }
            if (!on_hull || best.gain == 0) break;
            steps[listed++] = best;
            from = best.to;
        }
    qsort(steps, listed, sizeof *steps, best_first);
    return listed;
}

// Gives the sum of the losses. `*missed` is the first step that did not fit, if its gain was 0.
static double climb(struct item *items, size_t count, int64_t room, struct step *steps,
                    struct step *missed) {
    room -= nib_chosen_bytes(items, count);
    for (int on_hull = 1; on_hull >= 0; on_hull--)
        for (size_t i = 0, listed = list_steps(items, count, on_hull, steps); i < listed; i++) {
            struct item *item = &items[steps[i].item];
            int64_t bytes = item->bytes[steps[i].to] - item->bytes[item->chosen];
            if (gain_of(item, item->chosen, steps[i].to) == 0) continue;
            if (bytes <= room) {
                item->chosen = steps[i].to;
                room -= bytes;
            } else if (missed->gain == 0) {
                *missed = steps[i];
            }
        }
    double loss = 0;
    for (size_t i = 0; i < count; i++) loss += items[i].losses[items[i].chosen];
    return loss;
}

nib_status nib_fill_knapsack(struct pool *pool, struct item *items, size_t count, int64_t room) {
    size_t options = 0;
    for (size_t i = 0; i < count; i++) {
        items[i].chosen = smallest_of(&items[i]);
        options += items[i].options;
    }
    struct step *steps = nib_pool_take(pool, options + 1, sizeof *steps), missed = {0};
    struct item *other = nib_pool_take(pool, count + 1, sizeof *other);
    NEED(steps && other);
    for (size_t i = 0; i < count; i++) other[i] = items[i];
    double loss = climb(items, count, room, steps, &missed);
    if (missed.gain == 0) return NIB_OK;

    // That step may be a large one, such as the head's, and worth the room of many small ones.
    other[missed.item].chosen = missed.to;
    if (nib_chosen_bytes(other, count) <= room && climb(other, count, room, steps, &missed) < loss)
        for (size_t i = 0; i < count; i++) items[i] = other[i];
    return NIB_OK;
}
