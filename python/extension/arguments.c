#include "arguments.h"

#include "context.h"

#include <stdio.h>
#include <string.h>

// An array as [outer, rows, columns], with all further axes folded into `outer`.
struct layout {
    void *data;
    int64_t outer, rows, columns;
    int64_t outer_bytes, row_bytes, item_bytes; // a stride is 0 where it leads nowhere
    int device;
};

// Takes in one axis, counted from the last, which is 0.
static void add_axis(struct layout *layout, Py_ssize_t depth, int64_t length, int64_t bytes) {
    if (depth == 0) layout->columns = length;
    if (depth == 1) layout->rows = length;
    if (depth >= 2) layout->outer *= length;
    if (depth == 1 && length > 1) layout->row_bytes = bytes;
    if (depth == 2 && length > 1) layout->outer_bytes = bytes;
}

static bool read_buffer(PyObject *array, struct layout *layout) {
    // Without PyBUF_FORMAT, NumPy also lends the dtypes that have no format code, such as bfloat16.
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES) != 0) return false;
    layout->data = buffer.buf;
    layout->item_bytes = buffer.itemsize;
    for (int axis = 0; axis < buffer.ndim; axis++)
        add_axis(layout, buffer.ndim - 1 - axis, buffer.shape[axis], buffer.strides[axis]);
    PyBuffer_Release(&buffer);
    return true;
}

// From TensorArray.layout().
static bool read_tensor(PyObject *array, struct layout *layout) {
    static PyObject *method;
    if (!method) method = PyUnicode_InternFromString("layout");
    if (!method) return false;
    PyObject *fields = PyObject_CallMethodObjArgs(array, method, NULL);
    PyObject *address = NULL, *shape = NULL, *strides = NULL;
    if (fields &&
        PyArg_ParseTuple(fields, "OiLO!O!", &address, &layout->device, &layout->item_bytes,
                         &PyTuple_Type, &shape, &PyTuple_Type, &strides)) {
        layout->data = PyLong_AsVoidPtr(address);
        for (Py_ssize_t axes = PyTuple_Size(shape), axis = 0; axis < axes; axis++)
            add_axis(layout, axes - 1 - axis, PyLong_AsLongLong(PyTuple_GetItem(shape, axis)),
                     PyLong_AsLongLong(PyTuple_GetItem(strides, axis)) * layout->item_bytes);
    }
    Py_XDECREF(fields);
    return !PyErr_Occurred();
}

static bool refuse_device(PyObject *array, int found, int wanted) {
    char names[2][24] = {"cpu", "cpu"};
    if (found != HOST) (void)snprintf(names[0], sizeof names[0], "cuda:%d", found);
    if (wanted != HOST) (void)snprintf(names[1], sizeof names[1], "cuda:%d", wanted);
    PyObject *shape = PyObject_GetAttrString(array, "shape");
    if (shape)
        PyErr_Format(PyExc_ValueError, "an array of shape %R is on %s, but the call runs on %s",
                     shape, names[0], names[1]);
    Py_XDECREF(shape);
    return false;
}

// Every pointer passes through here, so none reaches a device that it does not belong to.
static bool read_layout_on(int device, PyObject *array, struct layout *layout) {
    *layout = (struct layout){.outer = 1, .rows = 1, .columns = 1, .item_bytes = 1, .device = HOST};
    if (array == Py_None) return true;
    if (!(PyObject_CheckBuffer(array) ? read_buffer : read_tensor)(array, layout)) return false;
    return layout->device == device || refuse_device(array, layout->device, device);
}

static bool read_layout(PyObject *array, struct layout *layout) {
    return read_layout_on(called_device(), array, layout);
}

static bool read_data(int device, PyObject *array_or_none, void *pointer) {
    struct layout layout;
    if (!read_layout_on(device, array_or_none, &layout)) return false;
    memcpy(pointer, (const void *)&layout.data, sizeof layout.data);
    return true;
}

int to_data(PyObject *array_or_none, void *pointer) {
    return read_data(called_device(), array_or_none, pointer);
}

int to_host_data(PyObject *array_or_none, void *pointer) {
    return read_data(HOST, array_or_none, pointer);
}

int to_pack_memory(PyObject *bytes_or_none, void *options) {
    struct layout layout;
    if (!read_layout(bytes_or_none, &layout)) return false;
    ((nib_pack_options *)options)->memory = layout.data;
    ((nib_pack_options *)options)->memory_bytes = (size_t)(layout.columns * layout.item_bytes);
    return true;
}

int to_grid(PyObject *array_or_none, void *grid) {
    struct layout layout;
    if (!read_layout(array_or_none, &layout)) return false;
    *(nib_grid *)grid =
        array_or_none == Py_None
            ? (nib_grid){0}
            : (nib_grid){layout.data, layout.rows, layout.columns, layout.item_bytes, layout.outer};
    return true;
}

int to_heads(PyObject *array, void *heads) {
    struct layout layout;
    if (!read_layout(array, &layout)) return false;
    *(nib_heads *)heads =
        (nib_heads){layout.data, layout.outer, layout.rows, layout.columns * layout.item_bytes};
    return true;
}

static bool read_compact_matrix(PyObject *fields, nib_matrix *matrix) {
    *matrix = (nib_matrix){.data = PyLong_AsVoidPtr(PyTuple_GetItem(fields, 0)),
                           .dtype = (nib_dtype)PyLong_AsLong(PyTuple_GetItem(fields, 1)),
                           .rows = PyLong_AsLongLong(PyTuple_GetItem(fields, 2)),
                           .columns = PyLong_AsLongLong(PyTuple_GetItem(fields, 3))};
    return !PyErr_Occurred();
}

