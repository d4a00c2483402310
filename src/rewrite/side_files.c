#include "rewrite/side_files.h"

#include "container/safetensors.h"
#include "container/watch.h"
#include "rewrite/file_kinds.h"

#include <fcntl.h>
#include <unistd.h>

enum { PIECE_BYTES = 4 << 20 };

// What becomes of the files beside the weights, by name. The first list that matches decides.
static const char REWRITTEN[] = "config.json *.index.json pytorch_model*.bin tf_model*.h5 "
                                "flax_model*.msgpack __pycache__";
static const char DESCRIPTIONS[] = "*quant_config.json quantiz*_config.json";
static const char OTHER_VERSIONS[] = "params.json recipe.yaml consolidated* model.pt model.pth "
                                     "model.bin model.ckpt *.gguf ggml* *.onnx* openvino* *.ot";
static const char TRAINING_STATE[] = "adapter_model* optimizer*.pt optimizer*.bin scheduler.pt "
                                     "scaler.pt rng_state* training_args.bin trainer_state.json";
static const char TEXTS[] =
    "*.json *.txt *.model *.model.v* *.tiktoken *.spm *.vocab *.codes *.bpe "
    "*.jinja *.jinja2 *.py *tokenizer* vocab*";
static const char TENSORS[] = "*.safetensors *.pt *.pth *.bin *.ckpt *.npy *.npz";

// The subfolders that transformers reads without being told to.
static const char LOADED_FOLDERS[] = TEMPLATE_FOLDER " *tokenizer *processor *feature_extractor";

struct side_file {
    const struct job *job;
    const char *name, *path;
    int64_t bytes;
};

struct copying {
    struct job *job;
    const char *input;   // the folder
    struct list folders; // of const char *: those to copy whole
    struct list pieces;
};

nib_status nib_refuse_adapter(struct job *job) {
    if (!nib_exists(nib_path("%s/" ADAPTER_CONFIG, job->config->folder).text)) return NIB_OK;
    return REFUSE(job, job->config->folder,
                  "it holds an adapter (" ADAPTER_CONFIG "), which the weights do not include. "
                  "Merge it first, with peft's merge_and_unload, or move it away to take the base "
                  "model alone");
}

// ---- Copying ---------------------------------------------------------------------------------

static nib_status copy_piece(struct worker *worker, struct piece *piece) {
    const struct side_file *side = piece->subject;
    struct file_range place = {piece->range.begin, .bytes = piece->range.end - piece->range.begin};
    char *data = nib_worker_take(worker, place.bytes);
    NEED(data);
    int file = open(side->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return nib_system_error(worker->context, side->path);
    ssize_t length = pread(file, data, (size_t)place.bytes, place.offset);
    nib_status status = length < 0 ? nib_system_error(worker->context, side->path) : NIB_OK;
    bool is_whole = length == place.bytes && lseek(file, 0, SEEK_END) == side->bytes;
    close(file);
    TRY(status);
    if (!is_whole) return FAIL_IN(worker->context, side->path, NIB_IO_ERROR, CHANGED_MEANWHILE);
    return nib_folder_write(worker->context, &side->job->folder, side->name, place, data);
}

// A downloaded folder could hold a link to a private file, which a copy would publish. So a link
// must stay in the folder, or lead to a cache's blob, to its namesake beside the real weights, or
// to a tokenizer of the same name.
static bool is_safe_to_follow(const struct copying *copying, const struct side_file *side) {
    char target[PATH_MAX], weights[PATH_MAX];
    const nib_tensor *first = nib_checkpoint_tensor_at(copying->job->checkpoint, 0);
    if (!realpath(side->path, target) || !realpath(first ? first->file : "/", weights))
        return false;
    *strrchr(weights, '/') = '\0';
    const char *name = last_part(side->name, '/');
    return nib_is_within(target, copying->input) || is_among(target, "*/blobs/*") ||
           same(target, nib_path("%s/%s", weights, side->name).text) ||
           (same(last_part(target, '/'), name) &&
            is_among(name,
                     "*tokenizer* *_tokens* vocab* merges* *piece* *processor* chat_template* "
                     "generation_config.json modeling_*.py configuration_*.py"));
}

static nib_status leave_behind(struct job *job, const char *name, const char *reason) {
    return nib_report_note(job->report, name, nib_path("not copied: %s", reason).text);
}

static nib_status add_file(struct copying *copying, const char *name) {
    struct job *job = copying->job;
    struct side_file *side = nib_pool_take(&job->pool, 1, sizeof *side);
    const char *path = nib_pool_print(&job->pool, "%s/%s", copying->input, name);
    NEED(side && path);
    struct stat status;
    if (stat(path, &status) != 0) return nib_system_error(job->context, path);
    if (!S_ISREG(status.st_mode)) return leave_behind(job, name, "it is not a regular file");
    *side = (struct side_file){job, name, path, status.st_size};
    TRY(nib_folder_spare(&job->folder, path));
    if (!is_safe_to_follow(copying, side)) {
        if (nib_is_checkpoint_file(name) || (strchr(name, '/') && !nib_is_document(name)))
            return REFUSE(job, path,
                          "the model needs this file, but it is a link out of the folder, which "
                          "could lead to something private: put a copy in its place");
        return leave_behind(job, name, "it is a link out of the folder");
    }
    TRY(nib_refuse_pointer(job->context, path));

    enum holding holding = HOLDS_NOTHING;
    TRY(nib_folder_offer(&job->folder, name, path, &holding));
    if (holding == HOLDS_THE_SAME) return NIB_OK;
    // Another licence may not stay, since it would then seem to be the new model's.
    if (holding == HOLDS_ANOTHER && nib_is_document(name) && !nib_is_licence(name))
        return leave_behind(job, name, "the output has its own, which stays");
    TRY(nib_folder_create(&job->folder, name, side->bytes));
    struct piece piece = {copy_piece, side, .bytes = side->bytes};
    return nib_add_pieces(&job->pool, &copying->pieces, piece, side->bytes, PIECE_BYTES);
}

// Whether it lies in one of the first `count` folders that are copied whole.
static bool is_in_copied_folder(const struct copying *copying, const char *name, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const char *folder = name_at(&copying->folders, i);
        size_t length = strlen(folder);
        if (strncmp(name, folder, length) == 0 && (!name[length] || name[length] == '/'))
            return true;
    }
    return false;
}

