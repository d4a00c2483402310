#include "rewrite/side_files.h"

#include "checkpoint/names.h"
#include "rewrite/job.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

static const char SIDE_FILES[] = "*.json *.txt *.model *.model.v* *.tiktoken *.spm *.vocab *.codes "
                                 "*.jinja *.py *.md LICENSE* LICENCE* NOTICE* USE_POLICY*";
static const char QUANTIZATION_CONFIGS[] = "*quant_config.json quantiz*_config.json";

// These describe the input's weights, and would mislead a loader.
static const char STALE_FILES[] = "config.json params.json *.index.json";

bool nib_is_checkpoint_file(const char *name) {
    return is_among(name, "*.safetensors recipe.yaml .gitattributes .DS_Store") ||
           (name[0] != '.' && is_among(name, SIDE_FILES));
}

// A downloaded folder could hold a link to a private file, which a copy would publish. So a link
// must stay in the folder, or lead to a cache's blob or to a tokenizer of the same name.
static bool is_safe_to_follow(const char *path, const char *folder) {
    char target[PATH_MAX];
    if (!realpath(path, target)) return false;
    const char *name = last_part(path, '/');
    return nib_is_within(target, folder) || is_among(target, "*/blobs/*") ||
           (same(last_part(target, '/'), name) &&
            is_among(name,
                     "*tokenizer* *_tokens* vocab* merges* *piece* *processor* chat_template* "
                     "generation_config.json modeling_*.py configuration_*.py"));
}

static nib_status copy_file(struct job *job, const char *name) {
    const char *folder = job->config->folder;
    struct source source = {.path = nib_pool_print(&job->pool, "%s/%s", folder, name)};
    NEED(source.path);
    struct stat status;
    if (stat(source.path, &status) != 0) return nib_system_error(job->context, source.path);
    if (!S_ISREG(status.st_mode)) return NIB_OK;
    TRY(nib_folder_spare(&job->folder, source.path));
    if (!is_safe_to_follow(source.path, folder))
        return nib_report_note(job->report, name, "not copied: it is a link out of the folder");
    TRY(nib_source_map(job->context, &source));
    nib_status added = nib_folder_add(&job->folder, name, source.bytes, source.size);
    nib_source_unmap(&source);
    return added;
}

static nib_status copy_folder(struct job *job, const char *inner, bool with_quantization_configs) {
    const char *path = nib_pool_print(&job->pool, "%s/%s", job->config->folder, inner);
    NEED(path);
    DIR *listing = opendir(path);
    if (!listing && *inner && (errno == ENOENT || errno == ENOTDIR)) return NIB_OK;
    if (!listing) return nib_system_error(job->context, path);
    nib_status status = NIB_OK;
    for (const struct dirent *entry = readdir(listing); entry && status == NIB_OK;
         entry = readdir(listing)) {
        const char *name = entry->d_name;
        if (name[0] == '.' || !is_among(name, SIDE_FILES) || is_among(name, STALE_FILES)) continue;
        if (is_among(name, QUANTIZATION_CONFIGS) && !with_quantization_configs) continue;
        name = nib_pool_print(&job->pool, "%s%s", inner, name);
        status = name ? copy_file(job, name) : NIB_OUT_OF_MEMORY;
    }
    closedir(listing);
    return status;
}

nib_status nib_copy_side_files(struct job *job, bool with_quantization_configs) {
    // Without a config, the weights may be lying among files that have nothing to do with them.
    if (!job->config->text && !with_quantization_configs)
        return nib_report_note(job->report, NULL,
                               "the input has no config.json, so no other file was copied");
    TRY(copy_folder(job, "", with_quantization_configs));
    return copy_folder(job, TEMPLATE_FOLDER "/", false);
}
