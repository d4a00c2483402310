#include "scene.h"

#include "models.h"

#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define LLAMA                                                                                      \
    "'model_type': 'llama', 'architectures': ['LlamaForCausalLM'], 'rms_norm_eps': 1e-06, "        \
    "'_name_or_path': 'a name that is longer than the buffer which the parser begins with'"

static const char FLOAT_CONFIG[] = "{" LLAMA "}";
static const char GPTQ_CONFIG[] =
    "{" LLAMA ", 'quantization_config': {'quant_method': 'gptq', 'bits': 4, 'group_size': 32, "
    "'sym': false, 'checkpoint_format': 'gptq_v2', 'meta': {'quantizer': ['gptqmodel:2.0']}}}";

static struct scene scene;
static char root[32];

void new_folder(char path[PATH_MAX]) {
    (void)snprintf(path, PATH_MAX, "%s/XXXXXX", root);
    assert_non_null(mkdtemp(path));
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    return remove(path);
}

void remove_tree(const char *path) { (void)nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS); }

static void add_side_file(const char *folder, const char *name) {
    char path[2 * PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    *strrchr(path, '/') = '\0';
    (void)mkdir(path, 0700);
    path[strlen(path)] = '/';
    FILE *file = fopen(path, "w");
    assert_true(file && fputs("{}", file) >= 0 && fclose(file) == 0);
}

static void keep_model(struct model *model, const char *config, const char *target) {
    new_folder(model->folder);
    assert_int_equal(rename(save_model(config), model->folder), 0);
    add_side_file(model->folder, "tokenizer.json");
    add_side_file(model->folder, "additional_chat_templates/tools.jinja");
    OK(nib_checkpoint_open(context, model->folder, &model->checkpoint));
    model->target = target;
}

static void make_models(int64_t side) {
    static const char *const NAMES[] = {"model.layers.0.mlp.gate_proj",
                                        "model.layers.0.mlp.up_proj"};
    char name[64];
    for (size_t i = 0; i < COUNT(NAMES); i++) {
        nib_matrix floats = random_matrix(NIB_BF16, side, side);
        (void)snprintf(name, sizeof name, "%s.weight", NAMES[i]);
        add_floats(name, &floats, 0);
    }
    keep_model(&scene.float_model, FLOAT_CONFIG, "nvfp4");
    for (size_t i = 0; i < COUNT(NAMES); i++) {
        nib_quantized weight =
            random_quantized((struct variant){"uint4-g32", NIB_F16}, 1, side, side);
        add_layer(NAMES[i], "gptq-v2", &weight);
    }
    keep_model(&scene.quantized_model, GPTQ_CONFIG, "compressed-tensors");
}

struct scene *new_scene(int64_t side) {
    (void)snprintf(root, sizeof root, "scene-XXXXXX");
    assert_non_null(mkdtemp(root));
    struct variant variant = {"uint4-g64", NIB_F16, true};
    scene.workload = new_workload(variant, (struct shape){side / 16, side / 2 + 3, side, 3, 2});
    scene.stack = random_quantized(variant, 2, side, side);
    scene.floats = random_matrix(NIB_BF16, side, side);
    scene.perm = new_buffer(side * 4, 4);
    for (int64_t k = 0; k < side; k++) scene.perm[k] = (int32_t)(side - 1 - k);
    make_models(side);
    return &scene;
}

bool use_fixture(struct scene *changed, size_t index) {
    struct model *model = &changed->quantized_model;
    glob_t found;
    assert_int_equal(glob(FIXTURES "/[!f]*", 0, NULL, &found), 0); // leaves out float-llama
    assert_int_equal(glob(FIXTURES "/fp8*", GLOB_APPEND, NULL, &found), 0);
    bool exists = index < found.gl_pathc;
    if (exists) (void)snprintf(model->folder, PATH_MAX, "%s", found.gl_pathv[index]);
    globfree(&found);
    if (!exists) return false;
    nib_checkpoint_close(model->checkpoint);
    OK(nib_checkpoint_open(context, model->folder, &model->checkpoint));
    return true;
}

int end_scene_test(void **state) {
    nib_checkpoint_close(scene.float_model.checkpoint);
    nib_checkpoint_close(scene.quantized_model.checkpoint);
    scene = (struct scene){0};
    remove_tree(root);
    return end_test(state);
}
