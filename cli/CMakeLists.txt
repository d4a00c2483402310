add_subdirectory(ceilings)

add_executable(nibblas_cli
  main.c settings.c output.c json.c info.c
  inspect.c rewrite.c python.c progress.c summary.c
  matrix.c layer.c problem.c reference.c trial.c
  check.c check_products.c check_quantizers.c
  bench.c bench_report.c model.c timing.c)
set_target_properties(nibblas_cli PROPERTIES OUTPUT_NAME nibblas)
target_link_libraries(nibblas_cli PRIVATE nibblas_checkpoint_static nibblas_ceilings json-c::json-c m)
