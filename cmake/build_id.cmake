# Run as a script, this writes `header`, with a digest of `facts` and of the sources. A record holds for one such build.
if(CMAKE_SCRIPT_MODE_FILE)
  file(GLOB_RECURSE files ${root}/include/* ${root}/src/*)
  foreach(file IN LISTS files)
    file(SHA256 ${file} digest)
    string(APPEND facts ${digest})
  endforeach()
  string(SHA256 digest "${facts}")
  string(SUBSTRING ${digest} 0 16 id)
  file(WRITE ${header} "#define WOOTZ_BUILD_ID \"${id}\"\n")
  return()
endif()

function(wootz_add_build_id library facts)
  set(header ${PROJECT_BINARY_DIR}/generated/build_id.h)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/* ${PROJECT_SOURCE_DIR}/src/*)
  add_custom_command(OUTPUT ${header} DEPENDS ${files} VERBATIM
    COMMAND ${CMAKE_COMMAND} -Droot=${PROJECT_SOURCE_DIR} -Dheader=${header} -Dfacts=${facts}
            -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE})
  target_sources(${library} PRIVATE ${header})
  set_property(SOURCE src/core/build.cpp PROPERTY INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)
endfunction()
