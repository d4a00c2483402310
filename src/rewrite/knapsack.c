// From the smallest options, it takes the steps that save the most loss for each byte: first along
// each item's convex hull, which is the best choice up to the first step that does not fit, and
// then any that fit in what is left. That is close only while steps are small, so the largest
// items, such as a head and an embedding, are instead tried in all their options.
#include "rewrite/knapsack.h"

#include "runtime/context.h"

#include <math.h>
#include <stdlib.h>

enum { LARGE_ITEMS = 2 };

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

static void climb(struct item *items, size_t count, int64_t room, struct step *steps) {
    for (size_t i = 0; i < count; i++) items[i].chosen = smallest_of(&items[i]);
    room -= nib_chosen_bytes(items, count);
    for (int on_hull = 1; on_hull >= 0; on_hull--)
        for (size_t i = 0, listed = list_steps(items, count, on_hull, steps); i < listed; i++) {
            struct item *item = &items[steps[i].item];
            int64_t bytes = item->bytes[steps[i].to] - item->bytes[item->chosen];
            if (bytes > room || gain_of(item, item->chosen, steps[i].to) == 0) continue;
            item->chosen = steps[i].to;
            room -= bytes;
        }
}

struct search {
    struct item *items, *trial; // the best so far; and a copy, with the largest first
    size_t count;
    int64_t room;
    struct step *steps;
    double least_loss;
};

static void keep_if_best(struct search *search) {
    const struct item *trial = search->trial;
    double loss = 0;
    for (size_t i = 0; i < search->count; i++) loss += trial[i].losses[trial[i].chosen];
    if (loss >= search->least_loss || nib_chosen_bytes(trial, search->count) > search->room) return;
    search->least_loss = loss;
    for (size_t i = 0; i < search->count; i++)
        search->items[trial[i].index].chosen = trial[i].chosen;
}

static void try_options(struct search *search, size_t fixed) {
    struct item *item = &search->trial[fixed];
    if (fixed == LARGE_ITEMS || fixed == search->count) {
        climb(item, search->count - fixed, search->room - nib_chosen_bytes(search->trial, fixed),
              search->steps);
        keep_if_best(search);
        return;
    }
    for (item->chosen = 0; item->chosen < item->options; item->chosen++)
        try_options(search, fixed + 1);
}

static int largest_first(const void *left, const void *right) {
    const struct item *a = left, *b = right;
    int64_t one = a->bytes[a->chosen], other = b->bytes[b->chosen];
    if (one != other) return one > other ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

nib_status nib_fill_knapsack(struct pool *pool, struct item *items, size_t count, int64_t room) {
    struct search search = {items, .count = count, .room = room, .least_loss = INFINITY};
    NEED(search.trial = nib_pool_take(pool, count + 1, sizeof *items));
    size_t options = 0;
    for (size_t i = 0; i < count; i++) {
        items[i].index = i;
        items[i].chosen = smallest_of(&items[i]);
        search.trial[i] = items[i];
        options += items[i].options;
    }
    if (nib_chosen_bytes(items, count) > room) return NIB_OK;
    NEED(search.steps = nib_pool_take(pool, options + 1, sizeof *search.steps));
    qsort(search.trial, count, sizeof *items, largest_first);
    try_options(&search, 0);
    return NIB_OK;
}
