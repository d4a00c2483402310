#include "rewrite/loaders.h"

#include "rewrite/system.h"
#include "runtime/numbers.h"

#define CANNOT "transformers 5.27 cannot load "

// ---- Layers that it converts while loading ---------------------------------------------------

static const struct conversion {
    const char *models, *layers;
    bool as_experts; // it passes them through the step that decompresses experts
} CONVERSIONS[] = {
    {"gte", "*.qkv_proj *.up_gate_proj", false},
    {"jina_embeddings_v3 nomic_bert", "*.Wqkv", false},
    {"kimi_k25", "*.wqkv", false},
    {"laguna mistral_large4*", "*.mlp.shared_experts.*", false},
    {"lara_mini", "*.linear_attn.in_proj", false},
    {"mistral_large4", "*.attention.w[qk]", false},
    {"param2moe sarvam_moe", "*.query_key_value", false},
    {"radio", "*.attn.qkv", false},
    {"bailing_hybrid glm5_next* kimi_linear olmo_hybrid", "*.[qkv]_conv1d", true},
    {"inkling2*", "*lm_head *unembed", true},
    {"minimax_m3_vl", "*.gate_proj *.up_proj", true},
    {"ovis2_5", "*vte", true},
    {"qwen4_exp* qwen4_moe*", "*.ngram_embedding.shard_*", true},
    {"step3p7", "*.moe.gate_proj *.moe.up_proj", true},
};

static const struct conversion *conversion_of(const struct job *job, const char *name) {
    for (size_t i = 0; i < COUNT(CONVERSIONS); i++)
        if (has_model(job, CONVERSIONS[i].models) && is_among(name, CONVERSIONS[i].layers))
            return &CONVERSIONS[i];
    return NULL;
}

const char *nib_why_float_in_transformers(const struct job *job, const nib_layer *layer) {
    if (conversion_of(job, layer->name)) return "transformers rearranges it while loading";
    if (!has_outputs_last(job->convention) || nib_is_single_expert(layer->name)) return NULL;
    bool fits = layer->rows % 32 == 0 && layer->columns % 32 == 0;
    return fits ? NULL : "transformers takes GPTQ and AWQ only in multiples of 32";
}

// ---- Types of model that it fails on ---------------------------------------------------------

// It splits a weight of these models, which fails under any compressed-tensors config, even where
// they are only a tower.
static const char SPLIT_MODELS[] =
    "dinov2 dinov2_with_registers ernie4_5_vl_moe gradium* hrm_text inkling_mm_model molmo[23]* "
    "nemo_speechlm qianfan_ocr sapiens2 tipsv2 tipsv2_vision_model unlimited_ocr";

// These have weights that are buffers, which it cannot expand while loading.
static const char FROZEN_MODELS[] =
    "conditional_detr d_fine dab-detr deformable_detr detr pp_doclayout_v2 rt_detr rt_detr_v2 "
    "table-transformer";

// GPTQ and AWQ layers stay packed, and so do mixed ones until the first pass. These models reach
// for a linear layer's weight meanwhile, or rename their modules past recognizing.
static const char EAGER_MODELS[] =
    "clipseg clvp cohere_asr cohere_asr_v2 colmodernvbert cosmos3_edge ergo falcon_mamba "
    "gpt_bigcode groupvit gte hunyuan_vl inkling2 inkling2_loop inkling2_loop_text "
    "inkling2_text jina_embeddings_v3 kosmos-2 longt5 mamba mamba2 modernbert "
    "modernbert-decoder modernvbert mt5 nanochat neomme nomic_bert owlv2 owlvit pe_audio pi05 "
    "pix2struct pop2piano recurrent_gemma rwkv siglip siglip2 switch_transformers t5 "
    "tipsv2_text_model udop umt5 xclip zamba";

// These rename only some modules, which matters where the config tells those from others.
static const char RENAMED_MODELS[] =
    "aria axk2 beit cosmos3_omni exaone grounding-dino hy_v3 kimi_k25 laguna lfm3 lfm3_vl "
    "minicpm5_moe mistral_large4* mm-grounding-dino nemo_speechlm nemotron_h oneformer param2moe "
    "pi0 pp_doclayout_v2 sarvam_moe step3p7 t5gemma2 unlimited_ocr vision-encoder-decoder zoedepth";

