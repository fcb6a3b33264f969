// Quantised weights into and out of their packed forms, as jobs of independent items that the CPU and the GPU both run.
#pragma once

#include "core/view.h"
#include "formats/nvfp4.h"
#include "formats/nvfp4_rows.h"

namespace wootz {

/// An item is one scale group of the two pairs that share a word of scales: a lane's share of a K block.
struct PackJob {
  static constexpr int kTileItems = 32;

  nvfp4::Tile* k_blocks;
  float* packed_row_scales;
  View<const uint8_t> codes;
  View<const E4M3> scales;
  const float* row_scales;
  WeightSpec spec;

  explicit PackJob(const PackArgs& args)
      : k_blocks(data_of<nvfp4::Tile>(args.out)),
        packed_row_scales(nvfp4::row_scales(args.out, args.spec)),
        codes(args.codes),
        scales(args.scales),
        row_scales(data_of<const float>(args.row_scales)),
        spec(args.spec) {}

  int64_t items() const { return warp_tiles_of(spec) * (k_blocks_of(spec) + 1) * kTileItems; }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t warp_tile = item / kTileItems / (k_blocks_of(spec) + 1),
                  k_block = item / kTileItems % (k_blocks_of(spec) + 1);
    const int lane = static_cast<int>(item % kTileItems);
    if (k_block < k_blocks_of(spec))
      return pack_group(k_blocks[warp_tile * k_blocks_of(spec) + k_block], warp_tile, 4 * k_block + lane % 4, lane / 4);
    // After its K blocks, a warp tile has an item for each row's scale.
    const int64_t row = row_of(spec, warp_tile * kWarpTilePairs + lane / 2, lane % 2);
    packed_row_scales[warp_tile * kTileItems + lane] = row < spec.n ? row_scales[row] : 0;
  }

 private:
  WOOTZ_INLINE void pack_group(nvfp4::Tile& k_block, int64_t warp_tile, int64_t group, int first_pair) const {
    uint32_t scale_word = 0;
    for (int tile = 0; tile < 2; ++tile) {
      uint32_t words[4] = {};
      for (int side = 0; side < 2; ++side) {
        const int64_t row = row_of(spec, warp_tile * kWarpTilePairs + 8 * tile + first_pair, side);
        const int64_t columns = spec.k - group * kNvfp4Group;
        const float scale = row < spec.n && columns > 0 ? float(scales.row(row)[group]) : 0;
        if (scale == 0) continue;
        scale_word |= nvfp4::pack_scale(fabsf(scale), tile, side);
        for (int i = 0; i < kNvfp4Group / 2 && 2 * i < columns; ++i) {
          const uint32_t both = codes.row(row)[group * kNvfp4Group / 2 + i] ^ (scale < 0 ? 0x88 : 0);
          words[i % 4] |= nvfp4::pack_field(both & 15, both >> 4, i / 4 * 2 + side);
        }
      }
      for (int i = 0; i < 4; ++i)
        k_block.codes[8 * tile + first_pair][nvfp4::place_of(first_pair, group % 4)][i] = words[i];
    }
    k_block.scales[first_pair][group % 4] = scale_word;
  }
};

/// For nvfp4_rows.h. An item is one group of a row, with the padding, or after those the row's own scale.
struct PackRowsJob {
  nvfp4::Rows<uint8_t> to;
  float* packed_row_scales;
  View<const uint8_t> codes, scales;
  const float* row_scales;
  WeightSpec spec;

  static PackRowsJob of(PackArgs args) {
    Tensor scales;
    nvfp4::open(args.out, scales, args.spec);
    return {{args.out, scales, args.spec},
            data_of<float>(scales),
            args.codes,
            args.scales,
            data_of<const float>(args.row_scales),
            args.spec};
  }

