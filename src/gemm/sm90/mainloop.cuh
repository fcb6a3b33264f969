// The three main loops on `wgmma`, which `linear` and `moe` share: 16-bit, FP8 with promotion, and dequantising in
// registers. Each multiplies a tile's stages, and knows where its accumulators belong:
//
//   multiply(pipeline, at, stages, release)  Calls `release(slot)` when it is done with a stage.
//   join_pairs(), for_each(visit)            Calls `visit(token, pair, first, second)` for this thread's accumulators,
//                                            counting from its own `token` and `pair`.
//   own_acc(), add_quad(a, b, from)          Reads two pairs from a warp's quads in shared memory.
//   place(warp, quad, i)                     Where they belong.
#pragma once

#include "core/view.h"
#include "device/pipeline.cuh"
#include "device/tma.cuh"
#include "device/wgmma.cuh"
#include "formats/formats.h"
#include "gemm/sm90/config.h"

namespace wootz {

/// The instructions in a line of 128 bytes.
inline constexpr int kLineSteps = kRowBytes / wgmma::kDepthBytes;

struct Place {
  int token, pair;
  WOOTZ_DEVICE Place(int token = 0, int pair = 0) : token(token), pair(pair) {}
};

/// A thread's, for the widest tile of a shape.
template <TileShape kTile>
class Accumulators {
 public:
  static constexpr TileShape kShape = kTile;

  /// A quad is the four accumulators that a thread has of 8 columns of an M tile. Calls `visit(index, quad)`.
  template <class Visit>
  WOOTZ_DEVICE void for_each_quad(Visit visit) {
    for_each_column([&](int m_tile, int column, float* acc) {
      visit(column / 8 * kMTiles + m_tile, float4{acc[0], acc[1], acc[2], acc[3]});
    });
  }

  /// How many of a warp's quads hold any of the first `tokens`.
  WOOTZ_DEVICE static int quads(int warp, int tokens, int width) {
    if constexpr (kTile.swapped()) return ceil_div(min(tokens, width), 8) * kMTiles;
    return first_row(warp) < tokens ? kAcc / 4 * kMTiles : 0;
  }

 protected:
  static constexpr int kMTiles = kShape.m_tiles, kAcc = kShape.width / 2;

  WOOTZ_DEVICE explicit Accumulators(const StageLayout& layout) : layout_(layout) {}

  /// Of the first M tile.
  WOOTZ_DEVICE static int first_row(unsigned warp) {
    return warp / wgmma::kWarps * kMTiles * kWgmmaM + warp % wgmma::kWarps * 16;
  }

  /// Calls `body.operator()<kWidth>(acc)` for the tile's width, with zeros to add to.
  template <int kLeast = kShape.least_width, int kMost = kShape.width, class Body>
  WOOTZ_DEVICE void with_width(Body body) {
    if constexpr (kLeast == kMost) {
      float acc[kMTiles][kMost / 2] = {};
      body.template operator()<kMost>(acc);
#pragma unroll
      for (int i = 0; i < kMTiles * kAcc; ++i) {
        acc_[i / kAcc][i % kAcc] = i % kAcc < kMost / 2 ? separated<kMost>(acc[i / kAcc][i % kAcc]) : 0;
      }
    } else {
      constexpr int kMiddle = (kLeast + kMost) / (2 * kWidthStep) * kWidthStep;
      layout_.tokens <= kMiddle ? with_width<kLeast, kMiddle>(body) : with_width<kMiddle + kWidthStep, kMost>(body);
    }
  }

  /// ptxas serialises `wgmma` of several widths whose accumulators meet, unless arithmetic parts them. In a persistent
  /// loop that dequantises, the compiler would merge that arithmetic, so there it names the width.
  template <int kWidth>
  WOOTZ_DEVICE float separated(float sum) const {
    if constexpr (kShape.least_width == kShape.width) return sum;
    if constexpr (!kShape.dequantizes() || !kShape.is_persistent()) return sum * layout_.one;
    asm("mul.f32 %0, %0, %1; // %2" : "+f"(sum) : "f"(layout_.one), "n"(kWidth));
    return sum;
  }