static const struct failure FAILURES[] = {
    {"compressed-tensors", ALWAYS, "deimv2 pp_doclayout_v[34]"},
    {"gptq* awq", ALWAYS, EAGER_MODELS},
    {"compressed-tensors", WHEN_MIXED, EAGER_MODELS},
    {"compressed-tensors", WHEN_MIXED, RENAMED_MODELS},
    {"gptq* awq", WHEN_PARTIAL, RENAMED_MODELS},
    {"compressed-tensors", WHEN_MIXED,
     "blt bridgetower clap ctrl falcon fastspeech2_conformer fastspeech2_conformer_with_hifigan "
     "hy_v4 videoprism xlstm"},
    {"compressed-tensors", WHEN_PARTIAL, "pp_doclayout_v2 rt_detr rt_detr_v2"},
    {"gptq* awq", ALWAYS, "llama4*"},
    {"awq", ALWAYS, "deepseek_v4 glm5_next*"},
    {"awq", ALWAYS,
     "cosmos3_omni dory gradium_phonon_tts hrm_text hy_v4 lara_mini lfm3 lfm3_vl mobilebert "
     "molmo2 molmo2_text molmo3 molmo3_text nllb-moe seamless_m4t seamless_m4t_v2 tipsv2"},
    // It also takes GPTQ only where the main input is tokens.
    {"gptq*", ALWAYS,
     "beit blip blip-2 canary clip data2vec-audio exaone falcon gemma3n_audio "
     "gradium_phonon_tts granite_speech5_ctc granite_speech5_encoder grounding-dino hrm_text "
     "hubert instructblip instructblipvideo lasr_ctc metaclip_2 mm-grounding-dino molmo2 "
     "molmo2_text molmo3 molmo3_text moonshine nemotron3_5_asr "
     "nemotron3_5_transcribe_word_timestamp nemotron_asr_streaming neucodec nllb-moe "
     "omniasr_ctc oneformer ovis2_5_vision parakeet_ctc parakeet_rnnt parakeet_tdt pi0 "
     "pp_doclayout_v2 pp_formulanet sam3 sam3_lite_text sam3_video seamless_m4t "
     "seamless_m4t_v2 sew sew-d speech-encoder-decoder speech_to_text speecht5 step3p7 "
     "t5gemma2 tipsv2 unispeech unispeech-sat videoprism vision-encoder-decoder "
     "voxtral_encoder voxtral_realtime_encoder wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm "
     "whisper xcodec xcodec2 zoedepth"},
};

// ---- Experts in compressed-tensors -----------------------------------------------------------

// It decompresses experts as it joins them into stacks, all by one scheme, and from their codes and
// scales alone. It skips the experts of a head that predicts further tokens.
static bool is_joined(const struct job *job, const char *name) {
    return nib_is_joined(job, name) && !nib_is_head(name);
}

// That step lets floats through only if the experts' scheme is FP8.
static const char *first_joined_float(const struct job *job) {
    for (size_t i = 0; i < nib_checkpoint_layer_count(job->checkpoint); i++) {
        const char *name = nib_checkpoint_layer_at(job->checkpoint, i)->name;
        const struct conversion *conversion = conversion_of(job, name);
        if (conversion && conversion->as_experts) return name;
    }
    for (size_t i = 0; i < job->floats.count; i++) {
        const char *name = float_at(job, i);
        if (is_joined(job, name) && nib_checkpoint_layer(job->checkpoint, name)) return name;
    }
    return NULL;
}

static const char *misreading_of(const char *format) {
    if (same(format, "nvfp4")) return "drops the global scale";
    if (same(format, "mxfp8")) return "misreads the scales";
    if (same(format, "fp8-block")) return "cannot apply the scales";
    return is_among(format, "uint*") ? "drops the zero points" : NULL;
}

bool nib_transformers_runs(const struct job *job, const struct matrix *matrix, const char *format) {
    if (matrix->layer->role == NIB_LAYER_EMBEDDING) return is_among(format, "int* uint*");
    return !is_joined(job, matrix->name) || !misreading_of(format);
}

static nib_status suit_joined_experts(struct job *job) {
    const char *left = first_joined_float(job), *format = NULL;
    bool is_quantizing = same(target_at(job, 0)->source.layer->convention, "float");
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *expert = target_at(job, i);
        if (!is_joined(job, expert->source.name)) continue;
        if (nib_reads_only_stacks(job->checkpoint))
            return REFUSE(job, job->input, CANNOT "this model's experts one by one; try %s",
                          is_quantizing ? "--ignore experts" : "bf16");
        const char *misreading = misreading_of(expert->stored.format);
        if (misreading)
            return REFUSE(job, job->input, "transformers 5.27 %s of experts in %s; try %s",
                          misreading, expert->stored.format,
                          is_quantizing ? "mxfp4, int4, int8 or fp8-channel" : "bf16");
        if (format && !same(expert->stored.format, format))
            return REFUSE(job, expert->source.name,
                          "it is %s and other experts are %s, but transformers 5.27 reads all "
                          "experts in one format; try %s",
                          expert->stored.format, format, is_quantizing ? "groups of 32" : "bf16");
        format = expert->stored.format;
    }
    job->has_float_scheme = left && !format;
    if (!left || !format || is_among(format, "fp8-*")) return NIB_OK;
    return REFUSE(job, left, "it stays float, but " CANNOT "it so beside %s experts; try %s",
                  format, is_quantizing ? "fp8-channel" : "bf16");
}

