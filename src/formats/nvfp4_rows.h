// The packed form of an NVFP4 weight for NVFP4 activations, which is the one that Blackwell's tensor cores read.
//
// The buffer holds the codes row by row, then a float scale for each row, then the groups' scales in the tiles of
// `Quantizer::swizzled`. Columns are padded with zeros to a word of scales, and the scales' rows to a tile.
#pragma once

#include "core/view.h"
#include "formats/format.h"

namespace wootz::nvfp4 {

/// A word has the scales of four groups, and a tile a word for each of its rows.
inline constexpr int kWordColumns = 4 * kNvfp4Group, kTileRows = 128;

inline bool is_in_rows(const WeightSpec& spec) {
  return spec.format == WeightFormat::nvfp4 && spec.activations == Precision::nvfp4;
}

WOOTZ_INLINE int64_t words_of(const WeightSpec& spec) { return ceil_div(spec.k, kWordColumns); }

WOOTZ_INLINE int64_t tiles_at(const WeightSpec& spec) { return round_up(spec.n, kTileRows); }

/// Among the tiles: a row's first word. The next is kTileRows further.
WOOTZ_INLINE int64_t first_word(uint32_t row, int64_t words) {
  return row / kTileRows * words * kTileRows + row % 32 * 4 + row / 32 % 4;
}

/// Likewise: the byte of a group's scale.
WOOTZ_INLINE int64_t scale_at(uint32_t row, int64_t group, int64_t words) {
  return 4 * (first_word(row, words) + group / 4 * kTileRows) + group % 4;
}

inline int64_t code_bytes(const WeightSpec& spec) { return words_of(spec) * kWordColumns / 2; }

inline int64_t size_in_rows(const WeightSpec& spec) {
  return spec.n * code_bytes(spec) + 4 * tiles_at(spec) * (1 + words_of(spec));
}

/// Shows kernels such a buffer, or a stack of them, as a row-major `weight` with `scales`. Others stay as they are.
inline void open(Tensor& weight, Tensor& scales, WeightSpec& spec) {
  if (!is_in_rows(spec) || weight.dims == 0) return;
  const int64_t last = weight.dims - 1, pitch = code_bytes(spec);
  scales = weight;
  scales.data = data_of<char>(weight) + spec.n * pitch, scales.dtype = DType::float32;
  scales.shape[last] = tiles_at(spec) * (1 + words_of(spec));
  if (last > 0) scales.strides[0] /= 4;
  weight.shape[last] = spec.n, weight.strides[last] = pitch;
  weight.shape[last + 1] = pitch, weight.strides[last + 1] = 1, ++weight.dims;
  spec.format = kNvfp4Rows;
}

/// A weight that has been opened, a value at a time.
template <class Byte>
struct Rows {
  View<Byte> codes;
  Byte* tiles;
  int64_t words;

  Rows(const Tensor& weight, const Tensor& scales, const WeightSpec& spec)
      : codes(weight), tiles(data_of<Byte>(scales) + 4 * tiles_at(spec)), words(words_of(spec)) {}

  WOOTZ_INLINE Byte& scale(int64_t row, int64_t group) const { return tiles[scale_at(row, group, words)]; }

  /// Without the row's scale.
  WOOTZ_INLINE float operator()(int64_t row, int64_t column) const {
    const uint8_t code = codes.row(row)[column / 2] >> column % 2 * 4 & 15;
    return float(bit_cast<E2M1>(code)) * float(bit_cast<E4M3>(uint8_t{scale(row, column / kNvfp4Group)}));
  }
};

}  // namespace wootz::nvfp4
