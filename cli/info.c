#include "json.h"
#include "settings.h"

static const char *const ELEMENTS[] = {
    [NIB_ELEMENT_E2M1] = "e2m1", [NIB_ELEMENT_INT4] = "int4",       [NIB_ELEMENT_INT8] = "int8",
    [NIB_ELEMENT_E4M3] = "e4m3", [NIB_ELEMENT_BF16] = "bf16",       [NIB_ELEMENT_F16] = "f16",
    [NIB_ELEMENT_INT2] = "int2", [NIB_ELEMENT_INT3] = "int3",       [NIB_ELEMENT_INT5] = "int5",
    [NIB_ELEMENT_INT6] = "int6", [NIB_ELEMENT_IQ4] = "iq4",         [NIB_ELEMENT_F32] = "f32",
    [NIB_ELEMENT_NF4] = "nf4",   [NIB_ELEMENT_BNB_FP4] = "bnb-fp4",
};
static const char *const SCALES[] = {[NIB_SCALE_NONE] = NULL,
                                     [NIB_SCALE_E8M0] = "e8m0",
                                     [NIB_SCALE_E4M3] = "e4m3",
                                     [NIB_SCALE_FLOAT] = "float",
                                     [NIB_SCALE_F16] = "f16"};
static const char *const ZEROS[] = {
    [NIB_ZERO_NONE] = NULL, [NIB_ZERO_POINT] = "zero point", [NIB_ZERO_OFFSET] = "offset"};

static struct phrase describe_block(const nib_format *format) {
    if (format->block_columns == 0) return phrase(format->block_rows ? "output" : "tensor");
    if (format->block_rows == 1) return phrase("%" PRId64, format->block_columns);
    return phrase("%" PRId64 " x %" PRId64, format->block_rows, format->block_columns);
}

static void print_format(const char *name, const nib_format *format) {
    printf("  %-20s %s", name, ELEMENTS[format->element]);
    if (SCALES[format->scale]) {
        printf(", %s scale", SCALES[format->scale]);
        if (ZEROS[format->zero]) printf(" and %s", ZEROS[format->zero]);
        printf(" per %s", describe_block(format).text);
    }
    nib_plane_format sub_scales = format->planes[NIB_PLANE_SUB_SCALES];
    if (sub_scales.entry)
        printf(", times %d-bit integers per %" PRId64, sub_scales.bits, sub_scales.block_columns);
    printf("%s\n", format->has_global_scale ? ", and a global scale" : "");
}

static nib_format describe(nib_context *context, const char *name) {
    nib_format format;
    must(context, nib_format_describe(context, name, &format));
    return format;
}

static void print_info(nib_context *context) {
    printf("version  %s\ntiers   ", nib_version());
    for (size_t i = 0; nib_isa_at(i); i++) printf(" %s", nib_isa_at(i));
    printf("\nchosen   %s\nthreads  %d\nformats\n", nib_isa(context), nib_threads(context));
    for (size_t i = 0; nib_format_at(i); i++) {
        nib_format format = describe(context, nib_format_at(i));
        print_format(nib_format_at(i), &format);
    }
    printf("  Integer formats take \"channel\" or any group that is a multiple of 16.\n");
}

static void write_info(nib_context *context) {
    json_object *json = new_object();
    add_string(json, "version", nib_version());
    json_object *isas = add_array(json, "isas");
    for (size_t i = 0; nib_isa_at(i); i++) add_string(isas, NULL, nib_isa_at(i));
    add_string(json, "isa", nib_isa(context));
    add_integer(json, "threads", nib_threads(context));
    json_object *formats = add_array(json, "formats");
    for (size_t i = 0; nib_format_at(i); i++) {
        nib_format format = describe(context, nib_format_at(i));
        json_object *entry = add_object(formats, NULL);
        add_string(entry, "name", nib_format_at(i));
        add_string(entry, "element", ELEMENTS[format.element]);
        add_integer(entry, "bits", format.bits);
        add_string(entry, "scale", SCALES[format.scale]);
        add_string(entry, "zero", ZEROS[format.zero]);
        add_integer(entry, "block_rows", format.block_rows);
        add_integer(entry, "block_columns", format.block_columns);
        if (format.planes[NIB_PLANE_SUB_SCALES].entry)
            add_integer(entry, "sub_block_columns",
                        format.planes[NIB_PLANE_SUB_SCALES].block_columns);
        add_boolean(entry, "global_scale", format.has_global_scale);
    }
    print_json(json);
}

static exit_code run_info(nib_context *context, const struct settings *settings) {
    (settings->json ? write_info : print_info)(context);
    return EXIT_OK;
}

const struct command INFO = {
    .name = "info",
    .summary = "show the version, CPU tiers, thread count and formats",
    .help = "usage: nibblas info [--isa TIER] [--json]\n\n"
            "Shows the version, the tiers that this CPU runs, the one that is chosen, the\n"
            "default thread count, and the common formats.\n\n"
            "  --isa TIER  the highest tier to choose (default: $NIBBLAS_ISA, else the best)\n"
            "  --json      print one JSON object\n\n"
            "examples:\n"
            "  nibblas info\n"
            "  NIBBLAS_ISA=avx2 nibblas info --json\n",
    .options = "isa",
    .run = run_info,
};
