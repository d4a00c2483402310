#include "models.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_TENSORS = 64, NAME_BYTES = 128 };

static const char *const FILES[] = {"config.json", "model.safetensors"};

static struct {
    char name[NAME_BYTES];
    nib_array array;
} tensors[MOST_TENSORS];
static size_t tensor_count;
static char folder[32];
static nib_checkpoint *opened;

void add_tensor(const char *name, nib_array tensor) {
    assert_true(tensor_count < MOST_TENSORS);
    (void)snprintf(tensors[tensor_count].name, NAME_BYTES, "%s%s", name,
                   tensor.suffix ? tensor.suffix : "");
    tensors[tensor_count++].array = tensor;
}

void add_floats(const char *name, const nib_matrix *matrix, int64_t experts) {
    static const char *const DTYPES[] = {"F32", "F16", "BF16"};
    nib_array tensor = {
        .dtype = DTYPES[matrix->dtype], .bytes = matrix_bytes(matrix), .data = matrix->data};
    if (experts) tensor.shape[tensor.rank++] = experts;
    tensor.shape[tensor.rank++] = matrix->rows / (experts ? experts : 1);
    tensor.shape[tensor.rank++] = matrix->columns;
    add_tensor(name, tensor);
}

void add_layer(const char *name, const char *convention, const nib_quantized *weight) {
    nib_stored stored = allocate_stored(request_for(convention, weight, weight->experts > 1));
    OK(nib_export(context, weight, &stored, 0, 0));
    for (int role = 0; role < NIB_ROLES; role++)
        if (stored.tensors[role].dtype) add_tensor(name, stored.tensors[role]);
}

// Removing it first leaves any mapping of the old file whole.
static FILE *replace_file(const char *name, bool create) {
    char path[NAME_BYTES];
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    (void)remove(path);
    FILE *file = create ? fopen(path, "wb") : NULL;
    if (create && !file) abort();
    return file;
}

static void write_tensors(FILE *file) {
    static char header[MOST_TENSORS * 256];
    char *end = header;
    int64_t offset = 0;
    for (size_t i = 0; i < tensor_count; offset += tensors[i++].array.bytes) {
        const nib_array *array = &tensors[i].array;
        end += sprintf(end, "%c\"%s\":{\"dtype\":\"%s\",\"shape\":[", i ? ',' : '{',
                       tensors[i].name, array->dtype);
        for (size_t axis = 0; axis < array->rank; axis++)
            end += sprintf(end, "%s%" PRId64, axis ? "," : "", array->shape[axis]);
        end += sprintf(end, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", offset,
                       offset + array->bytes);
    }
    *end++ = '}';
    uint64_t length = (uint64_t)(end - header);
    assert_int_equal(fwrite(&length, sizeof length, 1, file), 1);
    assert_int_equal(fwrite(header, length, 1, file), 1);
    for (size_t i = 0; i < tensor_count; i++)
        assert_int_equal(fwrite(tensors[i].array.data, (size_t)tensors[i].array.bytes, 1, file), 1);
    tensor_count = 0;
}

const char *save_model(const char *config) {
    (void)snprintf(folder, sizeof folder, "model-%d", (int)getpid());
    (void)mkdir(folder, 0700);
    FILE *file = replace_file(FILES[0], true);
    for (; *config; config++) (void)fputc(*config == '\'' ? '"' : *config, file);
    assert_int_equal(fclose(file), 0);
    file = replace_file(FILES[1], true);
    write_tensors(file);
    assert_int_equal(fclose(file), 0);
    return folder;
}

nib_checkpoint *open_model(const char *config) {
    nib_checkpoint_close(opened);
    OK(nib_checkpoint_open(context, save_model(config), &opened));
    return opened;
}

void remove_model(void) {
    nib_checkpoint_close(opened);
    opened = NULL;
    for (size_t i = 0; i < COUNT(FILES); i++) replace_file(FILES[i], false);
    (void)rmdir(folder);
}
