#include "stored.h"
#include "support/refusal.h"

#include <stdio.h>
#include <string.h>

#define UNSUPPORTED(call, quote) REFUSED(NIB_UNSUPPORTED, call, quote)

static nib_status plan(const char *convention, const char *format, int64_t rows, int64_t columns,
                       bool act_order) {
    nib_stored request = request_for(convention, &(nib_quantized){format, rows, columns}, false);
    request.act_order = act_order;
    return nib_stored_plan(context, &request);
}

static void plans_say_what_cannot_be_held(void **state) {
    INVALID(plan("gguf", "int4-g32", 8, 32, false), "gguf");
    INVALID(plan(NULL, "int4-g32", 8, 32, false), "NULL");
    INVALID(plan("awq", "int5", 8, 32, false), "int5");
    INVALID(plan("awq", "int4-g32", -8, 32, false), "-8");
    INVALID(nib_stored_plan(context, NULL), "stored");
    UNSUPPORTED(plan("awq", "int4-g32", 12, 32, false), "12 outputs");
    UNSUPPORTED(plan("awq", "int4-g32", 8, 32, true), "act-order");
    UNSUPPORTED(plan("awq", "int8-g32", 8, 32, false), "int8-g32");
    UNSUPPORTED(plan("gptq", "uint4-g32-offset", 8, 32, false), "offset");
    UNSUPPORTED(plan("compressed-tensors", "int4-g32", 8, 48, false), "48 inputs");
    UNSUPPORTED(plan("compressed-tensors", "bf16", 8, 32, false), "bf16");
    UNSUPPORTED(plan("modelopt", "int4-g32", 8, 32, false), "int4-g32");
    UNSUPPORTED(plan("mlx", "int4-g16", 8, 32, false), "16");
    UNSUPPORTED(plan("float", "mxfp4", 8, 32, false), "mxfp4");
}

static nib_stored stored_as(const char *convention, const char *format, nib_quantized weight) {
    weight.format = format;
    weight.g_idx = NULL;
    return allocate_stored(request_for(convention, &weight, false));
}

static void exports_that_would_change_a_value_write_nothing(void **state) {
    nib_quantized weight = random_quantized((struct variant){"uint4-g32", NIB_F32}, 1, 16, 64);
    float *scales = weight.scales.data;
    uint8_t *zeros = weight.zeros.data;
    for (int i = 0; i < 32; i++) scales[i] = 0.5f, zeros[i] = 8;
    nib_stored v1 = stored_as("gptq", "uint4-g32", weight),
               symmetric = stored_as("gptq", "int4-g32", weight);
    nib_stored coarser = stored_as("gptq", "uint4-g64", weight),
               wider = stored_as("gptq", "uint8-g32", weight);
    OK(nib_export(context, &weight, &v1, 0, 0));
    OK(nib_export(context, &weight, &symmetric, 0, 0));

    UNSUPPORTED_WITH(scales[31], 0.1f, nib_export(context, &weight, &v1, 0, 0), "output 15");
    UNSUPPORTED_WITH(scales[0], 0x1p-30f, nib_export(context, &weight, &v1, 0, 0), "rounded");
    UNSUPPORTED_WITH(zeros[31], 0, nib_export(context, &weight, &v1, 0, 0), "gptq-v2");
    UNSUPPORTED_WITH(zeros[5], 7, nib_export(context, &weight, &symmetric, 0, 0), "middle");
    UNSUPPORTED(nib_export(context, &weight, &coarser, 0, 0), "uint4-g64");
    UNSUPPORTED(nib_export(context, &weight, &wider, 0, 0), "uint8-g32");

    nib_quantized reordered =
        random_quantized((struct variant){"uint4-g32", NIB_F16, true}, 1, 16, 64);
    nib_stored awq = stored_as("awq", "uint4-g32", reordered);
    UNSUPPORTED(nib_export(context, &reordered, &awq, 0, 0), "act-order");

    nib_quantized nvfp4 = random_quantized((struct variant){"nvfp4"}, 1, 8, 32);
    nib_stored mlx = stored_as("mlx", "nvfp4", nvfp4),
               divisor = stored_as("compressed-tensors", "nvfp4", nvfp4);
    UNSUPPORTED_WITH(*nvfp4.global_scale, 0.25f, nib_export(context, &nvfp4, &mlx, 0, 0), "0.25");
    UNSUPPORTED_WITH(*nvfp4.global_scale, 0, nib_export(context, &nvfp4, &divisor, 0, 0),
                     "reciprocal");
}

