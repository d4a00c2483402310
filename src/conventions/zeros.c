// Zero points that are packed into words along N, or stored one to a signed byte.
#include "conventions/moves.h"

enum { RUN = 64 }; // groups whose words are gathered at a time, so that the rest is vector work

// The outputs of one word, in every group.
struct band {
    uint8_t *stored, *plain;
    int64_t stored_stride; // from one group's word to the next
    int64_t outputs;
};

static int64_t outputs_per_word(const struct storage *storage) {
    return storage->byte_zeros ? 1 : WORD_BITS / storage->whole.format.bits;
}

static int64_t bands_of(const struct zeros_job *job) {
    return divide_up(job->extent.rows, outputs_per_word(job->storage));
}

static struct band band_at(const struct zeros_job *job, int64_t item) {
    const struct storage *storage = job->storage;
    int64_t each = outputs_per_word(storage), expert = item / bands_of(job);
    int64_t row = item % bands_of(job) * each, word = (job->first_row + row) / each;
    nib_plane stored = nib_tensor_plane(storage, NIB_ZEROS);
    int64_t entry = !storage->byte_zeros ? WORD_BYTES : !nib_is_broadcast(storage, NIB_ZEROS);
    int64_t group_stride = storage->groups_first ? stored.row_bytes : entry;
    int64_t word_stride = storage->groups_first ? entry : stored.row_bytes;
    return (struct band){
        .stored = plane_row(&stored, job->first_expert + expert, 0) + word * word_stride +
                  job->first_group * group_stride,
        .plain = plane_row(&job->plain, expert, row),
        .stored_stride = group_stride,
        .outputs = smaller(each, job->extent.rows - row),
    };
}

static int shift_of(const struct storage *storage, int64_t output) {
    int64_t field = has_awq_order(storage) ? output / 2 + 4 * (output % 2) : output;
    return (int)field * storage->whole.format.bits;
}

// What turns a stored field into a zero point.
static uint8_t bias_of(const struct storage *storage) {
    if (storage->byte_zeros) return middle_code(&storage->whole.format);
    return storage->zeros_less_one && !storage->stored.zeros_borrow;
}

// What turns a whole stored word into zero points, where its fields borrow from each other.
static uint32_t word_bias_of(const struct storage *storage) {
    if (!storage->zeros_less_one || !storage->stored.zeros_borrow) return 0;
    return UINT32_MAX /
           (uint32_t)largest_entry(&storage->whole.format, NIB_PLANE_CODES); // 1 in each
}

static void gather_words(const struct zeros_job *job, const struct band *band, int64_t first,
                         int64_t count, uint32_t words[RUN]) {
    const uint8_t *stored = band->stored + first * band->stored_stride;
    const struct storage *storage = job->storage;
    uint32_t flip = storage->stored.dialect.other_sign ? sign_bits(&storage->whole.format) : 0;
    if (storage->byte_zeros) {
        for (int64_t g = 0; g < count; g++)
            words[g] = (uint32_t)(int32_t)(int8_t)(stored[g * band->stored_stride] ^ flip);
        return;
    }
    for (int64_t g = 0; g < count; g++) {
        memcpy(&words[g], stored + g * band->stored_stride, WORD_BYTES);
        words[g] ^= flip * 0x01010101;
    }
}

static bool unpack_band(const void *argument, int64_t item) {
    const struct zeros_job *job = argument;
    const nib_format *format = &job->storage->whole.format;
    struct band band = band_at(job, item);
    uint32_t largest = (1U << format->bits) - 1, mask = job->storage->byte_zeros ? ~0U : largest;
    uint32_t bias = bias_of(job->storage), middle = middle_code(format), differences = 0;
    for (int64_t first = 0; first < job->extent.columns; first += RUN) {
        uint32_t words[RUN];
        int64_t count = smaller(RUN, job->extent.columns - first);
        gather_words(job, &band, first, count, words);
        for (int64_t g = 0; g < count; g++) words[g] += word_bias_of(job->storage);
        for (int64_t output = 0; output < band.outputs; output++) {
            uint8_t *restrict plain = band.plain + output * job->plain.row_bytes + first;
            int shift = shift_of(job->storage, output);
            for (int64_t g = 0; g < count; g++) {
                uint32_t zero = (words[g] >> shift & mask) + bias;
                differences |= zero ^ middle;
                plain[g] = (uint8_t)zero;
            }
        }
    }
    return differences <= (format->zero == NIB_ZERO_NONE ? 0 : largest);
}

nib_status nib_unpack_zeros(nib_context *context, const struct zeros_job *job) {
    const struct storage *storage = job->storage;
    int64_t bands = bands_of(job), each = outputs_per_word(storage);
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
    uint8_t bias = bias_of(job->storage);
    for (int64_t first = 0; first < job->extent.columns; first += RUN) {
        uint32_t words[RUN] = {0};
        int64_t count = smaller(RUN, job->extent.columns - first);
        for (int64_t output = 0; output < band.outputs; output++) {
            const uint8_t *plain = band.plain + output * job->plain.row_bytes + first;
            int shift = shift_of(job->storage, output);
            for (int64_t g = 0; g < count; g++)
                words[g] |= (uint32_t)(uint8_t)(plain[g] - bias) << shift;
        }
        for (int64_t g = 0; g < count; g++) words[g] -= word_bias_of(job->storage);
        uint8_t *stored = band.stored + first * band.stored_stride;
        if (job->storage->byte_zeros)
            for (int64_t g = 0; g < count; g++) stored[g] = (uint8_t)words[g];
        else
            for (int64_t g = 0; g < count; g++)
                memcpy(stored + g * band.stored_stride, &words[g], WORD_BYTES);
    }
    return true;
}

void nib_pack_zeros(const nib_context *context, const struct zeros_job *job) {
    nib_for_each(context, job->extent.experts * bands_of(job),
                 WORD_BYTES * outputs_per_word(job->storage) * job->extent.columns, pack_band, job);
}
