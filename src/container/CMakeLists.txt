target_sources(nibblas_checkpoint_objects PRIVATE
  files.c foreign.c json.c safetensors.c source.c store.c watch.c)
