// The decode step of each element type, and the headers that scale it.
#ifndef NIB_CPU_MATMUL_KERNELS_DECODE_H
#define NIB_CPU_MATMUL_KERNELS_DECODE_H

#include "cpu/tiers/lanes.h"
#include "cpu/tiers/tier.h"
#include "format/elements/codebook.h"

#include <limits.h>

enum { PANEL = PANEL_VECTORS * LANES, SUMS_STRIDE = STRIP_PANELS * PANEL_VECTORS };

// A tier may sum bytes 0 and 1 of a word apart from bytes 2 and 3, in 16 bits each. It then says
// how to make a sum from the two starts, and how to get its value times a factor.
#ifndef SPLIT_SUMS
#define SPLIT_SUMS false
INLINE vint start_bytes(vint low, vint high) { return low + high; }
INLINE vint finish_bytes(vint sum, int16_t factor) { return sum * factor; }
#endif

// The `part`th run of 2 or 4 bits in every byte. A tier may have one instruction for it.
#ifndef part_of_bytes
INLINE vint part_of_bytes(vint bytes, int bits, int part) {
    return bits == 4 ? nibbles_of(bytes, part) : shift_right(bytes, 2 * part) & 0x03030303;
}
#endif

// Lanes 2 and 3 of every four: the inputs that such a tier sums in the high half.
INLINE vint second_pairs(void) { return (lane_numbers() & 2) != 0; }

// Code for a form that the tier never chooses compiles to nothing.
INLINE bool takes_form(int element, enum form form) {
    UNROLLED_FOR (precision, PRECISIONS)
        if (form == form_for(element, (nib_precision)precision, 1) ||
            form == form_for(element, (nib_precision)precision, INT32_MAX))
            return true;
    return false;
}

// Integer codes decode as unsigned, and so too large by this.
INLINE int32_t code_offset(int element) {
    if (has_codebook(element)) return codebook_of(element).middle;
    return is_integer(element) ? 1 << (element_bits(element) - 1) : 0;
}

// Widening takes the zero points out of the codes where what is left fits, which saves the kernel a
// multiply.
INLINE bool absorbs_zeros(const struct cpu_weight *weight, enum form form) {
    return weight->common.format.zero == NIB_ZERO_POINT &&
           (form == FORM_SHORTS || (weight->common.format.bits < CHAR_BIT && !SPLIT_SUMS));
}

// The offset that a sum's start cancels. A code less its zero point needs twice a code's.
INLINE int32_t sum_offset(const struct cpu_weight *weight) {
    return code_offset(weight->common.format.element) << absorbs_zeros(weight, FORM_BYTES);
}

// A tier whose dot products are signed takes the offset off where it must, and where that is free.
INLINE bool is_centred(int source, enum form form) {
    return SIGNED_DOTS && !is_float_form(form) && (fills_byte(source) || source == WIDENED);
}

// What one of decode()'s units is worth. The activations carry this factor.
INLINE float code_worth(int element) {
    if (has_codebook(element)) return codebook_of(element).worth;
    return element == NIB_ELEMENT_E4M3 ? 256 : 1;
}

// Of one panel.
INLINE int64_t source_unit_bytes(int source, enum form form) {
    return source == WIDENED ? steps_per_unit(form) * PANEL_VECTORS * VECTOR
                             : UNIT * PANEL * element_bits(source) / 8;
}

// Byte i of a packed word holds input i in its lowest bits, and input 4 + i in the next.
INLINE int code_shift(int bits, int index) {
    return bits < 8 ? index % 4 * 8 + index / 4 * bits : index * bits;
}

// Four inputs per lane, as unsigned bytes, less any high bits.
INLINE vint decode_bytes(int element, vint word, int part) {
    if (has_codebook(element)) return look_up_nibbles(codebook_of(element).bytes, word, part);
    return element_bits(element) == 8 ? word : part_of_bytes(word, low_bits_of(element), part);
}

INLINE int steps_per_word(int source, enum form form) {
    return source == WIDENED ? 1 : steps_per_unit(form) * 2 / low_bits_of(source);
}

// Where the codes of one vector of a panel lie, for one step of a unit.
INLINE const uint8_t *words_at(int source, enum form form, const uint8_t *unit, int vector,
                               int step) {
    return unit + (step / steps_per_word(source, form) * PANEL_VECTORS + vector) * VECTOR;
}

