#include "python.h"
#include "settings.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

// Python has its options and its help.
static const struct command EVAL = {
    "eval", .summary = "measure how far quantized models' predictions are from the original's"};

static const struct command *const COMMANDS[] = {&INFO,    &INSPECT, &QUANTIZE, &EVAL,
                                                 &CONVERT, &CHECK,   &BENCH};

static void print_overview(FILE *stream) {
    (void)fputs("nibblas multiplies by quantized LLM weights while they stay packed.\n\n"
                "usage: nibblas COMMAND [options]\n\n",
                stream);
    for (size_t i = 0; i < COUNT(COMMANDS); i++)
        (void)fprintf(stream, "  %-9s %s\n", COMMANDS[i]->name, COMMANDS[i]->summary);
    (void)fputs("\nEvery command takes --help and --json. nibblas --version prints the version.\n\n"
                "examples:\n"
                "  nibblas quantize models/SmolLM2-135M -o SmolLM2-nvfp4 --format nvfp4\n"
                "  nibblas inspect SmolLM2-nvfp4 --against models/SmolLM2-135M\n"
                "  nibblas bench models/SmolLM2-135M --format mxfp4\n\n"
                "exit status: 0 success, 1 a wrong result or a problem found, 2 bad arguments or a "
                "refusal,\n"
                "             3 a bad or unreadable file, or too little memory\n",
                stream);
}

static exit_code run_command(const struct command *command, int count, char **arguments) {
    struct settings settings;
    if (!parse_settings(command, count, arguments, &settings)) {
        printf("%s", command->help);
        release_settings(&settings);
        return EXIT_OK;
    }
    if (command->check) command->check(&settings);
    char *path = find_model(settings.path), *against = find_model(settings.against);
    settings.path = path;
    settings.against = against;
    nib_context *context = create_context(settings.isa, settings.threads);
    exit_code code = command->run(context, &settings);
    nib_context_destroy(context);
    release_settings(&settings);
    free(path);
    free(against);
    return code;
}

static exit_code dispatch(int count, char **arguments) {
    if (count < 1) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    const char *name = arguments[0];
    bool asks_help = count == 2 && strcmp(name, "help") == 0;
    for (size_t i = 0; i < COUNT(COMMANDS); i++) {
        if (strcmp(arguments[asks_help], COMMANDS[i]->name) != 0) continue;
        if (COMMANDS[i] == &EVAL)
            evaluate_in_python(asks_help ? (char *[]){"--help", NULL} : arguments + 1);
        if (!asks_help) return run_command(COMMANDS[i], count, arguments);
        printf("%s", COMMANDS[i]->help);
        return EXIT_OK;
    }

    if (strcmp(name, "--version") == 0)
        printf("nibblas %s\n", nib_version());
    else if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0)
        print_overview(stdout);
    else
        DIE(EXIT_USAGE, "unknown command \"%s\"; see nibblas --help", name);
    return EXIT_OK;
}

int main(int count, char **arguments) {
    (void)setlocale(LC_CTYPE, "C.UTF-8"); // names in checkpoints are UTF-8, and so is JSON
    exit_code code = dispatch(count - 1, arguments + 1);
    if (fflush(stdout) != 0 || ferror(stdout)) DIE(EXIT_TROUBLE, "cannot write the output");
    return (int)code;
}
