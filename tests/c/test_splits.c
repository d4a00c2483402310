// However the work is cut for many threads, and whoever prepares a row, the bits are the same.
#include "support/buffers.h"
#include "support/harness.h"
#include "support/pools.h"
#include "support/product.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { THREADS = 64 };

static void assert_many_threads_change_nothing(const struct product *product) {
    OK(nib_set_threads(context, 1));
    uint64_t right_bits = product_bits(product);
    OK(nib_set_threads(context, THREADS));
    assert_int_equal(product_bits(product), right_bits);
}

static void use_pool(nib_parallel_for *loop, void *pool) {
    use_context((nib_context_options){.threads = THREADS, .parallel_for = loop, .pool = pool});
}

static void threads_share_a_tile(void **state) {
    static const int64_t ROWS[] = {5, 13, 30};
    use_pool(in_reverse, NULL);
    for (size_t i = 0; variant_at(i).format; i++) {
        set_case("%s", variant_at(i).format);
        struct shape shape = {ROWS[i % COUNT(ROWS)], .outputs = 5};
        shape.inputs = 34000 / shape.tokens;
        struct product product = new_product(MATMUL, variant_at(i), shape, NIB_F32);
        set_element(&product.x, 2, 37, 1e4);
        assert_many_threads_change_nothing(&product);
        release_all();
    }
}

static void threads_share_an_activation(void **state) {
    use_pool(in_reverse, NULL);
    struct shape shape = {.tokens = 1, .outputs = 5501, .inputs = 16, .experts = 1, .top_k = 2};
    struct product moe = new_product(MOE, (struct variant){"int8-g32"}, shape, NIB_F32);
    for (int slot = 0; slot < 2; slot++) {
        moe.routing.ids[slot] = 0;
        moe.routing.weights[slot] = 0.3F + (float)slot;
    }
    for (int i = 0; i < 2; i++) {
        moe.moe_options.interleaved = moe.moe_options.weight_on_input = i;
        assert_many_threads_change_nothing(&moe);
    }
}

static void threads_share_several_weights(void **state) {
    static const int64_t OUTPUTS[] = {1100, 30, 290};
    use_pool(in_reverse, NULL);
    nib_matrix x = random_matrix(NIB_F32, 1, 512);
    nib_projection projections[COUNT(OUTPUTS)];
    for (size_t i = 0; i < COUNT(OUTPUTS); i++) {
        nib_quantized source = random_quantized((struct variant){"mxfp4"}, 1, OUTPUTS[i], 512);
        projections[i] = (nib_projection){pack(&source), NULL, new_matrix(NIB_F32, 1, OUTPUTS[i])};
    }
    OK(nib_matmul_shared(context, projections, COUNT(OUTPUTS), &x, NIB_ACCURATE));
    for (size_t i = 0; i < COUNT(OUTPUTS); i++) {
        nib_matrix y = new_matrix(NIB_F32, 1, OUTPUTS[i]);
        OK(nib_matmul(context, projections[i].weight, &x, &y, NULL));
        assert_memory_equal(y.data, projections[i].y.data, matrix_bytes(&y));
    }
}

// With a row of x for each slot, no token is prepared for another expert.
static void a_token_is_the_same_to_each_of_its_experts(void **state) {
    struct shape shape = {.tokens = 12, .outputs = 5, .inputs = 300, .experts = 14, .top_k = 5};
    for (size_t i = 0; variant_at(i).format; i++) {
        set_case("%s", variant_at(i).format);
        struct product product = new_product(MATMUL_EXPERTS, variant_at(i), shape, NIB_F32);
        int64_t slots = shape.tokens * shape.top_k;
        for (int64_t slot = 0; slot < slots; slot += 2)
            product.routing.ids[slot] = 3; // a tall batch
        set_element(&product.x, 2, 37, 1e4);
        uint64_t bits = product_bits(&product);
        nib_matrix tokens = product.x;
        product.x = new_matrix(NIB_F32, slots, shape.inputs);
        for (int64_t slot = 0; slot < slots; slot++)
            for (int64_t k = 0; k < shape.inputs; k++)
                set_element(&product.x, slot, k, element(&tokens, slot / shape.top_k, k));
        assert_int_equal(product_bits(&product), bits);
        release_all();
    }
}

// ---- First touch -----------------------------------------------------------------------------

enum { PAGE = 4096, PAGES = 1100 };

// Takes the C library's place, so that the machine seems to have two memory nodes.
__attribute__((visibility("default"))) int access(const char *name, int type) {
    return strstr(name, "/node/node1") ? 0 : faccessat(AT_FDCWD, name, type, 0);
}

struct watch {
    uint8_t *memory;
    int owners[PAGES]; // the task that first wrote each page, plus one
};

static void note_owners(void *pool, int count, nib_task *task, void *argument) {
    struct watch *watch = pool;
    for (int i = count - 1; i >= 0; i--) {
        task(argument, i);
        unsigned char present[PAGES];
        assert_int_equal(mincore(watch->memory, (size_t)PAGES * PAGE, present), 0);
        for (int page = 0; page < PAGES; page++)
            if (present[page] & 1 && !watch->owners[page]) watch->owners[page] = i + 1;
    }
}

static void each_thread_first_touches_its_own_panels(void **state) {
    if (getpagesize() != PAGE) skip();
    const size_t bytes = (size_t)PAGES * PAGE;
    struct watch watch = {
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)};
    assert_ptr_not_equal(watch.memory, MAP_FAILED);
    (void)madvise(watch.memory, bytes, MADV_NOHUGEPAGE);
    use_context((nib_context_options){.threads = 4, .parallel_for = note_owners, .pool = &watch});
    nib_quantized shape = {.format = "bf16", .rows = 2048, .columns = 1024};
    nib_weight *weight = NULL;
    OK(nib_weight_create(context, &shape, 1,
                         &(nib_pack_options){sizeof(nib_pack_options), watch.memory, bytes},
                         &weight));
    nib_weight_destroy(weight);
    munmap(watch.memory, bytes);
    for (int task = 0; task < 4; task++) assert_int_equal(watch.owners[256 * task + 128], task + 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(threads_share_a_tile),
        TEST(threads_share_an_activation),
        TEST(threads_share_several_weights),
        TEST(a_token_is_the_same_to_each_of_its_experts),
        TEST(each_thread_first_touches_its_own_panels),
    };
    return RUN_ON_EVERY_TIER(tests);
}
