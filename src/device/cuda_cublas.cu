#include "core/cublas.h"

#if WOOTZ_WITH_CUBLAS

#include <cublasLt.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "device/launch.cuh"

namespace wootz::cublas {
namespace {

/// The one that the process has loaded already, as torch's does, or else any on the search path.
void* library() {
  static void* const handle = []() -> void* {
    for (const int only_loaded : {RTLD_NOLOAD, 0}) {
      for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
        if (void* found = dlopen(name, RTLD_LAZY | only_loaded)) return found;
      }
    }
    return nullptr;
  }();
  return handle;
}

void* find(const char* name) {
  void* function = dlsym(library(), name);
  if (!function) fail(Error::Kind::cuda, "cuBLASLt lacks ", name);
  return function;
}

void check(cublasStatus_t status, const char* name) {
  if (status != CUBLAS_STATUS_SUCCESS) fail(Error::Kind::cuda, name, " failed with status ", status);
}

#define WOOTZ_FIND(name)                                                       \
  [] {                                                                         \
    static auto* const found = reinterpret_cast<decltype(&name)>(find(#name)); \
    return found;                                                              \
  }()
#define WOOTZ_CALL(name, ...) check(WOOTZ_FIND(name)(__VA_ARGS__), #name)

/// Handles hold no state of a stream, so each device's lasts for the process.
cublasLtHandle_t handle_of(int device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (!handle) WOOTZ_CALL(cublasLtCreate, &handle);
  return handle;
}

/// cuBLAS counts by columns, so it sees the transpose.
cublasLtMatrixLayoutOpaque_t layout_of(const Tensor& matrix) {
  cublasLtMatrixLayoutOpaque_t layout;
  WOOTZ_CALL(cublasLtMatrixLayoutInit_internal, &layout, sizeof(layout),
             matrix.dtype == DType::float16 ? CUDA_R_16F : CUDA_R_16BF, matrix.shape[1], matrix.shape[0],
             matrix.shape[0] > 1 ? matrix.strides[0] : matrix.shape[1]);
  return layout;
}

}  // namespace

bool available() { return library() != nullptr; }

bool multiply(Context& context, const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const DeviceGuard guard(context.device().index);
  const cublasLtHandle_t handle = handle_of(context.device().index);
  cublasLtMatmulDescOpaque_t gemm;
  WOOTZ_CALL(cublasLtMatmulDescInit_internal, &gemm, sizeof(gemm), CUBLAS_COMPUTE_32F, CUDA_R_32F);
  auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    WOOTZ_CALL(cublasLtMatmulDescSetAttribute, &gemm, name, &value, sizeof(value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (bias)
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS), set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data);

  cublasLtMatmulPreferenceOpaque_t preference;
  WOOTZ_CALL(cublasLtMatmulPreferenceInit_internal, &preference, sizeof(preference));
  auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, uint32_t value) {
    WOOTZ_CALL(cublasLtMatmulPreferenceSetAttribute, &preference, name, &value, sizeof(value));
  };
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_NONE);  // No atomics, no 16-bit sums.
  for (const auto name : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(name, 16);
  }

  auto a = layout_of(weight), b = layout_of(x), d = layout_of(out);
  cublasLtMatmulHeuristicResult_t choice;
  int found = 0;
  const auto status =
      WOOTZ_FIND(cublasLtMatmulAlgoGetHeuristic)(handle, &gemm, &a, &b, &d, &d, &preference, 1, &choice, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || (status == CUBLAS_STATUS_SUCCESS && !found)) return false;
  check(status, "cublasLtMatmulAlgoGetHeuristic");
  const float alpha = 1, beta = 0;
  WOOTZ_CALL(cublasLtMatmul, handle, &gemm, &alpha, weight.data, &a, x.data, &b, &beta, out.data, &d, out.data, &d,
             &choice.algo, nullptr, 0, static_cast<cudaStream_t>(context.stream()));
  return true;
}

}  // namespace wootz::cublas

#else

namespace wootz::cublas {

bool available() { return false; }

bool multiply(Context&, const Tensor&, const Tensor&, const Tensor&, const Tensor&) { return false; }

}  // namespace wootz::cublas

#endif
