set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(headers ${PROJECT_SOURCE_DIR}/include/nibblas)

if(NIBBLAS_EXAMPLES)
  add_test(NAME examples COMMAND ${here}/examples.sh $<TARGET_FILE_DIR:multiply>)
endif()

# The rest check what is shipped, which a sanitized build is not.
if(CMAKE_BUILD_TYPE STREQUAL Sanitize)
  return()
endif()

add_test(NAME exports COMMAND ${here}/exports.sh $<TARGET_FILE:nibblas> $<TARGET_FILE:nibblas_static>
         ${headers}/nibblas.h ${headers}/conventions.h ${headers}/ggml.h ${headers}/layouts.h)
add_test(NAME embedded COMMAND ${here}/embedded.sh ${CMAKE_CURRENT_BINARY_DIR}/embedded)
if(NIBBLAS_CHECKPOINT)
  add_test(NAME checkpoint_exports COMMAND ${here}/exports.sh
           $<TARGET_FILE:nibblas_checkpoint> $<TARGET_FILE:nibblas_checkpoint_static>
           ${headers}/checkpoint.h ${headers}/rewrite.h)
endif()
if(NIBBLAS_CUDA)
  add_test(NAME cuda_exports COMMAND ${here}/exports.sh
           $<TARGET_FILE:nibblas_cuda> $<TARGET_FILE:nibblas_cuda_static> ${headers}/cuda.h)
endif()
if(NIBBLAS_INSTALL AND NIBBLAS_CLI)
  add_test(NAME installed COMMAND ${here}/installed.sh ${PROJECT_BINARY_DIR})
endif()

# A static library needs the OpenMP runtime of the compiler that built it.
get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES LABELS packaging ENVIRONMENT CC=${CMAKE_C_COMPILER})
