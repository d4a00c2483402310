// The device that ggml registers: an accelerator, which llama.cpp offers each weight to.
#include "buffers.h"
#include "loading.h"
#include "stream.h"

static const char *get_name(ggml_backend_dev_t device) { return (void)device, "nibblas"; }

static const char *get_description(ggml_backend_dev_t device) {
    return (void)device, "nibblas " NIB_VERSION ", on the CPU";
}

// It has no memory but the host's.
static void get_memory(ggml_backend_dev_t device, size_t *available, size_t *total) {
    (void)device;
    *available = *total = 0;
}

static enum ggml_backend_dev_type get_type(ggml_backend_dev_t device) {
    return (void)device, GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

static void get_props(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties) {
    *properties = (struct ggml_backend_dev_props){.name = get_name(device),
                                                  .description = get_description(device),
                                                  .type = get_type(device),
                                                  .caps.mmap_support = true};
}

static ggml_backend_buffer_type_t get_buffer_type(ggml_backend_dev_t device) {
    return (void)device, &weight_buffers;
}

// llama.cpp asks with a trial of the operation that a weight is for. It holds an embedding that is
// also the head only once if both are ours, and it asks about the embedding first.
static bool wants_weight(ggml_backend_dev_t device, const struct ggml_tensor *trial) {
    (void)device;
    bool embeds =
        trial->op == GGML_OP_GET_ROWS && strcmp(trial->src[0]->name, "token_embd.weight") == 0;
    if (!(embeds || is_product(trial)) || !packed_bytes(trial->src[0])) return false;
    expect_buffer();
    return true;
}

static bool reads_buffers(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    (void)device;
    return is_our_buffer_type(type) || ggml_backend_buft_is_host(type);
}

static struct ggml_backend_device the_device = {
    .iface = {.get_name = get_name,
              .get_description = get_description,
              .get_memory = get_memory,
              .get_type = get_type,
              .get_props = get_props,
              .init_backend = open_stream,
              .get_buffer_type = get_buffer_type,
              .supports_op = wants_weight,
              .supports_buft = reads_buffers},
};

static const char *get_registered_name(ggml_backend_reg_t registration) {
    return (void)registration, get_name(&the_device);
}

static size_t count_devices(ggml_backend_reg_t registration) { return (void)registration, 1; }

static ggml_backend_dev_t get_device(ggml_backend_reg_t registration, size_t index) {
    return (void)registration, (void)index, &the_device;
}

ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg registration = {
        .api_version = GGML_BACKEND_API_VERSION,
        .iface = {.get_name = get_registered_name,
                  .get_device_count = count_devices,
                  .get_device = get_device,
                  .get_proc_address = find_setting},
    };
    const char *refusal = ggml_nibblas_refusal();
    if (refusal) {
        GGML_LOG_ERROR("nibblas: %s\n", refusal);
        return NULL;
    }
    the_device.reg = &registration;
    weight_buffers.device = &the_device;
    return &registration;
}
