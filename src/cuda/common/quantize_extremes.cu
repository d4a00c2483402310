// Quantizes by the rules that need only a block's extremes. A team of threads shares each block,
// with its weights in registers, and each thread runs the rule on the team's extremes.
#include "cuda/common/quantize.h"

using block_values = const float *;
using block_codes = vint *;
using block_entries = vint *;

#include "format/rules.h"

constexpr int THREADS = 256, MOST_THREADS = 1024;

// A thread's weights at one time, which are a whole block in MX and NVFP4.
FOLDABLE int share_width(rule_kind kind) {
    return kind == RULE_NONE ? RUN : kind == RULE_NVFP4 ? 16 : 32;
}

// These are the rules with float scales, whose blocks may have any size.
FOLDABLE bool divides(rule_kind kind) { return kind == RULE_INTEGER || kind == RULE_FP8; }

// A team takes a patch, which is a block unless a scale serves a whole expert or there is none. It
// is some lanes of a warp, or else all the threads of their block.
struct teams_job {
    quantize_job job;
    int patch_rows, patch_columns;
    uint32_t across;           // patches in a row of them
    int width;                 // of a member's share
    int team_shift, row_shift; // of a thread's index, to give its team, and of a member's, its row
    int block_teams;
};

// In the order of ordered(). A rule for floats needs only `high`, as the largest magnitude.
struct extremes {
    int32_t low = INT32_MAX, high = INT32_MIN;
};

// Comparing floats' bits as they are costs half as much as ordering each. The extremes are among
// three: the largest if any is positive, the least if any is negative, and the nearest to zero.
template <bool BOTH, int N>
INLINE extremes extremes_of(const uint8_t *first, nib_dtype dtype, int count, float (&values)[N]) {
    int32_t above = INT32_MIN;
    uint32_t below = 0, nearest = UINT32_MAX;
    visit_share(first, dtype, count, values, [&](float value) {
        uint32_t bits = as_int(value);
        above = max_int(above, as_int(value));
        below = bits > below ? bits : below;
        nearest = bits < nearest ? bits : nearest;
    });
    if (!BOTH) return {0, max_int(above & F32_MAGNITUDE, (int32_t)below & F32_MAGNITUDE)};
    return {min_int(ordered((vint)below), ordered((vint)nearest)),
            max_int(ordered(above), ordered((vint)nearest))};
}

template <bool BOTH> INLINE extremes join_lanes(extremes ends, int lanes) {
    ROLLED for (int mask = 1; mask < lanes; mask *= 2) {
        if (BOTH) ends.low = min_int(ends.low, (int32_t)shuffle_xor(ends.low, mask));
        ends.high = max_int(ends.high, (int32_t)shuffle_xor(ends.high, mask));
    }
    return ends;
}

template <bool BOTH> INLINE extremes join_team(extremes ends, int team) {
    ends = join_lanes<BOTH>(ends, min_int(team, WARP));
    if (team <= WARP) return ends;
    extremes *of_warps = (extremes *)shared_memory();
    if (lane_index() == 0) of_warps[warp_index()] = ends;
    sync_block();
    int warps = team / WARP, warp = lane_index() & (warps - 1);
    return join_lanes<BOTH>(warp * WARP < block_size() ? of_warps[warp] : extremes{}, warps);
}

template <int ELEMENT>
INLINE uint32_t code_of(const rule &steps, const encoder &chosen, float value) {
    if (is_plain_float(ELEMENT)) return encode_float(element_dtype(ELEMENT), value);
    return encode_value(&steps, &chosen, value);
}

// Within this factor of 1, no step of exact_quotient() overflows, or underflows where it matters.
constexpr float TAME = 0x1p60f;

// Markstein's correction of a product with the reciprocal, which then equals the rounded quotient,
// at a third of a division's cost. In this form it keeps the sign of zero.
INLINE float exact_quotient(float value, float divisor, float reciprocal) {
    float estimate = value * reciprocal;
    return fused(-reciprocal, fused(divisor, estimate, -value), estimate);
}

