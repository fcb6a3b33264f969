// A head's norm and rotation, by neighbouring lanes that have one or two eights of its values each.
#pragma once

#include <array>

#include "device/mma.cuh"
#include "device/vector.cuh"

namespace wootz {

using Eight = std::array<float, 8>;

template <class T>
WOOTZ_DEVICE Eight upcast_eight(uint4 vector) {
  Eight values;
  for (int i = 0; i < 8; ++i) values[i] = float(bit_cast<std::array<T, 8>>(vector)[i]);
  return values;
}

template <class T>
WOOTZ_DEVICE uint4 narrowed(const Eight& v) {
  return make_vector<T>([&](int i) { return v[i]; });
}

/// The cosines and sines of eight pairs, or where pairs are neighbours, of four. The table holds U.
template <class U>
struct Angles {
  using Four = Vector<U, 4, 4 * sizeof(U)>;
  Four cos[2], sin[2];

  WOOTZ_DEVICE Angles(const U* first, int half, int pairs) {
    for (int i = 0; i < 2; ++i)
      cos[i] = Four::load(first, 4 * i, pairs), sin[i] = Four::load(first + half, 4 * i, pairs);
  }

  WOOTZ_DEVICE float turn(int pair, float own, float other) const {
    return own * float(cos[pair / 4][pair % 4]) + other * float(sin[pair / 4][pair % 4]);
  }
};

/// Of a lane's first eight, which begins at `column`. Its second is rotated only as the partner of that.
struct Rotation {
  bool interleaved, rotates, second;
  int to_partner;  ///< The columns to the eight that it is paired with, or 0.
  int pairs, first_pair;

  WOOTZ_DEVICE Rotation(int column, int half, bool interleaved, bool wanted)
      : interleaved(interleaved),
        rotates(wanted && column < 2 * half),
        second(column >= half),
        to_partner(rotates && !interleaved ? (second ? -half : half) : 0),
        pairs(!rotates ? 0 : (interleaved ? 4 : 8)),
        first_pair(interleaved ? column / 2 : column + min(to_partner, 0)) {}

  /// Whether a lane's i-th eight is rotated.
  WOOTZ_DEVICE bool changes(int i) const { return i == 0 ? rotates : to_partner == 8 * kWarp; }
};

struct HeadNorm {
  bool wanted;
  int lanes;
  float inverse_dim, eps, offset;
};

/// By a whole warp, in place. The last of the `vectors` and of their `weights` is the partner's.
template <class T, int kCount, class U>
WOOTZ_DEVICE void normalize_and_rotate(uint4 (&vectors)[kCount], const uint4 (&weights)[kCount], HeadNorm norm,
                                       const Rotation& rotation, const Angles<U>& angles) {
  constexpr int kEights = kCount - 1;
  Eight values[kEights + 1];
  for (int i = 0; i <= kEights; ++i) values[i] = upcast_eight<T>(vectors[i]);
  if (__any_sync(~0U, norm.wanted)) {
    float squares[2] = {};
    for (int i = 0; i < 8 * kEights; ++i) squares[i % 2] += values[i / 8][i % 8] * values[i / 8][i % 8];
    float sum = squares[0] + squares[1];
#pragma unroll 1
    for (int distance = norm.lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    const float scale = rsqrtf(sum * norm.inverse_dim + norm.eps);
    for (int i = 0; norm.wanted && i <= kEights; ++i) {
      const Eight factors = upcast_eight<T>(weights[i]);
      for (int j = 0; j < 8; ++j) values[i][j] = values[i][j] * scale * (factors[j] + norm.offset);
      vectors[i] = narrowed<T>(values[i]);
    }
  }
  if (rotation.rotates) {
    const Eight &own = values[0], &other = values[kEights];
    Eight turned;
    if (rotation.interleaved) {
      for (int j = 0; j < 8; ++j) turned[j] = angles.turn(j / 2, own[j], j % 2 ? own[j - 1] : -own[j + 1]);
    } else {
      for (int j = 0; j < 8; ++j) turned[j] = angles.turn(j, own[j], rotation.second ? other[j] : -other[j]);
    }
    vectors[0] = narrowed<T>(turned);
    if (kEights > 1 && rotation.changes(1))
      vectors[1] = make_vector<T>([&](int j) { return angles.turn(j, other[j], own[j]); });
  }
}

}  // namespace wootz
