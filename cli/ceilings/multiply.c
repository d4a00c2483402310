// Multiply-add ceilings: loops of nothing but the instructions that a tier multiplies with.
#include "ceilings.h"
#include "clock.h"

#include <math.h>
#include <string.h>

// Twelve independent sums cover the latency of every multiplier.
enum { SUMS = 12, TURNS = 20000, BURSTS_PER_THREAD = 32, ATTEMPTS = 2 };

typedef struct tier {
    const char *isa;
    int vector_bytes;
    bool int8_products_saturate; // then int8 weights need 16-bit multiplies
    void (*burst[CEILING_KINDS])(void);
    bool matrices; // then an integer instruction does the work of two
} tier;

#ifdef __x86_64__
// Assembly, so that no compiler can fold or reorder the loop. `step` adds to register \sum.
#define BURST(name, step)                                                                          \
    __attribute__((target("avx2"))) static void name(void) {                                       \
        int turns = TURNS;                                                                         \
        __asm__ volatile("vzeroall\n.p2align 6\n"                                                  \
                         "1:\n.irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n" step "\n.endr\n"               \
                         "dec %0\njnz 1b\nvzeroupper"                                              \
                         : "+r"(turns)                                                             \
                         :                                                                         \
                         : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",   \
                           "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");  \
    }

BURST(avx2_f32, "vfmadd231ps %%ymm14, %%ymm15, %%ymm\\sum")
BURST(avx2_int16, "vpmaddwd %%ymm14, %%ymm15, %%ymm13; vpaddd %%ymm13, %%ymm\\sum, %%ymm\\sum")
BURST(avx2_int8, "vpmaddubsw %%ymm14, %%ymm15, %%ymm13; vpaddw %%ymm13, %%ymm\\sum, %%ymm\\sum")
BURST(avxvnni_int16, "%{vex%} vpdpwssd %%ymm14, %%ymm15, %%ymm\\sum")
BURST(avxvnni_int8, "%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\\sum")
BURST(avx512_f32, "vfmadd231ps %%zmm14, %%zmm15, %%zmm\\sum")
BURST(avx512_bf16, "vdpbf16ps %%zmm14, %%zmm15, %%zmm\\sum")
BURST(avx512_int16, "vpdpwssd %%zmm14, %%zmm15, %%zmm\\sum")
BURST(avx512_int8, "vpdpbusd %%zmm14, %%zmm15, %%zmm\\sum")
#else
#define BURST(name, step)                                                                          \
    static void name(void) {                                                                       \
        int turns = TURNS;                                                                         \
        __asm__ volatile(".arch armv8.2-a+dotprod+i8mm\n"                                          \
                         ".irp sum,0,1,2,3,4,5,6,7,16,17,18,19,20\nmovi v\\sum\\().4s, 0\n.endr\n" \
                         "1:\n.irp sum,0,1,2,3,4,5,6,7,16,17,18,19\n" step "\n.endr\n"             \
                         "subs %w0, %w0, 1\nb.ne 1b"                                               \
                         : "+r"(turns)                                                             \
                         :                                                                         \
                         : "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v16", "v17",     \
                           "v18", "v19", "v20");                                                   \
    }

BURST(neon_f32, "fmla v\\sum\\().4s, v20.4s, v20.4s")
BURST(dotprod_int8, "sdot v\\sum\\().4s, v20.16b, v20.16b")
BURST(i8mm_int8, "smmla v\\sum\\().4s, v20.16b, v20.16b")
#endif

static const tier TIERS[] = {
    {.isa = "portable"},
#ifdef __x86_64__
    {"avx2", 32, true, {avx2_f32, avx2_int16, avx2_int8}, false},
    {"avxvnni", 32, false, {avx2_f32, avxvnni_int16, avxvnni_int8}, false},
    {"avx512", 64, false, {avx512_f32, avx512_int16, avx512_int8, avx512_bf16}, false},
#else // 16-bit activations are two 8-bit digits
    {"dotprod", 16, false, {neon_f32, dotprod_int8, dotprod_int8}, false},
    {"i8mm", 16, false, {neon_f32, i8mm_int8, i8mm_int8}, true},
#endif
};

static const struct {
    const char *name;
    int operand_bytes;
} KINDS[CEILING_KINDS] = {{"f32", 4}, {"int16", 2}, {"int8", 1}, {"bf16", 2}};

static const tier *find_tier(const char *isa) {
    for (size_t i = 0; i < sizeof TIERS / sizeof *TIERS; i++)
        if (strcmp(TIERS[i].isa, isa) == 0) return &TIERS[i];
    return TIERS;
}

// As in the library, only AMD's CPUs gain from the instruction.
static bool multiplies_bf16(const tier *chosen) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_is("amd")) return false;
#endif
    return chosen->burst[CEILING_BF16];
}

const char *ceiling_kind_name(ceiling_kind kind) { return KINDS[kind].name; }

ceiling_kind ceiling_kind_for(const char *isa, const nib_format *format, nib_precision precision) {
    nib_entry codes = format->planes[NIB_PLANE_CODES].entry;
    if (codes == NIB_ENTRY_NF4 || codes == NIB_ENTRY_BNB_FP4) return CEILING_F32;
    bool narrow = format->bits < 8;
    bool as_bf16 =
        precision == NIB_FAST && codes != NIB_ENTRY_F16 && multiplies_bf16(find_tier(isa));
    if (!narrow && codes != NIB_ENTRY_UNSIGNED) return as_bf16 ? CEILING_BF16 : CEILING_F32;
    if (precision == NIB_ACCURATE) return CEILING_INT16;
    bool fills_byte = !narrow || codes == NIB_ENTRY_IQ4;
    return fills_byte && find_tier(isa)->int8_products_saturate ? CEILING_INT16 : CEILING_INT8;
}

double ceiling_multiply_rate(const char *isa, ceiling_kind kind, int threads) {
    const tier *chosen = find_tier(isa);
    if (!chosen->burst[kind] || (kind == CEILING_BF16 && !multiplies_bf16(chosen))) return 0;

    int bursts = BURSTS_PER_THREAD * threads;
    double shortest = INFINITY;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        double start = seconds_now();
#pragma omp parallel for num_threads(threads) schedule(dynamic)
        for (int i = 0; i < bursts; i++) chosen->burst[kind]();
        shortest = fmin(shortest, seconds_now() - start);
    }
    int lanes = chosen->vector_bytes / KINDS[kind].operand_bytes;
    if (chosen->matrices && kind != CEILING_F32) lanes *= 2;
    return 2.0 * lanes * SUMS * TURNS * bursts / shortest;
}