// Where the high bits of four inputs lie: at `shift` in each byte of a vector. They run through a
// vector's four steps and then the next's, so single bits of both vectors share one.
struct high_place {
    int offset, shift;
};

INLINE struct high_place high_place_of(int element, int vector, int step) {
    int bit = (vector * 4 + step) * high_bits_of(element);
    return (struct high_place){UNIT * PANEL * low_bits_of(element) / 8 + bit / 8 * VECTOR, bit % 8};
}

// Four inputs of a unit per lane, as unsigned bytes.
INLINE vint decode_step(int element, const uint8_t *unit, int vector, int step) {
    vint bytes = decode_bytes(element, load(words_at(element, FORM_BYTES, unit, vector, step)),
                              step % steps_per_word(element, FORM_BYTES));
    if (!high_bits_of(element)) return bytes;
    struct high_place place = high_place_of(element, vector, step);
    int up = low_bits_of(element) - place.shift;
    vint high = load(unit + place.offset);
    high = up < 0 ? shift_right(high, -up) : shift_left(high, up);
    return bytes |
           (high & ((1 << element_bits(element)) - (1 << low_bits_of(element))) * 0x01010101);
}

// Two inputs per lane: of each four, the first and third, and then the second and fourth.
INLINE vint decode_shorts(int element, const uint8_t *unit, int vector, int step) {
    if (element == NIB_ELEMENT_INT4) {
        vushort word = (vushort)load(words_at(element, FORM_SHORTS, unit, vector, step));
        return (vint)((word >> (step % 2 * 8 + step / 2 % 2 * 4)) & 0x0F);
    }
    vushort bytes = (vushort)decode_step(element, unit, vector, step / 2);
    return (vint)(step % 2 ? bytes >> 8 : bytes & 0xFF);
}

// A word's even or odd E4M3 codes. Moved into the fields of an f16, a code is worth 1/256,
// subnormals included.
INLINE vint e4m3_as_f16(vint word, bool odd) {
    vshort high = (vshort)(odd ? (vushort)word : (vushort)word << 8);
    return (vint)((vushort)(high >> 1) & 0xBF80);
}

// For f16 and E4M3, packing gathers the words' low halves in front of their high halves.
INLINE vfloat decode_floats(int element, const uint8_t *words, int step) {
    if (is_f16(element)) return load_f16(words + step * VECTOR / 2);
    vint word = load(words);
    if (element == NIB_ELEMENT_F32) return as_float(word);
    if (has_table(element))
        return table_value(element_of(element).entry, shift_right(word, code_shift(4, step)));
    if (is_bf16(element)) return as_float(step ? word & ~0xFFFF : shift_left(word, 16));
    return f16_half_to_floats(e4m3_as_f16(word, step % 2), step / 2);
}

// One vector of a panel's weights, for one step of a unit.
INLINE vint decode(int source, enum form form, const uint8_t *unit, int vector, int step) {
    const uint8_t *words = words_at(source, form, unit, vector, step);
    if (source == WIDENED) return load(words);
    if (form == FORM_FLOATS)
        return as_int(decode_floats(source, words, step % steps_per_word(source, form)));
    if (is_short_form(form)) return decode_shorts(source, unit, vector, step);
    vint bytes = decode_step(source, unit, vector, step);
    return is_centred(source, form) ? bytes ^ ~0x7F7F7F7F : bytes;
}

// ---- Headers ---------------------------------------------------------------------------------

// Times a power of two, up to 128.
INLINE vfloat load_e4m3_scale(const uint8_t *scales, int vector, float factor) {
    vint fields = (shift_left(widen_bytes(scales + vector * LANES), 24) >> 4) & ~0x78000000;
    return as_float(fields) * (0x1p120f * factor);
}

// Kernels need not decode NaN scale bytes, because packing has marked their outputs.
INLINE vfloat load_scale(enum scale_type type, const uint8_t *scales, int vector) {
    switch (type) {
    case SCALE_E8M0: return decode_finite_e8m0(widen_bytes(scales + vector * LANES));
    case SCALE_E4M3: return load_e4m3_scale(scales, vector, 1);
    case SCALE_F32: return as_float(load(scales + vector * VECTOR));
    case SCALE_F16: return load_f16(scales + vector * VECTOR / 2);
    case SCALE_BF16: return decode_bf16(widen_halves(scales + vector * VECTOR / 2));
    default: return splat(1);
    }
}