static nib_status add_folder(struct copying *copying, size_t index) {
    const char *folder = name_at(&copying->folders, index);
    // Git keeps no empty folder, such as that of a module which has no settings.
    if (!nib_exists(nib_path("%s/%s", copying->input, folder).text)) return NIB_OK;
    struct list names = {0};
    TRY(nib_list_tree(copying->job->context, &copying->job->pool, copying->input, folder, &names));
    for (size_t i = 0; i < names.count; i++) {
        const char *name = name_at(&names, i);
        if (!is_among(name, "*/.* */__pycache__/*") && !is_in_copied_folder(copying, name, index))
            TRY(add_file(copying, name));
    }
    return NIB_OK;
}

// ---- Choosing --------------------------------------------------------------------------------

// Whether some setting's value is this name, or a path through it.
static bool is_named_in_config(const struct job *job, const char *name) {
    const char *text = job->config->text ? job->config->text : "";
    size_t length = strlen(name);
    for (const char *colon = strstr(text, "\":"); colon; colon = strstr(colon + 1, "\":")) {
        const char *value = colon + 2 + strspn(colon + 2, " \t\r\n");
        if (*value++ != '"') continue;
        if (strncmp(value, "./", 2) == 0) value += 2;
        if (strncmp(value, name, length) != 0 || (value[length] != '"' && value[length] != '/'))
            continue;
        // These say what the model is, or where it came from.
        int tail = colon - text < 16 ? (int)(colon - text) : 16;
        if (!is_among(nib_path("%.*s", tail, colon - tail).text, "*name_or_path *_type"))
            return true;
    }
    return false;
}

static nib_status shares_a_tensor(const struct job *job, const char *path, bool *shares) {
    TRY(nib_refuse_pointer(job->context, path));
    nib_checkpoint *other = NULL;
    nib_status status = nib_create_checkpoint(job->context, &other);
    if (status == NIB_OK) status = nib_read_safetensors(job->context, other, path);
    for (size_t i = 0; status == NIB_OK && i < nib_checkpoint_tensor_count(other); i++)
        *shares |=
            !!nib_checkpoint_tensor(job->checkpoint, nib_checkpoint_tensor_at(other, i)->name);
    nib_checkpoint_close(other);
    return status;
}

