# The build folder gets an importable package: the binaries, beside links to the Python sources.
set(package ${CMAKE_CURRENT_BINARY_DIR}/nibblas)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} nibblas/*.py)
foreach(module IN LISTS modules)
  cmake_path(GET module PARENT_PATH folder)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${module} ${CMAKE_CURRENT_BINARY_DIR}/${module}
       SYMBOLIC)
endforeach()

function(add_to_package target name)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name}
    LIBRARY_OUTPUT_DIRECTORY ${package} RUNTIME_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN)
  # What comes from an archive must not meet another copy of it in the process.
  target_link_options(${target} PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
  install(TARGETS ${target} DESTINATION nibblas COMPONENT python EXCLUDE_FROM_ALL)
endfunction()

# Links `target` with what `original` links, apart from the libraries that the package holds.
function(link_like target original)
  get_target_property(libraries ${original} LINK_LIBRARIES)
  list(FILTER libraries EXCLUDE REGEX "^nibblas(_checkpoint)?(_static)?$|json-c|PCRE2")
  target_link_libraries(${target} PRIVATE ${libraries})
endfunction()

# The one copy of the kernels, for the extension, the command and the CUDA back end. OpenMP stays
# outside, so that the process loads one runtime for PyTorch and nibblas.
add_library(nibblas_python_library SHARED
  $<TARGET_OBJECTS:nibblas_objects> $<TARGET_OBJECTS:nibblas_checkpoint_objects>)
target_include_directories(nibblas_python_library INTERFACE ../include)
link_like(nibblas_python_library nibblas)
link_like(nibblas_python_library nibblas_checkpoint)
set(json_c $<IF:$<TARGET_EXISTS:json-c::json-c-static>,json-c::json-c-static,json-c::json-c>)
target_link_libraries(nibblas_python_library PRIVATE ${json_c}
  $<IF:$<BOOL:${PCRE2_ARCHIVE}>,${PCRE2_ARCHIVE},PCRE2::32BIT>)
add_to_package(nibblas_python_library nibblas_python)

# Linux binds a name to the first library in the process that has it, which may be another
# libnibblas. So this one exports each function under another name alone, which its users link to.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  file(GLOB headers ../include/nibblas/*.h)
  list(FILTER headers EXCLUDE REGEX "/cuda\\.h$")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
  foreach(header IN LISTS headers)
    file(READ ${header} text)
    string(REGEX MATCHALL "\nNIB_API [^(]+" declarations "${text}")
    foreach(declaration IN LISTS declarations)
      string(REGEX MATCH "[a-z0-9_]+$" name "${declaration}")
      target_link_options(nibblas_python_library
        PRIVATE LINKER:--defsym=__wrap_${name}=${name} INTERFACE LINKER:--wrap=${name})
    endforeach()
  endforeach()
  target_link_options(nibblas_python_library PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()

add_executable(nibblas_python_command $<TARGET_OBJECTS:nibblas_cli>)
link_like(nibblas_python_command nibblas_cli)
target_link_libraries(nibblas_python_command PRIVATE nibblas_python_library ${json_c})
add_to_package(nibblas_python_command nibblas)

file(GLOB sources CONFIGURE_DEPENDS extension/*.c)
Python_add_library(nibblas_python MODULE ${sources})
target_compile_definitions(nibblas_python PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(nibblas_python PRIVATE nibblas_python_library ${CMAKE_DL_LIBS})
link_like(nibblas_python nibblas)
set_target_properties(nibblas_python PROPERTIES SUFFIX .abi3.so)
add_to_package(nibblas_python _core)
add_dependencies(nibblas_python nibblas_python_command)

# Loaded when a CUDA device is first used.
if(NIBBLAS_CUDA)
  find_package(CUDAToolkit REQUIRED)
  get_property(cuda_objects GLOBAL PROPERTY NIBBLAS_CUDA_OBJECTS)
  add_library(nibblas_python_cuda MODULE ${cuda_objects})
  set_target_properties(nibblas_python_cuda PROPERTIES LINKER_LANGUAGE C CUDA_RUNTIME_LIBRARY None)
  link_like(nibblas_python_cuda nibblas_cuda)
  target_link_libraries(nibblas_python_cuda PRIVATE nibblas_python_library)
  add_to_package(nibblas_python_cuda nibblas_cuda)
  add_dependencies(nibblas_python nibblas_python_cuda)
endif()
