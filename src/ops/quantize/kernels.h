#pragma once

#include "epilogue/quantizer.h"

namespace wootz {

void check_op(const Context& context, const QuantizeArgs& args);

void cuda_quantize(Context& context, const QuantizeArgs& args);
void cuda_tensor_scale(Context& context, const TensorScaleArgs& args);
void cuda_widen_nvfp4(Context& context, const WidenNvfp4Args& args);

/// An item is one value.
template <class T>
struct WidenNvfp4Job {
  View<T> out;
  View<const uint8_t> codes;
  ScaleMatrix<const E4M3> scales;
  int64_t tokens, width;

  explicit WidenNvfp4Job(const WidenNvfp4Args& args)
      : out(args.out),
        codes(args.codes),
        scales(args.scales, args.swizzled != 0),
        tokens(args.out.shape[0]),
        width(args.out.shape[1]) {}

  int64_t items() const { return tokens * width; }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t token = item / width, column = item % width;
    const auto code = bit_cast<E2M1>(static_cast<uint8_t>(codes.row(token)[column / 2] >> column % 2 * 4 & 15));
    out.row(token)[column] = T(float(code) * float(scales(token, column / kNvfp4Group)));
  }
};

}  // namespace wootz
