// Transposes planes a tile at a time, in 128-bit vectors, which every processor has.
//
// Rows are often a power of two apart, and so evict each other from the caches. A tile is therefore
// copied in whole runs to the stack, transposed there, and copied out in whole runs.
#include "conventions/moves.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef uint8_t vbyte __attribute__((vector_size(16), aligned(1)));
typedef uint16_t vhalf __attribute__((vector_size(16)));
typedef uint32_t vword __attribute__((vector_size(16)));

enum { VECTOR = sizeof(vbyte), RUN = 256 };

// Interleaves the entries of the low or the high halves of two vectors.
INLINE vbyte zip(int entry_bytes, bool high, vbyte a, vbyte b) {
    if (entry_bytes == 4)
        return (vbyte)(high ? __builtin_shufflevector((vword)a, (vword)b, 2, 6, 3, 7)
                            : __builtin_shufflevector((vword)a, (vword)b, 0, 4, 1, 5));
    if (entry_bytes == 2)
        return (vbyte)(high
                           ? __builtin_shufflevector((vhalf)a, (vhalf)b, 4, 12, 5, 13, 6, 14, 7, 15)
                           : __builtin_shufflevector((vhalf)a, (vhalf)b, 0, 8, 1, 9, 2, 10, 3, 11));
    return high ? __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14,
                                          30, 15, 31)
                : __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7,
                                          23);
}

// Transposes the square whose rows are one vector each.
INLINE void transpose_square(int entry_bytes, uint8_t *to, int64_t to_stride, const uint8_t *from,
                             int64_t from_stride) {
    int side = VECTOR / entry_bytes;
    vbyte rows[VECTOR], zipped[VECTOR];
    UNROLL for (int i = 0; i < side; i++) rows[i] = *(const vbyte *)(from + i * from_stride);
    UNROLL for (int round = 1; round < side; round *= 2) {
        UNROLL for (int i = 0; i < side; i++) zipped[i] =
            zip(entry_bytes, i % 2, rows[i / 2], rows[i / 2 + side / 2]);
        UNROLL for (int i = 0; i < side; i++) rows[i] = zipped[i];
    }
    UNROLL for (int i = 0; i < side; i++) * (vbyte *)(to + i * to_stride) = rows[i];
}

INLINE void copy_run(uint8_t *to, const uint8_t *from, int64_t bytes, int64_t whole) {
    if (bytes != whole) {
        memcpy(to, from, (size_t)bytes);
        return;
    }
    UNROLL for (int64_t at = 0; at < whole; at += VECTOR) * (vbyte *)(to + at) =
        *(const vbyte *)(from + at);
}

INLINE void prefetch_run(const uint8_t *run, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(run + at, 0, 2);
}

struct tiling {
    nib_plane to, from;
    struct extent extent;
    int64_t tile_rows, tile_columns;
};

struct tile {
    int64_t expert, row, column, rows, columns;
};

static struct tile tile_at(const struct tiling *tiling, int64_t item) {
    const struct extent *extent = &tiling->extent;
    int64_t across = divide_up(extent->columns, tiling->tile_columns);
    int64_t down = divide_up(extent->rows, tiling->tile_rows);
    int64_t row = item / across % down * tiling->tile_rows;
    int64_t column = item % across * tiling->tile_columns;
    return (struct tile){item / across / down, row, column,
                         smaller(tiling->tile_rows, extent->rows - row),
                         smaller(tiling->tile_columns, extent->columns - column)};
}

static void run_tiles(const nib_context *context, const struct tiling *tiling, item_step *step) {
    const struct extent *extent = &tiling->extent;
    int64_t tiles = extent->experts * divide_up(extent->rows, tiling->tile_rows) *
                    divide_up(extent->columns, tiling->tile_columns);
    nib_for_each(context, tiles, RUN * RUN / 4, step, tiling);
}

// ---- Whole entries ---------------------------------------------------------------------------