// Where the rule would divide, it is given the quotient and a grid of unit steps instead.
template <rule_kind KIND, int ELEMENT, int N>
INLINE void encode_runs(const float (&values)[N], int count, const rule &steps, encoder chosen,
                        uint8_t *codes) {
    constexpr int BITS = element_bits(ELEMENT), WORDS = N * BITS / 32;
    const grid given = chosen.grid;
    float reciprocal = 1 / given.scale;
    chosen.grid = {1, given.zero, 0};
    chosen.range.is_vast = false;
    uint32_t words[WORDS] = {};
    auto encode_with = [&](nib_dtype arithmetic) {
        chosen.arithmetic = arithmetic;
        UNROLLED_FOR (k, N) {
            float value = KIND == RULE_INTEGER ? values[k] - given.offset : values[k];
            if (divides(KIND)) value = exact_quotient(value, given.scale, reciprocal);
            words[k * BITS / 32] += code_of<ELEMENT>(steps, chosen, value) << k * BITS % 32;
        }
    };
    if (KIND != RULE_INTEGER || chosen.arithmetic == NIB_F32)
        encode_with(NIB_F32);
    else if (chosen.arithmetic == NIB_F16)
        encode_with(NIB_F16);
    else
        encode_with(NIB_BF16);
    store_some<WORDS>(codes, (uint32_t)count * BITS / 32, words);
}

template <rule_kind KIND, int ELEMENT>
static KERNEL(MOST_THREADS, 1) quantize_patches(PARAMETER teams_job teams) {
    constexpr int N = share_width(KIND), BITS = element_bits(ELEMENT);
    constexpr bool BOTH = KIND == RULE_INTEGER, TEAMED = divides(KIND);
    constexpr bool LAYOUT = KIND == RULE_MX || KIND == RULE_NVFP4;
    const quantize_job &job = teams.job;
    int team_shift = TEAMED ? teams.team_shift : 0;
    int member = thread_index() & ((1 << team_shift) - 1);
    uint64_t patch = (uint64_t)block_index().x * (uint32_t)teams.block_teams +
                     (uint32_t)(thread_index() >> team_shift);
    uint32_t band = (uint32_t)(patch / teams.across);
    int group = (int)((uint32_t)patch - band * teams.across);

    int down = KIND == RULE_FP8 ? member >> teams.row_shift : 0;
    int along = TEAMED ? (member - (down << teams.row_shift)) * teams.width : 0;
    uint32_t row = KIND == RULE_FP8 ? band * teams.patch_rows + down : band;
    share part = {(int)row, group * (TEAMED ? teams.patch_columns : N) + along};
    int width = TEAMED ? min_int(teams.width, teams.patch_columns - along) : N;
    if (row < (uint32_t)job.target.arrays.rows)
        part.count = min_int(width, (int)job.weights.columns - part.column);

    const uint8_t *first = weights_of(job, part);
    nib_dtype dtype = job.weights.dtype;
    float values[N];
    extremes ends =
        part.count > 0 ? extremes_of<BOTH>(first, dtype, part.count, values) : extremes{};
    bool is_held = fits_registers<N>(first, part.count);
    if (TEAMED) ends = join_team<BOTH>(ends, 1 << team_shift);
    if (part.count <= 0) return;

    nib_rounding rounding = KIND == RULE_MX ? job.rounding : NIB_ROUNDING_DEFAULT;
    rule steps = KIND == RULE_NONE ? rule{} : rule_for(&job.target, dtype, rounding);
    steps.kind = KIND;
    steps.element = ELEMENT;
    if (BOTH) steps.top = (float)((1 << BITS % 32) - 1);
    if (KIND == RULE_NVFP4)
        steps.global = settle_global_scale(job, part, nvfp4_global_scale(largest_of(job)));
    const float high = as_float(BOTH ? ordered(ends.high) : ends.high);
    const float low = BOTH ? as_float(ordered(ends.low)) : 0;
    bool is_whole = KIND == RULE_FP8 && job.maxima;
    const float bounds[] = {is_whole ? largest_of(job) : high, low};
    block header = {bounds, BOTH ? 2 : 1};
    encoder chosen = {};
    if (KIND != RULE_NONE) {
        chosen = choose_grid(&steps, &header);
        if (is_whole ? patch == 0 : member == 0)
            store_header<LAYOUT>(job, (int)band, group, header.scale, header.zero);
    }
    bool is_tame =
        !divides(KIND) || !chosen.usable ||
        (chosen.grid.scale > 1 / TAME && chosen.grid.scale < TAME && high < TAME && low > -TAME);

    uint8_t *codes = codes_of<LAYOUT>(job, part, BITS);
    if (is_held && is_tame && is_aligned<uint32_t>(codes))
        return encode_runs<KIND, ELEMENT>(values, part.count, steps, chosen, codes);
    entry_writer writer = {codes, BITS};
    visit_runs(first, dtype, part.count, [&](int k, float value) {
        writer.append(k, code_of<ELEMENT>(steps, chosen, value), k + 1 == part.count);
    });
}

