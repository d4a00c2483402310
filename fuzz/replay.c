// Runs a target without libFuzzer: on each file that is named, and then on seeded random bytes.
#include "support.h"

#include <stdio.h>

enum { MOST_BYTES = 1 << 16, RANDOM_INPUTS = 400, RANDOM_BYTES = 96 };

int main(int count, char **arguments) {
    static uint8_t data[MOST_BYTES];
    for (int at = 1; at < count; at++) {
        puts(arguments[at]);
        fflush(stdout);
        FILE *file = fopen(arguments[at], "rb");
        REQUIRE(file);
        const size_t size = fread(data, 1, sizeof data, file);
        REQUIRE(feof(file) && fclose(file) == 0);
        LLVMFuzzerTestOneInput(data, size);
    }
    for (uint64_t seed = 0; seed < RANDOM_INPUTS; seed++) {
        fill_randomly(data, RANDOM_BYTES, seed);
        LLVMFuzzerTestOneInput(data, RANDOM_BYTES);
    }
    return 0;
}
