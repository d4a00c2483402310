// Chooses experts, with one warp to a token.
#include "cuda/common/gpu.h"

constexpr int MOST_ROUTED_EXPERTS = 8192; // their keys, and their groups', are in shared memory

struct route_job {
    nib_matrix logits;
    nib_routing routing;
    nib_route_options options;
};

// Among keys, NaN marks a candidate that is out of the running. So a real NaN ranks last instead.
INLINE float key_for(float value) { return is_nan(value) ? -INFINITY : value; }

struct candidate {
    float key;
    int32_t index;
};

// Ties go to the lower index.
INLINE candidate better(candidate a, candidate b) {
    return b.key > a.key || (b.key == a.key && b.index < a.index) ? b : a;
}

// Each lane reads and strikes out only the keys that are its own.
INLINE int take_best(float *keys, int count) {
    candidate best = {-INFINITY, INT32_MAX};
    for (int i = lane_index(); i < count; i += WARP) best = better(best, {keys[i], i});
    best = reduce_warp(best, [](candidate a, candidate b) { return better(a, b); });
    if (best.index % WARP == lane_index()) keys[best.index] = not_a_number();
    return best.index;
}

// A group scores its best key, or with a correction bias the sum of its best two.
INLINE float group_key(const float *keys, int size, bool two) {
    float first = -INFINITY, second = -INFINITY;
    for (int e = 0; e < size; e++) {
        second = at_least(second, at_most(keys[e], first));
        first = at_least(first, keys[e]);
    }
    return two && size > 1 ? key_for(first + second) : first;
}

INLINE void strike_out_groups(const nib_route_options &options, float *keys, int experts) {
    int groups = (int)options.groups, size = experts / groups;
    float *group_keys = keys + experts;
    sync_warp();
    for (int g = lane_index(); g < groups; g += WARP)
        group_keys[g] = group_key(keys + g * size, size, options.correction_bias != nullptr);
    for (int i = 0; i < options.top_groups; i++) take_best(group_keys, groups);
    sync_warp();
    for (int e = lane_index(); e < experts; e += WARP)
        if (!is_nan(group_keys[e / size])) keys[e] = not_a_number();
}

static KERNEL(WARP, 1) route_token(PARAMETER route_job job) {
    const nib_route_options &options = job.options;
    int experts = (int)job.logits.columns, top_k = (int)job.routing.top_k, lane = lane_index();
    int64_t token = block_index().x;
    const uint8_t *logits = matrix_at(&job.logits, token, 0);
    float *keys = (float *)shared_memory(), largest = -INFINITY;
    for (int e = lane; e < experts; e += WARP) {
        keys[e] = key_for(load_float(logits, job.logits.dtype, e));
        largest = at_least(largest, keys[e]);
    }
    largest = reduce_warp(largest, [](float a, float b) { return at_least(a, b); });
    auto score = [&](int expert) {
        return score_of(options.scoring, load_float(logits, job.logits.dtype, expert), largest);
    };
    auto add = [](double a, double b) { return a + b; };
    double total = 0;
    for (int e = lane; e < experts; e += WARP) total += score(e);
    total = reduce_warp(total, add);
    bool has_nan = is_nan((float)total);
    float divisor = options.scoring == NIB_SCORING_SOFTMAX || has_nan ? (float)total : 1;

    // Without a bias the logits choose, since scores can round distinct logits together.
    for (int e = lane; options.correction_bias && e < experts; e += WARP)
        keys[e] = key_for(score(e) / divisor + options.correction_bias[e]);
    if (options.top_groups < options.groups) strike_out_groups(options, keys, experts);

    // A lane keeps every 32nd slot.
    int32_t *ids = job.routing.ids + token * top_k;
    for (int slot = 0; slot < top_k; slot++) {
        int best = take_best(keys, experts);
        if (slot % WARP == lane) ids[slot] = best;
    }
    if (!options.unnormalized && !has_nan) {
        total = 0;
        for (int slot = lane; slot < top_k; slot += WARP) total += score(ids[slot]);
        total = reduce_warp(total, add);
        divisor = total > 0 ? (float)total : 1;
    }
    for (int slot = lane; slot < top_k; slot += WARP)
        job.routing.weights[token * top_k + slot] =
            score(ids[slot]) / divisor * options.scaling_factor;
}

nib_status nib_cuda_route(nib_context *context, const nib_matrix *logits,
                          const nib_routing *routing, const nib_route_options *options) {
    if (logits->columns > MOST_ROUTED_EXPERTS || logits->rows > INT32_MAX)
        return FAIL(context, NIB_UNSUPPORTED,
                    "logits is [%lld, %lld]; the limits on a GPU are %d tokens and %d experts",
                    (long long)logits->rows, (long long)logits->columns, INT32_MAX,
                    MOST_ROUTED_EXPERTS);
    int shared_bytes = (int)((logits->columns + options->groups) * sizeof(float));
    queue work = open_queue(context);
    launch(work, route_token, threads_for(logits->rows * WARP, WARP, shared_bytes),
           route_job{*logits, *routing, *options});
    return close_queue(work);
}
