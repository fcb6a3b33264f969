cmake_minimum_required(VERSION 3.26)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(wootz VERSION ${version} LANGUAGES CXX)

option(WOOTZ_TORCH "Build the binding for torch, against the headers of Python_EXECUTABLE's torch" OFF)
option(WOOTZ_TESTS "Build the C++ tests, if GoogleTest is installed" OFF)
option(WOOTZ_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${WOOTZ_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-unknown-pragmas>")

include(cmake/cuda.cmake)
find_package(Threads REQUIRED)

# Objects rather than an archive, because kernel tables register themselves as they load.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/core/*.cpp src/ops/*.cpp)
if(WOOTZ_CUDA_TARGETS)
  list(FILTER sources EXCLUDE REGEX "/no_cuda\\.cpp$")
endif()
add_library(wootz_objects OBJECT ${sources})
target_include_directories(wootz_objects PUBLIC include src)
target_link_libraries(wootz_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

wootz_add_kernels(wootz_objects cuda ".")
wootz_add_kernels(wootz_objects sm90 "_(9|1[0-9])[0-9]")
wootz_add_kernels(wootz_objects sm90a "sm_90a")

list(JOIN WOOTZ_CUDA_TARGETS " " targets)
set_property(SOURCE src/core/build.cpp PROPERTY COMPILE_DEFINITIONS
  WOOTZ_VERSION="${PROJECT_VERSION}" WOOTZ_CUDA_VERSION="${WOOTZ_CUDA_VERSION}" WOOTZ_CUDA_TARGETS="${targets}")

if(WOOTZ_TORCH)
  include(cmake/torch.cmake)
endif()
if(WOOTZ_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
