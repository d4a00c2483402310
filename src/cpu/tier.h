// What an instruction set provides: one table of kernels, all compiled from src/cpu/kernels.
// A kernel is a pure function over part of the output. It allocates nothing and starts no threads.
#ifndef NIB_CPU_TIER_H
#define NIB_CPU_TIER_H

#include "conventions/tile.h"
#include "cpu/weight.h"
#include "runtime/numbers.h"

enum {
    PANEL_VECTORS = 2,
    MOST_TILE_ROWS = 12,
    MOST_STREAMS = 2,
    STRIP_PANELS = 4, // panels that pass over a chunk of activations while it is in cache
    OUTLIER_WINDOW = 32,
    OUTLIERS_PER_WINDOW = 4,
    DIGIT_BASE = 255, // with 256, a digit of -128 could overflow a tier's 16-bit sums
    LARGEST_DIGIT = 127,
    LARGEST_SHORT = LARGEST_DIGIT * DIGIT_BASE + LARGEST_DIGIT,
};

// How activations meet weights. A 32-bit word of activations is broadcast and multiplied by a
// vector of decoded weights, so a form says how many inputs one such step covers.
enum form {
    FORM_BYTES,   // 4 inputs, as 8-bit integers
    FORM_DIGITS,  // 4 inputs, as 16-bit integers in two base-255 digits, each a row of bytes
    FORM_SHORTS,  // 2 inputs, as 16-bit integers: the same sums as FORM_DIGITS
    FORM_CROSSED, // the same again, in three multiplies for four: see kernels/crossed.h
    FORM_FLOATS,  // 1 input
    FORM_PAIRS,   // 2 inputs, as bf16
    FORMS
};

// Kernels read a nib_element, or weights that have been widened: decoded ahead into their form.
enum { WIDENED = NIB_ELEMENT_F16 + 1, SOURCES };

// E2M1 counts, since twice its values are integers.
static inline bool has_integer_values(int element) {
    return element == NIB_ELEMENT_E2M1 || is_integer((nib_element)element);
}

static inline bool is_float_form(enum form form) { return form >= FORM_FLOATS; }

static inline bool is_short_form(enum form form) {
    return form == FORM_SHORTS || form == FORM_CROSSED;
}

static inline int steps_per_unit(enum form form) {
    if (form == FORM_FLOATS) return UNIT;
    return is_short_form(form) || form == FORM_PAIRS ? UNIT / 2 : UNIT / 4;
}

static inline int digits_of(enum form form) { return form == FORM_DIGITS ? 2 : 1; }

// Of one row's prepared activations.
static inline int64_t unit_bytes(enum form form) {
    return (int64_t)steps_per_unit(form) * digits_of(form) * 4;
}

// The size of a widened segment's header, in steps.
static inline int header_steps(enum form form) { return form == FORM_CROSSED ? 3 : 2; }

// What the integer forms note about each segment of each row: a 32-bit word each.
enum note { NOTE_SCALE, NOTE_SUM, NOTE_START, NOTE_SECOND_START, NOTES };

static inline int notes_of(enum form form) {
    return is_float_form(form) ? 0 : NOTE_START + digits_of(form);
}

// The prepared activations of a tile's rows are one stream. Each segment has [row][note], and then
// [unit][row][unit_bytes], which input_offset() rearranges for a matrix instruction.
struct tile_input {
    uint8_t *data;
    int rows;
};

static inline uint8_t *segment_input(struct tile_input input, enum form form,
                                     const struct layout *layout, int64_t segment) {
    int64_t units = layout->segments[segment].first_unit;
    return input.data + input.rows * (segment * notes_of(form) * 4 + units * unit_bytes(form));
}

// Where one input's weights lie in a panel.
struct input_place {
    uint32_t codes, header; // as in its segment, but `codes` is of the word that holds it
    int32_t shift;
};

// An activation too large to share a scale with its neighbours. It is multiplied on its own.
struct outlier {
    struct input_place place;
    float value;
};

enum { WHOLE_ROW = -1 }; // as a count of outliers: every input is multiplied on its own

// What finishing a row needs to know about its preparation.
struct row_state {
    union {
        struct outlier *outliers;
        float *floats; // if the count is WHOLE_ROW
    };
    int64_t outlier_count;
    void *y;      // where the row goes
    float factor; // undoes the scaling of an extreme row; NaN if the row is not finite
    float least;  // magnitude above zero, as multiplied; only FORM_PAIRS notes it
};

struct row_job {
    const nib_weight *weight;
    const struct layout *layout;
    const float *margins; // NULL if no row can lack them
    nib_precision precision;
    enum form form;
    const void *x, *next_x; // the next row is only prefetched
    nib_dtype dtype;
    float *values; // scratch, with room as row_room() says
    float *spare;  // as much again; `x` may lie here
    struct tile_input tile;
    int row; // within the tile
    struct row_state *state;
};

