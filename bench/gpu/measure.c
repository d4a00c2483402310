// Times the CUDA back end, cuBLAS and a copy, and prints one JSON object for each timing.
//
// Usage: gpu_measure [PART | FORMAT | NxK | ROWS | FAMILY]...    Each kind that is named replaces
// the usual ones. Only a rehearsal on the emulator runs the sweep unasked.
#include "workload.h"

#include <nibblas/cuda.h>
#include <stdlib.h>
#include <string.h>

enum { LIST = 32, MOST_SPLITS = 16, EXPERTS = 32, TOP_K = 4, MOST_ISOLATED_ROWS = 128 };

struct shape {
    int64_t outputs, inputs;
};

// Lists end at a zero.
struct cases {
    const char *formats[LIST];
    struct shape shapes[LIST];
    int64_t rows[LIST];
};

static nib_context *cpu, *gpu;
static const char *family; // of kernels, in place of the library's default

// ---- Products ----------------------------------------------------------------------------------

static void multiply(const void *work, struct turn turn) { queue_product(gpu, work, turn); }

// A wrong result stops the run.
static void time_product(const struct workload *work, nib_cuda_tuning tuning, struct phrase name,
                         bool is_isolated) {
    const struct scenario *scenario = &work->scenario;
    bool is_ours = !work->dense[0].data;
    tuning.size = sizeof tuning;
    must(gpu, nib_cuda_set_tuning(gpu, &tuning));
    struct problem shortened = work->device;
    shortened.x.rows = work->rows;
    if (is_ours) must(gpu, nib_reserve_scratch(gpu, scratch_size(gpu, &shortened, work->packed)));

    struct timing timing = {scenario->name,
                            is_ours ? "nibblas" : "cuBLAS",
                            work->device.layers[0].quantized.format,
                            work->rows,
                            scenario->outputs,
                            scenario->inputs,
                            .error = product_error(gpu, work),
                            .experts = scenario->experts,
                            .top_k = scenario->top_k,
                            .tuning = name};
    if (timing.error > error_bound(&work->device, NIB_BF16))
        DIE(EXIT_WRONG_RESULT, "%s by %s, %s, %" PRId64 "x%" PRId64 ", %s %s: the error is %g",
            timing.operation, timing.engine, timing.format, timing.outputs, timing.inputs,
            counted(work->rows, "row").text, name.text, timing.error);

    const int64_t products[] = {[MATMUL] = 1, [MATMUL_EXPERTS] = TOP_K, [MOE] = INT64_C(3) * TOP_K};
    timing.operations =
        2.0 * (double)(products[scenario->operation] * work->rows * timing.outputs * timing.inputs);
    timing.method = method_for(work->copies, work->rows, timing.operations);
    timing.method.is_isolated = is_isolated;
    timing.seconds = time_calls(multiply, work, timing.method);
    timing.bytes = bytes_read(work, timing.method.calls);
    print_timing(&timing);
}

static void time_default(const struct workload *work) {
    const nib_cuda_tuning usual = {.family = family};
    const struct phrase none = {""};
    time_product(work, usual, none, false);
    if (work->dense[0].data) return;
    if (work->rows <= MOST_ISOLATED_ROWS) time_product(work, usual, none, true);
    time_product(work, (nib_cuda_tuning){.family = "sm80"}, phrase("sm80"), false);
}

static void time_tiles(const struct workload *work) {
    time_product(work, (nib_cuda_tuning){.family = family}, (struct phrase){""}, false);
    time_product(work, (nib_cuda_tuning){.cublas_rows = 1}, phrase("cuBLASLt"), false);
    for (size_t i = 0; nib_cuda_tile_at(i); i++) {
        const char *tile = nib_cuda_tile_at(i);
        int64_t height = strtol(tile, NULL, 10);
        // Low tiles on long prompts, and the reverse, would be most of the time, and cannot win.
        if (height < 64 ? work->rows > 8 * height : 4 * work->rows < height) continue;
        int64_t most = work->rows > 256 ? 2 : work->scenario.inputs / 64;
        for (int splits = 1; splits <= MOST_SPLITS && splits <= most; splits *= 2)
            time_product(
                work, (nib_cuda_tuning){.tile = tile, .splits = splits, .cublas_rows = INT32_MAX},
                phrase("%s / %d", tile, splits), false);
    }
}

// ---- Moving bytes ------------------------------------------------------------------------------

// Each call takes the next of several matrices, and writes its own output.
struct stream {
    nib_matrix inputs[MOST_COPIES];
    nib_quantized planes[MOST_COPIES];
    void *outputs[MOST_COPIES];
};

enum { HEAD_REPEATS = 4, SOURCE_HEADS = 8 };

static void copy(const void *subject, struct turn turn) {
    const struct stream *stream = subject;
    const nib_matrix *input = &stream->inputs[turn.copy];
    queue_copy(stream->outputs[turn.copy], input->data, matrix_bytes(input));
}

