// The two commands that write a checkpoint.
#include "python.h"
#include "settings.h"
#include "summary.h"

#include <stdlib.h>

typedef nib_status rewriter(nib_context *context, const char *input, const char *output,
                            const char *request, const nib_rewrite_options *options,
                            nib_report **report);

static void require(bool given, const char *what, const struct command *command) {
    if (!given)
        DIE(EXIT_USAGE, "%s needs %s; see nibblas %s --help", command->name, what, command->name);
}

static nib_rewrite_options options_of(const struct settings *settings, struct progress *progress) {
    return (nib_rewrite_options){
        .size = sizeof(nib_rewrite_options),
        .force = settings->force,
        .shard_bytes = settings->shard_bytes,
        .progress = show_progress,
        .progress_state = progress,
        .loader = settings->loader,
        .rounding = settings->rounding,
        .ignore = settings->ignore,
        .ignore_count = settings->ignore_count,
        .imatrix = settings->imatrix,
        .formats = settings->rules,
        .format_count = settings->rule_count,
        .bits = settings->bits,
        .file_bytes = settings->file_bytes,
    };
}

static void show(const struct settings *settings, const nib_report *report, double seconds) {
    if (settings->json) {
        json_object *json = new_object();
        add_string(json, "output", settings->output);
        add_number(json, "seconds", seconds);
        add_integer(json, "file_bytes", report->file_bytes);
        write_report(json, report);
        print_json(json);
        return;
    }
    print_layers(report, false);
    print_formats(report);
    print_findings(report);
    printf("%-11s %s to ", "wrote", in_bytes((double)report->file_bytes).text);
    print_text(stdout, settings->output);
    printf(" in %s\n", in_seconds(seconds).text);
}

static exit_code run_rewrite(nib_context *context, const struct settings *settings,
                             const char *label, rewriter *rewrite, const char *request) {
    struct progress progress = begin_progress(label);
    nib_rewrite_options options = options_of(settings, &progress);
    nib_report *report = NULL;
    nib_status status =
        rewrite(context, settings->path, settings->output, request, &options, &report);
    show(settings, report, end_progress(&progress, context, status));
    nib_report_destroy(report);
    return EXIT_OK;
}

// As the keywords of Python's quantize_checkpoint.
static json_object *arguments_of(const struct settings *settings) {
    json_object *json = new_object();
    add_string(json, "path", settings->path);
    add_string(json, "output", settings->output);
    add_string(json, "format", settings->formats[0]);
    json_object *formats = add_object(json, "formats"), *ignore = add_array(json, "ignore");
    for (size_t i = 0; i < settings->rule_count; i++) {
        json_object_object_del(formats, settings->rules[i].pattern); // the last one counts
        add_string(formats, settings->rules[i].pattern, settings->rules[i].format);
    }
    for (size_t i = 0; i < settings->ignore_count; i++)
        add_string(ignore, NULL, settings->ignore[i]);
    if (settings->bits > 0) add_number(json, "bits", settings->bits);
    if (settings->file_bytes) add_integer(json, "size", settings->file_bytes);
    if (settings->rounding) add_string(json, "rounding", settings->rounding);
    add_string(json, "imatrix", settings->imatrix);
    add_string(json, "loader", settings->loader);
    add_boolean(json, "force", settings->force);
    add_integer(json, "shard_bytes", settings->shard_bytes);
    add_boolean(json, "calibrate", true);
    if (settings->text) add_string(json, "calibrate", settings->text);
    if (settings->tokens) add_integer(json, "tokens", settings->tokens);
    add_integer(json, "seed", settings->seed);
    add_string(json, "device", settings->device);
    add_integer(json, "threads", settings->threads);
    return json;
}

// What can be refused without Python is, at once and with the usual status.
static exit_code run_calibration(nib_context *context, const struct settings *settings) {
    struct progress progress = begin_progress("calibrating");
    nib_rewrite_options options = options_of(settings, &progress);
    end_progress(&progress, context,
                 nib_plan_checkpoint(context, settings->path, settings->output,
                                     settings->formats[0], &options, NULL));
    if (settings->threads) setenv("OMP_NUM_THREADS", phrase("%d", settings->threads).text, true);
    struct calibrated calibrated = calibrate_in_python(arguments_of(settings), &progress);
    show(settings, &calibrated.report, end_progress(&progress, context, NIB_OK));
    release_calibrated(&calibrated);
    return EXIT_OK;
}

static void check_quantize(const struct settings *settings) {
    bool has_formats = settings->format_count || settings->rule_count || settings->bits > 0 ||
                       settings->file_bytes;
    require(settings->path, "a MODEL", &QUANTIZE);
    require(settings->output, "-o OUT", &QUANTIZE);
    require(has_formats && settings->format_count <= 1, "one --format, or --bits or --size",
            &QUANTIZE);
    require(settings->calibrates || (!settings->tokens && !settings->has_seed && !settings->device),
            "--calibrate to go with --tokens, --seed or --device", &QUANTIZE);
}

static exit_code run_quantize(nib_context *context, const struct settings *settings) {
    if (settings->calibrates) return run_calibration(context, settings);
    return run_rewrite(context, settings, "quantizing", nib_quantize_checkpoint,
                       settings->formats[0]);
}

static void check_convert(const struct settings *settings) {
    require(settings->path, "a MODEL", &CONVERT);
    require(settings->output, "-o OUT", &CONVERT);
    require(settings->target, "--to", &CONVERT);
}