  int64_t items() const { return nvfp4::tiles_at(spec) * (4 * to.words + 1); }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t row = item / (4 * to.words + 1), group = item % (4 * to.words + 1);
    if (group == 4 * to.words) {
      packed_row_scales[row] = row < spec.n ? row_scales[row] : 0;
      return;
    }
    // Tensor cores take a scale's magnitude, so its sign goes into the codes.
    const int64_t columns = spec.k - group * kNvfp4Group, first = group * kNvfp4Group / 2;
    const uint8_t scale = row < spec.n && columns > 0 ? scales.row(row)[group] : 0;
    to.scale(row, group) = scale & 0x7F;
    for (int i = 0; row < spec.n && i < kNvfp4Group / 2; ++i) {
      const int both = 2 * i < columns ? codes.row(row)[first + i] ^ (scale & 0x80 ? 0x88 : 0) : 0;
      to.codes.row(row)[first + i] = both & (2 * i + 1 < columns ? 0xFF : 0x0F);
    }
  }
};

/// A packed weight, read a row at a time.
struct TiledRows {
  const nvfp4::Tile* tiles;
  const float* row_scales;
  int64_t k_blocks;

  TiledRows(const Tensor& weight, const WeightSpec& spec)
      : tiles(data_of<const nvfp4::Tile>(weight)),
        row_scales(nvfp4::row_scales(weight, spec)),
        k_blocks(k_blocks_of(spec)) {}

  WOOTZ_INLINE void dequantize(float* values, int64_t pair, int side, int64_t k_block) const {
    const nvfp4::Tile& from = tiles[pair / kWarpTilePairs * k_blocks + k_block];
    const int own = static_cast<int>(pair % kWarpTilePairs);
    side ? nvfp4::dequantize_row<1>(values, from, own) : nvfp4::dequantize_row<0>(values, from, own);
  }

  WOOTZ_INLINE float scale(int64_t pair, int side) const { return row_scales[2 * pair + side]; }
};

/// An item is one row of a K block.
struct DequantizeJob {
  View<float> out;
  TiledRows weight;
  WeightSpec spec;

  explicit DequantizeJob(const DequantizeArgs& args) : out(args.out), weight(args.weight, args.spec), spec(args.spec) {}

  int64_t items() const { return spec.n * k_blocks_of(spec); }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t k_block = item % k_blocks_of(spec), pair = item / k_blocks_of(spec) / 2, first = k_block * kBlockK;
    const int side = static_cast<int>(item / k_blocks_of(spec) % 2);
    float values[kBlockK];
    weight.dequantize(values, pair, side, k_block);
    for (int i = 0; i < kBlockK && first + i < spec.k; ++i) {
      out.row(row_of(spec, pair, side))[first + i] = values[i] * weight.scale(pair, side);
    }
  }
};

/// An item is one value.
struct DequantizeRowsJob {
  View<float> out;
  nvfp4::Rows<const uint8_t> weight;
  const float* row_scales;
  WeightSpec spec;

  explicit DequantizeRowsJob(const DequantizeArgs& args)
      : out(args.out),
        weight(args.weight, args.weight_scales, args.spec),
        row_scales(data_of<const float>(args.weight_scales)),
        spec(args.spec) {}

  int64_t items() const { return spec.n * spec.k; }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t row = item / spec.k, column = item % spec.k;
    out.row(row)[column] = weight(row, column) * row_scales[row];
  }
};

/// Likewise.
struct DequantizeFp8Job {
  View<float> out;
  View<const E4M3> weight;
  const float* scales;
  int64_t scales_pitch;
  WeightSpec spec;

  explicit DequantizeFp8Job(const DequantizeArgs& args)
      : out(args.out),
        weight(args.weight),
        scales(data_of<const float>(args.weight_scales)),
        scales_pitch(args.weight_scales.strides[0]),
        spec(args.spec) {}

  int64_t items() const { return spec.n * spec.k; }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t row = item / spec.k, column = item % spec.k;
    const int64_t at =
        spec.format == WeightFormat::fp8 ? row : row / spec.block_rows * scales_pitch + column / kFp8BlockK;
    out.row(row)[column] = float(weight.row(row)[column]) * scales[at];
  }
};

// Each calls `run(job)`.

template <class Run>
void with_job(const PackArgs& args, Run run) {
  nvfp4::is_in_rows(args.spec) ? run(PackRowsJob::of(args)) : run(PackJob(args));
}

template <class Run>
void with_job(const DequantizeArgs& args, Run run) {
  if (args.spec.format == kNvfp4Rows) return run(DequantizeRowsJob(args));
  is_fp8(args.spec) ? run(DequantizeFp8Job(args)) : run(DequantizeJob(args));
}

}  // namespace wootz
