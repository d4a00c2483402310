// The checks on mbarriers, products, clusters and registers.
#include "cuda/sm90/device.h"
#include "samples.h"

namespace {

enum flaw {
    NONE,
    EVERY_LANE_ARRIVES, // which is no flaw either
    READS_SUM,
    WRITES_SUM,
    READS_FRAGMENT,
    WRITES_FRAGMENT,
    ADDS_BY_MMA,
    NO_FIRST_FENCE,
    NO_LATER_FENCE,
    NO_COMMIT,
    NO_LAST_WAIT,
    RELEASES_RUNNING_STAGE,
    NO_WARP_BARRIER,
    READS_AFTER_RELEASE,
    NO_WAIT_FOR_EMPTY,
    READS_NEXT_STAGE,
    STORES_UNDER_PRODUCT,
    TOO_FEW_BYTES,
    TOO_MANY_BYTES,
    STORES_BEFORE_PRODUCT,
    STORES_BEFORE_COPY,
    NO_BARRIER_AFTER_START,
    NO_BARRIER_BEFORE_REUSE,
    UNAWAITED_COPY,
    STRAY_DESCRIPTOR,
};

constexpr int ROWS = 16, STAGE_BYTES = ROWS * 128, STAGES = 2, TURNS = 6;
constexpr int CONSUMERS = 2 * WARPGROUP;

struct ring {
    uint8_t stages[STAGES][STAGE_BYTES];
    barrier full[STAGES], empty[STAGES];
};

struct job {
    tensor_map map;
    flaw has;
};

uint32_t *word_of(uint8_t *stage) { return reinterpret_cast<uint32_t *>(stage) + thread_index(); }

void produce(const job &given, ring &own) {
    flaw has = given.has;
    if (has == STORES_BEFORE_COPY) *word_of(own.stages[0]) = 0;
    for (int turn = 0; turn < TURNS + (has == UNAWAITED_COPY); turn++) {
        int slot = turn % STAGES;
        if (has != NO_WAIT_FOR_EMPTY) wait_for_phase(own.empty + slot, turn / STAGES % 2 ^ 1);
        arrive_expecting(own.full + slot,
                         STAGE_BYTES + 16 * ((has == TOO_MANY_BYTES) - (has == TOO_FEW_BYTES)));
        copy_box_2d(own.stages[slot], &given.map, 0, 0, own.full + slot);
    }
}

void release_stage(flaw has, ring &own, int slot) {
    if (has != NO_WARP_BARRIER && has != EVERY_LANE_ARRIVES) sync_warp();
    if (has == EVERY_LANE_ARRIVES || thread_index() % WARP == 0) arrive(own.empty + slot);
    if (has == READS_AFTER_RELEASE) read(word_of(own.stages[slot]));
}

// Each turn's product runs while the next turn's fragment is loaded.
void consume(flaw has, ring &own) {
    float sums[ROWS / 2] = {};
    words4 a[2] = {};
    for (int turn = 0; turn < TURNS; turn++) {
        int slot = turn % STAGES;
        wait_for_phase(own.full + slot, turn / STAGES % 2);
        if (has == READS_NEXT_STAGE) read(word_of(own.stages[1]));
        a[turn % 2].word[0] = read(word_of(own.stages[slot]));
        if (has == STORES_BEFORE_PRODUCT) *word_of(own.stages[slot]) = 0, sync_first(CONSUMERS);
        if (has != (turn ? NO_LATER_FENCE : NO_FIRST_FENCE)) fence_products();
        start_product<ROWS>(NIB_BF16, sums, a[turn % 2],
                            describe_rows(own.stages[slot]) + (has == STRAY_DESCRIPTOR) * 8);
        if (has != NO_COMMIT) commit_products();
        if (has == RELEASES_RUNNING_STAGE) release_stage(has, own, slot);
        wait_for_products<1>();
        if (has == STORES_UNDER_PRODUCT) sync_first(CONSUMERS), *word_of(own.stages[slot]) = 0;
        if (has == READS_SUM) a[1].word[1] = sums[7] > 0;
        if (has == WRITES_SUM) sums[7] = 0;
        if (has == READS_FRAGMENT) read(a[0].word + 3);
        if (has == WRITES_FRAGMENT) a[0] = {};
        if (has == ADDS_BY_MMA) mma(NIB_BF16, sums, {}, 0, 0);
        if (has != RELEASES_RUNNING_STAGE && turn) release_stage(has, own, (turn - 1) % STAGES);
        if (has == NO_COMMIT) wait_for_products<0>(), sums[0] = 0;
    }
    if (has == NO_LAST_WAIT) return;
    wait_for_products<0>();
    if (has == UNAWAITED_COPY) return;
    if (has != NO_BARRIER_BEFORE_REUSE) sync_first(CONSUMERS);
    *word_of(own.stages[0]) = sums[0] > 0;
    sync_first(CONSUMERS);
    read(reinterpret_cast<uint32_t *>(own.stages[0]) + (thread_index() ^ WARPGROUP));
}

void run_ring(const job given) {
    ring &own = *reinterpret_cast<ring *>(shared_memory());
    int arrivals = given.has == EVERY_LANE_ARRIVES ? CONSUMERS : CONSUMERS / WARP;
    if (thread_index() < STAGES) {
        start_barrier(own.full + thread_index(), 1);
        start_barrier(own.empty + thread_index(), arrivals);
    }
    if (given.has != NO_BARRIER_AFTER_START) sync_block();
    if (thread_index() < CONSUMERS) consume(given.has, own);
    if (thread_index() == CONSUMERS) produce(given, own);
}

template <flaw has> void pipeline(uint32_t *global) {
    tensor_shape shape = {global, 2, 2, true, {64, ROWS}, {0, 128}, {64, ROWS}};
    job given = {{}, has};
    nib_device_map_tensor(&shape, &given.map);
    launch_with(run_ring, {{2, 1, 1}, CONSUMERS + WARP, sizeof(ring)}, given);
}

// The last warp takes no part, and has exited by the second barrier.
template <bool before, bool after, int distance = 1> void gather(uint32_t *global) {
    int rank = int(block_index().x), place = thread_index();
    if (place >= WARPGROUP) return;
    as_words4(shared_memory())[place] = {{uint32_t(rank)}};
    if (place == 0) global[block_index().y * 2 + rank] = 1;
    before ? sync_cluster() : sync_block();
    words4 other = load_from_block(as_words4(shared_memory()) + place, rank ^ distance);
    if (after) sync_cluster();
    if (other.word[0] != uint32_t(rank ^ 1)) abort();
    read(global + block_index().y * 2 + (rank ^ 1));
}

void overwrite_gathered(uint32_t *global) {
    if (thread_index() >= WARPGROUP) return;
    gather<true, false>(global);
    sync_block();
    shared()[thread_index()] = 0;
    sync_cluster();
}

template <int givers, int taken> void trade_registers(uint32_t *) {
    if (thread_index() >= 640 - givers) give_up_registers<32>();
    if (thread_index() < 512) take_registers<taken>();
}

template <kernel *body, int threads, uint32_t cluster = 0> void shaped(uint32_t *global) {
    launch(body, {{cluster ? cluster : 1, 1, 1}, threads, 0, false, cluster != 0}, global);
}

template <kernel *body> void on_ampere(uint32_t *global) {
    vary_card(1, false);
    body(global);
}

barrier *first_barrier() { return reinterpret_cast<barrier *>(shared_memory()); }

void wait_in_vain(uint32_t *) {
    if (thread_index() == 0) start_barrier(first_barrier(), block_size() + 1);
    sync_block();
    arrive(first_barrier());
    wait_for_phase(first_barrier(), 0);
}

void use_registers(uint32_t *) { give_up_registers<24>(); }

constexpr sample SAMPLES[] = {
    {"a ring", nullptr, pipeline<NONE>, true},
    {"a ring that every lane releases", nullptr, pipeline<EVERY_LANE_ARRIVES>, true},
    {"a sum read", "in flight", pipeline<READS_SUM>, true},
    {"a sum written", "in flight", pipeline<WRITES_SUM>, true},
    {"a fragment read", "in flight", pipeline<READS_FRAGMENT>, true},
    {"a fragment written", "in flight", pipeline<WRITES_FRAGMENT>, true},
    {"a sum given to mma", "in flight", pipeline<ADDS_BY_MMA>, true},
    {"no first fence", "no wgmma fence", pipeline<NO_FIRST_FENCE>, true},
    {"no later fence", "no wgmma fence", pipeline<NO_LATER_FENCE>, true},
    {"no commit", "in flight", pipeline<NO_COMMIT>, true},
    {"no last wait", "exits while a product", pipeline<NO_LAST_WAIT>, true},
    {"a stray descriptor", "does not describe", pipeline<STRAY_DESCRIPTOR>, true},

    {"a running stage released", "a product", pipeline<RELEASES_RUNNING_STAGE>, true},
    {"a release for other lanes", "race", pipeline<NO_WARP_BARRIER>, true},
    {"a read after the release", "race", pipeline<READS_AFTER_RELEASE>, true},
    {"no wait for a release", "tensor copy", pipeline<NO_WAIT_FOR_EMPTY>, true},
    {"a stage read too soon", "wait for the phase", pipeline<READS_NEXT_STAGE>, true},
    {"a store under a product", "while a product reads", pipeline<STORES_UNDER_PRODUCT>, true},
    {"too few bytes", "wrong byte count", pipeline<TOO_FEW_BYTES>, true},
    {"too many bytes", "lacks 0 arrivals and 16 bytes", pipeline<TOO_MANY_BYTES>, true},
    {"a store for a product", "product with no proxy fence", pipeline<STORES_BEFORE_PRODUCT>, true},
    {"a store under a box", "copy with no proxy fence", pipeline<STORES_BEFORE_COPY>, true},
    {"no barrier after the start", "mbarrier", pipeline<NO_BARRIER_AFTER_START>, true},
    {"no barrier before reuse", "a product", pipeline<NO_BARRIER_BEFORE_REUSE>, true},
    {"a copy left running", "exits before the wait", pipeline<UNAWAITED_COPY>, true},
    {"an mbarrier not started", "holds none", [](uint32_t *) { arrive(first_barrier()); }},

    {"a gather", nullptr, gather<true, true>},
    {"no barrier before a gather", "race", gather<false, true>},
    {"no barrier after a gather", "a block exits", gather<true, false>},
    {"a store after a gather", "race", overwrite_gathered},
    {"a block outside the cluster", "a cluster of 2", gather<true, true, 2>},
    {"a cluster of 8", nullptr, shaped<idle, WARP, 8>, true},
    {"a cluster of 9", "a cluster of 9", shaped<idle, WARP, 9>, true},

    {"a trade of registers", nullptr, shaped<trade_registers<WARPGROUP, 112>, 640>, true},
    {"a trade by a warp", "only part of warpgroup 4", shaped<trade_registers<WARP, 96>, 640>, true},
    {"a short warpgroup", "only part of warpgroup 0", shaped<use_registers, WARP>, true},
    {"too many registers", "none gave up", shaped<trade_registers<WARPGROUP, 120>, 640>, true},
    {"odd registers", "setmaxnreg to 100", shaped<trade_registers<WARPGROUP, 100>, 640>, true},

    {"an arrival too few", "deadlock", wait_in_vain},
    {"two barriers at once", "deadlock",
     [](uint32_t *) { thread_index() < WARP ? sync_block() : sync_cluster(); }},
    {"a barrier for the absent", "deadlock",
     [](uint32_t *) {
         if (thread_index() < WARP) sync_first(WARPGROUP);
     }},
    {"a barrier for others", "the first 128", [](uint32_t *) { sync_first(WARPGROUP); }},

    {"a cluster on Ampere", "not a Hopper", on_ampere<shaped<idle, WARP, 2>>, true},
    {"setmaxnreg on Ampere", "not a Hopper", on_ampere<shaped<use_registers, WARPGROUP>>, true},
};

} // namespace

int main() {
    auto *global = static_cast<uint32_t *>(device_allocate(STAGE_BYTES));
    launch_shape clusters = {{2, 2, 1}, WARPGROUP + WARP, WARPGROUP * sizeof(words4), false, true};
    return all_behave(SAMPLES, clusters, global) ? EXIT_SUCCESS : EXIT_FAILURE;
}
