// Every call gives the same bits on many threads, beside other callers, and after a fork.
// The `races` preset runs this under ThreadSanitizer.
#include "calls.h"
#include "length.h"
#include "support/pools.h"

#include <sys/wait.h>
#include <unistd.h>

enum { MOST_CALLS = 64, CALLERS = 4 };

// Large enough for every call, or in a quick run for most, to be worth sharing.
static int64_t side(void) { return is_long_run() ? 1152 : 256; }

static uint64_t right_bits[MOST_CALLS];

static struct caller caller_with_right_bits(void) {
    use_context((nib_context_options){.threads = 1});
    struct caller caller = new_caller(new_scene(side()));
    caller.context = context;
    for (size_t i = 0; call_at(i); i++) {
        right_bits[i] = call_bits(&caller, call_at(i));
        if (!right_bits[i]) fail_msg("%s: %s", call_at(i)->name, nib_last_error(context));
    }
    return caller;
}

// Begins with the call `first`, and counts those that go wrong.
static int wrong_calls(struct caller *caller, size_t first) {
    size_t count = 1;
    while (call_at(count)) count++;
    int wrong = 0;
    for (size_t turn = 0; turn < count; turn++) {
        size_t i = (first + turn) % count;
        if (call_bits(caller, call_at(i)) == right_bits[i]) continue;
        print_error("%s differs: %s\n", call_at(i)->name, nib_last_error(caller->context));
        wrong++;
    }
    return wrong;
}

static void one_caller_on_many_threads(struct caller caller) {
    struct pool pool = {0};
    caller.context =
        new_context((nib_context_options){.threads = 4, .parallel_for = on_new_threads, &pool});
    for (size_t i = 0; call_at(i); i++) {
        set_case("%s", call_at(i)->name);
        pool.calls = 0;
        assert_int_equal(call_bits(&caller, call_at(i)), right_bits[i]);
        if (is_long_run() && call_at(i)->files != OPENS) assert_int_not_equal(pool.calls, 0);
    }
    nib_context_destroy(caller.context);
}

struct crowd {
    struct caller callers[CALLERS];
    int wrong[CALLERS];
};

// Callers go in pairs, so that each call meets both itself and others.
static void call_in_crowd(void *argument, int index) {
    struct crowd *crowd = argument;
    crowd->wrong[index] = wrong_calls(&crowd->callers[index], (size_t)index / 2 * 16);
}

static void many_callers_at_once(const struct scene *scene) {
    set_case("many callers");
    struct crowd crowd;
    for (int i = 0; i < CALLERS; i++) {
        crowd.callers[i] = new_caller(scene);
        crowd.callers[i].context = new_context((nib_context_options){
            .threads = 1 + i % 3, .parallel_for = i == 1 ? on_new_threads : NULL});
    }
    on_new_threads(NULL, CALLERS, call_in_crowd, &crowd);
    for (int i = 0; i < CALLERS; i++) nib_context_destroy(crowd.callers[i].context);
    for (int i = 0; i < CALLERS; i++) assert_int_equal(crowd.wrong[i], 0);
}

static void a_child_after_use(struct caller caller) {
    set_case("a forked child");
    use_context((nib_context_options){.threads = 3});
    caller.context = context;
    assert_int_equal(call_bits(&caller, call_at(0)), right_bits[0]); // starts OpenMP's threads
    pid_t child = fork();
    if (child == 0) {
        alarm(600); // the fault in question is a hang
        _exit(wrong_calls(&caller, 0));
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void every_call_gives_the_same_bits(void **state) {
    struct caller caller = caller_with_right_bits();
    one_caller_on_many_threads(caller);
    many_callers_at_once(caller.scene);
    a_child_after_use(caller);
}

int main(void) {
    const struct CMUnitTest tests[] = {SCENE_TEST(every_call_gives_the_same_bits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
