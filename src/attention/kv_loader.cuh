// How keys and values reach shared memory.
#pragma once

#include <numeric>

#include "attention/params.cuh"
#include "attention/problem.h"
#include "device/copy.cuh"
#include "device/row_tile.cuh"
#include "device/tma.cuh"

namespace wootz {

/// A warp starts to copy kCount rows, padded with zeros to kBytes. Lanes from `first_lane` on have their indices, and
/// kNone gives zeros, so unused slots are never read. A lane's first vector goes `to`, and its next kApart further.
template <int kCount, int kBytes, int kApart, bool kMayBeHalves = false>
WOOTZ_DEVICE void copy_rows(const Rows& rows, uint32_t own_index, int first_lane, SharedAddress to,
                            Eviction eviction = Eviction::normal) {
  const int own = copied_vector() * kVectorBytes;
  auto index_of = [&](int row) { return __shfl_sync(~0U, own_index, first_lane + row + copied_row()); };
  auto copy_row = [&]<int kSize>(int row, uint32_t index) {
    const char* from = rows.at(index, own);
#pragma unroll
    for (int line = 0; line * kLineBytes < kBytes; ++line) {
      if ((line + 1) * kLineBytes > kBytes && line * kLineBytes + own >= kBytes) break;
#pragma unroll
      for (int i = 0; i < kVectorBytes; i += kSize) {
        const int byte = line * kLineBytes + i;
        copy_or_zero<kSize>(rows_below(to, row) + line * kApart + i, from + byte,
                            index != Rows::kNone && byte < rows.bytes - own, eviction);
      }
    }
  };

  if (kMayBeHalves && rows.halves) {
#pragma unroll 1
    for (int row = 0; row < kCount; row += kCopiedRows) copy_row.template operator()<8>(row, index_of(row));
    return;
  }
  uint32_t indices[kCount / kCopiedRows];
#pragma unroll
  for (int i = 0; i < kCount / kCopiedRows; ++i) indices[i] = index_of(i * kCopiedRows);
#pragma unroll
  for (int i = 0; i < kCount / kCopiedRows; ++i)
    copy_row.template operator()<kVectorBytes>(i * kCopiedRows, indices[i]);
}

// The caches as TMA sees them.

struct CacheDescriptors {
  TmaDescriptor k, v;
  int box_keys = 0;  ///< Of one copy, or 0 if TMA is not to serve this cache.

  CacheDescriptors() = default;

  /// For runs of so many `keys`, which begin at their multiples.
  CacheDescriptors(const Attention& a, int64_t keys) {
    if (a.page_table) keys = std::gcd(a.k_cache.shape[1], keys);
    if (keys < 8 || !suits_tma(a.k_cache) || !suits_tma(a.v_cache)) return;
    box_keys = static_cast<int>(keys);
    k = describe(a.k_cache), v = describe(a.v_cache);
  }

  /// By one thread.
  WOOTZ_DEVICE void prefetch() const { k.prefetch(), v.prefetch(); }

 private:
  static bool suits_tma(const Tensor& cache) {
    auto fits = [&](int d) { return cache.shape[d] == 1 || (cache.strides[d] > 0 && cache.strides[d] >> 38 == 0); };
    return cache.elements() && cache.shape[0] <= INT32_MAX && cache.shape[1] <= INT32_MAX && fits(0) && fits(1) &&
           fits(2) && !Rows(cache).halves;
  }

  TmaDescriptor describe(const Tensor& cache) const {
    const Tensor t = bytes_of(cache);
    return {t.data,
            t.shape[3] * size_of(cache.dtype),
            {{t.shape[1], t.strides[1], box_keys}, {t.shape[2], t.strides[2]}, {t.shape[0], t.strides[0]}}};
  }
};

// The pipeline of keys and values for the kernel on `mma.sync`, which the block's own warps fill.
//
// Where the card has TMA, that takes the steps whose keys all exist and lie in runs of a page. Threads copy
// the others, so that unused slots are never read.

template <class T>
struct MmaParams : AttentionParams<T> {
  int stages;
  CacheDescriptors tma;
};

/// A stage has a key for each lane. If kValueBytes is 0, values are the beginnings of keys.
template <class Cta, int kKeyBytes, int kValueBytes, bool kFp8, int kFewestWarps, int kMostWarps, int kMostStages>
class KvLoader {
 public:
  static constexpr int kKeys = kWarp;
  using Tile = RowTile<kKeys>;

  /// TMA makes L2 fetch two lines at a time, which slows shorter rows.
  static constexpr bool kSuitsTma = kKeyBytes >= 2 * kLineBytes;

  /// Two stages of the widest heads are too much for some cards.
  static constexpr int kFewestStages = kKeys * (kKeyBytes + kValueBytes) < 48 * 1024 ? 2 : 1;

  /// The barriers come last.
  static constexpr int bytes(int stages) { return stages * (kStageBytes + Barrier::kBytes); }

  /// By the whole block, before the PDL wait.
  template <class T>
  WOOTZ_DEVICE KvLoader(Cta cta, const MmaParams<T>& params, SharedAddress memory)
      : cta(cta),
        p(params),
        tma(params.tma),
        count(kMostStages > 2 ? params.stages : 2),
        warp(warp_index()),
        memory(memory) {
    if constexpr (kTma) {
      if (!tma.box_keys) return;
      if (threadIdx.x < count) full(threadIdx.x).init(1), publish_barriers();
      if (threadIdx.x == 0) tma.prefetch();
      cta.sync();
    }
  }

