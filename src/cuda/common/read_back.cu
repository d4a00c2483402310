// Undoes pack.cu. Whoever changes the packed form changes both.
#include "cuda/common/codes.h"
#include "cuda/common/planes.h"
#include "format/act_order.h"

#include <stdlib.h>

constexpr int THREADS = 128;

struct read_job {
    view piece;
    packed weight;
    int64_t first_expert, first_row;
};

// Some runs of some of the piece's rows, which are counted through its experts. Runs begin where
// every plane begins a byte, so the first may lie partly before the piece.
struct window_job {
    read_job read;
    int64_t first_row, rows;
    int first_run, runs;
    int32_t positions[PARAMETER_INTEGERS]; // of the runs' inputs, under act-order
};

INLINE int64_t panel_of(const read_job &job, int64_t expert, int64_t row) {
    return (job.first_expert + expert) * job.weight.panels + (job.first_row + row) / PANEL;
}

INLINE uint32_t packed_code(const read_job &job, int64_t panel, int output, int position) {
    int bits = job.weight.bits, pairs = pairs_per_word(bits), spare = spare_bits(bits);
    uint32_t mask = (1u << bits) - 1;
    int pair = position % STEP / 8 * 2 + output % 2, half = position % 2;
    int lane = output / 2 * 4 + position % 8 / 2;
    const uint32_t *step = (const uint32_t *)codes_at(job.weight, bits, panel, position / STEP);
    auto word = [&](int index) { return step[word_in_step(bits, index, lane)]; };
    if (looks_up(job.piece.format.element)) {
        uint32_t code = word(pair / pairs) >> 4 * codebook_nibble(pair % pairs, half) & 15;
        return job.piece.format.element == NIB_ELEMENT_IQ4 ? swap_top_bits(code) : code;
    }
    if (pair < pairs * bits) return word(pair / pairs) >> (pair % pairs * bits + 16 * half) & mask;
    uint32_t code = 0;
    ROLLED for (int bit = 0; bit < bits; bit++) {
        int at = (pair - pairs * bits) * bits + bit;
        code |= (word(at / spare) >> (pairs * bits + at % spare + 16 * half) & 1) << bit;
    }
    return code;
}

ANYWHERE int skipped_inputs(const view &piece) { return (int)piece.column_phase % RUN; }

// A run's entries take as many bytes as one has bits.
INLINE void store_run(const view &piece, nib_plane_role role, int64_t expert, int64_t row, int run,
                      uint64_t entries) {
    int bits = piece.sizes.planes[role].entry_bits;
    uint8_t *target = plane_row(strided_plane(&piece.arrays, role), expert, row);
    ROLLED for (int i = 0; i < bits; i++) {
        int at = run * bits - skipped_inputs(piece) * bits / 8 + i;
        if (at >= 0 && at < piece.sizes.planes[role].row_bytes)
            target[at] = (uint8_t)(entries >> 8 * i);
    }
}

static KERNEL(THREADS, 1) read_codes(PARAMETER window_job window) {
    const read_job &job = window.read;
    const view &piece = job.piece;
    int64_t item = global_thread(THREADS), flat_row = window.first_row + item / window.runs;
    if (item >= window.rows * window.runs) return;
    int64_t expert = flat_row / piece.arrays.rows, row = flat_row % piece.arrays.rows;
    int64_t panel = panel_of(job, expert, row);
    int offset = (int)(item % window.runs), run = window.first_run + offset;
    int bits = piece.sizes.planes[NIB_PLANE_CODES].entry_bits;
    uint64_t low = 0, high = 0;
    ROLLED for (int i = 0; i < RUN; i++) {
        int input = run * RUN + i - skipped_inputs(piece);
        if (input < 0 || input >= job.weight.columns) continue;
        int position =
            job.weight.reordered ? window.positions[offset * RUN + i] : job.weight.lead + input;
        uint32_t code = packed_code(job, panel, (int)((job.first_row + row) % PANEL), position);
        if (bits > 8) {
            store_entry(plane_row(&piece.arrays.codes, expert, row) + 2 * input, 2, code);
            continue;
        }
        low |= (uint64_t)(code & ((1u << bits) - 1)) << i * bits;
        high |= (uint64_t)(code >> bits) << i * (piece.format.bits - bits);
    }
    if (bits > 8) return;
    store_run(piece, NIB_PLANE_CODES, expert, row, run, low);
    store_run(piece, NIB_PLANE_HIGH_BITS, expert, row, run, high);
}

// The column of scales that a header holds, or -1 if it repeats one or serves only padding.
INLINE int first_use(const packed &weight, int64_t expert, int header) {
    if (!weight.orders) return header;
    int64_t order = order_of(weight, expert);
    const int32_t *group = weight.group_of + order * weight.headers + header;
    bool is_padding =
        weight.input_at[order * positions_of(weight) + header * weight.span * UNIT] < 0;
    return is_padding || (header && group[-1] == *group) ? -1 : *group;
}

