#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "core/features.h"
#include "formats/formats.h"
#include "wootz/wootz.h"

namespace wootz::test {

template <class T>
Tensor on_cpu(std::vector<T>& values, DType dtype, std::initializer_list<int64_t> shape) {
  return Tensor::dense(values.data(), dtype, Device::cpu(), shape);
}

inline Tensor floats(std::vector<float>& values, std::initializer_list<int64_t> shape) {
  return on_cpu(values, DType::float32, shape);
}

/// Makes tensors that have an address of their own, but no memory.
class Addresses {
 public:
  Tensor operator()(DType dtype, std::initializer_list<int64_t> shape) {
    alignas(128) static char somewhere[128 * 16];
    return Tensor::dense(somewhere + 128 * made_++, dtype, Device::cpu(), shape);
  }

 private:
  int64_t made_ = 0;
};

/// The message of the `Error` that `call` throws.
template <class Call>
std::string error_of(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline DeviceInfo card(int64_t arch, int64_t sms, int64_t shared_kib, const char* targets) {
  return {.features = features_of(arch, targets), .arch = arch, .sms = sms, .shared_memory = shared_kib * 1024};
}

/// Each under a build of its own code.
inline std::vector<DeviceInfo> all_cards() {
  return {card(80, 108, 163, "sm_80"),   card(86, 84, 99, "sm_86"),     card(87, 8, 163, "sm_87"),
          card(89, 128, 99, "sm_89"),    card(90, 132, 227, "sm_90a"),  card(100, 148, 227, "sm_100f"),
          card(110, 20, 227, "sm_110f"), card(120, 170, 99, "sm_120f"), card(121, 48, 99, "sm_121a")};
}

template <class Format>
constexpr WeightFormat kFormat = std::is_same_v<Format, Fp8>        ? WeightFormat::fp8
                                 : std::is_same_v<Format, Fp8Block> ? WeightFormat::fp8_block
                                                                    : WeightFormat::nvfp4;

}  // namespace wootz::test
