// The list of formats, and the step from a spec to one of them.
#pragma once

#include "formats/dense.h"
#include "formats/fp8.h"
#include "formats/int4.h"
#include "formats/lossless.h"
#include "formats/mxfp4.h"
#include "formats/nvfp4.h"
#include "formats/nvfp4_rows.h"

namespace wootz {

template <class... Format>
struct FormatList {
  /// Calls `body.operator()<Format>()`. False if the spec is of none.
  template <class Body>
  static bool with(const WeightSpec& spec, Body&& body) {
    return ((Format::describes(spec) && (body.template operator()<Format>(), true)) || ...);
  }

  /// For a kernel that meets several formats.
  static int index_of(const WeightSpec& spec) {
    int index = 0;
    (void)((Format::describes(spec) || (++index, false)) || ...);
    return index;
  }

#ifdef __CUDACC__
  template <class Body>
  WOOTZ_DEVICE static void at(int index, Body body) {
    (void)((index-- == 0 && (body.template operator()<Format>(), true)) || ...);
  }
#endif
};

using Formats = FormatList<Dense, Fp8, Fp8Block, Nvfp4, Nvfp4Rows, Mxfp4, Int4<64, true>, Int4<64, false>,
                           Int4<32, true>, Int4<32, false>, Lossless>;

template <class Body>
bool with_format(const WeightSpec& spec, Body&& body) {
  return Formats::with(spec, body);
}

/// Calls `body.operator()<T>()` for activations that are multiplied in `dtype`.
template <class Format, class Body>
void with_operand_type(DType dtype, Body&& body) {
  if constexpr (Format::kInfo.precision == Precision::fp8) {
    if (dtype == DType::float8_e4m3) return body.template operator()<E4M3>();
  }
  if constexpr (Format::kInfo.dtype == DType::bfloat16) {
    body.template operator()<BFloat16>();
  } else {
    with_16bit_type(dtype, body);
  }
}

template <class Format>
concept Ordered = requires {
  typename Format::template OrderedLoader<BFloat16>;
};

/// Calls `body.operator()<Loader>()`. With kInOrder, the format must be `Ordered`.
template <bool kInOrder = false, class Body>
void with_loader(const WeightSpec& spec, DType dtype, Body&& body) {
  with_format(spec, [&]<class Format>() {
    with_operand_type<Format>(dtype, [&]<class T>() {
      if constexpr (!kInOrder) {
        body.template operator()<typename Format::template Loader<T>>();
      } else if constexpr (Ordered<Format>) {
        body.template operator()<typename Format::template OrderedLoader<T>>();
      }
    });
  });
}

#ifdef WOOTZ_ISA
/// Calls `body.operator()<Decoder>()`.
template <class Body>
void with_decoder(const LinearArgs& args, Body&& body) {
  with_format(args.spec, [&]<class Format>() {
    if constexpr (Format::kInfo.bits == 16) {
      with_float_type(args.x.dtype, [&]<class T>() { body.template operator()<Dense::Decoder<simd::kIsa, T>>(); });
    } else if constexpr (requires { typename Format::template Decoder<simd::kIsa>; }) {
      body.template operator()<typename Format::template Decoder<simd::kIsa>>();
    } else {
      body.template operator()<ReadingDecoder<simd::kIsa, Format>>();
    }
  });
}
#endif

/// Whether `pack` gives it a private layout, in one buffer.
template <class Format>
concept Packed = requires {
  typename Format::Pack;
};

/// Tokens, rows and columns are counted in 32 bits. Offsets are not.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

void check_spec(const Check& check, const WeightSpec& spec);

/// Of a private layout. Any other format is refused.
int64_t checked_packed_size(const Check& check, const WeightSpec& spec);

/// `dtype` is the layer's.
void check_weight(const Check& check, const Tensor& weight, const Tensor& scales, const WeightSpec& spec, DType dtype);

/// The same for `count` weights along a first dimension.
void check_stack(const Check& check, const Tensor& weights, const Tensor& scales, const WeightSpec& spec, DType dtype,
                 int64_t count);

/// Shows kernels a private layout, or a stack of them, as a `weight` with `scales`. Other formats stay as they are.
void open_weight(Tensor& weight, Tensor& scales, const WeightSpec& spec);

}  // namespace wootz
