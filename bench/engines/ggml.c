// ggml's graphs for a dense product and for a mixture of experts, as llama.cpp builds them.
#include <ggml-alloc.h>
#include <ggml-cpu.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct ggml_tensor tensor;

// A weight or a graph, with the memory behind it.
typedef struct object {
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
    tensor *weight;
    struct ggml_cgraph *graph;
} object;

// The caller's arrays for one pass through the experts. Without `weights`, only gate_up runs.
typedef struct batch {
    float *x, *y, *weights, *gate_up_bias, *down_bias;
    int32_t *ids;
    int64_t tokens, top_k, clamped;
} batch;

enum { MOST_TENSORS = 64 };

static ggml_backend_t backend;
static ggml_backend_buffer_type_t *extra_buffer_types; // the repack buffer, and AMX's

static void log_errors(enum ggml_log_level level, const char *text, void *stream) {
    if (level == GGML_LOG_LEVEL_ERROR) (void)fputs(text, stream);
}

void start(int threads) {
    ggml_log_set(log_errors, stderr);
    backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, threads);
    struct ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    ggml_backend_cpu_set_threadpool(backend, ggml_threadpool_new(&pool));
    ggml_backend_dev_get_extra_bufts_t list = ggml_backend_reg_get_proc_address(
        ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts");
    extra_buffer_types = list(ggml_backend_get_device(backend));
}

void quantize(int type, const float *floats, void *blocks, int64_t rows, int64_t columns,
              int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++)
        ggml_quantize_chunk(type, floats, blocks, row * columns, 1, columns, NULL);
}

void dequantize(int type, const void *blocks, float *floats, int64_t count) {
    if (type == GGML_TYPE_F32)
        memcpy(floats, blocks, count * sizeof *floats);
    else
        ggml_get_type_traits(type)->to_float(blocks, floats, count);
}

static object *create(void) {
    object *made = calloc(1, sizeof *made);
    size_t bytes =
        MOST_TENSORS * ggml_tensor_overhead() + ggml_graph_overhead_custom(MOST_TENSORS, false);
    made->context = ggml_init((struct ggml_init_params){.mem_size = bytes, .no_alloc = true});
    return made;
}

void destroy(object *made) {
    ggml_backend_buffer_free(made->buffer);
    ggml_free(made->context);
    free(made);
}

static object *empty_weight(ggml_backend_buffer_type_t where, int type, int64_t experts,
                            int64_t rows, int64_t columns) {
    object *made = create();
    made->weight = ggml_new_tensor_3d(made->context, type, columns, rows, experts);
    made->buffer = ggml_backend_alloc_ctx_tensors_from_buft(made->context, where);
    return made;
}

static bool can_multiply(const object *made) {
    tensor *weight = made->weight;
    tensor *x = ggml_new_tensor_1d(made->context, GGML_TYPE_F32, weight->ne[0]);
    tensor *ids = ggml_new_tensor_1d(made->context, GGML_TYPE_I32, 1);
    return ggml_backend_supports_op(backend, weight->ne[2] > 1
                                                 ? ggml_mul_mat_id(made->context, weight, x, ids)
                                                 : ggml_mul_mat(made->context, weight, x));
}

// Goes into the first extra buffer that has a kernel for it, else into plain memory.
object *load_weight(int type, const void *blocks, int64_t experts, int64_t rows, int64_t columns) {
    object *made = NULL;
    for (ggml_backend_buffer_type_t *where = extra_buffer_types; *where && !made; where++) {
        made = empty_weight(*where, type, experts, rows, columns);
        if (can_multiply(made)) break;
        destroy(made);
        made = NULL;
    }
    if (!made) made = empty_weight(ggml_backend_cpu_buffer_type(), type, experts, rows, columns);
    ggml_backend_tensor_set(made->weight, blocks, 0, ggml_nbytes(made->weight));
    return made;
}

static tensor *borrow(const object *made, enum ggml_type type, void *data, int64_t a, int64_t b,
                      int64_t c) {
    tensor *view = ggml_new_tensor_3d(made->context, type, a, b, c);
    view->data = data;
    return view;
}

static void add_result(object *made, tensor *result, float *y) {
    if (!made->graph) made->graph = ggml_new_graph_custom(made->context, MOST_TENSORS, false);
    result->data = y;
    ggml_build_forward_expand(made->graph, result);
}

object *dense_graph(object *const *weights, int count, float *x, float *y, int64_t rows) {
    object *made = create();
    tensor *input = borrow(made, GGML_TYPE_F32, x, weights[0]->weight->ne[0], rows, 1);
    for (int i = 0; i < count; i++)
        add_result(made, ggml_mul_mat(made->context, weights[i]->weight, input), y);
    return made;
}

static object *finish(object *made, tensor *result, float *y) {
    add_result(made, result, y);
    made->buffer = ggml_backend_alloc_ctx_tensors(made->context, backend);
    if (made->buffer) ggml_backend_buffer_clear(made->buffer, 0); // no page faults while timing
    return made;
}

static tensor *expert_product(const object *made, tensor *weight, float *bias, tensor *x,
                              tensor *ids) {
    tensor *y = ggml_mul_mat_id(made->context, weight, x, ids);
    if (!bias) return y;
    return ggml_add_id(made->context, y,
                       borrow(made, GGML_TYPE_F32, bias, weight->ne[1], weight->ne[2], 1), ids);
}

static tensor *clamped_swiglu(struct ggml_context *context, tensor *both) {
    tensor *halves[2];
    for (int i = 0; i < 2; i++)
        halves[i] = ggml_view_3d(context, both, both->ne[0] / 2, both->ne[1], both->ne[2],
                                 both->nb[1], both->nb[2], i * both->nb[1] / 2);
    return ggml_swiglu_oai(context, halves[0], halves[1], 1.702F, 7);
}

object *experts_graph(const object *gate_up, const object *down, const batch *in) {
    object *made = create();
    struct ggml_context *context = made->context;
    int64_t hidden = gate_up->weight->ne[0];
    tensor *ids = borrow(made, GGML_TYPE_I32, in->ids, in->top_k, in->tokens, 1);
    tensor *slots = borrow(made, GGML_TYPE_F32, in->x, hidden, 1, in->tokens);
    slots = expert_product(made, gate_up->weight, in->gate_up_bias, slots, ids);
    if (!in->weights) return finish(made, slots, in->y);

    slots = in->clamped ? clamped_swiglu(context, slots) : ggml_swiglu(context, slots);
    slots = expert_product(made, down->weight, in->down_bias, slots, ids);
    slots = ggml_mul(context, slots,
                     borrow(made, GGML_TYPE_F32, in->weights, 1, in->top_k, in->tokens));
    tensor *sum = NULL;
    for (int64_t i = 0; i < in->top_k; i++) {
        tensor *slot =
            ggml_view_2d(context, slots, hidden, in->tokens, slots->nb[2], i * slots->nb[1]);
        sum = sum ? ggml_add(context, sum, slot) : slot;
    }
    return finish(made, sum, in->y);
}

void run(const object *graph) { ggml_backend_graph_compute(backend, graph->graph); }
