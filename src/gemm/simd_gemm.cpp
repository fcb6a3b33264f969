// The CPU's GEMM. A lone token is multiplied by the weights as they are decoded. For more, a warp tile is first decoded
// into a panel in the cache. The sums are the same either way.

#include "core/simd_dots.h"
#include "epilogue/simd_epilogue.h"
#include "formats/formats.h"
#include "gemm/cpu.h"

namespace wootz {
namespace {

using namespace simd;

constexpr int kLineBytes = 64;

/// Asks for a pair's share of later weights, a span's worth at a time. The CPU alone would not foresee them.
template <int kSpanBytes>
class Prefetcher {
 public:
  Prefetcher(const LinearArgs& args, const FormatInfo& info, int64_t pair) {
    const int64_t tiled_row_bytes = ceil_div(args.spec.k, kBlockK) * info.tile_bytes / kWarpTileRows;
    for (int side = 0; side < 2; ++side) {
      // A tile mixes its rows, so there it is the next warp tile that lies ahead.
      next_[side] = reinterpret_cast<uintptr_t>(args.weight.data) +
                    (info.tiled ? (2 * (pair + kWarpTilePairs) + side) * tiled_row_bytes
                                : row_of(args.spec, pair + 2, side) * row_pitch(args.weight));
    }
  }

  void operator()() {
    unrolled<2 * ceil_div(kSpanBytes, kLineBytes)>(
        [&](auto i) { __builtin_prefetch(bit_cast<const void*>(next_[i % 2] + i / 2 * kLineBytes)); });
    next_[0] += kSpanBytes, next_[1] += kSpanBytes;
  }

 private:
  uintptr_t next_[2];
};

template <class Operand>
class Gemm {
 public:
  template <class Decoder>
  Gemm(const LinearArgs& args, std::type_identity<Decoder>)
      : args_(args),
        info_(info_of(args.spec)),
        decode_(&Gemm::decode<Decoder>),
        multiply_directly_(&Gemm::multiply_directly<Decoder>),
        length_(round_up(args.spec.k, kSpanColumns)),
        // An odd number of cache lines, or rows would compete for the same sets.
        pitch_((ceil_div(length_, kLineColumns) | 1) * kLineColumns),
        x_(std::min(args.x.shape[0], kCpuBlockTokens) * pitch_),
        panel_(kWarpTileRows * pitch_) {}

  void run(int64_t begin, int64_t end) const {
    const int64_t warp_tiles = warp_tiles_of(args_.spec);
    for (int64_t item = begin; item < end; ++item) {
      const int64_t first = item / warp_tiles * kCpuBlockTokens, tile = item % warp_tiles;
      const int64_t tokens = std::min(args_.x.shape[0] - first, kCpuBlockTokens), pair = tile * kWarpTilePairs;
      if (item == begin || tile == 0) pack_x(first, tokens);
      const TileEpilogue epilogue(args_, tile);
      float acc[kTileRows][kWarpTileRows];

      if (tokens == 1) {
        for (int row = 0; row < kWarpTileRows; row += 4) {
          (this->*multiply_directly_)(acc[0] + row, pair + row / 2);
        }
        epilogue(first, acc[0]);
        continue;
      }

      for_tiles(0, tokens, [&]<int kTokens>(int64_t token) {
        for (int row = 0; row < kWarpTileRows; row += 4) {
          // Rows that are used only once need not leave the L1 cache.
          Operand* rows = panel_ + (tokens == kTokens ? 0 : row * pitch_);
          for (int i = 0; token == 0 && i < 2; ++i) (this->*decode_)(rows + 2 * i * pitch_, pair + row / 2 + i);
          dots<kTokens>(acc[0] + row, kWarpTileRows, x_ + token * pitch_, rows, length_, pitch_);
        }
        for (int i = 0; i < kTokens; ++i) epilogue(first + token + i, acc[i]);
      });
    }
  }

 private:
  static constexpr int kLineColumns = kLineBytes / sizeof(Operand);

  [[gnu::flatten]] void pack_x(int64_t first, int64_t tokens) const {
    const TokenScales scales = BlockScales(args_).x;
    for (int64_t token = first; token < first + tokens; ++token) {
      Operand* row = x_ + (token - first) * pitch_;
      auto pack = [&]<class T>() { pack_row(row, View<const T>(args_.x).row(token), args_.spec.k, length_); };
      args_.x.dtype == DType::float8_e4m3 ? pack.template operator()<E4M3>() : with_float_type(args_.x.dtype, pack);
      for (int64_t i = 0; scales && i < args_.spec.k; i += kLanes) {
        store(row + i, load<Vector>(row + i) * *scales.at(token, i / kFp8BlockK));
      }
    }
  }

  /// Calls `use(side, column, operands)` for each register of a span.
  template <class Decoder, class Use>
  static void unpack(const Decoder& decoder, int64_t column, Use use) {
    auto each = [&](const auto& span) {
      unrolled<2 * kSpanColumns / kColumns<Operand>>(
          [&](auto i) { use(i % 2, column + i / 2 * kColumns<Operand>, bit_cast<Vector>(span[i % 2][i / 2])); });
    };
    if constexpr (std::is_same_v<Operand, BFloat16>) {
      each(decoder.narrow(column));
    } else {
      each(decoder(column));
    }
  }

  template <class Decoder>
  [[gnu::flatten]] void decode(Operand* rows, int64_t pair) const {
    const Decoder decoder(args_, pair);
    Prefetcher<Decoder::kSpanBytes> prefetch(args_, info_, pair);
    for (int64_t column = 0, length = length_, pitch = pitch_; column < length; column += kSpanColumns) {
      prefetch();
      unpack(decoder, column, [=](int side, int64_t at, Vector w) { store(rows + side * pitch + at, w); });
    }
  }

  /// The sums of two pairs.
  template <class Decoder>
  [[gnu::flatten]] void multiply_directly(float* out, int64_t pair) const {
    const Decoder decoders[] = {{args_, pair}, {args_, pair + 1}};
    Prefetcher<Decoder::kSpanBytes> prefetchers[] = {{args_, info_, pair}, {args_, info_, pair + 1}};
    Vector acc[4] = {};
    for (int64_t column = 0; column < length_; column += kSpanColumns) {
      unrolled<2>([&](auto i) {
        prefetchers[i]();
        unpack(decoders[i], column, [&](int side, int64_t at, Vector w) {
          acc[2 * i + side] = multiply_add<Operand>(load<Vector>(x_ + at), w, acc[2 * i + side]);
        });
      });
    }
    store(out, sums(acc));
  }

  const LinearArgs& args_;
  const FormatInfo& info_;
  void (Gemm::*decode_)(Operand*, int64_t) const;
  void (Gemm::*multiply_directly_)(float*, int64_t) const;
  int64_t length_, pitch_;
  Buffer<Operand> x_, panel_;
};

}  // namespace

template <>
void simd_gemm<kIsa>(const LinearArgs& args, int64_t begin, int64_t end) {
  const bool narrow_x = (args.x.dtype == DType::bfloat16 || args.x.dtype == DType::float8_e4m3) && !BlockScales(args).x;
  with_decoder(args, [&]<class Decoder>() {
    if constexpr (requires(Decoder decoder) { decoder.narrow(0); }) {
      if (narrow_x) return Gemm<OperandFor<BFloat16>>(args, std::type_identity<Decoder>{}).run(begin, end);
    }
    Gemm<float>(args, std::type_identity<Decoder>{}).run(begin, end);
  });
}

}  // namespace wootz
