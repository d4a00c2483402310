// Packs a piece of plain arrays into its place in a weight.
#include "cuda/common/codes.h"
#include "cuda/common/planes.h"

constexpr int THREADS = 128;

struct piece_job {
    view piece;
    packed weight;
    nib_dtype rounding; // of f32 weights, which the notes first lift into the range of f16
    int64_t first_expert, first_row;
    int64_t first_panel, panels; // that the piece touches
};

// The plain arrays of one of a lane's outputs.
struct lane_row {
    code_row codes; // NULL if it is not in the piece
    float lift;
};

INLINE uint32_t stored_code(const piece_job &job, const lane_row &row, int input) {
    if (input < 0) return 0;
    uint32_t code = code_at(job.piece, row.codes, input);
    if (job.weight.is_rounded)
        return pair_from_floats(job.rounding, as_float((vint)code) * row.lift, 0);
    return job.piece.format.element == NIB_ELEMENT_IQ4 ? swap_top_bits(code) : code;
}

// A piece may end inside a panel, so the codes of other outputs are kept.
static KERNEL(THREADS, 1) pack_codes(PARAMETER piece_job job) {
    const packed &weight = job.weight;
    int64_t item = global_thread(THREADS) / WARP;
    int step = (int)(item % weight.steps);
    int64_t panel = job.first_panel + item / weight.steps % job.panels;
    int64_t expert = item / weight.steps / job.panels, target_expert = job.first_expert + expert;
    if (expert >= job.piece.arrays.experts) return;

    int64_t target_panel = target_expert * weight.panels + panel;
    lane_row rows[2] = {};
    UNROLLED_FOR (side, 2) {
        int64_t row = panel * PANEL + lane_output() + side - job.first_row;
        if (row < 0 || row >= job.piece.arrays.rows) continue;
        output_note note = weight.notes[target_panel * PANEL + lane_output() + side];
        rows[side] = {code_row_of(job.piece, expert, row),
                      job.rounding == NIB_F16 ? power_of_two(note.f16_shift) : 1};
    }
    int bits = weight.bits, pairs = pairs_per_word(bits), spare = spare_bits(bits);
    ROLLED for (int index = 0; index < bits; index++) {
        uint32_t *target =
            (uint32_t *)codes_at(weight, bits, target_panel, step) + word_in_step(bits, index);
        uint32_t word = *target;
        // Whole codes, and then the spare bits one at a time.
        ROLLED for (int field = 0; field < pairs + spare; field++) {
            int pair = index * pairs + field, first = 0, width = bits, place = field * bits;
            if (field >= pairs) {
                int bit = index * spare + field - pairs;
                pair = pairs * bits + bit / bits, first = bit % bits;
                width = 1, place = pairs * bits + field - pairs;
            }
            lane_row row = pair % 2 ? rows[1] : rows[0];
            if (!row.codes.low) continue;
            UNROLLED_FOR (half, 2) {
                int position = step * STEP + pair / 2 * 8 + lane_index() % 4 * 2 + half;
                uint32_t code = stored_code(job, row, input_at(weight, target_expert, position));
                uint32_t mask = (1u << width) - 1;
                int shift = looks_up(job.piece.format.element) ? 4 * codebook_nibble(field, half)
                                                               : place + 16 * half;
                word = (word & ~(mask << shift)) | (code >> first & mask) << shift;
            }
        }
        *target = word;
    }
}

// `expert` and `row` count within the piece. Headers that serve only padding repeat a group.
template <bool DIVIDED>
INLINE stored_group group_for(const piece_job &job, int64_t expert, int64_t row, int header,
                              int sub_block) {
    const packed &weight = job.weight;
    const view &piece = job.piece;
    int group = header;
    if (DIVIDED)
        group = header * groups_per_block(&piece.format) + sub_block - skipped_sub_blocks(&piece);
    if (weight.orders)
        group =
            weight.group_of[order_of(weight, job.first_expert + expert) * weight.headers + header];
    return load_group<DIVIDED>(piece, expert, row,
                               min_int(max_int(group, 0), (int)group_count(&piece) - 1));
}