static int shift_to_reach(int64_t count) {
    int shift = 0;
    while (INT64_C(1) << shift < count) shift++;
    return shift;
}

static auto kernel_for(const view &target) {
    switch (target.format.element) {
    case NIB_ELEMENT_INT4: return quantize_patches<RULE_INTEGER, NIB_ELEMENT_INT4>;
    case NIB_ELEMENT_INT8: return quantize_patches<RULE_INTEGER, NIB_ELEMENT_INT8>;
    case NIB_ELEMENT_E2M1:
        return target.rule == RULE_MX ? quantize_patches<RULE_MX, NIB_ELEMENT_E2M1>
                                      : quantize_patches<RULE_NVFP4, NIB_ELEMENT_E2M1>;
    case NIB_ELEMENT_E4M3:
        return target.rule == RULE_MX ? quantize_patches<RULE_MX, NIB_ELEMENT_E4M3>
                                      : quantize_patches<RULE_FP8, NIB_ELEMENT_E4M3>;
    case NIB_ELEMENT_F16: return quantize_patches<RULE_NONE, NIB_ELEMENT_F16>;
    case NIB_ELEMENT_BF16: return quantize_patches<RULE_NONE, NIB_ELEMENT_BF16>;
    default: return quantize_patches<RULE_NONE, NIB_ELEMENT_F32>;
    }
}

void nib_cuda_quantize_by_extremes(queue &work, const quantize_job &job) {
    const nib_format &format = job.target.format;
    int width = share_width(job.target.rule);
    teams_job teams = {job, 1, width};
    if (format.scale && format.block_rows) {
        teams.patch_rows = (int)format.block_rows;
        teams.patch_columns =
            (int)(format.block_columns ? format.block_columns : job.weights.columns);
    }
    teams.across = (uint32_t)divide_up(job.weights.columns, teams.patch_columns);

    // A block too long for the registers of its team is read twice.
    int64_t columns = smaller(teams.patch_columns, job.weights.columns);
    teams.width = (int)round_up(divide_up(columns, MOST_THREADS / teams.patch_rows), width);
    int64_t per_row = divide_up(columns, teams.width);
    teams.row_shift = shift_to_reach(per_row);
    int64_t members = ((int64_t)(teams.patch_rows - 1) << teams.row_shift) + per_row;
    teams.team_shift = shift_to_reach(members);
    int threads = members > WARP ? (int)round_up(members, WARP) : THREADS;
    teams.block_teams = members > WARP ? 1 : THREADS >> teams.team_shift;

    int64_t patches = divide_up(job.target.arrays.rows, teams.patch_rows) * teams.across;
    launch(work, kernel_for(job.target),
           threads_by_expert(job, divide_up(patches, teams.block_teams) * threads, threads,
                             MOST_THREADS / WARP * sizeof(extremes)),
           teams);
}
