// What CUTLASS's builders are asked for, by a single GEMM and by a group of them.
//
// CUTLASS computes D = A B^T. A is x and B the weight, unless they are swapped, and D is then transposed. Its kernels
// are launched without PDL, because their epilogue warps read scales without waiting for the kernel before.
#pragma once

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "device/launch.cuh"
#include "gemm/blackwell/gemm.h"

namespace wootz::blackwell {

template <class Format, class Rows, class Blocks, class Groups>
using ByScales = std::conditional_t<Format::kInfo.has_group_scales(), Groups,
                                    std::conditional_t<Format::kInfo.block_scales, Blocks, Rows>>;

template <Family kFamily, class Format, bool kSwapped, bool kGrouped>
struct Schedule;

/// Two SMs share a tile of 256 tokens, where there are likely to be so many. A step of K is 128 bytes.
template <class Format, bool kSwapped, bool kGrouped>
struct Schedule<Family::sm100, Format, kSwapped, kGrouped> {
  static constexpr int kSms = kSwapped || kGrouped ? 1 : 2, kPacking = Format::kInfo.has_group_scales() ? 2 : 1;

  template <class Paired, class Lone, class Grouped>
  using ByKind = std::conditional_t<kGrouped, Grouped, std::conditional_t<kSms == 2, Paired, Lone>>;

  using Arch = cutlass::arch::Sm100;
  using Tile = cute::Shape<cute::Int<128 * kSms>, cute::Int<kSwapped ? 32 * kPacking : 128>, cute::Int<128 * kPacking>>;
  using Cluster = cute::Shape<cute::Int<kSms>, cute::_1, cute::_1>;
  using Mainloop = ByScales<
      Format,
      ByKind<cutlass::gemm::KernelTmaWarpSpecialized2SmSm100, cutlass::gemm::KernelTmaWarpSpecialized1SmSm100,
             cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100>,
      ByKind<cutlass::gemm::KernelTmaWarpSpecializedBlockwise2SmSm100,
             cutlass::gemm::KernelTmaWarpSpecializedBlockwise1SmSm100,
             cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise1SmSm100>,
      ByKind<cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100, cutlass::gemm::KernelTmaWarpSpecialized1SmNvf4Sm100,
             cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100>>;
  using Epilogue = ByKind<cutlass::epilogue::TmaWarpSpecialized2Sm, cutlass::epilogue::TmaWarpSpecialized1Sm,
                          cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm>;
};

template <class Format, bool kGrouped>
struct Schedule<Family::sm120, Format, false, kGrouped> {
  using Arch = cutlass::arch::Sm120;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_128>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Mainloop = cutlass::gemm::collective::KernelScheduleAuto;
  using Epilogue = cutlass::epilogue::collective::EpilogueScheduleAuto;
};

// Scales, by (row of the operand, column, 0).

/// FP8's, each for kRows by 128.
template <int kRows, cute::UMMA::Major kOrder = cute::UMMA::Major::K>
using BlockLayout = typename cutlass::detail::Sm1xxBlockwiseScaleConfig<kRows, 128, 128, kOrder>::LayoutSFA;

template <int kRows>
WOOTZ_INLINE BlockLayout<kRows> block_layout(int rows, int k, int pitch) {
  return {{{cute::Int<kRows>{}, ceil_div(rows, kRows)}, {cute::_128{}, ceil_div(k, 128)}, 1},
          {{cute::_0{}, pitch}, {}, 0}};
}

/// NVFP4's.
WOOTZ_INLINE auto tile_layout(int rows, int k) {
  return cutlass::detail::Sm1xxBlockScaledConfig<kNvfp4Group>::tile_atom_to_shape_SFA(cute::make_shape(rows, 1, k));
}

/// Of a matrix whose dense dimension is the one that `Stride` knows to be.
template <class Stride>
WOOTZ_INLINE Stride stride_of(int64_t elements) {
  Stride stride{};
  cute::get<cute::is_static_v<std::decay_t<decltype(cute::get<0>(stride))>> ? 1 : 0>(stride) = elements;
  return stride;
}

/// `Finish<block's tile>` is the epilogue. `XLayout` is that of the block scales of x.
template <Family kFamily, class Format, bool kSwapped, bool kGrouped, class XLayout, class Out, class Residual,
          template <class> class Finish>
class Collectives {
  using S = Schedule<kFamily, Format, kSwapped, kGrouped>;
  using Unit = ByScales<Format, cutlass::arch::OpClassTensorOp, cutlass::arch::OpClassTensorOp,
                        cutlass::arch::OpClassBlockScaledTensorOp>;
  using Code =
      ByScales<Format, cutlass::float_e4m3_t, cutlass::float_e4m3_t, cutlass::nv_float4_t<cutlass::float_e2m1_t>>;

  /// A group's are in arrays.
  template <class T>
  using Each = std::conditional_t<kGrouped, T*, T>;

  template <class Order, bool kIsX>
  using Layout =
      ByScales<Format, Each<Order>, cute::tuple<Each<Order>, Each<std::conditional_t<kIsX, XLayout, BlockLayout<128>>>>,
               Each<Order>>;
  using OutLayout = Each<std::conditional_t<kSwapped, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>>;

