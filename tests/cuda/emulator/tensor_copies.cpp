// Tensor maps, within the limits of cuTensorMapEncodeTiled, and tensor and bulk copies.
#include "device_memory.h"
#include "mbarriers.h"
#include "shared_memory.h"
#include "swizzle.h"
#include "threads.h"

#include <algorithm>
#include <cstring>

using namespace emulator;

namespace {

static_assert(sizeof(tensor_shape) <= sizeof(tensor_map), "a map here is its shape");

const char *broken_limit(const tensor_shape &shape) {
    if (shape.element_bytes != 2 && shape.element_bytes != 8) return "elements of 2 or 8 bytes";
    if (shape.axes < 1 || shape.axes > MOST_AXES) return "1 to 5 axes";
    if (!is_device_memory(shape.data) || uintptr_t(shape.data) % CHUNK_BYTES)
        return "device memory that is aligned to 16 bytes";
    int64_t box_bytes = shape.element_bytes;
    for (int axis = 0; axis < shape.axes; axis++) {
        int64_t size = shape.sizes[axis], stride = shape.strides[axis];
        if (size < 1 || size > int64_t(1) << 32) return "sizes of 1 to 2^32";
        if (axis && (stride < 0 || stride >= int64_t(1) << 40 || stride % CHUNK_BYTES))
            return "strides that are multiples of 16 under 2^40";
        if (shape.box[axis] < 1 || shape.box[axis] > MOST_BOX) return "a box of 1 to 256 a side";
        box_bytes *= shape.box[axis];
    }
    uint32_t row_bytes = shape.box[0] * shape.element_bytes;
    if (row_bytes % CHUNK_BYTES) return "a box whose rows are multiples of 16 bytes";
    if (shape.swizzled && row_bytes != SWIZZLED_ROW_BYTES) return "swizzled rows of 128 bytes";
    return box_bytes > MOST_SHARED_BYTES ? "a box that fits in shared memory" : nullptr;
}

// Each thread has its own copy of the parameter here, so the map is known by its bytes.
tensor_shape shape_of(const tensor_map *map) {
    require_hopper("a tensor map");
    require_alignment(map, alignof(tensor_map), "a tensor map");
    tensor_shape shape;
    memcpy(&shape, map, sizeof shape);
    if (!memmem(here.launched->parameter, here.launched->parameter_bytes, map, sizeof *map) ||
        broken_limit(shape))
        fault("%p is not a tensor map in the kernel's parameter", static_cast<const void *>(map));
    return shape;
}

// Reads row `index` of a box, with zeros for what lies outside the array.
void read_row(const tensor_shape &shape, const int *corner, int index, uint8_t *row) {
    int64_t size = shape.element_bytes, offset = 0;
    memset(row, 0, shape.box[0] * size);
    for (int axis = 1; axis < shape.axes; index /= shape.box[axis++]) {
        int64_t place = int64_t(corner[axis]) + index % shape.box[axis];
        if (place < 0 || place >= shape.sizes[axis]) return;
        offset += place * shape.strides[axis];
    }
    int64_t first = std::max(corner[0], 0);
    int64_t bytes = (std::min(int64_t(corner[0]) + shape.box[0], shape.sizes[0]) - first) * size;
    if (bytes <= 0) return;
    const uint8_t *source = static_cast<const uint8_t *>(shape.data) + offset + first * size;
    require_device_memory(source, bytes, CHUNK_BYTES, "a tensor copy");
    record_device_read(source, bytes, cache::READ_ONLY);
    memcpy(row + (first - corner[0]) * size, source, bytes);
}

void copy_box(void *shared, const tensor_map *map, int axes, const int *corner, barrier *done) {
    tensor_shape shape = shape_of(map);
    if (axes != shape.axes) fault("a copy of %d axes from a tensor of %d", axes, shape.axes);
    if (int64_t(corner[0]) * shape.element_bytes % CHUNK_BYTES)
        fault("a box that begins at element %d, which is not aligned to 16 bytes", corner[0]);
    require_alignment(shared, shape.swizzled ? SWIZZLE_ALIGNMENT : BOX_ALIGNMENT, "a tensor copy");
    int rows = 1, row_bytes = shape.box[0] * shape.element_bytes;
    for (int axis = 1; axis < axes; axis++) rows *= shape.box[axis];
    deliver_box(shared, rows * row_bytes, done);
    for (int index = 0; index < rows; index++) {
        uint8_t row[MOST_BOX * sizeof(uint64_t)];
        read_row(shape, corner, index, row);
        for (int i = 0; i < row_bytes; i += CHUNK_BYTES) {
            uint32_t offset = index * row_bytes + i;
            memcpy(static_cast<uint8_t *>(shared) + (shape.swizzled ? swizzle(offset) : offset),
                   row + i, CHUNK_BYTES);
        }
    }
}

} // namespace

const char *nib_device_map_tensor(const tensor_shape *shape, tensor_map *map) {
    require_alignment(map, alignof(tensor_map), "a tensor map");
    if (const char *limit = broken_limit(*shape)) fault("a tensor map needs %s", limit);
    *map = {};
    memcpy(map, shape, sizeof *shape);
    return nullptr;
}

void prefetch_map(const tensor_map *map) { shape_of(map); }

void copy_box_2d(void *shared, const tensor_map *map, int column, int row, barrier *done) {
    const int corner[MOST_AXES] = {column, row};
    copy_box(shared, map, 2, corner, done);
}

void copy_box_5d(void *shared, const tensor_map *map, const int corner[MOST_AXES], barrier *done,
                 bool) {
    copy_box(shared, map, MOST_AXES, corner, done);
}

void copy_bytes(void *shared, const void *global, int bytes, barrier *done) {
    if (bytes <= 0 || bytes % CHUNK_BYTES) fault("a bulk copy of %d bytes", bytes);
    require_alignment(shared, CHUNK_BYTES, "a bulk copy");
    require_device_memory(global, bytes, CHUNK_BYTES, "a bulk copy");
    deliver_box(shared, bytes, done);
    record_device_read(global, bytes, cache::READ_ONLY);
    memcpy(shared, global, bytes);
}
