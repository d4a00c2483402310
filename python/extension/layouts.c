// layouts.h.
#include "arguments.h"
#include "context.h"
#include "methods.h"
#include "results.h"

enum { MOST_LINEARS = 2 };

static PyObject *layout_at(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int index = 0;
    if (!PyArg_ParseTuple(arguments, "i", &index)) return NULL;
    return Py_BuildValue("z", nib_layout_at((size_t)index));
}

// ---- One array -------------------------------------------------------------------------------

// An extent is ((experts, rows, columns), entry bytes).
static int to_extent(PyObject *extent, void *grid) {
    nib_grid *g = grid;
    *g = (nib_grid){0};
    return PyArg_ParseTuple(extent, "(LLL)L", &g->experts, &g->rows, &g->columns, &g->entry_bytes);
}

static PyObject *from_extent(const nib_grid *grid) {
    if (!grid->rows) Py_RETURN_NONE;
    return Py_BuildValue("(LLL)L", grid->experts ? grid->experts : 1, grid->rows, grid->columns,
                         grid->entry_bytes);
}

// In this and the next, the flag is true for restoring.
static PyObject *rearranged_shape(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int back = 0;
    const char *layout = NULL;
    nib_grid from, to = {0};
    if (!PyArg_ParseTuple(arguments, "psO&", &back, &layout, to_extent, &from) ||
        !CALL((back ? nib_restored_shape : nib_arranged_shape), layout, &from, &to))
        return NULL;
    return from_extent(&to);
}

static PyObject *rearrange(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int back = 0;
    const char *layout = NULL;
    nib_grid from, to;
    nib_layout_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "psO&O&O&", &back, &layout, to_grid, &from, to_grid, &to,
                          to_data, &options.perm) ||
        !CALL((back ? nib_restore : nib_arrange), layout, &from, &to, &options))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *quantize_arranged(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_matrix weights = {0};
    nib_quantized quantized;
    const char *codes = NULL, *scales = NULL;
    nib_quantize_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "O&O&zzO&O&", to_matrix, &weights, to_quantized, &quantized,
                          &codes, &scales, to_rounding, &options.rounding, to_data,
                          &options.global_scale) ||
        !CALL(nib_quantize_arranged, &weights, &quantized, codes, scales, &options))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *pad(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_grid from, to;
    long long parts = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&L", to_grid, &from, to_grid, &to, &parts) ||
        !CALL(nib_pad, &from, &to, parts))
        return NULL;
    Py_RETURN_NONE;
}

// ---- Marlin: whole layers --------------------------------------------------------------------

struct layer {
    nib_linear plain[MOST_LINEARS];
    nib_marlin_linear marlin[MOST_LINEARS];
    size_t count;
    nib_marlin_options options;
};

static bool read_marlin(PyObject *fields, nib_marlin_linear *m) {
    int interleaved = 0;
    bool ok = PyArg_ParseTuple(fields, "sLLipL(O&O&O&O&O&O&O&)", &m->format, &m->rows, &m->columns,
                               &m->dtype, &interleaved, &m->row_origin, to_grid, &m->codes, to_grid,
                               &m->scales, to_grid, &m->zeros, to_grid, &m->bias, to_grid,
                               &m->global_scale, to_grid, &m->g_idx, to_grid, &m->perm);
    m->interleaved = interleaved;
    return ok;
}

static PyObject *from_marlin(const void *item) {
    const nib_marlin_linear *m = item;
    return Py_BuildValue("(sLLiNL)(NNNNNNN)", m->format, m->rows, m->columns, m->dtype,
                         PyBool_FromLong(m->interleaved), m->row_origin, from_extent(&m->codes),
                         from_extent(&m->scales), from_extent(&m->zeros), from_extent(&m->bias),
                         from_extent(&m->global_scale), from_extent(&m->g_idx),
                         from_extent(&m->perm));
}

static bool read_plain(PyObject *view_and_bias, nib_linear *linear) {
    return PyArg_ParseTuple(view_and_bias, "O&O&", to_quantized, &linear->weight, to_matrix,
                            &linear->bias);
}

static PyObject *from_plain(const void *item) {
    const nib_linear *linear = item;
    const nib_quantized *q = &linear->weight;
    return Py_BuildValue("(s(LLL)(LL)i)LN", q->format, q->experts ? q->experts : 1, q->rows,
                         q->columns, q->row_origin, q->column_origin, q->scale_dtype, q->groups,
                         linear->bias.rows ? PyLong_FromLong(linear->bias.dtype)
                                           : Py_NewRef(Py_None));
}