static void quantize(const void *subject, struct turn turn) {
    const struct stream *stream = subject;
    must(gpu, nib_quantize(gpu, &stream->inputs[turn.copy], &stream->planes[turn.copy], NULL));
}

static void repeat_heads(const void *subject, struct turn turn) {
    const struct stream *stream = subject;
    const nib_matrix *input = &stream->inputs[turn.copy];
    int64_t head_bytes = 2 * input->columns / SOURCE_HEADS / HEAD_REPEATS;
    nib_heads x = {input->data, input->rows, SOURCE_HEADS, head_bytes};
    nib_heads y = {stream->outputs[turn.copy], x.tokens, x.heads * HEAD_REPEATS, head_bytes};
    must(gpu, nib_repeat_heads(gpu, &x, &y, NIB_TILED));
}

// `timing` has the shape, the method and the bytes that are read.
static void time_quantizer(struct stream *stream, const nib_matrix *sample, const char *format,
                           struct timing timing) {
    struct layer wanted = new_layer(cpu, format, sample, 1),
                 got = new_layer(cpu, format, sample, 1);
    quantize_layer(cpu, &wanted, sample, NIB_ROUNDING_DEFAULT);
    struct layer layer = {0};
    for (int i = 0; i < timing.method.copies; i++) {
        layer = new_device_layer(cpu, &wanted, 1, timing.outputs);
        stream->planes[i] = layer.quantized;
    }
    timing.format = format;
    timing.bytes += (double)layer.sizes.total_bytes;
    timing.seconds = time_calls(quantize, stream, timing.method);
    planes_to_host(&stream->planes[0], &got);
    if (!same_planes(&got, &wanted))
        DIE(EXIT_WRONG_RESULT, "quantizing to %s does not give the CPU's bytes", format);
    print_timing(&timing);
    nib_quantized_release(cpu, &wanted.quantized);
    nib_quantized_release(cpu, &got.quantized);
}

// Bytes count both what is read and what is written. Without formats, only the copy is timed.
static void time_streams(struct shape shape, const char *const *formats) {
    static struct stream stream;
    uint64_t seed = 1;
    int64_t sampled = shape.outputs < SAMPLED_OUTPUTS ? shape.outputs : SAMPLED_OUTPUTS;
    nib_matrix sample = gaussian_matrix(&seed, NIB_BF16, sampled, shape.inputs, 1);
    size_t bytes = (size_t)(shape.outputs * shape.inputs) * dtype_bytes(sample.dtype);
    struct timing timing = {
        "copy", "CUDA", "", 0, shape.outputs, shape.inputs, method_for(copies_for(bytes), 0, 0)};
    for (int i = 0; i < timing.method.copies; i++) {
        stream.inputs[i] = repeat_on_device(&sample, shape.outputs);
        stream.outputs[i] = new_on_device(bytes);
    }
    if (!formats) {
        timing.seconds = time_calls(copy, &stream, timing.method);
        timing.bytes = 2.0 * (double)bytes;
        print_timing(&timing);
    } else {
        timing.engine = "nibblas";
        timing.operation = "repeat_heads";
        timing.seconds = time_calls(repeat_heads, &stream, timing.method);
        timing.bytes = (double)bytes + (double)bytes / HEAD_REPEATS;
        print_timing(&timing);
        timing.operation = "quantize";
        timing.bytes = (double)bytes;
        for (; *formats; formats++) time_quantizer(&stream, &sample, *formats, timing);
    }
    free(sample.data);
    release_mirrors();
}

// ---- The parts ---------------------------------------------------------------------------------

#define USUAL_ROWS {1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096}
#define EXPERT_ROWS {1, 16, 128, 1024, 8192}
#define ROUTED .experts = EXPERTS, .top_k = TOP_K

static const struct part {
    const char *name;
    void (*time)(const struct workload *work); // none for the streams
    struct scenario scenario;
    struct cases cases;
} PARTS[] = {
    {"streams",
     NULL,
     {0},
     {{"int4-g128", "int4-g32", "uint4-g128", "mxfp4", "nvfp4", "int8-g128", "int8-channel",
       "mxfp8", "fp8-channel", "fp8-block"},
      {{8192, 8192}}}},
    {"dense",
     time_default,
     {"matmul", MATMUL},
     {{"bf16", "int4-g128", "mxfp4"},
      {{8192, 8192}, {4096, 4096}, {28672, 4096}, {4096, 14336}},
      USUAL_ROWS}},
    {"formats",
     time_default,
     {"matmul", MATMUL},
     {{"bf16", "uint4-g128", "nvfp4", "fp8-channel", "int8-g128", "mxfp8"},
      {{8192, 8192}},
      {1, 16, 128, 256, 1024}}},
    // gpt-oss-20b's first product, padded as vLLM pads it for Humming.
    {"experts",
     time_default,
     {"experts", MATMUL_EXPERTS, ROUTED},
     {{"mxfp4"}, {{5888, 3072}}, EXPERT_ROWS}},
    // gpt-oss-20b's whole layer.
    {"moe",
     time_default,
     {"moe", MOE, .activation = NIB_CLAMPED_SWIGLU, .bias = true, .interleaved = true, ROUTED},
     {{"mxfp4"}, {{2880, 2880}}, EXPERT_ROWS}},
    {"sweep",
     time_tiles,
     {"sweep", MATMUL},
     {{"int4-g128"},
      {{8192, 8192}, {4096, 4096}, {1024, 4096}, {4096, 14336}},
      {1, 16, 32, 64, 128, 256, 512, 1024}}},
};

