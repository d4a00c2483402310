# Decides whether the CUDA back end is built, and for which cards.
set(has_nvcc OFF)
if(standalone AND NOT DEFINED NIBBLAS_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    # An older toolkit on the PATH must not keep the rest from being built.
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner)
    if(banner MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)
      set(has_nvcc ON)
    endif()
  endif()
endif()
option(NIBBLAS_CUDA "Build the CUDA back end (needs nvcc 12 or later)" ${has_nvcc})
if(NOT NIBBLAS_CUDA)
  return()
endif()

# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for later cards.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real CACHE STRING "CUDA architectures")
endif()
enable_language(CUDA)

# The products' kernels take minutes to compile for every format. Where no card will run them, a few
# formats show that they compile.
option(NIBBLAS_CUDA_SAMPLE "Compile the CUDA products for three formats only, for tests" OFF)

# An array in local memory costs as much as a spill.
set(NIBBLAS_REFUSE_SPILLS -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
if(NIBBLAS_WERROR)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;${NIBBLAS_REFUSE_SPILLS}>")
endif()
