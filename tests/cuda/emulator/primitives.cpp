// What the two device.h declare for kernels, as the PTX manual describes it. The primitives that
// keep a state of their own are in the files that hold it.
#include "cuda/sm90/device.h"
#include "device_memory.h"
#include "halves.h"
#include "ordering.h"
#include "overlap.h"
#include "shared_memory.h"
#include "threads.h"
#include "warpgroups.h"

#include <cstring>

using namespace emulator;

// ---- Threads -----------------------------------------------------------------------------------

int thread_index() { return here.thread; }
dimensions block_index() { return current_block(); }
int block_size() { return here.launched->shape.threads; }
dimensions grid_size() { return here.launched->shape.grid; }
void sync_block() { block_barrier(false); }
bool sync_block_or(bool vote) { return block_barrier(vote); }
void sync_first(int threads) { named_barrier(threads); }

void sync_cluster() {
    require_hopper("barrier.cluster");
    cluster_barrier();
}

void sync_warp() {
    static constexpr collective SYNC = {"bar.warp.sync", [](void *const *) { order_warp(); }};
    converge(SYNC, nullptr);
}

namespace {

struct shuffle_operands {
    uint32_t value, result;
    int lane_mask;
};

void execute_shuffle(void *const operands[WARP]) {
    for (int lane = 0; lane < WARP; lane++) {
        auto *own = static_cast<shuffle_operands *>(operands[lane]);
        own->result = static_cast<shuffle_operands *>(operands[lane ^ own->lane_mask])->value;
    }
}

uint32_t &word_of(void *operand) { return *static_cast<uint32_t *>(operand); }

void execute_ballot(void *const votes[WARP]) {
    uint32_t mask = 0;
    for (int lane = 0; lane < WARP; lane++) mask |= word_of(votes[lane]) << lane;
    for (int lane = 0; lane < WARP; lane++) word_of(votes[lane]) = mask;
}

void execute_uniform(void *const values[WARP]) {
    for (int lane = 1; lane < WARP; lane++)
        if (word_of(values[lane]) != word_of(values[0]))
            fault("lanes 0 and %d disagree on a uniform value", lane);
}

} // namespace

uint32_t warp_ballot(bool vote) {
    static constexpr collective BALLOT = {"vote.sync.ballot", execute_ballot};
    uint32_t mask = vote;
    converge(BALLOT, &mask);
    return mask;
}

int uniform(int value) {
    static constexpr collective UNIFORM = {"shfl.sync.idx", execute_uniform};
    converge(UNIFORM, &value);
    return value;
}

uint32_t shuffle_xor(uint32_t value, int lane_mask) {
    static constexpr collective SHUFFLE = {"shfl.sync", execute_shuffle};
    if (lane_mask < 0 || lane_mask >= WARP) fault("shfl.sync with the lane mask %d", lane_mask);
    shuffle_operands operands = {value, 0, lane_mask};
    converge(SHUFFLE, &operands);
    return operands.result;
}

uint32_t shuffle_in_quad(uint32_t value, int member) {
    if (member < 0 || member >= 4) fault("shfl.sync from lane %d of 4", member);
    return shuffle_xor(value, thread_index() % 4 ^ member);
}

// ---- Memory ------------------------------------------------------------------------------------

uint8_t *shared_memory() { return shared_memory_base(); }

namespace {

int32_t atomic_read(const int32_t *address) {
    require_alignment(address, sizeof *address, "atom");
    // Like reads, atomics race with plain writes but not with each other.
    if (is_shared_memory(address)) {
        record_shared_access(address, sizeof *address, access::READ);
    } else {
        require_device_memory(address, sizeof *address, sizeof *address, "atom");
        record_kernel_write(address, sizeof *address);
    }
    return *address;
}

words4 load_global(const words4 *global, cache through) {
    require_device_memory(global, sizeof *global, sizeof *global, "ld.global");
    record_device_read(global, sizeof *global, through);
    return *global;
}

} // namespace

int32_t atomic_add(int32_t *address, int32_t value) {
    int32_t old = atomic_read(address);
    *address = int32_t(uint32_t(old) + uint32_t(value));
    return old;
}

int32_t atomic_max(int32_t *address, int32_t value) {
    int32_t old = atomic_read(address);
    *address = std::max(old, value);
    return old;
}

bool arrives_last(uint32_t *counter, uint32_t count) {
    uint32_t before = uint32_t(atomic_read(reinterpret_cast<int32_t *>(counter)));
    *counter = before >= count - 1 ? 0 : before + 1;
    record_fence();
    return before == count - 1;
}

words4 load_coherent(const words4 *global) { return load_global(global, cache::COHERENT); }
words4 load_streaming(const words4 *global) { return load_global(global, cache::READ_ONLY); }

