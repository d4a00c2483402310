# Finds what the chosen parts need. CMake's own errors do not say what to install.
function(nibblas_missing what debian fedora)
  message(FATAL_ERROR " nibblas needs ${what}. Install it, and build again:\n"
                      "   Debian, Ubuntu: apt install ${debian}\n"
                      "   Fedora:         dnf install ${fedora}")
endfunction()

if(NOT CMAKE_C_COMPILER AND "$ENV{CC}" STREQUAL "")
  find_program(any_compiler NAMES cc gcc clang NO_CMAKE_SYSTEM_PATH NO_CACHE)
  if(NOT any_compiler)
    nibblas_missing("a C compiler" build-essential gcc)
  endif()
endif()
enable_language(C)

if(NIBBLAS_OPENMP)
  find_package(OpenMP COMPONENTS C)
  if(NOT OpenMP_C_FOUND)
    nibblas_missing("a compiler with OpenMP, which ${CMAKE_C_COMPILER} lacks"
                    "gcc (for clang: libomp-dev)" "gcc (for clang: libomp-devel)")
  endif()
endif()

if(NIBBLAS_CHECKPOINT)
  find_package(json-c QUIET CONFIG)
  if(NOT json-c_FOUND)
    nibblas_missing("json-c with its headers" libjson-c-dev json-c-devel)
  endif()
  list(PREPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
  find_package(PCRE2 QUIET)
  if(NOT PCRE2_FOUND)
    nibblas_missing("PCRE2 with its headers and its 32-bit library" libpcre2-dev pcre2-devel)
  endif()
endif()

if(NIBBLAS_PYTHON)
  if(NOT NIBBLAS_CLI)
    message(FATAL_ERROR "NIBBLAS_PYTHON needs NIBBLAS_CHECKPOINT and NIBBLAS_CLI")
  endif()
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
  if(NOT Python_FOUND)
    nibblas_missing("Python 3.11 or later with its headers" python3-dev python3-devel)
  endif()
endif()
