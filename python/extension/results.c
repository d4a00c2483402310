#include "results.h"

#include "arguments.h"
#include "context.h"

#include <string.h>

struct span {
    PyObject base;
    PyObject *owner;
    const void *data;
    Py_ssize_t bytes;
};

static PyTypeObject *span_type;

static int lend_span(PyObject *self, Py_buffer *buffer, int flags) {
    const struct span *span = (const struct span *)self;
    return PyBuffer_FillInfo(buffer, self, (void *)span->data, span->bytes, true, flags);
}

static void destroy_span(PyObject *self) {
    Py_DECREF(((struct span *)self)->owner);
    PyObject_Free(self);
    Py_DECREF(span_type);
}

bool results_start(void) {
    static PyType_Slot slots[] = {{Py_bf_getbuffer, lend_span}, {Py_tp_dealloc, destroy_span}, {0}};
    static PyType_Spec spec = {.name = "nibblas._core.Span",
                               .basicsize = sizeof(struct span),
                               .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                               .slots = slots};
    span_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return span_type != NULL;
}

PyObject *from_bytes(PyObject *owner, const void *data, int64_t bytes) {
    struct span *span = PyObject_New(struct span, span_type);
    if (!span) return NULL;
    span->owner = Py_NewRef(owner);
    span->data = data ? data : "";
    span->bytes = bytes;
    return &span->base;
}

PyObject *from_name(const char *name) {
    if (!name) Py_RETURN_NONE;
    return PyUnicode_DecodeUTF8(name, (Py_ssize_t)strlen(name), NAME_ERRORS);
}

PyObject *from_each(PyObject *convert(const void *), const void *items, size_t count, size_t size) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = convert((const char *)items + i * size);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) != 0) Py_CLEAR(list);
    }
    return list;
}

static PyObject *from_length(const void *length) {
    return PyLong_FromLongLong(*(const int64_t *)length);
}

PyObject *from_shape(const int64_t *shape, size_t rank) {
    return from_each(from_length, shape, rank, sizeof *shape);
}

static PyObject *from_plane(PyObject *owner, nib_plane plane, int64_t experts, int64_t rows,
                            int64_t bytes_in_row) {
    if (!plane.data) Py_RETURN_NONE;
    int64_t row_bytes = plane.row_bytes ? plane.row_bytes : bytes_in_row;
    int64_t expert_bytes = plane.expert_bytes ? plane.expert_bytes : rows * row_bytes;
    int64_t bytes = (experts - 1) * expert_bytes + (rows - 1) * row_bytes + bytes_in_row;
    return Py_BuildValue("NLL", from_bytes(owner, plane.data, bytes), row_bytes, expert_bytes);
}

static PyObject *from_planes(PyObject *owner, const nib_quantized *quantized, int64_t experts,
                             const nib_plane_sizes *sizes) {
    PyObject *list = PyList_New(NIB_PLANE_ROLES);
    for (int role = 0; list && role < NIB_PLANE_ROLES; role++) {
        PyObject *item =
            from_plane(owner, nib_quantized_plane(quantized, (nib_plane_role)role), experts,
                       sizes->planes[role].rows, sizes->planes[role].row_bytes);
        if (!item || PyList_SetItem(list, role, item) != 0) Py_CLEAR(list);
    }
    return list;
}

PyObject *from_quantized(PyObject *owner, const nib_quantized *quantized) {
    const nib_quantized q = *quantized;
    nib_plane_sizes sizes;
    if (!CALL(nib_quantized_sizes, &q, &sizes)) return NULL;
    int64_t experts = q.experts ? q.experts : 1, index_bytes = sizeof *q.g_idx;
    nib_plane g_idx = {(void *)q.g_idx, 0, q.g_idx_stride * index_bytes};
    return Py_BuildValue(
        "(s(LLL)(LL)i)LNNN", q.format, experts, q.rows, q.columns, q.row_origin, q.column_origin,
        q.scale_dtype, q.g_idx ? sizes.scale_columns : 0, PyBool_FromLong(q.g_idx_stride != 0),
        from_plane(owner, g_idx, q.g_idx_stride ? experts : 1, 1, q.columns * index_bytes),
        from_planes(owner, &q, experts, &sizes));
}

static void destroy_weight(PyObject *capsule) {
    nib_weight_destroy(PyCapsule_GetPointer(capsule, WEIGHT_CAPSULE));
}

PyObject *from_weight(nib_weight *weight) {
    PyObject *capsule = PyCapsule_New(weight, WEIGHT_CAPSULE, destroy_weight);
    if (!capsule) nib_weight_destroy(weight);
    return capsule;
}

PyObject *with_new_memory(PyObject *source, size_t bytes, void **memory) {
    PyObject *block = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    if (!block) return NULL;
    *memory = PyByteArray_AsString(block);
    return Py_BuildValue("ON", source, block);
}