 public:
  static constexpr int kCodesInByte = Format::kInfo.has_group_scales() ? 2 : 1;

  using BlockTile = decltype(cute::shape_div(typename S::Tile{}, typename S::Cluster{}));
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename S::Arch, Unit, typename S::Tile, typename S::Cluster, cutlass::epilogue::collective::EpilogueTileAuto,
      float, float, Residual, OutLayout, 16 / sizeof(Out), Out, OutLayout, 16 / sizeof(Out), typename S::Epilogue,
      Finish<BlockTile>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename S::Arch, Unit, Code, Layout<cutlass::layout::RowMajor, !kSwapped>, 16 * kCodesInByte, Code,
      Layout<cutlass::layout::ColumnMajor, kSwapped>, 16 * kCodesInByte, float, typename S::Tile, typename S::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename S::Mainloop>::CollectiveOp;
  using Shape = std::conditional_t<kGrouped, cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>,
                                   cute::Shape<int, int, int, int>>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<Shape, Mainloop, Epilogue>;

  /// Calls `visit(is_x, codes, stride)` for both operands in a main loop's arguments, and with `address, layout` of any
  /// scales behind those.
  template <class Loop, class Visit>
  WOOTZ_INLINE static void for_operands(Loop& loop, Visit visit) {
    if constexpr (!Format::kInfo.scales_in_mainloop()) {
      visit(std::bool_constant<!kSwapped>{}, loop.ptr_A, loop.dA);
      visit(std::bool_constant<kSwapped>{}, loop.ptr_B, loop.dB);
    } else {
      visit(std::bool_constant<!kSwapped>{}, loop.ptr_A, loop.dA, loop.ptr_SFA, loop.layout_SFA);
      visit(std::bool_constant<kSwapped>{}, loop.ptr_B, loop.dB, loop.ptr_SFB, loop.layout_SFB);
    }
  }

  // For an `Inspection`.

  template <class Stride, class Scale = char, class Scales = cute::Layout<cute::Shape<int, int, int>>>
  static Inspection::Operand locate(int row, int column, const void* codes, Stride stride,
                                    const Scale* scales = nullptr, Scales layout = {}) {
    const int64_t at = row * int64_t{cute::get<0>(stride)} + column * int64_t{cute::get<1>(stride)};
    return {static_cast<const char*>(codes) + at / kCodesInByte, scales ? scales + layout(row, column, 0) : nullptr};
  }

  template <class Stride>
  static const void* locate_result(Coordinates at, const Out* first, Stride stride) {
    return first + at.token * int64_t{cute::get<kSwapped>(stride)} + at.row * int64_t{cute::get<!kSwapped>(stride)};
  }
};

/// The kernel of `Owner::Parts`, with a short symbol. nvcc's launch stubs must not spell out CUTLASS's types, its
/// parameters included, because GCC gives some of their constants another integer type.
template <class Owner>
struct NamedKernel : Owner::Parts::Kernel {
  using Base = typename Owner::Parts::Kernel;

  struct Params : Base::Params {};

  static Params to_underlying_arguments(const typename Base::Arguments& arguments, void* workspace) {
    return {Base::to_underlying_arguments(arguments, workspace)};
  }
};

template <class>
using BareSums = cutlass::epilogue::fusion::Sm90EVT<
    cutlass::epilogue::fusion::Sm90Compute<cutlass::epilogue::thread::Identity, float, float,
                                           cutlass::FloatRoundStyle::round_to_nearest>,
    cutlass::epilogue::fusion::Sm90AccFetch>;

template <class T>
WOOTZ_INLINE void point(const T*& pointer, const void* address) {
  pointer = static_cast<const T*>(address);
}

template <class Kernel>
void launch_cutlass(const Context& context, typename Kernel::Arguments arguments, void* workspace = nullptr) {
  auto check = [](cutlass::Status status, const char* action) {
    if (status == cutlass::Status::kSuccess) return;
    static_cast<void>(cudaGetLastError());
    fail(Error::Kind::cuda, "CUTLASS failed to ", action, ": ", cutlassGetStatusString(status));
  };
  const DeviceGuard guard(context.device().index);
  check_cuda(cudaSetDevice(context.device().index), "select the device");  // A new thread's TMA descriptors need that.
  const auto stream = static_cast<cudaStream_t>(context.stream());
  arguments.hw_info.device_id = context.device().index, arguments.hw_info.sm_count = context.info().sms;
  cutlass::gemm::device::GemmUniversalAdapter<Kernel> adapter;
  check(adapter.can_implement(arguments), "accept a GEMM");
  check(adapter.initialize(arguments, workspace, stream), "prepare a GEMM");
  check(adapter.run(stream), "launch a GEMM");
}

template <class Kernel>
Inspection inspect_cutlass(const typename Kernel::Arguments& arguments) {
  Inspection found{};
  found.implementable = Kernel::can_implement(arguments), found.shared_memory = Kernel::SharedStorageSize;
  found.workspace = Kernel::get_workspace_size(arguments);
  return found;
}

}  // namespace wootz::blackwell
