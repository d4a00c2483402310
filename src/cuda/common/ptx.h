// The primitives of device.h on a real GPU.
#ifndef NIB_CUDA_COMMON_PTX_H
#define NIB_CUDA_COMMON_PTX_H

PRIMITIVE int thread_index() { return (int)threadIdx.x; }
PRIMITIVE dimensions block_index() { return {blockIdx.x, blockIdx.y, blockIdx.z}; }
PRIMITIVE int block_size() { return (int)blockDim.x; }
PRIMITIVE dimensions grid_size() { return {gridDim.x, gridDim.y, gridDim.z}; }

PRIMITIVE uint8_t *shared_memory() {
    extern __shared__ __align__(1024) words4 nib_dynamic_shared[];
    return (uint8_t *)nib_dynamic_shared;
}

PRIMITIVE uint32_t shared_address(const void *shared) {
    return (uint32_t)__cvta_generic_to_shared(shared);
}

PRIMITIVE void sync_block() { __syncthreads(); }
PRIMITIVE bool sync_block_or(bool vote) { return __syncthreads_or(vote); }
PRIMITIVE void sync_warp() { __syncwarp(); }

PRIMITIVE uint32_t shuffle_xor(uint32_t value, int lane_mask) {
    return __shfl_xor_sync(0xFFFFFFFF, value, lane_mask);
}

PRIMITIVE uint32_t shuffle_in_quad(uint32_t value, int member) {
    return __shfl_sync(0xFFFFFFFF, value, member, 4);
}

PRIMITIVE uint32_t warp_ballot(bool vote) { return __ballot_sync(0xFFFFFFFF, vote); }
PRIMITIVE int count_bits(uint32_t mask) { return __popc(mask); }
PRIMITIVE int uniform(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }

PRIMITIVE void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

PRIMITIVE void wait_for_earlier_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

PRIMITIVE void prefetch(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

PRIMITIVE int32_t atomic_add(int32_t *address, int32_t value) { return atomicAdd(address, value); }
PRIMITIVE int32_t atomic_max(int32_t *address, int32_t value) { return atomicMax(address, value); }

PRIMITIVE bool arrives_last(uint32_t *counter, uint32_t count) {
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(__cvta_generic_to_global(counter)), "r"(count - 1)
                 : "memory");
    return before == count - 1;
}

#define WORDS_OUT(v) "=r"((v).word[0]), "=r"((v).word[1]), "=r"((v).word[2]), "=r"((v).word[3])

PRIMITIVE words4 load_coherent(const words4 *global) {
    words4 value;
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : WORDS_OUT(value)
                 : "l"(__cvta_generic_to_global(global))
                 : "memory");
    return value;
}

// Volatile, so that a load issued early stays early.
PRIMITIVE words4 load_streaming(const words4 *global) {
    words4 value;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : WORDS_OUT(value)
                 : "l"(__cvta_generic_to_global(global)));
    return value;
}

PRIMITIVE void copy_async(void *shared, const void *global, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes)
                 : "memory");
}

PRIMITIVE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

PRIMITIVE void wait_for_copies(int pending) {
    if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
    if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
    if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
    if (pending == 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
}

PRIMITIVE words4 load_matrices(const void *shared_row) {
    words4 value;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : WORDS_OUT(value)
                 : "r"(shared_address(shared_row))
                 : "memory");
    return value;
}

#define MMA(type)                                                                                  \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
                 : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0),        \
                   "r"(b1))

PRIMITIVE void mma(nib_dtype dtype, float sums[4], words4 a, uint32_t b0, uint32_t b1) {
    if (dtype == NIB_F16)
        MMA("f16");
    else
        MMA("bf16");
}

PRIMITIVE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

PRIMITIVE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, %4;"
        : "=r"(result)
        : "r"(value), "r"(mask), "r"(bits), "n"((0xF0 & 0xCC) | 0xAA));
    return result;
}

// sm_80 has no bf16 addition or multiplication but this.
PRIMITIVE uint32_t pair_fma(nib_dtype dtype, uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    if (dtype == NIB_F16)
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    else
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// The instruction takes the high half first.
PRIMITIVE uint32_t pair_from_floats(nib_dtype dtype, float low, float high) {
    uint32_t result;
    if (dtype == NIB_F16)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
    return result;
}

PRIMITIVE float quick_reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

PRIMITIVE float float_from_f16(uint32_t bits) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"((uint16_t)bits));
    return result;
}

#endif