// A power-of-two scale needs no multiplier. Start a 32-bit sum at the bits of a float whose last
// place is worth that scale (over FOLDED_WORTH), and subtract that float afterwards: what is left
// is the scaled sum, exactly. The sum must stay below 2^22, which takes 8-bit activations.
#define FOLDED_WORTH 0x1p23f
enum { FOLDED_MIDDLE = 1 << 22 };

INLINE bool folds_scales(const struct cpu_weight *weight, enum form form) {
    return FOLDS_SCALES && form == FORM_BYTES && weight->common.scale_type == SCALE_E8M0;
}

INLINE vint folded_start(const uint8_t *scales, int vector) {
    return shift_left(widen_bytes(scales + vector * LANES), F32_MANTISSA_BITS) | FOLDED_MIDDLE;
}

// A sum that starts at the bits of ROUNDER is a float already. One fused multiply-add then takes
// ROUNDER off and applies the activations' scale, which saves x86 a conversion. Its addend takes
// the place of the activations' sum, so this is for kernels that meet no zeros.
INLINE bool may_raise_sums(enum form form) {
    return form == FORM_BYTES && LANES > 4 && !SPLIT_SUMS;
}

// How a weight's headers read. Where the source settles a field, it is a constant.
struct header_type {
    enum scale_type scale;
    nib_zero_kind zero;
    int64_t zeros_at;
    int32_t sum_offset;
};

INLINE struct header_type header_type_of(int source, enum form form,
                                         const struct cpu_weight *weight) {
    struct header_type type = {weight->common.scale_type, weight->common.format.zero,
                               weight->scale_bytes * PANEL, sum_offset(weight)};
    if (source == WIDENED && absorbs_zeros(weight, form)) type.zero = NIB_ZERO_NONE;
    if (has_codebook(source) || is_float_form(form)) type.zero = NIB_ZERO_NONE;
    if (is_plain_float(source)) type.scale = SCALE_NONE;
    return type;
}

// A panel's header, decoded. A widened segment has one, or else each of its sub-blocks.
struct header {
    vfloat scale[PANEL_VECTORS];
    // What a code of `sum_offset` stands for: in steps under a zero point, or as a float under an
    // offset. It meets the sum of the activations. Where scales are folded, it is their
    // folded_start().
    vint centre[PANEL_VECTORS];
    vint excess[PANEL_VECTORS]; // the weights' share, only if the form has_excess()
};

INLINE int64_t widened_header_bytes(enum form form) {
    return header_steps(form) * PANEL_VECTORS * VECTOR;
}

// A widened header lies where it is first needed: after its units, unless scales are folded.
// Hardware prefetches a stream less well if it is read out of order.
INLINE int64_t widened_header_at(enum form form, bool folded, int64_t units) {
    return folded ? 0 : units * source_unit_bytes(WIDENED, form);
}

INLINE void read_header_as(enum scale_type scale, struct header_type type, const uint8_t *packed,
                           struct header *header) {
    UNROLLED_FOR (v, PANEL_VECTORS) {
        header->scale[v] = load_scale(scale, packed, v);
        header->centre[v] = splat_int(0);
        if (scale > SCALE_BF16) continue;
        const uint8_t *zeros = packed + type.zeros_at;
        if (type.zero == NIB_ZERO_POINT)
            header->centre[v] = type.sum_offset - widen_bytes(zeros + v * LANES);
        if (type.zero == NIB_ZERO_OFFSET)
            header->centre[v] = as_int(fused(header->scale[v], splat((float)type.sum_offset),
                                             load_scale(scale, zeros, v)));
    }
}

// Branches once on the scale's type, among those that the source can have.
INLINE void read_header(int source, struct header_type type, const uint8_t *packed,
                        struct header *header) {
    if (is_plain_float(source))
        read_header_as(SCALE_NONE, type, packed, header);
    else if ((source == NIB_ELEMENT_E2M1 || source == NIB_ELEMENT_E4M3) && type.scale == SCALE_E8M0)
        read_header_as(SCALE_E8M0, type, packed, header);
    else if (source == NIB_ELEMENT_E2M1)
        read_header_as(SCALE_E4M3, type, packed, header);
    else if (type.scale == SCALE_F16)
        read_header_as(SCALE_F16, type, packed, header);
    else if (type.scale == SCALE_BF16)
        read_header_as(SCALE_BF16, type, packed, header);
    else
        read_header_as(SCALE_F32, type, packed, header);
}

#endif
