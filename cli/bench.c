#include "bench_report.h"
#include "clock.h"
#include "reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double WEIGHT_DEVIATION = 0.02; // as is usual in a language model
static const double ROUTING_ERROR = 1e-4;

struct bench {
    nib_context *context;
    struct settings settings;
    nib_rounding rounding;
    bool keeps_formats; // each quantized layer of a model is timed in its own
    int64_t most_rows;
    struct machine machine;
    struct report report;
    uint64_t seed;
};

// The worst errors of one operation, by precision and by index into the row counts.
typedef double errors[PRECISIONS][MAX_LIST];

static nib_matrix random_matrix(struct bench *bench, int64_t rows, int64_t columns,
                                double deviation) {
    return gaussian_matrix(&bench->seed, bench->settings.dtype, rows, columns, deviation);
}

// Quantizes `weights`, and adds what that cost to the section.
static struct layer measure_quantizing(struct bench *bench, struct section *section,
                                       const nib_matrix *weights, int64_t experts) {
    struct layer layer = new_layer(bench->context, section->format, weights, experts);
    quantize_layer(bench->context, &layer, weights, bench->rounding); // brings in every page
    double start = seconds_now();
    quantize_layer(bench->context, &layer, weights, bench->rounding);
    section->quantize_seconds += seconds_now() - start;

    size_t bytes = 0;
    must(bench->context, nib_packed_size(bench->context, &layer.quantized, 1, &bytes));
    struct energy energy = distance_from(&layer, weights);
    section->energy.error += energy.error;
    section->energy.total += energy.total;
    section->weights += weights->rows * weights->columns;
    section->source_bytes += (int64_t)matrix_bytes(weights);
    section->packed_bytes += (int64_t)bytes;
    return layer;
}

// The reference is slow, so it judges only the first and last rows of each batch.
static void measure_errors(const struct bench *bench, const struct problem *problem,
                           const struct packed *packed, errors worst) {
    const struct settings *settings = &bench->settings;
    struct expected expected = new_expected(problem);
    nib_matrix output = new_output(problem, NIB_F32);
    for (nib_precision p = settings->first_precision; p <= settings->last_precision; p++) {
        for (size_t i = 0; i < settings->row_count; i++) {
            int64_t rows = settings->rows[i];
            memset(output.data, 0xFF, matrix_bytes(&output));
            must(bench->context, run_problem(bench->context, problem, packed, rows, p, &output));
            worst[p][i] = fmax(worst[p][i], fmax(token_error(&expected, &output, 0),
                                                 token_error(&expected, &output, rows - 1)));
        }
    }
    free(output.data);
    free_expected(&expected);
}

static void measure_times(const struct bench *bench, struct section *section,
                          const struct problem *problem, const struct rotation *rotation,
                          errors worst) {
    const struct settings *settings = &bench->settings;
    for (nib_precision p = settings->first_precision; p <= settings->last_precision; p++) {
        for (size_t i = 0; i < settings->row_count; i++) {
            struct timing *timing = &section->timings[section->timing_count++];
            *timing = time_problem(&bench->machine, problem, rotation, settings->rows[i], p);
            timing->error = worst[p][i];
            timing->promised_error = promised_error(problem, p);
        }
    }
}

// Lists the layer's own name, such as "q_proj" in "layers.3.q_proj", if it is new.
static void add_name(struct section *section, const char *full_name) {
    const char *dot = strrchr(full_name, '.');
    struct phrase name = phrase("%s", dot ? dot + 1 : full_name);
    size_t used = strlen(section->name);
    if (!strstr(section->name, name.text))
        (void)snprintf(section->name + used, sizeof section->name - used, "%s%s", used ? ", " : "",
                       name.text);
}