// Adds the products of some segments to sums[row][panel][output], which start with the first.
struct tile_job {
    const nib_weight *weight;
    const struct layout *layout;
    nib_range segments;
    struct tile_input input;
    const uint8_t *panel; // or the widened form of these segments
    int64_t stream_bytes; // from `panel` to the next that a kernel of few rows reads along with it

    const uint8_t *prefetch;
    int64_t prefetch_pace; // bytes per unit
    float *sums;           // with rows STRIP_PANELS panels apart
};

typedef void tile_kernel(const struct tile_job *job);

// Turns a tile's sums into outputs.
struct finish_job {
    const nib_weight *weight;
    int64_t expert, panel, rows;
    const float *sums;
    const struct row_state *states;
    const nib_matrix *bias; // may be NULL

    nib_dtype dtype;
};

struct quantize_job {
    const nib_matrix *weights;
    const struct view *target;
    nib_rounding rounding;
    const int32_t *block_maxima; // [expert][scale row][scale column], if blocks span rows
    const uint8_t *codes_place;  // if not NULL, where the target's codes go next, as one piece
};

struct tier {
    const char *name;
    int lanes;

    // How to multiply a batch; tiers/portable.c explains each.
    int chunk_bytes, fast_segment_units;
    bool splits_sums;
    int (*tile_rows)(enum form form, bool widened);
    enum form (*form_for)(int element, nib_precision precision, int64_t rows);

    int (*streams_for)(enum form form, int rows);
    bool (*widens)(const nib_weight *weight, enum form form, int64_t rows);

    void (*prepare_row)(const struct row_job *job);
    void (*widen)(const struct tile_job *job, enum form form, uint8_t *widened);
    tile_kernel *multiply[SOURCES][FORMS][MOST_TILE_ROWS];
    // Sets a panel's sums for one row, in f32 throughout.
    void (*multiply_floats)(const nib_weight *weight, int64_t expert, int64_t panel,
                            const float *floats, float *sums);
    void (*finish)(const struct finish_job *job);
    void (*unpack_panel)(const struct unpack_job *job, int64_t panel);
    // The largest sampled magnitudes, as [class][position]; see cpu/margins.h.
    void (*sample_peaks)(const nib_weight *weight, int64_t expert, float *peaks);

    // Each is given scratch of the size that its driver reserves for a worker.
    void (*pack_panel)(const struct pack_job *job, int64_t expert, int64_t panel, void *scratch);
    void (*quantize_rows)(const struct quantize_job *job, int64_t expert, int64_t first_row,
                          void *scratch);
    void (*dequantize_row)(const struct view *source, int64_t expert, int64_t row,
                           const nib_matrix *weights, void *scratch);
    // As bits. Values that are not finite count only if `finite_only` is false.
    int32_t (*largest_magnitude)(const void *values, nib_dtype dtype, int64_t count,
                                 bool finite_only);
    float (*global_scale_for)(float largest_magnitude);
    const struct network *networks; // for layouts, from the shortest
    void (*gather_inputs)(int bits, uint8_t *to, const uint8_t *from, const int32_t *order,
                          int64_t inputs);
    void (*transpose_tile)(enum transposing kind, const struct tile_side *to,
                           const struct tile_side *from);

    void (*convert)(void *to, nib_dtype to_dtype, const void *from, nib_dtype from_dtype,
                    int64_t count);
    void (*activate)(const struct gating *gating, const float *gate_up, float factor, float *result,
                     int64_t count);
    void (*add_scaled)(float *sums, const float *values, float factor, int64_t count);
    void (*score)(nib_scoring scoring, const float *logits, float *scores, int64_t count);
};

static inline int64_t panel_width(const struct tier *tier) {
    return (int64_t)PANEL_VECTORS * tier->lanes;
}

// Floats of room for a row of `count`: UNIT in front for a lead, and whole blocks of windows.
static inline int64_t row_room(const struct tier *tier, int64_t count) {
    return UNIT + round_up(count + UNIT, (int64_t)OUTLIER_WINDOW * tier->lanes);
}

// The quantizer takes `lanes` rows at a time, in windows of whole blocks.
static inline int64_t quantizer_window(const struct view *target) {
    int64_t columns = target->arrays.columns, width = target->format.block_columns;
    if (!width) width = target->format.block_rows == 1 ? columns : UNIT;
    return smaller(round_up(256, width), columns);
}

// The tiers that this machine runs, from the least; NULL past the last.
const struct tier *nib_tier_at(size_t index);

// The best tier that this machine runs and that is no higher than `cap`; NULL for an unknown name.
const struct tier *nib_tier_up_to(const char *cap);

#endif
