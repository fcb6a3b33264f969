// A `Product` from CUTLASS's builders.
//
// It is launched without PDL: CUTLASS's epilogue warps read scales without waiting for the kernel before.
#pragma once

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "core/launch.cuh"
#include "ops/linear/blackwell/fusion.cuh"
#include "ops/linear/blackwell/products.h"

namespace wootz::blackwell {

template <Family kFamily, bool kBlocks, bool kSwapped>
struct Schedule;

/// Two SMs share a tile of 256 tokens.
template <bool kBlocks>
struct Schedule<Family::sm100, kBlocks, false> {
  using Arch = cutlass::arch::Sm100;
  using Tile = cute::Shape<cute::_256, cute::_128, cute::_128>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using Mainloop = std::conditional_t<kBlocks, cutlass::gemm::KernelTmaWarpSpecializedBlockwise2SmSm100,
                                      cutlass::gemm::KernelTmaWarpSpecialized2SmSm100>;
  using Epilogue = cutlass::epilogue::TmaWarpSpecialized2Sm;
};

template <bool kBlocks>
struct Schedule<Family::sm100, kBlocks, true> {
  using Arch = cutlass::arch::Sm100;
  using Tile = cute::Shape<cute::_128, cute::_32, cute::_128>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Mainloop = std::conditional_t<kBlocks, cutlass::gemm::KernelTmaWarpSpecializedBlockwise1SmSm100,
                                      cutlass::gemm::KernelTmaWarpSpecialized1SmSm100>;
  using Epilogue = cutlass::epilogue::TmaWarpSpecialized1Sm;
};

template <bool kBlocks>
struct Schedule<Family::sm120, kBlocks, false> {
  using Arch = cutlass::arch::Sm120;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_128>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Mainloop = cutlass::gemm::collective::KernelScheduleAuto;
  using Epilogue = cutlass::epilogue::collective::EpilogueScheduleAuto;
};

/// Block scales, by (row of the operand, column, 0). Those of x lie token by token, and a weight's row by row.
using XScales = cutlass::detail::Sm1xxBlockwiseScaleConfig<1, 128, 128, cute::UMMA::Major::MN>::LayoutSFA;
using WeightScales = cutlass::detail::Sm1xxBlockwiseScaleConfig<128, 1, 128, cute::UMMA::Major::K>::LayoutSFA;

/// With its padding, because scales are copied four at a time.
inline XScales layout_of_x_scales(const Tensor& scales) {
  const int tokens = round_up(scales.shape[0], 4), chunks = scales.shape[1], pitch = scales.strides[1];
  return {{{cute::_1{}, tokens}, {cute::_128{}, chunks}, 1}, {{}, {cute::_0{}, pitch}, 0}};
}

inline WeightScales layout_of_weight_scales(const Tensor& scales) {
  const int blocks = scales.shape[0], chunks = scales.shape[1], pitch = scales.strides[0];
  return {{{cute::_128{}, blocks}, {cute::_128{}, chunks}, 1}, {{cute::_0{}, pitch}, {}, 0}};
}

/// Of a matrix whose dense dimension is the one that `Stride` knows to be. A lone row's own stride may be anything.
template <class Stride>
Stride stride_of(const Tensor& matrix) {
  Stride stride{};
  constexpr int kFree = cute::is_static_v<std::decay_t<decltype(cute::get<0>(stride))>> ? 1 : 0;
  cute::get<kFree>(stride) = matrix.shape[0] > 1 ? matrix.strides[0] : matrix.shape[1];
  return stride;
}

/// CUTLASS computes D = A B^T. A is x and B the weight, unless they are swapped, and D is then transposed.
template <Family kFamily, WeightFormat kFormat, Form kForm>
class Gemm {
  static constexpr bool kBlocks = kFormat == WeightFormat::fp8_block;
  static constexpr bool kSwapped = kForm == Form::swapped, kBare = kForm == Form::sums;

  using S = Schedule<kFamily, kBlocks, kSwapped>;
  using Code = cutlass::float_e4m3_t;
  using Out = std::conditional_t<kBare, float, cutlass::bfloat16_t>;
  using Residual = std::conditional_t<kBare, void, Out>;
  using OutLayout = std::conditional_t<kSwapped, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>;
  static constexpr int kOutAlignment = 16 / sizeof(Out);

  using BlockTile = decltype(cute::shape_div(typename S::Tile{}, typename S::Cluster{}));
  using Finish = Fusion<BlockTile, kSwapped, !kBlocks>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename S::Arch, cutlass::arch::OpClassTensorOp, typename S::Tile, typename S::Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Residual, OutLayout, kOutAlignment, Out, OutLayout,
      kOutAlignment, typename S::Epilogue,
      std::conditional_t<kBare, cutlass::epilogue::fusion::ScaledAcc<float, float>,
                         typename Finish::Tree>>::CollectiveOp;

