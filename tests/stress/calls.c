#include "calls.h"

#include <nibblas/layouts.h>
#include <nibblas/rewrite.h>

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        nib_status tried = (call);                                                                 \
        if (tried != NIB_OK) return tried;                                                         \
    } while (0)

struct caller new_caller(const struct scene *scene) {
    struct caller caller = {.scene = scene, .workload = with_own_outputs(&scene->workload)};
    caller.room_bytes = 16 * matrix_bytes(&scene->floats) + (16 << 20);
    caller.room = new_sparse_buffer(caller.room_bytes);
    new_folder(caller.folder);
    (void)snprintf(caller.output, sizeof caller.output, "%s/output", caller.folder);
    return caller;
}

// Zeros, until the call ends. All that is taken counts as the call's result.
static void *take(struct caller *caller, int64_t bytes) {
    uint8_t *taken = caller->room + caller->room_used;
    caller->room_used += (bytes + 63) / 64 * 64;
    if (caller->room_used > caller->room_bytes) abort();
    return memset(taken, 0, caller->room + caller->room_used - taken);
}

static nib_matrix take_floats(struct caller *caller, int64_t rows, int64_t columns) {
    return (nib_matrix){take(caller, rows * columns * 2), NIB_BF16, rows, columns};
}

static void note(struct caller *caller, const void *data, int64_t bytes) {
    caller->bits = digest(caller->bits, data, bytes);
}

static void note_text(struct caller *caller, const char *text) {
    if (text) note(caller, text, (int64_t)strlen(text) + 1);
}

static int64_t at_least_one(int64_t experts) { return experts ? experts : 1; }

static nib_status note_values(struct caller *caller, const nib_quantized *weight) {
    nib_matrix values =
        take_floats(caller, at_least_one(weight->experts) * weight->rows, weight->columns);
    return nib_dequantize(caller->context, weight, &values);
}

// Sees a weight through a product, and destroys it. `status` is that of making it.
static nib_status use_weight(struct caller *caller, nib_status status, nib_weight *weight) {
    if (status == NIB_OK) {
        nib_weight_info info = nib_weight_describe(weight);
        nib_matrix x = {caller->scene->floats.data, NIB_BF16, 1, info.columns};
        nib_matrix y = take_floats(caller, 2, info.rows);
        nib_routing routing = {(int32_t[]){0, (int32_t)info.experts - 1}, NULL, 1, 2};
        status = nib_matmul_experts(caller->context, weight, &x, &routing, &y, NULL);
    }
    nib_weight_destroy(weight);
    return status;
}

// ---- nibblas.h -------------------------------------------------------------------------------

static nib_status step(struct caller *caller, const struct call *call) {
    TRY(run_step(caller->context, &caller->workload, call->variety));
    caller->bits = take_output(caller->bits, &caller->workload, call->variety);
    return NIB_OK;
}

static nib_status fast_product(struct caller *caller, const struct call *call) {
    nib_precision *precision = &caller->workload.products[call->variety].precision;
    *precision = NIB_FAST;
    nib_status status = step(caller, call);
    *precision = NIB_ACCURATE;
    return status;
}

static nib_status shared_products(struct caller *caller, const struct call *call) {
    const struct product *dense = &caller->workload.products[MATMUL];
    nib_projection projections[5];
    for (size_t i = 0; i < COUNT(projections); i++)
        projections[i] = (nib_projection){dense->layers->weight, NULL,
                                          take_floats(caller, dense->y.rows, dense->y.columns)};
    return nib_matmul_shared(caller->context, projections, COUNT(projections), &dense->x, NIB_FAST);
}

static nib_status mlp(struct caller *caller, const struct call *call) {
    const struct product *moe = &caller->workload.products[MOE];
    nib_matrix y = take_floats(caller, moe->y.rows, moe->y.columns);
    return nib_mlp(caller->context, NULL, moe->layers[0].weight, moe->layers[1].weight, &moe->x,
                   &moe->routing, &y, NULL);
}

static nib_status attention(struct caller *caller, const struct call *call) {
    const nib_matrix *floats = &caller->scene->floats;
    nib_head_vectors x = {floats->data, floats->dtype, floats->rows / 4, 2, 32}, y = x;
    y.data = take(caller, y.tokens * y.heads * y.size * dtype_bytes(y.dtype));
    return nib_attention(caller->context, &x, &x, &x, &y, NULL);
}

// These formats take a pass of their own to find the largest weight.
static nib_status search(struct caller *caller, const struct call *call) {
    const nib_matrix *floats = &caller->scene->floats;
    nib_quantized planes = {call->variety ? "fp8-tensor" : "nvfp4", floats->rows, floats->columns};
    nib_quantize_options options = {sizeof options, NIB_ROUNDING_SEARCH};
    TRY(nib_quantized_allocate(caller->context, &planes));
    nib_status status = nib_quantize(caller->context, floats, &planes, &options);
    if (status == NIB_OK) status = note_values(caller, &planes);
    nib_quantized_release(caller->context, &planes);
    return status;
}

