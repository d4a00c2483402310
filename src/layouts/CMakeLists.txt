target_sources(nibblas_objects PRIVATE
  arrange.c ggml.c ggml_blocks.c grid.c
  marlin_import.c marlin_layer.c marlin_prepare.c marlin_rules.c marlin_scales.c)
