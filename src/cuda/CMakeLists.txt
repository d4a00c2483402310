set(sm80 sm80/tiles_bf16.cu sm80/tiles_f16.cu sm80/family.cu)
set(sm90 sm90/kernels_bf16.cu sm90/kernels_f16.cu sm90/family.cu)
set(common
  common/context.cu common/dequantize.cu common/expand.cu common/experts.cu common/matmul.cu
  common/moe.cu common/pack.cu common/permute.cu common/product.cu common/quantize.cu
  common/quantize_extremes.cu common/quantize_fitting.cu
  common/read_back.cu common/repeat_heads.cu common/route.cu common/slots.cu common/weight.cu)

# These use only device.h, so a host compiler can build them too, against an emulator.
set(sources ${sm80} ${sm90} ${common})
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_property(GLOBAL PROPERTY NIBBLAS_CUDA_SOURCES ${sources})
if(NOT NIBBLAS_CUDA)
  return()
endif()

list(APPEND common common/cublas.cu common/runtime.cu)
list(APPEND sm90 sm90/runtime.cu)
set(objects)
foreach(part sm90 sm80 common)
  add_library(nibblas_cuda_${part} OBJECT ${${part}})
  list(APPEND objects $<TARGET_OBJECTS:nibblas_cuda_${part}>)
  target_include_directories(nibblas_cuda_${part} PRIVATE .. ../../include)
  set_target_properties(nibblas_cuda_${part} PROPERTIES
                        CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  if(NIBBLAS_CUDA_SAMPLE)
    target_compile_definitions(nibblas_cuda_${part} PRIVATE NIB_COMPILED_CODECS=0x811) # mxfp4, int4, q4_k
  endif()
  # The quantizers' bytes need every rounding to be the one that the source asks for.
  target_compile_options(nibblas_cuda_${part} PRIVATE --fmad=false)
  # Without exceptions and guarded statics, the host code needs no C++ library.
  target_compile_options(nibblas_cuda_${part} PRIVATE
    -Xcompiler=-fno-exceptions,-fno-threadsafe-statics,-Wno-missing-field-initializers)
endforeach()

# Hopper launches the common kernels early too, and only its own machine code waits as they must.
set_target_properties(nibblas_cuda_sm90 PROPERTIES CUDA_ARCHITECTURES OFF)
foreach(part sm90 common)
  target_compile_options(nibblas_cuda_${part} PRIVATE -gencode=arch=compute_90a,code=sm_90a)
endforeach()

set_property(GLOBAL PROPERTY NIBBLAS_CUDA_OBJECTS ${objects})
add_library(nibblas_cuda SHARED ${objects})
add_library(nibblas_cuda_static STATIC ${objects})

# With the runtime linked in, the library loads where there is no driver.
find_package(CUDAToolkit REQUIRED)
foreach(suffix "" _static)
  set_target_properties(nibblas_cuda${suffix} PROPERTIES
                        LINKER_LANGUAGE C CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(nibblas_cuda${suffix} PUBLIC nibblas${suffix}
                        PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endforeach()
target_link_options(nibblas_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
