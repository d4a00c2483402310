# A project that never enables C. It also shows that the headers work in C++.
cmake_minimum_required(VERSION 3.22)
project(cxx_only LANGUAGES CXX)

find_package(nibblas REQUIRED)

configure_file(../installed/both_libraries.c both_libraries.cpp COPYONLY)
add_executable(shared both_libraries.cpp)
target_link_libraries(shared PRIVATE nibblas::checkpoint)
add_executable(static both_libraries.cpp)
target_link_libraries(static PRIVATE nibblas::checkpoint_static)