int to_matrix(PyObject *fields_or_none, void *matrix) {
    if (fields_or_none == Py_None) return true;
    if (PyTuple_Size(fields_or_none) == 4) return read_compact_matrix(fields_or_none, matrix);
    PyObject *array = NULL;
    int dtype = 0;
    struct layout layout;
    if (!PyArg_ParseTuple(fields_or_none, "Oi", &array, &dtype) || !read_layout(array, &layout))
        return false;
    *(nib_matrix *)matrix = (nib_matrix){.data = layout.data,
                                         .dtype = (nib_dtype)dtype,
                                         .rows = layout.outer * layout.rows,
                                         .columns = layout.columns,
                                         .stride = layout.row_bytes / layout.item_bytes};
    return true;
}

int to_routing(PyObject *ids_and_weights, void *routing) {
    PyObject *ids = NULL;
    float *weights = NULL;
    struct layout layout;
    if (!PyArg_ParseTuple(ids_and_weights, "OO&", &ids, to_data, &weights) ||
        !read_layout(ids, &layout))
        return false;
    *(nib_routing *)routing =
        (nib_routing){layout.data, weights, layout.outer * layout.rows, layout.columns};
    return true;
}

// A view ends with an array, or None, for each plane.
static bool read_planes(PyObject *view, Py_ssize_t first, nib_quantized *quantized) {
    for (int role = 0; role < NIB_PLANE_ROLES; role++) {
        PyObject *array = PyTuple_GetItem(view, first + role);
        struct layout layout;
        if (!array || !read_layout(array, &layout)) return false;
        nib_quantized_set_plane(quantized, (nib_plane_role)role,
                                (nib_plane){layout.data, layout.row_bytes, layout.outer_bytes});
    }
    return true;
}

int to_quantized(PyObject *view, void *quantized) {
    enum { HEAD_FIELDS = 6 };
    nib_quantized *q = quantized;
    PyObject *head = PyTuple_GetSlice(view, 0, HEAD_FIELDS), *groups_of_inputs = NULL;
    struct layout g_idx;
    *q = (nib_quantized){0};
    bool parsed = head && PyArg_ParseTuple(head, "s(LLL)(LL)iOL", &q->format, &q->experts, &q->rows,
                                           &q->columns, &q->row_origin, &q->column_origin,
                                           &q->scale_dtype, &groups_of_inputs, &q->groups);
    Py_XDECREF(head);
    if (!parsed || !read_planes(view, HEAD_FIELDS, q) ||
        !read_layout_on(HOST, groups_of_inputs, &g_idx))
        return false;
    q->g_idx = g_idx.data;
    q->g_idx_stride = g_idx.row_bytes / (int64_t)sizeof *q->g_idx;
    return true;
}

int to_weight(PyObject *capsule, void *weight) {
    const nib_weight *pointer = PyCapsule_GetPointer(capsule, WEIGHT_CAPSULE);
    *(const nib_weight **)weight = pointer;
    return pointer != NULL;
}

int to_part(PyObject *three_ranges, void *part) {
    nib_part *p = part;
    return PyArg_ParseTuple(three_ranges, "(LL)(LL)(LL)", &p->experts.begin, &p->experts.end,
                            &p->rows.begin, &p->rows.end, &p->columns.begin, &p->columns.end);
}

int to_rounding(PyObject *rule, void *rounding) {
    if (rule == Py_None) return true;
    if (PyLong_Check(rule)) {
        int mode = 0;
        return PyArg_Parse(rule, "i", &mode) && CALL(nib_rounding_from_aiter, mode, rounding);
    }
    const char *name = NULL;
    return PyArg_Parse(rule, "s", &name) && CALL(nib_rounding_from_name, name, rounding);
}

// Sets an enum to the place of `name` among `names`, which end with NULL.
static bool choose(const char *what, const char *const names[], PyObject *name, int *choice) {
    for (*choice = 0; names[*choice]; ++*choice)
        if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, names[*choice]) == 0)
            return true;
    char known[128];
    size_t used = 0;
    for (int i = 0; names[i] && used < sizeof known; i++)
        used += (size_t)snprintf(known + used, sizeof known - used, i ? ", %s" : "%s", names[i]);
    PyErr_Format(PyExc_ValueError, "%s is %R, but must be one of: %s", what, name, known);
    return false;
}

int to_precision(PyObject *name, void *precision) {
    static const char *const names[] = {[NIB_ACCURATE] = "accurate", [NIB_FAST] = "fast", NULL};
    return choose("precision", names, name, precision);
}

int to_scoring(PyObject *name, void *scoring) {
    static const char *const names[] = {
        [NIB_SCORING_SOFTMAX] = "softmax", [NIB_SCORING_SIGMOID] = "sigmoid", NULL};
    return choose("scoring", names, name, scoring);
}

int to_activation(PyObject *name, void *activation) {
    static const char *const names[] = {
        [NIB_SILU] = "silu",           [NIB_GELU] = "gelu",
        [NIB_GELU_TANH] = "gelu_tanh", [NIB_CLAMPED_SWIGLU] = "clamped_swiglu",
        [NIB_RELU2] = "relu2",         NULL};
    return choose("activation", names, name, activation);
}

int to_head_order(PyObject *name, void *order) {
    static const char *const names[] = {
        [NIB_TILED] = "tiled", [NIB_INTERLEAVED] = "interleaved", NULL};
    return choose("order", names, name, order);
}
