enable_language(CXX)
set(CMAKE_CXX_STANDARD 20)
set(library_headers ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)

# Not itself sanitized: it checks what it touches, and is where most of the time goes.
add_library(emulator OBJECT
  emulator/accesses.cpp emulator/device_memory.cpp emulator/fiber.cpp emulator/gemm.cpp
  emulator/mbarriers.cpp emulator/ordering.cpp emulator/overlap.cpp emulator/primitives.cpp
  emulator/runtime.cpp emulator/shared_memory.cpp emulator/tensor_copies.cpp emulator/threads.cpp
  emulator/warpgroups.cpp emulator/wgmma.cpp)
target_include_directories(emulator PUBLIC . ${library_headers})
target_compile_options(emulator PRIVATE -O3 -fcf-protection=none)
target_compile_options(emulator PUBLIC -g1 -ffp-contract=off -fno-strict-aliasing
                       -Wno-missing-field-initializers)
set(sanitizers -fsanitize=address,alignment,bounds,integer-divide-by-zero,shift-exponent
               -fsanitize=float-cast-overflow,signed-integer-overflow -fno-sanitize-recover=all)
target_link_options(emulator INTERFACE ${sanitizers})
foreach(bytes 1 2 4 8 16 N)
  target_link_options(emulator INTERFACE LINKER:--wrap=__asan_load${bytes},--wrap=__asan_store${bytes})
endforeach()

# Kernels call ASan for every access, and keep their variables on their fiber's own stack. Those
# calls take most of their time, so -O1 would only double the time to compile.
target_compile_options(emulator INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Og;-fno-exceptions;${sanitizers}>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(outline --param=asan-instrumentation-with-call-threshold=0 --param=asan-use-after-return=0)
else()
  set(outline -fsanitize-address-outline-instrumentation -fsanitize-address-use-after-return=never)
endif()
target_compile_options(emulator INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${outline}>")

get_property(kernels GLOBAL PROPERTY NIBBLAS_CUDA_SOURCES)
add_library(emulated_kernels OBJECT ${kernels})
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
target_link_libraries(emulated_kernels PRIVATE emulator)
set(machine emulated_kernels emulator)

foreach(suite ${suites})
  add_test(NAME emulated_${suite} COMMAND conformance ${suite})
endforeach()

find_package(Python REQUIRED)
add_test(NAME emulated_benchmark WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
         COMMAND Python::Interpreter -m bench.gpu $<TARGET_FILE:gpu_measure>)

function(add_emulator_test name)
  add_executable(emulator_${name} self/${name}.cpp)
  target_link_libraries(emulator_${name} PRIVATE emulator ${ARGN})
  add_test(NAME emulator_${name} COMMAND emulator_${name})
endfunction()

add_emulator_test(arithmetic gpu_support)
add_emulator_test(formats emulated_kernels nibblas::nibblas)
foreach(name boxes faults hopper_faults overlap_faults)
  add_emulator_test(${name})
  set_tests_properties(emulator_${name} PROPERTIES ENVIRONMENT ASAN_OPTIONS=symbolize=0)
endforeach()

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(cublas_call cublas_call.cpp)
  target_include_directories(cublas_call PRIVATE ${library_headers})
  target_link_libraries(cublas_call PRIVATE CUDA::cublasLt ${CMAKE_DL_LIBS})
  target_link_options(cublas_call PRIVATE LINKER:--wrap=dlsym)
  add_test(NAME cublas_call COMMAND cublas_call)
endif()

# CuTe's headers include the CUDA toolkit's.
if(CUDAToolkit_FOUND AND NIBBLAS_CUTLASS_INCLUDE)
  add_emulator_test(layouts)
  target_include_directories(emulator_layouts SYSTEM PRIVATE ${NIBBLAS_CUTLASS_INCLUDE}
                             ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_INCLUDE_DIRS}/cccl)
else()
  message(WARNING "Without the CUDA toolkit and NIBBLAS_CUTLASS_INCLUDE, the emulator's layouts are "
                  "not checked against CuTe's")
endif()

include(python.cmake)
