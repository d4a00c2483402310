# The emulator in place of the Python package's CUDA library, for tests/python/emulate.sh.
add_library(emulated_library MODULE)
target_link_libraries(emulated_library PRIVATE emulated_kernels emulator nibblas::nibblas)
# The emulator finds a kernel's constants between two symbols that only a program is given.
target_link_options(emulated_library PRIVATE
  LINKER:--defsym=__executable_start=_init,--defsym=__init_array_start=_DYNAMIC)
