// The RMS norm, with its weights. ggml sums a row's squares one after another, which
// takes several percent of a prompt once the products are fast.
#include "products.h"

#include <math.h>

struct norm {
    nib_matrix x, y;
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

static void normalize_rows(void *argument, int task) {
    const struct norm *norm = argument;
    const int64_t columns = norm->x.columns, end = norm->x.rows * (task + 1) / norm->tasks;
    for (int64_t row = norm->x.rows * task / norm->tasks; row < end; row++) {
        const float *x = (const float *)norm->x.data + row * norm->x.stride,
                    *weights = norm->weights;
        float *y = (float *)norm->y.data + row * norm->y.stride;
        float scale = 1 / sqrtf(sum_squares(x, columns) / (float)columns + norm->epsilon);
#pragma omp simd
        for (int64_t i = 0; i < columns; i++) y[i] = x[i] * scale * weights[i];
    }
}

static bool is_f32(const struct ggml_tensor *tensor) {
    return tensor->type == GGML_TYPE_F32 && is_readable(tensor);
}

struct outcome try_norm(struct stream *stream, const struct ggml_cgraph *graph, int at) {
    const struct ggml_tensor *node = graph->nodes[at];
    if (node->op != GGML_OP_RMS_NORM || !is_private(graph, at, 1)) return (struct outcome){0};
    // In any place but the norm's, the product might overlap other rows of x.
    const struct ggml_tensor *scaled = advance(graph, &at, GGML_OP_MUL);
    if (!scaled || scaled->src[0] != node || scaled->data != node->data) return (struct outcome){0};
    const struct ggml_tensor *x = node->src[0], *weights = scaled->src[1];
    struct norm norm = {.weights = weights->data, .epsilon = ggml_get_op_params_f32(node, 0)};
    if (!is_f32(x) || !is_f32(scaled) || !is_f32(weights) || ggml_nrows(weights) != 1 ||
        weights->ne[0] != x->ne[0] || !as_matrix(x, &norm.x) || !as_matrix(scaled, &norm.y))
        return (struct outcome){0};
    norm.tasks = ggml_nelements(x) < LEAST_SHARED_VALUES ? 1 : nib_ready_threads(stream->context);
    return (struct outcome){at + 1, STEP_NORM,
                            nib_run_tasks(stream->context, norm.tasks, normalize_rows, &norm)};
}