  /// Requests a lap of the pipeline. What the threads have begun to copy arrives with the first stage.
  template <class Before>
  WOOTZ_DEVICE void begin(const WorkTile& work, int steps, Before before) {
    ahead = uniform(work.first_key<kKeys>());
    entry = work.look_up(p.pages, ahead + lane_index());
    before();
#pragma unroll 1
    for (at = 0; at < count; ++at) fetch(work, at < steps);
    at = 0;
  }

  /// For the threads' copies, up to those of the present stage.
  WOOTZ_DEVICE void await_threads() const {
    if (kFewestStages == 1 && count == 1) await_copies<0>();
    count > 2 ? await_copies<2>() : await_copies<1>();
    cta.sync();
  }

  WOOTZ_DEVICE void await() {
    if (!kTma || !(by_tma >> at & 1)) return await_threads();
    full(at).wait(parities >> at & 1);
    parities ^= 1 << at;
  }

  // Of the present stage.
  WOOTZ_DEVICE int first_key() const { return ahead - count * kKeys; }
  WOOTZ_DEVICE Tile keys() const { return {memory + at * kStageBytes}; }
  WOOTZ_DEVICE Tile values() const { return {keys().address + kValuesAt}; }

  /// Requests the present stage again, unless too few `steps` are left with this one, and goes on to the next.
  WOOTZ_DEVICE void advance(const WorkTile& work, int steps) {
    if constexpr (kTma) reclaim_shared();
    cta.sync();
    fetch(work, steps > count);
    at = at + 1 == count ? 0 : at + 1;
  }

 private:
  static constexpr bool kTma = kHasTma && kSuitsTma;
  static constexpr int kStageBytes = Tile::bytes(kKeyBytes) + Tile::bytes(kValueBytes);
  static constexpr int kValuesAt = kValueBytes ? Tile::bytes(kKeyBytes) : 0;

  WOOTZ_DEVICE Barrier full(int stage) const { return {memory + count * kStageBytes + stage * Barrier::kBytes}; }
  WOOTZ_DEVICE Eviction eviction() const { return p.schedule.reads_once ? Eviction::first : Eviction::normal; }

  WOOTZ_DEVICE void fetch(const WorkTile& work, bool needed) {
    if (needed) {
      const Slot slot = p.pages.slot(entry);
      entry = work.look_up(p.pages, ahead + kKeys + lane_index());
      if (!load_with_tma(slot, work.kv_head))
        copy_shares<kFewestWarps>(p.k.index(slot, work.kv_head), p.v.index(slot, work.kv_head));
    }
    commit_copies();
    ahead += kKeys;
  }

  /// False if TMA cannot take this step. The warps take turns at its runs.
  WOOTZ_DEVICE bool load_with_tma(Slot slot, int kv_head) {
    if constexpr (kTma) {
      by_tma &= ~(1 << at);
      if (!tma.box_keys || __any_sync(~0U, slot.page < 0)) return false;
      by_tma |= 1 << at;
      if (threadIdx.x == 0) full(at).arrive_expecting(kStageBytes);
#pragma unroll 1
      for (int key = warp * tma.box_keys; key < kKeys; key += cta.threads() / kWarp * tma.box_keys) {
        const int page = __shfl_sync(~0U, slot.page, key), offset = __shfl_sync(~0U, slot.offset, key);
        auto copy = [&](const TmaDescriptor& descriptor, Tile tile, int bytes) {
#pragma unroll
          for (int byte = 0; byte < bytes; byte += kLineBytes)
            descriptor.copy(tile.at(key & -8, byte / kVectorBytes), {byte, offset, kv_head, page}, full(at),
                            eviction());
        };
        if (elect()) copy(tma.k, keys(), kKeyBytes), copy(tma.v, values(), kValueBytes);
      }
    }
    return kTma;
  }

  /// For blocks of kWarps or more.
  template <int kWarps>
  WOOTZ_DEVICE void copy_shares(uint32_t key, uint32_t value) const {
    if constexpr (kWarps < kMostWarps) {
      if (cta.threads() > kWarps * kWarp) return copy_shares<2 * kWarps>(key, value);
    }
    constexpr int kCount = kKeys / kWarps;
    const int first = kWarps > 1 ? warp * kCount : 0;
    const SharedAddress to = keys().copy_target(first);
    copy_rows<kCount, kKeyBytes, Tile::kPanelBytes, kFp8>(p.k, key, first, to, eviction());
    if constexpr (kValueBytes > 0)
      copy_rows<kCount, kValueBytes, Tile::kPanelBytes, kFp8>(p.v, value, first, to + kValuesAt, eviction());
  }

  const Cta cta;
  const PassParams& p;
  const CacheDescriptors& tma;
  const int count, warp;
  const SharedAddress memory;
  int at;                             ///< The present stage.
  int ahead;                          ///< The first key that has not been requested.
  PageTable::Entry entry;             ///< Of this lane's key in that step.
  uint32_t by_tma = 0, parities = 0;  ///< A bit for each stage: whether TMA fills it, and its barrier's lap.
};

}  // namespace wootz