  /// Calls `visit(m_tile, column, acc)` for each quad within the tile's width, or for kAll.
  template <bool kAll = false, class Visit>
  WOOTZ_DEVICE void for_each_column(Visit visit) {
#pragma unroll
    for (int column = 0; column < kShape.width; column += 8) {
      if (!kAll && column >= kShape.least_width && column % kWidthStep == 0 && column >= layout_.tokens) return;
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) visit(m_tile, column, acc_[m_tile] + column / 2);
    }
  }

  float acc_[kMTiles][kAcc];
  const StageLayout& layout_;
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
class RowMajorMainloop : public Accumulators<kTile> {
 public:
  static constexpr float kFactor = 1;
  static constexpr bool kFp8 = sizeof(T) == 1;

  template <bool kAll = false, class Visit>
  WOOTZ_DEVICE void for_each(Visit visit) {
    this->template for_each_column<kAll>([&](int m_tile, int column, float* acc) {
      for (int half = 0; half < 2; ++half) {
        const int row = m_tile * kWgmmaM + 8 * half;
        visit(kTile.swapped() ? column : row, (kTile.swapped() ? row : column) / 2, acc[2 * half], acc[2 * half + 1]);
      }
    });
  }

  /// Where M tiles are tokens. Calls `visit(token, pair, square)` for each 16 x 16 of a warp's results, as
  /// `store_matrices` takes them.
  template <class Result, class Visit>
  WOOTZ_DEVICE void for_each_square(Visit visit) {
    uint32_t squares[kTile.m_tiles][4];
    for_each([&](int token, int pair, float& first, float& second) {
      const int matrix = pair / 4 % 2 * 2 + token / 8 % 2;
      squares[token / kWgmmaM][matrix] = make_pair<Result>(first, second);
      if (matrix == 3) visit(token - 8, pair - 4, squares[token / kWgmmaM]);
    });
  }

  /// Where M tiles are weights, a lane has one side of a pair for two tokens. It trades for both sides of one.
  WOOTZ_DEVICE void join_pairs() {
    if constexpr (kTile.swapped()) {
      const bool odd = own_row_ % 2;
      for_each([&](int, int, float& first, float& second) {
        const float other = __shfl_xor_sync(~0U, odd ? first : second, 4);
        first = odd ? other : first, second = odd ? second : other;
      });
    }
  }

  /// Where M tiles are weights, the two lanes that have the sides of two pairs each read one of them.
  WOOTZ_DEVICE static int own_acc() {
    const int lane = lane_index();
    return kTile.swapped() ? (lane & ~4) * sizeof(float4) + (lane & 4) * 2 : lane * sizeof(float4);
  }

  WOOTZ_DEVICE static void add_quad(float (&first)[2], float (&second)[2], SharedAddress from) {
    if constexpr (kTile.swapped()) return add_sides(first, second, from, 4 * sizeof(float4));
    const float4 quad = shared<float4>(from);
    first[0] += quad.x, first[1] += quad.y, second[0] += quad.z, second[1] += quad.w;
  }

  WOOTZ_DEVICE static Place place(int warp, unsigned quad, int i) {
    const unsigned row = Accumulators<kTile>::first_row(warp) + quad % kTile.m_tiles * kWgmmaM, g = lane_index() / 4U;
    const unsigned column = quad / kTile.m_tiles * 8 + lane_index() % 4U * 2;
    return kTile.swapped() ? Place(column + i, row / 2 + g / 2 + g % 2 * 4) : Place(row + g + 8 * i, column / 2);
  }

 protected:
  WOOTZ_DEVICE RowMajorMainloop(const StageLayout& layout, int warp)
      : Accumulators<kTile>(layout),
        group_row_(this->first_row(warp & -wgmma::kWarps)),
        own_row_(this->first_row(warp) + lane_index() / 4),
        token(kTile.swapped() ? lane_index() % 4 * 2 + own_row_ % 2 : own_row_),
        pair(kTile.swapped() ? own_row_ / 2 : lane_index() % 4) {}

