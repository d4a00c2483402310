# A project that holds nibblas in a subdirectory, and has none of its optional dependencies.
cmake_minimum_required(VERSION 3.22)
project(embedded LANGUAGES C)

foreach(package json-c OpenMP PCRE2 PkgConfig Python)
  set(CMAKE_DISABLE_FIND_PACKAGE_${package} ON)
endforeach()
set(NIBBLAS_OPENMP OFF)
set(NIBBLAS_WERROR ON)
add_compile_definitions(NIB_ROLLED) # the kernels compile several times sooner
add_subdirectory(../../../.. nibblas)
add_subdirectory(../../../../examples examples)
