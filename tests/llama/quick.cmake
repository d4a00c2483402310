# Included in the tests' build of llama.cpp, where most of the time would go to reading headers.
function(read_headers_once)
  target_precompile_headers(llama PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${CMAKE_SOURCE_DIR}/src/llama-model.h>")
  set_target_properties(llama PROPERTIES UNITY_BUILD_BATCH_SIZE 100)
endfunction()
cmake_language(DEFER CALL read_headers_once)
