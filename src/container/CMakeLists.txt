target_sources(nibblas_checkpoint_objects PRIVATE
  checkpoint.c files.c foreign.c gguf.c gguf_header.c json_reader.c mapping.c safetensors.c watch.c)
