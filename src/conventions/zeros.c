// Zero points that are packed into words along N, or stored one to a signed byte.
#include "conventions/moves.h"

enum { RUN = 64 }; // groups whose words are gathered at a time, so that the rest is vector work

// The outputs of one word or run, in every group.
struct band {
    uint8_t *stored, *plain;
    int64_t group_stride, word_stride;
    int64_t outputs, words;
};

typedef uint32_t band_words[MOST_RUN_WORDS][RUN];

static int64_t outputs_per_band(const struct storage *storage) {
    return storage->byte_zeros ? 1 : fields_together(storage);
}

static int64_t bands_of(const struct zeros_job *job) {
    return divide_up(job->extent.rows, outputs_per_band(job->storage));
}

static struct band band_at(const struct zeros_job *job, int64_t item) {
    const struct storage *storage = job->storage;
    int64_t each = outputs_per_band(storage), expert = item / bands_of(job);
    int64_t row = item % bands_of(job) * each, first = job->first_row + row;
    int64_t word = storage->byte_zeros ? first : words_for(storage, first);
    nib_plane stored = nib_tensor_plane(storage, NIB_ZEROS);
    int64_t entry = !storage->byte_zeros ? WORD_BYTES : !nib_is_broadcast(storage, NIB_ZEROS);
    int64_t group_stride = storage->groups_first ? stored.row_bytes : entry;
    int64_t word_stride = storage->groups_first ? entry : stored.row_bytes;
    return (struct band){
        .stored = plane_row(&stored, job->first_expert + expert, 0) + word * word_stride +
                  job->first_group * group_stride,
        .plain = plane_row(&job->plain, expert, row),
        .group_stride = group_stride,
        .word_stride = word_stride,
        .outputs = smaller(each, job->extent.rows - row),
        .words = words_for(storage, smaller(each, storage->stored.rows - first)),
    };
}

// Where an output's zero point lies in its band: `width` bits in one word, and any rest in another.
struct field {
    int word, shift, width, rest_word, rest_shift;
};

static struct field field_of(const struct storage *storage, int output) {
    const nib_format *format = &storage->whole.format;
    if (has_awq_order(storage)) output = output / 2 + 4 * (output % 2);
    bool is_planar = storage->stored.dialect.planar;
    int bits = is_planar ? low_bits_of(format->element) : format->bits, first = output * bits;
    int width = (int)smaller(bits, WORD_BITS - first % WORD_BITS);
    int rest = is_planar      ? bits * RUN_FIELDS + output * (format->bits - bits)
               : width < bits ? first + width
                              : first;
    return (struct field){first / WORD_BITS, first % WORD_BITS, width, rest / WORD_BITS,
                          rest % WORD_BITS};
}

// Whether 1 was taken from each field, modulo its range. In a run, fields never borrow.
static bool wraps(const struct storage *storage) {
    return storage->zeros_less_one && storage->stored.zeros_borrow && has_runs(storage) &&
           !storage->stored.dialect.skewed_zeros;
}

// What turns a stored field into a zero point.
static uint8_t bias_of(const struct storage *storage) {
    if (storage->byte_zeros) return middle_code(&storage->whole.format);
    return storage->zeros_less_one && (!storage->stored.zeros_borrow || wraps(storage));
}

// What turns a whole stored word into zero points, where its fields borrow from each other.
static uint32_t word_bias_of(const struct storage *storage, int64_t word) {
    if (!storage->zeros_less_one || !storage->stored.zeros_borrow || wraps(storage)) return 0;
    if (storage->stored.dialect.skewed_zeros)
        return word == 0 ? 0x24924924 : word == 1 ? 0x92492492 : 0x49249249;
    return UINT32_MAX /
           (uint32_t)largest_entry(&storage->whole.format, NIB_PLANE_CODES); // 1 in each
}

static void gather_words(const struct zeros_job *job, const struct band *band, int64_t first,
                         int64_t count, band_words words) {
    const uint8_t *stored = band->stored + first * band->group_stride;
    const struct storage *storage = job->storage;
    uint32_t flip = storage->stored.dialect.other_sign ? sign_bits(&storage->whole.format) : 0;
    if (storage->byte_zeros) {
        for (int64_t g = 0; g < count; g++)
            words[0][g] = (uint32_t)(int32_t)(int8_t)(stored[g * band->group_stride] ^ flip);
        return;
    }
    for (int64_t w = 0; w < band->words; w++) {
        uint32_t bias = word_bias_of(storage, w);
        for (int64_t g = 0; g < count; g++) {
            memcpy(&words[w][g], stored + w * band->word_stride + g * band->group_stride,
                   WORD_BYTES);
            words[w][g] = (words[w][g] ^ flip * 0x01010101) + bias;
        }
    }
}

