#include "rewrite/file_kinds.h"

#include "conventions/names.h"
#include "runtime/json.h"

#include <fcntl.h>
#include <nibblas/checkpoint.h>
#include <unistd.h>

// Whole names, since a pattern could take in a file of the user's.
static const char LOADED_FILES[] =
    "config.json generation_config.json model.safetensors.index.json " QUANTIZATION_CONFIGS " "
    "tokenizer.json tokenizer_config.json tokenizer.model tokenizer.model.v[0-9] tekken.json "
    "special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt normalizer.json "
    "spiece.model sentencepiece.bpe.model spm.model source.spm target.spm tiktoken.model "
    "chat_template.jinja chat_template.json " TEMPLATE_FOLDER "/*.jinja "
    "preprocessor_config.json video_preprocessor_config.json processor_config.json "
    "modules.json sentence_bert_config.json config_sentence_transformers.json";

bool nib_is_weight_file(const char *name) {
    return !strchr(name, '/') &&
           is_among(name, "model.safetensors model-[0-9]*-of-*[0-9].safetensors "
                          "model.safetensors-[0-9]*-of-*[0-9].safetensors");
}

bool nib_is_checkpoint_file(const char *name) {
    return nib_is_weight_file(name) || is_among(name, LOADED_FILES);
}

bool nib_is_licence(const char *name) {
    return is_among(last_part(name, '/'), "LICEN[CS]E* NOTICE* USE_POLICY*");
}

bool nib_is_document(const char *name) {
    return nib_is_licence(name) || is_among(last_part(name, '/'), "*.md README*");
}

static nib_status add_module(nib_context *context, struct pool *pool, const char *file,
                             json_object *module, struct list *names) {
    json_object *path = json_object_object_get(module, "path");
    if (!json_object_is_type(path, json_type_string))
        return FAIL_IN(context, file, NIB_BAD_FILE, "a module has no \"path\"");
    const char *given = json_object_get_string(path);
    char *name = nib_pool_print(pool, "%s", given + (is_among(given, "./*") ? 2 : 0));
    NEED(name);
    if (is_among(name, "?*/")) name[strlen(name) - 1] = '\0';
    if (!*name || same(name, ".") || nib_is_listed(names, name)) return NIB_OK;
    if (is_among(name, "/* .* */.* */ *//*"))
        return FAIL_IN(context, file, NIB_BAD_FILE,
                       "the module " QUOTED " is not a subfolder of the model's", given);
    NEED(APPEND(pool, names, const char *, name));
    return NIB_OK;
}

nib_status nib_list_modules(nib_context *context, struct pool *pool, const char *folder,
                            struct list *names) {
    struct path file = nib_path("%s/modules.json", folder);
    if (!nib_exists(file.text)) return NIB_OK;
    TRY(nib_refuse_pointer(context, file.text));
    struct mapping source = {.path = file.text};
    TRY(nib_map(context, &source));
    size_t mark = nib_byte_order_mark(&source);
    int length = source.size > NIB_MAX_FIELD_BYTES ? 0 : (int)(source.size - mark);
    const char *text = nib_pool_print(pool, "%.*s", length, length ? source.bytes + mark : "");
    nib_unmap(&source);
    NEED(text);

    struct parsed modules;
    TRY(nib_json_parse(text, &modules));
    nib_status status =
        json_object_is_type(modules.value, json_type_array)
            ? NIB_OK
            : FAIL_IN(context, file.text, NIB_BAD_FILE, "it is not a JSON list of at most %d bytes",
                      NIB_MAX_FIELD_BYTES);
    for (size_t i = 0; status == NIB_OK && i < json_object_array_length(modules.value); i++)
        status = add_module(context, pool, file.text, json_object_array_get_idx(modules.value, i),
                            names);
    json_object_put(modules.value);
    return status;
}

nib_status nib_refuse_pointer(nib_context *context, const char *path) {
    char text[1024] = {0}; // a pointer is shorter
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return nib_system_error(context, path);
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    if (length == sizeof text - 1 || !is_among(text, "version?https://git-lfs*oid?sha256:*"))
        return NIB_OK;
    return FAIL_IN(context, path, NIB_BAD_FILE,
                   "it is a Git LFS pointer, not the file itself: run git lfs pull");
}
