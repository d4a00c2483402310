#include "container/files.h"

#include "container/foreign.h"
#include "container/gguf.h"
#include "container/json_reader.h"
#include "container/safetensors.h"
#include "conventions/names.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// What a folder is opened by, in order of preference.
static const char *const ENTRY_POINTS[] = {"model.safetensors.index.json", "model.safetensors",
                                           "*.safetensors.index.json", "*.safetensors"};

static const char ADAPTER[] = "adapter_model.safetensors";

struct index {
    nib_checkpoint *checkpoint;
    size_t folder_length; // of the index's own path, up to and including its last slash
    member_reader *read_placement;
    bool names_single, names_present, names_absent; // model.safetensors, and other shards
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

static nib_status read_shard(struct json_reader *reader, const char *name,
                             const struct index *index, char path[PATH_MAX]) {
    const char *shard = NULL;
    TRY(nib_json_string(reader, name, &shard));
    if (!stays_in_folder(shard))
        return MALFORMED(reader, "the shard " QUOTED " is not a file within the folder", shard);
    return nib_join(reader->context, reader->mapping->path, index->folder_length, shard, path);
}

// A link to nothing counts as present, since it is a download that was cut short.
static nib_status look_for_shard(struct json_reader *reader, const char *name, void *state) {
    struct index *index = state;
    char path[PATH_MAX];
    TRY(read_shard(reader, name, index, path));
    if (same(path + index->folder_length, ENTRY_POINTS[1]))
        index->names_single = true;
    else if (!index->names_present)
        *(lstat(path, &(struct stat){0}) == 0 ? &index->names_present : &index->names_absent) =
            true;
    return NIB_OK;
}

static nib_status read_placement(struct json_reader *reader, const char *name, void *state) {
    const struct index *index = state;
    char path[PATH_MAX];
    TRY(read_shard(reader, name, index, path));
    if (!nib_find_mapping(index->checkpoint, path))
        TRY(nib_read_safetensors(reader->context, index->checkpoint, path));
    const nib_tensor *tensor = nib_checkpoint_tensor(index->checkpoint, name);
    if (tensor && strcmp(tensor->file, path) == 0) return NIB_OK;
    return MALFORMED(reader, "tensor " QUOTED " is not in its shard " QUOTED, name,
                     path + index->folder_length);
}

static nib_status read_index_member(struct json_reader *reader, const char *key, void *state) {
    const struct index *index = state;
    if (same(key, "weight_map")) return nib_json_object(reader, key, index->read_placement, state);
    return nib_json_field(reader);
}

static nib_status walk_index(nib_context *context, const char *path, struct index *index) {
    const struct mapping *mapping = nib_find_mapping(index->checkpoint, path);
    if (!mapping) TRY(nib_add_mapping(context, index->checkpoint, path, &mapping));
    TRY(nib_refuse_lfs_pointer(context, mapping));
    index->folder_length = (size_t)(last_part(path, '/') - path);
    size_t mark = nib_byte_order_mark(mapping);
    return nib_json_document(context, mapping, mark, mapping->size - mark, read_index_member,
                             index);
}

static nib_status read_index(nib_context *context, nib_checkpoint *checkpoint, const char *path) {
    TRY(walk_index(context, path, &(struct index){checkpoint, .read_placement = read_placement}));
    if (checkpoint->tensors.count) return NIB_OK;
    return FAIL_IN(context, path, NIB_BAD_FILE, "the \"weight_map\" is missing or empty");
}

static bool are_parts_of_one(const char *one, const char *other) {
    size_t length = strlen(one), numbers = strlen("00001-of-00002.gguf");
    return is_among(one, "*-[0-9]*-of-[0-9]*.gguf") && length > numbers &&
           strlen(other) == length && strncmp(one, other, length - numbers) == 0 &&
           same(last_part(one, '-'), last_part(other, '-'));
}

// A split file counts once, by any of its parts. A projector for images, or an importance matrix,
// only goes with a model.
static nib_status find_gguf(nib_context *context, DIR *listing, const char *folder,
                            char path[PATH_MAX]) {
    char found[NAME_MAX + 1] = "";
    rewinddir(listing);
    for (const struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
        const char *name = entry->d_name;
        if (!is_among(name, "[!.]*.gguf") || is_among(name, "*mmproj* imatrix* *.imatrix.gguf"))
            continue;
        if (*found && !are_parts_of_one(found, name))
            return FAIL_IN(context, folder, NIB_BAD_FILE,
                           "it holds several models, such as " QUOTED " and " QUOTED
                           ": name the one to open",
                           found, name);
        if (!*found || strcmp(name, found) < 0) (void)snprintf(found, sizeof found, "%s", name);
    }
    *path = '\0';
    return *found ? nib_join(context, folder, strlen(folder), found, path) : NIB_OK;
}

// Without a model, it names what the folder has instead. An adapter is opened only by itself.
static nib_status fall_back(nib_context *context, DIR *listing, const char *folder,
                            char path[PATH_MAX]) {
    TRY(find_gguf(context, listing, folder, path));
    if (*path) return NIB_OK;
    rewinddir(listing);
    for (const struct dirent *entry = readdir(listing); entry; entry = readdir(listing))
        TRY(nib_refuse_foreign_name(context, folder, entry->d_name));
    TRY(nib_join(context, folder, strlen(folder), ADAPTER, path));
    if (lstat(path, &(struct stat){0}) == 0) return NIB_OK;
    return FAIL_IN(context, folder, NIB_IO_ERROR,
                   "the folder holds no safetensors file, and no GGUF model");
}

static nib_status find_entry_point(nib_context *context, DIR *listing, const char *folder,
                                   char path[PATH_MAX]) {
    for (size_t i = 0; i < sizeof ENTRY_POINTS / sizeof *ENTRY_POINTS; i++) {
        size_t matches = 0;
        rewinddir(listing);
        for (const struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
            if (fnmatch(ENTRY_POINTS[i], entry->d_name, FNM_PERIOD) != 0 ||
                same(entry->d_name, ADAPTER))
                continue;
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
    return fall_back(context, listing, folder, path);
}

static nib_status read_file(nib_context *context, nib_checkpoint *checkpoint, const char *path) {
    const char *slash = strrchr(path, '/');
    char *folder = nib_pool_copy(&checkpoint->pool, slash ? path : ".");
    NEED(folder);
    if (slash) folder[slash == path ? 1 : slash - path] = '\0';
    checkpoint->config.folder = folder;
    if (fnmatch("*.json", path, 0) == 0) return read_index(context, checkpoint, path);
    const struct mapping *mapping = NULL;
    TRY(nib_add_mapping(context, checkpoint, path, &mapping));
    if (nib_is_gguf(mapping)) return nib_read_gguf(context, checkpoint, mapping);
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

    const struct mapping *reference = NULL;
    TRY(nib_add_mapping(context, checkpoint, followed, &reference));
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
    if (nib_find_mapping(checkpoint, single) || access(single, F_OK) != 0) return NIB_OK;
    return FAIL_IN(context, folder, NIB_BAD_FILE,
                   "it holds two models, in %s and in the shards of %s: name the one to open",
                   ENTRY_POINTS[1], ENTRY_POINTS[0]);
}

// The number of shards, if the folder has as many as their names say; otherwise 0.
static long count_numbered(DIR *listing) {
    long present = 0, total = 0;
    rewinddir(listing);
    for (const struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
        if (!is_among(entry->d_name, "model-[0-9]*-of-[0-9]*.safetensors")) continue;
        present++;
        total = strtol(last_part(entry->d_name, '-'), NULL, 10);
    }
    return present == total ? total : 0;
}

static nib_status read_numbered(nib_context *context, nib_checkpoint *checkpoint,
                                const char *folder, long count) {
    for (long i = 1; i <= count; i++) {
        char name[NAME_MAX], path[PATH_MAX];
        (void)snprintf(name, sizeof name, "model-%05ld-of-%05ld.safetensors", i, count);
        TRY(nib_join(context, folder, strlen(folder), name, path));
        TRY(nib_read_safetensors(context, checkpoint, path));
    }
    return NIB_OK;
}

// Converters copy the original's index along with its other files. Such an index names no shard
// that is there, and the model is in one file, or in another number of shards.
static nib_status read_folder(nib_context *context, nib_checkpoint *checkpoint, DIR *listing,
                              const char *folder) {
    char entry_point[PATH_MAX], single[PATH_MAX];
    TRY(find_entry_point(context, listing, folder, entry_point));
    TRY(nib_join(context, folder, strlen(folder), ENTRY_POINTS[1], single));
    bool is_index = same(last_part(entry_point, '/'), ENTRY_POINTS[0]);
    struct index index = {checkpoint, .read_placement = look_for_shard};
    if (is_index && access(single, F_OK) == 0) {
        TRY(walk_index(context, entry_point, &index));
        if (!index.names_present && !(index.names_single && index.names_absent))
            return read_file(context, checkpoint, single);
    }
    nib_status status = read_file(context, checkpoint, entry_point);
    if (status == NIB_OK) return refuse_rival(context, checkpoint, folder);
    long shards = is_index && status == NIB_IO_ERROR ? count_numbered(listing) : 0;
    if (shards) TRY(walk_index(context, entry_point, &index));
    bool is_stale = shards && !index.names_present && !index.names_single;
    return is_stale ? read_numbered(context, checkpoint, folder, shards) : status;
}

nib_status nib_read_files(nib_context *context, nib_checkpoint *checkpoint, const char *given) {
    char path[PATH_MAX];
    TRY(follow_cache(context, checkpoint, given, path));
    DIR *listing = opendir(path);
    if (!listing && errno == ENOTDIR) return read_file(context, checkpoint, path);
    if (!listing) return nib_system_error(context, path);
    nib_status status = read_folder(context, checkpoint, listing, path);
    closedir(listing);
    return status;
}
