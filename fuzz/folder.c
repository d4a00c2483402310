#include "folder.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char path[PATH_MAX];

void remove_files(void) {
    DIR *listing = opendir(folder());
    REQUIRE(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0); // NOLINT(clang-analyzer-unix.*)
    closedir(listing);
}

static void remove_folder(void) {
    remove_files();
    rmdir(path);
}

const char *folder(void) {
    if (!*path) {
        const char *parent = getenv("TMPDIR");
        snprintf(path, sizeof path, "%s/nibblas-fuzz-XXXXXX", parent ? parent : "/tmp");
        REQUIRE(mkdtemp(path) && atexit(remove_folder) == 0);
    }
    return path;
}

static void write_pieces(const char *name, const input *pieces, size_t count) {
    char whole[2 * PATH_MAX];
    snprintf(whole, sizeof whole, "%s/%s", folder(), name);
    FILE *file = fopen(whole, "wb");
    REQUIRE(file);
    for (size_t at = 0; at < count; at++)
        REQUIRE(!pieces[at].size || fwrite(pieces[at].data, pieces[at].size, 1, file) == 1);
    REQUIRE(fclose(file) == 0);
}

void write_file(const char *name, input contents) { write_pieces(name, &contents, 1); }

void write_safetensors(const char *name, input header, input data) {
    const uint64_t length = header.size;
    write_pieces(name, (input[]){{(const uint8_t *)&length, sizeof length}, header, data}, 3);
}

void check_tensors(const nib_checkpoint *checkpoint) {
    const nib_tensor *before = NULL;
    for (size_t at = 0; at < nib_checkpoint_tensor_count(checkpoint); at++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(checkpoint, at);
        REQUIRE(nib_checkpoint_tensor(checkpoint, tensor->name) == tensor);
        REQUIRE(!before || strcmp(before->name, tensor->name) < 0);
        REQUIRE(strncmp(tensor->file, path, strlen(path)) == 0);
        REQUIRE(!strstr(tensor->file + strlen(path), "/../"));

        int64_t elements = 1;
        for (size_t axis = 0; axis < tensor->rank; axis++) elements *= tensor->shape[axis];
        REQUIRE(elements == tensor->elements);
        REQUIRE(!tensor->bits || elements * tensor->bits == tensor->bytes * 8);
        if (tensor->bytes) (void)((const volatile uint8_t *)tensor->data)[tensor->bytes - 1];
        nib_matrix matrix;
        accepted(nib_tensor_matrix(context(), tensor, &matrix));
        nib_tensor_release(tensor);
        before = tensor;
    }
}

void open_tensors(void) {
    nib_checkpoint *checkpoint;
    if (accepted(nib_checkpoint_survey(context(), folder(), &checkpoint)))
        check_tensors(checkpoint);
    nib_checkpoint_close(checkpoint);
}
