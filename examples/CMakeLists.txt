# Also a project of its own, to copy as a starting point: cmake -S examples -B build/examples
cmake_minimum_required(VERSION 3.22)
project(nibblas_examples LANGUAGES C)

if(NOT TARGET nibblas::nibblas)
  find_package(nibblas 0.1 REQUIRED)
endif()
find_package(Threads REQUIRED)

add_executable(multiply multiply.c)
target_link_libraries(multiply PRIVATE nibblas::nibblas m)

add_executable(own_resources own_resources.c)
target_link_libraries(own_resources PRIVATE nibblas::nibblas Threads::Threads)

if(TARGET nibblas::checkpoint)
  add_executable(run_layer run_layer.c)
  target_link_libraries(run_layer PRIVATE nibblas::checkpoint)
  add_executable(run_block run_block.c)
  target_link_libraries(run_block PRIVATE nibblas::checkpoint m)
endif()
