// Calls that follow each other with no wait between, so that their kernels may overlap.
#include "product.h"

#include <math.h>

enum { LINKS = 3 };

// Fills the weight, and passes rows through it several times between two matrices. So each call
// reads what the last one wrote, and overwrites what that one read.
static nib_matrix run_chain(const struct product *product, bool in_one_graph) {
    nib_quantized view = layer_to_device(product, 0);
    struct packed packed = product->packed;
    must(gpu, nib_weight_create(gpu, &view, 1, NULL, &packed.weights[0]));
    struct problem problem = product->device;
    problem.x = matrix_to_device(&product->host.x, COMPACT);
    nib_matrix y = new_device_matrix(problem.x.dtype, problem.x.rows, problem.x.columns, COMPACT);
    must(gpu, nib_reserve_scratch(gpu, scratch_size(gpu, &problem, &packed)));

    begin_capture();
    must(gpu, nib_weight_fill(gpu, packed.weights[0], &view, 0, 0));
    for (int i = 0; i < LINKS; i++) {
        if (!in_one_graph) {
            run_graph(end_capture());
            begin_capture();
        }
        must(gpu, run_problem(gpu, &problem, &packed, problem.x.rows, NIB_ACCURATE, &y));
        nib_matrix spare = problem.x;
        problem.x = y;
        y = spare;
    }
    run_graph(end_capture());
    nib_weight_destroy(packed.weights[0]);
    return matrix_to_host(&problem.x);
}

void check_chains(void) {
    int64_t side = machine.is_emulated ? 128 : 2048;
    for (size_t t = 0; nib_cuda_tile_at(t); t++) {
        struct scenario scenarios[] = {
            {"", MATMUL, side, side, 0, 5, NIB_BF16},
            {"", MOE, 64, side, 0, 3, NIB_BF16, .experts = 3, .top_k = 2},
        };
        const char *tile = nib_cuda_tile_at(t);
        for (size_t i = 0; i < COUNT(scenarios); i++) {
            begin_case("a chain of %s, %s", OPERATION_NAMES[scenarios[i].operation], tile);
            struct product product = new_product(&scenarios[i], format_at(0), NIB_BF16);
            set_tuning((nib_cuda_tuning){.tile = tile});
            load_product(&product, COMPACT);
            nib_matrix apart = run_chain(&product, false), joined = run_chain(&product, true);
            expect(isfinite(load_float(apart.data, apart.dtype, 0)), "the result is not finite");
            expect(same_matrices(&apart, &joined), "the bits differ from those of calls that wait");
            free_product(&product);
        }
    }
}