static bool unpack_band(const void *argument, int64_t item) {
    const struct zeros_job *job = argument;
    const nib_format *format = &job->storage->whole.format;
    struct band band = band_at(job, item);
    uint32_t largest = (1U << format->bits) - 1, kept = wraps(job->storage) ? largest : ~0U;
    uint32_t bias = bias_of(job->storage), middle = middle_code(format), differences = 0;
    band_words words = {0};
    for (int64_t first = 0; first < job->extent.columns; first += RUN) {
        int64_t count = smaller(RUN, job->extent.columns - first);
        gather_words(job, &band, first, count, words);
        for (int output = 0; output < band.outputs; output++) {
            uint8_t *restrict plain = band.plain + output * job->plain.row_bytes + first;
            struct field at = field_of(job->storage, output);
            uint32_t mask = job->storage->byte_zeros ? ~0U : (uint32_t)(1ULL << at.width) - 1;
            for (int64_t g = 0; g < count; g++) {
                uint32_t rest = words[at.rest_word][g] >> at.rest_shift << at.width & largest;
                uint32_t zero = (((words[at.word][g] >> at.shift & mask) | rest) + bias) & kept;
                differences |= zero ^ middle;
                plain[g] = (uint8_t)zero;
            }
        }
    }
    return differences <= (format->zero == NIB_ZERO_NONE ? 0 : largest);
}

nib_status nib_unpack_zeros(nib_context *context, const struct zeros_job *job) {
    const struct storage *storage = job->storage;
    int64_t bands = bands_of(job), each = outputs_per_band(storage);
    int64_t failed = nib_for_each(context, job->extent.experts * bands,
                                  WORD_BYTES * each * job->extent.columns, unpack_band, job);
    if (failed == ALL_WELL) return NIB_OK;
    // Some producers let the -1 borrow from the next field, and some do not.
    const char *problem = storage->whole.format.zero == NIB_ZERO_NONE
                              ? "is not the middle code, though the format is symmetric"
                          : storage->zeros_less_one
                              ? "is stored as all ones, which is ambiguous in GPTQ v1"
                              : "is out of range";
    return FAIL(context, NIB_BAD_FILE, "in \"%s\", a zero point near %s %s",
                storage->stored.tensors[NIB_ZEROS].suffix,
                name_output((char[OUTPUT_NAME_BYTES]){0}, storage->stored.experts > 0,
                            job->first_expert + failed / bands,
                            job->first_row + failed % bands * each),
                problem);
}

static bool pack_band(const void *argument, int64_t item) {
    const struct zeros_job *job = argument;
    struct band band = band_at(job, item);
    uint32_t bias = bias_of(job->storage), largest = (1U << job->storage->whole.format.bits) - 1;
    for (int64_t first = 0; first < job->extent.columns; first += RUN) {
        band_words words = {0};
        int64_t count = smaller(RUN, job->extent.columns - first);
        for (int output = 0; output < band.outputs; output++) {
            const uint8_t *plain = band.plain + output * job->plain.row_bytes + first;
            struct field at = field_of(job->storage, output);
            for (int64_t g = 0; g < count; g++) {
                uint32_t field = (plain[g] - bias) & largest;
                words[at.word][g] |= field << at.shift;
                // NOLINTNEXTLINE(*-security.ArrayBound): a band's outputs fill its words exactly
                words[at.rest_word][g] |= field >> at.width;
            }
        }
        for (int64_t w = 0; w < band.words; w++) {
            uint8_t *stored = band.stored + first * band.group_stride + w * band.word_stride;
            uint32_t word_bias = word_bias_of(job->storage, w);
            for (int64_t g = 0; g < count; g++) words[w][g] -= word_bias;
            if (job->storage->byte_zeros)
                for (int64_t g = 0; g < count; g++) stored[g] = (uint8_t)words[w][g];
            else
                for (int64_t g = 0; g < count; g++)
                    memcpy(stored + g * band.group_stride, &words[w][g], WORD_BYTES);
        }
    }
    return true;
}

void nib_pack_zeros(const nib_context *context, const struct zeros_job *job) {
    nib_for_each(context, job->extent.experts * bands_of(job),
                 WORD_BYTES * outputs_per_band(job->storage) * job->extent.columns, pack_band, job);
}
