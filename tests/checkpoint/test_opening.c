#include "models.h"
#include "support/refusal.h"

#include <stdio.h>
#include <string.h>

static float one = 1;
static const nib_array SCALAR = {.dtype = "F32", .bytes = sizeof one, .data = &one};

static nib_axes axes_in(const nib_checkpoint *checkpoint, const char *name) {
    const nib_layer *layer = nib_checkpoint_layer(checkpoint, name);
    assert_non_null(layer);
    return layer->axes;
}

static void axes_are_known_only_with_evidence(void **state) {
    static const struct {
        const char *config;
        nib_axes conv1d_name, other_name;
    } MODELS[] = {
        {"{'model_type': 'gpt2'}", NIB_AXES_TRANSPOSED, NIB_AXES_STANDARD},
        {"{'model_type': 'starcoder2'}", NIB_AXES_STANDARD, NIB_AXES_STANDARD},
        {"{'model_type': 'new'}", NIB_AXES_UNKNOWN, NIB_AXES_STANDARD},
        {"{}", NIB_AXES_UNKNOWN, NIB_AXES_UNKNOWN},
    };
    nib_matrix square = random_matrix(NIB_BF16, 8, 8), tall = random_matrix(NIB_BF16, 16, 8),
               wide = random_matrix(NIB_BF16, 8, 16);
    for (size_t i = 0; i < COUNT(MODELS); i++) {
        add_floats("mlp.c_proj.weight", &square, 0);
        add_floats("lm_head.weight", &square, 0);
        add_floats("a.gate_up_proj", &tall, 1);
        add_floats("a.down_proj", &square, 1);
        add_floats("b.gate_up_proj", &wide, 1);
        add_floats("b.down_proj", &square, 1);
        add_floats("c.down_proj", &square, 1);
        nib_checkpoint *checkpoint = open_model(MODELS[i].config);
        assert_int_equal(axes_in(checkpoint, "mlp.c_proj"), MODELS[i].conv1d_name);
        assert_int_equal(axes_in(checkpoint, "lm_head"), MODELS[i].other_name);
        assert_int_equal(axes_in(checkpoint, "a.down_proj"), NIB_AXES_STANDARD);
        assert_int_equal(axes_in(checkpoint, "b.down_proj"), NIB_AXES_TRANSPOSED);
        assert_int_equal(axes_in(checkpoint, "c.down_proj"), NIB_AXES_UNKNOWN);
        assert_int_equal(nib_checkpoint_layer(checkpoint, "b.gate_up_proj")->rows, 16);
    }
}

static const char FP8[] =
    "\xEF\xBB\xBF{'limit': [-Infinity, NaN], 'quantization_config': {'quant_method': 'fp8'}}";

static void scales_beside_a_weight_belong_to_it(void **state) {
    nib_quantized weight = random_quantized((struct variant){"fp8-tensor", NIB_F32}, 1, 8, 32);
    add_layer("attention.k_proj", "fp8", &weight);
    add_tensor("attention.k_proj.input_scale", SCALAR);
    add_tensor("attention.k_scale", SCALAR);
    add_tensor("attention.sinks", SCALAR);
    nib_checkpoint *checkpoint = open_model(FP8);
    const nib_layer *layer = nib_checkpoint_layer_at(checkpoint, 0);
    assert_int_equal(nib_checkpoint_layer_count(checkpoint), 1);
    assert_string_equal(layer->extras[NIB_INPUT_SCALE]->name, "attention.k_proj.input_scale");
    assert_string_equal(layer->extras[NIB_K_SCALE]->name, "attention.k_scale");
    assert_ptr_equal(layer->extras[NIB_K_SCALE]->layer, layer);
    assert_null(nib_checkpoint_tensor(checkpoint, "attention.sinks")->layer);
    assert_int_equal(layer->bytes, 8 * 32 + 4);

    const nib_config *config = nib_checkpoint_config(checkpoint);
    assert_int_equal(config->text[0], '{');
    assert_string_equal(config->convention, "fp8");
    assert_string_equal(config->quantization, "{\"quant_method\":\"fp8\"}");
}

static void assert_fault(const nib_checkpoint *checkpoint, const char *name, const char *cause) {
    const char *fault = nib_checkpoint_layer(checkpoint, name)->fault;
    if (!fault || !strstr(fault, cause))
        fail_msg("%s has the fault \"%s\"", name, fault ? fault : "");
}

static void a_survey_gives_every_fault(void **state) {
    nib_quantized weight = random_quantized((struct variant){"fp8-tensor", NIB_F32}, 1, 8, 32);
    add_tensor("a.weight_scale", SCALAR);
    add_layer("b", "fp8", &weight);
    add_tensor("b.pre_quant_scale", SCALAR);
    add_layer("c", "fp8", &weight);
    add_tensor("c.bias", SCALAR);
    add_layer("experts.1.w1", "fp8", &weight);
    const char *folder = save_model(FP8);

    nib_checkpoint *checkpoint = NULL;
    REFUSED(NIB_BAD_FILE, nib_checkpoint_open(context, folder, &checkpoint), "a: ");
    OK(nib_checkpoint_survey(context, folder, &checkpoint));
    assert_fault(checkpoint, "a", "missing");
    assert_fault(checkpoint, "b", "pre_quant_scale");
    assert_fault(checkpoint, "c", "bias");
    assert_fault(checkpoint, "experts.w1", "expert 0 is missing");
    assert_null(nib_checkpoint_layer(checkpoint, "experts.1.w1")->fault);
    size_t bytes = 0;
    REFUSED(NIB_UNSUPPORTED,
            nib_layer_read_size(context, nib_checkpoint_layer(checkpoint, "b"), NULL, &bytes),
            "pre_quant_scale");
    nib_checkpoint_close(checkpoint);

    add_layer("b", "fp8", &weight);
    OK(nib_checkpoint_survey(
        context, save_model("{'quantization_config': {'quant_method': 'hqq'}}"), &checkpoint));
    assert_non_null(strstr(nib_checkpoint_config(checkpoint)->fault, "hqq"));
    assert_fault(checkpoint, "b", "configuration");
    nib_checkpoint_close(checkpoint);
}

static nib_status open_with_override(const char *name, const char *pattern) {
    char config[256];
    (void)snprintf(config, sizeof config,
                   "{'quantization_config': {'quant_method': 'gptq', 'bits': 4, "
                   "'group_size': 32, 'sym': true, 'dynamic': {'%s': {'sym': false}}}}",
                   pattern);
    nib_quantized weight = random_quantized((struct variant){"int4-g32", NIB_F16}, 1, 8, 32);
    add_layer(name, "gptq", &weight);
    nib_checkpoint *checkpoint = NULL;
    nib_status status = nib_checkpoint_open(context, save_model(config), &checkpoint);
    if (checkpoint)
        assert_string_equal(nib_checkpoint_layer_at(checkpoint, 0)->format, "uint4-g32");
    nib_checkpoint_close(checkpoint);
    return status;
}

static void a_pattern_cannot_run_for_ever(void **state) {
    const char *name = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
    OK(open_with_override(name, "+:(a|aa)+$"));
    assert_int_equal(open_with_override(name, "+:(a|aa)+[bc]"), NIB_UNSUPPORTED);
    assert_non_null(strstr(nib_last_error(context), "(a|aa)+[bc]"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(axes_are_known_only_with_evidence),
        TEST(scales_beside_a_weight_belong_to_it),
        REFUSAL_TEST(a_survey_gives_every_fault),
        TEST(a_pattern_cannot_run_for_ever),
    };
    int failed = RUN_ON_EVERY_TIER(tests);
    remove_model();
    return failed;
}
