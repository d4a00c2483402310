add_library(checkpoint_test_support STATIC models.c stored.c)
target_include_directories(checkpoint_test_support PUBLIC ../c)
target_link_libraries(checkpoint_test_support PUBLIC test_support nibblas::checkpoint)

foreach(name conventions convention_refusals layers opening)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE checkpoint_test_support)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endforeach()

if(NIBBLAS_EXAMPLES)
  add_test(NAME run_layer COMMAND run_layer
           ${PROJECT_SOURCE_DIR}/tests/producers/fixtures/awq model.layers.0.mlp.down_proj)
  set_tests_properties(run_layer PROPERTIES PASS_REGULAR_EXPRESSION "^uint4-g32 in awq: y.0. is -?[0-9]")
endif()

if(NIBBLAS_OPENMP)
  add_executable(checkpoint_speed EXCLUDE_FROM_ALL speed.c)
  target_link_libraries(checkpoint_speed PRIVATE checkpoint_test_support OpenMP::OpenMP_C)
endif()
