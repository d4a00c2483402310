# Included in the tests' build of llama.cpp, where much of the time would go to reading headers.
cmake_language(DEFER CALL target_precompile_headers llama PRIVATE src/llama-model.h)
