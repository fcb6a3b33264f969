// A `Gemm` from CUTLASS's builders.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>

#include "core/view.h"
#include "formats/formats.h"
#include "gemm/blackwell/collectives.cuh"
#include "wootz/linear.h"

namespace wootz::blackwell {

// The epilogue, as a tree of CUTLASS's visitors.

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

/// A lone row's own stride may be anything.
inline int64_t pitch_of(const Tensor& matrix) { return matrix.shape[0] > 1 ? matrix.strides[0] : matrix.shape[1]; }

template <Family kFamily, class Format, Form kForm>
class CutlassGemm {
  static constexpr bool kSwapped = kForm == Form::swapped, kBare = kForm == Form::sums;

  template <class Tile>
  using Fused = Fusion<Tile, kSwapped, !Format::kInfo.block_scales>;
  template <class Tile>
  using Finish = std::conditional_t<kBare, BareSums<Tile>, typename Fused<Tile>::Tree>;
  using Out = std::conditional_t<kBare, float, cutlass::bfloat16_t>;

  /// The block scales of x lie token by token.
  using XLayout = BlockLayout<1, cute::UMMA::Major::MN>;

 public:
  using Parts = Collectives<kFamily, Format, kSwapped, /*kGrouped=*/false, XLayout, Out,
                            std::conditional_t<kBare, void, Out>, Finish>;

  static typename Parts::Kernel::Arguments arguments(const LinearArgs& args) {
    const int tokens = args.x.shape[0], n = args.spec.n, k = args.spec.k;
    typename Parts::Kernel::Arguments all{cutlass::gemm::GemmUniversalMode::kGemm,
                                          {kSwapped ? n : tokens, kSwapped ? tokens : n, k, 1}};
    Parts::for_operands(all.mainloop, [&]<class Stride>(auto is_x, auto& codes, Stride& stride, auto&... scales) {
      const Tensor& matrix = is_x ? args.x : args.weight;
      point(codes, matrix.data), stride = stride_of<Stride>(pitch_of(matrix) * Parts::kCodesInByte);
      if constexpr (sizeof...(scales) > 0) describe_scales<decltype(is_x)::value>(args, scales...);
    });
    auto& end = all.epilogue;
    end.ptr_D = data_of<Out>(args.out), end.dD = stride_of<typename Parts::Kernel::StrideD>(pitch_of(args.out));
    if constexpr (!kBare) {
      const Tensor& residual = args.residual ? args.residual : args.out;  // It is described even if it is not read.
      end.ptr_C = data_of<const Out>(residual), end.dC = stride_of<typename Parts::Kernel::StrideC>(pitch_of(residual));
      end.thread = Fused<typename Parts::BlockTile>::arguments(args);
    }
    return all;
  }

 private:
  template <bool kIsX, class Scale, class Layout>
  static void describe_scales(const LinearArgs& args, const Scale*& address, Layout& layout) {
    const int rows = kIsX ? args.x.shape[0] : args.spec.n, k = args.spec.k;
    if constexpr (Format::kInfo.has_group_scales()) {
      point(address,
            kIsX ? args.x_group_scales.data : data_of<float>(args.weight_scales) + swizzled_scales::offset(args.spec));
      layout = tile_layout(rows, k);
    } else if constexpr (kIsX) {
      // With its padding, because scales are copied four at a time.
      const int tokens = round_up(rows, 4), k_blocks = args.x_scales.shape[1], pitch = args.x_scales.strides[1];
      point(address, args.x_scales.data);
      layout = XLayout{{{cute::_1{}, tokens}, {cute::_128{}, k_blocks}, 1}, {{}, {cute::_0{}, pitch}, 0}};
    } else {
      point(address, args.weight_scales.data), layout = block_layout<128>(rows, k, args.weight_scales.strides[0]);
    }
  }
};

template <Family kFamily, class Format, Form kForm>
void Gemm<kFamily, Format, kForm>::launch(Context& context, const LinearArgs& args) {
  using G = CutlassGemm<kFamily, Format, kForm>;
  launch_cutlass<NamedKernel<G>>(context, G::arguments(args));
}

template <Family kFamily, class Format, Form kForm>
Inspection Gemm<kFamily, Format, kForm>::inspect(const LinearArgs& args, Coordinates at) {
  using G = CutlassGemm<kFamily, Format, kForm>;
  const auto arguments = G::arguments(args);
  Inspection found = inspect_cutlass<NamedKernel<G>>(arguments);
  G::Parts::for_operands(arguments.mainloop, [&](auto is_x, const auto&... operand) {
    (is_x ? found.x : found.weight) = G::Parts::locate(is_x ? at.token : at.row, at.column, operand...);
  });
  found.out = G::Parts::locate_result(at, arguments.epilogue.ptr_D, arguments.epilogue.dD);
  found.tokens = cute::get<kForm == Form::swapped>(arguments.problem_shape);
  return found;
}

}  // namespace wootz::blackwell