// Quantizes `count` layers of one shape, times their products, and checks those of the first and
// the last. A layer without tensors gets Gaussian weights.
static void bench_dense(struct bench *bench, struct section *section,
                        const nib_layer *const *layers, size_t count) {
    section->layers = (int64_t)count;
    section->outputs = layers[0]->rows;
    section->inputs = layers[0]->columns;
    struct problem problem = {0};
    struct rotation rotation = {0};
    errors worst = {0};
    for (size_t i = 0; i < count; i++) {
        const nib_layer *layer = layers[i];
        add_name(section, layer->name);
        section->transposed_layers += layer->axes == NIB_AXES_TRANSPOSED;
        nib_matrix weights =
            layer->bytes ? weights_of(bench->context, layer)
                         : random_matrix(bench, layer->rows, layer->columns, WEIGHT_DEVIATION);
        problem.layers[0] = measure_quantizing(bench, section, &weights, 1);
        free(weights.data);
        // After the weights, so that a layer too large for memory is refused at once.
        if (i == 0) problem.x = random_matrix(bench, bench->most_rows, layer->columns, 1);

        struct packed packed = pack_problem(bench->context, &problem);
        if (i == 0 || i + 1 == count) measure_errors(bench, &problem, &packed, worst);
        add_to_rotation(&rotation, &packed);
        if (i + 1 == count) {
            fill_rotation(&rotation, bench->context, &problem);
            measure_times(bench, section, &problem, &rotation, worst);
        }
        nib_quantized_release(bench->context, &problem.layers[0].quantized);
    }
    destroy_rotation(&rotation);
    free(problem.x.data);
    report_section(&bench->report, section);
}

static void bench_built_in(struct bench *bench, const char *format) {
    const struct settings *settings = &bench->settings;
    const nib_layer *layer =
        &(nib_layer){"Gaussian", .rows = settings->outputs, .columns = settings->inputs};
    bench_dense(bench, &(struct section){.format = format}, &layer, 1);
}

static void add_section(struct section *sum, const struct section *part) {
    sum->layers += part->layers;
    sum->transposed_layers += part->transposed_layers;
    sum->weights += part->weights;
    sum->source_bytes += part->source_bytes;
    sum->packed_bytes += part->packed_bytes;
    sum->quantize_seconds += part->quantize_seconds;
    sum->energy.error += part->energy.error;
    sum->energy.total += part->energy.total;
    double layers = (double)part->layers;
    for (size_t i = 0; i < part->timing_count; i++) {
        const struct timing *one = &part->timings[i];
        struct timing *all = &sum->timings[i];
        if (i >= sum->timing_count)
            *all =
                (struct timing){one->operation, one->precision, one->rows, .ceiling = one->ceiling};
        if (strcmp(all->ceiling, one->ceiling) != 0) all->ceiling = "mixed";
        all->seconds += layers * one->seconds;
        all->operations += layers * one->operations;
        all->bytes += layers * one->bytes;
        all->ceiling_seconds += layers * one->ceiling_seconds;
        all->error = fmax(all->error, one->error);
        all->promised_error = fmax(all->promised_error, one->promised_error);
    }
    sum->timing_count = part->timing_count;
}

static void bench_model(struct bench *bench, const char *format, const struct model *model) {
    struct section sum = {.format = format, .name = "all"};
    const nib_layer *const *layers = model->layers;
    bool keeps = bench->keeps_formats;
    for (size_t first = 0, end = 0; first < model->layer_count; first = end) {
        struct section section = {.format = keeps ? own_format(model, layers[first]) : format};
        while (end < model->layer_count && layers[end]->rows == layers[first]->rows &&
               layers[end]->columns == layers[first]->columns &&
               (!keeps || strcmp(own_format(model, layers[end]), section.format) == 0))
            end++;
        if (strcmp(section.format, sum.format) != 0) sum.format = "mixed";
        bench_dense(bench, &section, layers + first, end - first);
        add_section(&sum, &section);
    }
    report_section(&bench->report, &sum);
}

