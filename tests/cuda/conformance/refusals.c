// What only the GPU refuses, and the resources that a caller may supply.
#include "product.h"

#include <string.h>

#define REFUSED(context, status, call, quote) expect_refusal(&(context), status, call, quote, #call)

static void expect_refusal(nib_context *const *context, nib_status wanted, nib_status status,
                           const char *quote, const char *call) {
    const char *message = nib_last_error(*context);
    expect(status == wanted && strstr(message, quote),
           "%s gives %s, \"%s\"; expected %s and \"%s\"", call, nib_status_name(status), message,
           nib_status_name(wanted), quote);
}

static void check_device(int device, const char *quote) {
    nib_cuda_options options = {sizeof options, device};
    nib_context *context = NULL;
    nib_status status = nib_cuda_context_create(&options, &context);
    expect(status != NIB_OK && strstr(nib_last_error(context), quote), "device %d gives %s, \"%s\"",
           device, nib_status_name(status), nib_last_error(context));
    nib_context_destroy(context);
}

static void check_contexts(void) {
    begin_case("contexts");
    expect(strcmp(nib_isa(gpu), "cuda") == 0, "the tier is %s", nib_isa(gpu));
    check_device(-7, "-7");
    check_device(9999, "9999");
    if (machine.is_emulated) check_device(0, "7.5");
    REFUSED(cpu, NIB_INVALID_ARGUMENT, nib_cuda_set_stream(cpu, NULL), "");
    REFUSED(cpu, NIB_INVALID_ARGUMENT, nib_cuda_set_tuning(cpu, NULL), "");
    nib_cuda_tuning unknown = {sizeof unknown, "3x5"}, negative = {sizeof negative, NULL, -2};
    REFUSED(gpu, NIB_INVALID_ARGUMENT, nib_cuda_set_tuning(gpu, &unknown), "3x5");
    REFUSED(gpu, NIB_INVALID_ARGUMENT, nib_cuda_set_tuning(gpu, &negative), "-2");
    nib_cuda_tuning foreign = {sizeof foreign, .family = "sm70"};
    REFUSED(gpu, NIB_INVALID_ARGUMENT, nib_cuda_set_tuning(gpu, &foreign), "sm70");
    REFUSED(gpu, NIB_OUT_OF_MEMORY, nib_reserve_scratch(gpu, (size_t)1 << 50), "1125899906842624");

    nib_matrix logits = new_device_matrix(NIB_F32, 1, 8193, COMPACT);
    nib_routing routing = {new_on_device(4), new_on_device(4), 1, 1};
    REFUSED(gpu, NIB_UNSUPPORTED, nib_route(gpu, &logits, &routing, NULL), "8193");
}

static nib_status run(nib_context *context, const struct problem *problem,
                      const struct packed *packed, const nib_matrix *y) {
    return run_problem(context, problem, packed, problem->x.rows, NIB_ACCURATE, y);
}