INLINE bool transpose_tile(int entry_bytes, const struct tiling *tiling, int64_t item) {
    struct tile tile = tile_at(tiling, item);
    int64_t side = VECTOR / entry_bytes;
    _Alignas(CACHE_LINE) uint8_t in[RUN / 2][RUN], out[VECTOR][RUN];
    for (int64_t r = 0; r < tile.rows; r++) {
        const uint8_t *run =
            plane_row(&tiling->from, tile.expert, tile.row + r) + tile.column * entry_bytes;
        prefetch_run(run + RUN, RUN);
        copy_run(in[r], run, tile.columns * entry_bytes, RUN);
    }
    for (int64_t c = 0; c < tile.columns; c += side) {
        for (int64_t r = 0; r < tile.rows; r += side)
            transpose_square(entry_bytes, &out[0][r * entry_bytes], RUN, &in[r][c * entry_bytes],
                             RUN);
        for (int64_t i = 0; i < smaller(side, tile.columns - c); i++) {
            uint8_t *run =
                plane_row(&tiling->to, tile.expert, tile.column + c + i) + tile.row * entry_bytes;
            prefetch_run(run + tiling->tile_columns * tiling->to.row_bytes, RUN);
            copy_run(run, out[i], tile.rows * entry_bytes, RUN);
        }
    }
    return true;
}

static bool transpose_halves(const void *tiling, int64_t item) {
    return transpose_tile(2, tiling, item);
}
static bool transpose_words(const void *tiling, int64_t item) {
    return transpose_tile(4, tiling, item);
}

void nib_transpose(const nib_context *context, nib_plane to, nib_plane from, struct extent extent,
                   int64_t entry_bytes) {
    struct tiling tiling = {to, from, extent, RUN / entry_bytes, RUN / entry_bytes};
    run_tiles(context, &tiling, entry_bytes == 2 ? transpose_halves : transpose_words);
}

// ---- AWQ's nibbles ---------------------------------------------------------------------------

// Two rows of AWQ's bytes, with their nibbles exchanged, are two rows of plain bytes: one for the
// outputs in the low nibbles and one for those in the high. What is left is to transpose bytes.
enum { PAIRS = 128, AWQ_RUN = 128 };

INLINE void exchange_nibbles(uint8_t *low, uint8_t *high, const uint8_t *even, const uint8_t *odd) {
    UNROLL for (int at = 0; at < AWQ_RUN; at += VECTOR) {
        vword a = (vword) * (const vbyte *)(even + at), b = (vword) * (const vbyte *)(odd + at);
        vword moved = (a >> 4 ^ b) & 0x0F0F0F0F;
        *(vbyte *)(low + at) = (vbyte)(a ^ moved << 4);
        *(vbyte *)(high + at) = (vbyte)(b ^ moved);
    }
}

// The output that a nibble of one of AWQ's bytes holds.
INLINE int64_t output_of(int64_t byte, int64_t nibble) {
    return byte / 4 * 8 + byte % 2 * 4 + byte % 4 / 2 + 2 * nibble;
}

// Here a tile's rows are pairs of inputs and its columns are AWQ's bytes.
static bool unpack_awq_tile(const void *job, int64_t item) {
    const struct tiling *tiling = job;
    struct tile tile = tile_at(tiling, item);
    _Alignas(CACHE_LINE) uint8_t in[2][PAIRS][AWQ_RUN], out[VECTOR][PAIRS];
    for (int64_t r = 0; r < tile.rows; r++) {
        const uint8_t *runs[2];
        for (int i = 0; i < 2; i++) {
            runs[i] = plane_row(&tiling->from, tile.expert, 2 * (tile.row + r) + i) + tile.column;
            prefetch_run(runs[i] + AWQ_RUN, AWQ_RUN);
            if (tile.columns < AWQ_RUN) runs[i] = memcpy(in[i][r], runs[i], (size_t)tile.columns);
        }
        exchange_nibbles(in[0][r], in[1][r], runs[0], runs[1]);
    }
    for (int64_t c = 0; c < tile.columns; c += VECTOR)
        for (int nibble = 0; nibble < 2; nibble++) {
            for (int64_t r = 0; r < tile.rows; r += VECTOR)
                transpose_square(1, &out[0][r], PAIRS, &in[nibble][r][c], AWQ_RUN);
            for (int64_t i = 0; i < smaller(VECTOR, tile.columns - c); i++) {
                uint8_t *run =
                    plane_row(&tiling->to, tile.expert, output_of(tile.column + c + i, nibble)) +
                    tile.row;
                prefetch_run(run + 2 * AWQ_RUN * tiling->to.row_bytes, PAIRS);
                copy_run(run, out[i], tile.rows, PAIRS);
            }
        }
    return true;
}

