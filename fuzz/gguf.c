// A GGUF file; or if the input holds "GGUF" again, the two parts of a split one. Every tensor must
// be readable to its last byte, and any part of a layer must have the whole's values. What
// quantizing makes of it must open.
#include "folder.h"

#include <nibblas/rewrite.h>

#include <limits.h>
#include <stdio.h>
#include <string.h>

static void check_metadata(const nib_checkpoint *checkpoint) {
    const nib_metadata *entry;
    for (size_t at = 0; (entry = nib_checkpoint_metadata_at(checkpoint, at)); at++) {
        REQUIRE(*entry->key && (entry->is_array || entry->count == 1));
        if (entry->bytes) (void)((const volatile uint8_t *)entry->data)[entry->bytes - 1];
    }
}

static void check_layer(const nib_layer *layer, input *choices) {
    if (layer->fault) return;
    const nib_matrix whole = new_floats(layer->experts, layer->rows, layer->columns);
    if (!accepted(nib_layer_expand(context(), layer, NULL, &whole))) return;
    const nib_part part = draw_part(choices, layer->experts, layer->rows, layer->columns);
    const nib_matrix values =
        new_floats(part.experts.end - part.experts.begin, part.rows.end - part.rows.begin,
                   part.columns.end - part.columns.begin);
    REQUIRE(nib_layer_expand(context(), layer, &part, &values) == NIB_OK);
    require_values(&values, &whole, layer->rows, &part, 0);
}

static void check_quantizing(const nib_checkpoint *checkpoint, input *choices) {
    static const char *const RECIPES[] = {"q4_0", "q3_k_m", "mxfp4_moe", "bf16"};
    char path[PATH_MAX];
    nib_checkpoint *output;
    (void)snprintf(path, sizeof path, "%s/output.gguf", folder());
    accepted(nib_inspect_checkpoint(context(), folder(), NULL, NULL));
    if (!accepted(nib_quantize_checkpoint(context(), folder(), path, RECIPES[draw(choices, 4)],
                                          NULL, NULL)))
        return;
    REQUIRE(nib_checkpoint_open(context(), path, &output) == NIB_OK);
    REQUIRE(nib_checkpoint_tensor_count(output) == nib_checkpoint_tensor_count(checkpoint));
    check_tensors(output);
    nib_checkpoint_close(output);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *second = size ? memmem(data + 1, size - 1, "GGUF", 4) : NULL;
    remove_files();
    if (second) {
        write_file("a-00001-of-00002.gguf", (input){data, (size_t)(second - data)});
        write_file("a-00002-of-00002.gguf", (input){second, size - (size_t)(second - data)});
    } else {
        write_file("a.gguf", (input){data, size});
    }

    nib_checkpoint *checkpoint;
    if (accepted(nib_checkpoint_survey(context(), folder(), &checkpoint))) {
        input choices = {data + size / 2, size - size / 2};
        check_tensors(checkpoint);
        check_metadata(checkpoint);
        for (size_t at = 0; at < nib_checkpoint_layer_count(checkpoint); at++) {
            check_layer(nib_checkpoint_layer_at(checkpoint, at), &choices);
            release_all();
        }
        check_quantizing(checkpoint, &choices);
    }
    nib_checkpoint_close(checkpoint);
    return 0;
}
