// The RMS norm, with its weights and the residual sum before it. ggml sums a row's squares one
// after another, which takes several percent of a prompt once the products are fast.
#include "products.h"

#include <math.h>

struct norm {
    nib_matrix x, y;
    nib_matrix terms[2]; // of x, if it is a sum that is still to be made
    const float *weights;
    float epsilon;
    int tasks;
};

static float sum_squares(const float *values, int64_t count) {
    enum { SUMS = 16 };
    float sums[SUMS] = {0};
    int64_t at = 0;
    for (; at + SUMS <= count; at += SUMS)
        for (int i = 0; i < SUMS; i++) sums[i] += values[at + i] * values[at + i];
    for (; at < count; at++) sums[0] += values[at] * values[at];
    for (int i = 1; i < SUMS; i++) sums[0] += sums[i];
    return sums[0];
}

static float *row_of(const nib_matrix *matrix, int64_t row) {
    return (float *)matrix->data + row * matrix->stride;
}

static void normalize_rows(void *argument, int task) {
    const struct norm *norm = argument;
    const int64_t columns = norm->x.columns, end = norm->x.rows * (task + 1) / norm->tasks;
    for (int64_t row = norm->x.rows * task / norm->tasks; row < end; row++) {
        float *x = row_of(&norm->x, row), *y = row_of(&norm->y, row);
        if (norm->terms->data) {
            const float *a = row_of(&norm->terms[0], row), *b = row_of(&norm->terms[1], row);
#pragma omp simd
            for (int64_t i = 0; i < columns; i++) x[i] = a[i] + b[i];
        }
        const float *weights = norm->weights;
        float scale = 1 / sqrtf(sum_squares(x, columns) / (float)columns + norm->epsilon);
#pragma omp simd
        for (int64_t i = 0; i < columns; i++) y[i] = x[i] * scale * weights[i];
    }
}

static bool is_f32(const struct ggml_tensor *tensor) {
    return tensor->type == GGML_TYPE_F32 && is_readable(tensor);
}

bool may_normalize(const struct ggml_cgraph *graph, int at) {
    const struct ggml_tensor *node = graph->nodes[at];
    if (node->op != GGML_OP_ADD) return node->op == GGML_OP_RMS_NORM;
    const struct ggml_tensor *next = advance(graph, &at, GGML_OP_RMS_NORM);
    return next && next->src[0] == node;
}

// ggml may put the norm where a term was. That does no harm if each row takes its own place.
static bool take_term(const struct ggml_tensor *term, const struct ggml_tensor *scaled,
                      nib_matrix *matrix) {
    return is_f32(term) && ggml_are_same_shape(term, scaled) && as_matrix(term, matrix) &&
           (!overlaps(scaled, term) ||
            (term->data == scaled->data && ggml_are_same_stride(term, scaled)));
}

struct outcome try_norm(struct stream *stream, const struct ggml_cgraph *graph, int at) {
    if (!may_normalize(graph, at)) return (struct outcome){0};
    const bool adds = graph->nodes[at]->op == GGML_OP_ADD;
    if (adds) at = next_working(graph, at + 1);
    const struct ggml_tensor *node = graph->nodes[at];
    if (!is_private(graph, at, 1)) return (struct outcome){0};
    // In any place but the norm's, the product might overlap other rows of x.
    const struct ggml_tensor *scaled = advance(graph, &at, GGML_OP_MUL);
    if (!scaled || scaled->src[0] != node || scaled->data != node->data) return (struct outcome){0};
    const struct ggml_tensor *x = node->src[0], *weights = scaled->src[1];
    struct norm norm = {.weights = weights->data, .epsilon = ggml_get_op_params_f32(node, 0)};
    if (!is_f32(x) || !is_f32(scaled) || !is_f32(weights) || ggml_nrows(weights) != 1 ||
        weights->ne[0] != x->ne[0] || !as_matrix(x, &norm.x) || !as_matrix(scaled, &norm.y))
        return (struct outcome){0};
    for (int i = 0; adds && i < 2; i++)
        if (!take_term(x->src[i], scaled, &norm.terms[i])) return (struct outcome){0};
    bool shares = ggml_nelements(x) >= LEAST_SHARED_VALUES;
    norm.tasks = shares ? (int)MIN(nib_ready_threads(stream->context), norm.x.rows) : 1;
    return (struct outcome){at + 1, STEP_NORM,
                            nib_run_tasks(stream->context, norm.tasks, normalize_rows, &norm)};
}
