// Reads the weights of a single input out of a packed panel.
#ifndef NIB_CPU_MATMUL_KERNELS_COLUMN_H
#define NIB_CPU_MATMUL_KERNELS_COLUMN_H

#include "cpu/matmul/kernels/sub_blocks.h"

INLINE struct input_place unit_place(const struct cpu_weight *weight, const struct layout *layout,
                                     int64_t unit) {
    const struct segment *segment = &layout->segments[layout->segment_of_unit[unit]];
    uint32_t within = (uint32_t)unit - segment->first_unit;
    return (struct input_place){
        .unit = segment->codes + within * (uint32_t)weight->common.format.bits * UNIT * PANEL / 8,
        .header = segment->header,
        .sub_block = (uint16_t)(segment->first_sub_block + sub_blocks_in(weight, within)),
    };
}

INLINE struct input_place input_place_of(const struct cpu_weight *weight,
                                         const struct layout *layout, int64_t input) {
    int64_t position = layout->position_of ? layout->position_of[input] : layout->lead + input;
    struct input_place place = unit_place(weight, layout, position / UNIT);
    place.index = (uint16_t)(position % UNIT);
    return place;
}

// Of an element with integer values, as unsigned.
INLINE vint read_code(int element, const uint8_t *unit, int vector, int index) {
    return shift_right(decode_step(element, unit, vector, index / 4), index % 4 * 8) & 0xFF;
}

INLINE vfloat read_code_as_float(int element, const uint8_t *unit, int vector, int index) {
    return has_integer_values(element)
               ? to_float(read_code(element, unit, vector, index))
               : as_float(decode(element, FORM_FLOATS, unit, vector, index));
}

// That of the group which holds a place, in units of code_worth().
INLINE struct grid read_grid(const struct cpu_weight *weight, const uint8_t *panel,
                             struct input_place place, int vector) {
    const nib_format *format = &weight->common.format;
    const uint8_t *header = panel + place.header, *zeros = header + weight->scale_bytes * PANEL;
    struct grid grid = {0};
    if (weight->sub_block_units) {
        struct sub_blocks kind = sub_blocks_of(format->element);
        grid = read_sub_block_grid(kind, read_whole_grid(kind, header, vector), header, vector,
                                   place.sub_block);
    } else {
        grid.scale = load_scale(weight->common.scale_type, header, vector);
        if (format->zero == NIB_ZERO_OFFSET)
            grid.offset = load_scale(weight->common.scale_type, zeros, vector);
    }
    if (format->zero == NIB_ZERO_POINT) grid.zero = to_float(widen_bytes(zeros + vector * LANES));
    if (format->zero == NIB_ZERO_NONE && has_integer_values(format->element))
        grid.zero = splat((float)code_offset(format->element));
    return grid;
}

// Each weight is code * code_worth() * scale. Under a float offset, `code` is all of it.
struct column {
    vfloat code, scale;
};

INLINE struct column column_of(const struct cpu_weight *weight, vfloat code, struct grid grid) {
    if (weight->common.format.zero == NIB_ZERO_OFFSET)
        return (struct column){fused(code, grid.scale, grid.offset), splat(1)};
    return (struct column){code - grid.zero, grid.scale};
}

INLINE struct column read_column(const struct cpu_weight *weight, const uint8_t *panel,
                                 struct input_place place, int vector) {
    const uint8_t *unit = panel + place.unit;
    vfloat code = {0};
    UNROLLED_FOR (element, ELEMENTS) {
        if (weight->common.format.element != (nib_element)element) continue;
        code = read_code_as_float(element, unit, vector, place.index);
    }
    return column_of(weight, code, read_grid(weight, panel, place, vector));
}

#endif
