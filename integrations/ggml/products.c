#include "products.h"

// A hint says that the weight is special, and that ggml has a better way than multiplying.
static bool can_multiply(const struct ggml_tensor *node) {
    enum { HINT = 1 }; // its place in the node's parameters
    return is_our_product(node) && node->op_params[HINT] == GGML_HINT_NONE &&
           is_readable(node->src[1]) && is_readable(node) && ggml_is_contiguous(node);
}

static bool is_batched(const struct ggml_tensor *product) {
    return product->op == GGML_OP_MUL_MAT && product->src[0]->ne[2] > 1;
}

static bool adds_bias(const struct ggml_tensor *node, const struct ggml_tensor *product) {
    bool experts = product->op == GGML_OP_MUL_MAT_ID;
    if (node->op != (experts ? GGML_OP_ADD_ID : GGML_OP_ADD) || node->src[0] != product ||
        node->src[2] != product->src[2] || is_batched(product))
        return false;
    const struct ggml_tensor *bias = node->src[1];
    return bias->op == GGML_OP_NONE && is_readable(bias) && ggml_is_contiguous(bias) &&
           bias->ne[0] == product->ne[0] && ggml_nrows(bias) == product->src[0]->ne[2];
}

bool match_projection(const struct ggml_cgraph *graph, int at, struct projection *projection) {
    at = next_working(graph, at);
    if (at == graph->n_nodes || !can_multiply(graph->nodes[at])) return false;
    struct ggml_tensor *product = graph->nodes[at];
    *projection = (struct projection){product, NULL, product, at};
    int next = next_working(graph, at + 1);
    if (next < graph->n_nodes && adds_bias(graph->nodes[next], product) && is_private(graph, at, 1))
        *projection =
            (struct projection){product, graph->nodes[next]->src[1], graph->nodes[next], next};
    return true;
}

const nib_weight *weight_of(const struct ggml_tensor *product) {
    struct packed *packed = packing_of(product->src[0]);
    return packed ? weight_in(packed, product->src[0]) : NULL;
}

const nib_matrix *bias_of(const struct projection *projection, nib_matrix *matrix) {
    return projection->bias && as_matrix(projection->bias, matrix) ? matrix : NULL;
}

// A model may ask that a product's input keep more than 8 bits.
nib_precision precision_of(const struct stream *stream, const struct ggml_tensor *product) {
    enum { INPUT_PRECISION = 3 }; // its place in the node's parameters
    int asked = product->op_params[INPUT_PRECISION];
    return asked != GGML_PREC_UNDEFINED && asked < GGML_PREC_Q8 ? NIB_ACCURATE : stream->precision;
}

// Copies a tensor's rows, in order, to lie one after another.
static void *compact(const struct ggml_tensor *tensor, struct scratch *scratch) {
    size_t row_bytes = ggml_row_size(tensor->type, tensor->ne[0]);
    char *to = reserve(scratch, (size_t)ggml_nrows(tensor) * row_bytes);
    for (int64_t row = 0; to && row < ggml_nrows(tensor); row++) {
        const char *from = tensor->data;
        for (int64_t axis = 1, rest = row; axis < GGML_MAX_DIMS; rest /= tensor->ne[axis++])
            from += (size_t)(rest % tensor->ne[axis]) * tensor->nb[axis];
        memcpy(to + (size_t)row * row_bytes, from, row_bytes);
    }
    return to;
}

// A batched product is an expert product too, in which a row's place chooses its matrix.
nib_routing routing_of(struct stream *stream, const struct ggml_tensor *product) {
    const struct ggml_tensor *ids = product->src[2];
    if (product->op == GGML_OP_MUL_MAT_ID)
        return (nib_routing){compact(ids, &stream->ids), NULL, ids->ne[1], ids->ne[0]};
    int64_t rows = ggml_nrows(product), repeats = product->ne[2] / product->src[0]->ne[2];
    int32_t *matrices = reserve(&stream->ids, (size_t)rows * sizeof *matrices);
    for (int64_t row = 0; matrices && row < rows; row++)
        matrices[row] = (int32_t)(row / product->ne[1] % product->ne[2] / repeats);
    return (nib_routing){matrices, NULL, rows, 1};
}

// Its data is NULL if memory ran out.
static nib_matrix input_of(struct stream *stream, const struct ggml_tensor *product) {
    nib_matrix x;
    if (as_matrix(product->src[1], &x)) return x;
    x.data = compact(product->src[1], &stream->rows);
    x.stride = 0;
    return x;
}

// The sum may lie where x does, unless it takes the place of the product.
static bool match_in_place(const struct ggml_cgraph *graph, int at, struct projection *projection) {
    if (!match_projection(graph, at, projection)) return false;
    struct ggml_tensor *product = projection->product;
    if (projection->result->data != product->data)
        *projection = (struct projection){product, NULL, product, next_working(graph, at)};
    return weight_of(product);
}

// An expert product takes a row for each token, or one for each slot, and no other broadcast.
static bool has_plain_slots(const struct ggml_tensor *product) {
    const struct ggml_tensor *x = product->src[1], *ids = product->src[2];
    return ids->nb[0] == sizeof(int32_t) && (x->ne[1] == 1 || x->ne[1] == ids->ne[0]);
}

struct outcome try_product(struct stream *stream, const struct ggml_cgraph *graph, int at) {
    struct projection projection;
    if (!match_in_place(graph, at, &projection)) return (struct outcome){0};
    const struct ggml_tensor *product = projection.product;
    bool experts = product->op == GGML_OP_MUL_MAT_ID;
    if (experts && !has_plain_slots(product)) return (struct outcome){0};

    struct outcome outcome = {projection.last + 1, experts ? STEP_EXPERT_PRODUCT : STEP_PRODUCT,
                              NIB_OUT_OF_MEMORY};
    nib_matrix x = input_of(stream, product), y, bias;
    (void)as_matrix(product, &y);
    nib_matmul_options options = {sizeof options, precision_of(stream, product),
                                  bias_of(&projection, &bias)};
    if (!x.data) return outcome;
    if (!experts && !is_batched(product)) {
        outcome.status = nib_matmul(stream->context, weight_of(product), &x, &y, &options);
        return outcome;
    }
    nib_routing routing = routing_of(stream, product);
    if (routing.ids)
        outcome.status =
            nib_matmul_experts(stream->context, weight_of(product), &x, &routing, &y, &options);
    return outcome;
}

struct outcome try_shared_products(struct stream *stream, const struct ggml_cgraph *graph, int at) {
    enum { MOST = 8 };
    const struct ggml_tensor *first = graph->nodes[at];
    nib_projection projections[MOST];
    nib_matrix biases[MOST];
    struct projection found;
    size_t count = 0;
    for (; count < MOST && match_in_place(graph, at, &found); count++, at = found.last + 1) {
        const struct ggml_tensor *product = found.product;
        if (product->op != GGML_OP_MUL_MAT || is_batched(product) ||
            product->src[1] != first->src[1] ||
            precision_of(stream, product) != precision_of(stream, first))
            break;
        projections[count].weight = weight_of(product);
        projections[count].bias = bias_of(&found, &biases[count]);
        (void)as_matrix(product, &projections[count].y);
    }
    if (count < 2) return (struct outcome){0};
    nib_matrix x = input_of(stream, first);
    return (struct outcome){
        at, STEP_SHARED_PRODUCTS,
        nib_matmul_shared(stream->context, projections, count, &x, precision_of(stream, first))};
}
