// What layouts need: the shuffles that cpu/shuffle/shuffle.h describes, and act-order. A
// vector's 128-bit parts go through a shuffle side by side, and each is loaded and stored alone.
#ifndef NIB_CPU_SHUFFLE_KERNELS_SHUFFLES_H
#define NIB_CPU_SHUFFLE_KERNELS_SHUFFLES_H

#include "cpu/shuffle/shuffle.h"
#include "cpu/tiers/vectors.h"

enum { PARTS = LANES / 4 };

typedef uint8_t vbyte __attribute__((vector_size(VECTOR)));
typedef uint64_t vlong __attribute__((vector_size(VECTOR)));
typedef uint64_t one_part __attribute__((vector_size(16)));

// Shuffle indices that interleave some units from `first` on, of two vectors with `all` each.
#define ZIP_1(first, all) (first), (first) + (all)
#define ZIP_2(first, all) ZIP_1(first, all), ZIP_1((first) + 1, all)
#define ZIP_4(first, all) ZIP_2(first, all), ZIP_2((first) + 2, all)
#define ZIP_8(first, all) ZIP_4(first, all), ZIP_4((first) + 4, all)
#define ZIP_PART(count, half, part)                                                                \
    ZIP_##count((2 * (part) + (half)) * (count), 2 * (count) * PARTS)

#if LANES == 4
#define EACH_PART(X, ...) X(__VA_ARGS__, 0)
#elif LANES == 8
#define EACH_PART(X, ...) X(__VA_ARGS__, 0), X(__VA_ARGS__, 1)
#else
#define EACH_PART(X, ...) X(__VA_ARGS__, 0), X(__VA_ARGS__, 1), X(__VA_ARGS__, 2), X(__VA_ARGS__, 3)
#endif

#ifdef __clang__
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

#define ZIP(type, count, a, b, half) (vint) SHUFFLE(type, a, b, EACH_PART(ZIP_PART, count, half))

#define JOIN(pair) __builtin_shufflevector((pair)[0], (pair)[1], 0, 1, 2, 3)

INLINE void take_step(int level, vint *low, vint *high) {
    vint a = *low, b = *high, differing = (shift_right(a, 4) ^ b) & 0x0F0F0F0F;
    if (level == 0) *low = a ^ shift_left(differing, 4), *high = b ^ differing;
    if (level == 1) *low = ZIP(vbyte, 8, a, b, 0), *high = ZIP(vbyte, 8, a, b, 1);
    if (level == 2) *low = ZIP(vushort, 4, a, b, 0), *high = ZIP(vushort, 4, a, b, 1);
    if (level == 3) *low = ZIP(vuint, 2, a, b, 0), *high = ZIP(vuint, 2, a, b, 1);
    if (level == 4) *low = ZIP(vlong, 1, a, b, 0), *high = ZIP(vlong, 1, a, b, 1);
}

INLINE vint load_parts(uint8_t *const parts[PARTS], int64_t offset) {
    union {
        one_part part[PARTS];
        vint whole;
    } loaded;
    UNROLLED_FOR (i, PARTS) memcpy(&loaded.part[i], parts[i] + offset, sizeof(one_part));
#if LANES == 8 && __has_builtin(__builtin_shufflevector) // which keeps the parts out of memory
    return (vint)JOIN(loaded.part);
#elif LANES == 16 && __has_builtin(__builtin_shufflevector)
    return (vint)__builtin_shufflevector(JOIN(loaded.part), JOIN(loaded.part + 2), 0, 1, 2, 3, 4, 5,
                                         6, 7);
#else
    return loaded.whole;
#endif
}

INLINE void store_parts(uint8_t *const parts[PARTS], int64_t offset, vint value) {
    UNROLLED_FOR (i, PARTS) memcpy(parts[i] + offset, (uint8_t *)&value + 16 * i, 16);
}

INLINE void prefetch_share(const struct stream *stream, int round) {
    const int64_t *lines = stream->lines + round * stream->lines_per_round;
    for (int i = 0; i < stream->lines_per_round; i++) __builtin_prefetch(stream->ahead + lines[i]);
}

