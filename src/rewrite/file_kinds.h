// What the files of a model's folder are. Names are from that folder on.
#ifndef NIB_REWRITE_FILE_KINDS_H
#define NIB_REWRITE_FILE_KINDS_H

#include "rewrite/paths.h"

#define TEMPLATE_FOLDER "additional_chat_templates"
#define ADAPTER_CONFIG "adapter_config.json"
#define QUANTIZATION_CONFIGS                                                                       \
    "quant_config.json hf_quant_config.json quantize_config.json quantization_config.json"

// Whether it is the model's weights, or a shard of them.
bool nib_is_weight_file(const char *name);

// Whether loaders read a file of this name as a part of whatever model lies beside it.
bool nib_is_checkpoint_file(const char *name);

// Whether it is only for people to read.
bool nib_is_document(const char *name);
bool nib_is_licence(const char *name);

// Appends the subfolders that the folder's modules.json, from sentence-transformers, names.
nib_status nib_list_modules(nib_context *context, struct pool *pool, const char *folder,
                            struct list *names);

// Fails if the file is the pointer that a clone has in place of a file that it did not fetch.
nib_status nib_refuse_pointer(nib_context *context, const char *path);

#endif
