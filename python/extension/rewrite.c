// rewrite.h.
#include "arguments.h"
#include "context.h"
#include "methods.h"
#include "results.h"

#include <nibblas/rewrite.h>

// A long call. Python runs in the middle of it and may call nibblas, so it has its own context.
struct job {
    PyObject *progress; // a callable, or None
    nib_context *context;
    PyThreadState *suspended;
    bool raised;
    nib_report *report;
};

static bool show_progress(void *state, int64_t done, int64_t total) {
    struct job *job = state;
    if (job->raised) return false;
    PyEval_RestoreThread(job->suspended);
    if (PyErr_CheckSignals() == 0 && job->progress != Py_None)
        Py_XDECREF(PyObject_CallFunction(job->progress, "LL", done, total));
    job->raised = PyErr_Occurred() != NULL;
    job->suspended = PyEval_SaveThread();
    return !job->raised;
}

static bool begin_job(struct job *job) {
    const nib_context *usual = thread_context();
    if (!usual) return false;
    nib_context_options options = {sizeof options, .threads = nib_threads(usual), nib_isa(usual)};
    nib_status status = nib_context_create(&options, &job->context);
    if (!succeeded(job->context, status)) {
        nib_context_destroy(job->context);
        return false;
    }
    job->suspended = PyEval_SaveThread();
    return true;
}

static PyObject *from_layer(const void *item) {
    const nib_layer_report *layer = item;
    return Py_BuildValue("Ns(LLL)LdN", from_name(layer->name), layer->format, layer->experts,
                         layer->rows, layer->columns, layer->bytes, layer->error,
                         from_name(layer->reason));
}

static PyObject *from_format(const void *item) {
    const nib_format_report *format = item;
    return Py_BuildValue("sLLL", format->format, format->layers, format->weights, format->bytes);
}

static PyObject *from_finding(const void *item) {
    const nib_finding *finding = item;
    return Py_BuildValue("NN", from_name(finding->name), from_name(finding->message));
}

static PyObject *from_planned(const void *item) {
    const nib_planned_layer *layer = item;
    return Py_BuildValue("Ns(LLL)LLi", from_name(layer->name), layer->format, layer->experts,
                         layer->rows, layer->columns, layer->bytes, layer->fused,
                         layer->scale_dtype);
}

static PyObject *from_report(const nib_report *report) {
    return Py_BuildValue(
        "NNNNNLLdNLN", from_name(report->convention),
        from_each(from_layer, report->layers, report->layer_count, sizeof *report->layers),
        from_each(from_format, report->formats, report->format_count, sizeof *report->formats),
        from_each(from_finding, report->problems, report->problem_count, sizeof(nib_finding)),
        from_each(from_finding, report->notes, report->note_count, sizeof(nib_finding)),
        report->bytes, report->original_bytes, report->error,
        PyBool_FromLong(report->error_is_estimate), report->file_bytes,
        from_each(from_planned, report->planned, report->planned_count, sizeof *report->planned));
}

static PyObject *end_job(struct job *job, nib_status status) {
    PyEval_RestoreThread(job->suspended);
    bool ok = !job->raised && succeeded(job->context, status);
    PyObject *result = ok ? from_report(job->report) : NULL;
    nib_report_destroy(job->report);
    nib_context_destroy(job->context);
    return result;
}

static int to_path(PyObject *bytes_or_none, void *path) {
    return bytes_or_none == Py_None || PyArg_Parse(bytes_or_none, "y", path);
}

static PyObject *inspect_checkpoint(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct job job = {0};
    const char *path = NULL;
    nib_inspect_options options = {sizeof options, .progress = show_progress, &job};
    if (!PyArg_ParseTuple(arguments, "yO&O", &path, to_path, &options.against, &job.progress) ||
        !begin_job(&job))
        return NULL;
    return end_job(&job, nib_inspect_checkpoint(job.context, path, &options, &job.report));
}

typedef nib_status rewriter(nib_context *context, const char *input, const char *output,
                            const char *goal, const nib_rewrite_options *options,
                            nib_report **report);

static int to_pattern(PyObject *text, void *pattern) { return PyArg_Parse(text, "s", pattern); }

static int to_rule(PyObject *pair, void *item) {
    nib_format_rule *rule = item;
    return PyArg_ParseTuple(pair, "ss", &rule->pattern, &rule->format);
}

static int to_importance(PyObject *pair, void *item) {
    nib_layer_importance *layer = item;
    return PyArg_ParseTuple(pair, "yO&", &layer->name, to_matrix, &layer->importance);
}

static int to_given(PyObject *pair, void *item) {
    nib_given_layer *layer = item;
    return PyArg_ParseTuple(pair, "yO&", &layer->name, to_quantized, &layer->quantized);
}

// An array for PyMem_Free. It does nothing for no tuple, or once an exception is set.
static void *to_each(int convert(PyObject *, void *), PyObject *tuple, size_t size, size_t *count) {
    if (!tuple || PyErr_Occurred()) return NULL;
    *count = (size_t)PyTuple_Size(tuple);
    char *items = PyMem_Calloc(*count, size);
    if (!items) return PyErr_NoMemory();
    for (size_t i = 0; i < *count; i++)
        if (!convert(PyTuple_GetItem(tuple, (Py_ssize_t)i), items + i * size)) break;
    return items;
}

static PyObject *rewrite(rewriter *function, PyObject *arguments) {
    struct job job = {0};
    const char *input = NULL, *output = NULL, *goal = NULL;
    int force = 0;
    PyObject *ignore = NULL, *formats = NULL, *importance = NULL, *layers = NULL;
    nib_rewrite_options options = {sizeof options, .progress = show_progress, &job};
    if (!PyArg_ParseTuple(arguments, "yO&zpLOzzO!|O&O!dLO!O!", &input, to_path, &output, &goal,
                          &force, &options.shard_bytes, &job.progress, &options.loader,
                          &options.rounding, &PyTuple_Type, &ignore, to_path, &options.imatrix,
                          &PyTuple_Type, &formats, &options.bits, &options.file_bytes,
                          &PyTuple_Type, &importance, &PyTuple_Type, &layers))
        return NULL;
    options.force = force;
    options.ignore =
        (const char **)to_each(to_pattern, ignore, sizeof(char *), &options.ignore_count);
    options.formats = to_each(to_rule, formats, sizeof *options.formats, &options.format_count);
    options.importance =
        to_each(to_importance, importance, sizeof *options.importance, &options.importance_count);
    options.layers = to_each(to_given, layers, sizeof *options.layers, &options.layer_count);
    PyObject *result = NULL;
    if (!PyErr_Occurred() && begin_job(&job))
        result = end_job(&job, function(job.context, input, output, goal, &options, &job.report));
    PyMem_Free((void *)options.ignore);
    PyMem_Free((void *)options.formats);
    PyMem_Free((void *)options.importance);
    PyMem_Free((void *)options.layers);
    return result;
}

static PyObject *plan_checkpoint(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return rewrite(nib_plan_checkpoint, arguments);
}

static PyObject *quantize_checkpoint(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return rewrite(nib_quantize_checkpoint, arguments);
}

static PyObject *convert_checkpoint(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return rewrite(nib_convert_checkpoint, arguments);
}

PyMethodDef rewrite_methods[] = {METHOD(inspect_checkpoint),
                                 METHOD(plan_checkpoint),
                                 METHOD(quantize_checkpoint),
                                 METHOD(convert_checkpoint),
                                 {0}};
