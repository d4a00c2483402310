#include "product.h"

#include "reference.h"

#include <math.h>
#include <string.h>

struct product new_product(const struct scenario *scenario, const char *format, nib_dtype x_dtype) {
    struct product product = {.trial = new_trial(cpu, scenario, format, &seed)};
    product.host = product.trial.problem;
    product.host.x = converted(&product.host.x, x_dtype);
    return product;
}

nib_quantized layer_to_device(const struct product *product, int index) {
    const nib_quantized *host = &product->host.layers[index].quantized;
    nib_quantized whole = planes_to_device(&product->trial.wholes[index], product->layout), view;
    nib_range rows = {host->row_origin, host->row_origin + host->rows};
    nib_range columns = {host->column_origin, host->column_origin + host->columns};
    must(gpu, nib_shard(gpu, &whole, rows, columns, &view));
    view.g_idx = host->g_idx;
    view.g_idx_stride = host->g_idx_stride;
    return view;
}

nib_weight *pack_in_graph(const nib_quantized *parts, size_t count) {
    nib_pack_options options = {.size = sizeof options};
    must(gpu, nib_packed_size(gpu, parts, count, &options.memory_bytes));
    size_t skew = (size_t)choice(2, 1);
    options.memory = (char *)new_on_device(options.memory_bytes + skew) + skew;
    nib_weight *weight = NULL;
    IN_GRAPH(nib_pack(gpu, parts, count, &options, &weight));
    return weight;
}

void load_product(struct product *product, enum layout layout) {
    product->layout = layout;
    product->device = inputs_to_device(&product->host, layout);
    for (int i = 0; i < layer_count(&product->host); i++) {
        nib_quantized view = layer_to_device(product, i);
        if (choice(2, 2))
            product->packed.weights[i] = pack_in_graph(&view, 1);
        else
            must(gpu, nib_pack(gpu, &view, 1, NULL, &product->packed.weights[i]));
    }
}

void free_product(struct product *product) {
    destroy_packed(&product->packed);
    free_trial(cpu, &product->trial);
}

nib_matrix run_product(const struct product *product, nib_dtype y_dtype) {
    const struct problem *problem = &product->device;
    int64_t tokens = problem->x.rows, rows = tokens * outputs_per_token(problem);
    int64_t columns = nib_weight_describe(product->packed.weights[layer_count(problem) - 1]).rows;
    nib_matrix direct = new_device_matrix(y_dtype, rows, columns, product->layout);
    nib_matrix replayed = new_device_matrix(y_dtype, rows, columns, product->layout);
    must(gpu, nib_reserve_scratch(gpu, scratch_size(gpu, problem, &product->packed)));

    // The graph comes first, so that it also holds whatever a first call does only once.
    IN_GRAPH(run_problem(gpu, problem, &product->packed, tokens, NIB_FAST, &replayed));
    reorder_threads();
    must(gpu, run_problem(gpu, problem, &product->packed, tokens, NIB_ACCURATE, &direct));
    nib_matrix y = matrix_to_host(&direct), again = matrix_to_host(&replayed);
    expect(same_matrices(&y, &again), "two runs give different bits");
    return y;
}

void expect_accuracy(const struct problem *host, const nib_matrix *y) {
    struct expected expected = new_expected(host);
    int64_t tokens = y->rows / outputs_per_token(host), period = host->x.rows, worst_token = 0;
    size_t token_bytes = matrix_bytes(y) / (size_t)tokens;
    double worst = 0, bound = error_bound(host, y->dtype);
    for (int64_t token = 0; token < tokens; token++) {
        nib_matrix repeat = *y;
        repeat.data = (char *)y->data + (size_t)(token - token % period) * token_bytes;
        double error = token_error(&expected, &repeat, token % period);
        if (error > worst) worst_token = token;
        worst = fmax(worst, error);
    }
    expect(worst <= bound, "token %" PRId64 " of %" PRId64 " is off by %.3g, over %.3g, in %s",
           worst_token, tokens, worst, bound, dtype_name(y->dtype));
    free_expected(&expected);
}
