// What the kernels of a product are handed: the forms of activations, and a job for each step.
#ifndef NIB_CPU_MATMUL_JOBS_H
#define NIB_CPU_MATMUL_JOBS_H

#include "cpu/matmul/weight.h"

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
    FORM_BYTES,          // 4 inputs, as 8-bit integers
    FORM_DIGITS,         // 4 inputs, as 16-bit integers in two base-255 digits, each a row of bytes
    FORM_SHORTS,         // 2 inputs, as 16-bit integers: the same sums as FORM_DIGITS
    FORM_WINOGRAD,       // the same again, for Winograd's inner product
    FORM_WINOGRAD_BYTES, // the same sums as FORM_BYTES, likewise
    FORM_FLOATS,         // 1 input
    FORM_BF16,           // 2 inputs, as bf16
    FORMS
};

// Kernels read a nib_element, or weights that have been widened: decoded ahead into their form.
// Either has other kernels if it is in sub-blocks.
enum { WIDENED = ELEMENTS, IN_SUB_BLOCKS, SOURCES = 2 * IN_SUB_BLOCKS };

enum {
    INT2_IN_SUB_BLOCKS = IN_SUB_BLOCKS + NIB_ELEMENT_INT2,
    INT3_IN_SUB_BLOCKS = IN_SUB_BLOCKS + NIB_ELEMENT_INT3,
    INT4_IN_SUB_BLOCKS = IN_SUB_BLOCKS + NIB_ELEMENT_INT4,
    INT5_IN_SUB_BLOCKS = IN_SUB_BLOCKS + NIB_ELEMENT_INT5,
    INT6_IN_SUB_BLOCKS = IN_SUB_BLOCKS + NIB_ELEMENT_INT6,
    IQ4_IN_SUB_BLOCKS = IN_SUB_BLOCKS + NIB_ELEMENT_IQ4,
    WIDENED_IN_SUB_BLOCKS = IN_SUB_BLOCKS + WIDENED,
};

static inline int source_of(const nib_format *format, bool widened) {
    return (has_sub_blocks(format) ? IN_SUB_BLOCKS : 0) +
           (widened ? WIDENED : (int)format->element);
}

static inline int without_sub_blocks(int source) {
    return source >= IN_SUB_BLOCKS ? source - IN_SUB_BLOCKS : source;
}

// A codebook counts, since its values are multiples of one number.
FOLDABLE bool has_integer_values(int element) {
    return is_integer(element) || has_codebook(element);
}

FOLDABLE bool comes_in_sub_blocks(int element) {
    return has_integer_values(element) && element != NIB_ELEMENT_E2M1 && element_bits(element) < 8;
}

// Whether its integer values take all 8 bits, and so decode as too large by 128.
FOLDABLE bool fills_byte(int element) {
    return element == NIB_ELEMENT_IQ4 || (is_integer(element) && element_bits(element) == 8);
}

static inline bool is_float_form(enum form form) { return form >= FORM_FLOATS; }

static inline bool is_byte_form(enum form form) {
    return form == FORM_BYTES || form == FORM_WINOGRAD_BYTES;
}

static inline bool is_short_form(enum form form) {
    return form == FORM_SHORTS || form == FORM_WINOGRAD;
}

static inline int steps_per_unit(enum form form) {
    if (form == FORM_FLOATS) return UNIT;
    return is_short_form(form) || form == FORM_BF16 ? UNIT / 2 : UNIT / 4;
}

static inline int digits_of(enum form form) { return form == FORM_DIGITS ? 2 : 1; }

// Of one row's prepared activations.
static inline int64_t unit_bytes(enum form form) {
    return (int64_t)steps_per_unit(form) * digits_of(form) * 4;
}

// Whether sums come out too large, by a term of the weights alone and one of the activations alone.
static inline bool has_excess(enum form form) {
    return form == FORM_WINOGRAD || form == FORM_WINOGRAD_BYTES;
}

// The size of a widened segment's header, in steps.
static inline int header_steps(enum form form) { return has_excess(form) ? 3 : 2; }

// What the integer forms note about each segment of each row: a 32-bit word each. Only digits have
// a second start.
enum note { NOTE_START, NOTE_SECOND_START, NOTE_SUM, NOTE_SCALE, NOTES };

// How many notes a form has before this one.
static inline int notes_before(enum form form, enum note note) {
    if (is_float_form(form)) return 0;
    return (int)note - (note > NOTE_SECOND_START && digits_of(form) == 1);
}

// A sub-block has notes of its own, up to this one. Its sum is a float, and only minimums need it.
static inline enum note sub_block_notes_end(nib_zero_kind zero) {
    return zero == NIB_ZERO_OFFSET ? NOTE_SCALE : NOTE_SUM;
}

// The prepared activations of a tile's rows are one stream. Each segment has [note][row], and then
// [unit][row][unit_bytes], which input_offset() rearranges for a matrix instruction. If it has
// sub-blocks, then each of those is laid out so, and the segment's scales follow the last.
struct tile_input {
    uint8_t *data;
    int rows;
};

// What one row takes of that stream.
static inline int64_t input_bytes(const struct cpu_weight *weight, enum form form, int64_t segments,
                                  int64_t units) {
    int64_t notes = segments * notes_before(form, NOTES);
    if (weight->sub_block_units)
        notes = segments + sub_blocks_in(weight, units) *
                               notes_before(form, sub_block_notes_end(weight->common.format.zero));
    return notes * 4 + units * unit_bytes(form);
}

static inline uint8_t *segment_input(const struct cpu_weight *weight, struct tile_input input,
                                     enum form form, const struct layout *layout, int64_t segment) {
    return input.data +
           input.rows * input_bytes(weight, form, segment, layout->segments[segment].first_unit);
}

// Where one input's weights lie in a panel.
struct input_place {
    uint32_t unit, header;     // byte offsets
    uint16_t index, sub_block; // within those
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
    float least;  // magnitude above zero, as multiplied; only FORM_BF16 notes it
};

struct row_job {
    const struct cpu_weight *weight;
    const struct layout *layout;
    const float *margins; // NULL if no row can lack them
    nib_precision precision;
    enum form form;
    bool widens;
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
    const struct cpu_weight *weight;
    const struct layout *layout;
    nib_range segments;
    struct tile_input input;
    const uint8_t *panel; // or the widened form of these segments
    int64_t stream_bytes; // from `panel` to the next that a kernel of few rows reads along with it
    uint8_t *widened;     // where these segments go, if they are to be widened

    const uint8_t *prefetch;
    int64_t prefetch_pace; // bytes per unit
    float *sums;           // with rows STRIP_PANELS panels apart
};

typedef void tile_kernel(const struct tile_job *job);

// Turns a tile's sums into outputs.
struct finish_job {
    const struct cpu_weight *weight;
    int64_t expert, panel, rows;
    float *sums; // which it may change
    const struct row_state *states;
    const nib_matrix *bias; // may be NULL
    nib_dtype dtype;
};

#endif
