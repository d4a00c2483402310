// Times importing and exporting against memcpy, and loading against reading the file.
// It is not a test: build the target checkpoint_speed, and give it a thread count.
#include "models.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { RUNS = 5, LAYERS = 8 };

static const struct {
    const char *convention, *format, *settings;
} CASES[] = {
    {"gptq", "int4-g128", "'gptq', 'bits': 4, 'group_size': 128, 'sym': true"},
    {"gptq", "uint4-g32", "'gptq', 'bits': 4, 'group_size': 32"},
    {"awq", "uint4-g128", "'awq', 'bits': 4, 'group_size': 128"},
    {"compressed-tensors", "uint4-g128",
     "'compressed-tensors', 'format': 'pack-quantized', 'config_groups': {'a': {'targets': [], "
     "'weights': {'num_bits': 4, 'group_size': 128, 'symmetric': false}}}"},
    {"modelopt", "nvfp4", "'modelopt', 'quant_algo': 'NVFP4'"},
};

static const int64_t SHAPES[][2] = {{768, 2048}, {4096, 4096}, {5760, 2944}, {14336, 4096}};

static struct {
    nib_quantized weight;
    nib_stored stored;
    char *memory, *source;
    size_t bytes, total;
    const char *folder;
} job;

static double best_time(void (*step)(void)) {
    double best = 1e9;
    for (int run = 0; run < RUNS; run++) {
        struct timespec begin, end;
        clock_gettime(CLOCK_MONOTONIC, &begin);
        step();
        clock_gettime(CLOCK_MONOTONIC, &end);
        double seconds =
            (double)(end.tv_sec - begin.tv_sec) + (double)(end.tv_nsec - begin.tv_nsec) * 1e-9;
        if (seconds < best) best = seconds;
    }
    return best;
}

static void copy(void) {
    size_t threads = (size_t)nib_threads(context), share = job.total / threads;
#pragma omp parallel for num_threads(threads)
    for (size_t i = 0; i < threads; i++)
        memcpy(job.memory + i * share, job.source + i * share, share);
}

static void export(void) { OK(nib_export(context, &job.weight, &job.stored, 0, 0)); }

static void import(void) {
    OK(nib_import(context, &job.stored, NULL, job.memory, job.bytes, &(nib_quantized){0}));
}

static void read_into(char *memory, size_t bytes) {
    char path[64];
    (void)snprintf(path, sizeof path, "%s/model.safetensors", job.folder);
    int file = open(path, O_RDONLY);
    if (file < 0 || !memory) abort();
    while (read(file, memory, bytes) > 0) {
    }
    close(file);
}

// Into new memory, as any loader must.
static void read_file(void) {
    size_t bytes = 2 * LAYERS * job.total;
    char *memory = malloc(bytes);
    read_into(memory, bytes);
    free(memory);
}

// Through one small buffer, keeping nothing, which is the least that reading can cost.
static void scan_file(void) {
    static char buffer[1 << 20];
    read_into(buffer, sizeof buffer);
}

static void load(void) {
    nib_checkpoint *checkpoint = NULL;
    nib_weight *weights[LAYERS];
    OK(nib_checkpoint_open(context, job.folder, &checkpoint));
    for (size_t i = 0; i < LAYERS; i++)
        OK(nib_layers_pack(context, &(const nib_layer *){nib_checkpoint_layer_at(checkpoint, i)}, 1,
                           NULL, &weights[i]));
    nib_checkpoint_close(checkpoint);
    for (size_t i = 0; i < LAYERS; i++) nib_weight_destroy(weights[i]);
}

static void prepare(size_t index, const int64_t shape[2]) {
    nib_plane_sizes sizes;
    job.weight =
        new_quantized((struct variant){CASES[index].format, NIB_F16}, 1, shape[0], shape[1]);
    if (job.weight.zeros.data)
        memset(job.weight.zeros.data, 7, (size_t)job.weight.zeros.expert_bytes);
    job.stored = allocate_stored(request_for(CASES[index].convention, &job.weight, false));
    OK(nib_quantized_sizes(context, &job.weight, &sizes));
    OK(nib_import_size(context, &job.stored, NULL, &job.bytes));
    job.total = (size_t)sizes.total_bytes;
    job.memory = new_buffer((int64_t)(job.bytes + job.total), 64);
    job.source = new_buffer(sizes.total_bytes, 64);
}

static void save_layers(size_t index) {
    char text[256];
    for (int i = 0; i < LAYERS; i++) {
        (void)snprintf(text, sizeof text, "layers.%d", i);
        for (int role = 0; role < NIB_ROLES; role++)
            if (job.stored.tensors[role].dtype) add_tensor(text, job.stored.tensors[role]);
    }
    (void)snprintf(text, sizeof text, "{'quantization_config': {'quant_method': %s}}",
                   CASES[index].settings);
    job.folder = save_model(text);
}

int main(int count, char **arguments) {
    nib_context_options options = {sizeof options,
                                   count > 1 ? (int)strtol(arguments[1], NULL, 10) : 0};
    OK(nib_context_create(&options, &context));
    set_placement(BEGIN_AT_GUARD);
    for (size_t i = 0; i < COUNT(CASES); i++)
        for (size_t j = 0; j < COUNT(SHAPES); j++) {
            prepare(i, SHAPES[j]);
            double copying = best_time(copy), exporting = best_time(export),
                   importing = best_time(import);
            save_layers(i);
            double reading = best_time(read_file), scanning = best_time(scan_file),
                   loading = best_time(load);
            printf("%-18s %-10s %5d x %4d  memcpy %3.0f GB/s  export %.1fx  import %.1fx  load "
                   "%4.1f GB/s, %.1fx read, %.1fx scan\n",
                   CASES[i].convention, CASES[i].format, (int)SHAPES[j][0], (int)SHAPES[j][1],
                   (double)job.total / copying * 1e-9, exporting / copying, importing / copying,
                   LAYERS * (double)job.total / loading * 1e-9, loading / reading,
                   loading / scanning);
            release_all();
        }
    remove_model();
    nib_context_destroy(context);
}
