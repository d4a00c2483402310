// Calls that are repeated leave the process no larger.
#include "calls.h"
#include "length.h"
#include "process_heap.h"

#include <malloc.h>

static size_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

// The slower a call, the less often it comes.
static int64_t period_of(const struct call *call, size_t index) {
    if (call->files == WRITES) return 500;
    return call->subject != ARRAYS ? 50 : index == 0 ? 1 : 20;
}

static int64_t make_rounds(struct caller *caller, int64_t least_calls) {
    int64_t calls = 0;
    for (int64_t round = 0; calls < least_calls; round++)
        for (size_t i = 0; call_at(i); i++) {
            if (round % period_of(call_at(i), i)) continue;
            OK(make_call(caller, call_at(i)));
            calls++;
        }
    return calls;
}

static void nothing_grows(void **state) {
    enum { CACHED_BYTES = 256 << 10 }; // malloc counts the freed blocks that it keeps at hand
    struct caller caller = new_caller(new_scene(128));
    caller.context = context;
    make_rounds(&caller, 100);
    struct holdings before = holdings();
    size_t bytes = heap_bytes();
    int64_t calls = make_rounds(&caller, is_long_run() ? 1000000 : 2000);
    struct holdings after = holdings();
    set_case("%ld calls took the heap from %zu to %zu bytes", calls, bytes, heap_bytes());
    assert_int_equal(after.blocks, before.blocks);
    assert_int_equal(after.descriptors, before.descriptors);
    assert_int_equal(after.mapped_files, before.mapped_files);
    assert_in_range(heap_bytes(), 0, bytes + CACHED_BYTES);
}

int main(void) {
    const struct CMUnitTest tests[] = {SCENE_TEST(nothing_grows)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