static bool pack_awq_tile(const void *job, int64_t item) {
    const struct tiling *tiling = job;
    struct tile tile = tile_at(tiling, item);
    _Alignas(CACHE_LINE) uint8_t in[VECTOR][PAIRS], out[2][PAIRS][AWQ_RUN];
    for (int64_t c = 0; c < tile.columns; c += VECTOR)
        for (int nibble = 0; nibble < 2; nibble++) {
            for (int64_t i = 0; i < smaller(VECTOR, tile.columns - c); i++) {
                const uint8_t *run =
                    plane_row(&tiling->from, tile.expert, output_of(tile.column + c + i, nibble)) +
                    tile.row;
                prefetch_run(run + 2 * AWQ_RUN * tiling->from.row_bytes, PAIRS);
                copy_run(in[i], run, tile.rows, PAIRS);
            }
            for (int64_t r = 0; r < tile.rows; r += VECTOR)
                transpose_square(1, &out[nibble][r][c], AWQ_RUN, &in[0][r], PAIRS);
        }
    for (int64_t r = 0; r < tile.rows; r++) {
        exchange_nibbles(out[0][r], out[1][r], out[0][r], out[1][r]);
        for (int i = 0; i < 2; i++) {
            uint8_t *run =
                plane_row(&tiling->to, tile.expert, 2 * (tile.row + r) + i) + tile.column;
            prefetch_run(run + AWQ_RUN, AWQ_RUN);
            copy_run(run, out[i][r], tile.columns, AWQ_RUN);
        }
    }
    return true;
}

static struct tiling awq_tiling(nib_plane to, nib_plane from, struct extent extent) {
    return (struct tiling){
        to, from, {extent.experts, extent.columns / 2, extent.rows / 2}, PAIRS, AWQ_RUN};
}

void nib_unpack_awq(const nib_context *context, nib_plane plain, nib_plane awq,
                    struct extent extent) {
    struct tiling tiling = awq_tiling(plain, awq, extent);
    run_tiles(context, &tiling, unpack_awq_tile);
}

void nib_pack_awq(const nib_context *context, nib_plane plain, nib_plane awq,
                  struct extent extent) {
    struct tiling tiling = awq_tiling(awq, plain, extent);
    run_tiles(context, &tiling, pack_awq_tile);
}

// ---- The public call -------------------------------------------------------------------------

static nib_plane plane_of(const nib_matrix *matrix) {
    return (nib_plane){.data = matrix->data,
                       .row_bytes = matrix->stride * dtype_bytes(matrix->dtype)};
}

nib_status nib_transpose_matrix(nib_context *context, const nib_matrix *x, const nib_matrix *y) {
    REQUIRE_CONTEXT(context);
    TRY(nib_require_host(context));
    nib_matrix from, to;
    TRY(nib_check_matrix(context, "x", x, ANY, ANY, &from));
    TRY(nib_check_matrix(context, "y", y, from.columns, from.rows, &to));
    REQUIRE(context, to.dtype == from.dtype, "y has dtype %d, but x has %d", (int)to.dtype,
            (int)from.dtype);
    struct region source = matrix_region("x", &from);
    TRY(nib_check_apart(context, matrix_region("y", &to), &source, 1));
    nib_transpose(context, plane_of(&to), plane_of(&from),
                  (struct extent){1, from.rows, from.columns}, dtype_bytes(from.dtype));
    return NIB_OK;
}
