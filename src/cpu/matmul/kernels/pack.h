// Packs plain arrays into a panel, one vector of outputs at a time.
#ifndef NIB_CPU_MATMUL_KERNELS_PACK_H
#define NIB_CPU_MATMUL_KERNELS_PACK_H

#include "cpu/matmul/kernels/decode.h"

enum { PANEL_AHEAD = 4096 }; // bytes

// The part of a piece that falls in one vector of a panel.
struct vector_source {
    const struct view *piece;
    int64_t expert;
    int64_t rows[LANES], scale_rows[LANES]; // lanes outside the piece repeat its nearest row
    int first_lane, end_lane;               // the lanes to write
    int vector;
};

// Transposes `bytes` of each lane's row into words, after `lead` bytes of zeros and with zeros to
// the end of the last unit.
static void load_words(const nib_plane *plane, int64_t expert, const int64_t rows[LANES],
                       int64_t lead, int64_t bytes, vint *words) {
    const uint8_t *starts[LANES];
    for (int i = 0; i < LANES; i++) starts[i] = plane_row(plane, expert, rows[i]);
    int64_t next_rows = LANES * plane->row_bytes;
    int64_t end = round_up(lead + bytes, UNIT * sizeof(float)) - lead;
    for (int64_t at = -lead; at < end; at += VECTOR, words += LANES) {
        vint block[LANES];
        if (at >= 0 && at + VECTOR <= bytes) {
            UNROLLED_FOR (i, LANES) {
                __builtin_prefetch(starts[i] + at + next_rows, 0, 2);
                block[i] = load(starts[i] + at);
            }
        } else {
            int64_t begin = larger(at, 0), count = smaller(at + VECTOR, bytes) - begin;
            memset(words, 0, sizeof block);
            for (int i = 0; i < LANES && count > 0; i++)
                memcpy((uint8_t *)&words[i] + (begin - at), starts[i] + begin, (size_t)count);
            UNROLLED_FOR (i, LANES) block[i] = words[i];
        }
        transpose(block);
        UNROLLED_FOR (i, LANES) words[i] = block[i];
    }
}

INLINE vint field(const vint *words, int64_t index, int64_t bits) {
    uint64_t bit = (uint64_t)(index * bits);
    return shift_right(words[bit / 32], (int)(bit % 32)) & (int32_t)((1LL << bits) - 1);
}

INLINE void store_lanes(const struct vector_source *source, uint8_t *target, int64_t bytes,
                        vint entries) {
    if (source->end_lane - source->first_lane == LANES) {
        store_entries(target, bytes, entries);
        return;
    }
    uint8_t whole[VECTOR];
    store_entries(whole, bytes, entries);
    memcpy(target + source->first_lane * bytes, whole + source->first_lane * bytes,
           (size_t)((source->end_lane - source->first_lane) * bytes));
}

// Swaps the bits of `mask` with those `distance` above them.
INLINE vint swap_bits(vint word, int32_t mask, int distance) {
    vint moved = (word ^ shift_right(word, distance)) & mask;
    return word ^ (moved | shift_left(moved, distance));
}

// From entries in order, to input k in byte k % 4 of the word. Single bits fill only half of one.
INLINE vint interleave(int bits, vint word) {
    if (bits == 4) return swap_bits(swap_bits(word, 0x0000FF00, 8), 0x00F000F0, 4);
    if (bits == 2) return swap_bits(swap_bits(word, 0x00CC00CC, 6), 0x0000F0F0, 12);
    if (bits > 4) return word;
    word = swap_bits(swap_bits(word, 0x0A0A, 3), 0x00CC, 6);
    word = (word | shift_left(word, 8)) & 0x00FF00FF;
    return (word | shift_left(word, 4)) & 0x0F0F0F0F;
}

// A word of a plane's entries from the inputs that act-order puts in it. Padding takes any.
INLINE vint gather_word(nib_plane_role role, int bits, const struct view *piece, const vint *words,
                        const int32_t *inputs) {
    vint word = {0};
    int skipped = skipped_entries(piece, role);
    const int count = bits == 1 ? UNIT : 32 / bits;
    UNROLLED_FOR (i, count) {
        int64_t input = smaller(inputs[i], piece->arrays.columns - 1) + skipped;
        word |= shift_left(field(words, input, bits), code_shift(bits, i));
    }
    return word;
}

