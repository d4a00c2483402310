# The conformance cases and the benchmark are compiled once, and linked with a machine: the emulator
# in a sanitized build, or a card where there is nvcc.
set(cli ${PROJECT_SOURCE_DIR}/cli)
add_library(gpu_support STATIC mirror.c device_problem.c
  ${cli}/layer.c ${cli}/matrix.c ${cli}/output.c ${cli}/problem.c ${cli}/reference.c ${cli}/trial.c)
target_include_directories(gpu_support PUBLIC . ${cli})
target_link_libraries(gpu_support PUBLIC nibblas::nibblas m)
target_compile_options(gpu_support PUBLIC -Wno-missing-field-initializers)
# The reference is not under test, and is most of the time that a sanitized run would take.
target_compile_options(gpu_support PRIVATE -O2 -fno-sanitize=all)

add_executable(conformance
  conformance/chains.c conformance/expert_options.c conformance/heads.c conformance/layouts.c
  conformance/dense_layers.c conformance/product.c
  conformance/products.c conformance/quantizers.c conformance/refusals.c conformance/routing.c
  conformance/suite.c conformance/weights.c)
set(bench ${PROJECT_SOURCE_DIR}/bench/gpu)
add_executable(gpu_measure ${bench}/measure.c ${bench}/timing.c ${bench}/workload.c)
set(suites tiles matmul experts codes magnitudes pieces chains quantizers routing heads expert-options
           dense-layers layouts refusals)

if(NIBBLAS_EMULATOR)
  include(emulated.cmake)
else()
  include(card.cmake)
endif()
foreach(program conformance gpu_measure)
  target_link_libraries(${program} PRIVATE gpu_support ${machine})
endforeach()
