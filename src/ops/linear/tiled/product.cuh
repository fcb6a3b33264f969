// What the tiled kernel's main loops share. A product multiplies a tile's stages, and knows where its sums belong:
//
//   multiply(ring, at, stages, release)  `release(slot)` hands a stage back.
//   join_pairs(), for_each(visit)        Calls `visit(token, pair, first, second)` for this thread's sums, counting
//                                        from its own `token` and `pair`.
//   own_sums(), add_quad(a, b, from)     Reads two pairs from a warp's quads in shared memory.
//   place(warp, quad, i)                 Where they belong.
#pragma once

#include "device/ring.cuh"
#include "device/wgmma.cuh"
#include "ops/linear/tiled/shapes.h"

namespace wootz {

/// The instructions in a line of 128 bytes.
inline constexpr int kLineSteps = kRowBytes / wgmma::kDepthBytes;

struct Place {
  int token, pair;
  WOOTZ_DEVICE Place(int token = 0, int pair = 0) : token(token), pair(pair) {}
};

/// A thread's sums, for the widest tile of a shape.
template <TileShape kTile>
class TileSums {
 public:
  static constexpr TileShape kShape = kTile;

  /// A quad is the four sums that a thread has of 8 columns of a slab. Calls `visit(index, quad)`.
  template <class Visit>
  WOOTZ_DEVICE void for_each_quad(Visit visit) {
    walk([&](int slab, int column, float* sums) {
      visit(column / 8 * kSlabs + slab, float4{sums[0], sums[1], sums[2], sums[3]});
    });
  }

  /// How many of a warp's quads hold any of the first `tokens`.
  WOOTZ_DEVICE static int quads(int warp, int tokens, int width) {
    if constexpr (kTile.swapped()) return ceil_div(min(tokens, width), 8) * kSlabs;
    return first_row(warp) < tokens ? kSums / 4 * kSlabs : 0;
  }

 protected:
  static constexpr int kSlabs = kShape.slabs, kSums = kShape.width / 2;

  WOOTZ_DEVICE explicit TileSums(const StageForm& form) : form_(form) {}

  /// Of the first slab.
  WOOTZ_DEVICE static int first_row(unsigned warp) {
    return warp / wgmma::kWarps * kSlabs * kSlabRows + warp % wgmma::kWarps * 16;
  }

  /// Calls `body.operator()<kWidth>(sums)` for the tile's width, with zeros to add to.
  template <int kLeast = kShape.least_width, int kMost = kShape.width, class Body>
  WOOTZ_DEVICE void with_width(Body body) {
    if constexpr (kLeast == kMost) {
      float sums[kSlabs][kMost / 2] = {};
      body.template operator()<kMost>(sums);
#pragma unroll
      for (int i = 0; i < kSlabs * kSums; ++i) {
        sums_[i / kSums][i % kSums] = i % kSums < kMost / 2 ? parted<kMost>(sums[i / kSums][i % kSums]) : 0;
      }
    } else {
      constexpr int kMiddle = (kLeast + kMost) / (2 * kWidthStep) * kWidthStep;
      form_.tokens <= kMiddle ? with_width<kLeast, kMiddle>(body) : with_width<kMiddle + kWidthStep, kMost>(body);
    }
  }

  /// ptxas serialises products of several widths whose sums meet, unless arithmetic parts them. In a loop over packed
  /// tiles the compiler would merge that arithmetic, so there it names the width.
  template <int kWidth>
  WOOTZ_DEVICE float parted(float sum) const {
    if constexpr (kShape.least_width == kShape.width) return sum;
    if constexpr (!kShape.packed() || !kShape.lasts()) return sum * form_.one;
    asm("mul.f32 %0, %0, %1; // %2" : "+f"(sum) : "f"(form_.one), "n"(kWidth));
    return sum;
  }

  /// Calls `visit(slab, column, sums)` for each quad within the tile's width, or for kAll.
  template <bool kAll = false, class Visit>
  WOOTZ_DEVICE void walk(Visit visit) {
#pragma unroll
    for (int column = 0; column < kShape.width; column += 8) {
      if (!kAll && column >= kShape.least_width && column % kWidthStep == 0 && column >= form_.tokens) return;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) visit(slab, column, sums_[slab] + column / 2);
    }
  }

  float sums_[kSlabs][kSums];
  const StageForm& form_;
};

/// Adds the two sides of a pair, which lie `apart`, for each of two tokens.
WOOTZ_DEVICE void add_sides(float (&first)[2], float (&second)[2], SharedAddress from, int apart) {
  for (int side = 0; side < 2; ++side) {
    float tokens[2];
    load_two(tokens, from + side * apart);
    first[side] += tokens[0], second[side] += tokens[1];
  }
}

