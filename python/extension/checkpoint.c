// checkpoint.h. A layer or a tensor is passed as (the checkpoint's capsule, its name).
#include "arguments.h"
#include "context.h"
#include "methods.h"
#include "results.h"

#include <nibblas/checkpoint.h>

#include <string.h>

#define CHECKPOINT_CAPSULE "nibblas.checkpoint"

static void close_checkpoint(PyObject *capsule) {
    nib_checkpoint_close(PyCapsule_GetPointer(capsule, CHECKPOINT_CAPSULE));
}

static int to_checkpoint(PyObject *capsule, void *checkpoint) {
    const nib_checkpoint *pointer = PyCapsule_GetPointer(capsule, CHECKPOINT_CAPSULE);
    *(const nib_checkpoint **)checkpoint = pointer;
    return pointer != NULL;
}

// What a name means in a checkpoint: a layer, a tensor, both or neither.
struct entry {
    PyObject *capsule;
    const nib_layer *layer;
    const nib_tensor *tensor;
};

static int to_entry(PyObject *capsule_and_name, void *entry) {
    PyObject *capsule = NULL, *name = NULL;
    const nib_checkpoint *checkpoint = NULL;
    if (!PyArg_ParseTuple(capsule_and_name, "OO", &capsule, &name) ||
        !to_checkpoint(capsule, (void *)&checkpoint))
        return false;
    struct entry found = {.capsule = capsule};
    PyObject *bytes = PyUnicode_AsEncodedString(name, "utf-8", NAME_ERRORS);
    char *text = NULL;
    if (bytes && PyBytes_AsStringAndSize(bytes, &text, NULL) == 0) {
        found.layer = nib_checkpoint_layer(checkpoint, text);
        // A mapping holds only what it lists, and so no tied head.
        if (found.layer && strcmp(found.layer->name, text) != 0) found.layer = NULL;
        found.tensor = nib_checkpoint_tensor(checkpoint, text);
    }
    PyErr_Clear(); // what cannot be a name is not in the checkpoint
    Py_XDECREF(bytes);
    *(struct entry *)entry = found;
    return true;
}

static PyObject *checkpoint_open(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path = NULL;
    nib_checkpoint *checkpoint = NULL;
    if (!PyArg_ParseTuple(arguments, "y", &path) || !CALL(nib_checkpoint_open, path, &checkpoint))
        return NULL;
    PyObject *capsule = PyCapsule_New(checkpoint, CHECKPOINT_CAPSULE, close_checkpoint);
    if (!capsule) nib_checkpoint_close(checkpoint);
    return capsule;
}

static PyObject *checkpoint_describe(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_checkpoint *checkpoint = NULL;
    if (!PyArg_ParseTuple(arguments, "O&", to_checkpoint, &checkpoint)) return NULL;
    const nib_config *config = nib_checkpoint_config(checkpoint);
    return Py_BuildValue(
        "ysyyynnN", config->folder, config->convention, config->text, config->quantization,
        config->altered, (Py_ssize_t)nib_checkpoint_layer_count(checkpoint),
        (Py_ssize_t)nib_checkpoint_tensor_count(checkpoint), PyBool_FromLong(config->is_gguf));
}

// None past the last.
static PyObject *metadata_at(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_checkpoint *checkpoint = NULL;
    Py_ssize_t index = 0;
    if (!PyArg_ParseTuple(arguments, "O&n", to_checkpoint, &checkpoint, &index)) return NULL;
    const nib_metadata *entry = nib_checkpoint_metadata_at(checkpoint, (size_t)index);
    if (!entry) Py_RETURN_NONE;
    return Py_BuildValue("NsNN", from_name(entry->key), entry->dtype,
                         PyBool_FromLong(entry->is_array),
                         PyBytes_FromStringAndSize(entry->data, (Py_ssize_t)entry->bytes));
}

// ---- Tensors ---------------------------------------------------------------------------------

static PyObject *tensor_name_at(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_checkpoint *checkpoint = NULL;
    Py_ssize_t index = 0;
    if (!PyArg_ParseTuple(arguments, "O&n", to_checkpoint, &checkpoint, &index)) return NULL;
    const nib_tensor *tensor = nib_checkpoint_tensor_at(checkpoint, (size_t)index);
    return from_name(tensor ? tensor->name : NULL);
}

static PyObject *tensor_describe(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct entry entry;
    if (!PyArg_ParseTuple(arguments, "O&", to_entry, &entry)) return NULL;
    const nib_tensor *tensor = entry.tensor;
    if (!tensor) Py_RETURN_NONE;
    return Py_BuildValue("siNN", tensor->dtype, tensor->bits,
                         from_shape(tensor->shape, tensor->rank),
                         from_bytes(entry.capsule, tensor->data, tensor->bytes));
}

// Whether the name is a layer's or a tensor's.
static PyObject *release(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct entry entry;
    if (!PyArg_ParseTuple(arguments, "O&", to_entry, &entry)) return NULL;
    if (entry.layer) nib_layer_release(entry.layer);
    if (entry.tensor) nib_tensor_release(entry.tensor);
    return PyBool_FromLong(entry.layer || entry.tensor);
}

// ---- Layers ----------------------------------------------------------------------------------

