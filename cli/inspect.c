#include "progress.h"
#include "settings.h"
#include "summary.h"

#include <string.h>

enum { MAX_DTYPES = 64, SHAPE_WIDTH = 22 };

struct total {
    const char *dtype;
    int64_t tensors, elements, bytes;
};

struct totals {
    struct total all, by_dtype[MAX_DTYPES];
    size_t dtypes;
};

static void add_tensor(struct total *total, const nib_tensor *tensor) {
    total->tensors++;
    total->elements += tensor->elements;
    total->bytes += tensor->bytes;
}

static void add_up(const nib_checkpoint *checkpoint, struct totals *totals) {
    for (size_t i = 0; i < nib_checkpoint_tensor_count(checkpoint); i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(checkpoint, i);
        size_t kind = 0;
        while (kind < totals->dtypes && strcmp(totals->by_dtype[kind].dtype, tensor->dtype) != 0)
            kind++;
        if (kind == totals->dtypes) totals->by_dtype[totals->dtypes++].dtype = tensor->dtype;
        add_tensor(&totals->by_dtype[kind], tensor);
        add_tensor(&totals->all, tensor);
    }
}

static void print_total(const char *label, const struct total *total) {
    printf("%-11s %s, %s, %s\n", label, counted(total->tensors, "tensor").text,
           counted(total->elements, "element").text, in_bytes((double)total->bytes).text);
}

static void print_tensors(const nib_checkpoint *checkpoint, const struct totals *totals) {
    printf("%-11s %-*s %8s  %s\n", "dtype", SHAPE_WIDTH, "shape", "size", "name");
    for (size_t i = 0; i < nib_checkpoint_tensor_count(checkpoint); i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(checkpoint, i);
        printf("%-11s [", tensor->dtype);
        int width = (int)strlen("[]");
        for (size_t axis = 0; axis < tensor->rank; axis++)
            width += printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
        printf("]%*s %8s  ", width < SHAPE_WIDTH ? SHAPE_WIDTH - width : 0, "",
               in_bytes((double)tensor->bytes).text);
        print_text(stdout, tensor->name);
        putchar('\n');
    }
    putchar('\n');
    for (size_t i = 0; i < totals->dtypes; i++)
        print_total(totals->by_dtype[i].dtype, &totals->by_dtype[i]);
    putchar('\n');
}

static void write_total(json_object *json, const struct total *total) {
    add_integer(json, "tensors", total->tensors);
    add_integer(json, "elements", total->elements);
    add_integer(json, "bytes", total->bytes);
}

static json_object *tensor_as_json(const nib_tensor *tensor) {
    json_object *json = new_object();
    add_string(json, "name", tensor->name);
    add_string(json, "dtype", tensor->dtype);
    json_object *shape = add_array(json, "shape");
    for (size_t axis = 0; axis < tensor->rank; axis++)
        add_integer(shape, NULL, tensor->shape[axis]);
    add_integer(json, "bytes", tensor->bytes);
    add_string(json, "file", tensor->file);
    return json;
}

static void write_tensors(json_object *json, const nib_checkpoint *checkpoint,
                          const struct totals *totals) {
    json_object *tensors = add_array(json, "tensors"), *dtypes = add_object(json, "dtypes");
    for (size_t i = 0; i < nib_checkpoint_tensor_count(checkpoint); i++)
        add_finished(tensors, tensor_as_json(nib_checkpoint_tensor_at(checkpoint, i)));
    for (size_t i = 0; i < totals->dtypes; i++)
        write_total(add_object(dtypes, totals->by_dtype[i].dtype), &totals->by_dtype[i]);
    write_total(add_object(json, "total"), &totals->all);
}

static void show(const struct settings *settings, const nib_checkpoint *checkpoint,
                 const nib_report *report) {
    struct totals totals = {0};
    add_up(checkpoint, &totals);
    if (settings->json) {
        json_object *json = new_object();
        write_report(json, report);
        write_tensors(json, checkpoint, &totals);
        print_json(json);
        return;
    }
    bool is_plain = strcmp(report->convention, "float") == 0 && !settings->against;
    bool lists_tensors = settings->tensors || is_plain || !report->layer_count;
    if (!lists_tensors) print_layers(report, settings->against != NULL);
    if (lists_tensors) print_tensors(checkpoint, &totals);
    if (report->layer_count) print_formats(report);
    print_total("total", &totals.all);
    print_findings(report);
}

static exit_code run_inspect(nib_context *context, const struct settings *settings) {
    if (!settings->path) DIE(EXIT_USAGE, "inspect needs a PATH; see nibblas inspect --help");
    nib_checkpoint *checkpoint = NULL;
    if (nib_checkpoint_survey(context, settings->path, &checkpoint) != NIB_OK)
        DIE(EXIT_TROUBLE, "%s", nib_last_error(context));
    struct progress progress = begin_progress("inspecting");
    nib_inspect_options options = {sizeof options, settings->against, show_progress, &progress,
                                   checkpoint};
    nib_report *report = NULL;
    end_progress(&progress, context,
                 nib_inspect_checkpoint(context, settings->path, &options, &report));
    show(settings, checkpoint, report);
    exit_code code = report->problem_count ? EXIT_WRONG_RESULT : EXIT_OK;
    nib_report_destroy(report);
    nib_checkpoint_close(checkpoint);
    return code;
}

const struct command INSPECT = {
    .name = "inspect",
    .summary = "describe and check a checkpoint, or compare it with its original",
    .help =
        "usage: nibblas inspect PATH [options]\n\n"
        "Shows a checkpoint's convention, and its layers' formats, shapes, sizes and bits per\n"
        "weight. Exits with 1 if it finds a problem: NaN or infinity, a tensor that is missing,\n"
        "inconsistent or unlike the original's, or fused projections whose global scales differ.\n"
        "PATH is a .safetensors file, a .json index of shards, a GGUF file, or a folder with "
        "one.\n\n"
        "  --against ORIGINAL  give each layer's error from this checkpoint, worst first\n"
        "  --tensors           list tensors instead of layers, as for a float checkpoint\n"
        "  --threads N         (default: the CPUs that this process may use)\n"
        "  --json              print one JSON object, with every layer and tensor\n\n"
        "examples:\n"
        "  nibblas inspect models/Qwen3-8B-AWQ\n"
        "  nibblas inspect Qwen3-8B-nvfp4 --against models/Qwen3-8B | head\n"
        "  nibblas inspect model-Q4_K_M.gguf --against model-F16.gguf\n"
        "  nibblas inspect model.safetensors --json | jq .formats\n",
    .options = "against tensors threads",
    .takes_path = true,
    .run = run_inspect,
};