static void check_product(enum operation operation) {
    // A shard goes through the scratch in every operation.
    struct scenario scenario = {"", operation, 20, 40, 0, 3, NIB_F16, .shard = true};
    begin_case("refusals of %s", OPERATION_NAMES[operation]);
    struct product product = new_product(&scenario, "int4-g128", NIB_F16);
    load_product(&product, COMPACT);
    const struct packed *packed = &product.packed;
    struct problem device = product.device;
    nib_matrix y = new_device_matrix(NIB_F32, 3 * outputs_per_token(&device),
                                     output_columns(&device), COMPACT);
    nib_matrix before = matrix_to_host(&y), host_y = matrix_to_host(&y);

    REFUSED(gpu, NIB_OUT_OF_MEMORY, run(gpu, &device, packed, &y), "nib_reserve_scratch");
    must(gpu, nib_reserve_scratch(gpu, scratch_size(gpu, &device, packed)));
    struct packed for_cpu = pack_problem(cpu, &product.host);
    REFUSED(gpu, NIB_INVALID_ARGUMENT, run(gpu, &device, &for_cpu, &y), "cuda");
    REFUSED(cpu, NIB_INVALID_ARGUMENT, run(cpu, &product.host, packed, &host_y), "cuda");
    nib_quantized view = layer_to_device(&product, 0);
    REFUSED(gpu, NIB_INVALID_ARGUMENT, nib_weight_fill(gpu, for_cpu.weights[0], &view, 0, 0),
            "cuda");
    destroy_packed(&for_cpu);

    device.x = new_device_matrix(NIB_F32, 3, scenario.inputs, COMPACT);
    REFUSED(gpu, NIB_UNSUPPORTED, run(gpu, &device, packed, &y), "f16");
    device.x = product.device.x;
    device.x.data = (char *)device.x.data + 1;
    REFUSED(gpu, NIB_INVALID_ARGUMENT, run(gpu, &device, packed, &y), "align");

    if (machine.broken_stream) {
        must(gpu, nib_cuda_set_stream(gpu, machine.broken_stream));
        REFUSED(gpu, NIB_UNSUPPORTED, run(gpu, &product.device, packed, &y), "invalid resource");
    }

    nib_matrix after = matrix_to_host(&y);
    expect(same_matrices(&before, &after), "a refused call wrote to y");
    free_product(&product);
}

struct budget {
    int live, most;
};

static void *allocate_counted(void *state, size_t bytes, size_t alignment) {
    struct budget *budget = state;
    expect(alignment <= 256, "an alignment of %zu is asked for", alignment);
    if (budget->live == budget->most) return NULL;
    budget->live++;
    return device_allocate(bytes);
}

static void release_counted(void *state, void *memory) {
    ((struct budget *)state)->live--;
    device_release(memory);
}

// A context with the caller's allocator, a later stream and no cuBLASLt, which its weight outlives.
static void check_own_resources(void) {
    static const struct scenario DENSE = {"", MATMUL, 64, 600, 0, 9, NIB_F16};
    begin_case("the caller's resources");
    struct budget budget = {0};
    nib_cuda_options options = {.size = sizeof options,
                                .device = machine.device,
                                .stream = machine.stream,
                                .allocator = {allocate_counted, release_counted, &budget},
                                .without_cublas = true};
    nib_context *usual = gpu;
    REFUSED(gpu, NIB_OUT_OF_MEMORY, nib_cuda_context_create(&options, &gpu), "allocate");
    nib_context_destroy(gpu);
    budget.most = INT32_MAX;
    nib_status status = nib_cuda_context_create(&options, &gpu);
    must(gpu, status);
    must(gpu, nib_cuda_set_stream(gpu, NULL));
    must(gpu, nib_cuda_set_stream(gpu, machine.stream));
    nib_cuda_tuning tuning = {sizeof tuning, .splits = 2, .cublas_rows = 1};
    must(gpu, nib_cuda_set_tuning(gpu, &tuning));
    struct product product = new_product(&DENSE, "mxfp4", NIB_F16);
    product.device = inputs_to_device(&product.host, COMPACT);
    nib_quantized view = layer_to_device(&product, 0);
    int before_packing = budget.most = budget.live;
    REFUSED(gpu, NIB_OUT_OF_MEMORY, nib_pack(gpu, &view, 1, NULL, product.packed.weights), "bytes");
    budget.most = INT32_MAX;
    must(gpu, nib_pack(gpu, &view, 1, NULL, &product.packed.weights[0]));
    expect(budget.live == before_packing + 1, "packing did not make one allocation");
    int64_t earlier_products = cublas_products();
    nib_matrix y = run_product(&product, NIB_F16);
    expect_accuracy(&product.host, &y);
    expect(cublas_products() == earlier_products, "it went to cuBLASLt");

    nib_context_destroy(gpu);
    gpu = usual;
    y = run_product(&product, NIB_F16);
    expect_accuracy(&product.host, &y);
    free_product(&product);
    expect(budget.live == 0, "%d allocations are left", budget.live);
}

void check_refusals(void) {
    check_contexts();
    for (int operation = 0; operation < OPERATIONS; operation++)
        check_product((enum operation)operation);
    check_own_resources();
}
