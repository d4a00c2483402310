// Hands over to the Python package what needs a network or a whole model run.
//
// Python gets the name of a call, and its arguments as one JSON object. It answers with lines of
// JSON: {"done", "total"} as it works, and at last {"result"} or {"error", "status"}. Options are
// parsed here and results are printed here. See python/nibblas/_bridge.py.
#ifndef NIBBLAS_CLI_PYTHON_H
#define NIBBLAS_CLI_PYTHON_H

#include "json.h"
#include "progress.h"

// The path of a model, which is downloaded first if it is a hub id. From malloc; NULL for NULL.
char *find_model(const char *model);

// A report, and the answer that its text lies in.
struct calibrated {
    nib_report report;
    json_object *answer;
};

// Calls quantize_checkpoint, and puts the arguments. If that fails, it ends the command.
struct calibrated calibrate_in_python(json_object *arguments, struct progress *progress);
void release_calibrated(struct calibrated *calibrated);

// Python takes the place of this process. `words` ends with NULL.
_Noreturn void evaluate_in_python(char *const *words);

#endif
