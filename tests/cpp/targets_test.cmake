cmake_minimum_required(VERSION 3.26)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/targets.cmake)

function(expect arch_list cuda_version)
  wootz_parse_arch_list(targets "${arch_list}" ${cuda_version})
  if(NOT targets STREQUAL ARGN)
    message(SEND_ERROR "'${arch_list}' gave ${targets}, expected ${ARGN}")
  endif()
endfunction()

expect("8.0+PTX 9.0" 13.0 compute_80 sm_80 sm_90a)
expect("8.7 8.9;9.0a 9.0 10.0+PTX" 13.0 sm_87 sm_89 sm_90a compute_100 sm_100f)
expect("12.1a" 13.0 sm_121a)
expect("7.5 8.6" 12.8 sm_86)