  struct Stage {
    SharedAddress address;
    wgmma::Operand a, b;
  };

  WOOTZ_DEVICE Stage stage_at(SharedAddress address) const {
    const wgmma::Operand x(address), weights = x + this->layout_.weights_offset;
    return {address, (kTile.swapped() ? weights : x) + group_row_ * kRowBytes, kTile.swapped() ? x : weights};
  }

  /// Issues one M tile's `wgmma` for a stage. `meanwhile` runs once the tensor cores have some of it.
  template <bool kAdd, int kCount, class Meanwhile>
  WOOTZ_DEVICE static void issue(float (&acc)[kCount], const Stage& stage, int m_tile, Meanwhile meanwhile) {
    const wgmma::Operand a = stage.a + m_tile * kWgmmaM * kRowBytes, b = stage.b;
    wgmma::multiply<T, kAdd>(acc, a, b);
    meanwhile();
#pragma unroll
    for (int at = wgmma::kDepthBytes; at < kRowBytes; at += wgmma::kDepthBytes) wgmma::multiply<T>(acc, a + at, b + at);
  }

  const int group_row_, own_row_;  ///< Of the first M tile: the warpgroup's, and the thread's.

 public:
  const int token, pair;
};

/// For 16-bit weights.
template <class T, TileShape kTile>
class DenseMainloop : public RowMajorMainloop<T, kTile> {
 public:
  static constexpr bool kBlockScaled = false;

  WOOTZ_DEVICE DenseMainloop(const StageLayout& layout, int warp) : DenseMainloop::RowMajorMainloop(layout, warp) {}

  /// One stage's `wgmma` stay in flight while the next's are issued.
  template <class Release>
  WOOTZ_DEVICE void multiply(const Pipeline& pipeline, PipelineState& at, int stages, Release release) {
    this->with_width([&]<int kWidth>(auto& acc) {
      for (auto& m_tile : acc) wgmma::hold(m_tile);
      int previous = -1;
#pragma unroll 1
      for (; stages > 0; --stages, pipeline.advance(at)) {
        pipeline.full(at.slot).wait(at.parity);
        wgmma::begin();
#pragma unroll
        for (int m_tile = 0; m_tile < this->kMTiles; ++m_tile) {
          this->template issue<true>(acc[m_tile], this->stage_at(pipeline.stage(at.slot)), m_tile, [] {});
        }
        wgmma::commit();
        wgmma::wait<1>();
        if (previous >= 0) release(previous);
        previous = at.slot;
      }
      wgmma::wait<0>();
      for (auto& m_tile : acc) wgmma::hold(m_tile);
      release(previous);
    });
  }
};

// FP8, with promotion.
//
// The tensor cores keep about 14 bits of an FP8 sum, so each K block's is added to a float32 one, and scaled on the
// way. Meanwhile they serve another warpgroup, or this one's next K block if there are registers for it.

template <TileShape kTile, bool kScaled>
class Fp8Mainloop : public RowMajorMainloop<E4M3, kTile> {
  static constexpr bool kSwapped = kTile.swapped();
  static constexpr int kUnitRows = kTile.unit_rows(), kUnits = kTile.units(), kWeightBytes = kTile.weight_bytes();
  /// An M tile that is too wide for the registers to hold its partial sums takes two turns.
  static constexpr int kHalves = kTile.width > 192 ? 2 : 1;

 public:
  static constexpr bool kBlockScaled = kScaled;

  WOOTZ_DEVICE Fp8Mainloop(const StageLayout& layout, int warp) : Fp8Mainloop::RowMajorMainloop(layout, warp) {
    const unsigned row = this->own_row_;
    own_scale_ = kSwapped ? row / kUnitRows * 8 + row % 2 * 4 : kRowScaleBytes + 4 * (layout.first_scale + row);
    if constexpr (kScaled) pin(own_scale_);
  }

