// What happens to sums on their way out of a CUTLASS kernel, as a tree of its visitors.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>

#include "core/view.h"
#include "wootz/linear.h"

namespace wootz::blackwell {

/// residual + bias + token_scale * row_scale * sum, in float32. With block scales the sum has been scaled.
template <class Tile, bool kSwapped, bool kScaled>
class Fusion {
  using Half = cutlass::bfloat16_t;

  /// A value for each row of the kernel's result, or for each column. A `bool` step may also be 0, for one value.
  /// They are loaded one by one, so they need no alignment or padding.
  template <bool kByRow, class T, class Step>
  using Vector = std::conditional_t<
      kByRow, cutlass::epilogue::fusion::Sm90ColBroadcast<0, Tile, T, float, cute::Stride<Step, cute::_0, cute::_0>, 1>,
      cutlass::epilogue::fusion::Sm90RowBroadcast<0, Tile, T, float, cute::Stride<cute::_0, Step, cute::_0>, 1>>;

  template <template <class> class Function, class Result, class... Operands>
  using Apply = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<Function, Result, float, cutlass::FloatRoundStyle::round_to_nearest>,
      Operands...>;

  using Sum = cutlass::epilogue::fusion::Sm90AccFetch;
  using TokenScale = Vector<!kSwapped, float, bool>;
  using RowScale = Vector<kSwapped, float, cute::_1>;
  using Bias = Vector<kSwapped, Half, cute::_1>;
  using Biased = std::conditional_t<kScaled,
                                    Apply<cutlass::homogeneous_multiply_add, float, TokenScale,
                                          Apply<cutlass::multiplies, float, RowScale, Sum>, Bias>,
                                    Apply<cutlass::plus, float, Sum, Bias>>;

 public:
  /// CUTLASS knows this root, and loads no residual if its factor is 0.
  using Tree = Apply<cutlass::homogeneous_multiply_add, Half, cutlass::epilogue::fusion::Sm90ScalarBroadcast<float>,
                     cutlass::epilogue::fusion::Sm90SrcFetch<Half>, Biased>;

  /// A node's arguments follow those of its operands.
  static typename Tree::Arguments arguments(const LinearArgs& args) {
    const typename Bias::Arguments bias{data_of<const Half>(args.bias)};
    const float adds = args.residual ? 1 : 0;
    if constexpr (kScaled) {
      typename TokenScale::Arguments token_scale{data_of<const float>(args.x_scales)};
      if constexpr (kSwapped) {
        cute::get<1>(token_scale.dRow) = args.x_scales.shape[0] > 1;
      } else {
        cute::get<0>(token_scale.dCol) = args.x_scales.shape[0] > 1;
      }
      const typename RowScale::Arguments row_scale{data_of<const float>(args.weight_scales)};
      return {{{adds}}, {}, {token_scale, {row_scale, {}, {}}, bias, {}}, {}};
    } else {
      return {{{adds}}, {}, {{}, bias, {}}, {}};
    }
  }
};

}  // namespace wootz::blackwell
