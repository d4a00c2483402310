// What lies between a decoder's products on the CPU, for nibblas.hf. In PyTorch these steps take
// some forty calls a block, and so a quarter of a token's time.
#include "arguments.h"
#include "context.h"
#include "methods.h"

#include <math.h>

enum {
    CAUSAL_TOKENS = 256,     // that attend at a time, so that their mask stays small
    LEAST_SHARED = 64 << 10, // elements that are worth a second thread
    LANES = 16,
};

// A host tensor [sequence, head, token, element], whose last axis is compact.
struct vectors {
    char *data;
    int dtype;
    long long sequences, heads, tokens, size;
    long long sequence_stride, head_stride, token_stride;
};

// From (address, dtype, shape, strides), whose memory the caller keeps alive, or from None.
static int to_vectors(PyObject *fields, void *result) {
    struct vectors *x = result;
    PyObject *address = NULL;
    long long stride = 0;
    if (fields == Py_None) return true;
    if (!PyArg_ParseTuple(fields, "Oi(LLLL)(LLLL)", &address, &x->dtype, &x->sequences, &x->heads,
                          &x->tokens, &x->size, &x->sequence_stride, &x->head_stride,
                          &x->token_stride, &stride))
        return false;
    x->data = PyLong_AsVoidPtr(address);
    return !PyErr_Occurred();
}

// A single sequence serves for all.
static char *vector_at(const struct vectors *x, int64_t sequence, int64_t head, int64_t token) {
    int64_t at = sequence % x->sequences * x->sequence_stride + head * x->head_stride +
                 token * x->token_stride;
    return x->data + at * (x->dtype == NIB_F32 ? 4 : 2);
}

// ---- Norms and rotations, in f32 or bf16 -----------------------------------------------------

union word {
    float value;
    uint32_t bits;
};

static inline float get(bool is_f32, const void *x, int64_t i) {
    if (is_f32) return ((const float *)x)[i];
    return (union word){.bits = (uint32_t)((const uint16_t *)x)[i] << 16}.value;
}

static inline void put(bool is_f32, void *y, int64_t i, float value) {
    uint32_t bits = (union word){value}.bits, nearest = bits + 0x7FFF + (bits >> 16 & 1);
    if (is_f32)
        ((float *)y)[i] = value;
    else
        ((uint16_t *)y)[i] = isnan(value) ? 0x7FC0 : (uint16_t)(nearest >> 16);
}

static inline void normalize(bool is_f32, const void *x, const void *gains, float epsilon,
                             int64_t size, void *y) {
    float sums[LANES] = {0}, squares = 0;
    int64_t at = 0;
    for (; at + LANES <= size; at += LANES)
        for (int i = 0; i < LANES; i++) sums[i] += get(is_f32, x, at + i) * get(is_f32, x, at + i);
    for (; at < size; at++) squares += get(is_f32, x, at) * get(is_f32, x, at);
    for (int i = 0; i < LANES; i++) squares += sums[i];
    float scale = 1 / sqrtf(squares / (float)size + epsilon);
    for (int64_t i = 0; i < size; i++)
        put(is_f32, y, i, get(is_f32, x, i) * scale * get(is_f32, gains, i));
}

// Pairs element i with i + half. The tables may hold each angle twice, and their first half counts.
static inline void turn(bool is_f32, void *x, const void *cosines, const void *sines,
                        int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float first = get(is_f32, x, i), second = get(is_f32, x, half + i);
        float cosine = get(is_f32, cosines, i), sine = get(is_f32, sines, i);
        put(is_f32, x, i, first * cosine - second * sine);
        put(is_f32, x, half + i, second * cosine + first * sine);
    }
}

// y is x, normalized if there are gains; and then turned, if there are angles.
struct steps {
    struct vectors x, y;
    const void *gains;
    float epsilon;
    struct vectors cosines, sines;
};

static inline void step_token(bool is_f32, const struct steps *s, int64_t sequence, int64_t token) {
    for (int64_t head = 0; head < s->x.heads; head++) {
        void *y = vector_at(&s->y, sequence, head, token);
        if (s->gains)
            normalize(is_f32, vector_at(&s->x, sequence, head, token), s->gains, s->epsilon,
                      s->x.size, y);
        if (s->cosines.data)
            turn(is_f32, y, vector_at(&s->cosines, sequence, 0, token),
                 vector_at(&s->sines, sequence, 0, token), s->x.size / 2);
    }
}

static void step_row(const struct steps *steps, int64_t row) {
    if (steps->x.dtype == NIB_F32)
        step_token(true, steps, row / steps->x.tokens, row % steps->x.tokens);
    else
        step_token(false, steps, row / steps->x.tokens, row % steps->x.tokens);
}

static nib_status run_steps(nib_context *context, const struct steps *steps) {
    int64_t rows = steps->x.sequences * steps->x.tokens;
    if (rows * steps->x.heads * steps->x.size < LEAST_SHARED || nib_threads(context) == 1) {
        for (int64_t row = 0; row < rows; row++) step_row(steps, row);
        return NIB_OK;
    }
#ifdef _OPENMP
#pragma omp parallel for num_threads(nib_threads(context))
#endif
    for (int64_t row = 0; row < rows; row++) step_row(steps, row);
    return NIB_OK;
}