static nib_status fill_weight(struct caller *caller, const struct call *call) {
    const nib_quantized *stack = &caller->scene->stack;
    nib_weight *weight = NULL;
    nib_status status = nib_weight_create(caller->context, stack, 1, NULL, &weight);
    for (int64_t expert = 0; expert < stack->experts && status == NIB_OK; expert++) {
        nib_quantized piece = expert_of(*stack, expert);
        status = nib_weight_fill(caller->context, weight, &piece, expert, 0);
    }
    return use_weight(caller, status, weight);
}

static nib_status repeat_heads(struct caller *caller, const struct call *call) {
    const nib_matrix *floats = &caller->scene->floats;
    nib_heads x = {floats->data, floats->rows, 2, floats->columns};
    nib_heads y = {take(caller, 2 * matrix_bytes(floats)), x.tokens, 4, x.head_bytes};
    return nib_repeat_heads(caller->context, &x, &y, NIB_INTERLEAVED);
}

// ---- layouts.h -------------------------------------------------------------------------------

static void *take_grid(struct caller *caller, const nib_grid *grid) {
    return take(caller, grid->rows * grid->columns * grid->entry_bytes);
}

static nib_status arrange(struct caller *caller, const struct call *call) {
    static const struct {
        const char *name;
        int64_t entry_bytes, row_divisor;
    } LAYOUTS[] = {{"aiter-scales", 1, 1}, {"marlin-group-scales", 2, 1}, {"marlin-4bit", 4, 8}};
    const struct scene *scene = caller->scene;
    const char *layout = LAYOUTS[call->variety].name;
    nib_grid plain = {scene->floats.data, scene->floats.rows / LAYOUTS[call->variety].row_divisor,
                      scene->floats.columns, LAYOUTS[call->variety].entry_bytes};
    nib_layout_options options = {sizeof options, plain.entry_bytes == 4 ? scene->perm : NULL};
    nib_grid arranged = {0};
    TRY(nib_arranged_shape(caller->context, layout, &plain, &arranged));
    arranged.data = take_grid(caller, &arranged);
    TRY(nib_arrange(caller->context, layout, &plain, &arranged, &options));
    plain.data = take_grid(caller, &plain);
    return nib_restore(caller->context, layout, &arranged, &plain, &options);
}

// Both steps first search their bytes for the largest.
static nib_status pack_and_encode(struct caller *caller, const struct call *call) {
    const nib_matrix *floats = &caller->scene->floats;
    nib_grid bytes = {NULL, floats->rows, floats->columns, 1}, words = {0};
    uint8_t *values = bytes.data = take_grid(caller, &bytes);
    for (int64_t i = 0; i < bytes.rows * bytes.columns; i++) values[i] = (uint8_t)(i % 13);
    TRY(nib_arranged_shape(caller->context, "gptq-4bit", &bytes, &words));
    words.data = take_grid(caller, &words);
    TRY(nib_arrange(caller->context, "gptq-4bit", &bytes, &words, NULL));
    float *global_scale = take(caller, sizeof *global_scale);
    *global_scale = 1;
    return nib_marlin_encode_nvfp4_scales(caller->context, &bytes, global_scale, NIB_F16);
}

static nib_status pad(struct caller *caller, const struct call *call) {
    const nib_matrix *floats = &caller->scene->floats;
    nib_grid from = {floats->data, floats->rows, floats->columns, 2};
    nib_grid to = {NULL, from.rows + 5, from.columns + 6, 2};
    to.data = take_grid(caller, &to);
    return nib_pad(caller->context, &from, &to, 2);
}

static nib_status quantize_arranged(struct caller *caller, const struct call *call) {
    const nib_matrix *floats = &caller->scene->floats;
    nib_quantized planes = {"mxfp4", floats->rows, floats->columns};
    planes.codes.data = take(caller, floats->rows * floats->columns / 2);
    planes.scales.data = take(caller, floats->rows * floats->columns / 4);
    return nib_quantize_arranged(caller->context, floats, &planes, "aiter-weight", "aiter-scales",
                                 NULL);
}

static nib_status marlin(struct caller *caller, const struct call *call) {
    nib_linear plain = {expert_of(caller->scene->stack, 0)}, imported;
    nib_marlin_linear prepared;
    TRY(nib_marlin_prepare(caller->context, &plain, 1, &prepared, NULL));
    nib_status status = nib_marlin_import(caller->context, &prepared, 1, &imported, NULL);
    nib_marlin_release(caller->context, &prepared);
    TRY(status);
    status = note_values(caller, &imported.weight);
    nib_quantized_release(caller->context, &imported.weight);
    return status;
}

