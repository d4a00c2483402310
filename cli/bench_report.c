#include "bench_report.h"

#include <math.h>

enum { MOST_SKIPPED_SHOWN = 5 };

static bool keeps_promise(const struct timing *timing) {
    return timing->error <= timing->promised_error;
}

static double bits_per_weight(const struct section *section) {
    return 8 * (double)section->packed_bytes / (double)section->weights;
}

static double quantize_rate(const struct section *section) {
    return (double)section->weights / section->quantize_seconds;
}

static double weight_error(const struct section *section) {
    return section->energy.error == 0 ? 0 : sqrt(section->energy.error / section->energy.total);
}

static void print_setting(const struct settings *settings, const struct machine *machine,
                          const struct model *model) {
    printf("nibblas %s on %s, %s, %s activations\n", nib_version(), nib_isa(machine->context),
           counted(nib_threads(machine->context), "thread").text, DTYPE_NAMES[settings->dtype]);
    printf("ceilings: read %.1f GB/s", machine->read_rate / 1e9);
    for (int kind = 0; kind < CEILING_KINDS; kind++)
        if (machine->multiply_rates[kind] > 0)
            printf(", %s %.0f GOP/s", ceiling_kind_name((ceiling_kind)kind),
                   machine->multiply_rates[kind] / 1e9);
    putchar('\n');

    size_t skipped = model->skipped_count;
    for (size_t i = 0; i < skipped && i < MOST_SKIPPED_SHOWN; i++) {
        printf("skipped ");
        print_text(stdout, model->skipped[i].name);
        printf(": %s\n", model->skipped[i].reason);
    }
    if (skipped > MOST_SKIPPED_SHOWN)
        printf("skipped %zu more, which --json lists\n", skipped - MOST_SKIPPED_SHOWN);
}

static void write_setting(json_object *json, const struct settings *settings,
                          const struct machine *machine, const struct model *model) {
    add_string(json, "version", nib_version());
    add_string(json, "isa", nib_isa(machine->context));
    add_integer(json, "threads", nib_threads(machine->context));
    add_string(json, "dtype", DTYPE_NAMES[settings->dtype]);
    add_string(json, "rounding", settings->rounding);
    json_object *ceilings = add_object(json, "ceilings");
    add_number(ceilings, "read", machine->read_rate);
    for (int kind = 0; kind < CEILING_KINDS; kind++) {
        double rate = machine->multiply_rates[kind];
        add_number(ceilings, ceiling_kind_name((ceiling_kind)kind), rate > 0 ? rate : NAN);
    }
    json_object *skipped = add_array(json, "skipped");
    for (size_t i = 0; i < model->skipped_count; i++) {
        json_object *layer = add_object(skipped, NULL);
        add_string(layer, "name", model->skipped[i].name);
        add_string(layer, "reason", model->skipped[i].reason);
    }
}

void begin_report(struct report *report, const struct machine *machine, const struct model *model) {
    if (report->settings->json) {
        report->json = new_object();
        write_setting(report->json, report->settings, machine, model);
        report->sections = add_array(report->json, "sections");
    } else {
        print_setting(report->settings, machine, model);
    }
    (void)fflush(stdout);
}

static void print_title(const struct settings *settings, const struct section *section) {
    printf("\n%s: ", section->format);
    if (settings->experts) {
        printf("%s, top %" PRId64 ", hidden %" PRId64 ", intermediate %" PRId64 "\n",
               counted(settings->experts, "expert").text, settings->top_k, section->inputs,
               section->outputs);
        return;
    }
    if (!section->outputs) {
        printf("one pass through all %" PRId64 " layers\n", section->layers);
        return;
    }
    printf("%s of %" PRId64 " x %" PRId64 " (", counted(section->layers, "layer").text,
           section->outputs, section->inputs);
    print_text(stdout, section->name);
    printf(")%s\n", section->transposed_layers ? ", stored transposed" : "");
}

