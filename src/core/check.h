// Argument checks. A message names the op, the argument, what came and what was expected.
#pragma once

#include <cmath>
#include <string_view>
#include <vector>

#include "core/common.h"
#include "wootz/tensor.h"

namespace wootz {

/// A set of dtypes.
struct DTypes {
  uint32_t bits;

  constexpr DTypes(DType dtype) : bits(1U << static_cast<int>(dtype)) {}
  constexpr bool contains(DType dtype) const { return bits & DTypes(dtype).bits; }
};

constexpr DTypes operator|(DTypes a, DTypes b) {
  a.bits |= b.bits;
  return a;
}

inline constexpr DTypes k16BitFloats = DTypes(DType::float16) | DType::bfloat16;
inline constexpr DTypes kFloats = k16BitFloats | DType::float32;
inline constexpr DTypes kIndices = DTypes(DType::int32) | DType::int64;

/// In an expected shape, any extent.
inline constexpr int64_t kAny = -1;

inline constexpr bool kAnyStrides = true;

class Check {
 public:
  using Shape = std::initializer_list<int64_t>;

  using Names = std::initializer_list<std::string_view>;

  Check(const char* op, Device device) : op_(op), device_(device) {}

  /// For a later stage of the op, which has tensors of its own.
  Check afresh() const { return {op_, device_}; }

  template <class... Parts>
  void that(bool holds, const Parts&... message) const {
    if (!holds) fail(Error::Kind::argument, op_, ": ", message...);
  }

  /// The tensor is there, on the context's device, with this dtype and shape and a dense last dimension.
  void tensor(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape, bool any_strides = false) const;

  void optional(const char* name, const Tensor& given, DTypes dtypes, Shape shape) const {
    if (given) tensor(name, given, dtypes, shape);
  }

  void cache_scale(const char* name, const Tensor& scale, int64_t heads) const {
    optional(name, scale, DType::float32, {scale.shape[0] == 1 ? 1 : heads});
  }

  /// The values of an optional int32 vector on the CPU.
  void rising(const char* name, const Tensor& starts, int64_t most) const;

  /// The numbers of an RMS norm.
  void norm(double eps, double offset, bool has_weight) const {
    that(eps >= 0, "eps is ", eps, ", expected 0 or more");
    that(has_weight ? std::isfinite(offset) : offset == 0, "offset is ", offset, ", expected ",
         has_weight ? "a finite number" : "0 without a weight");
  }

  /// For the buffers that only the library reads.
  void aligned(const char* name, const Tensor& tensor) const {
    that(reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0, name, " has address ", tensor.data,
         ", expected a multiple of 16");
  }

  void workspace(const Tensor& given, int64_t bytes) const {
    if (bytes == 0) return;
    tensor("workspace", given, DType::uint8, {kAny});
    that(given.shape[0] >= bytes, "workspace has ", given.shape[0], " bytes, expected ", bytes);
    aligned("workspace", given);
    writes("workspace");
  }

  /// Once all tensors have been seen: any of this name shares no memory, except row for row with those that it
  /// `may_be`.
  void writes(std::string_view name, Names may_be = {}) const;

  /// Refuses any of these that is given, but that `tensor` has not seen and so nothing will use.
  void refuse_unseen(std::initializer_list<std::pair<std::string_view, Tensor>> given, const char* when) const;

  /// Lets `writes` see a tensor that `tensor` has not.
  void note(const char* name, const Tensor& tensor) const;

  /// What tensor cores multiply, and on the CPU float32 too.
  DTypes matrix_dtypes() const { return device_.is_cuda() ? k16BitFloats : kFloats; }

 private:
  const char* op_;
  Device device_;
  mutable std::vector<std::pair<std::string_view, Tensor>> seen_;
};

}  // namespace wootz
