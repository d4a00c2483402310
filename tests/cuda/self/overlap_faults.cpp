// The checks on kernels that are launched early.
#include "cuda/sm90/device.h"
#include "samples.h"

namespace {

void allow(uint32_t *) { allow_next_launch(); }
void await(uint32_t *) { wait_for_earlier_launch(); }
void barrier_of_block(uint32_t *) { sync_block(); }
void barrier_of_cluster(uint32_t *) { sync_cluster(); }
void load(uint32_t *global) { read(global + 1); }
void load_next(uint32_t *global) { read(global + 2); }
void add(uint32_t *global) { atomic_add(reinterpret_cast<int32_t *>(global + 1), 1); }
void copy(uint32_t *global) { copy_async(shared_memory() + 16 * thread_index(), global, 16); }

void store(uint32_t *global) {
    if (block_index().x == 0 && thread_index() == 0) global[1] = 1;
}

template <kernel *step> void in_last_thread(uint32_t *global) {
    if (thread_index() == block_size() - 1) step(global);
}

template <kernel *step> void in_last_block(uint32_t *global) {
    if (block_index().x == 1) step(global);
}

// The thread that waited tells the rest through an mbarrier.
void await_for_all(uint32_t *global) {
    auto *told = reinterpret_cast<barrier *>(shared_memory());
    if (thread_index() == 0) start_barrier(told, 1);
    sync_block();
    if (thread_index() == WARP) await(global), arrive(told);
    wait_for_phase(told, 0);
}

template <kernel *...steps> void in_turn(uint32_t *global) { (steps(global), ...); }

template <bool is_early, kernel *...steps> void start(uint32_t *global) {
    launch(in_turn<steps...>, {{2, 1, 1}, 2 * WARP, 1024, is_early, true}, global);
}

template <kernel *...steps> constexpr kernel *plain = start<false, steps...>;
template <kernel *...steps> constexpr kernel *early = start<true, steps...>;

void wait_on_host(uint32_t *) { nib_device_clear(nullptr, 0, nullptr); }

void multiply(uint32_t *global) {
    nib_matrix operand = {.data = global + 4, .rows = 1, .columns = 8};
    nib_matrix y = {.data = global, .rows = 1, .columns = 8};
    nib_matrix w = operand;
    w.rows = 8;
    queue_dense_product(&w, &operand, &y);
}

template <kernel *...launches> constexpr sample stream(const char *name, const char *message) {
    return {name, message, in_turn<launches...>, true};
}

constexpr const char *READ = "is read before the wait", *WRITTEN = "is written before the wait";
constexpr kernel *WRITER = plain<store>, *HASTY = early<load, await>;

constexpr sample SAMPLES[] = {
    stream<WRITER, early<await, load>>("a load after the wait", nullptr),
    stream<WRITER, HASTY>("a load before the wait", READ),
    stream<WRITER, early<copy, await>>("a copy before the wait", READ),
    stream<plain<add>, HASTY>("a load of a count", READ),
    stream<multiply, HASTY>("a load of cuBLASLt's output", READ),
    stream<WRITER, early<load_next, await>>("a load of something else", nullptr),
    stream<plain<load>, HASTY>("two loads", nullptr),
    stream<plain<load>, early<await, store>>("a store after the wait", nullptr),
    stream<plain<load>, early<store, await>>("a store over an input", WRITTEN),
    stream<WRITER, early<store, await>>("a store over an output", WRITTEN),
    stream<plain<load>, early<add, await>>("an atomic over an input", WRITTEN),
    stream<WRITER, plain<load>>("no early launch", nullptr),
    stream<WRITER, wait_on_host, HASTY>("a wait on the host", nullptr),
    stream<WRITER, early<allow>>("no wait at all", "no thread has waited"),

    stream<WRITER, early<in_last_thread<await>, load>>("another thread's wait", READ),
    stream<WRITER, early<in_last_thread<await>, barrier_of_block, load>>("and a barrier", nullptr),
    stream<WRITER, early<await_for_all, load>>("a wait and an mbarrier", nullptr),
    stream<WRITER, early<in_last_block<await>, barrier_of_block, load>>("another block's", READ),
    stream<WRITER, early<in_last_block<await>, barrier_of_cluster, load>>("its cluster's", nullptr),

    stream<WRITER, early<allow, await>, HASTY>("a chain", READ),
    stream<WRITER, early<allow, await>, early<allow, await>, HASTY>("a longer chain", READ),
    stream<plain<load>, early<allow, await>, early<store, await>>("a store in a chain", WRITTEN),
    stream<WRITER, early<await, in_last_thread<allow>>, HASTY>("allowed after the wait", nullptr),
    stream<WRITER, early<in_last_thread<allow>, await>, HASTY>("allowed by one thread", READ),
    stream<WRITER, early<in_last_block<allow>, await>, HASTY>("allowed by one block", nullptr),
    stream<WRITER, early<await>, HASTY>("allowed by the exit", nullptr),
    stream<WRITER, plain<allow>, HASTY>("a chain that a plain launch ends", nullptr),
    stream<early<await, allow, store>, HASTY>("a store after allowing", READ),
};

} // namespace

int main() {
    auto *global = static_cast<uint32_t *>(device_allocate(256));
    return all_behave(SAMPLES, {}, global) ? EXIT_SUCCESS : EXIT_FAILURE;
}