static PyObject *layer_name_at(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const nib_checkpoint *checkpoint = NULL;
    Py_ssize_t index = 0;
    if (!PyArg_ParseTuple(arguments, "O&n", to_checkpoint, &checkpoint, &index)) return NULL;
    const nib_layer *layer = nib_checkpoint_layer_at(checkpoint, (size_t)index);
    return from_name(layer ? layer->name : NULL);
}

static PyObject *from_tensor_name(const void *item) {
    const nib_tensor *tensor = *(const nib_tensor *const *)item;
    return from_name(tensor ? tensor->name : NULL);
}

static PyObject *from_layer_name(const void *item) {
    return from_name((*(const nib_layer *const *)item)->name);
}

static PyObject *layer_describe(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct entry entry;
    if (!PyArg_ParseTuple(arguments, "O&", to_entry, &entry)) return NULL;
    const nib_layer *layer = entry.layer;
    if (!layer) Py_RETURN_NONE;
    size_t members = layer->members ? (size_t)layer->experts : 0, step = sizeof(void *);
    const nib_tensor *tensors[NIB_ROLES + 2] = {[NIB_ROLES] = layer->tables[0], layer->tables[1]};
    for (int role = 0; role < NIB_ROLES; role++) tensors[role] = layer->tensors[role];
    return Py_BuildValue(
        "ss(LLL)iLNNNNiNNNN", layer->format, layer->convention, layer->experts, layer->rows,
        layer->columns, layer->axes, layer->bytes,
        from_each(from_tensor_name, (const void *)tensors, NIB_ROLES + 2, step),
        from_each(from_tensor_name, (const void *)layer->extras, NIB_EXTRAS, step),
        from_each(from_layer_name, (const void *)layer->members, members, step),
        from_name(layer->stack ? layer->stack->name : NULL), layer->role,
        PyBool_FromLong(layer->in_tower), PyBool_FromLong(layer->in_draft),
        from_each(from_layer_name, (const void *)layer->fused, layer->fused_count, step),
        from_name(layer->fault));
}

static PyObject *layer_read(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct entry entry;
    nib_part part;
    size_t bytes = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_entry, &entry, to_part, &part) ||
        !CALL(nib_layer_read_size, entry.layer, &part, &bytes))
        return NULL;
    void *memory = NULL;
    PyObject *owner = with_new_memory(entry.capsule, bytes, &memory), *result = NULL;
    nib_quantized quantized;
    if (owner && CALL(nib_layer_read, entry.layer, &part, memory, bytes, &quantized))
        result = from_quantized(owner, &quantized);
    Py_XDECREF(owner);
    return result;
}

static PyObject *layer_expand(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct entry entry;
    nib_part part;
    nib_matrix weights = {0};
    if (!PyArg_ParseTuple(arguments, "O&O&O&", to_entry, &entry, to_part, &part, to_matrix,
                          &weights) ||
        !CALL(nib_layer_expand, entry.layer, &part, &weights))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *layer_quantize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct entry entry;
    long long first_expert = 0;
    nib_quantized quantized;
    nib_layers_options options = {.size = sizeof options, .usual_rule = true};
    if (!PyArg_ParseTuple(arguments, "O&LO&O&i", to_entry, &entry, &first_expert, to_quantized,
                          &quantized, to_rounding, &options.rounding, &options.axes) ||
        !CALL(nib_layer_quantize, entry.layer, first_expert, &quantized, &options))
        return NULL;
    Py_RETURN_NONE;
}

// From a tuple of (entry, part).
static bool read_layers(PyObject *pairs, const nib_layer **layers, nib_part *parts) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(pairs); i++) {
        struct entry entry;
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "O&O&", to_entry, &entry, to_part,
                              &parts[i]))
            return false;
        layers[i] = entry.layer;
    }
    return true;
}

static PyObject *layers_pack(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *pairs = NULL;
    nib_layers_options options = {.size = sizeof options, .usual_rule = true};
    if (!PyArg_ParseTuple(arguments, "O!zO&i", &PyTuple_Type, &pairs, &options.format, to_rounding,
                          &options.rounding, &options.axes))
        return NULL;
    size_t count = (size_t)PyTuple_Size(pairs);
    const nib_layer **layers = (const nib_layer **)PyMem_Calloc(count, sizeof(void *));
    nib_part *parts = PyMem_Calloc(count, sizeof *parts);
    options.parts = parts;
    nib_weight *weight = NULL;
    if (!layers || !parts) PyErr_NoMemory();
    bool ok = layers && parts && read_layers(pairs, layers, parts) &&
              CALL(nib_layers_pack, layers, count, &options, &weight);
    PyMem_Free((void *)layers);
    PyMem_Free(parts);
    return ok ? from_weight(weight) : NULL;
}

PyMethodDef checkpoint_methods[] = {
    METHOD(checkpoint_open),
    METHOD(checkpoint_describe),
    METHOD(tensor_name_at),
    METHOD(tensor_describe),
    METHOD(release),
    METHOD(layer_name_at),
    METHOD(layer_describe),
    METHOD(layer_read),
    METHOD(layer_expand),
    METHOD(layer_quantize),
    METHOD(layers_pack),
    METHOD(metadata_at),
    {0},
};
