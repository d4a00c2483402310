target_sources(nibblas_checkpoint_objects PRIVATE
  bitsandbytes.c config.c gather.c gguf.c identify.c layer.c open.c stacks.c ties.c unclaimed.c

  axes.c experts.c fusions.c roles.c

  buffer.c expand.c pack.c quantizer.c read.c release.c scales.c selection.c)
