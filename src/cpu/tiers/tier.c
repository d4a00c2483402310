#include "cpu/tiers/tier.h"

#include "runtime/system.h"

#include <string.h>

extern const struct tier nib_tier_portable;

static bool always(void) { return true; }

#if defined(__x86_64__)
#include <cpuid.h>

extern const struct tier nib_tier_avx2, nib_tier_avxvnni, nib_tier_avx512;

// The compiler's test also checks that the operating system saves the wide registers. Every CPU
// with AVX2 and FMA has F16C.
static bool runs_avx2(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

// Only recent compilers know this feature by name.
static bool runs_avxvnni(void) {
    unsigned eax = 0, unused = 0;
    return runs_avx2() && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) &&
           (eax & bit_AVXVNNI);
}

static bool runs_avx512(void) {
    return runs_avx2() && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni") &&
           __builtin_cpu_supports("gfni");
}
#elif defined(__aarch64__)
extern const struct tier nib_tier_dotprod, nib_tier_i8mm;

static bool runs_dotprod(void) { return nib_system_has(ARM_DOTPROD); }
static bool runs_i8mm(void) { return runs_dotprod() && nib_system_has(ARM_I8MM); }
#endif

static const struct {
    const struct tier *tier;
    bool (*runs)(void);
} TIERS[] = {
    {&nib_tier_portable, always},
#if defined(__x86_64__)
    {&nib_tier_avx2, runs_avx2},
    {&nib_tier_avxvnni, runs_avxvnni},
    {&nib_tier_avx512, runs_avx512},
#elif defined(__aarch64__)
    {&nib_tier_dotprod, runs_dotprod},
    {&nib_tier_i8mm, runs_i8mm},
#endif
};

const struct tier *nib_tier_at(size_t index) {
    for (size_t i = 0; i < COUNT(TIERS); i++)
        if (TIERS[i].runs() && index-- == 0) return TIERS[i].tier;
    return NULL;
}

const struct tier *nib_tier_up_to(const char *cap) {
    const struct tier *best = NULL;
    for (size_t i = 0; i < COUNT(TIERS); i++) {
        if (TIERS[i].runs()) best = TIERS[i].tier;
        if (cap && strcmp(cap, TIERS[i].tier->name) == 0) return best;
    }
    return cap ? NULL : best;
}
