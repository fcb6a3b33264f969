// An RMS norm inside the streaming kernel, for so few tokens that every block can afford its own.
//
// It is all latency, in which a warp takes several cycles for each instruction. So eight warps share it, even if fewer
// multiply, and they work out their addresses before the dependency wait.
#pragma once

#include <array>

#include "core/divisor.h"
#include "core/view.h"
#include "device/copy.cuh"
#include "device/mma.cuh"
#include "device/reduce.cuh"
#include "ops/linear/streaming/span.cuh"
#include "ops/norm/squares.cuh"

namespace wootz {

struct NormParams {
  View<const char> x;
  View<char> normalized;
  const char* weight;
  int pieces;  ///< Of a row.
  float inverse_width, eps;
  Divisor part_lines, stage_lines;  ///< Unless warps have parts of their own, all of K counts as one.

  NormParams(const LinearArgs& args, const Tiling& tiling)
      : x(bytes_of(args.x)),
        normalized(bytes_of(args.normalized)),
        weight(data_of<const char>(args.norm_weight)),
        pieces(static_cast<int>(args.spec.k / 8)),
        inverse_width(1.0f / args.spec.k),
        eps(static_cast<float>(args.eps)),
        part_lines(tiling.part_chunks ? tiling.part_chunks : kMostNormalizedColumns),
        stage_lines(tiling.depth * x_lines_of(args.spec) / (tiling.part_chunks ? tiling.k_warps : 1)) {}
};

template <class T, int kXLines>
class NormThread {
  static constexpr int kThreads = kNormWarps * kWarp, kKept = kMostNormalizedColumns / 8 / kThreads;
  static constexpr int kStride = kThreads * kPieceBytes;
  using Values = std::array<T, 8>;

 public:
  WOOTZ_DEVICE NormThread(const NormParams& params, const Tiling& tiling, const BlockSpan& span, int thread)
      : p(params),
        span_(span),
        thread_(thread),
        x_(p.x.data + thread * kPieceBytes),
        weight_(p.weight + thread * kPieceBytes),
        squares_(dynamic_shared_memory() + tiling.squares_offset) {
    for (int i = 0; i < kKept; ++i) {
      const int line = (thread + i * kThreads) / 8 - span.chunks.first * kXLines;
      const int within = line % p.part_lines,
                row = line / p.part_lines * p.stage_lines.value() + within % p.stage_lines;
      const SharedAddress stage =
          dynamic_shared_memory() + tiling.resident_offset + within / p.stage_lines * tiling.resident_pitch;
      const bool own = line >= 0 && line < (span.chunks.end - span.chunks.first) * kXLines;
      pin(places_[i] = own ? stage + swizzled(row * span.tokens, thread % 8) : 0);
    }
    pin(x_), pin(weight_);
    warm_parameters(p);
  }

  /// After the dependency wait. The block's columns become resident.
  WOOTZ_DEVICE void run() const {
    constexpr uint32_t kOnes = kIsFloat16<T> ? 0x3C003C00 : 0x3F803F80;
    uint4 weights[kKept];
    for (int i = 0; i < kKept; ++i) weights[i] = load_piece_if(places_[i] && p.weight, weight_ + i * kStride, kOnes);
#pragma unroll 1
    for (int token = 0; token < span_.tokens; ++token) {
      uint4 pieces[kKept];
      for (int i = 0; i < kKept; ++i) {
        pieces[i] = load_piece_if(thread_ + i * kThreads < p.pieces, x_ + token * p.x.strides[0] + i * kStride, 0);
      }
      const float scale = rsqrtf(total(own_squares(pieces), token) * p.inverse_width + p.eps);
#pragma unroll
      for (int i = 0; i < kKept; ++i) {
        if (!places_[i]) continue;
        const auto values = bit_cast<Values>(pieces[i]), factors = bit_cast<Values>(weights[i]);
        const uint4 result = make_piece<T>([&](int j) { return float(values[j]) * scale * float(factors[j]); });
        // A second token's rows are the odd ones.
        shared<uint4>(places_[i] ^ token * (kRowBytes + kPieceBytes)) = result;
        char* to = p.normalized.row(token) + thread_ * kPieceBytes + i * kStride;
        store_if(span_.first_strip == 0, reinterpret_cast<float4*>(to), bit_cast<float4>(result));
      }
    }
    sync_some<2>(kThreads);
  }

 private:
  static_assert(kMostNormalized == 2 && kNormWarps == 8);

  WOOTZ_DEVICE float own_squares(const uint4 (&pieces)[kKept]) const {
    Squares squares;
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (i == kKept / 2 && p.pieces <= i * kThreads) break;
      squares.add<8>(bit_cast<Values>(pieces[i]));
    }
    return squares.sum();
  }

  /// In the order of `block_reduce`.
  WOOTZ_DEVICE float total(float own, int token) const {
    const SharedAddress sums = squares_ + token * kNormWarps * sizeof(float);
    own = warp_reduce(own, Sum{});
    if (lane_index() == 0) shared<float>(sums + thread_ / kWarp * sizeof(float)) = own;
    sync_some<2>(kThreads);
    const float4 a = shared<float4>(sums), b = shared<float4>(sums + sizeof(float4));
    return ((a.x + b.x) + (a.z + b.z)) + ((a.y + b.y) + (a.w + b.w));
  }

  const NormParams& p;
  const BlockSpan& span_;
  const int thread_;
  const char *x_, *weight_;
  const SharedAddress squares_;
  SharedAddress places_[kKept];  ///< Of the first token's pieces, or 0 for those of another block.
};

}  // namespace wootz
