// The checks that hold on every card.
#include "samples.h"

namespace {

enum { GLOBAL_WORDS = 1024, SHARED_BYTES = 1024 };
constexpr launch_shape USUAL = {{2, 1, 1}, 2 * WARP, SHARED_BYTES};

void no_sync() {}

template <void (*between)(), int distance, void (*after)()> void exchange(uint32_t *) {
    shared()[thread_index()] = 1;
    between();
    read(shared() + (thread_index() ^ distance));
    after();
    shared()[thread_index()] = 2;
}

template <bool commits, int pending, void (*sync)()> void pipeline(uint32_t *global) {
    copy_async(shared_memory() + 16 * thread_index(), global, 16);
    if (commits) commit_copies();
    wait_for_copies(pending);
    sync();
    load_matrices(shared_memory() + 16 * (thread_index() ^ WARP));
}

// The block that arrives second reads what the first wrote.
template <bool fences, words4 (*load)(const words4 *)> void hand_over(uint32_t *global) {
    if (thread_index() != 0) return;
    global[4 + 4 * block_index().x] = 1;
    if (fences) arrives_last(global + 1, 2);
    if (atomic_add(reinterpret_cast<int32_t *>(global), 1) == 0)
        load(as_words4(global) + 2 - block_index().x);
}

words4 load_plainly(const words4 *global) { return {{read(global->word)}}; }

template <uint32_t x, uint32_t y, int threads, int shared_bytes> void shaped(uint32_t *global) {
    launch(idle, {{x, y, 1}, threads, shared_bytes}, global);
}

template <int allowed, int used> void opt_in(uint32_t *global) {
    select_card();
    nib_device_allow_shared(reinterpret_cast<const void *>(idle), allowed);
    shaped<1, 1, WARP, used>(global);
}

constexpr sample SAMPLES[] = {
    {"an exchange", nullptr, exchange<sync_block, WARP, sync_block>},
    {"an exchange in a warp", nullptr, exchange<sync_warp, 1, sync_warp>},
    {"no barrier after writing", "race", exchange<no_sync, WARP, sync_block>},
    {"no barrier after reading", "race", exchange<sync_block, WARP, no_sync>},
    {"no barrier in a warp", "race", exchange<no_sync, 1, sync_warp>},
    {"a warp's barrier for a block's", "race", exchange<sync_warp, WARP, sync_block>},
    {"two writers", "race", [](uint32_t *) { shared()[0] = 1; }},

    {"a pipeline", nullptr, pipeline<true, 0, sync_block>},
    {"a short wait", "before the wait", pipeline<true, 1, sync_block>},
    {"no commit", "before the wait", pipeline<false, 0, sync_block>},
    {"no barrier after the wait", "race", pipeline<true, 0, no_sync>},

    {"a hand-over", nullptr, hand_over<true, load_coherent>},
    {"no fence", "without a fence", hand_over<false, load_coherent>},
    {"a cached load", "another block", hand_over<true, load_plainly>},
    {"a read-only load", "read-only", hand_over<true, load_streaming>},

    {"a misaligned load", "aligned", [](uint32_t *g) { load_streaming(as_words4(g + 2)); }},
    {"a misaligned plain load", "misaligned", [](uint32_t *g) { read(as_words4(g + 2)->word); }},
    {"a misaligned source", "aligned", [](uint32_t *g) { copy_async(shared_memory(), g + 1, 16); }},
    {"a misaligned target", "aligned", [](uint32_t *g) { copy_async(shared_memory() + 8, g, 16); }},
    {"a misaligned row", "aligned", [](uint32_t *) { load_matrices(shared_memory() + 8); }},

    {"a store past the end", "use-after-poison", [](uint32_t *g) { g[GLOBAL_WORDS] = 1; }},
    {"a load before the start", "outside", [](uint32_t *g) { load_streaming(as_words4(g) - 1); }},
    {"a copy past the end", "outside",
     [](uint32_t *g) { copy_async(shared_memory(), g + GLOBAL_WORDS, 1); }},
    {"shared memory's end", "outside", [](uint32_t *) { read(shared() + SHARED_BYTES / 4); }},
    {"a prefetch past the end", "outside", [](uint32_t *g) { prefetch(g + GLOBAL_WORDS); }},
    {"host memory in a kernel", "host memory",
     [](uint32_t *) {
         uint32_t on_host = 0;
         launch([](uint32_t *word) { read(word); }, USUAL, &on_host);
     },
     true},
    {"device memory on the host", "SEGV", [](uint32_t *g) { read(g); }, true},

    {"half a warp shuffles", "only lanes 0x0000ffff",
     [](uint32_t *) {
         if (thread_index() % WARP < 16) shuffle_xor(0, 1);
     }},
    {"half a warp at a barrier", "only lanes 0xaaaaaaaa",
     [](uint32_t *) {
         if (thread_index() % 2) sync_block();
     }},
    {"two instructions at once", "diverge",
     [](uint32_t *) { thread_index() % 2 ? sync_warp() : void(shuffle_xor(0, 1)); }},

    {"a ballot", nullptr,
     [](uint32_t *) {
         uint32_t mask = warp_ballot(thread_index() % WARP % 3 == 0);
         if (mask != 0x49249249 || count_bits(mask) != 11) abort();
     }},
    {"a uniform value", nullptr, [](uint32_t *) { uniform(thread_index() / WARP); }},
    {"a value that is not uniform", "disagree", [](uint32_t *) { uniform(thread_index() / 16); }},

    {"an empty grid", "a grid of", shaped<0, 1, WARP, 0>, true},
    {"a high grid", "a grid of", shaped<1, 65536, WARP, 0>, true},
    {"a wide grid", "a grid of", shaped<1U << 31, 1, WARP, 0>, true},
    {"a large block", "a block of", shaped<1, 1, 1024 + WARP, 0>, true},
    {"48 KB", nullptr, shaped<1, 1, WARP, 48 << 10>, true},
    {"over 48 KB", "is allowed 49152", shaped<1, 1, WARP, (48 << 10) + 1>, true},
    {"an opt-in", nullptr, opt_in<64 << 10, 64 << 10>, true},
    {"too small an opt-in", "is allowed 65536", opt_in<64 << 10, 65 << 10>, true},
    {"too large an opt-in", "an opt-in to", opt_in<228 << 10, 0>, true},

    {"allocating in a graph", "captured",
     [](uint32_t *) { select_card(), begin_capture(), nib_device_allocate(1); }, true},
    {"waiting in a graph", "captured",
     [](uint32_t *) { begin_capture(), nib_device_clear(nullptr, 0, nullptr); }, true},
    {"the wrong device", "another device",
     [](uint32_t *g) { nib_device_fill(g, 0, 1, open_machine().stream); }, true},
    {"the wrong stream", "wrong stream",
     [](uint32_t *g) { select_card(), nib_device_fill(g, 0, 1, nullptr); }, true},
};

// Which thread of which block runs last.
uint32_t last_thread(unsigned order, uint32_t *global) {
    vary_order(order);
    launch([](uint32_t *last) { *last = block_index().x * USUAL.threads + thread_index(); }, USUAL,
           global);
    uint32_t last = 0;
    copy_to_host(&last, global, sizeof last);
    return last;
}

} // namespace

int main() {
    auto *global = static_cast<uint32_t *>(device_allocate(GLOBAL_WORDS * sizeof(uint32_t)));
    bool passed = all_behave(SAMPLES, USUAL, global);

    uint32_t shuffled = last_thread(2, global);
    if (last_thread(0, global) != 127 || last_thread(1, global) != 0 || shuffled % 127 == 0) {
        puts("FAILED: the orders of threads are not ascending, descending and another");
        passed = false;
    }
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
