# Lies beside the Python package in the build folder, where native.py looks for it.
add_library(nibblas_bench MODULE native.c)
target_link_libraries(nibblas_bench PRIVATE nibblas_ceilings nibblas_static OpenMP::OpenMP_C)
set_target_properties(nibblas_bench PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)

# The back end on simulated cores, which answer to the names of gcc's OpenMP runtime.
if(TARGET nibblas_ggml_objects AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  add_library(nibblas_cores MODULE llama/cores.c)
  target_include_directories(nibblas_cores PRIVATE ../src)
  target_link_libraries(nibblas_cores PRIVATE nibblas_ggml_objects nibblas_static)
  set(wrapped clock_gettime nib_run_ranges nib_run_shares nib_system_delay nib_system_time)
  list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
  target_link_options(nibblas_cores PRIVATE ${wrapped} LINKER:--exclude-libs,ALL)
  set_target_properties(nibblas_cores PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
  add_dependencies(nibblas_bench nibblas_cores)
endif()