  template <class Order, bool kIsX>
  using Layout =
      std::conditional_t<kBlocks, cute::tuple<Order, std::conditional_t<kIsX, XScales, WeightScales>>, Order>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename S::Arch, cutlass::arch::OpClassTensorOp, Code, Layout<cutlass::layout::RowMajor, !kSwapped>, 16, Code,
      Layout<cutlass::layout::ColumnMajor, kSwapped>, 16, float, typename S::Tile, typename S::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename S::Mainloop>::CollectiveOp;

 public:
  /// A name of its own keeps the kernel's symbol short.
  struct Kernel : cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue> {};
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  static typename Kernel::Arguments arguments(const LinearArgs& args) {
    const Tensor &a = kSwapped ? args.weight : args.x, &b = kSwapped ? args.x : args.weight;
    typename Kernel::Arguments all{cutlass::gemm::GemmUniversalMode::kGemm,
                                   {int(a.shape[0]), int(b.shape[0]), int(args.spec.k), 1}};
    auto& loop = all.mainloop;
    loop.ptr_A = data_of<const Code>(a), loop.dA = stride_of<typename Kernel::StrideA>(a);
    loop.ptr_B = data_of<const Code>(b), loop.dB = stride_of<typename Kernel::StrideB>(b);
    if constexpr (kBlocks) {
      x_scales(loop) = std::tuple(data_of<const float>(args.x_scales), layout_of_x_scales(args.x_scales));
      weight_scales(loop) =
          std::tuple(data_of<const float>(args.weight_scales), layout_of_weight_scales(args.weight_scales));
    }
    auto& end = all.epilogue;
    end.ptr_D = data_of<Out>(args.out), end.dD = stride_of<typename Kernel::StrideD>(args.out);
    if constexpr (!kBare) {
      const Tensor& residual = args.residual ? args.residual : args.out;  // It is described even if it is not read.
      end.ptr_C = data_of<const Out>(residual), end.dC = stride_of<typename Kernel::StrideC>(residual);
      end.thread = Finish::arguments(args);
    }
    return all;
  }

  /// The address and the layout, in a main loop's arguments.
  template <bool kOfA>
  static auto scales(typename Mainloop::Arguments& loop) {
    if constexpr (kOfA) {
      return std::tie(loop.ptr_SFA, loop.layout_SFA);
    } else {
      return std::tie(loop.ptr_SFB, loop.layout_SFB);
    }
  }
  static auto x_scales(typename Mainloop::Arguments& loop) { return scales<!kSwapped>(loop); }
  static auto weight_scales(typename Mainloop::Arguments& loop) { return scales<kSwapped>(loop); }
};

inline void check_cutlass(cutlass::Status status, const char* action) {
  if (status == cutlass::Status::kSuccess) return;
  static_cast<void>(cudaGetLastError());
  fail(Error::Kind::cuda, "CUTLASS failed to ", action, ": ", cutlassGetStatusString(status));
}

template <Family kFamily, WeightFormat kFormat, Form kForm>
void Product<kFamily, kFormat, kForm>::launch(Context& context, const LinearArgs& args) {
  using G = Gemm<kFamily, kFormat, kForm>;
  const DeviceGuard guard(context.device().index);
  check_cuda(cudaSetDevice(context.device().index), "select the device");  // A new thread's tensor maps need that.
  const auto stream = static_cast<cudaStream_t>(context.stream());
  auto arguments = G::arguments(args);
  arguments.hw_info.device_id = context.device().index, arguments.hw_info.sm_count = context.info().sms;
  typename G::Adapter adapter;
  check_cutlass(adapter.can_implement(arguments), "accept a product");
  check_cutlass(adapter.initialize(arguments, nullptr, stream), "prepare a product");
  check_cutlass(adapter.run(stream), "launch a product");
}

template <Family kFamily, WeightFormat kFormat, Form kForm>
Inspection Product<kFamily, kFormat, kForm>::inspect(const LinearArgs& args, int token, int row, int column) {
  using G = Gemm<kFamily, kFormat, kForm>;
  auto arguments = G::arguments(args);
  Inspection found{G::Adapter::can_implement(arguments) == cutlass::Status::kSuccess, G::Kernel::SharedStorageSize,
                   static_cast<int64_t>(G::Adapter::get_workspace_size(arguments))};
  if constexpr (kFormat == WeightFormat::fp8_block) {
    auto at = [&](auto scales, int own) { return std::get<0>(scales) + std::get<1>(scales)(own, column, 0); };
    found.x_scale = at(G::x_scales(arguments.mainloop), token);
    found.weight_scale = at(G::weight_scales(arguments.mainloop), row);
  }
  return found;
}

}  // namespace wootz::blackwell
