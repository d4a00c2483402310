// The formats as the product's kernels see them, derived from the descriptors as this is compiled.
#ifndef NIB_CUDA_COMMON_CODECS_H
#define NIB_CUDA_COMMON_CODECS_H

#include "format/format.h"

constexpr int DIVIDED_SPAN = 16; // the units of a block that has sub-blocks

// What a kernel knows of a format at compile time. Formats that agree in it share their kernels.
struct codec {
    nib_element element;
    int bits;
    nib_scale_kind scale; // NIB_SCALE_FLOAT if the weight says which float
    bool offsets;
    int span;     // the units under one header; 0 if it is the weight's to say
    int sub_span; // the units of a sub-block, or 0
    int sub_bits; // of its sub-scale, and of its minimum if there are offsets

    constexpr bool operator==(const codec &other) const {
        return element == other.element && scale == other.scale && offsets == other.offsets &&
               span == other.span && sub_span == other.sub_span && sub_bits == other.sub_bits;
    }
};

// Whether the weight may have a zero point, or none, in place of the offsets.
static constexpr bool takes_any_zero(codec kind) {
    return kind.scale == NIB_SCALE_FLOAT && kind.bits % 4 != 0;
}

FOLDABLE bool looks_up(int element) { return element == NIB_ELEMENT_IQ4 || has_table(element); }

static constexpr bool has_byte_scales(const nib_format &format) {
    return format.scale == NIB_SCALE_E8M0 || format.scale == NIB_SCALE_E4M3;
}

static constexpr codec codec_for(const nib_format &format) {
    bool joins_family =
        format.scale == NIB_SCALE_F16 && is_integer(format.element) && !has_sub_blocks(&format);
    bool fixes_span = has_byte_scales(format) ||
                      (format.scale == NIB_SCALE_F16 && !joins_family && !has_sub_blocks(&format));
    nib_scale_kind scale = joins_family ? NIB_SCALE_FLOAT : format.scale;
    // To spare the build, the weight says which table it has, and an odd integer's kind of zero.
    return {has_table(format.element) ? NIB_ELEMENT_NF4 : format.element,
            format.bits,
            scale,
            format.zero == NIB_ZERO_OFFSET || (scale == NIB_SCALE_FLOAT && format.bits % 4),
            fixes_span ? (int)format.block_columns / UNIT : 0,
            has_sub_blocks(&format) ? (int)group_columns(&format) / UNIT : 0,
            format.planes[NIB_PLANE_SUB_SCALES].bits};
}

// The pairings of planes that decode.h can read.
static constexpr bool has_decoder(const nib_format &format) {
    nib_entry codes = format.planes[NIB_PLANE_CODES].entry;
    if (has_sub_blocks(&format)) {
        nib_plane_format sub_scales = format.planes[NIB_PLANE_SUB_SCALES];
        bool offsets = format.zero == NIB_ZERO_OFFSET;
        if (format.scale != NIB_SCALE_F16 || format.zero == NIB_ZERO_POINT || format.bits >= 8 ||
            format.block_columns != DIVIDED_SPAN * UNIT || sub_scales.block_columns > 2 * UNIT ||
            sub_scales.entry != (offsets ? NIB_ENTRY_UNSIGNED : NIB_ENTRY_SIGNED) ||
            format.planes[NIB_PLANE_MINIMUMS].bits != (offsets ? sub_scales.bits : 0))
            return false;
    }
    if (codes == NIB_ENTRY_UNSIGNED) return format.scale && !has_byte_scales(format);
    if (format.zero) return false;
    if (is_table_entry(codes)) return format.scale == NIB_SCALE_FLOAT;
    if (codes == NIB_ENTRY_IQ4) return format.scale == NIB_SCALE_F16;
    if (codes == NIB_ENTRY_E2M1) return has_byte_scales(format);
    if (codes == NIB_ENTRY_E4M3) return format.scale && format.scale != NIB_SCALE_E4M3;
    return format.bits == 16 && !format.scale;
}

// A product rounds unscaled weights to the type of its rows. f32 is packed as both roundings, which
// take the same room, and so it needs no kernels of its own.
static constexpr nib_format as_packed(const nib_format &format, nib_dtype rows) {
    if (format.element != NIB_ELEMENT_F32) return format;
    return format_of({"", "", rows == NIB_F16 ? NIB_ELEMENT_F16 : NIB_ELEMENT_BF16});
}

struct codec_list {
    codec codecs[sizeof DESCRIPTORS / sizeof *DESCRIPTORS];
    int count;

    // -1 if no kernel reads the format.
    constexpr int index_of(const nib_format &format) const {
        for (int i = 0; has_decoder(format) && i < count; i++)
            if (codecs[i] == codec_for(format)) return i;
        return -1;
    }

    constexpr codec operator[](int index) const { return codecs[index]; }
};

static constexpr codec_list list_codecs() {
    codec_list list = {};
    for (const descriptor &row : DESCRIPTORS) {
        nib_format format = format_of(row);
        if (has_decoder(format) && list.index_of(format) < 0)
            list.codecs[list.count++] = codec_for(format);
    }
    return list;
}

static constexpr codec_list CODEC = list_codecs();
constexpr int CODECS = CODEC.count;

// A mask of the codecs that products are compiled for. The others then fail to launch.
#ifndef NIB_COMPILED_CODECS
#define NIB_COMPILED_CODECS UINT64_MAX
#endif

static constexpr bool is_compiled(int codec) { return (uint64_t)NIB_COMPILED_CODECS >> codec & 1; }

#endif