// Each side is a tuple of linears. With one side empty, the call only finds that side's shapes.
static bool read_layer(PyObject *arguments, struct layer *layer) {
    PyObject *plain = NULL, *marlin = NULL;
    int interleaved = 0;
    *layer = (struct layer){.options.size = sizeof layer->options};
    if (!PyArg_ParseTuple(arguments, "O!O!|ip", &PyTuple_Type, &plain, &PyTuple_Type, &marlin,
                          &layer->options.dtype, &interleaved))
        return false;
    Py_ssize_t plains = PyTuple_Size(plain), marlins = PyTuple_Size(marlin);
    layer->count = (size_t)Py_MIN(Py_MAX(plains, marlins), MOST_LINEARS);
    layer->options.interleaved = interleaved;
    layer->options.memory = plains && marlins ? NIB_MARLIN_FILL : NIB_MARLIN_SHAPES_ONLY;
    for (Py_ssize_t i = 0; i < (Py_ssize_t)layer->count; i++)
        if ((i < plains && !read_plain(PyTuple_GetItem(plain, i), &layer->plain[i])) ||
            (i < marlins && !read_marlin(PyTuple_GetItem(marlin, i), &layer->marlin[i])))
            return false;
    return true;
}

static PyObject *marlin_prepare(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct layer layer;
    if (!read_layer(arguments, &layer) ||
        !CALL(nib_marlin_prepare, layer.plain, layer.count, layer.marlin, &layer.options))
        return NULL;
    return from_each(from_marlin, layer.marlin, layer.count, sizeof *layer.marlin);
}

static PyObject *marlin_import(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct layer layer;
    if (!read_layer(arguments, &layer) ||
        !CALL(nib_marlin_import, layer.marlin, layer.count, layer.plain, &layer.options))
        return NULL;
    return from_each(from_plain, layer.plain, layer.count, sizeof *layer.plain);
}

// ---- Marlin: the separate steps --------------------------------------------------------------

static PyObject *marlin_padded_shape(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_shape shape, padded;
    long long group = 0;
    if (!PyArg_ParseTuple(arguments, "LLL", &shape.rows, &shape.columns, &group) ||
        !CALL(nib_marlin_padded_shape, shape, group, &padded))
        return NULL;
    return Py_BuildValue("LL", padded.rows, padded.columns);
}

static PyObject *marlin_repacked_shape(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_grid codes;
    nib_shape padded;
    int bits = 0;
    if (!PyArg_ParseTuple(arguments, "O&i", to_extent, &codes, &bits) ||
        !CALL(nib_marlin_repacked_shape, &codes, bits, &padded))
        return NULL;
    return Py_BuildValue("LL", padded.rows, padded.columns);
}

static PyObject *marlin_padded_intermediate(PyObject *Py_UNUSED(module), PyObject *arguments) {
    long long intermediate = 0, group = 0;
    int64_t padded = 0;
    if (!PyArg_ParseTuple(arguments, "LL", &intermediate, &group) ||
        !CALL(nib_marlin_padded_intermediate, intermediate, group, &padded))
        return NULL;
    return PyLong_FromLongLong(padded);
}

static PyObject *marlin_supports_dense(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_shape shape;
    long long whole_columns = 0, group = 0;
    int padding = 0;
    if (!PyArg_ParseTuple(arguments, "LLLLp", &shape.rows, &shape.columns, &whole_columns, &group,
                          &padding))
        return NULL;
    return PyBool_FromLong(nib_marlin_supports_dense(shape, whole_columns, group, padding));
}

static PyObject *marlin_supports_moe(PyObject *Py_UNUSED(module), PyObject *arguments) {
    long long hidden = 0, intermediate = 0, group = 0;
    int padding = 0, on_input = 0;
    if (!PyArg_ParseTuple(arguments, "LLLpp", &hidden, &intermediate, &group, &padding, &on_input))
        return NULL;
    return PyBool_FromLong(nib_marlin_supports_moe(hidden, intermediate, group, padding, on_input));
}

// In this and the next, the flag is true for decoding.
static PyObject *marlin_fp8_scales(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int back = 0;
    nib_grid scales;
    nib_dtype dtype = NIB_F32;
    if (!PyArg_ParseTuple(arguments, "pO&i", &back, to_grid, &scales, &dtype) ||
        !CALL((back ? nib_marlin_decode_fp8_scales : nib_marlin_encode_fp8_scales), &scales, dtype))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *marlin_nvfp4_scales(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int back = 0;
    nib_grid scales;
    float *global_scale = NULL;
    nib_dtype dtype = NIB_F32;
    if (!PyArg_ParseTuple(arguments, "pO&O&i", &back, to_grid, &scales, to_data, &global_scale,
                          &dtype) ||
        !CALL((back ? nib_marlin_decode_nvfp4_scales : nib_marlin_encode_nvfp4_scales), &scales,
              global_scale, dtype))
        return NULL;
    Py_RETURN_NONE;
}

PyMethodDef layout_methods[] = {
    METHOD(layout_at),
    METHOD(rearranged_shape),
    METHOD(rearrange),
    METHOD(quantize_arranged),
    METHOD(pad),
    METHOD(marlin_prepare),
    METHOD(marlin_import),
    METHOD(marlin_padded_shape),
    METHOD(marlin_repacked_shape),
    METHOD(marlin_padded_intermediate),
    METHOD(marlin_supports_dense),
    METHOD(marlin_supports_moe),
    METHOD(marlin_fp8_scales),
    METHOD(marlin_nvfp4_scales),
    {0},
};
