// The inputs of every kind of public call: arrays, weights and checkpoints. Calls only read them.
#ifndef TESTS_STRESS_SCENE_H
#define TESTS_STRESS_SCENE_H

#include "stored.h"
#include "support/workload.h"

#include <nibblas/checkpoint.h>

#include <limits.h>

struct model {
    char folder[PATH_MAX];
    nib_checkpoint *checkpoint;
    const char *target; // the format to quantize it to, or the convention to convert it to
};

struct scene {
    struct workload workload;
    nib_quantized stack; // of experts, with act-order
    nib_matrix floats;
    int32_t *perm; // of the floats' rows
    struct model float_model, quantized_model;
};

// `side` is the layers' width and height, a multiple of 128. One scene exists at a time.
struct scene *new_scene(int64_t side);

// Replaces the quantized model with one that a real producer wrote. False past the last.
bool use_fixture(struct scene *scene, size_t index);

// Use it in place of TEST.
#define SCENE_TEST(name) cmocka_unit_test_setup_teardown(name, begin_test, end_scene_test)
int end_scene_test(void **state);

// Makes a folder that lasts as long as the scene.
void new_folder(char path[PATH_MAX]);

// Removes a file, or a folder and all in it.
void remove_tree(const char *path);

#endif
