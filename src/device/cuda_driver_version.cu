#include <cuda.h>

#if WOOTZ_WITH_SM100 || WOOTZ_WITH_SM120

/// CUTLASS calls this function of the driver directly, which would keep the library from loading without one.
extern "C" CUresult CUDAAPI cuDriverGetVersion(int* version) {
  return cudaDriverGetVersion(version) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

#endif
