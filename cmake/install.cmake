# Installs the libraries and the command, with a CMake package and pkg-config files.
# Every path is relative to the prefix, so an installed tree may be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/nibblas)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

function(install_library target)
  list(TRANSFORM ARGN PREPEND include/nibblas/ OUTPUT_VARIABLE headers)
  install(TARGETS ${target} ${target}_static EXPORT nibblas
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(FILES ${headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/nibblas)
  string(REPLACE _ - module ${target})
  configure_file(cmake/${module}.pc.in ${module}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${module}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

install_library(nibblas nibblas.h conventions.h ggml.h layouts.h)
if(NIBBLAS_CUDA)
  find_package(CUDAToolkit REQUIRED)
  set_target_properties(nibblas_cuda PROPERTIES INSTALL_RPATH $ORIGIN)
  install_library(nibblas_cuda cuda.h)
endif()
if(NIBBLAS_CHECKPOINT)
  set_target_properties(nibblas_checkpoint PROPERTIES INSTALL_RPATH $ORIGIN)
  install_library(nibblas_checkpoint checkpoint.h rewrite.h)
  install(FILES cmake/FindPCRE2.cmake DESTINATION ${package_dir})
endif()
if(NIBBLAS_CLI)
  set_target_properties(nibblas_cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS nibblas_cli)
endif()

install(EXPORT nibblas NAMESPACE nibblas:: FILE nibblas-targets.cmake DESTINATION ${package_dir})
configure_file(cmake/nibblas-config.cmake.in nibblas-config.cmake @ONLY)
write_basic_package_version_file(nibblas-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/nibblas-config.cmake
              ${PROJECT_BINARY_DIR}/nibblas-config-version.cmake
        DESTINATION ${package_dir})