static struct layer random_experts(struct bench *bench, struct section *section, int64_t rows,
                                   int64_t columns) {
    int64_t experts = bench->settings.experts;
    nib_matrix weights = random_matrix(bench, experts * rows, columns, WEIGHT_DEVIATION);
    struct layer layer = measure_quantizing(bench, section, &weights, experts);
    free(weights.data);
    return layer;
}

static void measure_routing(const struct bench *bench, struct section *section,
                            const nib_matrix *all_logits, nib_routing routing) {
    for (size_t i = 0; i < bench->settings.row_count; i++) {
        routing.tokens = bench->settings.rows[i];
        nib_matrix logits = first_rows(all_logits, routing.tokens);
        struct timing *timing = &section->timings[section->timing_count++];
        *timing = time_routing(bench->context, &logits, &routing);
        timing->error = routing_error(&logits, &routing);
        timing->promised_error = ROUTING_ERROR;
    }
}

static void bench_moe(struct bench *bench, const char *format) {
    const struct settings *settings = &bench->settings;
    int64_t intermediate = settings->outputs;
    int64_t hidden = settings->inputs;
    struct section section = {format, "Gaussian", 1, .outputs = intermediate, .inputs = hidden};
    struct problem problem = {.x = random_matrix(bench, bench->most_rows, hidden, 1)};
    problem.layers[0] = random_experts(bench, &section, 2 * intermediate, hidden);
    problem.layers[1] = random_experts(bench, &section, hidden, intermediate);

    nib_matrix logits =
        gaussian_matrix(&bench->seed, NIB_F32, problem.x.rows, settings->experts, 1);
    problem.routing = new_routing(bench->context, &logits, settings->top_k);
    measure_routing(bench, &section, &logits, problem.routing);
    for (problem.operation = MATMUL_EXPERTS; problem.operation <= MOE; problem.operation++) {
        struct rotation rotation = {0};
        errors worst = {0};
        fill_rotation(&rotation, bench->context, &problem);
        measure_errors(bench, &problem, &rotation.copies[0], worst);
        measure_times(bench, &section, &problem, &rotation, worst);
        destroy_rotation(&rotation);
    }
    report_section(&bench->report, &section);

    for (int i = 0; i < 2; i++) nib_quantized_release(bench->context, &problem.layers[i].quantized);
    free_routing(&problem.routing);
    free(logits.data);
    free(problem.x.data);
}

static void fill_defaults(struct settings *settings) {
    enum { TOP_K = 4 };
    static const int64_t ROWS[] = {1, 16, 512};
    if (settings->format_count == 0) settings->formats[settings->format_count++] = "mxfp4";
    if (settings->row_count == 0) {
        memcpy(settings->rows, ROWS, sizeof ROWS);
        settings->row_count = COUNT(ROWS);
    }
    if (!settings->rounding) settings->rounding = "default";
    if (!settings->outputs) {
        settings->outputs = settings->experts ? 768 : 4096;
        settings->inputs = settings->experts ? 2048 : 4096;
    }
    if (!settings->top_k) settings->top_k = settings->experts < TOP_K ? settings->experts : TOP_K;
}

static void refuse_conflicts(const struct settings *settings) {
    if (settings->path && (settings->outputs || settings->experts))
        DIE(EXIT_USAGE, "--%s describes a built-in layer, and cannot go with a model",
            settings->outputs ? "shape" : "experts");
    if (settings->top_k > settings->experts)
        DIE(EXIT_USAGE, "--top-k %" PRId64 " needs at least that many --experts", settings->top_k);
}

// Lets the library refuse a format, shape or rounding before anything is measured or printed.
static void try_format(const struct bench *bench, const char *format) {
    nib_quantized shape = {.format = format,
                           .rows = bench->settings.outputs,
                           .columns = bench->settings.inputs,
                           .experts = bench->settings.experts};
    must(bench->context, nib_quantized_sizes(bench->context, &shape, &(nib_plane_sizes){0}));
    nib_matrix one = {&(float){1}, NIB_F32, 1, 1, 0};
    struct layer layer = new_layer(bench->context, format, &one, 1);
    quantize_layer(bench->context, &layer, &one, bench->rounding);
    nib_quantized_release(bench->context, &layer.quantized);
}

