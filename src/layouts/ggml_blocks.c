// One loop, compiled for each type's fields. Vectors of 16 bytes, which every CPU has, keep up with
// memory.
#include "layouts/ggml_blocks.h"

#include "layouts/ggml_types.h"
#include "runtime/context.h"
#include "runtime/numbers.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline))
// The count is found first, since GCC drops the pragma if a sanitizer puts a check in the
// condition.
#define UNROLLED_FOR(index, count)                                                                 \
    _Pragma("GCC unroll 16") for (int index = 0, index##_end = (count); index < index##_end;       \
                                  index++)

enum { VECTOR = 16, MOST_RUN_VECTORS = 4 };
enum { AHEAD = 4096 }; // hardware prefetchers stop at the end of a page

typedef uint8_t vbyte __attribute__((vector_size(VECTOR)));
typedef uint64_t vword __attribute__((vector_size(VECTOR)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vbyte){__VA_ARGS__})
#endif

INLINE vbyte unzip(vbyte a, vbyte b, int odd) {
    return odd ? SHUFFLE(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31)
               : SHUFFLE(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}

INLINE vbyte zip(vbyte a, vbyte b, int high) {
    return high ? SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
                : SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

INLINE uint64_t load_word(const uint8_t *from, int bytes) {
    uint64_t word = 0;
    memcpy(&word, from, (size_t)bytes);
    return word;
}

INLINE vbyte load(const uint8_t *from, int bytes) {
    if (bytes < VECTOR) return (vbyte)(vword){load_word(from, bytes), 0};
    vbyte vector;
    memcpy(&vector, from, VECTOR);
    return vector;
}

INLINE void store(uint8_t *to, int bytes, vbyte vector) {
    uint64_t word = ((vword)vector)[0];
    memcpy(to, bytes < VECTOR ? (void *)&word : &vector, (size_t)smaller(bytes, VECTOR));
}

INLINE vbyte rebias(bool to_plane, vbyte bytes, uint64_t bias) {
    vbyte biases = (vbyte)(vword){bias, bias};
    return to_plane ? bytes + biases : bytes - biases;
}

// ---- Codes -----------------------------------------------------------------------------------

// Exchanges the bits under `mask` with those `distance` above them.
INLINE vword swap_bits(vword words, uint64_t mask, int distance) {
    vword moved = (words ^ words >> distance) & mask;
    return words ^ moved ^ moved << distance;
}

// Every 8 / bits bytes hold a square of entries, which this transposes.
INLINE vbyte transpose_squares(vbyte bytes, int bits) {
    vword words = (vword)bytes;
    if (bits == 4) return (vbyte)swap_bits(words, 0x00F000F000F000F0, 4);
    if (bits == 2)
        return (vbyte)swap_bits(swap_bits(words, 0x00CC00CC00CC00CC, 6), 0x0000F0F00000F0F0, 12);
    words = swap_bits(swap_bits(words, 0x00AA00AA00AA00AA, 7), 0x0000CCCC0000CCCC, 14);
    return (vbyte)swap_bits(words, 0x00000000F0F0F0F0, 28);
}

// A run of nibbles that fits one vector.
INLINE void move_short_run(bool to_plane, int span, uint8_t *run, uint8_t *plane) {
    if (to_plane) {
        vbyte bytes = transpose_squares(load(run, span), 4);
        UNROLLED_FOR (odd, 2)
            store(plane + odd * span / 2, span / 2, unzip(bytes, (vbyte){0}, odd));
    } else {
        vbyte bytes = zip(load(plane, span / 2), load(plane + span / 2, span / 2), 0);
        store(run, span, transpose_squares(bytes, 4));
    }
}

// Once the squares are transposed, each byte holds neighbours, and it remains to sort the bytes.
INLINE void move_long_run(bool to_plane, int span, int bits, uint8_t *run, uint8_t *plane) {
    const int count = span / VECTOR, half = count / 2;
    vbyte now[MOST_RUN_VECTORS] = {0}, next[MOST_RUN_VECTORS];
    UNROLLED_FOR (i, count)
        now[i] = to_plane ? transpose_squares(load(run + i * VECTOR, VECTOR), bits)
                          : load(plane + i * VECTOR, VECTOR);
    UNROLLED_FOR (round, 3 - bits / 2) {
        UNROLLED_FOR (i, count)
            next[i] = to_plane ? unzip(now[2 * i & (count - 1)], now[(2 * i + 1) & (count - 1)],
                                       i >= half)
                               : zip(now[i / 2], now[half + i / 2], i % 2);
        UNROLLED_FOR (i, count) now[i] = next[i];
    }
    UNROLLED_FOR (i, count)
        store((to_plane ? plane : run) + i * VECTOR, VECTOR,
              to_plane ? now[i] : transpose_squares(now[i], bits));
}

INLINE void move_codes(bool to_plane, struct field field, uint64_t bias, uint8_t *block,
                       uint8_t *plane) {
    const int bytes = field.count * field.bits / 8;
    const bool in_order = field.span == 1;
    const int step = in_order ? (int)smaller(bytes, VECTOR) : field.span;
    UNROLLED_FOR (i, bytes / step) {
        uint8_t *run = block + field.at + i * step, *sorted = plane + i * step;
        if (in_order)
            store(to_plane ? sorted : run, step,
                  rebias(to_plane, load(to_plane ? run : sorted, step), bias));
        else if (step <= VECTOR)
            move_short_run(to_plane, step, run, sorted);
        else
            move_long_run(to_plane, step, field.bits, run, sorted);
    }
}

// ---- Scales and the like ---------------------------------------------------------------------

INLINE bool goes_by_element(int role) {
    return role == NIB_PLANE_CODES || role == NIB_PLANE_HIGH_BITS;
}

// Of one block.
INLINE int plane_bytes(const struct block_type *type, int role) {
    int bytes = 0;
    UNROLLED_FOR (f, MOST_FIELDS) {
        struct field field = type->fields[f];
        int end = goes_by_element(role) ? field.count * field.bits / 8 : field.first + field.count;
        if ((int)field.role == role && end > bytes) bytes = end;
    }
    return bytes;
}

// `words` are the block's part of the plane. This adds bits to the side that it fills.
INLINE void move_entries(bool to_plane, struct field field, uint8_t *block, uint64_t words[2]) {
    const int per_byte = 8 / field.bits, width = (int)smaller(field.span, 8);
    const uint64_t mask = (UINT64_MAX >> (64 - 8 * width)) / 0xFF * ((1U << field.bits) - 1);
    UNROLLED_FOR (part, field.count / width) {
        int i = part * width, level = i / field.span, entry = field.first + i;
        uint8_t *bytes = block + field.at + level / per_byte * field.span + i % field.span;
        int bit = field.bit + level % per_byte * field.bits, shift = entry % 8 * 8 + field.shift;
        uint64_t word = load_word(bytes, width);
        if (to_plane) {
            words[entry / 8] |= (word >> bit & mask) << shift;
        } else {
            word |= (words[entry / 8] >> shift & mask) << bit;
            memcpy(bytes, &word, (size_t)width);
        }
    }
}

// ---- Blocks ----------------------------------------------------------------------------------

INLINE void move_plane(bool to_plane, const struct block_type *type, int role, uint8_t *block,
                       uint8_t *plane) {
    const int bytes = goes_by_element(role) ? 0 : plane_bytes(type, role);
    const uint64_t bias = type->biases[role];
    vword given = bytes && !to_plane ? (vword)rebias(false, load(plane, bytes), bias) : (vword){0};
    uint64_t words[2] = {given[0], given[1]};
    UNROLLED_FOR (f, MOST_FIELDS) {
        struct field field = type->fields[f];
        if ((int)field.role != role || !field.count) continue;
        if (goes_by_element(role))
            move_codes(to_plane, field, bias, block, plane);
        else
            move_entries(to_plane, field, block, words);
    }
    if (bytes && to_plane)
        store(plane, bytes, rebias(true, (vbyte)(vword){words[0], words[1]}, bias));
}

INLINE void move_blocks(bool to_planes, const struct block_type *type, uint8_t *blocks,
                        uint8_t *const planes[NIB_PLANE_ROLES], int64_t count) {
    const int64_t block_bytes = type->type.block_bytes;
    uint8_t *rows[NIB_PLANE_ROLES];
    memcpy(rows, planes, sizeof rows);
    if (type->type.block_columns == 1) {
        uint8_t *codes = rows[NIB_PLANE_CODES];
        memcpy(to_planes ? codes : blocks, to_planes ? blocks : codes,
               (size_t)(count * block_bytes));
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        uint8_t *block = blocks + i * block_bytes;
        UNROLLED_FOR (line, (int)divide_up(block_bytes, CACHE_LINE))
            __builtin_prefetch(block + AHEAD + line * CACHE_LINE);
        if (!to_planes) memset(block, 0, (size_t)block_bytes);
        UNROLLED_FOR (role, NIB_PLANE_ROLES) {
            const int bytes = plane_bytes(type, role);
            if (bytes) move_plane(to_planes, type, role, block, rows[role] + i * bytes);
        }
    }
}

#define DEFINE_MOVER(name, to_planes, type)                                                        \
    static void name##type(uint8_t *blocks, uint8_t *const planes[NIB_PLANE_ROLES],                \
                           int64_t count) {                                                        \
        move_blocks(to_planes, &BLOCK_TYPES[type], blocks, planes, count);                         \
    }
#define DEFINE_MOVERS(type)                                                                        \
    DEFINE_MOVER(to_planes_, true, type) DEFINE_MOVER(to_blocks_, false, type)
#define LIST_MOVERS(type) [type] = {to_planes_##type, to_blocks_##type},

EACH_BLOCK_TYPE(DEFINE_MOVERS)

struct block_movers nib_ggml_movers(int type) {
    static const struct block_movers MOVERS[] = {EACH_BLOCK_TYPE(LIST_MOVERS)};
    return MOVERS[type];
}

nib_ggml_type nib_ggml_describe(int type) {
    return (unsigned)type < COUNT(BLOCK_TYPES) ? BLOCK_TYPES[type].type : (nib_ggml_type){0};
}

int nib_ggml_type_of(const char *format) {
    for (int type = 0; format && type < (int)COUNT(BLOCK_TYPES); type++) {
        const char *held = BLOCK_TYPES[type].type.format;
        if (held && strcmp(held, format) == 0) return type;
    }
    return -1;
}
