// All that the checkpoint library knows of a convention. Each has one row, in NAME/settings.c.
#ifndef NIB_CONVENTIONS_TRAITS_H
#define NIB_CONVENTIONS_TRAITS_H

#include <nibblas/conventions.h>

struct description;
struct json;
struct json_object;
struct settings;

// Reads the settings of one quant_method, and adds their schemes and rules.
typedef nib_status method_reader(struct settings *settings, struct json_object *object);

// Fills in the "quantization_config" of a new checkpoint.
typedef nib_status settings_writer(const struct description *model, struct json config);

struct method {
    const char *names;   // of the quant_method, which ", " separates
    method_reader *read; // NULL if the weights are floats
    const char *dialect; // NULL if it is the convention's own method
};

// Where a suffix is enough to show that a layer is quantized. Float models use the plainer ones for
// other things.
enum proof { NO_PROOF, PROOF_HERE, PROOF_ANYWHERE };

// An ending of a tensor's name. Producers mix them, so it is known in every checkpoint.
struct suffix {
    const char *text;
    nib_role role;
    enum proof proof;
};

// The axes of the tensor that holds a matrix's codes.
enum code_axes {
    OUTPUTS_BY_INPUTS,
    OUTPUTS_BY_BLOCKS, // and a third, for the bytes of a block
    PACKED_INPUTS_BY_OUTPUTS,
    INPUTS_BY_PACKED_OUTPUTS,
};

// How the scales of activations and of the KV cache are stored.
struct static_scales {
    const char *fp8_formats;  // patterns for the weights whose FP8 inputs can have one
    const char *nvfp4_suffix; // of the scale of NVFP4 inputs
    size_t rank;
    bool nvfp4_multiplies;
    bool kv_in_projections; // in k_proj and v_proj, and not in the attention's own module
};

// Where the settings of a convention's first method may be, besides "quantization_config".
enum home { NO_OTHER_HOME, IN_QUANTIZATION_MEMBER, IN_HF_QUANT_CONFIG, IN_QUANTIZE_CONFIG };

enum { MOST_METHODS = 4, MOST_SUFFIXES = 12 };

struct traits {
    const char *name;
    struct method methods[MOST_METHODS];
    enum home home;
    const char *keys; // patterns for the members that tell its settings where they name no method
    struct suffix suffixes[MOST_SUFFIXES];

    enum code_axes code_axes;
    const char *implied_format; // of its codes in a checkpoint without settings, or NULL
    bool has_e8m0_bytes;        // scales that are typed as U8 are E8M0
    bool omits_zeros;           // symmetric integers have no tensor of zero points

    const char *target;                   // what `convert` calls it, or NULL
    const struct traits *for_zero_points; // the version that `convert` writes if there are any
    settings_writer *write;               // NULL if nibblas writes no such checkpoint
    struct static_scales static_scales;   // all zeros if nibblas writes none
    bool holds_conv1d;                    // its loaders take GPT-2's transposed layers
    bool holds_divisors;                  // of activations, as `act.scales`
    bool loaders_differ; // on its settings, so that a producer's are not kept for a named loader
    bool needs_float_head;
    bool format_sets_activations; // where they are quantized, the weights' format tells how
    bool lacks_weight_only_fp8;   // engines always quantize the inputs of FP8 weights
    bool has_fp8_kv_cache;        // if there are scales for one, whatever the settings say
};

extern const struct traits nib_float_traits, nib_gptq_traits, nib_gptq_v2_traits, nib_awq_traits,
    nib_compressed_tensors_traits, nib_modelopt_traits, nib_fp8_traits, nib_gpt_oss_traits,
    nib_quark_traits, nib_mlx_traits, nib_auto_round_traits, nib_torchao_traits,
    nib_bitsandbytes_traits;

// Takes a name that nib_convention_at gives. Any other has the traits of floats.
const struct traits *nib_traits_of(const char *convention);

enum home nib_home_of(const char *method);

// The method of that home which the members of unnamed settings tell, or NULL.
const char *nib_method_by_keys(enum home home, struct json_object *object);

// The longest suffix that ends a tensor's name, or an empty one for codes. `*owner` comes in as the
// checkpoint's convention, and changes if only another has that suffix.
const struct suffix *nib_find_suffix(const char *name, const struct traits **owner);

// Whether the convention's tensors have the outputs along their last axis.
static inline bool has_outputs_last(const char *convention) {
    enum code_axes axes = nib_traits_of(convention)->code_axes;
    return axes == PACKED_INPUTS_BY_OUTPUTS || axes == INPUTS_BY_PACKED_OUTPUTS;
}

#endif
