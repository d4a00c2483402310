// The primitives of sm90/device.h on a real GPU.
#ifndef NIB_CUDA_SM90_PTX_H
#define NIB_CUDA_SM90_PTX_H

PRIMITIVE void sync_first(int threads) {
    asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

template <int COUNT> PRIMITIVE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> PRIMITIVE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

PRIMITIVE void sync_cluster() {
    asm volatile("barrier.cluster.arrive;" ::: "memory");
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

PRIMITIVE words4 load_from_block(const words4 *shared, int rank) {
    uint32_t address;
    words4 value;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(shared)), "r"(rank));
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : WORDS_OUT(value)
                 : "r"(address));
    return value;
}

PRIMITIVE void start_barrier(barrier *shared, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(shared)),
                 "r"(arrivals)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

PRIMITIVE void arrive(barrier *shared) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(shared))
                 : "memory");
}

PRIMITIVE void arrive_expecting(barrier *shared, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(shared)), "r"(bytes)
                 : "memory");
}

PRIMITIVE void wait_for_phase(barrier *shared, int parity) {
    asm volatile("{ .reg .pred complete;\n"
                 "retry: mbarrier.try_wait.parity.shared::cta.b64 complete, [%0], %1;\n"
                 "@!complete bra retry; }"
                 :
                 : "r"(shared_address(shared)), "r"(parity)
                 : "memory");
}

PRIMITIVE void prefetch_map(const tensor_map *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

PRIMITIVE void copy_box_2d(void *shared, const tensor_map *map, int column, int row,
                           barrier *done) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];"
                 :
                 : "r"(shared_address(shared)), "l"(map), "r"(column), "r"(row),
                   "r"(shared_address(done))
                 : "memory");
}

PRIMITIVE uint64_t cache_policy(bool read_once) {
    uint64_t policy;
    if (read_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

PRIMITIVE void copy_box_5d(void *shared, const tensor_map *map, const int corner[MOST_AXES],
                           barrier *done, bool read_once) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
                 :
                 : "r"(shared_address(shared)), "l"(map), "r"(corner[0]), "r"(corner[1]),
                   "r"(corner[2]), "r"(corner[3]), "r"(corner[4]), "r"(shared_address(done)),
                   "l"(cache_policy(read_once))
                 : "memory");
}

PRIMITIVE void copy_bytes(void *shared, const void *global, int bytes, barrier *done) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        :
        : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes),
          "r"(shared_address(done))
        : "memory");
}

// The fields are the address, the unused leading offset, the 1024 bytes between groups of 8 rows,
// all in units of 16 bytes, and the kind of swizzle.
PRIMITIVE uint64_t describe_rows(const void *shared) {
    return (shared_address(shared) >> 4 & 0x3FFF) | 1 << 16 | 64ULL << 32 | 1ULL << 62;
}

PRIMITIVE void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
PRIMITIVE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> PRIMITIVE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// clang-format off
#define TENS(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define TO_9 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define OPERANDS_16 "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12"
#define OPERANDS_32 "{" TO_9 ",%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20"
#define OPERANDS_64 "{" TO_9 TENS(1) TENS(2) ",%30,%31}, {%32,%33,%34,%35}, %36"
#define OPERANDS_96 "{" TO_9 TENS(1) TENS(2) TENS(3) ",%40,%41,%42,%43,%44,%45,%46,%47}, {%48,%49,%50,%51}, %52"
#define OPERANDS_128 "{" TO_9 TENS(1) TENS(2) TENS(3) TENS(4) TENS(5) ",%60,%61,%62,%63}, {%64,%65,%66,%67}, %68"
#define FOUR(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define SIXTEEN(i) FOUR(i), FOUR((i) + 4), FOUR((i) + 8), FOUR((i) + 12)
#define WGMMA_OF(type, rows, ...)                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type " "            \
                 OPERANDS_##rows ", 1, 1, 1, 0;"                                                   \
                 : __VA_ARGS__                                                                     \
                 : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b))
#define WGMMA(rows, ...)                                                                           \
    if constexpr (ROWS == (rows)) {                                                                \
        if (dtype == NIB_F16) WGMMA_OF("f16", rows, __VA_ARGS__);                                  \
        else WGMMA_OF("bf16", rows, __VA_ARGS__);                                                  \
    }
// clang-format on

template <int ROWS>
PRIMITIVE void start_product(nib_dtype dtype, float *sums, const words4 &a, uint64_t b){
    WGMMA(16, FOUR(0), FOUR(4)) WGMMA(32, SIXTEEN(0)) WGMMA(64, SIXTEEN(0), SIXTEEN(16))
        WGMMA(96, SIXTEEN(0), SIXTEEN(16), SIXTEEN(32))
            WGMMA(128, SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48))}

PRIMITIVE void pin(float &value) {
    asm volatile("" : "+f"(value)::"memory");
}
PRIMITIVE void pin(uint32_t &value) { asm volatile("" : "+r"(value)::"memory"); }

PRIMITIVE float quick_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

#endif
