// A model folder of the process's own, under $TMPDIR, which is removed at exit.
#ifndef NIBBLAS_FUZZ_FOLDER_H
#define NIBBLAS_FUZZ_FOLDER_H

#include "support.h"

const char *folder(void);

// Empties the folder.
void remove_files(void);

void write_file(const char *name, input contents);
void write_safetensors(const char *name, input header, input data);

// Requires that the tensors lie in the folder, agree with their own sizes, and can be read.
void check_tensors(const nib_checkpoint *checkpoint);

// Opens the folder, checks its tensors, and closes it.
void open_tensors(void);

#endif