// Further weights, such as a retrieval head or speakers' voices, are a part of the model. Its own
// weights in another file are not.
static nib_status choose_tensors(struct copying *copying, const char *name, const char *path,
                                 int64_t bytes) {
    enum { SMALL_BYTES = 64 << 20 };
    struct job *job = copying->job;
    bool is_safetensors = ends_with(name, ".safetensors"), is_copy = nib_is_weight_file(name);
    if (is_safetensors && !is_copy) TRY(shares_a_tensor(job, path, &is_copy));
    if (!is_safetensors)
        is_copy = bytes > SMALL_BYTES && bytes > nib_tensor_bytes(job->checkpoint) / 2 &&
                  !is_named_in_config(job, name);
    if (is_copy) return leave_behind(job, name, "it is taken for another version of the weights");
    job->folder.has_further_weights |= is_safetensors;
    return add_file(copying, name);
}

static nib_status choose_folder(struct copying *copying, const char *name, const char *path) {
    struct job *job = copying->job;
    for (size_t i = 0; i < copying->folders.count; i++)
        if (nib_is_within(nib_path("%s/%s", copying->input, name_at(&copying->folders, i)).text,
                          path))
            return NIB_OK;
    if (!is_among(name, LOADED_FOLDERS) && !is_named_in_config(job, name) &&
        !nib_exists(nib_path("%s/__init__.py", path).text))
        return leave_behind(job, name, "neither config.json nor modules.json names this folder");
    NEED(APPEND(&job->pool, &copying->folders, const char *, name));
    return NIB_OK;
}

static nib_status choose(struct copying *copying, const char *name) {
    struct job *job = copying->job;
    struct path path = nib_path("%s/%s", copying->input, name);
    if (name[0] == '.' || is_among(name, REWRITTEN)) return NIB_OK;
    if (is_among(name, DESCRIPTIONS)) return job->keeps_config ? add_file(copying, name) : NIB_OK;
    if (nib_find_mapping(job->checkpoint, path.text) || nib_find_mapping(job->checkpoint, name))
        return NIB_OK;
    struct stat status = {0};
    if (stat(path.text, &status) == 0 && S_ISDIR(status.st_mode))
        return choose_folder(copying, name, path.text);
    if (is_among(name, OTHER_VERSIONS))
        return leave_behind(job, name, "it belongs to another version of the weights");
    if (is_among(name, TRAINING_STATE)) return leave_behind(job, name, "it is left from training");
    if (is_among(name, TEXTS) || nib_is_document(name)) return add_file(copying, name);
    if (is_among(name, TENSORS)) return choose_tensors(copying, name, path.text, status.st_size);
    if (is_named_in_config(job, name)) return add_file(copying, name);
    return leave_behind(job, name, "loaders do not read files of this kind");
}

// They may be the user's own, so they stay; but a loader may take them for the new model's.
static nib_status note_old_tensors(struct job *job) {
    const struct folder *folder = &job->folder;
    struct list names = {0};
    if (folder->exists) TRY(nib_list_folder(job->context, &job->pool, folder->path, "", &names));
    for (size_t i = 0; i < names.count; i++) {
        const char *name = name_at(&names, i);
        if (is_among(name, TENSORS) && !is_among(name, TRAINING_STATE) &&
            !nib_is_in_sorted(&folder->old, name) && !nib_is_listed(&folder->shared, name))
            TRY(nib_report_note(job->report, name,
                                "it stays in the output, though the new model does not have it"));
    }
    return NIB_OK;
}

nib_status nib_add_side_files(struct job *job) {
    // Without a config, the weights may be lying among files that have nothing to do with them.
    if (!job->config->text && !job->keeps_config)
        return nib_report_note(job->report, NULL,
                               "the input has no config.json, so no other file was copied");
    struct copying copying = {job, .input = job->config->folder};
    struct list names = {0};
    TRY(nib_list_modules(job->context, &job->pool, copying.input, &copying.folders));
    TRY(nib_list_folder(job->context, &job->pool, copying.input, "", &names));
    for (size_t i = 0; i < names.count; i++) TRY(choose(&copying, name_at(&names, i)));
    for (size_t i = 0; i < copying.folders.count; i++) TRY(add_folder(&copying, i));
    TRY(note_old_tensors(job));

    // These go first, so that a fault in them shows before hours of work and not after.
    for (size_t i = 0; i < job->pieces.count; i++)
        NEED(nib_pool_append(&job->pool, &copying.pieces, (struct piece *)job->pieces.items + i,
                             sizeof(struct piece)));
    job->pieces = copying.pieces;
    return NIB_OK;
}