static void print_timing(const struct timing *timing) {
    printf("  %-14s %-9s %6" PRId64 " %9s", timing->operation,
           timing->precision ? timing->precision : "", timing->rows,
           in_seconds(timing->seconds).text);
    if (timing->ceiling)
        printf(" %7.1f %6.1f %4.0f%% %-5s", timing->operations / timing->seconds / 1e9,
               timing->bytes / timing->seconds / 1e9,
               100 * timing->ceiling_seconds / timing->seconds, timing->ceiling);
    else
        printf("%27s", "");
    printf(" %8.1e", timing->error);
    if (!keeps_promise(timing)) printf("  OVER the promised %.0e", timing->promised_error);
    putchar('\n');
}

static void print_section(const struct settings *settings, const struct section *section) {
    print_title(settings, section);
    printf("  %s packed into %s, %.2f bits per weight\n",
           in_bytes((double)section->source_bytes).text,
           in_bytes((double)section->packed_bytes).text, bits_per_weight(section));
    printf("  quantized at %.2f billion weights/s, with a weight error of %.2f%%\n\n",
           quantize_rate(section) / 1e9, 100 * weight_error(section));
    printf("  %-14s %-9s %6s %9s %7s %6s %11s %8s\n", "operation", "precision",
           settings->experts ? "tokens" : "rows", "time", "GOP/s", "GB/s", "of ceiling", "error");
    for (size_t i = 0; i < section->timing_count; i++) print_timing(&section->timings[i]);
}

static void write_timing(json_object *json, const struct timing *timing) {
    add_string(json, "operation", timing->operation);
    add_string(json, "precision", timing->precision);
    add_integer(json, "rows", timing->rows);
    add_number(json, "seconds", timing->seconds);
    add_number(json, "operations_per_second", timing->operations / timing->seconds);
    add_number(json, "bytes_per_second", timing->bytes / timing->seconds);
    add_string(json, "ceiling", timing->ceiling);
    add_number(json, "share_of_ceiling", timing->ceiling_seconds / timing->seconds);
    add_number(json, "error", timing->error);
    add_number(json, "promised_error", timing->promised_error);
}

static void write_section(json_object *json, const struct settings *settings,
                          const struct section *section) {
    add_string(json, "format", section->format);
    add_string(json, "name", section->name);
    add_integer(json, "layers", section->layers);
    add_integer(json, "transposed_layers", section->transposed_layers);
    if (section->outputs) {
        add_integer(json, "outputs", section->outputs);
        add_integer(json, "inputs", section->inputs);
    }
    if (settings->experts) {
        add_integer(json, "experts", settings->experts);
        add_integer(json, "top_k", settings->top_k);
    }
    add_integer(json, "weights", section->weights);
    add_integer(json, "source_bytes", section->source_bytes);
    add_integer(json, "packed_bytes", section->packed_bytes);
    add_number(json, "bits_per_weight", bits_per_weight(section));
    add_number(json, "weight_error", weight_error(section));
    add_number(json, "weights_quantized_per_second", quantize_rate(section));
    json_object *timings = add_array(json, "timings");
    for (size_t i = 0; i < section->timing_count; i++)
        write_timing(add_object(timings, NULL), &section->timings[i]);
}

void report_section(struct report *report, const struct section *section) {
    for (size_t i = 0; i < section->timing_count; i++)
        report->broken_promises += !keeps_promise(&section->timings[i]);
    if (report->settings->json)
        write_section(add_object(report->sections, NULL), report->settings, section);
    else
        print_section(report->settings, section);
    (void)fflush(stdout);
}

void end_report(struct report *report) {
    if (report->settings->json) {
        add_boolean(report->json, "passed", report->broken_promises == 0);
        print_json(report->json);
    }
    if (report->broken_promises)
        complain("the error is over the promised one in %s",
                 counted(report->broken_promises, "result").text);
}
