// The same bits whoever runs the work: OpenMP, the caller's pool, many callers, a forked child,
// or a thread in an unusual floating-point mode.
#include "support/buffers.h"
#include "support/harness.h"
#include "support/pools.h"
#include "support/workload.h"

#include <fenv.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
enum { FLUSH_TO_ZERO = 0x8040, EXCEPTION_FLAGS = 0x3F };
static uint64_t float_mode(void) { return _mm_getcsr() & ~EXCEPTION_FLAGS; }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#else
enum { FLUSH_TO_ZERO = 1 << 24 };
static uint64_t float_mode(void) { return __builtin_aarch64_get_fpcr(); }
static void set_float_mode(uint64_t mode) { __builtin_aarch64_set_fpcr((unsigned)mode); }
#endif

enum { MOST_THREADS = 7, CALLERS = 4 };

// Large enough that the work is worth sharing.
static const struct shape SHAPE = {.tokens = 5, .outputs = 330, .inputs = 520, .experts = 3, 2};
static const struct variant KINDS[] = {{.format = "nvfp4"}, {"uint8-g64", NIB_F16, true}};

static uint64_t bits_on_one_thread(const struct workload *workload) {
    use_context((nib_context_options){.threads = 1});
    uint64_t bits = workload_bits(context, workload);
    assert_int_not_equal(bits, 0);
    return bits;
}

// ---- The caller's parallel-for ---------------------------------------------------------------

static void any_parallel_for_gives_the_same_bits(void **state) {
    nib_parallel_for *const loops[] = {in_order, in_reverse, on_new_threads};
    static const int THREADS[] = {2, MOST_THREADS, 3};
    for (size_t i = 0; i < COUNT(KINDS); i++) {
        struct workload workload = new_workload(KINDS[i], SHAPE);
        uint64_t right_bits = bits_on_one_thread(&workload);
        for (size_t j = 0; j < COUNT(loops); j++) {
            set_case("%s, loop %zu", KINDS[i].format, j);
            struct pool pool = {0};
            use_context((nib_context_options){
                .threads = THREADS[j], .parallel_for = loops[j], .pool = &pool});
            assert_int_equal(workload_bits(context, &workload), right_bits);
            assert_in_range(pool.most_tasks, 2, THREADS[j]);
            use_context((nib_context_options){0});
        }
    }
}

static void large_calls_use_the_pool(void **state) {
    static struct pool pool;
    use_context((nib_context_options){.threads = 2, .parallel_for = in_order, .pool = &pool});
    struct workload workload = new_workload(KINDS[0], SHAPE);
    for (int step = 0; step <= PACK; step++) {
        set_case("step %d", step);
        pool.calls = 0;
        OK(run_step(context, &workload, step));
        assert_int_not_equal(pool.calls, 0);
    }
}

// ---- Many callers ----------------------------------------------------------------------------

struct caller {
    nib_context *context;
    struct workload workload;
    uint64_t bits;
};

static void call(void *callers, int index) {
    struct caller *caller = (struct caller *)callers + index;
    caller->bits = workload_bits(caller->context, &caller->workload);
}