  template <class Release>
  WOOTZ_DEVICE void multiply(const Pipeline& pipeline, PipelineState& at, int stages, Release release) {
    this->with_width([&]<int kWidth>(auto& acc) {
      if constexpr (!kTile.whole_sm() && kSwapped && fits<kWidth>(2)) {
        overlap<kWidth, 4>(acc[0], pipeline, at, stages, release);
        overlap<kWidth, 2>(acc[0], pipeline, at, stages, release);
      }
      alternate<kWidth>(acc, pipeline, at, stages, release);
    });
  }

 private:
  using Stage = typename Fp8Mainloop::RowMajorMainloop::Stage;

  /// Whether the registers hold so many turns with their scales.
  template <int kWidth>
  static constexpr bool fits(int turns) {
    return kTile.m_tiles * kWidth / 2 + turns * (kWidth / 2 + (kScaled ? kWidth / 4 : 0)) + 24 <= kTile.registers();
  }

  /// One M tile, or a half of it, times one K block.
  template <int kWidth>
  class Turn {
    static constexpr bool kEarlyScales = !kSwapped || fits<kWidth>(1);

   public:
    WOOTZ_DEVICE explicit Turn(Fp8Mainloop& mainloop) : mainloop_(mainloop) {}

    template <class Meanwhile>
    WOOTZ_DEVICE void start(Stage stage, int m_tile, int half, Meanwhile meanwhile) {
      stage.b = stage.b + half * kWidth * kRowBytes;
      scales_at_ = stage.address + mainloop_.layout_.weights_offset + kWeightBytes;
      wgmma::hold(partial_);
      wgmma::begin();
      Fp8Mainloop::template issue<false>(partial_, stage, m_tile, [&] {
        if (kScaled && half == 0) load_scales(m_tile);
        meanwhile();
      });
      wgmma::commit();
    }

    /// Once its `wgmma` have ended. `release` is called as soon as the stage is no longer needed.
    template <class Release>
    WOOTZ_DEVICE void finish(float (&acc)[kHalves * kWidth / 2], int m_tile, int half, Release release) {
      wgmma::hold(partial_);
      if (kEarlyScales) release();
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        if (kScaled && !kEarlyScales && i % 4 == 0) load_token_scales(i / 4);
        const int sum = half * kWidth / 2 + i;
        acc[sum] += kScaled ? partial_[i] * scale_of(m_tile, sum) : partial_[i];
      }
      if (!kEarlyScales) release();
    }

   private:
    WOOTZ_DEVICE void load_scales(int m_tile) {
      if constexpr (kSwapped) {
        row_scales_[0] = shared<float>(scales_at_ + mainloop_.own_scale_ + m_tile * kWgmmaM / kUnitRows * 8);
#pragma unroll
        for (int i = 0; kEarlyScales && i < kWidth / 8; ++i) load_token_scales(i);
      } else {
        if (m_tile > 0) return;
#pragma unroll
        for (int i = 0; i < 2 * kTile.m_tiles; ++i) {
          x_scales_[i] = shared<float>(scales_at_ + mainloop_.own_scale_ + 4 * (i / 2 * kWgmmaM + i % 2 * 8));
        }
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) load_two(row_scales_ + 2 * unit, scales_at_ + unit * 8);
      }
    }

    WOOTZ_DEVICE void load_token_scales(int eight) {
      load_two(x_scales_ + 2 * eight, scales_at_ + kRowScaleBytes + 4 * (8 * eight + lane_index() % 4 * 2));
    }

    WOOTZ_DEVICE float scale_of(int m_tile, int sum) const {
      if constexpr (kSwapped) return x_scales_[sum / 4 * 2 + sum % 2] * row_scales_[0];
      return x_scales_[2 * m_tile + sum / 2 % 2] * row_scales_[2 * sum / kUnitRows * 2 + sum % 2];
    }

