// A round measures the read ceiling, which also empties the caches, and then multiplies by each
// copy of the weights at most once. Figures are medians over the rounds.
#include "timing.h"

#include "clock.h"
#include "settings.h"

#include <math.h>
#include <stdlib.h>

enum { ROUNDS = 9, ENOUGH_BYTES = 128 << 20 };
static const double ROUND_SECONDS = 0.01;
static const double MOST_SECONDS = 1; // after which no new round begins

// Sorts the values, which are few.
static double median(double *values, int count) {
    for (int i = 1; i < count; i++)
        for (int j = i; j > 0 && values[j] < values[j - 1]; j--) {
            double larger = values[j - 1];
            values[j - 1] = values[j];
            values[j] = larger;
        }
    return values[count / 2];
}

struct machine measure_machine(nib_context *context) {
    enum { TRIES = 9 };
    int threads = nib_threads(context);
    struct machine machine = {.context = context, .reader = ceiling_reader_create(threads)};
    if (!machine.reader) DIE(EXIT_TROUBLE, "out of memory: cannot measure the read ceiling");
    double read_rates[TRIES];
    for (int i = 0; i < TRIES; i++) {
        read_rates[i] = ceiling_read_rate(machine.reader);
        for (int kind = 0; kind < CEILING_KINDS; kind++)
            machine.multiply_rates[kind] =
                fmax(machine.multiply_rates[kind],
                     ceiling_multiply_rate(nib_isa(context), (ceiling_kind)kind, threads));
    }
    machine.read_rate = median(read_rates, TRIES);
    return machine;
}

size_t packed_bytes(const struct packed *packed) {
    return nib_weight_describe(packed->weights[0]).bytes +
           nib_weight_describe(packed->weights[1]).bytes;
}

static bool is_full(const struct rotation *rotation) {
    return rotation->count == MAX_COPIES || rotation->bytes >= ENOUGH_BYTES;
}

void add_to_rotation(struct rotation *rotation, const struct packed *packed) {
    if (is_full(rotation)) {
        destroy_packed(packed);
        return;
    }
    rotation->copies[rotation->count++] = *packed;
    rotation->bytes += packed_bytes(packed);
}

void fill_rotation(struct rotation *rotation, nib_context *context, const struct problem *problem) {
    while (!is_full(rotation)) {
        struct packed packed = pack_problem(context, problem);
        add_to_rotation(rotation, &packed);
    }
}

void destroy_rotation(const struct rotation *rotation) {
    for (size_t i = 0; i < rotation->count; i++) destroy_packed(&rotation->copies[i]);
}

static int64_t experts_in_use(const struct problem *problem, int64_t tokens) {
    if (problem->operation == MATMUL) return 1;
    bool *used = allocate(1, problem->layers[0].quantized.experts, sizeof *used);
    int64_t count = 0;
    for (int64_t i = 0; i < tokens * problem->routing.top_k; i++) {
        count += !used[problem->routing.ids[i]];
        used[problem->routing.ids[i]] = true;
    }
    free(used);
    return count;
}

// Bytes are those of the plain arrays, so that padding in the packed form earns no credit.
static void count_work(const struct problem *problem, int64_t tokens, struct timing *timing) {
    int64_t products = problem->operation == MATMUL ? tokens : tokens * problem->routing.top_k;
    double share =
        (double)experts_in_use(problem, tokens) / (double)problem->layers[0].quantized.experts;
    for (int i = 0; i < layer_count(problem); i++) {
        const struct layer *layer = &problem->layers[i];
        timing->operations +=
            2 * (double)products * (double)(layer->quantized.rows * layer->quantized.columns);
        timing->bytes += share * (double)layer->sizes.total_bytes;
    }
}

static void find_ceiling(const struct machine *machine, const nib_format *format,
                         nib_precision precision, double read_rate, struct timing *timing) {
    ceiling_kind kind = ceiling_kind_for(nib_isa(machine->context), format, precision);
    double multiply_rate = machine->multiply_rates[kind];
    double reading = timing->bytes / read_rate;
    double multiplying = multiply_rate > 0 ? timing->operations / multiply_rate : 0;
    timing->ceiling = reading >= multiplying ? "read" : ceiling_kind_name(kind);
    timing->ceiling_seconds = fmax(reading, multiplying);
}

struct timing time_problem(const struct machine *machine, const struct problem *problem,
                           const struct rotation *rotation, int64_t tokens,
                           nib_precision precision) {
    nib_context *context = machine->context;
    nib_matrix output = new_output(problem, problem->x.dtype);
    double seconds[ROUNDS];
    double read_rates[ROUNDS];
    int rounds = 0;
    double first = seconds_now();
    do {
        read_rates[rounds] = ceiling_read_rate(machine->reader);
        double start = seconds_now();
        size_t calls = 0;
        do {
            must(context, run_problem(context, problem, &rotation->copies[calls++], tokens,
                                      precision, &output));
        } while (calls < rotation->count && seconds_now() - start < ROUND_SECONDS);
        seconds[rounds++] = (seconds_now() - start) / (double)calls;
    } while (rounds < ROUNDS && seconds_now() - first < MOST_SECONDS);
    free(output.data);

    struct timing timing = {
        .operation = OPERATION_NAMES[problem->operation],
        .precision = PRECISION_NAMES[precision],
        .rows = tokens,
        .seconds = median(seconds, rounds),
    };
    count_work(problem, tokens, &timing);
    find_ceiling(machine, &problem->layers[0].format, precision, median(read_rates, rounds),
                 &timing);
    return timing;
}

struct timing time_routing(nib_context *context, const nib_matrix *logits,
                           const nib_routing *routing) {
    enum { CALLS = 16 };
    double seconds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        double start = seconds_now();
        for (int i = 0; i < CALLS; i++) must(context, nib_route(context, logits, routing, NULL));
        seconds[round] = (seconds_now() - start) / CALLS;
    }
    return (struct timing){.operation = "route",
                           .rows = routing->tokens,
                           .seconds = median(seconds, ROUNDS),
                           .operations = NAN,
                           .bytes = NAN,
                           .ceiling_seconds = NAN};
}
