// nibblas._core: one function for each call of nibblas.h that the package makes.
// _core.pyi gives the signatures.
#include "arguments.h"
#include "context.h"
#include "methods.h"
#include "results.h"

#include <nibblas/checkpoint.h>

static const nib_matrix *if_given(const nib_matrix *matrix) { return matrix->data ? matrix : NULL; }

// ---- Settings and lists ----------------------------------------------------------------------

static PyObject *threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    const nib_context *context = thread_context();
    return context ? PyLong_FromLong(nib_threads(context)) : NULL;
}

static PyObject *isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    const nib_context *context = thread_context();
    return context ? PyUnicode_FromString(nib_isa(context)) : NULL;
}

static PyObject *isa_at(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int index = 0;
    if (!PyArg_ParseTuple(arguments, "i", &index)) return NULL;
    return Py_BuildValue("z", nib_isa_at((size_t)index));
}

static PyObject *format_at(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int index = 0;
    if (!PyArg_ParseTuple(arguments, "i", &index)) return NULL;
    return Py_BuildValue("z", nib_format_at((size_t)index));
}

// ---- Quantized weights -----------------------------------------------------------------------

static PyObject *from_plane_format(const void *item) {
    const nib_plane_format *plane = item;
    return PyLong_FromLong(plane->entry);
}

static PyObject *format_describe(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name = NULL;
    nib_format format;
    if (!PyArg_ParseTuple(arguments, "s", &name) || !CALL(nib_format_describe, name, &format))
        return NULL;
    return Py_BuildValue(
        "iiiLLNN", format.bits, format.scale, format.zero, format.block_rows, format.block_columns,
        PyBool_FromLong(format.has_global_scale),
        from_each(from_plane_format, format.planes, NIB_PLANE_ROLES, sizeof *format.planes));
}

static PyObject *from_plane_extent(const void *item) {
    const nib_plane_extent *plane = item;
    return Py_BuildValue("iLL", plane->entry, plane->rows, plane->row_bytes);
}

static PyObject *quantized_sizes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_quantized quantized;
    nib_plane_sizes sizes;
    if (!PyArg_ParseTuple(arguments, "O&", to_quantized, &quantized) ||
        !CALL(nib_quantized_sizes, &quantized, &sizes))
        return NULL;
    return Py_BuildValue(
        "NL", from_each(from_plane_extent, sizes.planes, NIB_PLANE_ROLES, sizeof *sizes.planes),
        sizes.total_bytes);
}

static PyObject *quantized_check(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_quantized quantized;
    if (!PyArg_ParseTuple(arguments, "O&", to_quantized, &quantized) ||
        !CALL(nib_quantized_check, &quantized))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *from_plane_start(const void *item) {
    const int64_t *start = item;
    return Py_BuildValue("LL", start[0], start[1]);
}

// Gives the row and the byte at which each of the shard's planes begins within the whole's.
static PyObject *shard(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_quantized whole, part;
    nib_range rows, columns;
    if (!PyArg_ParseTuple(arguments, "O&(LL)(LL)", to_quantized, &whole, &rows.begin, &rows.end,
                          &columns.begin, &columns.end) ||
        !CALL(nib_shard, &whole, rows, columns, &part))
        return NULL;
    int64_t starts[NIB_PLANE_ROLES][2] = {0};
    for (int role = 0; role < NIB_PLANE_ROLES; role++) {
        nib_plane to = nib_quantized_plane(&part, (nib_plane_role)role);
        if (!to.data) continue;
        const char *from = nib_quantized_plane(&whole, (nib_plane_role)role).data;
        starts[role][0] = ((const char *)to.data - from) / to.row_bytes;
        starts[role][1] = ((const char *)to.data - from) % to.row_bytes;
    }
    return Py_BuildValue("(LLL)(LL)LN", part.experts, part.rows, part.columns, part.row_origin,
                         part.column_origin, part.groups,
                         from_each(from_plane_start, starts, NIB_PLANE_ROLES, sizeof *starts));
}

static PyObject *quantize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_matrix weights = {0}, importance = {0}, hessian = {0};
    nib_quantized quantized;
    nib_quantize_options options = {.size = sizeof options, .may_fill_on_failure = true};
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&|O&O&", to_matrix, &weights, to_quantized, &quantized,
                          to_rounding, &options.rounding, to_data, &options.global_scale, to_matrix,
                          &importance, to_matrix, &hessian))
        return NULL;
    options.importance = if_given(&importance);
    options.hessian = if_given(&hessian);
    if (!CALL(nib_quantize, &weights, &quantized, &options)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *dequantize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_quantized quantized;
    nib_matrix weights = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&", to_quantized, &quantized, to_matrix, &weights) ||
        !CALL(nib_dequantize, &quantized, &weights))
        return NULL;
    Py_RETURN_NONE;
}

