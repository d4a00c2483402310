target_sources(nibblas_checkpoint_objects PRIVATE
  inspect.c quantize.c choice.c recipes.c imatrix.c
  requests.c supplies.c fitting.c budget.c sensitivity.c knapsack.c targets.c convert.c activations.c expand.c
  floats.c divisors.c loaders.c transformers.c vllm.c
  job.c outputs.c shards.c gguf.c configs.c description.c side_files.c destination.c folder.c
  system.c workers.c measure.c report.c
  damage.c originals.c file_kinds.c paths.c staging.c)
