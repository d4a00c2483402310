find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# The build folder gets an importable package: the extension, beside links to the Python sources.
set(package ${CMAKE_CURRENT_BINARY_DIR}/nibblas)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} nibblas/*.py)
foreach(module IN LISTS modules)
  cmake_path(GET module PARENT_PATH folder)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${module} ${CMAKE_CURRENT_BINARY_DIR}/${module}
       SYMBOLIC)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS extension/*.c)
Python_add_library(nibblas_python MODULE ${sources})
target_compile_definitions(nibblas_python PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(nibblas_python PRIVATE nibblas_checkpoint_static)
# Another copy of nibblas in the process must not meet this one's symbols.
target_link_options(nibblas_python PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
set_target_properties(nibblas_python PROPERTIES
  OUTPUT_NAME _core SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package})

install(TARGETS nibblas_python LIBRARY DESTINATION nibblas COMPONENT python EXCLUDE_FROM_ALL)
