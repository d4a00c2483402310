# Gives the shared library `target`, and `target`_static beside it, their public names:
# nibblas::`name` and nibblas::`name`_static, in the build tree and once installed.
function(nibblas_publish target name)
  foreach(suffix "" _static)
    add_library(nibblas::${name}${suffix} ALIAS ${target}${suffix})
    set_target_properties(${target}${suffix} PROPERTIES
                          EXPORT_NAME ${name}${suffix} OUTPUT_NAME ${target})
  endforeach()
  # Raise it whenever a public struct grows, so that a program built earlier never loads this one.
  set_target_properties(${target} PROPERTIES SOVERSION 2)
endfunction()