template <bool DIVIDED> static KERNEL(THREADS, 1) pack_headers(PARAMETER piece_job job) {
    const packed &weight = job.weight;
    int64_t item = global_thread(THREADS), rows = job.piece.arrays.rows;
    int header = (int)(item % weight.headers);
    int64_t row = item / weight.headers % rows, expert = item / weight.headers / rows;
    if (expert >= job.piece.arrays.experts) return;

    int64_t output = job.first_row + row;
    int place = (int)(output % PANEL);
    int zero_bytes = (int)job.piece.sizes.zero_bytes;
    uint8_t *target =
        header_at(weight, (job.first_expert + expert) * weight.panels + output / PANEL, header);
    stored_group stored = group_for<DIVIDED>(job, expert, row, header, 0);
    store_entry(target + place * weight.scale_bytes, weight.scale_bytes, stored.scale);
    store_entry(target + PANEL * weight.scale_bytes + place * zero_bytes, zero_bytes, stored.zero);
    if (!DIVIDED) return;
    const nib_format &format = job.piece.format;
    int bits = format.planes[NIB_PLANE_SUB_SCALES].bits, groups = groups_per_block(&format);
    int width = bits + format.planes[NIB_PLANE_MINIMUMS].bits, held = 0;
    target += PANEL * (weight.scale_bytes + zero_bytes) + place * groups * width / 8;
    uint32_t waiting = 0;
    for (int i = 0; i < groups; i++) {
        stored = group_for<DIVIDED>(job, expert, row, header, i);
        uint32_t entry = (stored.sub_scale & ((1u << bits) - 1)) | stored.minimum << bits;
        waiting |= (entry & ((1u << width) - 1)) << held;
        for (held += width; held >= 8; held -= 8, waiting >>= 8) *target++ = (uint8_t)waiting;
    }
}

// Below this, f16's subnormals would cost a unit more than a quarter of the error bound.
constexpr float LEAST_F16_UNIT = 0x1p-13f, LARGEST_F16 = 65504;

// How the magnitudes of an output's units and scales range, as the bits of floats. The least are
// negated, so that all four are maxima.
struct magnitudes {
    int32_t largest_unit, largest_scale, least_unit, least_scale;
};

INLINE bool is_within(int32_t negated_least, int32_t largest, float lift, float floor) {
    return !largest ||
           (as_float(-negated_least) * lift >= floor && as_float(largest) * lift <= LARGEST_F16);
}

// A folded scale must be accurate in f16 as well as its products. That of a small float carries the
// deficit, and its shift leaves room for the largest code and for one binade more.
INLINE output_note note_for(const nib_format &format, magnitudes seen, float multiplier) {
    bool is_small_float = format.element == NIB_ELEMENT_E2M1 || format.element == NIB_ELEMENT_E4M3;
    int deficit = is_small_float ? deficit_of(format.bits, NIB_F16) : 0;
    int shift = f16_shift_for(as_float(max_int(seen.largest_unit, seen.largest_scale)));
    if (is_small_float)
        shift = min_int(f16_shift_for(as_float(seen.largest_scale)) - (format.bits == 8), 126) -
                deficit;
    // Under a power of two, E2M1 stays exact among the subnormals.
    float floor = format.scale == NIB_SCALE_E8M0 && format.bits == 4 ? 0x1p-21f : LEAST_F16_UNIT;
    bool folds = is_within(seen.least_unit, seen.largest_unit, power_of_two(shift), floor) &&
                 is_within(seen.least_scale, seen.largest_scale, power_of_two(shift + deficit),
                           LEAST_F16_UNIT / 2);
    return {multiplier, (int8_t)shift,
            is_within(seen.least_unit, seen.largest_unit, 1, LEAST_F16_UNIT) ||
                is_f16(format.element),
            folds || is_nan(multiplier)};
}

