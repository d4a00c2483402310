# llama.cpp's back end. It needs only ggml's headers, and finds ggml itself in the process.

# A wheel is built for the pinned llama-cpp-python, whose installed files lack the private headers.
if(NOT NIBBLAS_LLAMA_CPP)
  execute_process(COMMAND sh ${PROJECT_SOURCE_DIR}/scripts/fetch-llama-cpp.sh ${Python_EXECUTABLE}
                          ${CMAKE_CURRENT_BINARY_DIR} RESULT_VARIABLE failed)
  if(failed)
    message(WARNING "The source of llama-cpp-python could not be fetched, so nibblas.llama_cpp is "
                    "left without its back end. Set NIBBLAS_LLAMA_CPP to a checkout, or to OFF.")
    return()
  endif()
  set(NIBBLAS_LLAMA_CPP ${CMAKE_CURRENT_BINARY_DIR}/src)
endif()

cmake_path(ABSOLUTE_PATH NIBBLAS_LLAMA_CPP BASE_DIRECTORY ${PROJECT_SOURCE_DIR}
           OUTPUT_VARIABLE checkout)
set(ggml ${checkout}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "NIBBLAS_LLAMA_CPP is ${checkout}, which has no ggml/src/ggml-backend-impl.h. "
                      "Set it to a checkout of llama.cpp.")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
             ${ggml}/CMakeLists.txt ${ggml}/src/ggml-backend-impl.h)
file(STRINGS ${ggml}/src/ggml-backend-impl.h api REGEX "define GGML_BACKEND_API_VERSION")
string(REGEX MATCH "[0-9]+" api "${api}")
if(api LESS 3)
  message(FATAL_ERROR "The llama.cpp in ${checkout} has version ${api} of ggml's back-end API, but "
                      "nibblas needs 3. Update it, or let `make llama` fetch one.")
endif()
file(READ ${ggml}/CMakeLists.txt text)
string(REGEX MATCH "GGML_VERSION_MAJOR ([0-9]+)[^0-9]*GGML_VERSION_MINOR ([0-9]+)" text "${text}")
set(major ${CMAKE_MATCH_1})
set(minor ${CMAKE_MATCH_2})

if(NOT NIBBLAS_OPENMP)
  message(FATAL_ERROR "The back end shares llama.cpp's threads, which needs NIBBLAS_OPENMP. "
                      "Turn that on, or set NIBBLAS_LLAMA_CPP to OFF.")
endif()
find_package(OpenMP REQUIRED COMPONENTS C)
find_package(Threads REQUIRED)
add_library(nibblas_ggml_objects OBJECT attend.c attention.c buffers.c claims.c delegate.c device.c
  layers.c loading.c lookup.c norm.c order.c pages.c products.c stream.c usage.c weights.c)
target_include_directories(nibblas_ggml_objects PRIVATE ../../include)
target_include_directories(nibblas_ggml_objects SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_compile_definitions(nibblas_ggml_objects PRIVATE
  _GNU_SOURCE GGML_SERIES="${major}.${minor}")
target_link_libraries(nibblas_ggml_objects PUBLIC OpenMP::OpenMP_C Threads::Threads
  ${CMAKE_DL_LIBS})
# ggml may close it while weights remain, and LD_PRELOAD brings it to programs that have no ggml.
target_link_options(nibblas_ggml_objects INTERFACE LINKER:-z,nodelete LINKER:-z,lazy)

add_library(nibblas_ggml MODULE)
target_link_libraries(nibblas_ggml PRIVATE nibblas_ggml_objects nibblas_static)
target_link_options(nibblas_ggml PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(nibblas_ggml PROPERTIES
  OUTPUT_NAME ggml-nibblas LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NIBBLAS_INSTALL)
  include(GNUInstallDirs)
  install(TARGETS nibblas_ggml DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

# Python keeps each library's symbols out of the program's scope, so the package's copy must name
# ggml's libraries. Empty ones give it those names, and the loaded ones answer to them.
if(NIBBLAS_PYTHON)
  add_library(nibblas_python_ggml MODULE)
  target_link_libraries(nibblas_python_ggml PRIVATE nibblas_ggml_objects nibblas_python_library)
  target_link_options(nibblas_python_ggml PRIVATE LINKER:--no-as-needed)
  file(CONFIGURE OUTPUT empty.c CONTENT "")
  foreach(name ggml ggml-base)
    add_library(nibblas_empty_${name} SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
    set_target_properties(nibblas_empty_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${major})
    target_link_libraries(nibblas_python_ggml PRIVATE nibblas_empty_${name})
  endforeach()
  set(package ${PROJECT_BINARY_DIR}/python/nibblas)
  add_to_package(nibblas_python_ggml ggml-nibblas)
  set_target_properties(nibblas_python_ggml PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
  add_dependencies(nibblas_python nibblas_python_ggml)
endif()
