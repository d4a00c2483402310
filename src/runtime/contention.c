#include "runtime/contention.h"

#include "runtime/numbers.h"
#include "runtime/system.h"

enum {
    MILLISECOND = 1000 * 1000,
    SLOW_REGION = MILLISECOND,        // no stall is much shorter than a time slice
    SURVEY_PERIOD = 16 * MILLISECOND, // of slow regions: enough for a few slices
    LONGEST_HOLD = 2000 * MILLISECOND,
    // Each try of the whole team that fails multiplies the hold. So a burst of other work costs
    // little more than its own length, and lasting work costs a 32nd of the time.
    PATIENCE_STEP = 4,
    MOST_PATIENCE = 32,
};

static void hold(struct contention *state, int64_t length) {
    state->since = nib_system_time();
    state->until = state->since + length;
    state->delay = nib_system_delay();
}

// While even the calling thread waits for a CPU, none is idle, and a try would only stall.
static void end_hold(struct contention *state) {
    if (4 * (nib_system_delay() - state->delay) > nib_system_time() - state->since)
        hold(state, state->until - state->since);
    else
        *state = (struct contention){.patience = state->patience, .is_stale = true};
}

int nib_unhindered_threads(struct contention *state, int team) {
    if (state->most && nib_system_time() >= state->until) end_hold(state);
    return state->most ? (int)smaller(state->most, team) : team;
}

bool nib_wants_survey(const struct contention *state) {
    return state->is_stale || state->slow >= SURVEY_PERIOD;
}

// A thread that shares a CPU with one other waits half of the time.
int64_t nib_hindrance(const struct contention *state, int64_t delay) {
    return state->is_stale ? 0 : WHOLE_THREAD * smaller(2 * delay, state->busy) / state->busy;
}

void nib_note_region(struct contention *state, int team, int64_t began, int64_t hindrance) {
    int64_t taken = nib_system_time() - began;
    if (!nib_wants_survey(state)) {
        state->busy += taken;
        state->slow += taken < SLOW_REGION ? 0 : taken;
        return;
    }
    int64_t hindered = (hindrance + WHOLE_THREAD / 2) / WHOLE_THREAD;
    if (hindered) {
        state->most = (int)larger(team - hindered, 1);
        state->patience = smaller(larger(state->patience * PATIENCE_STEP, 2), MOST_PATIENCE);
        hold(state, smaller(state->patience * (state->slow + taken), LONGEST_HOLD));
    } else if (!state->most && !state->is_stale) {
        state->patience /= PATIENCE_STEP;
    }
    state->is_stale = false;
    state->busy = state->slow = 0;
}
