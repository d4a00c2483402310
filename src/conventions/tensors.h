// A convention is a description of its tensors. Importing and exporting are written once, and
// follow that description.
#ifndef NIB_CONVENTIONS_TENSORS_H
#define NIB_CONVENTIONS_TENSORS_H

#include "conventions/dtypes.h"
#include "conventions/part.h"
#include "ops/view.h"

#include <nibblas/conventions.h>

enum { WORD_BITS = 32, WORD_BYTES = 4, NIBBLES_PER_WORD = 8 };

// Fields of 3, 5 or 6 bits follow one another across words, and so fill whole ones in runs of 32.
enum { RUN_FIELDS = 32, MOST_RUN_WORDS = 6 };

enum code_order {
    CODES_PLAIN,      // nibblas's own bytes, perhaps with rows padded to whole words
    CODES_SIGNED,     // the same in two's complement
    CODES_TRANSPOSED, // the same, transposed as a matrix of words
    CODES_AWQ,        // [K, N], packed along N in AWQ's order
};

enum need {
    REQUIRED,
    USUAL,     // planned, but some files lack it
    TOLERATED, // not planned, but some files have it
};

// How a layer lies in its tensors.
struct storage {
    nib_stored stored;
    struct view whole; // with no planes
    enum need needs[NIB_ROLES];
    enum code_order codes;
    bool groups_first;   // scales and zero points are [groups, N]
    bool zeros_less_one; // each zero point is stored as one less
    bool byte_zeros;     // zero points are bytes [N, groups], not packed into words along N
    bool divides;        // the global scale is a divisor
    bool unset_g_idx;    // a g_idx that holds -1 means the plain order
};

struct convention {
    const char *name;
    // For a new layer: changes its format and scale dtype to what the convention's loaders take,
    // or refuses it. It may be NULL. Reading is more lenient, and does not call it.
    nib_status (*adapt)(nib_context *context, const nib_format *format, nib_stored *stored);
    // Adds the tensors to a description that has none, or refuses its format.
    nib_status (*describe)(nib_context *context, struct storage *storage);
};

extern const struct convention nib_float_convention, nib_gptq_convention, nib_gptq_v2_convention,
    nib_awq_convention, nib_compressed_tensors_convention, nib_modelopt_convention,
    nib_fp8_convention, nib_gpt_oss_convention, nib_quark_convention, nib_mlx_convention;

// Describes a caller's tensors once they are checked. They keep their dtypes, sizes and data, and
// take their shapes from the plan.
nib_status nib_storage_of(nib_context *context, const nib_stored *stored, struct storage *storage);

// Refuses a GPU context, and tensors without data.
nib_status nib_check_reachable(nib_context *context, const struct storage *storage);

nib_status nib_check_apart_from_tensors(nib_context *context, const struct storage *storage,
                                        struct region region);

// Changes the tensors as its dialect says, or refuses the dialect.
nib_status nib_follow_dialect(nib_context *context, struct storage *storage);

// ---- For describing --------------------------------------------------------------------------

// The lengths are those of one expert.
#define ADD_TENSOR(storage, role, suffix, dtype, ...)                                              \
    nib_add_tensor(storage, role, suffix, dtype, (int64_t[]){__VA_ARGS__},                         \
                   COUNT(((int64_t[]){__VA_ARGS__})))
void nib_add_tensor(struct storage *storage, nib_role role, const char *suffix, const char *dtype,
                    const int64_t *shape, size_t rank);

// The codes or the scales as nibblas's own planes, under their usual dtype.
void nib_add_plain_codes(struct storage *storage, const char *suffix);
void nib_add_plain_scales(struct storage *storage, const char *suffix);

const char *nib_scale_dtype_name(const struct storage *storage);

// Names an unsigned integer format. A group of 0 is a whole row.
void nib_name_unsigned(nib_stored *stored, int bits, int64_t group, const char *ending);

// Both give NIB_UNSUPPORTED, and say why the convention cannot hold the layer.
nib_status nib_refuse_format(nib_context *context, const nib_stored *stored, const char *held);
nib_status nib_require_multiple(nib_context *context, const nib_stored *stored, const char *axis,
                                int64_t length, int64_t unit);

// Refuses a last group that is short.
nib_status nib_require_whole_groups(nib_context *context, const nib_format *format,
                                    nib_stored *stored);

static inline int64_t words_for(const struct storage *storage, int64_t fields) {
    return divide_up(fields * storage->whole.format.bits, WORD_BITS);
}

// ---- For moving data -------------------------------------------------------------------------

static inline bool has_runs(const struct storage *storage) {
    return has_plane(&storage->whole.format, NIB_PLANE_HIGH_BITS);
}

// The fields that share a word, or a run.
static inline int64_t fields_together(const struct storage *storage) {
    return has_runs(storage) ? RUN_FIELDS : WORD_BITS / storage->whole.format.bits;
}

// The top bit of each code in a byte.
static inline uint8_t sign_bits(const nib_format *format) {
    return (uint8_t)(UINT8_MAX / largest_entry(format, NIB_PLANE_CODES) * middle_code(format));
}

// The format's blocks that share a stored scale, along each axis.
static inline int64_t rows_per_scale(const struct storage *storage) {
    int64_t rows = storage->stored.dialect.block_rows;
    return rows ? rows / storage->whole.format.block_rows : 1;
}

static inline int64_t groups_per_scale(const struct storage *storage) {
    int64_t columns = storage->stored.dialect.block_columns;
    return columns ? columns / storage->whole.format.block_columns : 1;
}

// Whether the even nibbles of a word come first.
static inline bool has_awq_order(const struct storage *storage) {
    return (storage->codes == CODES_AWQ) != storage->stored.dialect.other_order;
}

// The length of a tensor's first axis after the experts.
static inline int64_t leading_axis(const struct storage *storage, const nib_array *tensor) {
    size_t first = storage->stored.experts > 0;
    return tensor->rank > first ? tensor->shape[first] : 1;
}

// Whether a tensor has one entry where the plan has many, for each expert or for them all.
bool nib_is_broadcast(const struct storage *storage, nib_role role);

// A tensor as rows of bytes. One that is broadcast has a single entry to an expert.
nib_plane nib_tensor_plane(const struct storage *storage, nib_role role);

#endif