INLINE void run_shuffle(const char *steps, int letters, int slots, struct stream from,
                        struct stream to, int rounds) {
    for (int round = 0; round < rounds; round++) {
        prefetch_share(&from, round);
        prefetch_share(&to, round);
        uint8_t *source[PARTS], *target[PARTS];
        UNROLLED_FOR (i, PARTS) {
            source[i] = from.data + from.offsets->rounds[round * PARTS + i];
            target[i] = to.data + to.offsets->rounds[round * PARTS + i];
        }
        vint held[1 << MOST_SLOTS];
        UNROLLED_FOR (i, 1 << slots) held[i] = load_parts(source, from.offsets->vectors[i]);
        UNROLLED_FOR (n, letters / STEP_LETTERS) {
            const char *step = steps + n * STEP_LETTERS;
            int slot = 1 << step_slot(step);
            UNROLLED_FOR (i, 1 << slots) {
                if (!(i & slot)) take_step(step_level(step), &held[i], &held[i | slot]);
            }
        }
        UNROLLED_FOR (i, 1 << slots) store_parts(target, to.offsets->vectors[i], held[i]);
    }
}

// A shortest shuffle for each pair of layouts that meet. A name gives one of its uses.
// clang-format off
#define EACH_SHUFFLE(X)                                                                            \
    X(copy,                 2, "")                                                                 \
    X(transpose_words,      2, "4a 8b ")                                                           \
    X(to_gptq_8bit,         2, "1a 2b ")                                                           \
    X(to_gptq_4bit,         3, "1a 2b 4c ")                                                        \
    X(transpose_halves,     3, "2a 4b 8c ")                                                        \
    X(to_marlin_8bit,       2, "2a 4b 1a ")                                                        \
    X(gptq_to_marlin_8bit,  3, "2a 4b 1c ")                                                        \
    X(to_zeros_4bit,        2, "1a 2b 4a ")                                                        \
    X(to_zeros_8bit,        2, "1a 2b 2a ")                                                        \
    X(from_zeros_4bit,      2, "1a 2b 4b 1a ")                                                     \
    X(from_zeros_8bit,      2, "1a 2b 1a 8a ")                                                     \
    X(from_gptq_8bit,       2, "1a 2b 1b 2a ")                                                     \
    X(from_marlin_8bit,     2, "1a 4a 2b 1b ")                                                     \
    X(from_gptq_4bit,       3, "1a 2b 4c 1a ")                                                     \
    X(marlin_to_gptq_8bit,  3, "1a 2b 4c 1c ")                                                     \
    X(to_aiter_scales,      3, "1a 2b 4c 2b ")                                                     \
    X(from_aiter_scales,    3, "1a 2b 4c 4c ")                                                     \
    X(transpose_bytes,      4, "1a 2b 4c 8d ")                                                     \
    X(to_marlin_4bit,       3, "1a 2b 4c nb 2b ")                                                  \
    X(from_marlin_4bit,     3, "1a 2b 4c nc 4c ")                                                  \
    X(gptq_to_marlin_4bit,  4, "1a 2b 4c nd 2d ")                                                  \
    X(marlin_to_gptq_4bit,  4, "1a 2b 4c 8d nc ")
// clang-format on

#define DEFINE_SHUFFLE(name, slots, steps)                                                         \
    static void shuffle_##name(const struct stream *from, const struct stream *to, int rounds) {   \
        run_shuffle(steps, sizeof steps - 1, slots, *from, *to, rounds);                           \
    }
#define LIST_SHUFFLE(name, slots, steps) {steps, slots, shuffle_##name},

EACH_SHUFFLE(DEFINE_SHUFFLE)

static const struct shuffle SHUFFLES[] = {EACH_SHUFFLE(LIST_SHUFFLE)};

INLINE void gather_inputs_as(int bits, uint8_t *to, const uint8_t *from, const int32_t *order,
                             int64_t inputs) {
    enum { LINE = 4 * GATHERED_ROWS, VECTORS = LINE / VECTOR, HELD = VECTORS < 8 ? VECTORS : 8 };
    uint32_t fields = 32 / bits, top = ~0U << (32 - bits);
    for (int64_t k = 0; k < inputs; k += fields, to += LINE)
        for (int first = 0; first < LINE; first += HELD * VECTOR) {
            vuint words[HELD] = {0};
            UNROLLED_FOR (field, 32 / bits) {
                uint32_t input = (uint32_t)order[k + field], lift = ~input % fields * bits;
                const uint8_t *line = from + (int64_t)(input / fields) * LINE + first;
                UNROLLED_FOR (i, HELD)
                    words[i] = words[i] >> bits | ((vuint)load(line + i * VECTOR) << lift & top);
            }
            UNROLLED_FOR (i, HELD) store(to + first + i * VECTOR, (vint)words[i]);
        }
}

// Input k of `to` is input order[k] of `from`. Both are GATHERED_ROWS outputs in GPTQ's order.
static void gather_inputs(int bits, uint8_t *to, const uint8_t *from, const int32_t *order,
                          int64_t inputs) {
    if (bits == 4)
        gather_inputs_as(4, to, from, order, inputs);
    else
        gather_inputs_as(8, to, from, order, inputs);
}

#endif
