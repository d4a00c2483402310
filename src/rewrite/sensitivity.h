// Predicts what a model loses by each format of a layer: the sum over its weights of importance
// times squared error. The errors come from quantizing a sample of the rows.
#ifndef NIB_REWRITE_SENSITIVITY_H
#define NIB_REWRITE_SENSITIVITY_H

#include "rewrite/fitting.h"

// A layer of the input, or a whole stack.
struct probe {
    const nib_layer *layer;
    const struct menu *menu;
    double *losses; // one for each format on the menu, to which the layer's are added
};

// `probes` holds the struct above. All losses have one unit.
nib_status nib_predict_losses(struct job *job, const struct list *probes);

#endif