static exit_code run_convert(nib_context *context, const struct settings *settings) {
    return run_rewrite(context, settings, "converting", nib_convert_checkpoint, settings->target);
}

#define COMMON_HELP                                                                                \
    "  --loader NAME      write for transformers, vllm or only nibblas; by default, what\n"        \
    "                     either of the first two would misread is refused\n"                      \
    "  --force            replace the checkpoint in OUT; other files there stay\n"                 \
    "  --shard-size SIZE  the most in one file, such as 500MB (default: 5GB; GGUF is not split)\n" \
    "  --threads N        (default: the CPUs that this process may use)\n"                         \
    "  --json             print one JSON object\n\n"

const struct command QUANTIZE = {
    .name = "quantize",
    .summary = "quantize a float model, in safetensors or GGUF",
    .help =
        "usage: nibblas quantize MODEL -o OUT (--format FORMAT | --bits N | --size SIZE) "
        "[options]\n\n"
        "Quantizes the linear layers and experts of MODEL, and writes a weight-only\n"
        "compressed-tensors checkpoint for transformers, vLLM or nibblas. Norms, routers and "
        "vision\n"
        "towers stay as they are, and by default so do the embedding and the output head. A\n"
        "gpt-oss model in mxfp4 gets gpt-oss's own convention instead.\n\n"
        "A float GGUF file becomes a GGUF file for llama.cpp, with the same metadata. FORMAT is\n"
        "then one of llama-quantize's recipes, which also cover the embedding and the head.\n\n"
        "MODEL is a folder, a GGUF file, or a hub id such as Qwen/Qwen3-8B.\n\n"
        "  -o, --output OUT   the folder to make or to fill, or the .gguf file\n"
        "  --format FORMAT    mxfp4, nvfp4, mxfp8, fp8-tensor, fp8-channel, fp8-block, or an int\n"
        "                     or uint of 2 to 6 or 8 bits with -channel or a group, as in "
        "int4-g128\n"
        "                     for GGUF: q4_k_m, q2_k, q3_k_s, q3_k_m, q3_k_l, iq4_xs, iq4_nl,\n"
        "                     q4_0, q4_1, q4_k_s, q5_0, q5_1, q5_k_s, q5_k_m, q6_k, q8_0, mxfp4,\n"
        "                     mxfp4_moe, f16 or bf16\n"
        "  --bits N           choose each layer's format, for the least loss at N bits per "
        "weight;\n"
        "                     with safetensors, --format may name the family to choose from\n"
        "  --size SIZE        the same, for files of this size in all, such as 5GB\n"
        "  --set LIST=FORMAT  the format of some layers, named as for --ignore; may be repeated\n"
        "  --ignore LIST      layers to leave float: parts of names or shell patterns, separated\n"
        "                     by commas, or re: and a regular expression; may be repeated\n"
        "  --calibrate [TEXT] run the model, and round to keep its outputs; needs Python. TEXT is\n"
        "                     plain or JSON lines of messages; by default the model writes its "
        "own\n"
        "  --tokens N         how much text to calibrate on\n"
        "  --seed N           for writing or sampling that text (default: 0)\n"
        "  --device NAME      where to run the model, such as cpu (default: a GPU if there is "
        "one)\n"
        "  --imatrix FILE     for GGUF, without Python: guide the search by llama-imatrix's file\n"
        "  --rounding RULE    search (the default), which tries several scales for each block;\n"
        "                     default, the format's plain rule; or for the MX formats floor,\n"
        "                     rceil, even or ceil\n" COMMON_HELP "examples:\n"
        "  nibblas quantize Qwen/Qwen3-8B -o Qwen3-8B-int4 --format int4-g128 --calibrate\n"
        "  nibblas quantize Qwen3-8B-BF16.gguf -o Qwen3-8B.gguf --size 5GB --calibrate text.txt\n"
        "  nibblas quantize Qwen3-8B-BF16.gguf -o Qwen3-8B-Q4_K_M.gguf --format q4_k_m\n"
        "  nibblas quantize models/Qwen3-8B -o out --format nvfp4 --set down_proj=fp8-channel\n",
    .options = "output format bits size set ignore calibrate tokens seed device imatrix rounding "
               "loader force shard-size threads",
    .takes_path = true,
    .check = check_quantize,
    .run = run_quantize,
};

const struct command CONVERT = {
    .name = "convert",
    .summary = "write a quantized checkpoint in another convention, or as bf16",
    .help = "usage: nibblas convert MODEL -o OUT --to TARGET [options]\n\n"
            "Writes the same weights in another convention, with their activation and KV-cache\n"
            "scales. It is exact, and is refused if the target cannot hold them. bf16 "
            "expands.\n\n"
            "  -o, --output OUT   the folder to make or to fill\n"
            "  --to TARGET        gptq, awq, compressed-tensors, modelopt or bf16\n" COMMON_HELP
            "examples:\n"
            "  nibblas convert models/Qwen3-8B-AWQ -o Qwen3-8B-ct --to compressed-tensors\n"
            "  nibblas convert models/gpt-oss-20b -o gpt-oss-20b-bf16 --to bf16\n",
    .options = "output to loader force shard-size threads",
    .takes_path = true,
    .check = check_convert,
    .run = run_convert,
};