static void many_threads_share_a_weight(void **state) {
    struct workload shared = new_workload(KINDS[1], SHAPE);
    uint64_t right_bits = bits_on_one_thread(&shared);
    struct caller callers[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        callers[i] =
            (struct caller){.context = new_context((nib_context_options){.threads = 1 + i}),
                            .workload = with_own_outputs(&shared)};
    on_new_threads(NULL, CALLERS, call, callers);
    for (int i = 0; i < CALLERS; i++) nib_context_destroy(callers[i].context);
    for (int i = 0; i < CALLERS; i++) assert_int_equal(callers[i].bits, right_bits);
}

// ---- Fork ------------------------------------------------------------------------------------

static void a_forked_child_keeps_working(void **state) {
    struct workload workload = new_workload(KINDS[0], SHAPE);
    uint64_t right_bits = workload_bits(context, &workload); // starts OpenMP's threads
    assert_int_not_equal(right_bits, 0);
    for (int with_new_context = 0; with_new_context <= 1; with_new_context++) {
        set_case("with_new_context = %d", with_new_context);
        pid_t child = fork();
        if (child == 0) {
            alarm(120); // the fault in question is a hang
            if (with_new_context) context = new_context((nib_context_options){.threads = 3});
            _exit(workload_bits(context, &workload) != right_bits);
        }
        int status = -1;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(status, 0);
    }
    assert_int_equal(workload_bits(context, &workload), right_bits);
}

// ---- Floating-point modes --------------------------------------------------------------------

// Makes the first row subnormal, which is what flushing to zero would lose.
static void shrink_first_row(const nib_matrix *matrix) {
    float *values = matrix->data;
    for (int64_t i = 0; i < matrix->columns; i++) values[i] *= 1e-39F;
}

static struct workload workload_with_subnormals(struct variant variant, struct shape shape) {
    struct workload workload = new_workload(variant, shape);
    shrink_first_row(&workload.floats);
    shrink_first_row(&workload.logits);
    for (int operation = 0; operation < OPERATIONS; operation++) {
        shrink_first_row(&workload.products[operation].x);
        shrink_first_row(&workload.products[operation].layers[0].bias);
    }
    return workload;
}

static void assert_same_bits_in_mode(const struct workload *workload, uint64_t right_bits,
                                     int rounding, uint64_t flags) {
    uint64_t usual = float_mode();
    fesetround(rounding);
    set_float_mode(float_mode() | flags);
    uint64_t before = float_mode(), bits = workload_bits(context, workload), after = float_mode();
    fesetround(FE_TONEAREST);
    set_float_mode(usual);
    assert_int_equal(after, before);
    assert_int_equal(bits, right_bits);
}

static void the_float_mode_changes_no_bits(void **state) {
    struct shape small = {.tokens = 3, .outputs = 20, .inputs = 70, .experts = 2, .top_k = 2};
    for (size_t i = 0; variant_at(i).format; i++) {
        set_case("%s", variant_at(i).format);
        struct workload workload = workload_with_subnormals(variant_at(i), small);
        uint64_t right_bits = bits_on_one_thread(&workload);
        assert_same_bits_in_mode(&workload, right_bits, FE_TONEAREST, FLUSH_TO_ZERO);
        assert_same_bits_in_mode(&workload, right_bits, FE_UPWARD, 0);
        assert_same_bits_in_mode(&workload, right_bits, FE_TOWARDZERO, FLUSH_TO_ZERO);
        release_all();
    }
}

static void the_float_mode_of_a_pool_changes_no_bits(void **state) {
    static struct pool pool;
    struct workload workload = workload_with_subnormals(KINDS[0], SHAPE);
    uint64_t right_bits = bits_on_one_thread(&workload);
    use_context((nib_context_options){.threads = 3, .parallel_for = on_new_threads, .pool = &pool});
    assert_same_bits_in_mode(&workload, right_bits, FE_DOWNWARD, FLUSH_TO_ZERO);
}

// ---- The default thread count ----------------------------------------------------------------

static void affinity_sets_the_default_thread_count(void **state) {
    cpu_set_t allowed, one;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    use_context((nib_context_options){0});
    int usual = nib_threads(context); // a cgroup's quota may hold it below the affinity
    assert_in_range(usual, 1, CPU_COUNT(&allowed));

    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    use_context((nib_context_options){0});
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
    assert_int_equal(nib_threads(context), 1);

    OK(nib_set_threads(context, 5));
    assert_int_equal(nib_threads(context), 5);
    OK(nib_set_threads(context, 0));
    assert_int_equal(nib_threads(context), usual);
}

static void note_thread(void *threads, int index) { ((pid_t *)threads)[index] = gettid(); }

// Threads beyond the CPUs would only take turns, and waking them costs more than a small product.
static void no_more_threads_run_than_there_are_cpus(void **state) {
    enum { TASKS = 1024 };
    if (getenv("OMP_NUM_THREADS")) skip();
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    pid_t threads[TASKS] = {0};
    OK(nib_set_threads(context, TASKS));
    OK(nib_run_tasks(context, TASKS, note_thread, threads));
    int distinct = 0;
    for (int i = 0; i < TASKS; i++) {
        assert_int_not_equal(threads[i], 0);
        int first = 0;
        while (threads[first] != threads[i]) first++;
        distinct += first == i;
    }
    assert_in_range(distinct, 1, CPU_COUNT(&allowed));
}

// ---- A busy machine --------------------------------------------------------------------------

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void work_a_while(void *threads, int index) {
    note_thread(threads, index);
    for (double end = seconds(CLOCK_THREAD_CPUTIME_ID) + 2e-3;
         seconds(CLOCK_THREAD_CPUTIME_ID) < end;) {
    }
}

struct crowding {
    struct workload workload;
    int at_first, when_crowded, later;
    pid_t threads[2];
    uint64_t bits;
};

// This thread is new, so its team starts afresh, and inherits its one CPU.
static void crowd_one_cpu(void *argument, int unused) {
    struct crowding *seen = argument;
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    seen->at_first = nib_ready_threads(context);
    if (seen->at_first < 2 || sched_setaffinity(0, sizeof one, &one) != 0) return;
    for (int i = 0; i < 200 && (seen->when_crowded = nib_ready_threads(context)) == 2; i++)
        (void)nib_run_tasks(context, 2, work_a_while, seen->threads);
    (void)nib_run_tasks(context, 2, note_thread, seen->threads);
    seen->bits = workload_bits(context, &seen->workload);
    for (int i = 0; i < 1000 && (seen->later = nib_ready_threads(context)) < 2; i++) usleep(10000);
}

static void threads_that_wait_for_a_cpu_are_held_back_for_a_while(void **state) {
    struct crowding seen = {new_workload(KINDS[0], SHAPE)};
    uint64_t right_bits = bits_on_one_thread(&seen.workload);
    OK(nib_set_threads(context, 2));
    on_new_threads(NULL, 1, crowd_one_cpu, &seen);
    if (seen.at_first < 2 || getenv("OMP_PROC_BIND") || access("/proc/self/schedstat", R_OK))
        skip();
    assert_int_equal(seen.when_crowded, 1);
    assert_int_not_equal(seen.threads[0], seen.threads[1]); // a caller's tasks may be long
    assert_int_equal(seen.bits, right_bits);
    assert_int_equal(seen.later, 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(any_parallel_for_gives_the_same_bits),
        TEST(large_calls_use_the_pool),
        TEST(many_threads_share_a_weight),
        TEST(a_forked_child_keeps_working),
        TEST(the_float_mode_changes_no_bits),
        TEST(the_float_mode_of_a_pool_changes_no_bits),
        TEST(affinity_sets_the_default_thread_count),
        TEST(no_more_threads_run_than_there_are_cpus),
        TEST(threads_that_wait_for_a_cpu_are_held_back_for_a_while),
    };
    return RUN_ON_EVERY_TIER(tests);
}
