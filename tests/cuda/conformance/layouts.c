// Layouts must give the CPU's bytes, alone and fused into a quantizer.
#include "suite.h"

#include <nibblas/layouts.h>

#include <string.h>

enum { EXPERTS = 2 };

static size_t bytes_of(const nib_grid *grid) {
    return (size_t)(grid->experts * grid->rows * grid->columns * grid->entry_bytes);
}

static nib_grid on_host(nib_grid grid) {
    grid.data = keep_on_host(allocate(1, (int64_t)bytes_of(&grid), 1));
    return grid;
}

static nib_grid on_device(nib_grid grid) {
    grid.data = new_on_device(bytes_of(&grid));
    return grid;
}

static bool same_bytes(const void *device, const nib_grid *wanted) {
    return memcmp(to_host(device, bytes_of(wanted)), wanted->data, bytes_of(wanted)) == 0;
}

// Ragged, if the layout pads.
static nib_grid plain_shape(const char *layout, nib_grid *arranged) {
    static const int64_t SHAPES[][2] = {{45, 10}, {96, 10}, {3, 128}, {64, 128}};
    for (size_t i = 0; i < COUNT(SHAPES); i++)
        for (int64_t bytes = 1; bytes <= 4; bytes *= 2) {
            nib_grid plain = {NULL, SHAPES[i][0], SHAPES[i][1], bytes, EXPERTS};
            if (nib_arranged_shape(cpu, layout, &plain, arranged) == NIB_OK) return plain;
        }
    DIE(EXIT_USAGE, "no shape suits %s", layout);
}

static void check_layout(const char *layout) {
    begin_case("arranging and restoring %s", layout);
    nib_grid wanted = {0}, plain = on_host(plain_shape(layout, &wanted));
    wanted = on_host(wanted);
    bool narrows = bytes_of(&wanted) < bytes_of(&plain);
    for (size_t i = 0; i < bytes_of(&plain); i++)
        ((uint8_t *)plain.data)[i] = (uint8_t)random_below(&seed, narrows ? 16 : 256);
    must(cpu, nib_arrange(cpu, layout, &plain, &wanted, NULL));

    nib_grid source = plain, arranged = on_device(wanted), restored = on_device(plain);
    source.data = to_device(plain.data, bytes_of(&plain));
    IN_GRAPH(nib_arrange(gpu, layout, &source, &arranged, NULL));
    expect(same_bytes(arranged.data, &wanted), "the bytes differ from the CPU's");
    IN_GRAPH(nib_restore(gpu, layout, &arranged, &restored, NULL));
    expect(same_bytes(restored.data, &plain), "restoring does not give the plain array");
}

static nib_grid arranged_plane(const char *layout, nib_grid plain) {
    if (!layout) return plain;
    nib_grid arranged = {0};
    must(cpu, nib_arranged_shape(cpu, layout, &plain, &arranged));
    arranged = on_host(arranged);
    must(cpu, nib_arrange(cpu, layout, &plain, &arranged, NULL));
    return arranged;
}

struct fused {
    const char *format, *codes, *scales;
    int64_t rows, columns;
};

static void check_fused(const struct fused *fused, nib_dtype dtype, nib_rounding rounding) {
    begin_case("quantizing %" PRId64 " x %" PRId64 " %s to %s as %s and %s, rounding %d",
               fused->rows, fused->columns, dtype_name(dtype), fused->format,
               fused->codes ? fused->codes : "plain", fused->scales ? fused->scales : "plain",
               rounding);
    nib_matrix weights = gaussian(dtype, EXPERTS * fused->rows, fused->columns, 1);
    struct layer layer = new_layer(cpu, fused->format, &weights, EXPERTS);
    quantize_layer(cpu, &layer, &weights, rounding);
    nib_grid codes =
        arranged_plane(fused->codes, (nib_grid){layer.quantized.codes.data, fused->rows,
                                                layer.sizes.code_row_bytes, 1, EXPERTS});
    nib_grid scales =
        arranged_plane(fused->scales, (nib_grid){layer.quantized.scales.data, fused->rows,
                                                 layer.sizes.scale_columns, 1, EXPERTS});

    nib_quantized device = {fused->format, fused->rows, fused->columns, EXPERTS};
    device.codes.data = on_device(codes).data;
    device.scales.data = on_device(scales).data;
    if (layer.format.has_global_scale) device.global_scale = new_on_device(EXPERTS * sizeof(float));
    nib_matrix source = matrix_to_device(&weights, choice(LAYOUTS, 1));
    nib_quantize_options options = {sizeof options, rounding};
    IN_GRAPH(nib_quantize_arranged(gpu, &source, &device, fused->codes, fused->scales, &options));
    expect(same_bytes(device.codes.data, &codes), "the codes differ from the CPU's");
    expect(same_bytes(device.scales.data, &scales), "the scales differ from the CPU's");
    nib_quantized_release(cpu, &layer.quantized);
}

static void check_host_only(void) {
    begin_case("the layout calls that need the CPU");
    nib_grid words = on_device((nib_grid){NULL, 2, 64, 4, 1});
    nib_grid tiles = on_device((nib_grid){NULL, 1, 128, 4, 1});
    nib_layout_options ordered = {sizeof ordered, new_on_device(16 * sizeof(int32_t))};
    nib_linear plain = {0};
    nib_marlin_linear marlin = {0};
    nib_status statuses[] = {
        nib_arrange(gpu, "marlin-4bit", &words, &tiles, &ordered),
        nib_pad(gpu, &words, &tiles, 1),
        nib_marlin_encode_fp8_scales(gpu, &words, NIB_F16),
        nib_marlin_prepare(gpu, &plain, 1, &marlin, NULL),
        nib_marlin_import(gpu, &marlin, 1, &plain, NULL),
    };
    for (size_t i = 0; i < COUNT(statuses); i++)
        expect(statuses[i] == NIB_UNSUPPORTED, "call %zu gave %s", i, nib_status_name(statuses[i]));
}

void check_layouts(void) {
    static const struct fused FUSED[] = {
        {"mxfp4", "aiter-weight", "aiter-scales", 16, 64},
        {"mxfp4", "aiter-weight", "aiter-scales", 48, 64},
        {"mxfp4", "aiter-weight", "aiter-scales", 32, 192},
        {"mxfp4", "aiter-weight", "aiter-scales", 80, 320},
        {"mxfp4", NULL, "aiter-scales", 256, 96},
        {"mxfp4", "a16w4-weight", "a16w4-scales", 32, 256},
        {"mxfp4", "a16w4-weight", "a16w4-scales", 64, 384},
        {"mxfp4", "a16w4-weight-gate-up", "a16w4-scales-gate-up", 96, 256},
        {"mxfp4", NULL, "a16w4-scales-gate-up", 64, 512},
        {"nvfp4", "aiter-weight", NULL, 32, 127},
        {"nvfp4", NULL, "nvidia-scales", 131, 171},
        {"mxfp8", NULL, "nvidia-scales", 128, 128},
    };
    for (size_t i = 0; nib_layout_at(i); i++) check_layout(nib_layout_at(i));
    for (size_t i = 0; i < COUNT(FUSED); i++)
        check_fused(&FUSED[i], (nib_dtype)(i % 3),
                    i % 4 ? NIB_ROUNDING_DEFAULT : NIB_ROUNDING_SEARCH);
    check_host_only();
}
