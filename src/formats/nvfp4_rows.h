// NVFP4 for NVFP4 activations, as Blackwell's tensor cores read it.
//
// The buffer holds the codes row by row, then a float32 scale for each row, then the groups' `swizzled_scales`. Columns
// are padded with zeros to a word of scales.
#pragma once

#include "formats/nvfp4.h"
#include "formats/scales.h"

#ifdef __CUDACC__
#include "device/upcast.cuh"
#endif

namespace wootz {

struct Nvfp4Rows {
  static constexpr FormatInfo kInfo{.bits = 4,
                                    .mainloop = MainloopKind::none,
                                    .precision = Precision::nvfp4,
                                    .block_k = 2 * kRowBytes,
                                    .row_scales = true,
                                    .group_scale_bytes = kWarpTileRows * 2 * kRowBytes / kNvfp4Group};

  static bool describes(const WeightSpec& spec) {
    return spec.format == WeightFormat::nvfp4 && spec.activations == Precision::nvfp4;
  }

  static int64_t packed_size(const WeightSpec& spec) { return spec.n * code_bytes(spec) + 4 * scale_words(spec); }

  static void open(Tensor& weight, Tensor& scales, const WeightSpec& spec) {
    const int64_t last = weight.dims - 1, pitch = code_bytes(spec);
    scales = scales_within(weight, spec.n * pitch, scale_words(spec));
    weight.shape[last] = spec.n, weight.strides[last] = pitch;
    weight.shape[last + 1] = pitch, weight.strides[last + 1] = 1, ++weight.dims;
  }

  static void check(const Check& check, const PackArgs& args) { Nvfp4::check(check, args); }

  /// An item is one group of a row, with the padding, or after those the row's own scale.
  struct Pack : PackJob {
    using PackJob::PackJob;

    int64_t items() const { return swizzled_scales::offset(spec) * (4 * swizzled_scales::words_of(spec) + 1); }

    WOOTZ_INLINE void operator()(int64_t item) const {
      const int64_t words = swizzled_scales::words_of(spec), row = item / (4 * words + 1),
                    group = item % (4 * words + 1);
      if (group == 4 * words) {
        out_scales[row] = row < spec.n ? row_scales[row] : 0;
        return;
      }
      // Tensor cores take a scale's magnitude, so its sign goes into the codes.
      const int64_t columns = spec.k - group * kNvfp4Group, first = group * kNvfp4Group / 2;
      const uint8_t scale = row < spec.n && columns > 0 ? scales.row(row)[group] : 0;
      auto* group_scales = reinterpret_cast<uint8_t*>(out_scales + swizzled_scales::offset(spec));
      group_scales[swizzled_scales::byte_at(row, group, words)] = scale & 0x7F;
      for (int i = 0; row < spec.n && i < kNvfp4Group / 2; ++i) {
        const int both = 2 * i < columns ? codes.row(row)[first + i] ^ (scale & 0x80 ? 0x88 : 0) : 0;
        out.row(row)[first + i] = both & (2 * i + 1 < columns ? 0xFF : 0x0F);
      }
    }
  };

  struct Reader {
    static constexpr int kSpan = 1;
    View<const uint8_t> codes;
    const E4M3* scales;
    WeightSpec spec;

    Reader(const Tensor& weight, const Tensor& scales, const WeightSpec& spec)
        : codes(weight), scales(data_of<const E4M3>(scales) + 4 * swizzled_scales::offset(spec)), spec(spec) {}

    WOOTZ_INLINE void read(float* values, int64_t pair, int side, int64_t first, int64_t count) const {
      const int64_t row = row_of(spec, pair, side), words = swizzled_scales::words_of(spec);
      for (int64_t column = first; column < first + count; ++column) {
        const uint8_t code = codes.row(row)[column / 2] >> column % 2 * 4 & 15;
        const E4M3 scale = scales[swizzled_scales::byte_at(row, column / kNvfp4Group, words)];
        values[column - first] = float(bit_cast<E2M1>(code)) * float(scale);
      }
    }
  };

  template <class T>
  class Loader;

 private:
  static int64_t code_bytes(const WeightSpec& spec) { return round_up(spec.k, swizzled_scales::kWordColumns) / 2; }

  static int64_t scale_words(const WeightSpec& spec) {
    return swizzled_scales::offset(spec) * (1 + swizzled_scales::words_of(spec));
  }
};

#ifdef __CUDACC__
/// A lane's quarter of a K block is a line of x, and has a word of `scales` in each row. Lane 4g + t takes its groups
/// in the order of their numbers XOR t, against bank conflicts in x.
template <class T>
class Nvfp4Rows::Loader : public LoaderTraits<Nvfp4Rows, T> {
 public:
  static constexpr float kFactor = kUpcastScale<T>;

  WOOTZ_DEVICE Loader(SharedAddress tile, SharedAddress scales) {
    const int t = lane_index() % 4;
    codes_ = tile + swizzled(lane_index() / 4, 2 * t + t / 2) + t % 2 * sizeof(uint2);
    for (int i = 0; i < 4; ++i)
      scales_[i] = __byte_perm(shared<uint32_t>(scales + 4 * (i * kWarp + lane_index())), 0, 0x3210 ^ t * 0x1111);
  }

  WOOTZ_DEVICE void fragments(uint4 (&a)[2], int half, int slice) const {
    const int group = slice / 2;
    std::array<uint32_t, 4> rows[2];
    for (int side = 0; side < 2; ++side) {
      const uint2 words = shared<uint2>((codes_ ^ group * sizeof(uint2)) + (2 * side + half) * 8 * kRowBytes);
      const uint32_t scales = upcast_pair<T>(scales_[2 * side + half], group / 2);
      rows[side] = upcast_e2m1<T>(slice % 2 ? words.y : words.x);
      for (uint32_t& pair : rows[side])
        pair = group % 2 ? scale_pair<T, 1>(pair, scales) : scale_pair<T, 0>(pair, scales);
    }
    for (int i = 0; i < 2; ++i) a[i] = {rows[0][2 * i], rows[1][2 * i], rows[0][2 * i + 1], rows[1][2 * i + 1]};
  }

 private:
  SharedAddress codes_;
  uint32_t scales_[4];
};
#endif

}  // namespace wootz
