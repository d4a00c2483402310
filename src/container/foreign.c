#include "container/foreign.h"

#include "conventions/names.h"
#include "runtime/numbers.h"

static const char PICKLE[] = "a PyTorch pickle, which nibblas does not read: load the model in "
                             "transformers, and write it as safetensors with save_pretrained";

static const struct {
    const char *names, *magic, *advice;
} KINDS[] = {
    {"*model*.bin *.pt *.pth *.ckpt", "PK\3\4", PICKLE},
    {"", "\x80\2\x8a\n", PICKLE},
    {"*.ggml *.ggmlv3.*.bin", "tjgg",
     "in the format that llama.cpp had before GGUF: use the model's GGUF release"},
    {"*.h5 *.msgpack *.onnx *.npz *.nemo", "\x89HDF",
     "in another framework's format: use the model's safetensors release"},
};

// Files that a trainer leaves, and that hold no model.
static const char TRAINING_STATE[] = "optimizer* scheduler* rng_state* scaler*";

nib_status nib_refuse_lfs_pointer(nib_context *context, const struct mapping *mapping) {
    if (!nib_begins_with(mapping, "version https://git-lfs")) return NIB_OK;
    return FAIL_IN(context, mapping->path, NIB_BAD_FILE,
                   "it is a Git LFS pointer, not the file itself: run \"git lfs pull\" in its "
                   "repository");
}

nib_status nib_refuse_foreign_bytes(nib_context *context, const struct mapping *mapping) {
    for (size_t i = 0; i < COUNT(KINDS); i++)
        if (nib_begins_with(mapping, KINDS[i].magic))
            return FAIL_IN(context, mapping->path, NIB_UNSUPPORTED, "it is %s", KINDS[i].advice);
    return nib_refuse_lfs_pointer(context, mapping);
}

nib_status nib_refuse_foreign_name(nib_context *context, const char *folder, const char *name) {
    for (size_t i = 0; i < COUNT(KINDS) && !is_among(name, TRAINING_STATE); i++)
        if (is_among(name, KINDS[i].names))
            return FAIL_IN(context, folder, NIB_UNSUPPORTED,
                           "it holds no model in safetensors or GGUF, and " QUOTED " is %s", name,
                           KINDS[i].advice);
    return NIB_OK;
}
