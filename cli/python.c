#include "python.h"

#include "matrix.h"
#include "output.h"

#include <errno.h>
#include <json_tokener.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define INSTALL(extra)                                                                             \
    "needs the Python package. In nibblas's source folder, run: pip install " extra

// Its first argument is what to say without the package. With -c, Python would look for modules in
// the current folder first, where a downloaded model may have put some.
static const char START[] = "import sys\n"
                            "sys.path[:] = filter(None, sys.path)\n"
                            "try:\n"
                            "    from nibblas._bridge import main\n"
                            "except ImportError:\n"
                            "    sys.stderr.write('nibblas: ' + sys.argv[1] + '\\n')\n"
                            "    sys.exit(2)\n"
                            "sys.exit(main(*sys.argv[2:]))\n";

static _Noreturn void become_python(const char *lack, const char *call, char *const *words) {
    const char *python = getenv("NIBBLAS_PYTHON");
    const char *first[] = {python && *python ? python : "python3", "-c", START, lack, call};
    size_t count = 0;
    while (words[count]) count++;
    char **all = (char **)allocate(1, (int64_t)(COUNT(first) + count + 1), sizeof *all);
    memcpy((void *)all, (const void *)first, sizeof first);
    memcpy((void *)(all + COUNT(first)), (const void *)words, (count + 1) * sizeof *all);
    execvp(all[0], all); // NOLINT(clang-analyzer-optin.taint.GenericTaint): the user names it
    DIE(EXIT_USAGE, "%s (cannot run %s: %s)", lack, all[0], strerror(errno));
}

void evaluate_in_python(char *const *words) {
    become_python("eval " INSTALL("'.[transformers]'"), "eval", words);
}

// ---- Calls that answer -----------------------------------------------------------------------

static json_object *member(json_object *object, const char *key) {
    return json_object_object_get(object, key);
}

// Gives the last answer, or NULL.
static json_object *read_answers(int file, struct progress *progress) {
    FILE *answers = fdopen(file, "r");
    json_object *answer = NULL;
    char *line = NULL;
    for (size_t room = 0; answers && getline(&line, &room, answers) > 0;) {
        json_object_put(answer);
        answer = json_tokener_parse(line);
        if (member(answer, "total"))
            show_progress(progress, json_object_get_int64(member(answer, "done")),
                          json_object_get_int64(member(answer, "total")));
    }
    free(line);
    if (answers) (void)fclose(answers);
    return answer;
}

// Gives an answer that has a result, and puts the arguments.
static json_object *ask(const char *lack, const char *call, json_object *arguments,
                        struct progress *progress) {
    int ends[2], ending = 0;
    pid_t child = pipe(ends) == 0 ? fork() : -1;
    if (child < 0) DIE(EXIT_TROUBLE, "cannot start Python: %s", strerror(errno));
    if (child == 0) {
        dup2(ends[1], STDOUT_FILENO);
        close(ends[0]);
        close(ends[1]);
        become_python(lack, call, (char *[]){(char *)json_text(arguments), NULL});
    }
    pass_signals_to(child);
    json_object_put(arguments);
    close(ends[1]);
    json_object *answer = read_answers(ends[0], progress);
    pass_signals_to(0);
    waitpid(child, &ending, 0);
    if (member(answer, "result")) return answer;

    erase_progress(progress);
    json_object *error = member(answer, "error");
    if (error) complain("%s", json_object_get_string(error));
    obey_signal();
    if (error) quit((exit_code)json_object_get_int(member(answer, "status")));
    if (WIFSIGNALED(ending)) DIE(EXIT_TROUBLE, "Python was ended: %s", strsignal(WTERMSIG(ending)));
    quit(WEXITSTATUS(ending) == EXIT_USAGE ? EXIT_USAGE : EXIT_TROUBLE); // it has said why
}