// ---- Packed weights --------------------------------------------------------------------------

// The caller frees the result with PyMem_Free.
static nib_quantized *read_parts(PyObject *views, size_t *count) {
    *count = (size_t)PyTuple_Size(views);
    nib_quantized *parts = PyMem_Calloc(*count, sizeof *parts);
    if (!parts) PyErr_NoMemory();
    for (size_t i = 0; parts && i < *count; i++) {
        if (to_quantized(PyTuple_GetItem(views, (Py_ssize_t)i), &parts[i])) continue;
        PyMem_Free(parts);
        parts = NULL;
    }
    return parts;
}

static PyObject *packed_size(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *views = NULL;
    if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &views)) return NULL;
    size_t count = 0, bytes = 0;
    nib_quantized *parts = read_parts(views, &count);
    bool ok = parts && CALL(nib_packed_size, parts, count, &bytes);
    PyMem_Free(parts);
    return ok ? PyLong_FromSize_t(bytes) : NULL;
}

static PyObject *pack(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *views = NULL;
    nib_pack_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "O!O&", &PyTuple_Type, &views, to_pack_memory, &options))
        return NULL;
    size_t count = 0;
    nib_quantized *parts = read_parts(views, &count);
    nib_weight *weight = NULL;
    bool ok = parts && CALL(nib_pack, parts, count, &options, &weight);
    PyMem_Free(parts);
    return ok ? from_weight(weight) : NULL;
}

// Gives the scales' dtype, the column origin, the groups, and whether experts differ in order.
static PyObject *weight_source(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *weight = NULL;
    long long first_row = 0;
    int32_t *g_idx = NULL;
    nib_quantized source = {0};
    if (!PyArg_ParseTuple(arguments, "O&LO&", to_weight, &weight, &first_row, to_host_data,
                          &g_idx) ||
        !CALL(nib_weight_source, weight, first_row, g_idx, &source))
        return NULL;
    return Py_BuildValue("iLLN", source.scale_dtype, source.column_origin, source.groups,
                         PyBool_FromLong(source.g_idx_stride != 0));
}

static PyObject *weight_read(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *weight = NULL;
    nib_quantized piece;
    long long first_expert = 0, first_row = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&LL", to_weight, &weight, to_quantized, &piece,
                          &first_expert, &first_row) ||
        !CALL(nib_weight_read, weight, &piece, first_expert, first_row))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *weight_describe(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *weight = NULL;
    if (!PyArg_ParseTuple(arguments, "O&", to_weight, &weight)) return NULL;
    nib_weight_info info = nib_weight_describe(weight);
    return Py_BuildValue("ssLLn", info.format, info.isa, info.rows, info.columns,
                         (Py_ssize_t)info.bytes);
}

static PyObject *gather_rows(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *weight = NULL;
    const int32_t *ids = NULL;
    nib_matrix y = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&O&", to_weight, &weight, to_data, &ids, to_matrix, &y) ||
        !CALL(nib_gather_rows, weight, ids, &y))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *dequantize_rows(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_quantized quantized;
    const int32_t *ids = NULL;
    nib_matrix y = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&O&", to_quantized, &quantized, to_data, &ids, to_matrix,
                          &y) ||
        !CALL(nib_dequantize_rows, &quantized, ids, &y))
        return NULL;
    Py_RETURN_NONE;
}

// ---- Products --------------------------------------------------------------------------------

// Dense without a routing, else by experts.
static PyObject *matmul(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *weight = NULL;
    nib_matrix x = {0}, y = {0}, bias = {0};
    nib_routing routing = {0};
    nib_matmul_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&|O&", to_weight, &weight, to_matrix, &x, to_matrix,
                          &y, to_matrix, &bias, to_precision, &options.precision, to_routing,
                          &routing))
        return NULL;
    options.bias = if_given(&bias);
    bool ok = routing.ids ? CALL(nib_matmul_experts, weight, &x, &routing, &y, &options)
                          : CALL(nib_matmul, weight, &x, &y, &options);
    if (!ok) return NULL;
    Py_RETURN_NONE;
}