    Fp8Mainloop& mainloop_;
    SharedAddress scales_at_;
    float partial_[kWidth / 2], x_scales_[kWidth / 4], row_scales_[2 * kUnits];
  };

  /// Promotes one stage's partial sums while the next's `wgmma` are in flight, for as many whole batches as there are.
  /// ptxas would serialise any that stay in flight from one round of a loop to the next.
  template <int kWidth, int kBatch, class Release>
  WOOTZ_DEVICE void overlap(float (&acc)[kWidth / 2], const Pipeline& pipeline, PipelineState& at, int& stages,
                            Release release) {
    Turn<kWidth> turns[2] = {Turn<kWidth>(*this), Turn<kWidth>(*this)};
    int slots[2];
    auto start = [&](int i) {
      pipeline.full(slots[i] = at.slot).wait(at.parity);
      turns[i].start(this->stage_at(pipeline.stage(at.slot)), 0, 0, [&] { pipeline.advance(at); });
    };
    auto finish = [&](int i) { turns[i].finish(acc, 0, 0, [&] { release(slots[i]); }); };

#pragma unroll 1
    for (; stages >= kBatch; stages -= kBatch) {
      start(0);
#pragma unroll
      for (int i = 1; i < kBatch; ++i) start(i % 2), wgmma::wait<1>(), finish(1 - i % 2);
      wgmma::wait<0>(), finish(1);
    }
  }

  template <int kWidth, class Release>
  WOOTZ_DEVICE void alternate(float (&acc)[kTile.m_tiles][kWidth / 2], const Pipeline& pipeline, PipelineState& at,
                              int stages, Release release) {
    // Two warpgroups that start together share the tensor cores, and then both leave them idle. So one starts late.
    const bool staggered = kTile.whole_sm() && kTile.groups == 2 && (kSwapped || this->layout_.tokens > kWgmmaM);
    bool leads = staggered && this->group_row_ == 0;
    if (staggered && !leads) sync_named<2>(2 * wgmma::kThreads);

    Turn<kWidth / kHalves> turn(*this);
    Stage next = this->stage_at(pipeline.stage(at.slot));
    bool ready = false;
#pragma unroll 1
    for (; stages > 0; --stages) {
      const int slot = at.slot;
      const Stage stage = next;
      if (!ready) pipeline.full(slot).wait(at.parity);
#pragma unroll
      for (int i = 0; i < kTile.m_tiles * kHalves; ++i) {
        const int m_tile = i / kHalves, half = i % kHalves;
        const bool last = i == kTile.m_tiles * kHalves - 1;
        // A warpgroup has only the other's turn for its additions, so it does all else during its own `wgmma`.
        turn.start(stage, m_tile, half, [&] {
          if (i > 0) return;
          pipeline.advance(at);
          next = this->stage_at(pipeline.stage(at.slot));
          pin(next.address), next.a.pin(), next.b.pin();
        });
        if (last) ready = pipeline.full(at.slot).has_ended(at.parity);
        wgmma::wait<0>();
        if (i == 0 && leads) sync_named<2>(2 * wgmma::kThreads), leads = false;
        turn.finish(acc[m_tile], m_tile, half, [&] {
          if (last) release(slot);
        });
      }
    }
  }

  int own_scale_;  ///< Where the scale of this thread's row of the first M tile lies.
};

/// For weights that a `Loader` dequantises in registers. A warp has half a warp tile for each M tile.
template <class Loader, class T, TileShape kTile>
class DequantizeMainloop : public Accumulators<kTile> {
  static constexpr int kMTiles = kTile.m_tiles, kDepth = kTile.depth(), kTileBytes = kTile.tile_bytes;

 public:
  static constexpr bool kFp8 = false, kBlockScaled = false;
  static constexpr float kFactor = Loader::kFactor;

  WOOTZ_DEVICE DequantizeMainloop(const StageLayout& layout, int warp)
      : DequantizeMainloop::Accumulators(layout),
        token(lane_index() % 4 * 2),
        pair(warp * kMTiles * 8 + lane_index() / 4),
        first_half_(warp * kMTiles) {}

  template <class Release>
  WOOTZ_DEVICE void multiply(const Pipeline& pipeline, PipelineState& at, int stages, Release release) {
    this->with_width([&]<int kWidth>(auto& acc) { multiply<kWidth>(acc, pipeline, at, stages, release); });
  }

  WOOTZ_DEVICE static void join_pairs() {}