static int to_address(PyObject *integer, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(integer);
    return !PyErr_Occurred();
}

static PyObject *rms_norm(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct steps steps = {.x = {.sequences = 1, .heads = 1}};
    struct vectors *x = &steps.x;
    char *y = NULL;
    if (!PyArg_ParseTuple(arguments, "O&iLLO&fO&", to_address, &x->data, &x->dtype, &x->tokens,
                          &x->size, to_address, &steps.gains, &steps.epsilon, to_address, &y))
        return NULL;
    x->token_stride = x->size;
    steps.y = *x;
    steps.y.data = y;
    if (!CALL(run_steps, &steps)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *rotate(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct steps steps = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&O&|O&f", to_vectors, &steps.x, to_vectors, &steps.cosines,
                          to_vectors, &steps.sines, to_address, &steps.gains, &steps.epsilon))
        return NULL;
    steps.y = steps.x;
    if (!CALL(run_steps, &steps)) return NULL;
    Py_RETURN_NONE;
}

// ---- Attention -------------------------------------------------------------------------------

struct attention {
    struct vectors q, k, v, y, mask;
    uint16_t *stairs; // if it is causal
    nib_attention_options options;
};

static nib_head_vectors tokens_of(const struct vectors *x, int64_t sequence, int64_t first,
                                  int64_t count) {
    return (nib_head_vectors){.data = vector_at(x, sequence, 0, first),
                              .dtype = (nib_dtype)x->dtype,
                              .tokens = count,
                              .heads = x->heads,
                              .size = x->size,
                              .token_stride = count > 1 ? x->token_stride : 0,
                              .head_stride = x->heads > 1 ? x->head_stride : 0};
}

// A bf16 mask whose row r hides the columns after `tokens + r`. Each run of queries takes a window.
static uint16_t *new_stairs(int64_t tokens) {
    int64_t rows = tokens < CAUSAL_TOKENS ? tokens : CAUSAL_TOKENS, width = tokens + CAUSAL_TOKENS;
    uint16_t *stairs = PyMem_Calloc((size_t)(rows * width), sizeof *stairs);
    for (int64_t row = 0; stairs && row < rows; row++)
        for (int64_t column = tokens + row + 1; column < width; column++)
            put(false, stairs, row * width + column, -INFINITY);
    return stairs;
}

static nib_status attend_run(nib_context *context, const struct attention *all, int64_t sequence,
                             int64_t first, int64_t count) {
    int64_t tokens = all->q.tokens, keys = all->k.tokens;
    nib_matrix mask = {0};
    if (all->stairs) {
        keys = first + count < keys ? first + count : keys;
        mask = (nib_matrix){all->stairs + tokens - first, NIB_BF16, count, keys,
                            tokens + CAUSAL_TOKENS};
    } else if (all->mask.data) {
        mask =
            (nib_matrix){vector_at(&all->mask, sequence, 0, 0), (nib_dtype)all->mask.dtype,
                         all->mask.tokens, all->mask.size, count > 1 ? all->mask.token_stride : 0};
    }
    nib_head_vectors q = tokens_of(&all->q, sequence, first, count);
    nib_head_vectors y = tokens_of(&all->y, sequence, first, count);
    nib_head_vectors k = tokens_of(&all->k, sequence, 0, keys);
    nib_head_vectors v = tokens_of(&all->v, sequence, 0, keys);
    nib_attention_options options = all->options;
    options.mask = mask.data ? &mask : NULL;
    return nib_attention(context, &q, &k, &v, &y, &options);
}

static nib_status attend_all(nib_context *context, const struct attention *all) {
    int64_t tokens = all->q.tokens, each = all->stairs ? CAUSAL_TOKENS : tokens;
    nib_status status = NIB_OK;
    for (int64_t sequence = 0; sequence < all->q.sequences; sequence++)
        for (int64_t first = 0; first < tokens && status == NIB_OK; first += each)
            status = attend_run(context, all, sequence, first,
                                tokens - first < each ? tokens - first : each);
    return status;
}

// Without a mask, one query sees every key, and of several each sees the keys up to its own place.
static PyObject *attend(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct attention all = {.options.size = sizeof all.options};
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&O&f", to_vectors, &all.q, to_vectors, &all.k,
                          to_vectors, &all.v, to_vectors, &all.y, to_vectors, &all.mask, to_address,
                          &all.options.sinks, &all.options.scale))
        return NULL;
    if (!all.mask.data && all.q.tokens > 1) {
        all.stairs = new_stairs(all.q.tokens);
        if (!all.stairs) return PyErr_NoMemory();
    }
    bool ok = CALL(attend_all, &all);
    PyMem_Free(all.stairs);
    if (!ok) return NULL;
    Py_RETURN_NONE;
}

PyMethodDef decoder_methods[] = {METHOD(rms_norm), METHOD(rotate), METHOD(attend), {0}};
