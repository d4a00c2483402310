// Undoes kernels/pack.h, an output at a time. Whoever changes the packed form changes both.
#include "cpu/matmul/strips.h"

#include "cpu/tiers/tier.h"

#include <string.h>

// One output's share of a panel, and the row of a piece that it goes to.
struct output {
    const struct layout *layout;
    const uint8_t *panel;
    int64_t width, lanes, index; // index counts within the panel
    const struct view *piece;
    int64_t row;
};

static uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    uint32_t moved = (word ^ word >> distance) & mask;
    return word ^ moved ^ moved << distance;
}

// `words` holds a word for each output of the panel.
static uint32_t read_word(const struct output *output, const uint8_t *words) {
    const nib_format *format = &output->piece->format;
    nib_entry entry = format->planes[NIB_PLANE_CODES].entry;
    uint32_t word = 0;
    if (entry == NIB_ENTRY_F16 || entry == NIB_ENTRY_E4M3) {
        int64_t lane = output->index % output->lanes;
        const uint8_t *low = words + 4 * (output->index - lane) + 2 * lane;
        memcpy(&word, low, 2);
        memcpy((uint8_t *)&word + 2, low + 2 * output->lanes, 2);
        return word;
    }
    memcpy(&word, words + 4 * output->index, sizeof word);
    return format->bits == 4 ? swap_bits(swap_bits(word, 0x00F000F0, 4), 0x0000FF00, 8) : word;
}

static void read_codes(const struct output *output) {
    const struct view *piece = output->piece;
    uint8_t *to = plane_row(&piece->arrays.codes, 0, output->row);
    int64_t left = piece->sizes.code_row_bytes;
    for (const struct segment *segment = output->layout->segments; left > 0; segment++) {
        const uint8_t *words = output->panel + segment->codes;
        int64_t count = units_in(segment) * UNIT * piece->format.bits / 32;
        for (int64_t w = 0; w < count && left > 0; w++, to += 4, left -= 4) {
            uint32_t word = read_word(output, words + w * 4 * output->width);
            if (left >= 4)
                memcpy(to, &word, 4);
            else
                memcpy(to, &word, (size_t)left);
        }
    }
}

// The plane lies `at` panel widths into each header, or from where a sub-block's codes begin.
static void read_header_plane(const struct output *output, nib_plane_role role, int64_t at) {
    const struct view *piece = output->piece;
    if (!has_plane(&piece->format, role)) return;
    const struct segment *segments = output->layout->segments;
    bool is_sub = piece->format.planes[role].block_columns != piece->format.block_columns;
    int bytes = entry_bytes(piece, role);
    const uint8_t *from = output->panel + at * output->width + output->index * bytes;
    uint8_t *to = plane_row(strided_plane(&piece->arrays, role), 0, output->row);
    for (int64_t s = 0; s < output->layout->segment_count; s++) {
        if (!is_sub && s > 0 && segments[s].header == segments[s - 1].header) continue;
        for (int i = 0; i < bytes; i++)
            *to++ = from[(is_sub ? segments[s].codes : segments[s].header) + (uint32_t)i];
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
        read_codes(&output);
        read_header_plane(&output, NIB_PLANE_SCALES, 0);
        read_header_plane(&output, NIB_PLANE_ZEROS, weight->scale_bytes);
        read_header_plane(&output, NIB_PLANE_SUB_SCALES, -2);
        read_header_plane(&output, NIB_PLANE_MINIMUMS, -1);
    }
}
