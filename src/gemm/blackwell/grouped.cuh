// A `GroupedGemm` from CUTLASS's builders, and the job that describes its groups on the GPU.
#pragma once

#include "core/carver.h"
#include "device/launch.cuh"
#include "gemm/blackwell/collectives.cuh"
#include "gemm/blackwell/grouped.h"

namespace wootz::blackwell {

/// An item is a group, and a K block's scale of 1 for an operand that has none.
template <Family kFamily, class Format, Form kForm>
struct CutlassGroupedGemm {
  static constexpr bool kSwapped = kForm == Form::swapped;
  using Parts = Collectives<kFamily, Format, kSwapped, /*kGrouped=*/true, BlockLayout<1>, float, void, BareSums>;

  // The arrays in these are in the scratch.
  Groups groups;
  typename Parts::Shape shapes;
  typename Parts::Mainloop::Arguments loop;
  float** sums;
  typename Parts::Kernel::StrideD sums_strides;
  float* ones;
  int64_t bytes;

  CutlassGroupedGemm(const Groups& all, char* scratch) : groups(all) {
    Carver carver(scratch);
    auto take = [&]<class T>(T*& array) { array = carver.take<T>(all.list.most); };
    shapes.num_groups = all.list.most;
    take(shapes.problem_shapes), take(sums), take(sums_strides);
    Parts::for_operands(loop, [&](auto, auto&... arrays) { (take(arrays), ...); });
    ones = carver.take<float>(k_blocks());
    bytes = carver.bytes();
  }

  typename Parts::Kernel::Arguments arguments() const {
    typename Parts::Kernel::Arguments all{cutlass::gemm::GemmUniversalMode::kGrouped, shapes, loop};
    all.epilogue.ptr_D = sums, all.epilogue.dD = sums_strides;
    return all;
  }

  WOOTZ_INLINE int k_blocks() const { return ceil_div(groups.k, kFp8BlockK); }
  int64_t items() const { return std::max(shapes.num_groups, k_blocks()); }

  WOOTZ_INLINE void operator()(int64_t i) const {
    if (i < k_blocks()) ones[i] = 1;
    if (i >= shapes.num_groups) return;
    const Group group = groups[i];
    shapes.problem_shapes[i] = {kSwapped ? groups.n : group.tokens, kSwapped ? group.tokens : groups.n, groups.k};
    sums[i] = group.sums, sums_strides[i] = stride_of<std::remove_pointer_t<decltype(sums_strides)>>(groups.n);
    Parts::for_operands(loop, [&]<class Stride>(auto is_x, auto* codes, Stride* strides, auto*... scales) {
      const Operand own = is_x ? group.x : group.weight;
      point(codes[i], own.codes), strides[i] = stride_of<Stride>(own.pitch * Parts::kCodesInByte);
      if constexpr (sizeof...(scales) > 0)
        describe_scales<decltype(is_x)::value>(own, is_x ? group.tokens : groups.n, scales[i]...);
    });
  }

 private:
  template <bool kIsX, class Scale, class Layout>
  WOOTZ_INLINE void describe_scales(const Operand& own, int rows, const Scale*& address, Layout& layout) const {
    point(address, own.scales ? own.scales : ones);
    if constexpr (Format::kInfo.has_group_scales()) {
      layout = tile_layout(rows, groups.k);
    } else {
      layout = block_layout<(kIsX ? 1 : 128)>(rows, groups.k, own.scales_pitch);
    }
  }
};

template <Family kFamily, class Format, Form kForm>
void GroupedGemm<kFamily, Format, kForm>::launch(Context& context, const Groups& groups, char* scratch) {
  using G = CutlassGroupedGemm<kFamily, Format, kForm>;
  const G gemm(groups, scratch);
  launch_job(context, gemm);
  launch_cutlass<NamedKernel<G>>(context, gemm.arguments(), scratch + gemm.bytes);
}

template <Family kFamily, class Format, Form kForm>
Inspection GroupedGemm<kFamily, Format, kForm>::inspect(const Groups& groups, char* scratch, int sms, int group,
                                                        Coordinates at) {
  using G = CutlassGroupedGemm<kFamily, Format, kForm>;
  const G gemm(groups, scratch);
  for (int64_t item = 0; item < gemm.items(); ++item) gemm(item);
  auto arguments = gemm.arguments();
  arguments.hw_info.sm_count = sms, arguments.problem_shape.host_problem_shapes = gemm.shapes.problem_shapes;
  Inspection found = inspect_cutlass<NamedKernel<G>>(arguments);
  found.workspace += gemm.bytes;
  G::Parts::for_operands(gemm.loop, [&](auto is_x, const auto*... arrays) {
    (is_x ? found.x : found.weight) = G::Parts::locate(is_x ? at.token : at.row, at.column, arrays[group]...);
  });
  found.out = G::Parts::locate_result(at, gemm.sums[group], gemm.sums_strides[group]);
  found.tokens = cute::get<G::kSwapped>(gemm.shapes.problem_shapes[group]);
  return found;
}

}  // namespace wootz::blackwell
