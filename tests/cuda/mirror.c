#include "mirror.h"

#include "output.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_KEPT = 4096, UNWRITTEN = 0xFF };

static struct {
    void *memory;
    void (*release)(void *memory);
} kept[MOST_KEPT];
static size_t kept_count;

static void *keep(void *memory, void (*release)(void *memory)) {
    if (kept_count == MOST_KEPT) DIE(EXIT_TROUBLE, "more than %d mirrors", MOST_KEPT);
    kept[kept_count].memory = memory;
    kept[kept_count++].release = release;
    return memory;
}

void release_mirrors(void) {
    for (; kept_count; kept_count--) kept[kept_count - 1].release(kept[kept_count - 1].memory);
}

void *keep_on_host(void *memory) { return keep(memory, free); }
void *new_on_device(size_t bytes) { return keep(device_allocate(bytes), device_release); }

void *to_device(const void *host, size_t bytes) {
    if (!host) return NULL;
    void *device = new_on_device(bytes);
    copy_to_device(device, host, bytes);
    return device;
}

void *to_host(const void *device, size_t bytes) {
    void *host = keep_on_host(allocate(1, (int64_t)bytes, 1));
    copy_to_host(host, device, bytes);
    return host;
}

// ---- Rows with gaps between them ---------------------------------------------------------------

struct rows {
    char *device;
    int64_t count, bytes, stride;
};

static size_t span(struct rows rows) {
    return rows.count ? (size_t)((rows.count - 1) * rows.stride + rows.bytes) : 0;
}

static struct rows new_rows(int64_t count, int64_t bytes, int64_t element, enum layout layout) {
    struct rows rows = {NULL, count, bytes, bytes};
    if (layout != COMPACT) rows.stride = (bytes / 16 + 1) * 16;
    int64_t skew = layout == ASKEW ? element : 0;
    rows.stride += skew;
    rows.device = (char *)new_on_device(span(rows) + (size_t)skew) + skew;
    return rows;
}

static void write_rows(struct rows rows, const char *compact) {
    char *staged = memset(allocate(1, (int64_t)span(rows), 1), UNWRITTEN, span(rows));
    for (int64_t row = 0; row < rows.count; row++)
        memcpy(staged + row * rows.stride, compact + row * rows.bytes, (size_t)rows.bytes);
    copy_to_device(rows.device, staged, span(rows));
    free(staged);
}

static void read_rows(struct rows rows, char *compact) {
    uint8_t *staged = allocate(1, (int64_t)span(rows), 1);
    copy_to_host(staged, rows.device, span(rows));
    for (int64_t row = 0; row < rows.count; row++) {
        memcpy(compact + row * rows.bytes, staged + row * rows.stride, (size_t)rows.bytes);
        for (int64_t at = rows.bytes; row > 0 && at < rows.stride; at++)
            if (staged[(row - 1) * rows.stride + at] != UNWRITTEN)
                DIE(EXIT_WRONG_RESULT, "the gap before row %" PRId64 " has been written", row);
    }
    free(staged);
}

// ---- Matrices ----------------------------------------------------------------------------------

static struct rows rows_of(const nib_matrix *device) {
    int64_t element = (int64_t)dtype_bytes(device->dtype);
    return (struct rows){device->data, device->rows, device->columns * element,
                         device->stride * element};
}

nib_matrix new_device_matrix(nib_dtype dtype, int64_t rows, int64_t columns, enum layout layout) {
    int64_t element = (int64_t)dtype_bytes(dtype);
    struct rows made = new_rows(rows, columns * element, element, layout);
    return (nib_matrix){made.device, dtype, rows, columns, made.stride / element};
}

nib_matrix matrix_to_device(const nib_matrix *compact, enum layout layout) {
    if (!compact->data) return *compact;
    nib_matrix device = new_device_matrix(compact->dtype, compact->rows, compact->columns, layout);
    write_rows(rows_of(&device), compact->data);
    return device;
}

nib_matrix matrix_to_host(const nib_matrix *device) {
    nib_matrix host = new_matrix(device->dtype, device->rows, device->columns);
    read_rows(rows_of(device), keep_on_host(host.data));
    return host;
}

nib_routing routing_to_device(const nib_routing *host) {
    size_t bytes = (size_t)(host->tokens * host->top_k) * sizeof(float);
    return (nib_routing){to_device(host->ids, bytes), to_device(host->weights, bytes), host->tokens,
                         host->top_k};
}

// ---- Quantized weights -------------------------------------------------------------------------

nib_quantized new_device_planes(const struct layer *layer, enum layout layout) {
    nib_quantized device = layer->quantized;
    for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++) {
        nib_plane_extent extent = layer->sizes.planes[role];
        if (!extent.entry) continue;
        struct rows rows =
            new_rows(device.experts * extent.rows, extent.row_bytes, (extent.entry_bits + 7) / 8,
                     role == NIB_PLANE_GLOBAL_SCALE ? COMPACT : layout);
        nib_quantized_set_plane(&device, role,
                                (nib_plane){rows.device, rows.stride, extent.rows * rows.stride});
    }
    return device;
}

static void copy_planes(const nib_quantized *device, const struct layer *layer, bool to_the_host) {
    for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++) {
        nib_plane plane = nib_quantized_plane(device, role);
        nib_plane_extent extent = layer->sizes.planes[role];
        char *host = nib_quantized_plane(&layer->quantized, role).data;
        struct rows rows = {plane.data, device->experts * extent.rows, extent.row_bytes,
                            plane.row_bytes ? plane.row_bytes : extent.row_bytes};
        if (extent.entry && to_the_host) read_rows(rows, host);
        if (extent.entry && !to_the_host) write_rows(rows, host);
    }
}

nib_quantized planes_to_device(const struct layer *layer, enum layout layout) {
    nib_quantized device = new_device_planes(layer, layout);
    copy_planes(&device, layer, false);
    return device;
}

void planes_to_host(const nib_quantized *device, const struct layer *layer) {
    copy_planes(device, layer, true);
}
