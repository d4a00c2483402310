# These use only device.h, so a host compiler can build them too, against an emulator.
set(sources
  sm80/tiles_bf16.cu sm80/tiles_f16.cu sm80/family.cu
  common/context.cu common/dequantize.cu common/expand.cu common/experts.cu common/matmul.cu
  common/moe.cu common/pack.cu common/permute.cu common/product.cu common/quantize.cu
  common/repeat_heads.cu common/route.cu common/slots.cu common/weight.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_property(GLOBAL PROPERTY NIBBLAS_CUDA_SOURCES ${sources})
if(NOT NIBBLAS_CUDA)
  return()
endif()

add_library(nibblas_cuda_objects OBJECT ${sources} common/cublas.cu common/runtime.cu)
target_include_directories(nibblas_cuda_objects PRIVATE .. ../../include)
set_target_properties(nibblas_cuda_objects PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
# The quantizers' bytes need every rounding to be the one that the source asks for.
target_compile_options(nibblas_cuda_objects PRIVATE --fmad=false)
# Without exceptions and guarded statics, the host code needs no C++ library.
target_compile_options(nibblas_cuda_objects PRIVATE
  -Xcompiler=-fno-exceptions,-fno-threadsafe-statics,-Wno-missing-field-initializers)

add_library(nibblas_cuda SHARED $<TARGET_OBJECTS:nibblas_cuda_objects>)
add_library(nibblas_cuda_static STATIC $<TARGET_OBJECTS:nibblas_cuda_objects>)

# With the runtime linked in, the library loads where there is no driver.
find_package(CUDAToolkit REQUIRED)
foreach(suffix "" _static)
  set_target_properties(nibblas_cuda${suffix} PROPERTIES
                        LINKER_LANGUAGE C CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(nibblas_cuda${suffix} PUBLIC nibblas${suffix}
                        PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endforeach()
target_link_options(nibblas_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
