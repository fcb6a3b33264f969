# A file named simd_*.cpp is compiled again for each instruction set in src/core/isa.h.
#
# Call this after the library has all its other sources. The linker keeps the first copy of an inline function, which
# must be one that every caller's CPU can run, so these objects come last and the widest last of all.
function(wootz_add_simd library)
  set(common -ffp-contract=off)
  if(WOOTZ_SANITIZE)
    list(APPEND common -fno-inline)  # Checks in every unrolled copy would take many minutes to compile.
  endif()
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/simd_*.cpp)
  set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "-DWOOTZ_ISA=baseline;${common}")
  if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    return()
  endif()
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_bf16 ${avx512} -mavx512bf16)
  foreach(isa avx2 avx512 avx512_bf16)
    foreach(kernel IN LISTS kernels)
      file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR}/src ${kernel})
      set(copy ${PROJECT_BINARY_DIR}/${isa}/${name})
      file(CONFIGURE OUTPUT ${copy} CONTENT "#include \"${kernel}\"\n")
      set_source_files_properties(${copy} PROPERTIES COMPILE_OPTIONS "-DWOOTZ_ISA=${isa};${${isa}};${common}")
      target_sources(${library} PRIVATE ${copy})
    endforeach()
  endforeach()
endfunction()
