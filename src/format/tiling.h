// Where an entry lies in each layout, for the CPU and the GPU alike.
//
// Every layout is a grid of tiles whose sides are powers of two, and an entry's place in its tile
// is made of bits of its row and its column. So the order of those bits says it all.
#ifndef NIB_FORMAT_TILING_H
#define NIB_FORMAT_TILING_H

#include "format/anywhere.h"

#include <stdint.h>

// Rows are outputs. Columns are inputs, or groups of them.
enum axis { ROWS, COLUMNS };

enum { AXIS_BITS = 16, MOST_TILE_BITS = 10 };

// A bit of a row's number or of a column's. Divided by AXIS_BITS, it gives its axis.
// clang-format off
enum index_bit {
    R0 = 0,         R1, R2, R3, R4, R5, R6,
    C0 = AXIS_BITS, C1, C2, C3,
};
// clang-format on

struct tiling {
    enum axis along; // tiles follow one another along this axis, to make a line
    int count;
    uint8_t order[MOST_TILE_BITS]; // from the least significant
};

// clang-format off
#define TILING static const struct tiling __attribute__((unused))
TILING ROW_MAJOR      = {COLUMNS, 0, {0}};
TILING COLUMN_MAJOR   = {ROWS,    0, {0}};
TILING AITER_WEIGHT   = {COLUMNS, 8, {C0, C1, C2, C3, R0, R1, R2, R3}};
TILING AITER_SCALES   = {COLUMNS, 8, {R4, C2, R0, R1, R2, R3, C0, C1}};
TILING NVIDIA_SCALES  = {COLUMNS, 9, {C0, C1, R5, R6, R0, R1, R2, R3, R4}};
TILING GPTQ_4BIT      = {ROWS,    3, {C0, C1, C2}};
TILING GPTQ_8BIT      = {ROWS,    2, {C0, C1}};
TILING MARLIN_4BIT    = {ROWS,   10, {C3, R3, C0, R4, R5, C1, C2, R0, R1, R2}};
TILING MARLIN_8BIT    = {ROWS,   10, {C3, C0, R3, R4, R5, C1, C2, R0, R1, R2}};
TILING MARLIN_GROUPS  = {ROWS,    6, {R3, R4, R5, R0, R1, R2}};
TILING MARLIN_CHANNEL = {ROWS,    5, {R0, R3, R4, R1, R2}};
TILING MARLIN_BYTES   = {ROWS,    6, {R4, R3, R5, R0, R1, R2}}; // byte scales, 8-bit zero points
TILING MARLIN_NIBBLES = {ROWS,    6, {R4, R5, R3, R0, R1, R2}}; // 4-bit zero points
// clang-format on

struct place {
    int64_t row, column;
};

ANYWHERE int64_t on_axis(struct place place, int axis) {
    return axis == ROWS ? place.row : place.column;
}

// `place`, moved by `steps` along an axis.
ANYWHERE struct place moved(struct place place, int axis, int64_t steps) {
    if (axis == ROWS)
        place.row += steps;
    else
        place.column += steps;
    return place;
}

// A tile is 2 to this power long on the axis.
ANYWHERE int tile_bits(const struct tiling *tiling, int axis) {
    int bits = 0;
    for (int i = 0; i < tiling->count; i++) bits += tiling->order[i] / AXIS_BITS == axis;
    return bits;
}

// A stack of arrays in memory.
struct side {
    struct tiling tiling;
    int bits;          // of an entry: 4, 8 or 16
    struct place size; // whole tiles
    int64_t line_bytes, expert_bytes;
    uint8_t *data;
    int64_t gate_rows; // if not 0, memory has this many gate rows and then as many up rows
};

// AITER takes gate and up rows by turns, in runs of this many.
enum { GATE_RUN = 16 };

ANYWHERE int64_t interleaved_row(int64_t gate_rows, int64_t row) {
    if (!gate_rows) return row;
    int64_t is_up = row >= gate_rows, within = row - is_up * gate_rows;
    return (within / GATE_RUN * 2 + is_up) * GATE_RUN + within % GATE_RUN;
}

ANYWHERE int64_t separated_row(int64_t gate_rows, int64_t row) {
    if (!gate_rows) return row;
    return row / GATE_RUN % 2 * gate_rows + row / (2 * GATE_RUN) * GATE_RUN + row % GATE_RUN;
}

// In bits, from the start of an expert.
ANYWHERE int64_t offset_of(const struct side *side, struct place place) {
    const struct tiling *tiling = &side->tiling;
    int64_t entry = 0;
    place.row = separated_row(side->gate_rows, place.row);
    struct place tile = place;
    for (int i = 0; i < tiling->count; i++) {
        int axis = tiling->order[i] / AXIS_BITS;
        entry |= (on_axis(place, axis) >> tiling->order[i] % AXIS_BITS & 1) << i;
        tile.row >>= axis == ROWS;
        tile.column >>= axis == COLUMNS;
    }
    entry |= on_axis(tile, tiling->along) << tiling->count;
    return on_axis(tile, !tiling->along) * side->line_bytes * 8 + entry * side->bits;
}

// The inverse, for an entry counted from the start of its line.
ANYWHERE struct place place_of(const struct side *side, int64_t line, int64_t entry) {
    const struct tiling *tiling = &side->tiling;
    int along = tiling->along;
    struct place place = {0, 0};
    place = moved(place, along, entry >> tiling->count << tile_bits(tiling, along));
    place = moved(place, !along, line << tile_bits(tiling, !along));
    for (int i = 0; i < tiling->count; i++)
        place = moved(place, tiling->order[i] / AXIS_BITS,
                      (entry >> i & 1) << tiling->order[i] % AXIS_BITS);
    place.row = interleaved_row(side->gate_rows, place.row);
    return place;
}

// The lines that some rows and columns take, and the bytes of each.
ANYWHERE int64_t lines_in(const struct side *side, struct place size) {
    int across = !side->tiling.along;
    return on_axis(size, across) >> tile_bits(&side->tiling, across);
}

ANYWHERE int64_t line_bits_in(const struct side *side, struct place size) {
    int along = side->tiling.along;
    return (on_axis(size, along) << tile_bits(&side->tiling, !along)) * side->bits;
}

#endif