// ---- conventions.h ---------------------------------------------------------------------------

static nib_status export_and_import(struct caller *caller, const struct call *call) {
    static const char *const CONVENTIONS[] = {"gptq-v2", "compressed-tensors", "awq"};
    nib_quantized weight = caller->scene->stack, imported;
    if (call->variety == 2) weight.g_idx = NULL;
    nib_stored stored = request_for(CONVENTIONS[call->variety], &weight, true);
    TRY(nib_stored_plan(caller->context, &stored));
    for (nib_array *array = stored.tensors; array < stored.tensors + NIB_ROLES; array++)
        if (array->dtype) array->data = take(caller, array->bytes);
    TRY(nib_export(caller->context, &weight, &stored, 0, 0));
    size_t bytes = 0;
    TRY(nib_import_size(caller->context, &stored, NULL, &bytes));
    return nib_import(caller->context, &stored, NULL, take(caller, (int64_t)bytes), bytes,
                      &imported);
}

static nib_status transpose(struct caller *caller, const struct call *call) {
    const nib_matrix *floats = &caller->scene->floats;
    nib_matrix transposed = take_floats(caller, floats->columns, floats->rows);
    return nib_transpose_matrix(caller->context, floats, &transposed);
}

// ---- checkpoint.h ----------------------------------------------------------------------------

static const struct model *model_of(const struct caller *caller, const struct call *call) {
    const struct scene *scene = caller->scene;
    return call->subject == FLOAT_MODEL ? &scene->float_model : &scene->quantized_model;
}

static nib_status open_anew(struct caller *caller, const struct call *call) {
    nib_checkpoint *checkpoint = NULL;
    TRY((call->variety ? nib_checkpoint_survey : nib_checkpoint_open)(
        caller->context, model_of(caller, call)->folder, &checkpoint));
    const nib_config *config = nib_checkpoint_config(checkpoint);
    const char *texts[] = {config->model_type, config->convention, config->quantization,
                           config->fault};
    for (size_t i = 0; i < COUNT(texts); i++) note_text(caller, texts[i]);
    const nib_tensor *tensor = NULL;
    for (size_t i = 0; (tensor = nib_checkpoint_tensor_at(checkpoint, i)); i++) {
        note_text(caller, tensor->name);
        note(caller, tensor->shape, (int64_t)tensor->rank * 8);
    }
    const nib_layer *layer = NULL;
    for (size_t i = 0; (layer = nib_checkpoint_layer_at(checkpoint, i)); i++) {
        note_text(caller, layer->format);
        note_text(caller, layer->fault);
        note(caller, &layer->axes, sizeof layer->axes);
    }
    nib_checkpoint_close(checkpoint);
    return NIB_OK;
}

enum use { READ, EXPAND, PACK_LAYER };

static nib_status use_layer(struct caller *caller, const nib_layer *layer, enum use use) {
    if (use == EXPAND) {
        nib_matrix values =
            take_floats(caller, at_least_one(layer->experts) * layer->rows, layer->columns);
        return nib_layer_expand(caller->context, layer, NULL, &values);
    }
    if (use == PACK_LAYER) {
        nib_layers_options options = {.size = sizeof options, .format = "nvfp4"};
        nib_weight *weight = NULL;
        nib_status status = nib_layers_pack(caller->context, &layer, 1, &options, &weight);
        return use_weight(caller, status, weight);
    }
    size_t bytes = 0;
    nib_quantized read;
    TRY(nib_layer_read_size(caller->context, layer, NULL, &bytes));
    TRY(nib_layer_read(caller->context, layer, NULL, take(caller, (int64_t)bytes), bytes, &read));
    return note_values(caller, &read);
}

static nib_status use_layers(struct caller *caller, const struct call *call) {
    const nib_layer *layer = NULL;
    for (size_t i = 0; (layer = nib_checkpoint_layer_at(model_of(caller, call)->checkpoint, i));
         i++) {
        if (layer->fault || strcmp(layer->format, "f32") == 0) continue;
        TRY(use_layer(caller, layer, (enum use)call->variety));
        nib_layer_release(layer);
    }
    return NIB_OK;
}

// ---- rewrite.h -------------------------------------------------------------------------------

static void use_report(struct caller *caller, nib_report *report) {
    for (size_t i = 0; i < report->layer_count; i++) {
        note_text(caller, report->layers[i].name);
        note_text(caller, report->layers[i].format);
        note(caller, &report->layers[i].error, sizeof(double));
    }
    for (size_t i = 0; i < report->problem_count; i++)
        note_text(caller, report->problems[i].message);
    for (size_t i = 0; i < report->note_count; i++) note_text(caller, report->notes[i].message);
    nib_report_destroy(report);
}