INLINE void read_sub_blocks(const view &piece, const uint8_t *string, int64_t expert, int64_t row,
                            int header) {
    const nib_format &format = piece.format;
    int bits = format.planes[NIB_PLANE_SUB_SCALES].bits, groups = groups_per_block(&format);
    int width = bits + format.planes[NIB_PLANE_MINIMUMS].bits, held = 0;
    uint32_t sign = (uint32_t)-least_entry(&format, NIB_PLANE_SUB_SCALES), waiting = 0;
    uint32_t mask = (1u << width) - 1;
    ROLLED for (int i = 0; i < groups; i++, waiting >>= width, held -= width) {
        for (; held < width; held += 8) waiting |= (uint32_t)*string++ << held;
        int group = header * groups + i - skipped_sub_blocks(&piece);
        if (group < 0 || group >= group_count(&piece)) continue;
        uint32_t entry = waiting & mask;
        plane_row(&piece.arrays.sub_scales, expert, row)[group] =
            (uint8_t)(((entry & ((1u << bits) - 1)) ^ sign) - sign);
        if (width > bits)
            plane_row(&piece.arrays.minimums, expert, row)[group] = (uint8_t)(entry >> bits);
    }
}

static KERNEL(THREADS, 1) read_headers(PARAMETER read_job job) {
    const packed &weight = job.weight;
    const view &piece = job.piece;
    int64_t item = global_thread(THREADS);
    int header = (int)(item % weight.headers);
    int64_t row = item / weight.headers % piece.arrays.rows;
    int64_t expert = item / weight.headers / piece.arrays.rows;
    if (expert >= piece.arrays.experts || !begins_scale_row(&piece, row)) return;
    int column = first_use(weight, job.first_expert + expert, header);
    if (column < 0 || column >= piece.sizes.scale_columns) return;

    int place = (int)((job.first_row + row) % PANEL);
    const uint8_t *entries = header_at(weight, panel_of(job, expert, row), header);
    auto read = [&](nib_plane_role role, const nib_plane &plane) {
        int bytes = entry_bytes(&piece, role);
        if (bytes)
            store_entry(plane_row(&plane, expert, scale_row(&piece, row)) + column * bytes, bytes,
                        load_entry(entries + place * bytes, bytes));
        entries += PANEL * bytes;
    };
    read(NIB_PLANE_SCALES, piece.arrays.scales);
    read(NIB_PLANE_ZEROS, piece.arrays.zeros);
    if (!has_sub_blocks(&piece.format)) return;
    int string_bytes =
        weight.header_bytes / PANEL - weight.scale_bytes - (int)piece.sizes.zero_bytes;
    read_sub_blocks(piece, entries + place * string_bytes, expert, row, header);
}

// An output that holds a NaN has lost its own.
static KERNEL(THREADS, 1) read_global_scales(PARAMETER read_job job) {
    int64_t expert = global_thread(THREADS);
    if (expert >= job.piece.arrays.experts) return;
    const output_note *notes =
        job.weight.notes + (job.first_expert + expert) * job.weight.panels * PANEL + job.first_row;
    int64_t row = 0;
    while (row < job.piece.arrays.rows && is_nan(notes[row].multiplier)) row++;
    job.piece.arrays.global_scale[expert] = row < job.piece.arrays.rows ? notes[row].multiplier : 1;
}

// `next` has the position at which each group's next input lies.
static void place_window(window_job &window, const int32_t *g_idx, int32_t *next) {
    const view &piece = window.read.piece;
    for (int i = 0; i < window.runs * RUN; i++) {
        int input = window.first_run * RUN + i - skipped_inputs(piece);
        if (input >= 0 && input < piece.arrays.columns) window.positions[i] = next[g_idx[input]]++;
    }
}

nib_status nib_cuda_read(nib_context *context, const pack_job *given) {
    const view &piece = *given->piece;
    const packed &weight = packed_of(given->weight);
    if (weight.is_rounded)
        return FAIL(context, NIB_UNSUPPORTED, "a GPU holds only roundings of %s weights",
                    piece.arrays.format);
    int32_t *next =
        weight.reordered ? (int32_t *)calloc(piece.sizes.scale_columns, sizeof *next) : nullptr;
    if (weight.reordered && !next)
        return FAIL(context, NIB_OUT_OF_MEMORY, "cannot allocate memory for the act-order");

    queue work = open_queue(context);
    window_job window = {{piece, weight, given->first_expert, given->first_row}};
    int64_t rows = piece.arrays.experts * piece.arrays.rows;
    int runs = (int)divide_up(skipped_inputs(piece) + weight.columns, RUN);
    int width = weight.reordered ? PARAMETER_INTEGERS / RUN : runs;
    window.rows = rows / order_count(&piece);
    for (int64_t order = 0; order < order_count(&piece); order++) {
        window.first_row = order * window.rows;
        if (next) find_group_starts(&piece, order, next);
        for (window.first_run = 0; window.first_run < runs; window.first_run += width) {
            window.runs = (int)smaller(width, runs - window.first_run);
            if (next) place_window(window, expert_g_idx(&piece, order), next);
            launch(work, read_codes, threads_for(window.rows * window.runs, THREADS), window);
        }
    }
    free(next);
    if (weight.header_bytes)
        launch(work, read_headers, threads_for(rows * weight.headers, THREADS), window.read);
    if (piece.arrays.global_scale)
        launch(work, read_global_scales, threads_for(piece.arrays.experts, THREADS), window.read);
    return close_queue(work);
}

void nib_cuda_read_order(const nib_weight *weight, int64_t expert, int32_t *g_idx) {
    const gpu_weight *handle = (const gpu_weight *)weight;
    memcpy(g_idx, handle->g_idx + order_of(handle->arrays, expert) * weight->columns,
           weight->columns * sizeof *g_idx);
}
