# The shared library for C++ programs, and what `find_package(wootz)` needs.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The library lacks no symbol, and exports only the API.
function(wootz_link_sealed library)
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  target_link_options(${library} PRIVATE LINKER:-z,defs LINKER:--exclude-libs,ALL LINKER:--version-script=${exports})
  set_property(TARGET ${library} PROPERTY LINK_DEPENDS ${exports})
endfunction()

add_library(wootz SHARED)
add_library(wootz::wootz ALIAS wootz)
target_link_libraries(wootz PRIVATE wootz_objects)
target_compile_features(wootz INTERFACE cxx_std_20)
target_include_directories(wootz INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(wootz PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION})
wootz_link_sealed(wootz)

set(folder ${CMAKE_INSTALL_LIBDIR}/cmake/wootz)
write_basic_package_version_file(wootz-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY include/wootz TYPE INCLUDE)
install(TARGETS wootz EXPORT wootz INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT wootz NAMESPACE wootz:: FILE wootz-config.cmake DESTINATION ${folder})
install(FILES ${PROJECT_BINARY_DIR}/wootz-config-version.cmake DESTINATION ${folder})
