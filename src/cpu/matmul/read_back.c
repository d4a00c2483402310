// Undoes kernels/pack.h, an output at a time. Whoever changes the packed form changes both.
#include "cpu/matmul/strips.h"

#include "cpu/cpu.h"
#include "cpu/tiers/tier.h"
#include "runtime/parallel.h"

#include <math.h>
#include <string.h>

// One output's share of a panel, and the row of a piece that it goes to.
struct output {
    const struct layout *layout;
    const uint8_t *panel;
    int64_t width, lanes;
    int64_t index, lane; // within the panel, and within its vector
    const struct view *piece;
    int64_t expert, row;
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

// Of `count` bytes from `at` on, stores those that lie within the row.
static inline void store_within(uint8_t *row, int64_t row_bytes, int64_t at, uint32_t word,
                                int count) {
    if (at >= 0 && at + count <= row_bytes) {
        memcpy(row + at, &word, (size_t)count);
        return;
    }
    for (int i = 0; i < count; i++)
        if (at + i >= 0 && at + i < row_bytes) row[at + i] = (uint8_t)(word >> 8 * i);
}

// Under act-order, adds a word's entries of a plane to a row of zeros.
static inline void scatter_word(nib_plane_role role, int bits, const struct view *piece,
                                const int32_t *inputs, uint32_t word, uint8_t *row) {
    int skipped = skipped_entries(piece, role);
    for (int i = 0; i < smaller(32 / bits, UNIT); i++, word >>= bits) {
        if (inputs[i] == piece->arrays.columns) continue;
        int64_t bit = (int64_t)(inputs[i] + skipped) * bits;
        row[bit / 8] |= (uint8_t)((word & ((1U << bits) - 1)) << bit % 8);
    }
}

static inline void read_codes_as(int bits, int high_bits, const struct output *output) {
    const struct view *piece = output->piece;
    const struct layout *layout = output->layout;
    const nib_entry entry = piece->format.planes[NIB_PLANE_CODES].entry;
    const bool in_halves = bits >= 8 && (entry == NIB_ENTRY_F16 || entry == NIB_ENTRY_E4M3);
    const int64_t bytes = piece->sizes.code_row_bytes;
    uint8_t *to = plane_row(&piece->arrays.codes, output->expert, output->row);
    uint8_t *high =
        high_bits ? plane_row(&piece->arrays.high_bits, output->expert, output->row) : NULL;
    int64_t at = -(layout->lead * bits / 8), high_at = -(layout->lead * high_bits / 8);
    const int64_t high_bytes = piece->sizes.planes[NIB_PLANE_HIGH_BITS].row_bytes;
    if (layout->input_at) memset(to, 0, (size_t)bytes);
    if (layout->input_at && high) memset(high, 0, (size_t)high_bytes);
    for (int64_t s = 0; s < layout->segment_count; s++) {
        const uint8_t *words = output->panel + layout->segments[s].codes;
        for (int64_t unit = units_in(&layout->segments[s]); unit > 0; unit--) {
            for (int w = 0; w < UNIT * bits / 32; w++, words += 4 * output->width, at += 4) {
                uint32_t word = in_halves ? halves_at(output, words)
                                          : in_order(bits, word_at(words, output->index));
                if (bits <= 8 && layout->input_at)
                    scatter_word(NIB_PLANE_CODES, bits, piece, layout->input_at + at * 8 / bits,
                                 word, to);
                else
                    store_within(to, bytes, at, word, 4);
            }
            if (!high_bits) continue;
            // With single bits, the panel's two vectors share words.
            uint32_t word =
                high_bits == 1 ? word_at(words, output->lane) >> 4 * (output->index != output->lane)
                               : word_at(words, output->index);
            word = in_order(high_bits, word);
            if (layout->input_at)
                scatter_word(NIB_PLANE_HIGH_BITS, high_bits, piece,
                             layout->input_at + high_at * 8 / high_bits, word, high);
            else
                store_within(high, high_bytes, high_at, word, UNIT * high_bits / 8);
            high_at += UNIT * high_bits / 8;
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

// A block's sub-scales and minimums are one string of bits, from the first that the piece has.
static void read_sub_header(const struct output *output, const uint8_t *words, int64_t block) {
    const nib_format *format = &output->piece->format;
    const struct sub_blocks kind = sub_blocks_of(format->element);
    const int count = DIVIDED_BLOCK_UNITS / kind.units, bits = kind.entry_bits;
    const unsigned sign = kind.has_minimums ? 0 : 1U << (bits - 1);
    const nib_quantized *arrays = &output->piece->arrays;
    uint64_t string = 0;
    const int64_t first = block * count - skipped_sub_blocks(output->piece);
    const int64_t end = smaller(first + count, group_count(output->piece));
    int held = 0;
    for (int64_t group = larger(first, 0); group < end; group++)
        for (int plane = 0; plane <= kind.has_minimums; plane++, string >>= bits, held -= bits) {
            if (held < bits) {
                string |= (uint64_t)word_at(words, output->index) << held;
                words += 4 * output->width;
                held += 32;
            }
            uint8_t *row = plane_row(plane ? &arrays->minimums : &arrays->sub_scales,
                                     output->expert, output->row);
            row[group] = (uint8_t)(((string & ((1U << bits) - 1)) ^ sign) - sign);
        }
}

// Copies an entry of a block's header, and returns where the next plane's entries begin.
static const uint8_t *read_entry(const struct output *output, nib_plane_role role,
                                 const uint8_t *entries, int64_t block) {
    const struct view *piece = output->piece;
    int bytes = entry_bytes(piece, role);
    for (int i = 0; i < bytes; i++)
        plane_row(strided_plane(&piece->arrays, role), output->expert,
                  scale_row(piece, output->row))[block * bytes + i] =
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

// `expert` and `rows` count within the piece.
static void read_rows(const struct pack_job *job, int64_t expert, nib_range rows) {
    const struct cpu_weight *weight = cpu_weight_of(job->weight);
    struct output output = {
        .layout = layout_of(weight, job->first_expert + expert, NIB_ACCURATE),
        .width = panel_width(weight->tier),
        .lanes = weight->tier->lanes,
        .piece = job->piece,
        .expert = expert,
    };
    for (output.row = rows.begin; output.row < rows.end; output.row++) {
        int64_t place = job->first_row + output.row;
        output.panel = panel_of(weight, job->first_expert + expert, place / output.width);
        output.index = place % output.width;
        output.lane = output.index % output.lanes;
        read_codes(&output);
        if (begins_scale_row(job->piece, output.row)) read_headers(&output);
    }
}

void nib_cpu_read_panel(const struct pack_job *job) {
    read_rows(job, 0, (nib_range){0, job->piece->arrays.rows});
}

// The range counts rows through all of the piece's experts.
static void read_range(const void *argument, int worker, nib_range range) {
    (void)worker;
    const struct pack_job *job = argument;
    for (int64_t rows = job->piece->arrays.rows, at = range.begin; at < range.end;) {
        int64_t count = smaller(range.end - at, rows - at % rows);
        read_rows(job, at / rows, (nib_range){at % rows, at % rows + count});
        at += count;
    }
}

// An output that holds a NaN has lost its own.
static float read_global_scale(const struct pack_job *job, int64_t expert) {
    const struct cpu_weight *weight = cpu_weight_of(job->weight);
    const float *multipliers =
        weight->multipliers +
        (job->first_expert + expert) * weight->panels * panel_width(weight->tier) + job->first_row;
    for (int64_t row = 0; row < job->piece->arrays.rows; row++)
        if (!isnan(multipliers[row])) return multipliers[row];
    return 1;
}

nib_status nib_cpu_read(nib_context *context, const struct pack_job *job) {
    const nib_quantized *piece = &job->piece->arrays;
    int64_t rows = piece->experts * piece->rows;
    nib_run_ranges(context, rows * piece->columns / LEAST_ELEMENTS / 8, rows, read_range, job);
    for (int64_t expert = 0; piece->global_scale && expert < piece->experts; expert++)
        piece->global_scale[expert] = read_global_scale(job, expert);
    return NIB_OK;
}

void nib_cpu_read_order(const nib_weight *common, int64_t expert, int32_t *g_idx) {
    const struct layout *layout = layout_of(cpu_weight_of(common), expert, NIB_FAST);
    for (int64_t k = 0; k < common->columns; k++) g_idx[k] = group_of_input(layout, k);
}
