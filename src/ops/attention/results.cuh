// How a warp's 16 rows of sums leave. They lie as tensor cores leave them: lane 4g + t has value 4j + 2h + e at row
// g + 8h and column 8j + 2t + e.
#pragma once

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "ops/attention/params.cuh"

namespace wootz {

inline constexpr int kWarpRows = 16;

WOOTZ_DEVICE int lane_row(int warp_row, int half) { return warp_row + 8 * half + lane_index() / 4; }

/// A number for each of a lane's two rows.
struct alignas(8) RowFactors {
  float of[2];

  template <int kCount>
  WOOTZ_DEVICE void apply(float (&sums)[kCount]) const {
    if (__all_sync(~0U, of[0] == 1 && of[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= of[i / 2 % 2];
  }
};

/// Writes from `first_column` on, to the output or to the piece's slot. If kInterleaved, of each 16 columns the even
/// ones come first, so a lane has four neighbours. Only with an `out_scale` may the output be FP8.
template <bool kInterleaved = false, class T, int kCount>
WOOTZ_DEVICE void store_rows(const AttentionParams<T>& p, const Part& part, int warp_row, int first_column,
                             const float (&sums)[kCount], RowFactors factors, const float* out_scale = nullptr) {
  const int lane = lane_index(), rows = uniform(part.rows);
  const bool split = uniform(part.count) > 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (warp_row + 8 * half >= rows) return;
    const int row = lane_row(warp_row, half), columns = row < rows ? p.out.width - first_column : 0;
    auto four_at = [&](int column) {
      auto own = [&](int i) { return sums[column / 2 + 2 * half + i] * factors.of[half]; };
      return kInterleaved ? float4{own(0), own(4), own(1), own(5)} : float4{own(0), own(1), own(4), own(5)};
    };

    if (split) {
      auto* to = reinterpret_cast<float4*>(p.schedule.partials.four(part.slot(), row, first_column / 4 + lane % 4));
#pragma unroll
      for (int column = 0; column < 2 * kCount; column += 16)
        store_if(column < columns, to + column / 4, four_at(column));
      continue;
    }

    const Head at(part, p.schedule.group, row);
    const int own_column = kInterleaved ? lane % 4 * 4 : lane % 2 * 8 + (lane & 2) * 2;
    T* to = p.out.rows.row(at.token, at.head) + first_column + own_column;
    auto for_each_four = [&](auto store) {
#pragma unroll
      for (int column = 0; column < 2 * kCount; column += 16) {
        const float4 four = four_at(column);
        uint2 pairs = {make_pair<T>(four.x, four.y), make_pair<T>(four.z, four.w)};
        if constexpr (!kInterleaved) {
          // Neighbours trade, so that four lanes fill a sector.
          const uint32_t other = __shfl_xor_sync(~0U, lane % 2 ? pairs.x : pairs.y, 1);
          pairs = lane % 2 ? uint2{other, pairs.y} : uint2{pairs.x, other};
        }
        store(column < columns - own_column, to + column, pairs);
      }
    };
    if (out_scale && p.out.scale) [[unlikely]] {
      const float inverse = 1 / *out_scale;
      for_each_four([&](bool wanted, T* place, uint2 pairs) {
        store_if(wanted, reinterpret_cast<uint32_t*>(p.out.code_of(place)),
                 p.out.codes(pairs.x, inverse) | p.out.codes(pairs.y, inverse) << 16);
      });
    } else {
      for_each_four(
          [](bool wanted, T* place, uint2 pairs) { store_if(wanted, reinterpret_cast<uint2*>(place), pairs); });
    }
  }
}

}  // namespace wootz
