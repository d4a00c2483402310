#include "checkpoint/files.h"

#include "checkpoint/json.h"
#include "checkpoint/names.h"
#include "checkpoint/safetensors.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

// What a folder is opened by, in order of preference.
static const char *const ENTRY_POINTS[] = {"model.safetensors.index.json", "model.safetensors",
                                           "*.safetensors.index.json", "*.safetensors"};

struct index {
    nib_checkpoint *checkpoint;
    size_t folder_length; // of the index's own path, up to and including its last slash
};

// Only the name is judged. Links are followed, since a Hugging Face cache is made of them.
static bool stays_in_folder(const char *name) {
    if (name[0] == '\0' || name[0] == '/') return false;
    for (const char *part = name; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && part[0] == '.' && part[1] == '.') return false;
        part += length;
    }
    return true;
}

static nib_status read_placement(struct json_reader *reader, const char *name, void *state) {
    const struct index *index = state;
    const char *shard = NULL;
    TRY(nib_json_string(reader, name, &shard));
    if (!stays_in_folder(shard))
        return MALFORMED(reader, "the shard " QUOTED " is not a file within the folder", shard);

    char path[PATH_MAX];
    TRY(nib_join(reader->context, reader->source->path, index->folder_length, shard, path));
    if (!nib_store_source(index->checkpoint, path))
        TRY(nib_read_safetensors(reader->context, index->checkpoint, path));
    const nib_tensor *tensor = nib_checkpoint_tensor(index->checkpoint, name);
    if (tensor && strcmp(tensor->file, path) == 0) return NIB_OK;
    return MALFORMED(reader, "tensor " QUOTED " is not in its shard " QUOTED, name, shard);
}

static nib_status read_index_member(struct json_reader *reader, const char *key, void *state) {
    if (strcmp(key, "weight_map") == 0) return nib_json_object(reader, key, read_placement, state);
    return nib_json_field(reader);
}

static nib_status read_index(nib_context *context, nib_checkpoint *checkpoint, const char *path) {
    const char *slash = strrchr(path, '/');
    struct index index = {checkpoint, slash ? (size_t)(slash - path) + 1 : 0};
    const struct source *source = NULL;
    TRY(nib_store_map(context, checkpoint, path, &source));
    size_t mark = nib_byte_order_mark(source);
    TRY(nib_json_document(context, source, mark, source->size - mark, read_index_member, &index));
    if (checkpoint->tensors.count) return NIB_OK;
    return FAIL_IN(context, path, NIB_BAD_FILE, "the \"weight_map\" is missing or empty");
}

static nib_status find_entry_point(nib_context *context, DIR *listing, const char *folder,
                                   char path[PATH_MAX]) {
    for (size_t i = 0; i < sizeof ENTRY_POINTS / sizeof *ENTRY_POINTS; i++) {
        size_t matches = 0;
        rewinddir(listing);
        for (const struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
            if (fnmatch(ENTRY_POINTS[i], entry->d_name, FNM_PERIOD) != 0) continue;
            TRY(nib_join(context, folder, strlen(folder), entry->d_name, path));
            matches++;
        }
        if (matches && is_one_of_several(path))
            return FAIL_IN(context, folder, NIB_BAD_FILE,
                           "it holds shards but no %s, so the model may be incomplete",
                           ENTRY_POINTS[0]);
        if (matches == 1) return NIB_OK;
        if (matches > 1)
            return FAIL_IN(context, folder, NIB_BAD_FILE,
                           "%zu files match %s, and there is no %s: name the one to open", matches,
                           ENTRY_POINTS[i], ENTRY_POINTS[0]);
    }
    return FAIL_IN(context, folder, NIB_IO_ERROR, "the folder holds no safetensors file");
}

static nib_status read_file(nib_context *context, nib_checkpoint *checkpoint, const char *path) {
    const char *slash = strrchr(path, '/');
    char *folder = nib_store_named(context, checkpoint, 0, slash ? path : ".");
    if (!folder) return NIB_OUT_OF_MEMORY;
    if (slash) folder[slash == path ? 1 : slash - path] = '\0';
    checkpoint->config.folder = folder;
    if (fnmatch("*.json", path, 0) == 0) return read_index(context, checkpoint, path);
    return nib_read_safetensors(context, checkpoint, path);
}

// In a Hugging Face cache, a model's folder names its current snapshot in refs/main. Any other path
// is left as it is.
static nib_status follow_cache(nib_context *context, nib_checkpoint *checkpoint, const char *path,
                               char followed[PATH_MAX]) {
    enum { MOST_COMMIT_BYTES = 64 };
    TRY(nib_join(context, path, strlen(path), "snapshots", followed));
    bool has_snapshots = access(followed, F_OK) == 0;
    TRY(nib_join(context, path, strlen(path), "refs/main", followed));
    if (!has_snapshots || access(followed, F_OK) != 0)
        return nib_join(context, "", 0, path, followed);

    const struct source *reference = NULL;
    TRY(nib_store_map(context, checkpoint, followed, &reference));
    char name[sizeof "snapshots/" + MOST_COMMIT_BYTES] = "snapshots/",
                                    *commit = name + strlen(name);
    if (reference->size && reference->size <= MOST_COMMIT_BYTES)
        memcpy(commit, reference->bytes, reference->size);
    commit[strcspn(commit, " \r\n")] = '\0';
    if (!*commit || strpbrk(commit, "./"))
        return FAIL_IN(context, reference->path, NIB_BAD_FILE,
                       QUOTED " is not the name of a snapshot", commit);
    return nib_join(context, path, strlen(path), name, followed);
}

// Saving over an older model leaves both, and loaders differ in which they take.
static nib_status refuse_rival(nib_context *context, const nib_checkpoint *checkpoint,
                               const char *folder) {
    char single[PATH_MAX];
    TRY(nib_join(context, folder, strlen(folder), ENTRY_POINTS[1], single));
    if (nib_store_source(checkpoint, single) || access(single, F_OK) != 0) return NIB_OK;
    return FAIL_IN(context, folder, NIB_BAD_FILE,
                   "it holds two models, in %s and in the shards of %s: name the one to open",
                   ENTRY_POINTS[1], ENTRY_POINTS[0]);
}

nib_status nib_read_files(nib_context *context, nib_checkpoint *checkpoint, const char *given) {
    char path[PATH_MAX], entry_point[PATH_MAX];
    TRY(follow_cache(context, checkpoint, given, path));
    DIR *listing = opendir(path);
    if (!listing && errno == ENOTDIR) return read_file(context, checkpoint, path);
    if (!listing) return nib_system_error(context, path);

    nib_status status = find_entry_point(context, listing, path, entry_point);
    closedir(listing);
    TRY(status);
    TRY(read_file(context, checkpoint, entry_point));
    return refuse_rival(context, checkpoint, path);
}
