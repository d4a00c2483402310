#include "runtime/parallel.h"

#include "runtime/contention.h"
#include "runtime/numbers.h"
#include "runtime/system.h"

#include <stdatomic.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#if defined(__x86_64__)
#include <xmmintrin.h>
enum { IEEE_MODE = 0x1F80, MODE_BITS = 0xFFC0 }; // the rest of MXCSR only records exceptions
static uint64_t float_mode(void) { return _mm_getcsr() & MODE_BITS; }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { IEEE_MODE = 0 };
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "nibblas runs on x86-64 and 64-bit Arm"
#endif

struct call {
    nib_task *task;
    void *argument;
};

static void call_in_ieee_mode(void *argument, int worker) {
    const struct call *call = argument;
    uint64_t mode = float_mode();
    if (mode != IEEE_MODE) set_float_mode(IEEE_MODE);
    call->task(call->argument, worker);
    if (mode != IEEE_MODE) set_float_mode(mode);
}

#ifndef _OPENMP
static int omp_get_num_procs(void) { return 1; }
static int omp_get_max_threads(void) { return 1; }
#endif

// OpenMP counts this thread's. A host that has since pinned it to one has not lost the others.
int nib_count_processors(void) {
    static _Atomic int most;
    int count = omp_get_num_procs();
    if (count > most) most = count;
    return most;
}

// Threads that outnumber the CPUs sleep between calls, and waking them costs more than a small
// product. But libgomp ends the threads that a smaller team leaves out, so the team depends on no
// call's size, and may match the one that the rest of the process uses.
static int team_size(const nib_context *context) {
    if (context->threads <= context->processors) return context->threads;
    return (int)smaller(context->threads, larger(omp_get_max_threads(), context->processors));
}

int nib_workers_for(const nib_context *context, int64_t work, int64_t least_each) {
    enum { WAKING = 128 }; // the portions that starting a crowded team costs
    int64_t portions = work / least_each;
    bool crowded = !context->parallel_for && team_size(context) > context->processors;
    if (portions < (crowded ? WAKING : 2)) return 1;
    enum { WORKERS_TO_A_PORTION = 4 }; // once a team has been started, its other threads are free
    return (int)smaller(context->threads, WORKERS_TO_A_PORTION * smaller(portions, INT32_MAX));
}

// OpenMP keeps a team for each calling thread, whichever context that uses.
static _Thread_local struct contention contention;

int nib_free_threads(const nib_context *context) {
    if (context->parallel_for) return context->threads;
    return nib_unhindered_threads(&contention, team_size(context));
}

int nib_workers_now(const nib_context *context, int64_t portions) {
    enum { LONG_WORK = 8 << 10 }; // portions for each thread, beside which a stall is short
    int workers = nib_workers_for(context, portions, 1);
    if (!contention.most || portions >= (int64_t)LONG_WORK * context->threads) return workers;
    return (int)smaller(workers, nib_free_threads(context));
}

#ifdef _OPENMP
static int64_t delay_since_survey(void) {
    static _Thread_local int64_t last;
    int64_t before = last;
    last = larger(nib_system_delay(), before);
    return last - before;
}

static void run_on_team(const nib_context *context, int workers, struct call *call) {
    int team = nib_free_threads(context);
    if (workers > team) team = team_size(context);
    const struct contention before = contention;
    const bool surveys = nib_wants_survey(&before);
    _Atomic int64_t hindrance = 0;
    int64_t began = nib_system_time();
#pragma omp parallel num_threads(team)
    {
#pragma omp for schedule(static, 1) nowait
        for (int worker = 0; worker < workers; worker++) call_in_ieee_mode(call, worker);
        if (surveys) hindrance += nib_hindrance(&before, delay_since_survey());
    }
    nib_note_region(&contention, team, began, hindrance);
}
#endif

void nib_run_workers(const nib_context *context, int workers, nib_task *task, void *argument) {
    struct call call = {task, argument};
    if (workers > 1 && context->parallel_for) {
        context->parallel_for(context->pool, workers, call_in_ieee_mode, &call);
        return;
    }
#ifdef _OPENMP
    // libgomp hangs in a forked child, waiting for its parent's threads.
    if (workers > 1 && context->openmp_process == nib_system_process()) {
        run_on_team(context, workers, &call);
        return;
    }
#endif
    for (int worker = 0; worker < workers; worker++) call_in_ieee_mode(&call, worker);
}

// What is left of one worker's share. Each has a cache line to itself.
struct share {
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    int64_t end;
};

struct shares {
    range_task *task;
    const void *argument;
    int count;
    struct share *of;
};

// Claims shrink as a share runs out, so that workers finish together.
static int64_t claim_of(int64_t left) {
    return left < 2 * RANGE_GRAIN ? divide_up(left, 2) : round_up(left / 4, RANGE_GRAIN);
}

static void work_through(const struct shares *shares, struct share *share, int worker) {
    int64_t begin = atomic_load_explicit(&share->next, memory_order_relaxed);
    while (begin < share->end) {
        int64_t left = share->end - begin;
        int64_t count = shares->count == 1 ? left : claim_of(left);
        if (!atomic_compare_exchange_weak_explicit(&share->next, &begin, begin + count,
                                                   memory_order_relaxed, memory_order_relaxed))
            continue;
        shares->task(shares->argument, worker, (nib_range){begin, begin + count});
        begin += count;
    }
}

static void work_then_help(void *argument, int worker) {
    enum { MOST_VISITED = 8 }; // looking at every share would cost more than it evens out
    const struct shares *shares = argument;
    for (int i = 0; i < smaller(shares->count, MOST_VISITED); i++)
        work_through(shares, &shares->of[(worker + i) % shares->count], worker);
}

void nib_run_shares(const nib_context *context, int workers, const int64_t *ends, range_task *task,
                    const void *argument) {
    struct share of[workers];
    for (int i = 0; i < workers; i++) {
        atomic_init(&of[i].next, i ? ends[i - 1] : 0);
        of[i].end = ends[i];
    }
    nib_run_workers(context, workers, work_then_help,
                    &(struct shares){task, argument, workers, of});
}

void nib_run_ranges(const nib_context *context, int64_t portions, int64_t count, range_task *task,
                    const void *argument) {
    int workers = (int)larger(smaller(nib_workers_now(context, portions), count), 1);
    int64_t ends[workers];
    for (int i = 0; i < workers; i++)
        ends[i] = count / workers * (i + 1) + smaller(i + 1, count % workers);
    nib_run_shares(context, workers, ends, task, argument);
}
