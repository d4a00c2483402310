// Routes tokens: scores the router's logits, and chooses each token's experts.
#include "cpu/cpu.h"
#include "runtime/parallel.h"

#include <math.h>

enum { LEAST_LOGITS = 2048, ARRAYS = 4 };

struct job {
    const struct tier *tier;
    const nib_matrix *logits;
    const nib_routing *routing;
    const nib_route_options *options;
    uint8_t *scratch; // ARRAYS arrays of `room` for each worker
    int64_t room;
};

static int64_t scratch_stride(int64_t room) { return worker_stride(ARRAYS * room * 4); }

// The best candidates so far, best first. Ties go to the one offered first.
struct ranking {
    const float *keys;
    int32_t *best;
    int64_t count, room;
};

static void offer(struct ranking *ranking, int32_t candidate) {
    int64_t at = ranking->count;
    for (; at > 0 && ranking->keys[candidate] > ranking->keys[ranking->best[at - 1]]; at--)
        if (at < ranking->room) ranking->best[at] = ranking->best[at - 1];
    if (at < ranking->room) ranking->best[at] = candidate;
    ranking->count = smaller(ranking->count + 1, ranking->room);
}

// A group scores its best key, or with a correction bias the sum of its best two.
static float group_score(const float *keys, int64_t size, bool two) {
    int32_t best[2] = {0};
    struct ranking ranking = {keys, best, 0, 2};
    for (int32_t e = 0; e < size; e++) offer(&ranking, e);
    return two && size > 1 ? keys[best[0]] + keys[best[1]] : keys[best[0]];
}

static void choose_experts(const struct job *job, struct ranking *experts, float *group_scores,
                           int32_t *best_groups) {
    const nib_route_options *options = job->options;
    int64_t size = job->logits->columns / options->groups;
    struct ranking groups = {group_scores, best_groups, 0, options->top_groups};
    bool all = options->top_groups == options->groups;
    for (int32_t g = 0; g < options->groups && !all; g++) {
        group_scores[g] = group_score(experts->keys + g * size, size, options->correction_bias);
        offer(&groups, g);
    }
    for (int32_t g = 0; g < options->groups; g++) {
        bool kept = all;
        for (int64_t i = 0; i < groups.count; i++) kept |= best_groups[i] == g;
        for (int64_t e = g * size; kept && e < (g + 1) * size; e++) offer(experts, (int32_t)e);
    }
}

static void route_token(const struct job *job, int64_t token, float *scratch) {
    const nib_route_options *options = job->options;
    int64_t experts = job->logits->columns, top_k = job->routing->top_k;
    float *keys = scratch, *scores = keys + job->room, *group_scores = scores + job->room;
    job->tier->quantize->convert(keys, NIB_F32, matrix_at(job->logits, token, 0),
                                 job->logits->dtype, experts);
    job->tier->score(options->scoring, keys, scores, experts);
    double total = 0;
    for (int64_t e = 0; e < experts; e++) total += scores[e];
    float divisor = options->scoring == NIB_SCORING_SOFTMAX || isnan(total) ? (float)total : 1;

    // Without a bias the logits choose, since scores can round distinct logits together.
    for (int64_t e = 0; options->correction_bias && e < experts; e++)
        keys[e] = scores[e] / divisor + options->correction_bias[e];
    int32_t *ids = job->routing->ids + token * top_k;
    choose_experts(job, &(struct ranking){keys, ids, 0, top_k}, group_scores,
                   (int32_t *)(group_scores + job->room));

    if (!options->unnormalized && !isnan(total)) {
        total = 0;
        for (int64_t slot = 0; slot < top_k; slot++) total += scores[ids[slot]];
        divisor = total > 0 ? (float)total : 1;
    }
    for (int64_t slot = 0; slot < top_k; slot++)
        job->routing->weights[token * top_k + slot] =
            scores[ids[slot]] / divisor * options->scaling_factor;
}

static void route_tokens(const void *argument, int worker, nib_range tokens) {
    const struct job *job = argument;
    for (int64_t token = tokens.begin; token < tokens.end; token++)
        route_token(job, token, (float *)(job->scratch + worker * scratch_stride(job->room)));
}

nib_status nib_cpu_route(nib_context *context, const nib_matrix *logits, const nib_routing *routing,
                         const nib_route_options *options) {
    int64_t count = logits->rows * logits->columns;
    int workers = nib_workers_for(context, count, LEAST_LOGITS);
    int64_t room = round_up(logits->columns, UNIT);
    TRY(nib_reserve_scratch(context, (size_t)(workers * scratch_stride(room))));
    struct job job = {context->tier, logits, routing, options, context->scratch, room};
    nib_run_ranges(context, count / LEAST_LOGITS, logits->rows, route_tokens, &job);
    return NIB_OK;
}