static nib_status inspect(struct caller *caller, const struct call *call) {
    nib_inspect_options options = {sizeof options, caller->scene->float_model.folder};
    nib_report *report = NULL;
    TRY(nib_inspect_checkpoint(caller->context, model_of(caller, call)->folder, &options, &report));
    use_report(caller, report);
    return NIB_OK;
}

static nib_status rewrite(struct caller *caller, const struct call *call) {
    const struct model *model = model_of(caller, call);
    nib_rewrite_options options = {.size = sizeof options, .force = true};
    if (call->variety) options.shard_bytes = matrix_bytes(&caller->scene->floats);
    nib_report *report = NULL;
    TRY((call->subject == FLOAT_MODEL ? nib_quantize_checkpoint : nib_convert_checkpoint)(
        caller->context, model->folder, caller->output, call->variety ? "bf16" : model->target,
        &options, &report));
    use_report(caller, report);
    return NIB_OK;
}

// ---- Making them -----------------------------------------------------------------------------

const struct call *call_at(size_t index) {
    static const struct call CALLS[] = {
        {"matmul", step, ARRAYS, MATMUL},
        {"matmul_experts", step, ARRAYS, MATMUL_EXPERTS},
        {"moe", step, ARRAYS, MOE},
        {"fast matmul", fast_product, ARRAYS, MATMUL},
        {"fast moe", fast_product, ARRAYS, MOE},
        {"matmul_shared", shared_products},
        {"mlp", mlp},
        {"attention", attention},
        {"quantize", step, ARRAYS, QUANTIZE},
        {"search nvfp4", search, ARRAYS, 0},
        {"search fp8-tensor", search, ARRAYS, 1},
        {"dequantize", step, ARRAYS, DEQUANTIZE},
        {"pack", step, ARRAYS, PACK},
        {"fill a weight", fill_weight},
        {"route", step, ARRAYS, ROUTE},
        {"repeat_heads", repeat_heads},
        {"arrange bytes", arrange, ARRAYS, 0},
        {"arrange scales", arrange, ARRAYS, 1},
        {"arrange with act-order", arrange, ARRAYS, 2},
        {"pack codes, and encode scales", pack_and_encode},
        {"pad", pad},
        {"quantize_arranged", quantize_arranged},
        {"marlin", marlin},
        {"gptq", export_and_import, ARRAYS, 0},
        {"compressed-tensors", export_and_import, ARRAYS, 1},
        {"awq", export_and_import, ARRAYS, 2},
        {"transpose", transpose},
        {"open", open_anew, QUANTIZED_MODEL, 0, OPENS},
        {"survey", open_anew, QUANTIZED_MODEL, 1, OPENS},
        {"read layers", use_layers, QUANTIZED_MODEL, READ},
        {"expand layers", use_layers, QUANTIZED_MODEL, EXPAND},
        {"pack layers", use_layers, QUANTIZED_MODEL, PACK_LAYER},
        {"quantize layers", use_layers, FLOAT_MODEL, PACK_LAYER},
        {"inspect", inspect, QUANTIZED_MODEL, 0, OPENS},
        {"quantize a checkpoint", rewrite, FLOAT_MODEL, 0, WRITES},
        {"convert a checkpoint", rewrite, QUANTIZED_MODEL, 0, WRITES},
        {"expand a checkpoint", rewrite, QUANTIZED_MODEL, 1, WRITES},
    };
    return index < COUNT(CALLS) ? &CALLS[index] : NULL;
}

nib_status make_call(struct caller *caller, const struct call *call) {
    caller->bits = 1;
    caller->room_used = 0;
    TRY(call->run(caller, call));
    note(caller, caller->room, caller->room_used);
    return NIB_OK;
}

static uint64_t tree_bits(const char *path) {
    uint64_t bits = 0;
    char inner[PATH_MAX];
    DIR *listing = opendir(path);
    if (!listing) {
        FILE *file = fopen(path, "rb");
        if (!file) abort();
        while (!feof(file) && !ferror(file))
            bits = digest(bits, inner, (int64_t)fread(inner, 1, sizeof inner, file));
        (void)fclose(file);
        return bits;
    }
    for (const struct dirent *entry = NULL; (entry = readdir(listing));) {
        const char *name = entry->d_name;
        if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0) continue;
        if (snprintf(inner, sizeof inner, "%s/%s", path, name) >= PATH_MAX) abort();
        bits += digest(tree_bits(inner), name, (int64_t)strlen(name)); // in any order
    }
    closedir(listing);
    return bits;
}

uint64_t folder_bits(const struct caller *caller) { return tree_bits(caller->folder); }

uint64_t call_bits(struct caller *caller, const struct call *call) {
    if (make_call(caller, call) != NIB_OK) return 0;
    if (call->files != WRITES) return caller->bits;
    uint64_t bits = caller->bits + folder_bits(caller);
    remove_tree(caller->output);
    return bits;
}
