// The emulator's arithmetic, against the command's own f16 and bf16 and some worked examples.
#include "cuda/sm90/device.h"

extern "C" {
#include "matrix.h"
}

#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>

namespace {

int failures;

void expect(const char *what, uint32_t got, uint32_t wanted) {
    if (got != wanted && failures++ < 20) printf("FAILED %s: %#x, not %#x\n", what, got, wanted);
}

uint16_t rounded(nib_dtype dtype, double value) {
    uint16_t bits = 0;
    store_float(&bits, dtype, 0, value);
    return bits;
}

double value_of(nib_dtype dtype, uint16_t bits) { return load_float(&bits, dtype, 0); }

// Every value, every tie, and the floats on either side of each tie.
void check_conversions(nib_dtype dtype) {
    for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
        double value = value_of(dtype, bits), step = value - value_of(dtype, bits - 1);
        auto tie = float(value + step / 2);
        for (float x : {float(value), tie, std::nextafter(tie, 0.f), std::nextafter(tie, 2 * tie)})
            expect("cvt", pair_from_floats(dtype, x, -x),
                   rounded(dtype, x) | uint32_t(rounded(dtype, -x)) << 16);
        if (dtype == NIB_F16 && !std::isnan(value))
            expect("cvt.f32", std::bit_cast<uint32_t>(float_from_f16(bits)),
                   std::bit_cast<uint32_t>(float(value)));
    }
}

void check_fma(nib_dtype dtype) {
    uint64_t seed = 1;
    for (int i = 0; i < 100000; i++) {
        uint32_t a = random_below(&seed, 1 << 16), b = random_below(&seed, 1 << 16);
        uint32_t c = random_below(&seed, 1 << 16);
        double product = value_of(dtype, a) * value_of(dtype, b),
               sum = product + value_of(dtype, c);
        if (sum - product != value_of(dtype, c) || sum - value_of(dtype, c) != product) continue;
        expect("fma", pair_fma(dtype, a << 16, b << 16, c << 16) >> 16, rounded(dtype, sum));
    }
}

} // namespace

int main() {
    for (nib_dtype dtype : {NIB_F16, NIB_BF16}) {
        check_conversions(dtype);
        check_fma(dtype);
    }
    // 7 * 37 = 259 lies halfway between two bf16s, and the least addend decides.
    expect("fma of a tie", pair_fma(NIB_BF16, 0x40E040E0, 0x42144214, 0x80010001), 0x43814382);
    expect("prmt", permute_bytes(0x33221100, 0x77665544, 0xFFFF0572), 0x00557722);
    expect("prmt of signs", permute_bytes(0x00807F01, 0x000000F0, 0xCA94), 0xFFFF00F0);
    expect("ex2", std::bit_cast<uint32_t>(quick_exp2(-126)), 0x00800000);
    expect("ex2 that is subnormal", std::bit_cast<uint32_t>(quick_exp2(-127)), 0);
    expect("rcp that is subnormal", std::bit_cast<uint32_t>(quick_reciprocal(-0x1p127f)), 1U << 31);
    expect("rcp of a subnormal", std::bit_cast<uint32_t>(quick_reciprocal(0x1p-127f)), 0x7F800000);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