/// 16-bit or FP8 operands, both read from shared memory. The weight's rows lie there by pairs.
template <class T, TileShape kTile>
class RowMajorProduct : public TileSums<kTile> {
 public:
  static constexpr float kFactor = 1;
  static constexpr bool kFp8 = sizeof(T) == 1;

  template <bool kAll = false, class Visit>
  WOOTZ_DEVICE void for_each(Visit visit) {
    this->template walk<kAll>([&](int slab, int column, float* sums) {
      for (int half = 0; half < 2; ++half) {
        const int row = slab * kSlabRows + 8 * half;
        visit(kTile.swapped() ? column : row, (kTile.swapped() ? row : column) / 2, sums[2 * half], sums[2 * half + 1]);
      }
    });
  }

  /// Where slabs are tokens. Calls `visit(token, pair, square)` for each 16 x 16 of a warp's results, as
  /// `store_matrices` takes them.
  template <class Result, class Visit>
  WOOTZ_DEVICE void for_each_square(Visit visit) {
    uint32_t squares[kTile.slabs][4];
    for_each([&](int token, int pair, float& first, float& second) {
      const int matrix = pair / 4 % 2 * 2 + token / 8 % 2;
      squares[token / kSlabRows][matrix] = make_pair<Result>(first, second);
      if (matrix == 3) visit(token - 8, pair - 4, squares[token / kSlabRows]);
    });
  }

  /// Where slabs are weights, a lane has one side of a pair for two tokens. It trades for both sides of one.
  WOOTZ_DEVICE void join_pairs() {
    if constexpr (kTile.swapped()) {
      const bool odd = own_row_ % 2;
      for_each([&](int, int, float& first, float& second) {
        const float other = __shfl_xor_sync(~0U, odd ? first : second, 4);
        first = odd ? other : first, second = odd ? second : other;
      });
    }
  }

  /// Where slabs are weights, the two lanes that have the sides of two pairs each read one of them.
  WOOTZ_DEVICE static int own_sums() {
    const int lane = lane_index();
    return kTile.swapped() ? (lane & ~4) * sizeof(float4) + (lane & 4) * 2 : lane * sizeof(float4);
  }

  WOOTZ_DEVICE static void add_quad(float (&first)[2], float (&second)[2], SharedAddress from) {
    if constexpr (kTile.swapped()) return add_sides(first, second, from, 4 * sizeof(float4));
    const float4 quad = shared<float4>(from);
    first[0] += quad.x, first[1] += quad.y, second[0] += quad.z, second[1] += quad.w;
  }

  WOOTZ_DEVICE static Place place(int warp, unsigned quad, int i) {
    const unsigned row = TileSums<kTile>::first_row(warp) + quad % kTile.slabs * kSlabRows, g = lane_index() / 4U;
    const unsigned column = quad / kTile.slabs * 8 + lane_index() % 4U * 2;
    return kTile.swapped() ? Place(column + i, row / 2 + g / 2 + g % 2 * 4) : Place(row + g + 8 * i, column / 2);
  }

 protected:
  WOOTZ_DEVICE RowMajorProduct(const StageForm& form, int warp)
      : TileSums<kTile>(form),
        group_row_(this->first_row(warp & -wgmma::kWarps)),
        own_row_(this->first_row(warp) + lane_index() / 4),
        token(kTile.swapped() ? lane_index() % 4 * 2 + own_row_ % 2 : own_row_),
        pair(kTile.swapped() ? own_row_ / 2 : lane_index() % 4) {}

  struct Stage {
    SharedAddress address;
    wgmma::Operand slabs, across;
  };

  WOOTZ_DEVICE Stage stage_at(SharedAddress address) const {
    const wgmma::Operand x(address), weights = x + this->form_.weights_offset;
    return {address, (kTile.swapped() ? weights : x) + group_row_ * kRowBytes, kTile.swapped() ? x : weights};
  }

  /// Starts one slab's product with a stage. `meanwhile` runs once the tensor cores have some of it.
  template <bool kAdd, int kCount, class Meanwhile>
  WOOTZ_DEVICE static void issue(float (&sums)[kCount], const Stage& stage, int slab, Meanwhile meanwhile) {
    const wgmma::Operand a = stage.slabs + slab * kSlabRows * kRowBytes, b = stage.across;
    wgmma::multiply<T, kAdd>(sums, a, b);
    meanwhile();
#pragma unroll
    for (int at = wgmma::kDepthBytes; at < kRowBytes; at += wgmma::kDepthBytes)
      wgmma::multiply<T>(sums, a + at, b + at);
  }

  const int group_row_, own_row_;  ///< Of the first slab: the warpgroup's, and the thread's.

 public:
  const int token, pair;
};

}  // namespace wootz
