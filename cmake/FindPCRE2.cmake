# Finds PCRE2's 32-bit library, as PCRE2::32BIT. Most systems ship no CMake package for it.
find_path(PCRE2_INCLUDE_DIR pcre2.h)
find_library(PCRE2_LIBRARY pcre2-32)
find_library(PCRE2_ARCHIVE libpcre2-32.a)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(PCRE2 REQUIRED_VARS PCRE2_LIBRARY PCRE2_INCLUDE_DIR)

if(PCRE2_FOUND AND NOT TARGET PCRE2::32BIT)
  add_library(PCRE2::32BIT UNKNOWN IMPORTED)
  set_target_properties(PCRE2::32BIT PROPERTIES IMPORTED_LOCATION ${PCRE2_LIBRARY}
                        INTERFACE_INCLUDE_DIRECTORIES ${PCRE2_INCLUDE_DIR})
endif()