void prefetch(const void *global) { require_device_memory(global, 1, 1, "a prefetch"); }

words4 load_from_block(const words4 *shared, int rank) {
    require_hopper("ld.shared::cluster");
    require_alignment(shared, sizeof *shared, "ld.shared::cluster");
    return *static_cast<const words4 *>(record_remote_read(shared, sizeof *shared, rank));
}

void copy_async(void *shared, const void *global, int bytes) {
    start_copy(shared, global, sizeof(words4), size_t(bytes));
}

void commit_copies() { close_copy_group(); }

void wait_for_copies(int pending) {
    if (pending < 0 || pending > 3) fault("cp.async.wait_group %d", pending);
    finish_copies(pending);
}

// ---- Matrices ----------------------------------------------------------------------------------

// In an 8 x 8 matrix of halves, lane l holds columns 2 (l % 4) and the next, of row l / 4.
namespace {

struct ldmatrix_operands {
    const void *row;
    words4 result;
};

void execute_ldmatrix(void *const operands[WARP]) {
    for (int source = 0; source < WARP; source++) {
        const void *row = static_cast<ldmatrix_operands *>(operands[source])->row;
        require_alignment(row, sizeof(words4), "ldmatrix");
        record_shared_access(row, sizeof(words4), access::WARP_READ);
        for (int i = 0; i < 4; i++)
            static_cast<ldmatrix_operands *>(operands[source % 8 * 4 + i])
                ->result.word[source / 8] = static_cast<const words4 *>(row)->word[i];
    }
}

struct mma_operands {
    words4 a;
    uint32_t b[2];
    float *sums;
};

template <nib_dtype dtype> void execute_mma(void *const operands[WARP]) {
    float a[16][16], b[16][8], products[16][8] = {};
    for (int lane = 0; lane < WARP; lane++) {
        const auto *own = static_cast<mma_operands *>(operands[lane]);
        for (int half = 0; half < 2; half++) {
            int line = lane / 4, k = lane % 4 * 2 + half;
            for (int i = 0; i < 4; i++)
                a[line + i % 2 * 8][k + i / 2 * 8] = widen(dtype, own->a.word[i] >> 16 * half);
            for (int i = 0; i < 2; i++) b[k + i * 8][line] = widen(dtype, own->b[i] >> 16 * half);
        }
    }
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < 8; n++) products[m][n] += a[m][k] * b[k][n];
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++)
            static_cast<mma_operands *>(operands[lane])->sums[i] +=
                products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

} // namespace

words4 load_matrices(const void *shared_row) {
    static constexpr collective LDMATRIX = {"ldmatrix", execute_ldmatrix};
    ldmatrix_operands operands = {shared_row, {}};
    converge(LDMATRIX, &operands);
    return operands.result;
}

void mma(nib_dtype dtype, float sums[4], words4 a, uint32_t b0, uint32_t b1) {
    static constexpr collective F16 = {"mma.f16", execute_mma<NIB_F16>};
    static constexpr collective BF16 = {"mma.bf16", execute_mma<NIB_BF16>};
    require_half(dtype);
    record_register_access(sums, 4 * sizeof *sums);
    mma_operands operands = {a, {b0, b1}, sums};
    converge(dtype == NIB_F16 ? F16 : BF16, &operands);
}

// ---- Arithmetic --------------------------------------------------------------------------------

int count_bits(uint32_t mask) { return std::popcount(mask); }

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = uint64_t(high) << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        uint32_t byte = bytes >> 8 * (selector & 7) & 0xFF;
        if (selector & 8) byte = byte & 0x80 ? 0xFF : 0; // the byte's sign, repeated
        result |= byte << 8 * i;
    }
    return result;
}

uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
    return (value & mask) | bits;
}

uint32_t pair_fma(nib_dtype dtype, uint32_t a, uint32_t b, uint32_t c) {
    require_half(dtype);
    return fused_multiply_add(dtype, a, b, c) |
           uint32_t(fused_multiply_add(dtype, a >> 16, b >> 16, c >> 16)) << 16;
}

uint32_t pair_from_floats(nib_dtype dtype, float low, float high) {
    require_half(dtype);
    return narrow(dtype, low) | uint32_t(narrow(dtype, high)) << 16;
}

// A card keeps neither the sign nor the payload of a NaN.
float float_from_f16(uint32_t bits) {
    float value = widen(NIB_F16, bits);
    return std::isnan(value) ? std::bit_cast<float>(0x7FFFFFFF) : value;
}

static float flushed(float value) {
    return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.f, value) : value;
}

float quick_exp2(float value) { return flushed(std::exp2(value)); }
float quick_reciprocal(float value) { return flushed(1 / flushed(value)); }