static void pieces_must_fit(void **state) {
    nib_quantized weight = random_quantized((struct variant){"int4-g32", NIB_F16}, 1, 16, 64),
                  piece;
    nib_stored stored = stored_as("gptq", "int4-g32", weight);
    OK(nib_shard(context, &weight, (nib_range){0, 8}, (nib_range){0, 64}, &piece));
    INVALID(nib_export(context, &piece, &stored, 0, 4), "multiple of 8");
    INVALID(nib_export(context, &piece, &stored, 0, 16), "first_row 16");
    INVALID(nib_export(context, &piece, &stored, 0, -8), "first_row -8");
    INVALID(nib_export(context, &piece, &stored, HUGE_SIZE, 0), HUGE_TEXT);
    INVALID(nib_export(context, NULL, &stored, 0, 0), "NULL");
    INVALID_WITH(piece.columns, 32, nib_export(context, &piece, &stored, 0, 0), "32 columns");
    INVALID_WITH(piece.codes.data, stored.tensors[NIB_CODES].data,
                 nib_export(context, &piece, &stored, 0, 0), "overlaps");
}

static void imports_check_their_arguments_and_values(void **state) {
    nib_quantized weight = random_quantized((struct variant){"int4-g32", NIB_F16}, 1, 16, 64),
                  found;
    nib_stored stored = stored_as("gptq", "int4-g32", weight);
    OK(nib_export(context, &weight, &stored, 0, 0));
    nib_array *tensors = stored.tensors;
    nib_part part = {0};
    static char memory[4096]; // which a refusal may have used
    size_t bytes = sizeof memory;
#define IMPORT nib_import(context, &stored, &part, memory, bytes, &found)
    OK(IMPORT);
    INVALID_WITH(bytes, 100, IMPORT, "100");
    INVALID_WITH(part.rows.end, 17, IMPORT, "0 to 17");
    INVALID_WITH(part.columns.begin, 3, IMPORT, "3 to 0");
    INVALID_WITH(part.experts.end, 2, IMPORT, "experts");
    INVALID_WITH(tensors[NIB_ZEROS].dtype, NULL, IMPORT, "\".qzeros\" is missing");
    INVALID_WITH(tensors[NIB_SCALES].dtype, "I16", IMPORT, "I16 [2, 16]");
    INVALID_WITH(tensors[NIB_SCALES].shape[0], HUGE_SIZE, IMPORT, HUGE_TEXT);
    INVALID_WITH(tensors[NIB_SCALES].rank, 9, IMPORT, "9 axes");
    INVALID_WITH(tensors[NIB_SCALES].bytes, 2, IMPORT, "2 bytes");
    INVALID_WITH(tensors[NIB_CODES].data, NULL, IMPORT, ".qweight");
    INVALID_WITH(tensors[NIB_CODES].data, memory, IMPORT, "overlaps");
    INVALID_WITH(tensors[NIB_GLOBAL_SCALE].dtype, "F32", IMPORT, "global scale");

    uint8_t *zeros = tensors[NIB_ZEROS].data, *g_idx = tensors[NIB_G_IDX].data;
    REFUSED_WITH(NIB_BAD_FILE, g_idx[8], 2, IMPORT, "holds 2");
    REFUSED_WITH(NIB_BAD_FILE, zeros[15], 0x87, IMPORT, "symmetric");
    (void)snprintf(stored.format, sizeof stored.format, "uint4-g32");
    REFUSED_WITH(NIB_BAD_FILE, zeros[0], 0x7F, IMPORT, "ambiguous");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        REFUSAL_TEST(plans_say_what_cannot_be_held),
        REFUSAL_TEST(exports_that_would_change_a_value_write_nothing),
        REFUSAL_TEST(pieces_must_fit),
        REFUSAL_TEST(imports_check_their_arguments_and_values),
    };
    return RUN_ON_EVERY_TIER(tests);
}
