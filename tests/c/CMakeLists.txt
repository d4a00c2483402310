find_package(PkgConfig REQUIRED)
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
find_package(Threads REQUIRED)

add_library(test_support STATIC
  support/arrays.c support/buffers.c support/harness.c support/heap.c support/pools.c
  support/product.c support/reference.c support/refusal.c support/workload.c)
target_link_libraries(test_support PUBLIC nibblas::nibblas PkgConfig::cmocka Threads::Threads m)
target_compile_definitions(test_support PUBLIC _GNU_SOURCE)
# cmocka passes every test a parameter that these do not need.
target_compile_options(test_support PUBLIC -Wno-unused-parameter -Wno-missing-field-initializers)
# The reference is not under test, and is most of the time that a sanitized run would take.
target_compile_options(test_support PRIVATE -O2 -fno-sanitize=all)

foreach(name attention bad_calls bad_names bad_weights bounds fused memory pieces rows splits
             threads)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND test_${name})
  # The tests start more threads than there may be cores, and spinning ones would starve the rest.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endforeach()

add_subdirectory(packaging)
