add_library(nibblas_objects OBJECT
  cpu/attention/attention.c cpu/backend.c cpu/rows.c cpu/sweep.c cpu/tiers/tier.c
  cpu/matmul/dense.c cpu/matmul/experts.c cpu/matmul/margins.c cpu/matmul/moe.c cpu/matmul/pack.c
  cpu/matmul/panels.c cpu/matmul/prepare.c cpu/matmul/product.c cpu/matmul/route.c
  cpu/matmul/interleave.c cpu/matmul/row_block.c
  cpu/matmul/read_back.c cpu/matmul/slots.c cpu/matmul/strips.c cpu/matmul/weight.c
  cpu/quantize/dequantize.c cpu/quantize/parts.c cpu/quantize/quantize.c cpu/quantize/statistics.c
  cpu/shuffle/permute.c cpu/shuffle/plan.c cpu/shuffle/reorder.c cpu/shuffle/repeat_heads.c
  cpu/shuffle/transpose.c
  format/format.c format/planes.c
  ops/attention.c ops/backward.c ops/rows.c ops/statistics.c
  ops/checks.c ops/context.c ops/pack.c ops/products.c ops/quantize.c ops/quantized.c
  ops/regions.c ops/repeat_heads.c ops/route.c ops/strips.c ops/transpose.c ops/view.c
  runtime/contention.c runtime/memory.c runtime/parallel.c runtime/system.c)
target_include_directories(nibblas_objects PRIVATE . ../include)
# The same bits everywhere need every rounding to be the one that the source asks for.
target_compile_options(nibblas_objects PRIVATE -fno-fast-math -ffp-contract=off -fno-math-errno)
# Kernels reuse scratch as floats, integers and vectors of either.
target_compile_options(nibblas_objects PRIVATE -fno-strict-aliasing)

# Only a tier's own files may use its instructions. They are optimized even in a debug build, which
# would otherwise spend minutes on the branches that a kernel's constants rule out. Kernels begin on
# a cache line, or the same instructions gain and lose 5% as other code grows and shifts them.
set(always_optimized $<$<OR:$<CONFIG:>,$<CONFIG:Debug>>:-O1>)
function(add_kernels name)
  target_sources(nibblas_objects PRIVATE cpu/tiers/${name}.c)
  set(options ${ARGN} -falign-functions=64 ${always_optimized})
  set_source_files_properties(cpu/tiers/${name}.c PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

# Under the fuzzer's instrumentation, clang would take many minutes to unroll its loops.
set_source_files_properties(layouts/ggml_blocks.c PROPERTIES
                            COMPILE_OPTIONS "${always_optimized};$<$<CONFIG:Fuzz>:-O0>")

# Tiers with the same vectors share their quantizers and shuffles.
function(add_vectors name)
  add_kernels(${name}_quantize ${ARGN})
  add_kernels(${name}_shuffle ${ARGN})
endfunction()

add_vectors(portable)
add_kernels(portable_matmul)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512bw -mavx512vl -mavx512dq -mavx512vbmi -mavx512vnni -mgfni -mfma -mf16c)
  add_vectors(avx2 ${avx2})
  add_vectors(avx512 ${avx512})
  add_kernels(avx2_matmul ${avx2})
  add_kernels(avxvnni_matmul ${avx2})
  # gcc would keep constants and headers in registers, and spill the totals for them.
  add_kernels(avx512_matmul ${avx512}
              "$<$<C_COMPILER_ID:GNU>:-fno-move-loop-invariants;-fno-gcse>")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # gcc would move a whole tile's loads to the front, and spill.
  set(in_order $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_vectors(neon ${in_order})
  add_kernels(dotprod_matmul -march=armv8.2-a+dotprod ${in_order})
  add_kernels(i8mm_matmul -march=armv8.2-a+dotprod+i8mm ${in_order})
endif()

if(NIBBLAS_CHECKPOINT)
  add_library(nibblas_checkpoint_objects OBJECT runtime/blame.c runtime/json.c runtime/pool.c)
  target_include_directories(nibblas_checkpoint_objects PRIVATE . ../include)
  add_library(nibblas_checkpoint SHARED $<TARGET_OBJECTS:nibblas_checkpoint_objects>)
  add_library(nibblas_checkpoint_static STATIC $<TARGET_OBJECTS:nibblas_checkpoint_objects>)
  target_link_libraries(nibblas_checkpoint PUBLIC nibblas)
  target_link_libraries(nibblas_checkpoint_static PUBLIC nibblas_static)
  foreach(library nibblas_checkpoint_objects nibblas_checkpoint nibblas_checkpoint_static)
    target_link_libraries(${library} PRIVATE json-c::json-c PCRE2::32BIT)
  endforeach()
  add_subdirectory(container)
  add_subdirectory(model)
  add_subdirectory(rewrite)
endif()

add_subdirectory(conventions)
add_subdirectory(layouts)

add_library(nibblas SHARED $<TARGET_OBJECTS:nibblas_objects>)
add_library(nibblas_static STATIC $<TARGET_OBJECTS:nibblas_objects>)

if(NIBBLAS_OPENMP)
  target_link_libraries(nibblas_objects PRIVATE OpenMP::OpenMP_C)
  # A project that has not enabled C finds the runtime only under the name for C++.
  set(found "OpenMP::OpenMP_$<IF:$<TARGET_EXISTS:OpenMP::OpenMP_C>,C,CXX>")
  set(openmp $<BUILD_INTERFACE:OpenMP::OpenMP_C> $<INSTALL_INTERFACE:${found}>)
endif()
foreach(library nibblas nibblas_static)
  target_include_directories(${library} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
  target_link_libraries(${library} PRIVATE m ${openmp})
endforeach()

add_subdirectory(cuda)
