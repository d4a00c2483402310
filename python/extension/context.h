// Gives each thread its own nib_context, and keeps them all in step with the process's settings.
#ifndef NIB_PYTHON_CONTEXT_H
#define NIB_PYTHON_CONTEXT_H

#include <Python.h>

#include <nibblas/nibblas.h>

// Like every function here that can fail, these return false or NULL with an exception set.
bool contexts_start(void);
nib_context *thread_context(void);

// The device that the current call runs on: a GPU's number, or HOST.
enum { HOST = -1 };
int called_device(void);

bool succeeded(const nib_context *context, nib_status status);

// Calls function(the called context, ...) without the GIL, and evaluates to whether it succeeded.
#define CALL(function, ...) (begin_call() && end_call(function(called_context(), __VA_ARGS__)))

bool begin_call(void);
nib_context *called_context(void);
bool end_call(nib_status status);

PyObject *set_threads(PyObject *module, PyObject *arguments);
PyObject *set_isa(PyObject *module, PyObject *arguments);
PyObject *cuda_context(PyObject *module, PyObject *arguments);

// Calls one of the module's functions with a GPU's context in place of the thread's own.
PyObject *call_on(PyObject *module, PyObject *arguments);

#endif