static const struct shape COPIED = {8192, 8192};
static const struct cases REHEARSED = {.shapes = {{64, 64}}, .rows = {2}};

static struct cases replaced(struct cases cases, const struct cases *named) {
    if (named->formats[0]) memcpy(cases.formats, named->formats, sizeof cases.formats);
    if (named->shapes[0].outputs) memcpy(cases.shapes, named->shapes, sizeof cases.shapes);
    if (named->rows[0]) memcpy(cases.rows, named->rows, sizeof cases.rows);
    return cases;
}

static void time_products(const struct part *part, const char *format, struct shape shape,
                          const int64_t *rows) {
    static struct workload work;
    struct scenario scenario = part->scenario;
    scenario.outputs = shape.outputs;
    scenario.inputs = shape.inputs;
    scenario.dtype = NIB_BF16;
    // Calls of few tokens need others to take their routing from.
    scenario.rows = scenario.experts ? MOST_COPIES : 0;
    for (int i = 0; rows[i]; i++)
        if (rows[i] > scenario.rows) scenario.rows = rows[i];
    load_workload(cpu, gpu, &work, format, scenario);
    for (; *rows; rows++) {
        work.rows = *rows;
        part->time(&work);
    }
    free_workload(cpu, &work);
}

static void time_part(const struct part *part, struct cases cases) {
    for (const struct shape *shape = cases.shapes; shape->outputs; shape++) {
        if (!part->time) time_streams(*shape, cases.formats);
        for (int i = 0; part->time && cases.formats[i]; i++)
            time_products(part, cases.formats[i], *shape, cases.rows);
    }
}

// ---- Arguments ---------------------------------------------------------------------------------

struct request {
    unsigned parts; // a bit for each
    struct cases cases;
};

static struct request read_arguments(int count, char **arguments) {
    enum { LONGEST = 1 << 20 };
    if (count >= LIST) DIE(EXIT_USAGE, "give at most %d arguments", LIST - 1);
    struct request request = {0};
    int formats = 0, shapes = 0, rows = 0;
    for (int i = 0; i < count; i++) {
        size_t part = 0;
        while (part < COUNT(PARTS) && strcmp(arguments[i], PARTS[part].name) != 0) part++;
        char *end = NULL;
        int64_t first = strtoll(arguments[i], &end, 10);
        int64_t second = *end == 'x' ? strtoll(end + 1, &end, 10) : -1;
        bool is_number = !*end && first > 0 && first <= LONGEST;
        nib_format format;
        if (part < COUNT(PARTS))
            request.parts |= 1U << part;
        else if (strncmp(arguments[i], "sm", 2) == 0)
            family = arguments[i];
        else if (is_number && second == -1)
            request.cases.rows[rows++] = first;
        else if (is_number && second > 0 && second <= LONGEST)
            request.cases.shapes[shapes++] = (struct shape){first, second};
        else if (nib_format_describe(cpu, arguments[i], &format) == NIB_OK)
            request.cases.formats[formats++] = arguments[i];
        else
            DIE(EXIT_USAGE,
                "'%s' is no format, shape (NxK), count of rows, family or part (streams, dense, "
                "formats, "
                "experts, moe, sweep)",
                arguments[i]);
    }
    return request;
}

int main(int argc, char **argv) {
    nib_status status = nib_context_create(NULL, &cpu);
    must(cpu, status);
    struct request request = read_arguments(argc - 1, argv + 1);
    struct machine machine = open_machine();
    printf("{\"machine\": \"%s\", \"emulated\": %d}\n", machine.name, machine.is_emulated);
    nib_cuda_options options = {sizeof options, machine.device, machine.stream};
    status = nib_cuda_context_create(&options, &gpu);
    must(gpu, status);
    if (machine.is_emulated) {
        only_rehearse();
        request.cases = replaced(REHEARSED, &request.cases);
    }

    time_streams(machine.is_emulated ? REHEARSED.shapes[0] : COPIED, NULL);
    for (size_t i = 0; i < COUNT(PARTS); i++) {
        bool is_usual = machine.is_emulated || PARTS[i].time != time_tiles;
        if (request.parts ? request.parts >> i & 1 : is_usual)
            time_part(&PARTS[i], replaced(PARTS[i].cases, &request.cases));
    }
    nib_context_destroy(gpu);
    nib_context_destroy(cpu);
    return EXIT_OK;
}
