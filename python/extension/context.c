#include "context.h"

#include <nibblas/cuda.h>

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define GPU_CAPSULE "nibblas.gpu"

struct gpu_context {
    nib_context *context;
    int device;
};

// Guarded by the GIL. A thread's context is stale when the generation has moved on.
static nib_context_options settings = {.size = sizeof settings};
static uint64_t generation = 1;

static _Thread_local uint64_t context_generation;
static _Thread_local int allowed_threads, environment_threads; // as the context found them
static _Thread_local const struct gpu_context *gpu;            // during call_on
static _Thread_local PyThreadState *suspended;                 // during a call
static pthread_key_t context_key; // rather than a thread-local, for its destructor

static void destroy_context(void *context) { nib_context_destroy(context); }

bool contexts_start(void) {
    if (pthread_key_create(&context_key, destroy_context) == 0) return true;
    PyErr_NoMemory();
    return false;
}

// A message about a file ends with the system's own words, which choose OSError's subclass.
static int error_number_in(const char *message) {
    static const int KNOWN[] = {ENOENT, EACCES, EPERM, EEXIST, ENOTDIR, EISDIR, ENOSPC, EROFS};
    for (size_t i = 0; i < sizeof KNOWN / sizeof *KNOWN; i++) {
        const char *words = strerror(KNOWN[i]);
        size_t length = strlen(message), tail = strlen(words);
        if (length >= tail && strcmp(message + length - tail, words) == 0) return KNOWN[i];
    }
    return 0;
}

static void raise_os_error(int number, const char *message) {
    PyObject *text = PyUnicode_FromFormat("%s", message);
    PyObject *fields = number ? Py_BuildValue("iN", number, text) : text;
    if (fields) PyErr_SetObject(PyExc_OSError, fields);
    Py_XDECREF(fields);
}

bool succeeded(const nib_context *context, nib_status status) {
    if (status == NIB_OK) return true;
    PyObject *type = status == NIB_OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_ValueError;
    const char *message = nib_last_error(context);
    if (status == NIB_IO_ERROR || status == NIB_EXISTS)
        raise_os_error(status == NIB_EXISTS ? EEXIST : error_number_in(message), message);
    else
        PyErr_Format(type, "%s", message);
    return false;
}

// Leaves the thread's context as it was if the options are refused.
static nib_context *replace_context(const nib_context_options *options) {
    nib_context *old = pthread_getspecific(context_key);
    nib_context *context = NULL;
    nib_status status = nib_context_create(options, &context);
    if (succeeded(context, status)) {
        if (pthread_setspecific(context_key, context) == 0) {
            nib_context_destroy(old);
            context_generation = generation;
            allowed_threads = nib_threads(context);
            const char *text = getenv("OMP_NUM_THREADS");
            environment_threads = text ? (int)strtol(text, NULL, 10) : 0;
            return context;
        }
        PyErr_NoMemory();
    }
    nib_context_destroy(context);
    return NULL;
}

// 0 until torch has been imported.
static long torch_threads(void) {
    static PyObject *module_name, *getter;
    if (!module_name) module_name = PyUnicode_InternFromString("torch._C");
    if (!getter && module_name) {
        PyObject *module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
        if (module) getter = PyObject_GetAttrString(module, "get_num_threads");
    }
    PyObject *count = getter ? PyObject_CallNoArgs(getter) : NULL;
    long threads = count ? PyLong_AsLong(count) : 0;
    Py_XDECREF(count);
    PyErr_Clear(); // another thread may be halfway through the import
    return threads;
}

// OpenMP ends and restarts threads whenever its team changes size, so ours follows torch's.
static void follow_default_threads(nib_context *context) {
    long wanted = torch_threads();
    if (wanted < 1) wanted = environment_threads;
    int threads = wanted < 1 || wanted > allowed_threads ? allowed_threads : (int)wanted;
    if (threads != nib_threads(context)) (void)nib_set_threads(context, threads);
}

nib_context *thread_context(void) {
    nib_context *context = context_generation == generation ? pthread_getspecific(context_key)
                                                            : replace_context(&settings);
    if (context && settings.threads == 0) follow_default_threads(context);
    return context;
}

nib_context *called_context(void) { return gpu ? gpu->context : pthread_getspecific(context_key); }

int called_device(void) { return gpu ? gpu->device : HOST; }

bool begin_call(void) {
    if (!gpu && !thread_context()) return false;
    suspended = PyEval_SaveThread();
    return true;
}

bool end_call(nib_status status) {
    PyEval_RestoreThread(suspended);
    return succeeded(called_context(), status);
}

static PyObject *adopt(nib_context_options options) {
    const nib_context *context = replace_context(&options);
    if (!context) return NULL;
    // The library's own name for the tier outlives the caller's string.
    if (options.isa) options.isa = nib_isa(context);
    settings = options;
    context_generation = ++generation;
    Py_RETURN_NONE;
}

PyObject *set_threads(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_context_options options = settings;
    return PyArg_ParseTuple(arguments, "i", &options.threads) ? adopt(options) : NULL;
}

PyObject *set_isa(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_context_options options = settings;
    return PyArg_ParseTuple(arguments, "z", &options.isa) ? adopt(options) : NULL;
}

static void destroy_gpu_context(PyObject *capsule) {
    struct gpu_context *made = PyCapsule_GetPointer(capsule, GPU_CAPSULE);
    nib_context_destroy(made->context);
    free(made);
}

// The library is never closed, since its contexts and weights call into it.
static bool open_gpu(const char *path, const nib_cuda_options *options, nib_context **context) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    __typeof__(&nib_cuda_context_create) create =
        library ? dlsym(library, "nib_cuda_context_create") : NULL;
    if (create && create(options, context) == NIB_OK) return true;
    PyErr_Format(PyExc_RuntimeError, "%s", create ? nib_last_error(*context) : dlerror());
    return false;
}

PyObject *cuda_context(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_cuda_options options = {.size = sizeof options};
    PyObject *path = NULL, *stream = NULL, *capsule = NULL;
    if (!PyArg_ParseTuple(arguments, "O&iO!", PyUnicode_FSConverter, &path, &options.device,
                          &PyLong_Type, &stream))
        return NULL;
    options.stream = PyLong_AsVoidPtr(stream);
    struct gpu_context *made = calloc(1, sizeof *made);
    if (!made) PyErr_NoMemory();
    if (made && open_gpu(PyBytes_AsString(path), &options, &made->context)) {
        made->device = options.device;
        capsule = PyCapsule_New(made, GPU_CAPSULE, destroy_gpu_context);
    }
    Py_DECREF(path);
    if (made && !capsule) {
        nib_context_destroy(made->context);
        free(made);
    }
    return capsule;
}

PyObject *call_on(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule = NULL, *function = NULL, *passed = NULL;
    if (!PyArg_ParseTuple(arguments, "OOO!", &capsule, &function, &PyTuple_Type, &passed))
        return NULL;
    const struct gpu_context *outer = gpu;
    gpu = PyCapsule_GetPointer(capsule, GPU_CAPSULE);
    PyObject *result = gpu ? PyObject_Call(function, passed, NULL) : NULL;
    gpu = outer;
    return result;
}