static PyObject *matmul_backward(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *weight = NULL;
    long long expert = 0;
    nib_matrix x = {0}, y = {0};
    nib_precision precision = NIB_ACCURATE;
    if (!PyArg_ParseTuple(arguments, "O&LO&O&O&", to_weight, &weight, &expert, to_matrix, &x,
                          to_matrix, &y, to_precision, &precision) ||
        !CALL(nib_matmul_backward, weight, expert, &x, &y, precision))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *route(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_matrix logits = {0};
    nib_routing routing;
    nib_route_options options = {.size = sizeof options};
    int renormalize = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&O&pO&LLf", to_matrix, &logits, to_routing, &routing,
                          to_scoring, &options.scoring, &renormalize, to_data,
                          &options.correction_bias, &options.groups, &options.top_groups,
                          &options.scaling_factor))
        return NULL;
    options.unnormalized = !renormalize;
    if (!CALL(nib_route, &logits, &routing, &options)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *moe(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *gate_up = NULL, *down = NULL;
    nib_matrix x = {0}, y = {0}, gate_up_bias = {0}, down_bias = {0};
    nib_routing routing;
    nib_moe_options options = {.size = sizeof options};
    int interleaved = 0, weight_on_input = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&O&O&O&ppO&O&O&L", to_weight, &gate_up, to_weight,
                          &down, to_matrix, &x, to_routing, &routing, to_matrix, &y, to_precision,
                          &options.precision, to_activation, &options.activation, to_host_data,
                          &options.swiglu, &interleaved, &weight_on_input, to_matrix, &gate_up_bias,
                          to_matrix, &down_bias, to_data, &options.expert_map,
                          &options.global_experts))
        return NULL;
    options.interleaved = interleaved;
    options.weight_on_input = weight_on_input;
    options.gate_up_bias = if_given(&gate_up_bias);
    options.down_bias = if_given(&down_bias);
    if (!CALL(nib_moe, gate_up, down, &x, &routing, &y, &options)) return NULL;
    Py_RETURN_NONE;
}

static int to_gate(PyObject *capsule_or_none, void *weight) {
    return capsule_or_none == Py_None || to_weight(capsule_or_none, weight);
}

static PyObject *mlp(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *gate = NULL, *up = NULL, *down = NULL;
    nib_matrix x = {0}, y = {0}, biases[3] = {0};
    nib_mlp_options options = {.size = sizeof options};
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&O&O&O&O&O&O&", to_gate, &gate, to_weight, &up,
                          to_weight, &down, to_matrix, &x, to_matrix, &y, to_precision,
                          &options.precision, to_activation, &options.activation, to_host_data,
                          &options.swiglu, to_matrix, &biases[0], to_matrix, &biases[1], to_matrix,
                          &biases[2]))
        return NULL;
    options.gate_bias = if_given(&biases[0]);
    options.up_bias = if_given(&biases[1]);
    options.down_bias = if_given(&biases[2]);
    if (!CALL(nib_mlp, gate, up, down, &x, NULL, &y, &options)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *repeat_heads(PyObject *Py_UNUSED(module), PyObject *arguments) {
    nib_heads x, y;
    nib_head_order order = NIB_TILED;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", to_heads, &x, to_heads, &y, to_head_order, &order) ||
        !CALL(nib_repeat_heads, &x, &y, order))
        return NULL;
    Py_RETURN_NONE;
}

// ---- Scratch sizes ---------------------------------------------------------------------------

static PyObject *matmul_scratch_size(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *weight = NULL;
    long long rows = 0;
    size_t bytes = 0;
    if (!PyArg_ParseTuple(arguments, "O&L", to_weight, &weight, &rows) ||
        !CALL(nib_matmul_scratch_size, weight, rows, &bytes))
        return NULL;
    return PyLong_FromSize_t(bytes);
}

static PyObject *matmul_experts_scratch_size(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *weight = NULL;
    long long tokens = 0, top_k = 0;
    size_t bytes = 0;
    if (!PyArg_ParseTuple(arguments, "O&LL", to_weight, &weight, &tokens, &top_k) ||
        !CALL(nib_matmul_experts_scratch_size, weight, tokens, top_k, &bytes))
        return NULL;
    return PyLong_FromSize_t(bytes);
}

