// From what nibblas returns to Python objects. Each gives NULL with an exception set if it fails.
#ifndef NIB_PYTHON_RESULTS_H
#define NIB_PYTHON_RESULTS_H

#include <Python.h>

#include <nibblas/nibblas.h>

bool results_start(void);

// None for NULL. A name from a file need not be valid UTF-8.
PyObject *from_name(const char *name);

PyObject *from_shape(const int64_t *shape, size_t rank);

// A read-only buffer that keeps `owner` alive.
PyObject *from_bytes(PyObject *owner, const void *data, int64_t bytes);

// The fields of a View, where each plane is (buffer, row bytes, expert bytes) or None.
PyObject *from_quantized(PyObject *owner, const nib_quantized *quantized);

// An owner of `source` and of new memory.
PyObject *with_new_memory(PyObject *source, size_t bytes, void **memory);

// Takes the weight over, even if it fails.
PyObject *from_weight(nib_weight *weight);

// A list of what `convert` makes of each of `count` structs.
PyObject *from_each(PyObject *convert(const void *), const void *items, size_t count, size_t size);

#endif
