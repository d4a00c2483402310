// Opens a checkpoint in any convention, and multiplies a row of ones by one of its layers.
#include <nibblas/checkpoint.h>

#include <stdio.h>
#include <stdlib.h>

static nib_status run(nib_context *context, const nib_layer *layer) {
    float *x = calloc((size_t)(layer->columns + layer->rows), sizeof *x), *y = x + layer->columns;
    if (!x) return NIB_OUT_OF_MEMORY;
    for (int64_t k = 0; k < layer->columns; k++) x[k] = 1;
    nib_matrix input = {x, NIB_F32, 1, layer->columns, 0}, output = {y, NIB_F32, 1, layer->rows, 0};

    nib_weight *weight = NULL;
    nib_status status = nib_layers_pack(context, &layer, 1, NULL, &weight);
    if (status == NIB_OK) status = nib_matmul(context, weight, &input, &output, NULL);
    if (status == NIB_OK)
        printf("%s in %s: y[0] is %.4g\n", layer->format, layer->convention, y[0]);
    nib_weight_destroy(weight);
    free(x);
    return status;
}

int main(int count, char **arguments) {
    if (count != 3) return fputs("usage: run_layer FOLDER LAYER\n", stderr), 2;
    nib_context *context = NULL;
    nib_checkpoint *checkpoint = NULL;
    nib_status status = nib_context_create(NULL, &context);
    if (status == NIB_OK) status = nib_checkpoint_open(context, arguments[1], &checkpoint);
    const nib_layer *layer = nib_checkpoint_layer(checkpoint, arguments[2]);
    if (layer) status = run(context, layer);
    if (status != NIB_OK || !layer)
        fprintf(stderr, "%s\n", status ? nib_last_error(context) : "no such layer");
    nib_checkpoint_close(checkpoint);
    nib_context_destroy(context);
    return status != NIB_OK || !layer;
}
