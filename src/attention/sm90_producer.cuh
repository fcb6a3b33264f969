// The producer of the attention kernels on `wgmma`, and its pipelines to the consumers.
#pragma once

#include "attention/kv_loader.cuh"
#include "attention/scheduler.cuh"
#include "device/pipeline.cuh"
#include "device/wgmma.cuh"

namespace wootz {

/// Shared memory begins with the pipelines' barriers, and then the work tiles that have been announced.
inline constexpr int kPipelineBarrierBytes = 64, kWorkTilesAt = 256, kFirstTileAt = 1024;

/// Where a block's pipelines are.
struct PipelineMemory {
  SharedAddress base;
  int all_lanes;  ///< Whether all lanes arrive on barriers, as in `PipelineLayout`.
};

/// A warp's end of a pipeline, whose shape is fixed so that no address needs arithmetic between two GEMMs.
template <int kNumber, int kOffset, int kStageCount, int kStageBytes>
class StaticPipeline {
  static_assert(2 * kStageCount * Barrier::kBytes <= kPipelineBarrierBytes &&
                (kNumber + 1) * kPipelineBarrierBytes <= kWorkTilesAt);

 public:
  static constexpr int kStages = kStageCount, kEnd = kOffset + kStages * kStageBytes;

  template <int kNextStages, int kNextBytes>
  using Next = StaticPipeline<kNumber + 1, round_up(kEnd, kFirstTileAt), kNextStages, kNextBytes>;

  WOOTZ_DEVICE explicit StaticPipeline(PipelineMemory memory) : memory_(memory) {}

  /// By one thread. The counts are of warps.
  WOOTZ_DEVICE void init(int producers, int consumers) const {
    const int lanes = memory_.all_lanes ? kWarp : 1;
    for (int i = 0; i < 2 * kStages; ++i) barrier(i).init((i < kStages ? producers : consumers) * lanes);
  }

  WOOTZ_DEVICE SharedAddress stage() const { return memory_.base + kOffset + at_.slot * kStageBytes; }
  WOOTZ_DEVICE Barrier full() const { return barrier(at_.slot); }

  WOOTZ_DEVICE void advance() {
    const bool last = at_.slot == kStages - 1;
    at_ = {last ? 0 : at_.slot + 1, at_.parity ^ last};
  }

  // For the producer.
  WOOTZ_DEVICE bool has_room() const { return __all_sync(~0U, empty().has_ended(at_.parity ^ 1)); }
  WOOTZ_DEVICE SharedAddress claim() const { return empty().wait(at_.parity ^ 1), stage(); }
  WOOTZ_DEVICE void commit() { arrive_as_warp(full(), memory_.all_lanes), advance(); }

  // For a consumer.
  WOOTZ_DEVICE bool has_stage() const { return __all_sync(~0U, full().has_ended(at_.parity)); }
  WOOTZ_DEVICE SharedAddress take() const { return full().wait(at_.parity), stage(); }
  WOOTZ_DEVICE void release() { arrive_as_warp(empty(), memory_.all_lanes), advance(); }

 private:
  WOOTZ_DEVICE Barrier barrier(int i) const {
    return {memory_.base + kNumber * kPipelineBarrierBytes + i * Barrier::kBytes};
  }
  WOOTZ_DEVICE Barrier empty() const { return barrier(kStages + at_.slot); }

  const PipelineMemory memory_;
  PipelineState at_;
};

using WorkPipeline = StaticPipeline<0, kWorkTilesAt, 4, sizeof(WorkTile)>;

inline constexpr int kProducerWarps = wgmma::kWarps;

template <class T>
struct Sm90Params : AttentionParams<T> {
  CacheDescriptors tma;
  int all_lanes = under_sanitizer();

