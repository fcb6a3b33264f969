// Rope for heads that are aligned eights of values. A head is within a warp, and a lane has one or two eights of it.
//
// When decoding it is bound by latency. So addresses are worked out before the PDL wait, and all loads make one
// trip, but for the table's row, which depends on the position.

#include <array>

#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/pdl.cuh"
#include "device/vector.cuh"
#include "ops/rope/kernels.h"

namespace wootz {
namespace {

constexpr int kThreads = 128;

template <class T, class Cached>
struct VectorParams : RopeParams<T, Cached> {
  Divisor token_heads, by_page;
  int all_heads, lane_shift;
};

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

template <class T, class Cached>
WOOTZ_DEVICE void store_cached(Cached* to, uint4 vector, float scale) {
  Eight values = upcast_eight<T>(vector);
  if (scale != 1) {
    for (float& value : values) value /= scale;
    vector = narrowed<T>(values);
  }
  if constexpr (std::is_same_v<T, Cached>) {
    *reinterpret_cast<uint4*>(to) = vector;
  } else {
    *reinterpret_cast<uint2*>(to) = make_e4m3_eight([&](int i) { return values[i]; });
  }
}

template <class T, class Cached, class U, int kEights>
__global__ void __launch_bounds__(kThreads)
    vector_rope_kernel(const __grid_constant__ VectorParams<T, Cached> p, View<const U> table) {
  pdl::release();
  warm_parameters(p);
  const int lanes = 1 << p.lane_shift, column = 8 * (threadIdx.x & (lanes - 1));
  const int index = blockIdx.x * (kThreads >> p.lane_shift) + (threadIdx.x >> p.lane_shift);
  const int token = min(index, p.all_heads - 1) / p.token_heads;
  int head = min(index, p.all_heads - 1) % p.token_heads;
  const bool is_v = head >= p.q.heads + p.k.heads;
  const auto& kind = p.kind_of(head);
  int left = (index < p.all_heads ? kind.dim : 0) - column;
  T* x = kind.x.row(token, head) + column;
  const T* weight = kind.weight ? kind.weight + column : nullptr;
  Cached* cache = kind.cache ? kind.cache.row(0, 0, head) + column : nullptr;
  int64_t page_stride = kind.cache.strides[0], slot_stride = kind.cache.strides[1];
  float inverse_dim = 1.0f / kind.dim;

  // Only a lane's first eight can be rotated.
  const bool rotates = !is_v && left > 0 && column < 2 * p.half, second = column >= p.half;
  int to_partner = rotates && !p.interleaved ? (second ? -p.half : p.half) : 0;
  int pairs = !rotates ? 0 : (p.interleaved ? 4 : 8);
  int first_pair = p.interleaved ? column / 2 : column + min(to_partner, 0);
  pin(left), pin(x), pin(weight), pin(cache), pin(page_stride), pin(slot_stride), pin(to_partner), pin(pairs),
      pin(first_pair);
  asm volatile("" : "+f"(inverse_dim));
  pdl::wait();

  const int64_t position = rotates ? p.positions[token] : 0, slot = cache ? p.slots[token] : -1;
  // The last of each is the partner's.
  uint4 vectors[kEights + 1], weights[kEights + 1];
  for (int i = 0; i <= kEights; ++i) {
    const int at = i < kEights ? i * 8 * kWarp : to_partner;
    const bool exists = i < kEights ? at < left : at != 0;
    vectors[i] = load_vector_if(exists, x + at, 0), weights[i] = load_vector_if(exists && weight, weight + at, 0);
  }
  const float cache_scale = kind.scale[head];
  const Angles<U> angles(table.row(clamp<int64_t>(position, 0, p.last_position)) + first_pair, p.half, pairs);

  Eight values[kEights + 1];
  for (int i = 0; i <= kEights; ++i) values[i] = upcast_eight<T>(vectors[i]);
  if (__any_sync(~0U, weight != nullptr)) {
    float squares[2] = {};
    for (int i = 0; i < 8 * kEights; ++i) squares[i % 2] += values[i / 8][i % 8] * values[i / 8][i % 8];
    float sum = squares[0] + squares[1];
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    const float scale = rsqrtf(sum * inverse_dim + p.eps);
    for (int i = 0; weight && i <= kEights; ++i) {
      const Eight factors = upcast_eight<T>(weights[i]);
      for (int j = 0; j < 8; ++j) values[i][j] = values[i][j] * scale * (factors[j] + p.offset);
      vectors[i] = narrowed<T>(values[i]);
    }
  }
  if (rotates) {
    const Eight &own = values[0], &other = values[kEights];
    Eight turned;
    if (p.interleaved) {
      for (int j = 0; j < 8; ++j) turned[j] = angles.turn(j / 2, own[j], j % 2 ? own[j - 1] : -own[j + 1]);
    } else {
      for (int j = 0; j < 8; ++j) turned[j] = angles.turn(j, own[j], second ? other[j] : -other[j]);
    }
    vectors[0] = narrowed<T>(turned);
  }
  __syncwarp();  // Partners have been read.

#pragma unroll
  for (int i = 0; i < kEights && i * 8 * kWarp < left; ++i) {
    if (!is_v && (weight || (i == 0 && rotates))) *reinterpret_cast<uint4*>(x + i * 8 * kWarp) = vectors[i];
    if (slot < 0 || slot >= p.cache_slots) continue;
    const int64_t place = uint32_t(slot) / p.by_page * page_stride + uint32_t(slot) % p.by_page * slot_stride;
    store_cached<T>(cache + place + i * 8 * kWarp, vectors[i], cache_scale);
  }
}

}  // namespace

void cuda_vector_rope(Context& context, const RopeArgs& args) {
  with_16bit_type((args.q ? args.q : args.k).dtype, [&]<class T>() {
    with_cached_type<T>(args.k_cache, [&]<class Cached>() {
      const RopeParams<T, Cached> base(args);
      const int eights = std::max({base.q.dim, base.k.dim, base.v.dim, 8}) / 8;
      const VectorParams<T, Cached> p{base, Divisor(std::max(base.heads(), 1)),
                                      Divisor(std::max<int64_t>(base.page_size, 1)),
                                      static_cast<int>(tokens_of(args) * base.heads()),
                                      static_cast<int>(std::bit_width(std::min<unsigned>(eights, kWarp) - 1))};
      const Grid grid{.blocks = ceil_div(p.all_heads, kThreads >> p.lane_shift), .threads = kThreads};
      auto run = [&]<class U>(View<const U> table) {
        eights > kWarp ? launch<vector_rope_kernel<T, Cached, U, 2>>(context, grid, p, table)
                       : launch<vector_rope_kernel<T, Cached, U, 1>>(context, grid, p, table);
      };
      p.wide_cos_sin ? run(p.wide_cos_sin) : run(p.cos_sin);
    });
  });
}

}  // namespace wootz
