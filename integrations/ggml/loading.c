#include "loading.h"

#include "stream.h"

#include <dlfcn.h>
#include <stdio.h>

static bool has_openmp(ggml_backend_reg_t cpu) {
    ggml_backend_get_features_t get_features =
        (ggml_backend_get_features_t)ggml_backend_reg_get_proc_address(cpu,
                                                                       "ggml_backend_get_features");
    if (!get_features) return false;
    for (const struct ggml_backend_feature *feature = get_features(cpu); feature->name; feature++)
        if (strcmp(feature->name, "OPENMP") == 0) return true;
    return false;
}

// ggml's private structs may change with any minor version, as well as with the API's.
const char *ggml_nibblas_refusal(void) {
    static _Thread_local char message[400];
    ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
    if (!cpu) return "ggml's CPU back end must be loaded first";
    if (cpu->api_version != GGML_BACKEND_API_VERSION ||
        strncmp(ggml_version(), GGML_SERIES ".", strlen(GGML_SERIES ".")) != 0) {
        (void)snprintf(message, sizeof message,
                       "the back end was built for ggml " GGML_SERIES " with API version %d, but "
                       "this is ggml %s with API version %d. Build it again with CMake's "
                       "NIBBLAS_LLAMA_CPP set to the source of this llama.cpp",
                       GGML_BACKEND_API_VERSION, ggml_version(), cpu->api_version);
        return message;
    }
    if (has_openmp(cpu)) return read_precision(&(nib_precision){NIB_FAST});
    return "this ggml was built without OpenMP, so its idle threads would spin beside ours. Build "
           "llama.cpp with -DGGML_OPENMP=ON, its default";
}

// Most builds of llama.cpp's server and CLI never read GGML_BACKEND_PATH, so LD_PRELOAD works too.
// Only that puts our symbols in the program's scope. It also reaches programs that have no ggml.
__attribute__((constructor)) static void register_if_preloaded(void) {
    void *program = dlopen(NULL, RTLD_LAZY);
    bool preloaded = dlsym(program, "ggml_nibblas_refusal") && dlsym(program, "ggml_backend_load");
    (void)dlclose(program);
    if (!preloaded) return;
    // llama.cpp loads the others only if it finds none registered.
    if (!ggml_backend_reg_count()) ggml_backend_load_all();
    ggml_backend_register(ggml_backend_init());
}