  template <bool kAll = false, class Visit>
  WOOTZ_DEVICE void for_each(Visit visit) {
    this->template for_each_column<kAll>([&](int m_tile, int column, float* acc) {
      for (int i = 0; i < 2; ++i) visit(column + i, 8 * m_tile, acc[i], acc[i + 2]);
    });
  }

  WOOTZ_DEVICE static int own_acc() { return lane_index() * sizeof(float4); }

  WOOTZ_DEVICE static void add_quad(float (&first)[2], float (&second)[2], SharedAddress from) {
    const float4 quad = shared<float4>(from);
    first[0] += quad.x, first[1] += quad.z, second[0] += quad.y, second[1] += quad.w;
  }

  WOOTZ_DEVICE static Place place(int warp, unsigned quad, int i) {
    return Place(quad / kMTiles * 8 + lane_index() % 4 * 2 + i,
                 (warp * kMTiles + quad % kMTiles) * 8 + lane_index() / 4);
  }

  const int token, pair;

 private:
  /// A turn is a K block of an M tile, and a stage has one or two. Each is dequantised while the last is multiplied.
  template <int kWidth, class Release>
  WOOTZ_DEVICE void multiply(float (&acc)[kMTiles][kWidth / 2], const Pipeline& pipeline, PipelineState& at, int stages,
                             Release release) {
    constexpr int kTurns = kMTiles * kDepth;
    Loader loader(this->layout_.weights_offset + kDepth * (first_half_ / 2) * kTileBytes, first_half_ % 2);
    auto load = [&](int turn) {
      const SharedAddress stage = pipeline.stage(at.slot) + turn % kDepth * kTileBytes;
      if (turn == 0) pipeline.full(at.slot).wait(at.parity);
      loader.load(stage, turn % kMTiles, /*is_new=*/turn < kDepth);
    };

    uint4 a[2][kLineSteps];
    auto dequantize_turn = [&](int turn) {
      loader.prepare();
      for (int step = 0; step < kLineSteps; ++step)
        a[turn][step] = loader.fragment(step, kMTiles == 2 ? turn : first_half_ % 2);
      for (uint4& step : a[turn]) pin(step.x), pin(step.y), pin(step.z), pin(step.w);
    };
    const wgmma::Operand first_x(pipeline.stage(0));
    auto issue = [&](int turn, int slot) {
      const wgmma::Operand x =
          first_x + slot * pipeline.layout.stage_bytes +
          turn % kDepth * (kTile.is_persistent() ? this->layout_.weights_offset / kDepth : kWidth * kRowBytes);
      wgmma::begin();
#pragma unroll
      for (int step = 0; step < kLineSteps; ++step)
        wgmma::multiply<T>(acc[turn % kMTiles], a[turn][step], x + step * wgmma::kDepthBytes);
      wgmma::commit();
    };

    for (auto& m_tile : acc) wgmma::hold(m_tile);
    if constexpr (kTurns == 1) {
      // These stages are large and few. Issuing lasts for most of a turn, so the last one is released before that.
      int previous = -1;
      auto take_stage = [&](int turn) {
        load(0), dequantize_turn(turn);
        wgmma::wait<0>();
        if (previous >= 0) release(previous);
        issue(turn, at.slot);
        previous = at.slot, pipeline.advance(at);
        return --stages > 0;
      };
#pragma unroll 1
      while (take_stage(0) && take_stage(1)) continue;
      wgmma::wait<0>();
      release(previous);
    } else if constexpr (kTile.is_persistent() && kTile.least_width < kTile.width) {
      // ptxas would keep the operands of a `wgmma` that is in flight between rounds alive all round the loop over
      // tiles, for every width at once. So here each stage is seen to its end.
      load(0), dequantize_turn(0);
#pragma unroll 1
      while (stages-- > 0) {
        const int slot = at.slot;
        load(1), issue(0, slot), dequantize_turn(1), issue(1, slot);
        pipeline.advance(at);
        if (stages > 0) load(0);
        wgmma::wait<1>();
        dequantize_turn(0);
        wgmma::wait<0>();
        release(slot);
      }
    } else {
      int slot;
      load(0);
#pragma unroll 1
      for (int previous = -1;; previous = slot) {
        slot = at.slot;
        dequantize_turn(0), load(1), issue(0, slot);
        wgmma::wait<1>();
        if (previous >= 0) release(previous);
        dequantize_turn(1);
        pipeline.advance<kTile.slices>(at);
        if (--stages == 0) break;
        load(0), issue(1, slot);
        wgmma::wait<1>();
      }
      issue(1, slot);
      wgmma::wait<0>();
      release(slot);
    }
    for (auto& m_tile : acc) wgmma::hold(m_tile);
  }

