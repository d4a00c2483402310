find_package(CUDAToolkit REQUIRED)
add_library(card OBJECT card.c)
target_link_libraries(card PUBLIC gpu_support CUDA::cudart_static CUDA::cublas)
set(machine card nibblas::cuda)

if(NOT NIBBLAS_GPU_CHECK)
  # What can be tested of nvcc's output without a card.
  foreach(library cuda cuda_static)
    add_executable(${library}_without_device without_device.c)
    target_link_libraries(${library}_without_device PRIVATE nibblas::${library})
    add_test(NAME ${library}_without_device COMMAND ${library}_without_device)
    set_tests_properties(${library}_without_device PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)
  endforeach()
  add_test(NAME cuda_needs_no_library COMMAND readelf --dynamic $<TARGET_FILE:nibblas_cuda>)
  set_tests_properties(cuda_needs_no_library PROPERTIES FAIL_REGULAR_EXPRESSION "\\[libcu")
  add_test(NAME spills_are_refused
           COMMAND ${CMAKE_CUDA_COMPILER} -arch=sm_80 -cubin ${NIBBLAS_REFUSE_SPILLS}
                   ${CMAKE_CURRENT_SOURCE_DIR}/self/spills.cu)
  set_tests_properties(spills_are_refused PROPERTIES PASS_REGULAR_EXPRESSION "error[^\n]*spilled")
  return()
endif()

foreach(suite ${suites})
  add_test(NAME ${suite} COMMAND conformance ${suite})
endforeach()
# A card that lacks Hopper's kernels repeats the others.
foreach(family sm80 sm90)
  add_test(NAME ${family} COMMAND conformance ${family} matmul experts pieces expert-options)
  add_test(NAME large_${family} COMMAND conformance ${family} real-sizes mxfp4 uint4-g128 q4_k)
endforeach()
foreach(format mxfp4 nvfp4 uint4-g128 int8-channel fp8-block bf16)
  add_test(NAME large_${format} COMMAND conformance real-sizes large-quantizers ${format})
endforeach()

if(NIBBLAS_PYTHON)
  set(python_tests tests/python/test_cuda.py)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import accelerate, transformers"
                  RESULT_VARIABLE lacks_transformers ERROR_QUIET)
  if(NOT lacks_transformers)
    list(APPEND python_tests tests/hf/test_hf_gpu.py)
  endif()
  add_test(NAME python WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND Python::Interpreter -m pytest ${python_tests})
  set_tests_properties(python PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
endif()

find_program(COMPUTE_SANITIZER compute-sanitizer HINTS ${CUDAToolkit_BIN_DIR})
function(add_sanitizer_test tool)
  add_test(NAME ${tool} COMMAND ${COMPUTE_SANITIZER} --tool ${tool} --error-exitcode 1
           --report-api-errors no $<TARGET_FILE:conformance> ${ARGN})
endfunction()

add_sanitizer_test(memcheck tiles matmul experts pieces quantizers routing heads uint4-g128 nvfp4)
add_sanitizer_test(racecheck tiles expert-options routing mxfp4)
add_sanitizer_test(synccheck tiles expert-options routing mxfp4)