  /// Threads must upcast FP8.
  Sm90Params(const Attention& a, const Schedule& schedule)
      : AttentionParams<T>(a, schedule),
        tma(a.fp8() ? CacheDescriptors() : CacheDescriptors(a, schedule.config.keys / kProducerWarps)) {}
};

/// How a kernel begins. One thread calls `init(memory)`, for the other pipelines.
template <class T, class Init>
WOOTZ_DEVICE PipelineMemory begin_block(const Sm90Params<T>& p, Init init) {
  const PipelineMemory memory{uniform(dynamic_shared_memory()), p.all_lanes};
  if (warp_index() == 1 && elect()) WorkPipeline(memory).init(1, blockDim.x / kWarp), init(memory), publish_barriers();
  if (warp_index() == 2 && p.tma.box_keys && elect()) p.tma.prefetch();
  warm_parameters<AttentionParams<T>>(p);
  __syncthreads();
  pdl::release_and_wait();
  return memory;
}

/// By the block's first warp, which may have `found` the work tile already. One without rows is the end.
template <class Scheduler>
WOOTZ_DEVICE void announce(Scheduler& scheduler, WorkPipeline& work_tiles, WorkTile work = {}, bool found = false) {
  found || scheduler.next(work) ? scheduler.describe(work) : void(work.rows = 0);
  const SharedAddress place = work_tiles.claim();
  if (lane_index() == 0) shared<WorkTile>(place) = work;
  work_tiles.commit();
}

/// Calls `visit(work)` for all that are announced.
template <class Visit>
WOOTZ_DEVICE void for_each_work_tile(WorkPipeline work_tiles, Visit visit) {
#pragma unroll 1
  for (;; work_tiles.release()) {
    const WorkTile& work = shared<WorkTile>(work_tiles.take());
    if (uniform(work.rows) == 0) return;
    visit(work);
  }
}

// The warpgroup that brings 16-bit tiles to `wgmma`. Each warp has a quarter of every tile's rows.
//
// TMA takes keys that lie in whole runs of a page. The warp's own threads take the rest: queries, small pages, FP8,
// which they upcast, and the ends of a range, where TMA would read unused slots.

template <class T, class Cached, int kKeys>
class KvProducer {
  static constexpr bool kFp8 = sizeof(Cached) == 1;
  static constexpr int kWarpKeys = kKeys / kProducerWarps;
  /// The vectors that a thread upcasts at once. They span whole periods of the swizzle.
  static constexpr int kUpcastVectors = std::max(kWarpKeys / 8, 8 / kCopiedRows);
  using Tile = RowTile<kKeys>;

 public:
  WOOTZ_DEVICE KvProducer(const Sm90Params<T>& params, int warp) : p(params), warp_(warp) {}

  /// Delivers all that has been put.
  WOOTZ_DEVICE void flush() { finish<0>(); }

  /// This lane's key in a step.
  WOOTZ_DEVICE PageTable::Entry look_up(const WorkTile& work, int step) const {
    return work.look_up(p.pages, work.first_key<kKeys>() + step * kKeys + warp_ * kWarpKeys + lane_index() % kWarpKeys);
  }

  template <int kRows, int kDim, class StaticPipeline>
  WOOTZ_DEVICE void put_queries(StaticPipeline& pipeline, const WorkTile& work) {
    constexpr int kCount = kRows / kProducerWarps;
    copy_rows<kCount, 2 * kDim, RowTile<kRows>::kPanelBytes>(
        p.q, p.index_of(p.q, work, warp_ * kCount + lane_index() % kCount), 0,
        RowTile<kRows>{claim(pipeline)}.copy_target(warp_ * kCount));
    defer(pipeline, 0);
  }

