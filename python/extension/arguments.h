// "O&" converters from what the package passes to what nibblas takes.
//
// The package has already checked dtypes and layouts. A converted pointer is borrowed from its
// array, which the call's argument tuple keeps alive. An array that is not on the called device is
// refused.
#ifndef NIB_PYTHON_ARGUMENTS_H
#define NIB_PYTHON_ARGUMENTS_H

#include <Python.h>

#include <nibblas/conventions.h>
#include <nibblas/layouts.h>

#define WEIGHT_CAPSULE "nibblas.weight"

// How a name that is not valid UTF-8 becomes a str, and comes back.
#define NAME_ERRORS "surrogateescape"

int to_data(PyObject *array_or_none, void *pointer);
int to_host_data(PyObject *array_or_none, void *pointer);
int to_grid(PyObject *array_or_none, void *grid);
int to_heads(PyObject *array, void *heads);
int to_pack_memory(PyObject *bytes_or_none, void *options);
int to_routing(PyObject *ids_and_weights, void *routing);
int to_quantized(PyObject *view, void *quantized);
int to_weight(PyObject *capsule, void *weight);

// From (array, dtype), or (address, dtype, rows, columns), whose memory the caller keeps alive and
// knows to be on the called device. None leaves the matrix as it was.
int to_matrix(PyObject *fields_or_none, void *matrix);

int to_part(PyObject *three_ranges, void *part);

// From a name, AITER's number, or None for the default.
int to_rounding(PyObject *rule, void *rounding);

int to_precision(PyObject *name, void *precision);
int to_scoring(PyObject *name, void *scoring);
int to_activation(PyObject *name, void *activation);
int to_head_order(PyObject *name, void *order);

#endif