// Other threads pack other panels meanwhile.
static void lower_weights_least(struct cpu_weight *weight, float least) {
    float seen;
    __atomic_load(&weight->least, &seen, __ATOMIC_RELAXED);
    while (least < seen && !__atomic_compare_exchange(&weight->least, &seen, &least, true,
                                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

// Returns the lanes that hold a NaN code, which decode() would read as a number.
INLINE vint pack_codes(int element, const struct vector_source *source, struct cpu_weight *weight,
                       const struct layout *layout, uint8_t *panel, vint *words) {
    const struct view *piece = source->piece;
    int bits = low_bits_of(element), per_word = 32 / bits;
    load_words(&piece->arrays.codes, source->expert, source->rows, layout->lead * bits / 8,
               piece->sizes.code_row_bytes, words);
    const struct vector_source lanes = *source; // copies, which the stores below cannot alias
    const struct layout order = *layout;
    source = &lanes, layout = &order;
    vint nan_bits = {0}, least = no_least();
    for (int64_t s = 0; s < layout->segment_count; s++) {
        const struct segment *segment = &layout->segments[s];
        uint8_t *target = panel + segment->codes + source->vector * VECTOR;
        int64_t end = (int64_t)segment[1].first_unit * (UNIT / per_word);
        for (int64_t w = (int64_t)segment->first_unit * (UNIT / per_word); w < end; w++) {
            vint word;
            if (is_integer(element) && layout->input_at)
                word = gather_word(NIB_PLANE_CODES, bits, piece, words,
                                   layout->input_at + w * per_word);
            else
                word = interleave(bits, words[w]);
            __builtin_prefetch(target + PANEL_AHEAD, 1);
            if (has_nan(element)) nan_bits |= (vint)((vuint)(word & 0x7F7F7F7F) + 0x01010101);
            if (is_bf16(element))
                least = lower_least(lower_least(least, word & ~0xFFFF), shift_left(word, 16));
            if (is_f16(element) || element == NIB_ELEMENT_E4M3) {
                store_lanes(source, target, 2, word);
                store_lanes(source, target + VECTOR / 2, 2, shift_right(word, 16));
            } else
                store_lanes(source, target, 4, word);
            target += PANEL_VECTORS * VECTOR;
            if ((w + 1) % (UNIT / per_word) == 0)
                target += UNIT * PANEL * high_bits_of(element) / 8;
        }
    }
    if (is_bf16(element) && takes_form(element, FORM_BF16))
        lower_weights_least(weight, least_magnitude(least));
    return (nan_bits & ~0x7F7F7F7F) != 0;
}

INLINE void pack_high_bits(int element, const struct vector_source *source,
                           const struct layout *layout, uint8_t *panel, vint *words) {
    const struct view *piece = source->piece;
    const int bits = high_bits_of(element);
    const struct high_place place = high_place_of(element, source->vector, 0);
    load_words(&piece->arrays.high_bits, source->expert, source->rows, layout->lead * bits / 8,
               piece->sizes.planes[NIB_PLANE_HIGH_BITS].row_bytes, words);
    for (int64_t s = 0; s < layout->segment_count; s++) {
        const struct segment *segment = &layout->segments[s];
        uint8_t *target = panel + segment->codes + place.offset;
        for (int64_t unit = segment->first_unit; unit < segment[1].first_unit; unit++) {
            vint word = layout->input_at ? gather_word(NIB_PLANE_HIGH_BITS, bits, piece, words,
                                                       layout->input_at + unit * UNIT)
                                         : interleave(bits, field(words, unit, UNIT * bits));
            // The panel's other vector has the other nibbles.
            if (bits == 1)
                word = pick(shift_left(splat_int(0x0F0F0F0F), place.shift),
                            shift_left(word, place.shift), load(target));
            store_lanes(source, target, 4, word);
            target += source_unit_bytes(element, FORM_BYTES);
        }
    }
}

// Strings each block's sub-scales and minimums together, from offset `at` of its header.
static void pack_sub_headers(const struct vector_source *source, const struct layout *layout,
                             uint8_t *at, vint *words) {
    const struct view *piece = source->piece;
    const struct sub_blocks kind = sub_blocks_of(piece->format.element);
    const int bits = kind.entry_bits, planes = 1 + kind.has_minimums;
    const int per_block = groups_per_block(&piece->format), count = (int)entry_words(kind);
    const int64_t groups = group_count(piece);
    vint *entries[] = {words, words + round_up(groups, UNIT * sizeof(float)) / 4};
    for (int i = 0; i < planes; i++)
        load_words(i ? &piece->arrays.minimums : &piece->arrays.sub_scales, source->expert,
                   source->scale_rows, 0, groups, entries[i]);
    int64_t group = 0, end = -skipped_sub_blocks(piece);
    for (int64_t s = 0; s < layout->segment_count; s++) {
        if (layout->segments[s].first_sub_block) continue;
        uint8_t *target = at + layout->segments[s].header + source->vector * VECTOR;
        vint word = {0};
        int filled = 0, stored = 0;
        for (end = smaller(end + per_block, groups); group < end; group++) {
            for (int i = 0; i < planes; i++) {
                vint entry = field(entries[i], group, 8) & ((1 << bits) - 1);
                word |= shift_left(entry, filled);
                filled += bits;
                if (filled < 32) continue;
                store_lanes(source, target + stored++ * PANEL_VECTORS * VECTOR, 4, word);
                filled -= 32;
                word = shift_right(entry, bits - filled);
            }
        }
        for (; stored < count; word = splat_int(0))
            store_lanes(source, target + stored++ * PANEL_VECTORS * VECTOR, 4, word);
    }
}

// Copies a plane to offset `at` of each header. Returns the lanes in which some entry is NaN.
static vint pack_header_plane(const struct vector_source *source, nib_plane_role role,
                              const struct layout *layout, uint8_t *at, vint *words) {
    const struct view *piece = source->piece;
    nib_plane_extent extent = piece->sizes.planes[role];
    if (!extent.entry) return splat_int(0);
    load_words(strided_plane(&piece->arrays, role), source->expert, source->scale_rows, 0,
               extent.row_bytes, words);
    int bytes = entry_bytes(piece, role);
    at += source->vector * LANES * bytes;
    int32_t nan_bits = extent.entry == NIB_ENTRY_E8M0   ? E8M0_NAN
                       : extent.entry == NIB_ENTRY_E4M3 ? E4M3_NAN
                                                        : 0;
    vint nan = {0};
    for (int64_t s = 0; s < layout->segment_count; s++) {
        const struct segment *segment = &layout->segments[s];
        if (s > 0 && segment->header == segment[-1].header) continue;
        vint entries = field(words, segment->group, 8 * bytes);
        nan |= (entries & nan_bits) == nan_bits;
        store_lanes(source, at + segment->header, bytes, entries);
    }
    return nan_bits ? nan : splat_int(0);
}

static void pack_vector(const struct vector_source *source, struct cpu_weight *weight,
                        const struct layout *layout, uint8_t *panel, float *multipliers,
                        vint *words) {
    vint nan = {0};
    UNROLLED_FOR (element, ELEMENTS) {
        if (weight->common.format.element != (nib_element)element) continue;
        nan = pack_codes(element, source, weight, layout, panel, words);
        if (high_bits_of(element)) pack_high_bits(element, source, layout, panel, words);
    }
    nan |= pack_header_plane(source, NIB_PLANE_SCALES, layout, panel, words);
    pack_header_plane(source, NIB_PLANE_ZEROS, layout, panel + weight->scale_bytes * PANEL, words);
    if (weight->sub_block_units)
        pack_sub_headers(source, layout, panel + (weight->scale_bytes + weight->zero_bytes) * PANEL,
                         words);
    vfloat multiplier = splat(global_scale(source->piece, source->expert));
    store_lanes(source, (uint8_t *)(multipliers + source->vector * LANES), sizeof(float),
                as_int(pick_float(nan, not_a_number(), multiplier)));
}

// `expert` counts within the piece, and `panel` within the weight.
static void pack_panel(const struct pack_job *job, int64_t expert, int64_t panel, void *scratch) {
    struct cpu_weight *weight = cpu_weight_of(job->weight);
    int64_t rows = job->piece->arrays.rows, target_expert = job->first_expert + expert;
    // The last piece also fills the padding.
    bool pads = job->first_row + rows == weight->common.rows;
    for (int vector = 0; vector < PANEL_VECTORS; vector++) {
        int64_t first = panel * PANEL + vector * LANES - job->first_row;
        struct vector_source source = {
            .piece = job->piece,
            .expert = expert,
            .first_lane = (int)larger(-first, 0),
            .end_lane = pads ? LANES : (int)smaller(rows - first, LANES),
            .vector = vector,
        };
        if (source.first_lane >= source.end_lane) continue;
        for (int i = 0; i < LANES; i++) {
            source.rows[i] = smaller(larger(first + i, 0), rows - 1);
            source.scale_rows[i] = scale_row(job->piece, source.rows[i]);
        }
        pack_vector(&source, weight, layout_of(weight, target_expert, NIB_ACCURATE),
                    panel_of(weight, target_expert, panel),
                    weight->multipliers + (target_expert * weight->panels + panel) * PANEL,
                    scratch);
    }
}

#endif