// ---- The other layers in compressed-tensors --------------------------------------------------

// It runs a model in the config's dtype, or else in that of the tensors.
static bool runs_in_bf16(const struct job *job) {
    if (job->dtype) return same(job->dtype, "bfloat16");
    for (size_t i = 0; i < nib_checkpoint_layer_count(job->checkpoint); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(job->checkpoint, i);
        if (layer->role == NIB_LAYER_EMBEDDING && !same(layer->format, "bf16")) return false;
    }
    return true;
}

// Mixed layers stay packed until the first pass. sentence-transformers calls `forward` itself, so
// that its first pass unpacks nothing.
bool nib_transformers_mixes(const struct job *job) {
    bool is_embedder = nib_exists(nib_path("%s/modules.json", job->config->folder).text);
    return !is_embedder && !nib_lacks_tokens(job) &&
           !nib_failure_of(job, FAILURES, COUNT(FAILURES), true);
}

// Expanding layers while loading goes by the tensors alone, so it suits every class, dtype and
// renaming. But it reads all except the joined experts by one scheme, and drops activation scales.
static nib_status choose_loading(struct job *job) {
    bool has_byte_scales = false, has_static_scales = job->has_kv_scales;
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *target = target_at(job, i);
        if (is_joined(job, target->source.name)) continue;
        has_byte_scales |= target->format.scale != NIB_SCALE_FLOAT;
        has_static_scales |= target->activations == ACTIVATIONS_FP8_STATIC;
    }
    bool can_stay_packed = nib_transformers_mixes(job);
    if (nib_is_mixed(job) && !can_stay_packed)
        return REFUSE(job, job->input,
                      CANNOT "this model with layers in several formats; try bf16");
    bool keeps_scales = has_static_scales && !has_byte_scales && can_stay_packed;
    if (!nib_is_mixed(job) && !keeps_scales && !has_model(job, FROZEN_MODELS)) {
        job->loading = LOADING_EXPANDED;
        return NIB_OK;
    }
    // Layers that stay packed until the first pass become bf16 if they have byte scales.
    if (!has_byte_scales || runs_in_bf16(job)) return NIB_OK;
    job->loading = LOADING_AS_BF16;
    return nib_report_note(job->report, NULL,
                           "the config's dtype is now bfloat16, since transformers runs this model "
                           "in no other; --loader vllm leaves it as it was");
}

static nib_status suit_compressed_tensors(struct job *job) {
    if (has_model(job, SPLIT_MODELS))
        return REFUSE(job, job->input, CANNOT "this type of model in compressed-tensors");
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *target = target_at(job, i);
        if (target->stored.act_order)
            return REFUSE(job, target->source.name,
                          "it has act-order, which compressed-tensors 0.21 has dropped; try gptq");
        if (target->source.layer->role == NIB_LAYER_EMBEDDING &&
            (nib_is_mixed(job) ||
             !nib_transformers_runs(job, &target->source, target->stored.format)))
            return REFUSE(job, target->source.name,
                          CANNOT "a quantized embedding unless all layers have one integer format");
    }
    TRY(suit_joined_experts(job));
    return choose_loading(job);
}

// ---- GPTQ and AWQ ----------------------------------------------------------------------------

// It swaps linear modules for GPTQModel's, all on one grid, and has none for stacked experts.
static nib_status suit_gptq_or_awq(struct job *job) {
    const struct target *first = target_at(job, 0);
    if (nib_lacks_tokens(job))
        return REFUSE(job, job->input,
                      "transformers 5.27 loads %s only for models of text; try compressed-tensors",
                      job->convention);
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *target = target_at(job, i);
        if (nib_is_single_expert(target->source.name) && !nib_is_head(target->source.name))
            return REFUSE(job, job->input,
                          CANNOT "experts in %s, and would draw them at random; try "
                                 "compressed-tensors",
                          job->convention);
        if (target->format.bits != first->format.bits ||
            target->format.block_columns != first->format.block_columns)
            return REFUSE(job, target->source.name,
                          "it is %s and others are %s, but " CANNOT "%s in several formats; try "
                          "compressed-tensors",
                          target->stored.format, first->stored.format, job->convention);
    }
    return NIB_OK;
}

nib_status nib_suit_transformers(struct job *job) {
    TRY(nib_check_failures(job, FAILURES, COUNT(FAILURES), "transformers 5.27"));
    if (same(job->convention, "compressed-tensors")) return suit_compressed_tensors(job);
    if (has_outputs_last(job->convention)) return suit_gptq_or_awq(job);
    if (!same(job->convention, "modelopt") || !is_only_for(job, "transformers")) return NIB_OK;
    return REFUSE(job, job->input,
                  "transformers has no loader for modelopt; try compressed-tensors");
}
