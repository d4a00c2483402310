add_library(stress_support STATIC calls.c scene.c)
target_include_directories(stress_support PUBLIC .. ../checkpoint)
target_link_libraries(stress_support PUBLIC checkpoint_test_support)
target_compile_definitions(stress_support PRIVATE
  FIXTURES="${PROJECT_SOURCE_DIR}/tests/producers/fixtures")

function(add_stress_test name)
  add_executable(test_${name} test_${name}.c ${ARGN})
  target_link_libraries(test_${name} PRIVATE stress_support)
  # They write thousands of small checkpoints, and a disk would spend most of the time flushing.
  add_test(NAME ${name} COMMAND test_${name} WORKING_DIRECTORY /dev/shm)
  set_tests_properties(${name} PROPERTIES LABELS stress ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

add_stress_test(random_products)
add_stress_test(sharing)
# A sanitizer brings its own malloc.
if(CMAKE_BUILD_TYPE STREQUAL "Release")
  add_stress_test(out_of_memory process_heap.c json_watch.c)
  target_link_libraries(test_out_of_memory PRIVATE json-c::json-c ${CMAKE_DL_LIBS})
  add_stress_test(growth process_heap.c)
endif()

add_executable(crowded_speed EXCLUDE_FROM_ALL crowded_speed.c)
target_link_libraries(crowded_speed PRIVATE stress_support)
