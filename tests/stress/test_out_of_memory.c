// Every allocation of every call fails in turn, except within json-c's parser: alone, or with
// all that follow it. The call must give the right result, or say that memory ran out and leave
// everything as it was.
#include "calls.h"
#include "json_watch.h"
#include "length.h"
#include "process_heap.h"
#include "support/pools.h"

#include <malloc.h>
#include <stdio.h>
#include <string.h>

static int64_t runs, json_leaks;

struct outcome {
    nib_status status;
    uint64_t bits, folder;
    char message[512];
};

// A new context has no scratch, so the call must allocate that too.
static struct outcome run_failing(struct caller *caller, const struct call *call, int64_t first,
                                  enum failure kind) {
    nib_context_options options = {sizeof options, .threads = 2, .parallel_for = in_order};
    struct outcome outcome = {0};
    fail_allocations(first, kind);
    outcome.status = nib_context_create(&options, &caller->context);
    if (outcome.status == NIB_OK) outcome.status = make_call(caller, call);
    stop_failing();
    (void)snprintf(outcome.message, sizeof outcome.message, "%s", nib_last_error(caller->context));
    nib_context_destroy(caller->context);
    outcome.bits = caller->bits;
    outcome.folder = call->files == WRITES ? folder_bits(caller) : 0;
    return outcome;
}

struct trial {
    enum failure kind;
    bool replaces;   // the call finds an earlier output in its place
    int64_t skipped; // allocations that an earlier trial has covered
};

static void check_outcome(struct outcome outcome, struct outcome right, struct trial trial) {
    if (outcome.status == NIB_OK) {
        assert_int_equal(outcome.bits, right.bits);
        assert_int_equal(outcome.folder, right.folder);
        return;
    }
    if (outcome.status != NIB_OUT_OF_MEMORY || trial.kind == FALSE_ALARM ||
        !(strstr(outcome.message, "memory") || strstr(outcome.message, "allocate")))
        fail_msg("%s: %s", nib_status_name(outcome.status), outcome.message);
    assert_int_equal(outcome.folder, trial.replaces ? right.folder : 0);
}

// Returns how many allocations the call makes.
static int64_t fail_each_allocation(struct caller *caller, const struct call *call,
                                    struct trial trial) {
    set_case("%s, %s", call->name, caller->scene->quantized_model.folder);
    struct outcome right = run_failing(caller, call, INT64_MAX, ONCE);
    if (right.status == NIB_UNSUPPORTED && call->files == WRITES) return 0; // as some fixtures are
    if (right.status != NIB_OK) fail_msg("%s", right.message);
    struct holdings before = holdings();
    int64_t first = trial.skipped;
    do {
        set_case("%s, allocation %ld, kind %d, %s", call->name, ++first, trial.kind,
                 caller->scene->quantized_model.folder);
        if (call->files == WRITES && !trial.replaces) remove_tree(caller->output);
        int64_t blocks = live_blocks(), excuses = failures_in_json_trees();
        check_outcome(run_failing(caller, call, first, trial.kind), right, trial);
        if (failures_in_json_trees() == excuses) assert_int_equal(live_blocks(), blocks);
        json_leaks += live_blocks() != blocks;
        runs++;
    } while (failed_allocations());
    struct holdings after = holdings();
    assert_int_equal(after.descriptors, before.descriptors);
    assert_int_equal(after.mapped_files, before.mapped_files);
    remove_tree(caller->output);
    return first - 1;
}

static void fail_on_a_fixture(struct caller *caller) {
    int64_t opening = 0;
    const struct call *call = NULL;
    for (size_t i = 0; (call = call_at(i)); i++) {
        if (call->subject != QUANTIZED_MODEL) continue;
        int64_t count = fail_each_allocation(caller, call,
                                             (struct trial){.skipped = call->files ? opening : 0});
        if (call->files && !opening) opening = count;
    }
}

static void every_allocation_fails_in_turn(void **state) {
    struct scene *scene = new_scene(128);
    struct caller caller = new_caller(scene);
    const struct call *call = NULL;
    for (size_t i = 0; (call = call_at(i)); i++) {
        assert_true(fail_each_allocation(&caller, call, (struct trial){ONCE, true}) > 0);
        if (is_long_run() || !call->files || call->subject == FLOAT_MODEL)
            fail_each_allocation(&caller, call, (struct trial){FOR_GOOD});
        if (is_long_run() || call->files == OPENS)
            fail_each_allocation(&caller, call, (struct trial){FALSE_ALARM});
        if (is_long_run() && call->files == WRITES)
            fail_each_allocation(&caller, call, (struct trial){FOR_GOOD, true});
    }
    for (size_t i = 0; is_long_run() && use_fixture(scene, i); i++) fail_on_a_fixture(&caller);
    set_case("%ld runs, in %ld of which json-c leaked", runs, json_leaks);
}

int main(void) {
    mallopt(M_PERTURB, 0xA5); // so that using freed or unwritten memory changes the result
    const struct CMUnitTest tests[] = {SCENE_TEST(every_allocation_fails_in_turn)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
