cmake_minimum_required(VERSION 3.22)
project(installed LANGUAGES C CXX)

find_package(nibblas REQUIRED)

add_executable(static both_libraries.c)
target_link_libraries(static PRIVATE nibblas::checkpoint_static)

add_executable(shared both_libraries.c)
target_link_libraries(shared PRIVATE nibblas::checkpoint)

if(TARGET nibblas::cuda)
  foreach(library cuda cuda_static)
    add_executable(${library} ../../../cuda/without_device.c)
    target_link_libraries(${library} PRIVATE nibblas::${library})
  endforeach()
endif()
