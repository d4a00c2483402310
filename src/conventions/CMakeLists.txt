target_sources(nibblas_objects PRIVATE
  describe.c dialect.c export.c import.c moves.c restate.c scheme.c zeros.c
  awq.c compressed_tensors.c float.c fp8.c gpt_oss.c gptq.c mlx.c modelopt.c quark.c)
