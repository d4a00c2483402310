// The two commands that write a checkpoint.
#include "progress.h"
#include "settings.h"
#include "summary.h"

typedef nib_status rewriter(nib_context *context, const char *input, const char *output,
                            const char *request, const nib_rewrite_options *options,
                            nib_report **report);

static void require(const void *given, const char *what, const struct command *command) {
    if (!given)
        DIE(EXIT_USAGE, "%s needs %s; see nibblas %s --help", command->name, what, command->name);
}

static exit_code run_rewrite(nib_context *context, const struct settings *settings,
                             const char *label, rewriter *rewrite, const char *request) {
    struct progress progress = begin_progress(label);
    nib_rewrite_options options = {
        .size = sizeof options,
        .force = settings->force,
        .shard_bytes = settings->shard_bytes,
        .progress = show_progress,
        .progress_state = &progress,
        .loader = settings->loader,
        .rounding = settings->rounding,
        .ignore = settings->ignore,
        .ignore_count = settings->ignore_count,
        .imatrix = settings->imatrix,
    };
    nib_report *report = NULL;
    double seconds = end_progress(
        &progress, context,
        rewrite(context, settings->path, settings->output, request, &options, &report));
    if (settings->json) {
        json_object *json = new_object();
        add_string(json, "output", settings->output);
        add_number(json, "seconds", seconds);
        write_report(json, report);
        print_json(json);
    } else {
        print_layers(report, false);
        print_formats(report);
        print_findings(report);
        printf("%-11s ", "wrote");
        print_text(stdout, settings->output);
        printf(" in %s\n", in_seconds(seconds).text);
    }
    nib_report_destroy(report);
    return EXIT_OK;
}

static exit_code run_quantize(nib_context *context, const struct settings *settings) {
    require(settings->path, "a MODEL", &QUANTIZE);
    require(settings->output, "-o OUT", &QUANTIZE);
    require(settings->format_count == 1 ? settings->formats : NULL, "one --format", &QUANTIZE);
    return run_rewrite(context, settings, "quantizing", nib_quantize_checkpoint,
                       settings->formats[0]);
}

static exit_code run_convert(nib_context *context, const struct settings *settings) {
    require(settings->path, "a MODEL", &CONVERT);
    require(settings->output, "-o OUT", &CONVERT);
    require(settings->target, "--to", &CONVERT);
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
        "usage: nibblas quantize MODEL -o OUT --format FORMAT [options]\n\n"
        "Quantizes the linear layers and experts of MODEL, and writes a weight-only\n"
        "compressed-tensors checkpoint for transformers, vLLM or nibblas. Embeddings, norms,\n"
        "routers, the output head and vision towers stay as they are. A gpt-oss model in mxfp4\n"
        "gets gpt-oss's own convention instead.\n\n"
        "A float GGUF file becomes a GGUF file for llama.cpp, with the same metadata. FORMAT is\n"
        "then one of llama-quantize's recipes, which also cover the embedding and the head.\n\n"
        "  -o, --output OUT   the folder to make or to fill, or the .gguf file\n"
        "  --format FORMAT    mxfp4, nvfp4, mxfp8, fp8-tensor, fp8-channel, fp8-block, or int4,\n"
        "                     int8, uint4 or uint8 with -channel or a group, as in int4-g128\n"
        "                     for GGUF: q4_k_m, q2_k, q3_k_s, q3_k_m, q3_k_l, iq4_xs, iq4_nl,\n"
        "                     q4_0, q4_1, q4_k_s, q5_0, q5_1, q5_k_s, q5_k_m, q6_k, q8_0, mxfp4,\n"
        "                     mxfp4_moe, f16 or bf16\n"
        "  --rounding RULE    search (the default), which tries several scales for each block;\n"
        "                     default, the format's plain rule; or for the MX formats floor,\n"
        "                     rceil, even or ceil\n"
        "  --imatrix FILE     for GGUF: guide the search by a file from llama-imatrix\n"
        "  --ignore LIST      layers to leave float: parts of names or shell patterns, separated\n"
        "                     by commas, or re: and a regular expression; may be "
        "repeated\n" COMMON_HELP "examples:\n"
        "  nibblas quantize models/Qwen3-8B -o Qwen3-8B-nvfp4 --format nvfp4\n"
        "  nibblas quantize Qwen3-8B-BF16.gguf -o Qwen3-8B-Q4_K_M.gguf --format q4_k_m\n"
        "  nibblas quantize models/Qwen3-8B -o out --format int4-g128 --ignore "
        "layers.0,down_proj\n",
    .options = "output format rounding imatrix ignore loader force shard-size threads",
    .takes_path = true,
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
    .run = run_convert,
};