static exit_code run_bench(nib_context *context, const struct settings *given) {
    refuse_conflicts(given);
    struct bench bench = {.context = context, .settings = *given};
    const struct settings *settings = bench.report.settings = &bench.settings;
    fill_defaults(&bench.settings);
    must(context, nib_rounding_from_name(context, settings->rounding, &bench.rounding));
    for (size_t i = 0; i < settings->format_count; i++) try_format(&bench, settings->formats[i]);
    for (size_t i = 0; i < settings->row_count; i++)
        if (settings->rows[i] > bench.most_rows) bench.most_rows = settings->rows[i];

    struct model model = settings->path ? open_model(context, settings->path) : (struct model){0};
    bench.keeps_formats = model.format && !given->format_count;
    if (bench.keeps_formats) bench.settings.formats[0] = model.format;
    bench.machine = measure_machine(context);
    begin_report(&bench.report, &bench.machine, &model);
    for (size_t i = 0; i < settings->format_count; i++) {
        bench.seed = 1; // every format meets the same data
        if (settings->path)
            bench_model(&bench, settings->formats[i], &model);
        else
            (settings->experts ? bench_moe : bench_built_in)(&bench, settings->formats[i]);
    }
    end_report(&bench.report);
    ceiling_reader_destroy(bench.machine.reader);
    close_model(&model);
    return bench.report.broken_promises ? EXIT_WRONG_RESULT : EXIT_OK;
}

const struct command BENCH = {
    .name = "bench",
    .summary = "quantize a built-in layer or a model's layers, and time products with them",
    .help = "usage: nibblas bench [MODEL] [options]\n\n"
            "Quantizes a Gaussian layer, or every linear layer of the checkpoint MODEL, and "
            "multiplies\n"
            "by the packed weights while they are out of cache. Shows size, time, error, and the "
            "share\n"
            "reached of this machine's measured ceiling: reading memory or multiplying, whichever\n"
            "binds. Exits with 1 if an error is over the promised one.\n\n"
            "  --format LIST    formats, separated by commas, or all (default: a quantized\n"
            "                   model's own, or else mxfp4)\n"
            "  --rounding RULE  default, search, or for the MX formats floor, rceil, even or ceil\n"
            "  --shape NxK      outputs by inputs (default: 4096x4096); with --experts, the\n"
            "                   intermediate by the hidden size (default: 768x2048)\n"
            "  --experts N      a mixture of N experts: time route, matmul_experts and moe\n"
            "  --top-k N        experts for each token (default: 4)\n"
            "  --rows LIST      rows or tokens, separated by commas (default: 1,16,512)\n"
            "  --precision P    accurate, fast or both (default: both)\n"
            "  --dtype TYPE     f32, f16 or bf16, for activations and Gaussian weights (default: "
            "bf16)\n"
            "  --threads N      (default: the CPUs that this process may use)\n"
            "  --isa TIER       the highest tier to use (default: $NIBBLAS_ISA, else the best)\n"
            "  --json           print one JSON object\n\n"
            "examples:\n"
            "  nibblas bench --format mxfp4,int4-g128 --shape 14336x4096 --rows 1,64\n"
            "  nibblas bench --experts 32 --top-k 4 --shape 2880x2880 --precision fast\n"
            "  nibblas bench model-Q4_K_M.gguf --rows 1,512\n"
            "  nibblas bench models/SmolLM2-135M --format nvfp4 --rounding search\n",
    .options = "format rounding shape experts top-k rows precision dtype threads isa",
    .takes_path = true,
    .run = run_bench,
};
