// conventions.h.
#include "arguments.h"
#include "context.h"
#include "methods.h"
#include "results.h"

#include <nibblas/checkpoint.h>

#include <stdio.h>

static PyObject *convention_at(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int index = 0;
    if (!PyArg_ParseTuple(arguments, "i", &index)) return NULL;
    return Py_BuildValue("z", nib_convention_at((size_t)index));
}

static PyObject *suffix_role(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *convention = NULL, *suffix = NULL;
    if (!PyArg_ParseTuple(arguments, "ss", &convention, &suffix)) return NULL;
    return PyLong_FromLong(nib_suffix_role(convention, suffix));
}

// From (suffix, dtype, compact array), or None.
static int to_array(PyObject *fields, void *stored_array) {
    nib_array *array = stored_array;
    PyObject *values = NULL;
    Py_buffer buffer;
    if (fields == Py_None) return true;
    if (!PyArg_ParseTuple(fields, "ssO", &array->suffix, &array->dtype, &values) ||
        PyObject_GetBuffer(values, &buffer, PyBUF_ND) != 0)
        return false;
    array->rank = (size_t)buffer.ndim;
    for (int axis = 0; axis < buffer.ndim && axis < NIB_MAX_RANK; axis++)
        array->shape[axis] = buffer.shape[axis];
    array->bytes = buffer.len;
    array->data = buffer.buf;
    PyBuffer_Release(&buffer);
    if (array->rank <= NIB_MAX_RANK) return true;
    PyErr_Format(PyExc_ValueError, "%s has %zu axes, which is too many", array->suffix,
                 array->rank);
    return false;
}

static int to_stored(PyObject *fields, void *layer) {
    nib_stored *stored = layer;
    const char *format = NULL;
    int act_order = 0, unpacked = 0, zeros_borrow = 0;
    PyObject *arrays = NULL;
    *stored = (nib_stored){0};
    if (!PyArg_ParseTuple(fields, "ss(LLL)ipppO!", &stored->convention, &format, &stored->experts,
                          &stored->rows, &stored->columns, &stored->scale_dtype, &act_order,
                          &unpacked, &zeros_borrow, &PyTuple_Type, &arrays))
        return false;
    (void)snprintf(stored->format, sizeof stored->format, "%s", format);
    stored->act_order = act_order;
    stored->unpacked = unpacked;
    stored->zeros_borrow = zeros_borrow;
    for (Py_ssize_t role = 0; role < PyTuple_Size(arrays) && role < NIB_ROLES; role++)
        if (!to_array(PyTuple_GetItem(arrays, role), &stored->tensors[role])) return false;
    return true;
}

static PyObject *from_array(const void *item) {
    const nib_array *array = item;
    if (!array->dtype) Py_RETURN_NONE;
    return Py_BuildValue("ssN", array->suffix, array->dtype, from_shape(array->shape, array->rank));
}

static PyObject *stored_plan(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_stored stored;
    if (!PyArg_ParseTuple(arguments, "O&", to_stored, &stored) || !CALL(nib_stored_plan, &stored))
        return NULL;
    return Py_BuildValue("siN", stored.format, stored.scale_dtype,
                         from_each(from_array, stored.tensors, NIB_ROLES, sizeof(nib_array)));
}

static PyObject *import_part(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_stored stored;
    nib_part part;
    size_t bytes = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_stored, &stored, to_part, &part) ||
        !CALL(nib_import_size, &stored, &part, &bytes))
        return NULL;
    void *memory = NULL;
    PyObject *owner = with_new_memory(arguments, bytes, &memory), *result = NULL;
    nib_quantized quantized;
    if (owner && CALL(nib_import, &stored, &part, memory, bytes, &quantized))
        result = from_quantized(owner, &quantized);
    Py_XDECREF(owner);
    return result;
}

static PyObject *export_whole(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_quantized quantized;
    nib_stored stored;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_quantized, &quantized, to_stored, &stored) ||
        !CALL(nib_export, &quantized, &stored, 0, 0))
        return NULL;
    Py_RETURN_NONE;
}

PyMethodDef convention_methods[] = {
    METHOD(convention_at), METHOD(suffix_role),  METHOD(stored_plan),
    METHOD(import_part),   METHOD(export_whole), {0},
};
