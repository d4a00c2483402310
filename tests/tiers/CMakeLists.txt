# run.sh also builds this folder as a project of its own, once for each machine that it emulates.
cmake_minimum_required(VERSION 3.22)
project(nibblas_tiers LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL)
  set(NIBBLAS_OPENMP OFF)
  set(NIBBLAS_WERROR ON)
  add_subdirectory(../.. nibblas EXCLUDE_FROM_ALL)
endif()

add_executable(compare_tiers cases.c compare.c)
target_link_libraries(compare_tiers PRIVATE nibblas::nibblas_static m)
add_test(NAME tiers COMMAND compare_tiers)

# The folder of SIMDe's headers, with which any CPU that has AVX2 runs the tiers above it.
if(NIBBLAS_SIMDE)
  set(options -mavx2 -mfma -mf16c -Wno-psabi -DNIB_SIMULATED
              "-D__builtin_cpu_supports(name)=1" "-D__builtin_cpu_is(name)=!getenv(\"AS_INTEL\")")
  set(sources tier.c avxvnni_matmul.c avx512_matmul.c avx512_quantize.c avx512_shuffle.c)
  list(TRANSFORM sources PREPEND ${nibblas_SOURCE_DIR}/src/cpu/tiers/)
  set_source_files_properties(${sources} TARGET_DIRECTORY nibblas_objects PROPERTIES
    COMPILE_OPTIONS "${options}"
    INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/simulated;${NIBBLAS_SIMDE}")
endif()
