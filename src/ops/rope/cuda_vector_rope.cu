// Rope for heads that are aligned eights of values. A head is within a warp, and a lane has one or two eights of it.
//
// When decoding it is bound by latency. So addresses are worked out before the PDL wait, and all loads make one
// trip, but for the table's row, which depends on the position.

#include "device/copy.cuh"
#include "device/launch.cuh"
#include "ops/rope/eights.cuh"
#include "ops/rope/kernels.h"

namespace wootz {
namespace {

constexpr int kThreads = 128;

template <class T, class Cached>
struct VectorParams : RopeParams<T, Cached> {
  Divisor token_heads, by_page;
  int all_heads, lane_shift;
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

  Rotation rotation(column, p.half, p.interleaved, !is_v && left > 0);
  pin(left), pin(x), pin(weight), pin(cache), pin(page_stride), pin(slot_stride), pin(rotation.to_partner),
      pin(rotation.pairs), pin(rotation.first_pair);
  asm volatile("" : "+f"(inverse_dim));
  pdl::wait();

  const int64_t position = rotation.rotates ? p.positions[token] : 0, slot = cache ? p.slots[token] : -1;
  // The last of each is the partner's.
  uint4 vectors[kEights + 1], weights[kEights + 1];
  for (int i = 0; i <= kEights; ++i) {
    const int at = i < kEights ? i * 8 * kWarp : rotation.to_partner;
    const bool exists = i < kEights ? at < left : at != 0;
    vectors[i] = load_vector_if(exists, x + at, 0), weights[i] = load_vector_if(exists && weight, weight + at, 0);
  }
  const float cache_scale = kind.scale[head];
  const Angles<U> angles(table.row(clamp<int64_t>(position, 0, p.last_position)) + rotation.first_pair, p.half,
                         rotation.pairs);
  normalize_and_rotate<T>(vectors, weights, {weight != nullptr, lanes, inverse_dim, p.eps, p.offset}, rotation, angles);
  __syncwarp();  // Partners have been read.

#pragma unroll
  for (int i = 0; i < kEights && i * 8 * kWarp < left; ++i) {
    if (!is_v && (weight || rotation.changes(i))) *reinterpret_cast<uint4*>(x + i * 8 * kWarp) = vectors[i];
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