  template <int kDim, class StaticPipeline>
  WOOTZ_DEVICE void put_cached(StaticPipeline& pipeline, const Rows& cache, const TmaDescriptor& descriptor,
                               int kv_head, PageTable::Entry entry) {
    const Slot slot = p.pages.slot(entry);
    const Eviction eviction = p.schedule.reads_once ? Eviction::first : Eviction::normal;
    const Tile tile{claim(pipeline)};
    if (!kFp8 && p.tma.box_keys && __all_sync(~0U, slot.page >= 0)) {
      if (elect()) pipeline.full().expect(kWarpKeys * kDim * sizeof(T));
#pragma unroll 1
      for (int key = 0; key < kWarpKeys; key += p.tma.box_keys) {
        const int page = __shfl_sync(~0U, slot.page, key), offset = __shfl_sync(~0U, slot.offset, key);
        if (!elect()) continue;
#pragma unroll
        for (int byte = 0; byte < kDim * sizeof(T); byte += kLineBytes) {
          descriptor.copy(tile.at(warp_ * kWarpKeys + key & -8, byte / kVectorBytes), {byte, offset, kv_head, page},
                          pipeline.full(), eviction);
        }
      }
      return pipeline.commit();
    }

    const uint32_t index = cache.index(slot, kv_head);
    kFp8 ? copy_rows<kWarpKeys, kDim, 2 * Tile::kPanelBytes, true>(cache, index, 0, narrow_place(tile), eviction)
         : copy_rows<kWarpKeys, 2 * kDim, Tile::kPanelBytes>(cache, index, 0, tile.copy_target(warp_ * kWarpKeys),
                                                             eviction);
    defer(pipeline, kFp8 ? kDim / 16 : 0);
  }

 private:
  /// An FP8 vector waits in one of the two that it will become, so no other thread is in the way. Which of them depends
  /// on the panel, against bank conflicts.
  WOOTZ_DEVICE static bool in_second() { return copied_vector() >= kLineVectors / 2; }
  WOOTZ_DEVICE SharedAddress narrow_place(Tile tile) const {
    return tile.copy_target(warp_ * kWarpKeys, 2 * copied_vector() + in_second());
  }

  template <class StaticPipeline>
  WOOTZ_DEVICE SharedAddress claim(const StaticPipeline& pipeline) {
    if (waiting_.address && !pipeline.has_room()) finish<0>();
    return pipeline.claim();
  }

  /// Leaves this tile's copies under way, and sees to the one before.
  template <class StaticPipeline>
  WOOTZ_DEVICE void defer(StaticPipeline& pipeline, int narrow_vectors) {
    commit_copies();
    finish<1>();
    waiting_ = pipeline.full(), tile_ = {pipeline.stage()}, narrow_vectors_ = narrow_vectors;
    pipeline.advance();
  }

  template <int kLaterGroups>
  WOOTZ_DEVICE void finish() {
    if (!waiting_.address) return;
    await_copies<kLaterGroups>();
    SharedAddress line = narrow_place(tile_);
#pragma unroll 1
    for (int vector = 0; kFp8 && vector < narrow_vectors_; vector += kLineVectors, line += 2 * Tile::kPanelBytes) {
      if (vector + copied_vector() >= narrow_vectors_) continue;
#pragma unroll 1
      for (int first = 0; first < kWarpKeys; first += kUpcastVectors * kCopiedRows)
        upcast_in_place(line + first * kLineBytes);
    }
    publish_shared();
    arrive_as_warp(waiting_, p.all_lanes);
    waiting_ = {};
  }

  WOOTZ_DEVICE static void upcast_in_place(SharedAddress first) {
    auto upcast_scale = [](uint32_t a, uint32_t b) {
      return uint4{upcast_pair<T>(a, 0), upcast_pair<T>(a, 1), upcast_pair<T>(b, 0), upcast_pair<T>(b, 1)};
    };
    uint4 loaded[kUpcastVectors];
#pragma unroll
    for (int i = 0; i < kUpcastVectors; ++i) loaded[i] = shared<uint4>(rows_below(first, i * kCopiedRows));
#pragma unroll
    for (int i = 0; i < kUpcastVectors; ++i) {
      const SharedAddress at = rows_below(first, i * kCopiedRows);
      const uint4 codes = loaded[i];
      shared<uint4>(at) = upcast_scale(in_second() ? codes.z : codes.x, in_second() ? codes.w : codes.y);
      shared<uint4>(at ^ kVectorBytes) = upcast_scale(in_second() ? codes.x : codes.z, in_second() ? codes.y : codes.w);
    }
  }

  const Sm90Params<T>& p;
  const int warp_;

  // The tile whose copies by this warp's threads are under way.
  Barrier waiting_ = {};
  Tile tile_ = {};
  int narrow_vectors_ = 0;  ///< Of each row.
};

}  // namespace wootz
