// Undoes kernels/pack.h, an output at a time. Whoever changes the packed form changes both.
#include "cpu/matmul/strips.h"

#include "cpu/tiers/tier.h"

#include <string.h>

// One output's share of a panel, and the row of a piece that it goes to.
struct output {
    const struct layout *layout;
    const uint8_t *panel;
    int64_t width, lanes;
    int64_t index, lane; // within the panel, and within its vector
    const struct view *piece;
    int64_t row;
};

static inline uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    uint32_t moved = (word ^ word >> distance) & mask;
    return word ^ moved ^ moved << distance;
}

// Undoes interleave().
static inline uint32_t in_order(int bits, uint32_t word) {
    if (bits == 4) return swap_bits(swap_bits(word, 0x00F000F0, 4), 0x0000FF00, 8);
    if (bits == 2) return swap_bits(swap_bits(word, 0x0000F0F0, 12), 0x00CC00CC, 6);
    if (bits > 4) return word;
    word &= 0x0F0F0F0F;
    word = (word | word >> 4) & 0x00FF00FF;
    return swap_bits(swap_bits((word | word >> 8) & 0xFFFF, 0x00CC, 6), 0x0A0A, 3);
}

static inline uint32_t word_at(const uint8_t *words, int64_t index) {
    uint32_t word;
    memcpy(&word, words + 4 * index, sizeof word);
    return word;
}

// Each vector of f16 or E4M3 codes has its words' low halves in front of their high halves.
static inline uint32_t halves_at(const struct output *output, const uint8_t *words) {
    const uint8_t *low = words + 4 * output->index - 2 * output->lane;
    uint16_t halves[2];
    memcpy(&halves[0], low, 2);
    memcpy(&halves[1], low + 2 * output->lanes, 2);
    return halves[0] | (uint32_t)halves[1] << 16;
}

// Rows may end within a unit, but only those of plain floats do.
static inline void read_codes_as(int bits, int high_bits, const struct output *output) {
    const struct view *piece = output->piece;
    const nib_entry entry = piece->format.planes[NIB_PLANE_CODES].entry;
    const bool in_halves = bits >= 8 && (entry == NIB_ENTRY_F16 || entry == NIB_ENTRY_E4M3);
    uint8_t *to = plane_row(&piece->arrays.codes, 0, output->row);
    uint8_t *high = high_bits ? plane_row(&piece->arrays.high_bits, 0, output->row) : NULL;
    int64_t left = piece->sizes.code_row_bytes;
    for (const struct segment *segment = output->layout->segments; left > 0; segment++) {
        const uint8_t *words = output->panel + segment->codes;
        for (int64_t unit = units_in(segment); unit > 0; unit--) {
            for (int w = 0; w < UNIT * bits / 32; w++, words += 4 * output->width, left -= 4) {
                uint32_t word = in_halves ? halves_at(output, words)
                                          : in_order(bits, word_at(words, output->index));
                if (left >= 4)
                    memcpy(to + piece->sizes.code_row_bytes - left, &word, 4);
                else if (left > 0)
                    memcpy(to + piece->sizes.code_row_bytes - left, &word, (size_t)left);
            }
            if (!high_bits) continue;
            // With single bits, the panel's two vectors share words.
            uint32_t word =
                high_bits == 1 ? word_at(words, output->lane) >> 4 * (output->index != output->lane)
                               : word_at(words, output->index);
            word = in_order(high_bits, word);
            memcpy(high, &word, (size_t)(UNIT * high_bits / 8));
            high += UNIT * high_bits / 8;
            words += output->width * UNIT * high_bits / 8;
        }
    }
}

// The common widths are constants, which makes their loops several times as fast.
static void read_codes(const struct output *output) {
    int element = output->piece->format.element;
    int bits = low_bits_of(element), high_bits = high_bits_of(element);
    if (bits == 4 && high_bits == 0)
        read_codes_as(4, 0, output);
    else if (bits == 4 && high_bits == 2)
        read_codes_as(4, 2, output);
    else
        read_codes_as(bits, high_bits, output);
}

// A block's sub-scales and minimums are one string of bits.
static void read_sub_header(const struct output *output, const uint8_t *words, int64_t block) {
    const nib_format *format = &output->piece->format;
    const struct sub_blocks kind = sub_blocks_of(format->element);
    const int count = DIVIDED_BLOCK_UNITS / kind.units, bits = kind.entry_bits;
    const unsigned sign = kind.has_minimums ? 0 : 1U << (bits - 1);
    const nib_quantized *arrays = &output->piece->arrays;
    uint64_t string = 0;
    for (int i = 0, held = 0; i < count; i++)
        for (int plane = 0; plane <= kind.has_minimums; plane++, string >>= bits, held -= bits) {
            if (held < bits) {
                string |= (uint64_t)word_at(words, output->index) << held;
                words += 4 * output->width;
                held += 32;
            }
            uint8_t *row =
                plane_row(plane ? &arrays->minimums : &arrays->sub_scales, 0, output->row);
            row[block * count + i] = (uint8_t)(((string & ((1U << bits) - 1)) ^ sign) - sign);
        }
}

// Copies an entry of a block's header, and returns where the next plane's entries begin.
static const uint8_t *read_entry(const struct output *output, nib_plane_role role,
                                 const uint8_t *entries, int64_t block) {
    int bytes = entry_bytes(output->piece, role);
    for (int i = 0; i < bytes; i++)
        plane_row(strided_plane(&output->piece->arrays, role), 0, output->row)[block * bytes + i] =
            entries[output->index * bytes + i];
    return entries + output->width * bytes;
}

static void read_headers(const struct output *output) {
    const struct segment *segments = output->layout->segments;
    for (int64_t s = 0; s < output->layout->segment_count; s++) {
        if (s > 0 && segments[s].header == segments[s - 1].header) continue;
        const uint8_t *next = output->panel + segments[s].header;
        next = read_entry(output, NIB_PLANE_SCALES, next, segments[s].group);
        next = read_entry(output, NIB_PLANE_ZEROS, next, segments[s].group);
        if (has_sub_blocks(&output->piece->format))
            read_sub_header(output, next, segments[s].group);
    }
}

void nib_cpu_read_panel(const struct pack_job *job) {
    const struct cpu_weight *weight = cpu_weight_of(job->weight);
    int64_t width = panel_width(weight->tier);
    struct output output = {
        .layout = layout_of(weight, job->first_expert, NIB_ACCURATE),
        .panel = panel_of(weight, job->first_expert, job->first_row / width),
        .width = width,
        .lanes = weight->tier->lanes,
        .index = job->first_row % width,
        .piece = job->piece,
    };
    for (; output.row < job->piece->arrays.rows; output.row++, output.index++) {
        output.lane = output.index % output.lanes;
        read_codes(&output);
        read_headers(&output);
    }
}
