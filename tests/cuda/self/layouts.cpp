// The emulator's mma, ldmatrix, wgmma and swizzle must put each element where NVIDIA's CuTe library
// says. A CuTe layout maps (thread, value) to an index in a column-major matrix.
#include "cuda/sm90/device.h"
#include "launch.h"

#include <cstdio>
#include <cute/arch/util.hpp>

// CuTe can only take a shared address on a card.
#define cast_smem_ptr_to_uint(pointer) uint32_t(uintptr_t(pointer) - uintptr_t(shared_memory()))
#include <cute/tensor.hpp>

namespace {

// Small integers with no symmetry, so that every product is exact.
int a_at(int index) { return index * index % 251 % 17 - 8; }
int b_at(int index) { return index * index % 241 * index % 241 % 13 - 6; }
int c_at(int index) { return index; }

template <class Layout> uint32_t word(nib_dtype dtype, int (*element)(int), int index) {
    return pair_from_floats(dtype, float(element(Layout{}(thread_index(), 2 * index))),
                            float(element(Layout{}(thread_index(), 2 * index + 1))));
}

template <class Instruction, nib_dtype dtype> void multiply(uint32_t *wrong) {
    using traits = cute::MMA_Traits<Instruction>;
    using A = traits::ALayout;
    using B = traits::BLayout;
    typename traits::CLayout c;
    words4 a;
    float sums[4];
    for (int i = 0; i < 4; i++) {
        a.word[i] = word<A>(dtype, a_at, i);
        sums[i] = float(c_at(c(thread_index(), i)));
    }
    mma(dtype, sums, a, word<B>(dtype, b_at, 0), word<B>(dtype, b_at, 1));
    for (int i = 0; i < 4; i++) {
        int index = c(thread_index(), i), wanted = c_at(index);
        for (int k = 0; k < 16; k++) wanted += a_at(index % 16 + 16 * k) * b_at(index / 16 + 8 * k);
        *wrong += sums[i] != float(wanted);
    }
}

// These layouts count in bits. Each word holds the position of its first.
void load(uint32_t *wrong) {
    using traits = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
    words4 *row = reinterpret_cast<words4 *>(shared_memory()) + thread_index() * 7 % WARP;
    for (int i = 0; i < 4; i++) row->word[i] = traits::SrcLayout{}(thread_index(), 32 * i);
    sync_warp();
    words4 loaded = load_matrices(row);
    for (int i = 0; i < 4; i++)
        *wrong += loaded.word[i] != uint32_t(traits::DstLayout{}(thread_index(), 32 * i));
}

enum { ROWS = 128, INPUTS = 64, BOX_OFFSET = 2048, BOX_BYTES = ROWS * INPUTS * 2 };

struct job {
    tensor_map b;
    uint32_t *wrong;
};

// B is copied from rows of 64 inputs, and then multiplied 16 inputs at a time.
template <class Instruction, nib_dtype dtype> void multiply_by_warpgroup(const job given) {
    using namespace cute;
    using traits = MMA_Traits<Instruction>;
    constexpr int N = get<1>(typename traits::Shape_MNK{});
    auto *done = reinterpret_cast<barrier *>(shared_memory());
    auto *box = reinterpret_cast<uint16_t *>(shared_memory() + BOX_OFFSET);
    if (thread_index() == 0) {
        start_barrier(done, 1);
        arrive_expecting(done, BOX_BYTES);
        copy_box_2d(box, &given.b, 0, 0, done);
    }
    sync_block();
    wait_for_phase(done, 0);

    auto b = make_tensor(make_smem_ptr(box), tile_to_shape(GMMA::Layout_K_SW128_Atom<uint16_t>{},
                                                           Shape<Int<N>, Int<INPUTS>>{}));
    for (int i = thread_index(); i < N * INPUTS; i += WARPGROUP)
        *given.wrong += b(i / INPUTS, i % INPUTS) != pair_from_floats(dtype, float(b_at(i)), 0);

    typename traits::CLayout c;
    words4 a;
    for (int i = 0; i < 4; i++) a.word[i] = word<typename traits::ALayout>(dtype, a_at, i);
    for (int step = 0; step < INPUTS / 16; step++) {
        uint64_t descriptor = describe_rows(box) + step * NEXT_INPUTS;
        auto inputs = local_tile(b, Shape<Int<N>, _16>{}, make_coord(0, step));
        *given.wrong += descriptor != GMMA::make_gmma_desc<GMMA::Major::K>(inputs).desc_;
        float sums[N / 2];
        for (int i = 0; i < N / 2; i++) sums[i] = float(c_at(c(thread_index(), i)));
        fence_products();
        start_product<N>(dtype, sums, a, descriptor);
        commit_products();
        wait_for_products<0>();
        for (int i = 0; i < N / 2; i++) {
            int index = c(thread_index(), i), wanted = c_at(index);
            for (int k = 0; k < 16; k++)
                wanted += a_at(index % 64 + 64 * k) * b_at(index / 64 * INPUTS + 16 * step + k);
            *given.wrong += sums[i] != float(wanted);
        }
    }
}

template <class Launch> bool agrees(const char *name, Launch run) {
    uint32_t wrong = 0;
    auto *count = static_cast<uint32_t *>(device_allocate(sizeof wrong));
    copy_to_device(count, &wrong, sizeof wrong);
    run(count);
    copy_to_host(&wrong, count, sizeof wrong);
    printf("%s: %u values differ from CuTe's\n", name, wrong);
    return wrong == 0;
}

template <kernel *body> void by_warp(uint32_t *wrong) {
    launch(body, {{1, 1, 1}, WARP, WARP * sizeof(words4), false, false}, wrong);
}

template <class Instruction, nib_dtype dtype> void by_warpgroup(uint32_t *wrong) {
    uint16_t b[ROWS * INPUTS];
    for (int i = 0; i < ROWS * INPUTS; i++) b[i] = pair_from_floats(dtype, float(b_at(i)), 0);
    void *data = device_allocate(sizeof b);
    copy_to_device(data, b, sizeof b);
    tensor_shape shape = {data, 2, 2, true, {INPUTS, ROWS}, {0, INPUTS * 2}, {INPUTS, ROWS}};
    job given = {{}, wrong};
    nib_device_map_tensor(&shape, &given.b);
    launch_with(multiply_by_warpgroup<Instruction, dtype>,
                {{1, 1, 1}, WARPGROUP, BOX_OFFSET + BOX_BYTES, false, false}, given);
}

} // namespace

int main() {
    using namespace cute;
    constexpr auto K = GMMA::Major::K;
    bool passed = agrees("mma f16", by_warp<multiply<SM80_16x8x16_F32F16F16F32_TN, NIB_F16>>);
    passed &= agrees("mma bf16", by_warp<multiply<SM80_16x8x16_F32BF16BF16F32_TN, NIB_BF16>>);
    passed &= agrees("ldmatrix", by_warp<load>);
    passed &= agrees("wgmma f16", by_warpgroup<SM90_64x16x16_F32F16F16_RS<K, K>, NIB_F16>);
    passed &= agrees("wgmma bf16", by_warpgroup<SM90_64x128x16_F32BF16BF16_RS<K, K>, NIB_BF16>);
    return passed ? 0 : 1;
}
