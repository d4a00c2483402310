target_sources(nibblas_objects PRIVATE
  dialect.c export.c import.c moves.c restate.c runs.c storage.c tensors.c zeros.c
  awq/tensors.c compressed_tensors/tensors.c float/tensors.c fp8/tensors.c gpt_oss/tensors.c
  gptq/tensors.c mlx/tensors.c modelopt/tensors.c quark/tensors.c)

# Settings are JSON, which the core library does without.
if(NIBBLAS_CHECKPOINT)
  target_sources(nibblas_checkpoint_objects PRIVATE
    activations.c description.c pattern.c rules.c traits.c values.c
    auto_round/settings.c awq/settings.c bitsandbytes/settings.c compressed_tensors/settings.c
    float/settings.c fp8/settings.c gpt_oss/settings.c gptq/settings.c mlx/settings.c
    modelopt/settings.c quark/settings.c torchao/settings.c)
endif()
