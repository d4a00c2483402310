// Simulates many cores on one, for cores.py. It is linked into a copy of the back end, and stands
// in for libgomp there and in ggml.
//
// Each of a team's threads is a fiber with a clock, which advances by the CPU time of what it runs.
// The fiber that is furthest behind claims work next, as it would on a core of its own. Starting a
// team and meeting at a barrier are free, and so is memory's bandwidth.
#include "runtime/parallel.h"

#include <time.h>
#include <ucontext.h>

#define EXPORTED __attribute__((visibility("default")))

enum { CORES = 64, STACK_BYTES = 1 << 20, RECORDS = 1 << 18 };

static struct fiber {
    ucontext_t context;
    int64_t time;
    enum { RUNNING, WAITING, DONE } state;
} fibers[CORES], *current;

static ucontext_t scheduler;
static int team = 1;
static void (*body)(void *);
static void *body_argument;

static int64_t elapsed;       // on the simulated machine
static int64_t events, meets; // in this run, so far
static bool simulates, takes_turns = true;

// ---- Recording -------------------------------------------------------------------------------

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*): these are the linker's names for --wrap
int __real_clock_gettime(clockid_t clock, struct timespec *time);

static int64_t now_on(clockid_t clock) {
    struct timespec now;
    (void)__real_clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

// The CPU's clock leaves out other processes, and the wall's is quicker to read.
static int64_t cpu_start, wall_start;

static void start_watch(void) {
    cpu_start = now_on(CLOCK_THREAD_CPUTIME_ID);
    wall_start = now_on(CLOCK_MONOTONIC);
}

static int64_t read_watch(void) {
    int64_t wall = now_on(CLOCK_MONOTONIC) - wall_start;
    return smaller(wall, now_on(CLOCK_THREAD_CPUTIME_ID) - cpu_start);
}

static struct record {
    uint64_t key;
    int64_t least;
} records[RECORDS];

// An interrupt in any one task would hold up all the cores. So a run is repeated, and each piece
// of it, which the arguments and `events` name, counts for the least that it has ever taken.
static int64_t time_of(int64_t first, int64_t second) {
    int64_t taken = read_watch();
    const uint64_t odd = 0x9E3779B97F4A7C15;
    uint64_t key = (((uint64_t)events * odd + (uint64_t)first) * odd + (uint64_t)second) * odd;
    struct record *record = &records[(key >> 32) % RECORDS];
    if (record->key != key || taken < record->least) *record = (struct record){key, taken};
    return record->least;
}

static void end_serial_piece(void) {
    elapsed += time_of(-1, -1);
    events++;
}

// Begins a run, and returns how often the threads met in the last. With `in_turn`, the clock
// counts the work of all the cores.
EXPORTED int64_t cores_begin(bool in_turn, bool forgets) {
    for (size_t i = 0; forgets && i < RECORDS; i++) records[i].key = 0;
    int64_t count = meets;
    simulates = true;
    takes_turns = in_turn;
    events = meets = 0;
    return count;
}

// The back end times its steps with this.
int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    (void)clock;
    end_serial_piece();
    *time = (struct timespec){elapsed / 1000000000, elapsed % 1000000000};
    start_watch();
    return 0;
}

int64_t __wrap_nib_system_delay(void) { return 0; }
int64_t __wrap_nib_system_time(void) { return 0; }

// ---- The team --------------------------------------------------------------------------------

static void yield(int state, int64_t first, int64_t second) {
    int64_t taken = time_of(first, second);
    current->time += taken;
    current->state = state;
    if (takes_turns) elapsed += taken;
    (void)swapcontext(&current->context, &scheduler);
    start_watch();
}

static void run_body(void) {
    start_watch();
    body(body_argument);
    yield(DONE, -1, current - fibers);
}

static struct fiber *furthest_behind(void) {
    struct fiber *found = NULL;
    for (struct fiber *fiber = fibers; fiber < fibers + team; fiber++)
        if (fiber->state == RUNNING && (!found || fiber->time < found->time)) found = fiber;
    return found;
}

static void run_to_barrier(void) {
    for (int i = 0; i < team; i++) fibers[i].time = 0, fibers[i].state = RUNNING;
    while ((current = furthest_behind())) (void)swapcontext(&scheduler, &current->context);
    int64_t longest = 0;
    for (int i = 0; i < team; i++) longest = larger(longest, fibers[i].time);
    if (!takes_turns) elapsed += longest;
    events++, meets++;
}

EXPORTED void GOMP_parallel(void (*function)(void *), void *argument, unsigned threads,
                            unsigned flags) {
    static char stacks[CORES][STACK_BYTES];
    (void)flags;
    end_serial_piece();
    team = (int)smaller(larger(threads, 1), CORES);
    body = function, body_argument = argument;
    for (int i = 0; i < team; i++) {
        (void)getcontext(&fibers[i].context);
        fibers[i].context.uc_stack = (stack_t){.ss_sp = stacks[i], .ss_size = STACK_BYTES};
        makecontext(&fibers[i].context, run_body, 0);
    }
    do run_to_barrier();
    while (fibers->state != DONE);
    team = 1;
    start_watch();
}

EXPORTED void GOMP_barrier(void) {
    if (current) yield(WAITING, -1, current - fibers);
}

EXPORTED int omp_get_thread_num(void) { return current ? (int)(current - fibers) : 0; }
EXPORTED int omp_get_num_threads(void) { return team; }
EXPORTED int omp_get_num_procs(void) { return CORES; }
EXPORTED bool GOMP_single_start(void) { return omp_get_thread_num() == 0; }

// ---- Ranges, after each of which another fiber may be the next to claim one --------------------

struct ranges {
    range_task *task;
    const void *argument;
};

// All use one worker's scratch, which then stays in cache as each core's own would.
static void run_range(const void *argument, int worker, nib_range range) {
    const struct ranges *ranges = argument;
    ranges->task(ranges->argument, simulates ? 0 : worker, range);
    if (current) yield(RUNNING, range.begin, range.end);
}

// NOLINTBEGIN(readability-redundant-parentheses): typeof needs them
__typeof__(nib_run_shares) __real_nib_run_shares;
__typeof__(nib_run_ranges) __real_nib_run_ranges;
// NOLINTEND(readability-redundant-parentheses)

void __wrap_nib_run_shares(const nib_context *context, int workers, const int64_t *ends,
                           range_task *task, const void *argument) {
    __real_nib_run_shares(context, workers, ends, run_range, &(struct ranges){task, argument});
}

void __wrap_nib_run_ranges(const nib_context *context, int64_t portions, int64_t count,
                           range_task *task, const void *argument) {
    __real_nib_run_ranges(context, portions, count, run_range, &(struct ranges){task, argument});
}
// NOLINTEND(*-reserved-identifier,cert-dcl*)