static PyObject *moe_scratch_size(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *gate_up = NULL, *down = NULL;
    long long tokens = 0, top_k = 0;
    size_t bytes = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&LL", to_weight, &gate_up, to_weight, &down, &tokens,
                          &top_k) ||
        !CALL(nib_moe_scratch_size, gate_up, down, tokens, top_k, &bytes))
        return NULL;
    return PyLong_FromSize_t(bytes);
}

static PyObject *mlp_scratch_size(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_weight *gate = NULL, *up = NULL, *down = NULL;
    long long tokens = 0;
    size_t bytes = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&O&L", to_gate, &gate, to_weight, &up, to_weight, &down,
                          &tokens) ||
        !CALL(nib_mlp_scratch_size, gate, up, down, tokens, 0, &bytes))
        return NULL;
    return PyLong_FromSize_t(bytes);
}

static PyObject *reserve_scratch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(arguments, "n", &bytes) || !CALL(nib_reserve_scratch, (size_t)bytes))
        return NULL;
    Py_RETURN_NONE;
}

// ---- The module ------------------------------------------------------------------------------

static PyMethodDef methods[] = {
    METHOD(set_threads),
    METHOD(threads),
    METHOD(set_isa),
    METHOD(cuda_context),
    METHOD(call_on),
    METHOD(reserve_scratch),
    METHOD(isa),
    METHOD(isa_at),
    METHOD(format_at),
    METHOD(format_describe),
    METHOD(quantized_sizes),
    METHOD(quantized_check),
    METHOD(shard),
    METHOD(quantize),
    METHOD(dequantize),
    METHOD(dequantize_rows),
    METHOD(gather_rows),
    METHOD(packed_size),
    METHOD(pack),
    METHOD(weight_source),
    METHOD(weight_read),
    METHOD(weight_describe),
    METHOD(matmul),
    METHOD(matmul_backward),
    METHOD(route),
    METHOD(moe),
    METHOD(mlp),
    METHOD(mlp_scratch_size),
    METHOD(repeat_heads),
    METHOD(matmul_scratch_size),
    METHOD(matmul_experts_scratch_size),
    METHOD(moe_scratch_size),
    {0},
};

#define CONSTANT(name) {#name, NIB_##name}

static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(F32),         CONSTANT(F16),        CONSTANT(BF16),        CONSTANT(ENTRY_UNSIGNED),
    CONSTANT(ENTRY_E2M1),  CONSTANT(ENTRY_E4M3), CONSTANT(ENTRY_E8M0),  CONSTANT(ENTRY_F32),
    CONSTANT(ENTRY_F16),   CONSTANT(ENTRY_BF16), CONSTANT(ENTRY_FLOAT), CONSTANT(ENTRY_SIGNED),
    CONSTANT(ENTRY_IQ4),   CONSTANT(SCALE_NONE), CONSTANT(SCALE_E8M0),  CONSTANT(SCALE_E4M3),
    CONSTANT(SCALE_FLOAT), CONSTANT(ZERO_POINT), CONSTANT(ZERO_OFFSET), CONSTANT(BIAS),
    CONSTANT(CODES),       CONSTANT(ROLES),      CONSTANT(ENTRY_NF4),   CONSTANT(ENTRY_BNB_FP4),
};

PyMODINIT_FUNC PyInit__core(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "nibblas._core", .m_size = -1,
                                     .m_methods = methods};
    PyObject *module = contexts_start() && results_start() ? PyModule_Create(&definition) : NULL;
    bool ok = module && PyModule_AddStringConstant(module, "VERSION", nib_version()) == 0;
    for (size_t i = 0; ok && i < sizeof constants / sizeof *constants; i++)
        ok = PyModule_AddIntConstant(module, constants[i].name, constants[i].value) == 0;
    PyMethodDef *others[] = {rewrite_methods, convention_methods, checkpoint_methods,
                             decoder_methods, layout_methods};
    for (size_t i = 0; ok && i < sizeof others / sizeof *others; i++)
        ok = PyModule_AddFunctions(module, others[i]) == 0;
    if (!ok) Py_CLEAR(module);
    return module;
}
