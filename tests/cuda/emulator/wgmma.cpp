#include "wgmma.h"

#include "device_memory.h"
#include "halves.h"
#include "shared_memory.h"
#include "threads.h"

#include <cstring>

#ifdef __x86_64__
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace emulator {
namespace {

constexpr int INPUTS = 16;

// A descriptor's address and offsets have 14 bits each, and count chunks.
enum : uint64_t { FIELD = 0x3FFF, LEADING = 16, STRIDE = 32, SWIZZLE_128 = 1ULL << 62 };

using eight = float __attribute__((vector_size(32)));

// One row of B times the warp's outputs.
struct column {
    eight halves[2];
};

template <nib_dtype dtype>
[[gnu::always_inline]] inline void accumulate(const product &p, const uint8_t *shared,
                                              column *sums) {
    column a[INPUTS];
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++)
            for (int half = 0; half < 2; half++)
                a[lane % 4 * 2 + half + i / 2 * 8].halves[i % 2][lane / 4] =
                    widen(dtype, p.a[lane].word[i] >> 16 * half);
    uint16_t bits[MOST_PRODUCT_ROWS * INPUTS];
    float b[MOST_PRODUCT_ROWS * INPUTS];
    for (int i = 0; i < 2 * p.rows; i++)
        memcpy(bits + i * INPUTS / 2, shared + p.chunk_offset(i / 2, i % 2), CHUNK_BYTES);
    for (int i = 0; i < p.rows * INPUTS; i++) b[i] = widen(dtype, bits[i]);
    for (int first = 0; first < p.rows; first += 4) {
        eight parts[8] = {};
        for (int k = 0; k < INPUTS; k++)
            for (int i = 0; i < 8; i++)
                parts[i] += a[k].halves[i % 2] * b[(first + i / 2) * INPUTS + k];
        for (int i = 0; i < 8; i++) sums[first + i / 2].halves[i % 2] += parts[i];
    }
}

WIDEST_VECTORS void accumulate(const product &p, const uint8_t *shared, column *sums) {
    p.dtype == NIB_F16 ? accumulate<NIB_F16>(p, shared, sums)
                       : accumulate<NIB_BF16>(p, shared, sums);
}

template <class Move> void for_each_sum(const product &p, column *sums, Move move) {
    for (int lane = 0; lane < WARP; lane++)
        for (int quad = 0; quad < p.rows / 8; quad++)
            for (int i = 0; i < 4; i++)
                move(p.sums[lane][4 * quad + i],
                     reinterpret_cast<float *>(sums + 8 * quad + lane % 4 * 2 +
                                               i % 2)[i / 2 * 8 + lane / 4]);
}

} // namespace

product plan_product(int rows, nib_dtype dtype, uint64_t descriptor, uint32_t group) {
    require_half(dtype);
    if (rows != 16 && (rows < 32 || rows > MOST_PRODUCT_ROWS || rows % 32))
        fault("a product of %d rows", rows);
    uint32_t start = (descriptor & FIELD) * CHUNK_BYTES;
    if ((descriptor & ~(FIELD | FIELD << LEADING | FIELD << STRIDE)) != SWIZZLE_128 ||
        start % SWIZZLE_ALIGNMENT >= SWIZZLED_ROW_BYTES || start % PRODUCT_ROW_BYTES)
        fault("%#lx does not describe 16 inputs of swizzled rows", descriptor);
    return {rows, dtype, start, uint32_t((descriptor >> STRIDE & FIELD) * CHUNK_BYTES), group};
}

// Sums are gathered from the lanes once for all the products that add to them.
void multiply(std::span<product> products, const uint8_t *shared) {
    for (auto first = products.begin(); first != products.end(); ++first) {
        if (!first->rows) continue;
        column sums[MOST_PRODUCT_ROWS];
        for_each_sum(*first, sums, [](float &own, float &gathered) { gathered = own; });
        accumulate(*first, shared, sums);
        for (product &later : std::span(first + 1, products.end())) {
            if (later.sums[0] != first->sums[0] || later.rows != first->rows) continue;
            accumulate(later, shared, sums);
            later.rows = 0;
        }
        for_each_sum(*first, sums, [](float &own, float &gathered) { own = gathered; });
    }
}

} // namespace emulator

using namespace emulator;

uint64_t describe_rows(const void *shared) {
    require_alignment(shared, SWIZZLE_ALIGNMENT, "a descriptor");
    uint64_t offset = uintptr_t(shared) - uintptr_t(shared_memory_base());
    if (offset >= MOST_SHARED_BYTES) fault("a descriptor of %p, outside shared memory", shared);
    return offset / CHUNK_BYTES | 1 << LEADING |
           uint64_t(SWIZZLE_ALIGNMENT / CHUNK_BYTES) << STRIDE | SWIZZLE_128;
}