  const int first_half_;
};

/// That of a format, for activations of type T.
template <class Format, class T, TileShape kTile>
auto choose_mainloop() {
  if constexpr (Format::kInfo.mainloop == MainloopKind::dequantize) {
    return std::type_identity<DequantizeMainloop<typename Format::template HalfLoader<T>, T, kTile>>{};
  } else if constexpr (Format::kInfo.mainloop == MainloopKind::fp8) {
    return std::type_identity<Fp8Mainloop<kTile, Format::kInfo.block_scales>>{};
  } else {
    return std::type_identity<DenseMainloop<T, kTile>>{};
  }
}

/// With the shape as an index, which keeps kernels' names short enough for nvcc's launch stubs.
template <class Format, class T, class Shapes, int kIndex>
struct MainloopOf : decltype(choose_mainloop<Format, T, Shapes::at(Format::kInfo, kIndex)>())::type {
  WOOTZ_DEVICE MainloopOf(const StageLayout& layout, int warp)
      : decltype(choose_mainloop<Format, T, Shapes::at(Format::kInfo, kIndex)>())::type(layout, warp) {}
};

/// Calls `body.operator()<Mainloop>()` for a format's shape of this `index`, of kCount.
template <class Format, class Shapes, int kCount, class Body>
void with_mainloop(DType dtype, int index, Body body) {
  auto of_type = [&]<class T, int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((index == kIndex ? body.template operator()<MainloopOf<Format, T, Shapes, kIndex>>() : void()), ...);
  };
  if constexpr (Format::kInfo.mainloop == MainloopKind::fp8) {
    of_type.template operator()<E4M3>(std::make_integer_sequence<int, kCount>());
  } else {
    with_operand_type<Format>(
        dtype, [&]<class T>() { of_type.template operator()<T>(std::make_integer_sequence<int, kCount>()); });
  }
}

/// A consumer warp's way through its block's tiles, whether they are of one GEMM or of a group of them.
///
///   Scheduler: `begin()` and `next()` find a tile, or give false. `tokens()`, `stages()` and `layout()` describe it.
///   Output:    It is made before a tile's main loop. `store(mainloop)` follows that, and gives false to stop early.
template <class Mainloop, class Scheduler, class Output, class Params>
WOOTZ_DEVICE void consume_tiles(const Params& p, const PipelineLayout& layout, bool paired, int warp) {
  const Pipeline pipeline{layout, uniform(dynamic_shared_memory())};
  const ConsumerRelease release(pipeline, paired);
  Scheduler scheduler(p);
  constexpr int kSlices = Mainloop::kShape.slices, kSliceWarps = Mainloop::kShape.slice_warps();
  const int slice = kSlices > 1 ? warp / kSliceWarps : 0;
  PipelineState at{slice};
#pragma unroll 1
  for (bool found = scheduler.begin(); found; found = scheduler.next()) {
    Mainloop mainloop(scheduler.layout(), warp - slice * kSliceWarps);
    const Output output(p, scheduler, warp);
    if (Scheduler::kSkips && warp / wgmma::kWarps * kWgmmaM >= scheduler.tokens()) {
#pragma unroll 1
      for (int left = scheduler.stages(); left > 0; --left, pipeline.advance(at))
        pipeline.full(at.slot).wait(at.parity), release(at.slot);
    } else {
      mainloop.multiply(pipeline, at, ceil_div(scheduler.stages() - slice, kSlices), release);
    }
    if (!output.store(mainloop)) break;
  }
  if (Output::stores(p)) await_stores();
  release.finish();
}

}  // namespace wootz
