// Writes small checkpoints, one at a time, in a folder named after the process.
#ifndef TESTS_MODELS_H
#define TESTS_MODELS_H

#include "stored.h"

#include <nibblas/checkpoint.h>

// The data must last until the model is saved.
void add_tensor(const char *name, nib_array tensor);
void add_floats(const char *name, const nib_matrix *matrix, int64_t experts);
void add_layer(const char *name, const char *convention, const nib_quantized *weight);

// Saves the tensors added since the last call, and returns the folder. `config` has ' for ".
const char *save_model(const char *config);

// Saves and opens it. The checkpoint lasts until the next one is opened, or until remove_model.
nib_checkpoint *open_model(const char *config);

void remove_model(void);

#endif