// Python has the last word, but is not started for what is surely a path.
static bool may_be_hub_id(char *model) {
    char *slash = strchr(model, '/');
    if (!slash || strchr("./~", *model)) return false;
    *slash = '\0';
    bool is_here = access(model, F_OK) == 0;
    *slash = '/';
    return !is_here;
}

static char *copy_of(const char *text) {
    size_t bytes = strlen(text) + 1;
    return memcpy(allocate(1, (int64_t)bytes, 1), text, bytes);
}

char *find_model(const char *model) {
    char *path = model ? copy_of(model) : NULL;
    if (!path || !may_be_hub_id(path)) return path;
    free(path);
    json_object *arguments = new_object();
    add_string(arguments, "model", model);
    json_object *answer = ask("the model is no file or folder here, and to download it from the "
                              "hub " INSTALL(". huggingface_hub"),
                              "find_model", arguments, &(struct progress){0});
    path = copy_of(json_object_get_string(member(answer, "result")));
    json_object_put(answer);
    return path;
}

// ---- Reports ---------------------------------------------------------------------------------

// Python's named tuples arrive as arrays.
static const char *text_at(json_object *array, size_t index) {
    return json_object_get_string(json_object_array_get_idx(array, index));
}

static int64_t integer_at(json_object *array, size_t index) {
    return json_object_get_int64(json_object_array_get_idx(array, index));
}

static double error_of(json_object *value) { return value ? json_object_get_double(value) : NAN; }

static void read_layer(json_object *from, void *to) {
    json_object *shape = json_object_array_get_idx(from, 2);
    size_t last = json_object_array_length(shape) - 1;
    *(nib_layer_report *)to = (nib_layer_report){
        text_at(from, 0),
        text_at(from, 1),
        .experts = last == 2 ? integer_at(shape, 0) : 0,
        .rows = integer_at(shape, last - 1),
        .columns = integer_at(shape, last),
        .bytes = integer_at(from, 3),
        .error = error_of(json_object_array_get_idx(from, 4)),
        .reason = text_at(from, 5),
    };
}

static void read_format(json_object *from, void *to) {
    *(nib_format_report *)to = (nib_format_report){text_at(from, 0), integer_at(from, 1),
                                                   integer_at(from, 2), integer_at(from, 3)};
}

static void read_finding(json_object *from, void *to) {
    *(nib_finding *)to = (nib_finding){text_at(from, 0), text_at(from, 1)};
}

static void *read_each(void read_one(json_object *, void *), json_object *array, size_t size,
                       size_t *count) {
    *count = json_object_array_length(array);
    char *items = allocate(1, (int64_t)*count, size);
    for (size_t i = 0; i < *count; i++)
        read_one(json_object_array_get_idx(array, i), items + i * size);
    return items;
}

struct calibrated calibrate_in_python(json_object *arguments, struct progress *progress) {
    json_object *answer = ask("--calibrate " INSTALL("'.[transformers]'"), "quantize_checkpoint",
                              arguments, progress);
    json_object *from = member(answer, "result");
    nib_report report = {
        json_object_get_string(member(from, "convention")),
        .bytes = json_object_get_int64(member(from, "nbytes")),
        .original_bytes = json_object_get_int64(member(from, "original_nbytes")),
        .error = error_of(member(from, "error")),
        .error_is_estimate = json_object_get_boolean(member(from, "error_is_estimate")),
        .file_bytes = json_object_get_int64(member(from, "file_nbytes")),
    };
    report.layers =
        read_each(read_layer, member(from, "layers"), sizeof *report.layers, &report.layer_count);
    report.formats = read_each(read_format, member(from, "formats"), sizeof *report.formats,
                               &report.format_count);
    report.notes =
        read_each(read_finding, member(from, "notes"), sizeof *report.notes, &report.note_count);
    return (struct calibrated){report, answer};
}

void release_calibrated(struct calibrated *calibrated) {
    free((void *)calibrated->report.layers);
    free((void *)calibrated->report.formats);
    free((void *)calibrated->report.notes);
    json_object_put(calibrated->answer);
}
