add_library(nibblas_checkpoint_objects OBJECT
  files.c foreign.c json.c json_text.c open.c safetensors.c source.c store.c
  config.c pattern.c rules.c values.c
  methods/auto_round.c methods/compressed_tensors.c methods/fp8.c methods/gptq.c
  methods/methods.c methods/mlx.c methods/modelopt.c methods/quark.c methods/torchao.c
  axes.c gather.c identify.c layer.c stacks.c strays.c
  buffer.c expand.c pack.c quantizer.c read.c release.c scales.c selection.c watch.c)
target_include_directories(nibblas_checkpoint_objects PRIVATE .. ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(nibblas_checkpoint_objects PRIVATE json-c::json-c PCRE2::32BIT)

add_library(nibblas_checkpoint SHARED $<TARGET_OBJECTS:nibblas_checkpoint_objects>)
target_link_libraries(nibblas_checkpoint PUBLIC nibblas PRIVATE json-c::json-c PCRE2::32BIT)

add_library(nibblas_checkpoint_static STATIC $<TARGET_OBJECTS:nibblas_checkpoint_objects>)
target_link_libraries(nibblas_checkpoint_static
  PUBLIC nibblas_static PRIVATE json-c::json-c PCRE2::32BIT)
