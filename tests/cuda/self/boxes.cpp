// A tensor copy brings the elements that its map and corner name, and zeros from outside the array.
// Maps and copies beyond a card's limits are refused.
#include "cuda/sm90/device.h"
#include "samples.h"

#include <numeric>

namespace {

enum { ELEMENTS = 1024, BOX_ELEMENTS = 4 * 2 * 3 * 2 * 2, BOX_BYTES = 8 * BOX_ELEMENTS };

constexpr launch_shape SHAPE = {{1, 1, 1}, WARP, 2048};

struct job {
    tensor_map map;
    int corner[MOST_AXES];
};

// Each element holds its index plus one. The strides leave gaps, and are not in order.
tensor_shape usual(const void *data) {
    return {data, 8, 5, false, {5, 3, 2, 4, 2}, {0, 96, 48, 320, 2048}, {4, 2, 3, 2, 2}};
}

uint64_t element_at(const int *corner, int index) {
    const tensor_shape shape = usual(nullptr);
    int64_t bytes = 0;
    for (int axis = 0; axis < MOST_AXES; index /= shape.box[axis++]) {
        int place = corner[axis] + index % shape.box[axis];
        if (place < 0 || place >= shape.sizes[axis]) return 0;
        bytes += place * (axis ? shape.strides[axis] : 8);
    }
    return bytes / 8 + 1;
}

template <int offset> void compare(const job given) {
    auto *done = reinterpret_cast<barrier *>(shared_memory());
    auto *box = reinterpret_cast<uint64_t *>(shared_memory() + offset);
    if (thread_index() != 0) return;
    start_barrier(done, 1);
    prefetch_map(&given.map);
    copy_box_5d(box, &given.map, given.corner, done, false);
    arrive_expecting(done, BOX_BYTES);
    wait_for_phase(done, 0);
    for (int i = 0; i < BOX_ELEMENTS; i++)
        if (box[i] != element_at(given.corner, i)) abort();
}

void copy(const tensor_shape &shape, job given, void (*body)(job) = compare<BOX_ALIGNMENT>) {
    nib_device_map_tensor(&shape, &given.map);
    launch_with(body, SHAPE, given);
}

template <int... corner> void from(uint32_t *global) { copy(usual(global), {{}, {corner...}}); }
template <void (*body)(job)> void with(uint32_t *global) { copy(usual(global), {}, body); }

template <auto change> void changed(uint32_t *global) {
    tensor_shape shape = usual(global);
    change(shape);
    copy(shape, {});
}

void use_own_map(job) {
    tensor_map made = {{1}};
    prefetch_map(&made);
}

template <int first, int bytes> void in_bulk(uint32_t *global) {
    auto *done = reinterpret_cast<barrier *>(shared_memory());
    if (thread_index() != 0) return;
    start_barrier(done, 1);
    arrive_expecting(done, bytes);
    copy_bytes(shared_memory() + 16, global + 2 * first, bytes, done);
    wait_for_phase(done, 0);
    for (int i = 0; i < bytes / 8; i++)
        if (read(shared() + 4 + 2 * i) != uint32_t(first + i + 1)) abort();
}

constexpr sample SAMPLES[] = {
    {"the first box", nullptr, from<0, 0, 0, 0, 0>, true},
    {"a box past the ends", nullptr, from<2, 2, 1, 3, 1>, true},
    {"a box before the starts", nullptr, from<-2, -1, -1, -1, -1>, true},
    {"a box outside", nullptr, from<6, 0, 0, 0, 0>, true},
    {"a misaligned corner", "not aligned to 16", from<1, 0, 0, 0, 0>, true},
    {"a misaligned box", "not aligned to 128", with<compare<64>>, true},
    {"a box past shared memory", "outside the block's", with<compare<1408>>, true},
    {"a map from elsewhere", "not a tensor map", with<use_own_map>, true},

    {"a bulk copy", nullptr, in_bulk<6, 48>},
    {"a misaligned bulk copy", "not aligned to 16", in_bulk<5, 48>},
    {"an odd bulk copy", "of 40 bytes", in_bulk<6, 40>},
    {"a bulk copy past the end", "outside every", in_bulk<ELEMENTS - 2, 32>},

    {"too few axes", "from a tensor of 2", changed<[](auto &s) { s.axes = 2; }>, true},
    {"too many axes", "1 to 5 axes", changed<[](auto &s) { s.axes = 6; }>, true},
    {"odd elements", "elements of", changed<[](auto &s) { s.element_bytes = 4; }>, true},
    {"host memory", "device memory", changed<[](auto &s) { s.data = nullptr; }>, true},
    {"misaligned data", "aligned to 16",
     changed<[](auto &s) { s.data = static_cast<const char *>(s.data) + 8; }>, true},
    {"an empty axis", "sizes of", changed<[](auto &s) { s.sizes[2] = 0; }>, true},
    {"a long axis", "sizes of", changed<[](auto &s) { s.sizes[2] = (1LL << 32) + 1; }>, true},
    {"an odd stride", "strides that", changed<[](auto &s) { s.strides[1] = 88; }>, true},
    {"a long stride", "strides that", changed<[](auto &s) { s.strides[4] = 1LL << 40; }>, true},
    {"a stray stride", "outside every", changed<[](auto &s) { s.strides[4] = 8192; }>, true},
    {"a long box", "a side", changed<[](auto &s) { s.box[1] = 257; }>, true},
    {"a large box", "fits", changed<[](auto &s) { s.box[0] = s.box[1] = 256; }>, true},
    {"an odd box", "whose rows", changed<[](auto &s) { s.box[0] = 3; }>, true},
    {"a narrow swizzle", "of 128 bytes", changed<[](auto &s) { s.swizzled = true; }>, true},
    {"a misaligned swizzle", "not aligned to 1024",
     changed<[](auto &s) { s.swizzled = true, s.box[0] = 16; }>, true},
};

} // namespace

int main() {
    uint64_t elements[ELEMENTS];
    std::iota(elements, elements + ELEMENTS, 1);
    auto *global = static_cast<uint32_t *>(device_allocate(sizeof elements));
    copy_to_device(global, elements, sizeof elements);
    return all_behave(SAMPLES, SHAPE, global) ? EXIT_SUCCESS : EXIT_FAILURE;
}