// A warp reads one output. The product's decoders take every code and scale for a finite number.
template <bool DIVIDED> static KERNEL(THREADS, 1) note_outputs(PARAMETER piece_job job) {
    const packed &weight = job.weight;
    const nib_format &format = job.piece.format;
    int64_t item = global_thread(THREADS) / WARP;
    int64_t row = item % job.piece.arrays.rows, expert = item / job.piece.arrays.rows;
    if (expert >= job.piece.arrays.experts) return;

    code_row codes = code_row_of(job.piece, expert, row);
    float global = global_scale(&job.piece, expert);
    int32_t broken = false;
    magnitudes seen = {0, 0, -F32_INFINITY, -F32_INFINITY};
    for (int unit = lane_index(); unit < weight.steps * STEP_UNITS; unit += WARP) {
        int sub_block =
            DIVIDED ? unit_in_header(weight, unit) * UNIT / (int)group_columns(&format) : 0;
        stored_group stored =
            group_for<DIVIDED>(job, expert, row, header_of(weight, unit), sub_block);
        grid group = decode_group(job.piece, stored);
        bool unusable =
            !is_finite(group.scale) || !is_finite(group.offset) || is_out_of_range(format, stored);
        int32_t top = 0;
        for (int position = unit * UNIT; position < (unit + 1) * UNIT; position++) {
            int input = input_at(weight, job.first_expert + expert, position);
            if (input < 0) continue;
            float value = value_of(format, group, global, code_at(job.piece, codes, input));
            top = max_int(top, magnitude_bits(value));
            broken |= unusable || is_nan(value);
        }
        int32_t scale = format.scale ? magnitude_bits(group.scale) : 0;
        // Padding has code 0, which must stay finite too.
        int32_t padding = magnitude_bits(value_of(format, group, global, 0));
        seen.largest_unit = max_int(seen.largest_unit, max_int(top, padding));
        seen.largest_scale = max_int(seen.largest_scale, scale);
        if (top) seen.least_unit = max_int(seen.least_unit, -top);
        if (top && scale) seen.least_scale = max_int(seen.least_scale, -scale);
    }
    seen = {warp_max(seen.largest_unit), warp_max(seen.largest_scale), warp_max(seen.least_unit),
            warp_max(seen.least_scale)};
    output_note note = note_for(format, seen, warp_max(broken) ? not_a_number() : global);
    if (job.rounding == NIB_F16) note.multiplier *= power_of_two(-note.f16_shift);
    int64_t first_output = (job.first_expert + expert) * weight.panels * PANEL + job.first_row;
    if (lane_index() == 0) weight.notes[first_output + row] = note;
}

static void pack_piece(queue &work, const pack_job *given, nib_dtype dtype) {
    const packed &weight = packed_of(given->weight, dtype);
    int64_t experts = given->piece->arrays.experts, rows = given->piece->arrays.rows;
    piece_job job = {*given->piece,
                     weight,
                     dtype,
                     given->first_expert,
                     given->first_row,
                     given->first_row / PANEL,
                     divide_up(given->first_row % PANEL + rows, PANEL)};
    bool divided = has_sub_blocks(&job.piece.format);
    if (weight.header_bytes)
        launch(work, divided ? pack_headers<true> : pack_headers<false>,
               threads_for(experts * rows * weight.headers, THREADS), job);
    launch(work, divided ? note_outputs<true> : note_outputs<false>,
           threads_for(experts * rows * WARP, THREADS), job);
    launch(work, pack_codes, threads_for(experts * job.panels * weight.steps * WARP, THREADS), job);
}

nib_status nib_cuda_pack(nib_context *context, const pack_job *given) {
    queue work = open_queue(context);
    pack_piece(work, given, NIB_BF16);
    if (packed_of(given->weight).is_rounded) pack_piece(work, given, NIB_F16);
    nib_cuda_settle_weights(work);
    return close_queue(work);
}
