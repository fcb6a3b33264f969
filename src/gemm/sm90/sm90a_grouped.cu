// The grouped GEMM on Hopper's `wgmma`, with the main loops of the sm90 GEMM. The bound is the time to read the
// weights, or from a few hundred rows an expert on, the tensor cores.
//
// Blocks are persistent. A scheduler warp reads the list of tiles and passes work tiles to the other warps, in a
// pipeline of their own. Weights come through TMA. So does x, unless it is gathered from the tokens' rows. Where
// experts have several tiles, blocks go in pairs that multicast their weights.
//
// The first GEMM releases the second right after its own wait. So the second knows that the list is written, and its
// blocks load weights as soon as they get an SM, while the first's last tiles leave memory half idle.

#include <utility>

#include "core/divisor.h"
#include "device/cluster.cuh"
#include "device/launch.cuh"
#include "device/pipeline.cuh"
#include "device/wgmma.cuh"
#include "epilogue/epilogue.h"
#include "epilogue/quantizer.h"
#include "epilogue/rounding.cuh"
#include "formats/scales.h"
#include "gemm/kernels.h"
#include "gemm/sm90/config.h"
#include "gemm/sm90/descriptors.cuh"
#include "gemm/sm90/mainloop.cuh"

namespace wootz {
namespace {

/// Each main loop has a usual shape, and may have a second.
struct GroupedShapes {
  /// Wide, so that few rows of x are gathered, and a warp has whole groups of activations to quantise.
  static constexpr TileShape kWide{AOperand::tokens, 2, 1, 256, 256, Residency::persistent};
  /// For FP8's down projection, if that is short. While one warpgroup stores, the others keep the tensor cores busy.
  static constexpr TileShape kTall{AOperand::tokens, 3, 1, 128, 128, Residency::persistent};
  /// The width follows each tile's count of tokens.
  static constexpr TileShape kSwapped{AOperand::dequantized, 2, 2, 16, 160, Residency::persistent};
  /// With few tokens the bound is dequantising, which needs more warps to hide its latency.
  static constexpr TileShape kNarrow{AOperand::dequantized, 4, 1, 16, 64, Residency::persistent};

  static constexpr TileShape at(const FormatInfo& format, int index) {
    if (format.mainloop != MainloopKind::dequantize) return (index ? kTall : kWide).with(format);
    TileShape shape = (index ? kNarrow : kSwapped).with(format);
    // Beyond 4.5 bits a weight, a small tile's scales and zero points take the registers of the last 32 tokens.
    if (shape.small_tiles && shape.tile_bytes > kWarpTileRows * kBlockK * 9 / 16)
      shape.width = std::min(shape.width, 128);
    return shape;
  }

  static int index_for(const WeightSpec& spec, int tile_tokens) {
    if (info_of(spec).small_tiles()) return tile_tokens <= kNarrow.width;
    return info_of(spec).mainloop == MainloopKind::fp8 && !spec.gated && spec.k <= 1024;
  }
};

/// That projection gathers its rows and activates its sums, for which there are no registers beside three warpgroups.
constexpr bool serves_gate_up(const TileShape& shape) { return shape.groups != 3; }

/// With both operands in whole lines and only two warpgroups, a block alone asks for all that L2 gives an SM.
constexpr bool may_pair(const TileShape& shape) { return !shape.swapped() && shape.groups == 2; }

inline constexpr int kFewRows = 8;

/// The rows of x that TMA brings at a time, unless experts have no more than kFewRows each.
constexpr int box_rows(const TileShape& shape) { return shape.swapped() ? 2 * kWidthStep : kWgmmaM; }

/// A warp, or where M tiles are weights a warpgroup, stages its results as rows of so many pairs.
constexpr int staged_pairs(const TileShape& shape) { return shape.rows() / 2 / (shape.swapped() ? shape.groups : 1); }

/// Those that TMA stores at a time, where there are so many.
inline constexpr int kStoredRows = 8;

/// The extra vector spreads the rows over the banks.
constexpr int staging_pitch(const TileShape& shape, int pair_bytes) {
  return staged_pairs(shape) * pair_bytes + kVectorBytes;
}

/// Who else reads a tile's weights.
enum class Readers : int8_t {
  none,
  band,     ///< Other blocks, at about the same time.
  partner,  ///< Among those, the other block of a pair. Each loads half for both.
};

/// One tile's work. A count of 0 ends them.
struct alignas(16) TileCoordinates {
  int matrix, first, first_pair;
  int16_t count;
  Readers readers;
};

template <int kRows, int kTokens>
struct WorkTile : TileCoordinates {
  float row_scales[kRows], token_scales[kTokens];  ///< Those that do not change along K.
  int sources[kTokens];                            ///< Their rows of x.
  uint16_t biases[kRows];                          ///< They take room only if there are any.
};

template <class Mainloop>
using WorkTileOf = WorkTile<Mainloop::kShape.rows(), Mainloop::kShape.most_tokens()>;

struct GroupedParams {
  TmaDescriptor weights, x_tma, out_tma;
  StackScales scales;
  int64_t bias_pitch;
  TokenTiles list;
  int32_t* claimed;   ///< Null if blocks take tiles in a fixed order.
  int claim_k_block;  ///< The next tile is claimed as this one's is requested.
  bool paired;        ///< Whether blocks take neighbouring tiles two by two, in clusters.
  bool starts_early;  ///< Whether tiles are scheduled, and their weights loaded, before the PDL wait.
  Divisor row_tiles;
  int k_blocks;

  const int32_t* sources;  ///< If x is gathered.
  const char* x;
  int x_pitch, x_bytes, x_box_rows;
  TokenScales x_scales;

  Epilogue epilogue;
  int out_bytes;
  int pair_bytes;  ///< Of the results: two values, one that is activated, or its FP8 code.
  DType dtype;     ///< What they are rounded to, before any quantising.
  ScaleMatrix<float> out_scales;

  StageLayout layout;  ///< For the largest tile.
  PipelineLayout pipeline, work_pipeline;
  int work_offset, staging_offset;
  int shared_memory;

  GroupedParams(const GroupedGemm& gemm, const TileShape& shape, int work_bytes, const DeviceInfo& device);

  WOOTZ_DEVICE Pipeline operands() const { return {pipeline, dynamic_shared_memory()}; }
  WOOTZ_DEVICE Pipeline work_tiles() const { return {work_pipeline, dynamic_shared_memory() + work_offset}; }

  /// Where the second block of a pair is told what the first has claimed.
  WOOTZ_DEVICE SharedAddress claim_address() const { return work_tiles().stage(work_pipeline.stages); }
};

/// Whether a block is one of a pair, and which. Shapes that never pair have no code for it.
template <class Mainloop>
struct Pairing {
  bool paired;
  int rank;

  WOOTZ_DEVICE explicit Pairing(const GroupedParams& p)
      : paired(may_pair(Mainloop::kShape) && p.paired), rank(paired ? blockIdx.x % 2 : 0) {}
};

/// Takes a whole warp through the tiles that `schedule_tiles` finds for its block.
template <class Mainloop>
class GroupedScheduler {
 public:
  static constexpr bool kSkips = !Mainloop::kShape.swapped();

  WOOTZ_DEVICE explicit GroupedScheduler(const GroupedParams& p)
      : p_(p), pipeline_(p.work_tiles()), layout_(p.layout) {}

  WOOTZ_DEVICE bool begin() {
    pipeline_.full(at_.slot).wait(at_.parity);
    return (layout_.tokens = uniform<int>(work().count)) != 0;
  }

  WOOTZ_DEVICE bool next() { return pipeline_.release(at_.slot), pipeline_.advance(at_), begin(); }

  WOOTZ_DEVICE const WorkTileOf<Mainloop>& work() const {
    return shared<WorkTileOf<Mainloop>>(pipeline_.stage(at_.slot));
  }
  WOOTZ_DEVICE int tokens() const { return layout_.tokens; }
  WOOTZ_DEVICE int stages() const { return ceil_div(p_.k_blocks, Mainloop::kShape.depth()); }

  WOOTZ_DEVICE const StageLayout& layout() {
    if (Mainloop::kBlockScaled) layout_.first_scale = p_.sources ? 0 : work().first % 4;
    return layout_;
  }

 private:
  const GroupedParams& p_;
  const Pipeline pipeline_;
  PipelineState at_;
  StageLayout layout_;
};

// The warps that serve the grouped kernel's consumers: a scheduler, one for the weights, and two for x and its scales.

inline constexpr int kGatherWarps = 2, kGatherThreads = kGatherWarps * kWarp;

/// A work tile is complete once each lane's stores and its copies have come.
inline constexpr int kWorkArrivals = 2 * kWarp;

/// Within a band the tokens change fastest, so neighbouring tiles share their weights. If there is one too few for the
/// last pair, both blocks take the same.
template <class Mainloop>
WOOTZ_DEVICE TileCoordinates coordinates_of(const GroupedParams& p, int wanted, int items) {
  const auto [paired, rank] = Pairing<Mainloop>(p);
  const int item = min(wanted, items - 1);
  // Past L1, which only this kernel's own wait would bring up to date.
  auto listed = [&](int index) {
    return bit_cast<TokenTile>(__ldcg(reinterpret_cast<const int4*>(p.list.tiles + index)));
  };
  const int index = item / p.row_tiles;
  TokenTile tile = listed(index);
  const int band = tile.band, band_start = index - tile.place;
  const unsigned within = item - band_start * p.row_tiles.value(), place = within % band;
  if (band > 1) tile = listed(band_start + place);
  const bool with_partner = paired && wanted < items && place != (rank ? 0 : band - 1);
  return {tile.matrix, tile.first, int(within / band) * (Mainloop::kShape.rows() / 2), int16_t(tile.count),
          with_partner ? Readers::partner : (band > 1 ? Readers::band : Readers::none)};
}

/// By one warp, once the producer asks for it. Gives the first tile of the block or pair. A producer asks more than a
/// lap of the pipeline into a tile, and so only after both blocks have read the last claim.
template <class Mainloop>
WOOTZ_DEVICE int claim(const GroupedParams& p, uint32_t& parity) {
  const auto [paired, rank] = Pairing<Mainloop>(p);
  const Barrier asked = p.work_tiles().reduced();
  asked.wait(std::exchange(parity, parity ^ 1));
  if (rank) return uniform(shared<int>(p.claim_address()));
  const int first = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(p.claimed, 1 + paired) : 0);
  if (paired && lane_index() == 0) {
    cluster::send(cluster::remote(p.claim_address(), 1), bit_cast<float>(first), cluster::remote(asked.address, 1));
  }
  return first;
}

/// By one warp.
///
/// Long tiles are claimed one by one, just in time. Neighbours then start together, and find their weights in L2. Short
/// ones leave no time for that, so a block takes every so many, and each lane looks one up.
template <class Mainloop>
WOOTZ_DEVICE void schedule_tiles(const GroupedParams& p) {
  constexpr TileShape kShape = Mainloop::kShape;
  const Pipeline work_pipeline = p.work_tiles();
  const int lane = lane_index(), items = __ldcg(p.list.count) * p.row_tiles.value();
  PipelineState at;
  const int at_once = p.claimed ? 1 : kWarp, rank = Pairing<Mainloop>(p).rank;
  uint32_t parity = 0;
#pragma unroll 1
  for (int first = blockIdx.x - rank;; first = p.claimed ? claim<Mainloop>(p, parity) : first + kWarp * gridDim.x) {
    TileCoordinates own = {};
    if (const int item = first + lane * gridDim.x; lane < at_once && item < items) {
      own = coordinates_of<Mainloop>(p, item + rank, items);
    }

#pragma unroll 1
    for (int i = 0; i < at_once; ++i, work_pipeline.advance(at)) {
      auto of_tile = [&](int value) { return __shfl_sync(~0U, value, i); };
      const int matrix = of_tile(own.matrix), first_row = of_tile(own.first), count = of_tile(own.count);
      const int first_pair = of_tile(own.first_pair);
      work_pipeline.empty(at.slot).wait(at.parity ^ 1);
      const SharedAddress work = work_pipeline.stage(at.slot), row_scales = work + sizeof(TileCoordinates);
      if (lane == i) shared<TileCoordinates>(work) = own;
      if (!Mainloop::kBlockScaled && p.scales && count > 0) {
#pragma unroll 1
        for (int row = lane; row < kShape.rows(); row += kWarp) {
          copy_float(row_scales + 4 * row, p.scales.of<kShape.dequantizes()>(matrix, first_pair + row / 2, row % 2));
        }
      }
      if (p.epilogue.bias && count > 0) {
#pragma unroll
        for (int pair = lane; pair < kShape.rows() / 2; pair += kWarp) {
          const auto bias = p.epilogue.load_bias(first_pair + pair, matrix * p.bias_pitch);
          for (int side = 0; side < 2; ++side)
            shared<WorkTileOf<Mainloop>>(work).biases[2 * pair + side] = bias.side[side];
        }
      }
#pragma unroll 4
      for (int token = lane; token < count; token += kWarp) {
        const int source = p.sources ? p.sources[first_row + token] : first_row + token;
        shared<WorkTileOf<Mainloop>>(work).sources[token] = source;
        if (!Mainloop::kBlockScaled && p.x_scales) {
          copy_float(row_scales + 4 * (kShape.rows() + token), p.x_scales.at(source, 0));
        }
      }
      work_pipeline.full(at.slot).arrive();
      work_pipeline.full(at.slot).arrive_after_copies();
      if (count == 0) return finish_copies();
    }
  }
}

/// What ends a phase of a stage's `full` barrier.
template <class Mainloop>
WOOTZ_DEVICE int producer_arrivals(const GroupedParams& p) {
  return 1 + (p.sources ? kGatherThreads : 1 + Mainloop::kBlockScaled * (1 + 2 * Mainloop::kShape.units()));
}

/// By one warp.
template <class Mainloop>
WOOTZ_DEVICE void load_weights(const GroupedParams& p) {
  constexpr TileShape kShape = Mainloop::kShape;
  const auto [paired, rank] = Pairing<Mainloop>(p);
  const Pipeline pipeline = p.operands();
  PipelineState at;
  GroupedScheduler<Mainloop> scheduler(p);
#pragma unroll 1
  for (bool found = scheduler.begin(); found; found = scheduler.next()) {
    const auto& work = scheduler.work();
    const int matrix = uniform(work.matrix), first_pair = uniform(work.first_pair);
    const auto readers = Readers(uniform(int(work.readers)));
    const Eviction eviction = readers == Readers::none ? Eviction::first : Eviction::normal;
#pragma unroll 1
    for (int k_block = 0; k_block < p.k_blocks; k_block += kShape.depth(), pipeline.advance(at)) {
      const SharedAddress stage = pipeline.stage(at.slot);
      const Barrier full = pipeline.full(at.slot);
      pipeline.empty(at.slot).wait(at.parity ^ 1);
      if (!elect()) continue;
      if (k_block == p.claim_k_block) p.work_tiles().reduced().arrive_expecting(rank * sizeof(int));
      full.arrive_expecting(kShape.weight_bytes());
      auto place = [&](int half) { return weights_half<Mainloop>(stage + p.layout.weights_offset, half); };
      auto corner = [&](int half) {
        return weights_corner<Mainloop>(p.epilogue.spec.gated, first_pair, k_block, half, matrix);
      };
      if (paired && readers == Readers::partner) {
        p.weights.multicast(place(rank), corner(rank), full);
      } else {
        p.weights.copy(place(0), corner(0), full, eviction);
        if (paired) p.weights.copy(place(1), corner(1), full, eviction);
      }
    }
  }
}

/// By one warp, if it is not gathered.
template <class Mainloop>
WOOTZ_DEVICE void load_x(const GroupedParams& p) {
  constexpr int kDepth = Mainloop::kShape.depth();
  const Pipeline pipeline = p.operands();
  PipelineState at;
  GroupedScheduler<Mainloop> scheduler(p);
#pragma unroll 1
  for (bool found = scheduler.begin(); found; found = scheduler.next()) {
    const int first = uniform(scheduler.work().first), boxed = (scheduler.tokens() + p.x_box_rows - 1) & -p.x_box_rows;
#pragma unroll 1
    for (int k_block = 0; k_block < p.k_blocks; k_block += kDepth, pipeline.advance(at)) {
      const SharedAddress stage = pipeline.stage(at.slot);
      const Barrier full = pipeline.full(at.slot);
      pipeline.empty(at.slot).wait(at.parity ^ 1);
      if (!elect()) continue;
      full.arrive_expecting(kDepth * boxed * kRowBytes);
#pragma unroll 1
      for (int row = 0; row < boxed; row += p.x_box_rows) {
        for (int i = 0; i < kDepth; ++i) {
          p.x_tma.copy(stage + (i * p.layout.tokens + row) * kRowBytes, {(k_block + i) * kRowBytes, first + row, 0, 0},
                       full, Eviction::normal);
        }
      }
    }
  }
}

/// Where a lane or a thread finds the first block scale of one side of a unit of the tile's rows.
template <class Mainloop>
WOOTZ_DEVICE const float* side_scales(const GroupedParams& p, const TileCoordinates& tile, int own) {
  return p.scales.of<false>(tile.matrix, tile.first_pair + own / 2 * (Mainloop::kShape.unit_rows() / 2), own % 2);
}

/// By one warp, if x is not gathered. Its block scales are copied from the multiple of four rows before the tile.
template <class Mainloop>
WOOTZ_DEVICE void load_scales(const GroupedParams& p) {
  constexpr TileShape kShape = Mainloop::kShape;
  const Pipeline pipeline = p.operands();
  const int lane = lane_index();
  PipelineState at;
  GroupedScheduler<Mainloop> scheduler(p);
#pragma unroll 1
  for (bool found = scheduler.begin(); found; found = scheduler.next()) {
    const int count = scheduler.tokens();
    const int first = uniform(scheduler.work().first), bytes = 4 * round_up(first % 4 + count, 4);
    const float* own_scales = side_scales<Mainloop>(p, scheduler.work(), lane);
#pragma unroll 1
    for (int k_block = 0; k_block < p.k_blocks; ++k_block, pipeline.advance(at)) {
      const SharedAddress scales = pipeline.stage(at.slot) + p.layout.weights_offset + kShape.weight_bytes();
      const Barrier full = pipeline.full(at.slot);
      pipeline.empty(at.slot).wait(at.parity ^ 1);
      reclaim_shared();
      if (lane < 2 * kShape.units()) copy_float(scales + 4 * lane, own_scales + k_block), full.arrive_after_copies();
      __syncwarp();
      if (!elect()) continue;
      full.arrive_expecting(bytes);
      copy_bulk(scales + kRowScaleBytes, p.x_scales.at(first & -4, k_block), bytes, full, Eviction::normal);
    }
  }
  finish_copies();
}

/// One instruction. The compiler would keep all the products, in twice the registers.
WOOTZ_DEVICE const char* row_at(const char* first, int row, int pitch) {
  asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(first) : "r"(row), "r"(pitch));
  return first;
}

/// Rows of x, a line by each eight threads, and block scales. Loads from shared memory would wait behind the tensor
/// cores', so a tile's sources are kept in registers.
template <class Mainloop>
WOOTZ_DEVICE void load_gathered(const GroupedParams& p, int thread) {
  constexpr TileShape kShape = Mainloop::kShape;
  constexpr int kRowsAtOnce = kGatherThreads / 8, kRows = kShape.most_tokens() / kRowsAtOnce;
  constexpr int kScales = Mainloop::kBlockScaled ? kShape.most_tokens() / kGatherThreads : 1;
  const Pipeline pipeline = p.operands();
  PipelineState at;
  GroupedScheduler<Mainloop> scheduler(p);
#pragma unroll 1
  for (bool found = scheduler.begin(); found; found = scheduler.next()) {
    const int count = scheduler.tokens();
    const auto& work = scheduler.work();
    int sources[kRows], scale_sources[kScales];
    for (int i = 0; i < kRows; ++i) sources[i] = work.sources[i * kRowsAtOnce + thread / 8];
    for (int i = 0; i < kScales; ++i) scale_sources[i] = work.sources[i * kGatherThreads + thread];
    const int own_rows = ceil_div(count - thread / 8, kRowsAtOnce);
    const float* own_scales = side_scales<Mainloop>(p, work, thread);

#pragma unroll 1
    for (int k_block = 0; k_block < p.k_blocks; k_block += kShape.depth(), pipeline.advance(at)) {
      const SharedAddress stage = pipeline.stage(at.slot);
      pipeline.empty(at.slot).wait(at.parity ^ 1);
#pragma unroll
      for (int line = 0; line < kShape.depth(); ++line) {
        const int byte = (k_block + line) * kRowBytes + thread % 8 * kVectorBytes;
        const int bytes = clamp(p.x_bytes - byte, 0, kVectorBytes);
        const SharedAddress to = stage + line * p.layout.tokens * kRowBytes + swizzled(thread / 8, thread % 8);
        const char* from = p.x + (bytes ? byte : 0);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (i % 4 == 0 && i * kRowsAtOnce >= count) break;
          copy_async_if(i < own_rows, to + i * kRowsAtOnce * kRowBytes, row_at(from, sources[i], p.x_pitch), bytes);
        }
      }
      if constexpr (Mainloop::kBlockScaled) {
        const SharedAddress scales = stage + p.layout.weights_offset + kShape.weight_bytes() + 4 * thread;
        if (thread < 2 * kShape.units()) copy_float(scales, own_scales + k_block);
        for (int i = 0; i < kScales; ++i) {
          if (i * kGatherThreads + thread < count)
            copy_float(scales + kRowScaleBytes + 4 * i * kGatherThreads, p.x_scales.at(scale_sources[i], k_block));
        }
      }
      pipeline.full(at.slot).arrive_after_copies();
    }
  }
  finish_copies();
}

/// Stages rows of results in shared memory, which TMA stores during the next main loop. The last few go one by one, so
/// that no store reaches into another expert's rows.
template <class Mainloop>
class GroupedEpilogue {
  static constexpr TileShape kShape = Mainloop::kShape;
  static constexpr bool kSwapped = kShape.swapped(), kActivates = serves_gate_up(kShape);
  static constexpr int kStagedPairs = staged_pairs(kShape);

 public:
  WOOTZ_DEVICE GroupedEpilogue(const GroupedParams& params, const GroupedScheduler<Mainloop>& scheduler, int warp)
      : p(params),
        work(scheduler.work()),
        count(scheduler.tokens()),
        warp(warp),
        side_by_side(kSwapped ? warp / wgmma::kWarps : 0) {}

  WOOTZ_DEVICE static bool stores(const GroupedParams&) { return true; }

  WOOTZ_DEVICE bool store(Mainloop& mainloop) const {
    if (!kSwapped && 16 * warp >= count) return true;
    if constexpr (!Mainloop::kBlockScaled) scale(mainloop);
    if (p.epilogue.bias) add_biases(mainloop);
    await_stores();
    sync_stagers();
    if (kActivates && p.pair_bytes < 4) {
      p.epilogue.gate.with([&](auto gate) {
        mainloop.for_each([&](int, int, float& first, float& second) { first = gate(first, second); });
      });
    }
    p.dtype == DType::float16 ? stage<Float16>(mainloop) : stage<BFloat16>(mainloop);
    publish_shared();
    sync_stagers();
    start_copies();
    return true;
  }

 private:
  WOOTZ_DEVICE void sync_stagers() const { kSwapped ? sync_named(3 + side_by_side, wgmma::kThreads) : __syncwarp(); }

  WOOTZ_DEVICE SharedAddress staged_row(int token, int pair_bytes) const {
    return dynamic_shared_memory() + p.staging_offset +
           (side_by_side * p.layout.tokens + token) * staging_pitch(TileShape{kShape}, pair_bytes);
  }

  WOOTZ_DEVICE void scale(Mainloop& mainloop) const {
    if (!p.scales) return;
    mainloop.for_each([&](int, int pair, float& first, float& second) {
      const float2 sides = reinterpret_cast<const float2*>(work.row_scales)[mainloop.pair + pair];
      first *= sides.x * Mainloop::kFactor, second *= sides.y * Mainloop::kFactor;
    });
    if (!p.x_scales) return;
    mainloop.for_each([&](int token, int, float& first, float& second) {
      const float factor = work.token_scales[mainloop.token + token];
      first *= factor, second *= factor;
    });
  }

  WOOTZ_DEVICE void add_biases(Mainloop& mainloop) const {
    mainloop.for_each([&](int, int pair, float& first, float& second) {
      const uint32_t sides = reinterpret_cast<const uint32_t*>(work.biases)[mainloop.pair + pair];
      first += p.epilogue.upcast(sides), second += p.epilogue.upcast(sides >> 16);
    });
  }

  /// Two at a time, as the card does it.
  template <class T>
  WOOTZ_DEVICE static std::array<float, 2> rounded(float first, float second) {
    const auto narrow = bit_cast<std::array<T, 2>>(make_pair<T>(first, second));
    return {float(narrow[0]), float(narrow[1])};
  }

  template <class Unit, class Convert>
  WOOTZ_DEVICE void stage_units(Mainloop& mainloop, Convert unit_of) const {
    constexpr int kPitch = staging_pitch(kShape, sizeof(Unit));
    const SharedAddress own = staged_row(mainloop.token, sizeof(Unit)) + mainloop.pair % kStagedPairs * sizeof(Unit);
    mainloop.for_each([&](int token, int pair, float& first, float& second) {
      shared<Unit>(own + token * kPitch + pair * sizeof(Unit)) = unit_of(first, second);
    });
  }

  template <class T>
  WOOTZ_DEVICE void stage(Mainloop& mainloop) const {
    if (!kActivates || p.pair_bytes == 4) return stage_pairs<T>(mainloop);
    if (!Mainloop::kBlockScaled || p.pair_bytes == 2) {
      return stage_units<uint16_t>(mainloop, [](float first, float) { return make_pair<T>(first, 0); });
    }
    if constexpr (Mainloop::kBlockScaled && kActivates) stage_codes<T>(mainloop);
  }

  template <class T>
  WOOTZ_DEVICE void stage_pairs(Mainloop& mainloop) const {
    if constexpr (kSwapped) {
      stage_units<uint32_t>(mainloop, [](float first, float second) { return make_pair<T>(first, second); });
    } else {
      const SharedAddress own = staged_row(16 * warp + lane_index() % 16, 4) + lane_index() / 16 * kVectorBytes;
      mainloop.template for_each_square<T>(
          [&](int, int pair, const uint32_t(&square)[4]) { store_matrices(own + 4 * pair, square); });
    }
  }

  /// A token's activations in this tile are one group, which four lanes share. Those past the width are zero.
  template <class T>
  WOOTZ_DEVICE void stage_codes(Mainloop& mainloop) const {
    static_assert(kStagedPairs == kFp8BlockK);
    float scales[2] = {};
    mainloop.for_each(
        [&](int token, int, float& first, float&) { scales[token / 8] = fmaxf(scales[token / 8], fabsf(first)); });
    const auto largest = rounded<T>(scales[0], scales[1]);
    for (int i = 0; i < 2; ++i) {
      scales[i] = Fp8Coder::scale_of(warp_reduce<4>(largest[i], Max{}), p.epilogue.spec.power_of_two);
      const int token = mainloop.token + 8 * i;
      if (token < count && mainloop.pair == 0)
        p.out_scales(work.first + token, work.first_pair / kStagedPairs) = scales[i];
    }
    const Fp8Coder coders[2] = {{scales[0], true}, {scales[1], true}};
    constexpr int kPitch = staging_pitch(kShape, 1);
    const SharedAddress own = staged_row(mainloop.token, 1) + mainloop.pair;
    float upper = 0;
    mainloop.for_each([&](int token, int pair, float& first, float&) {
      if (token == 0) return void(upper = first);
      const auto values = rounded<T>(upper, first);
      const uint16_t codes = make_e4m3_pair(coders[0].scaled(values[0]), coders[1].scaled(values[1]));
      shared<uint8_t>(own + pair) = codes, shared<uint8_t>(own + 8 * kPitch + pair) = codes >> 8;
    });
  }

  WOOTZ_DEVICE void start_copies() const {
    const int column_group = uniform(work.first_pair) / kStagedPairs + side_by_side, first_row = uniform(work.first);
    const int staged_bytes = kStagedPairs * p.pair_bytes,
              bytes = min(staged_bytes, p.out_bytes - column_group * staged_bytes);
    const int first = kSwapped ? warp % wgmma::kWarps * kStoredRows : 16 * warp;
    const int end = kSwapped ? count : min(count, first + 16);
    if (bytes > 0 && elect()) {
#pragma unroll 1
      for (int token = first; token < end; token += (kSwapped ? wgmma::kWarps : 1) * kStoredRows) {
        if (token + kStoredRows <= end && bytes == staged_bytes) {
          p.out_tma.store(staged_row(token, p.pair_bytes), {0, column_group, first_row + token, 0});
          continue;
        }
#pragma unroll 1
        for (int row = token; row < min(token + kStoredRows, end); ++row) {
          store_bulk(p.epilogue.out.row(first_row + row) + column_group * staged_bytes, staged_row(row, p.pair_bytes),
                     bytes);
        }
      }
    }
    __syncwarp();
  }

  const GroupedParams& p;
  const WorkTileOf<Mainloop>& work;
  const int count;
  const int warp, side_by_side;  ///< Warpgroups whose M tiles are weights stage different columns.
};

constexpr int kWorkStages = 3;
/// Claiming a tile and announcing it take about as long as so many stages.
constexpr int kClaimStages = 6;

/// For each thread of a consumer, and of the other warpgroup, by the number of consumers' groups.
constexpr int kConsumerRegisters[] = {0, 0, 224, 160, 104}, kProducerRegisters[] = {0, 0, 56, 32, 64};

template <class Mainloop>
__global__ void __launch_bounds__(Mainloop::kShape.threads() + wgmma::kThreads, 1)
    grouped_kernel(const __grid_constant__ GroupedParams p) {
  constexpr TileShape kShape = Mainloop::kShape;
  constexpr int kConsumers = kShape.warps();
  const int warp = warp_index();
  const bool paired = Pairing<Mainloop>(p).paired;
  if (warp == 0) {
    p.operands().init(producer_arrivals<Mainloop>(p), paired ? 2 * kConsumers : kConsumers);
    p.work_tiles().init(kWorkArrivals, kConsumers + 1 + (p.sources ? kGatherWarps : 1 + Mainloop::kBlockScaled));
    if (lane_index() == 0) p.work_tiles().reduced().init(1);
    publish_barriers();
    if (elect()) p.weights.prefetch(), p.x_tma.prefetch(), p.out_tma.prefetch();
  }
  __syncthreads();
  if (paired) cluster::arrive(), cluster::wait();
  if (!p.starts_early || warp < kConsumers + kGatherWarps) {
    pdl::wait();
    if (p.epilogue.spec.gated) pdl::release();
  }

  if (warp < kConsumers) {
    wgmma::grow_to<kConsumerRegisters[kShape.groups]>();
    return consume_tiles<Mainloop, GroupedScheduler<Mainloop>, GroupedEpilogue<Mainloop>>(p, p.pipeline, paired, warp);
  }
  wgmma::shrink_to<kProducerRegisters[kShape.groups]>();
  if (warp < kConsumers + kGatherWarps) {
    if (serves_gate_up(kShape) && p.sources) return load_gathered<Mainloop>(p, threadIdx.x - kShape.threads());
    if (warp == kConsumers) return load_x<Mainloop>(p);
    if (Mainloop::kBlockScaled) load_scales<Mainloop>(p);
  } else if (warp == kConsumers + kGatherWarps) {
    load_weights<Mainloop>(p);
    if (p.starts_early) pdl::wait();
    pdl::release();
  } else {
    schedule_tiles<Mainloop>(p);
  }
}

/// Blocks of a pair wait for each other, which pays where most experts have several tiles.
bool takes_pairs(const GroupedGemm& gemm, const TileShape& shape, const DeviceInfo& device) {
  const int64_t rows = gemm.args.out.shape[0], experts = gemm.args.weight.shape[0];
  return may_pair(shape) && (device.features & feature::clusters) && device.sms > 1 &&
         rows >= 2 * shape.most_tokens() * experts;
}

GroupedParams::GroupedParams(const GroupedGemm& gemm, const TileShape& shape, int work_bytes, const DeviceInfo& device)
    : scales(gemm.args.weight_scales, gemm.args.spec),
      bias_pitch(row_pitch(gemm.args.bias)),
      list(gemm.tiles),
      paired(takes_pairs(gemm, shape, device)),
      // The scheduler loads any scales of whole rows of x.
      starts_early(!gemm.args.spec.gated && (!gemm.args.x_scales || info_of(gemm.args.spec).block_scales)),
      row_tiles(ceil_div(gemm.args.spec.n, shape.rows())),
      k_blocks(static_cast<int>(k_blocks_of(gemm.args.spec))),
      sources(gemm.sources),
      x(data_of<const char>(gemm.args.x)),
      x_pitch(static_cast<int>(row_pitch(gemm.args.x))),
      x_bytes(static_cast<int>(row_bytes(gemm.args.x))),
      x_box_rows(gemm.args.out.shape[0] <= kFewRows * gemm.args.weight.shape[0] ? kFewRows : box_rows(shape)),
      x_scales(gemm.args.x_scales),
      epilogue(gemm.args, gemm.gate),
      out_bytes(static_cast<int>(row_pitch(gemm.args.out))),
      pair_bytes(static_cast<int>(size_of(gemm.args.out.dtype)) * (epilogue.activates() ? 1 : 2)),
      dtype(gemm.dtype),
      out_scales(gemm.out_scales),
      layout{gemm.tile_tokens, shape.depth() * gemm.tile_tokens * kRowBytes},
      work_pipeline{kWorkStages, work_bytes,
                    kWorkStages * work_bytes + kVectorBytes} {  // With room for `claim_address`.
  const LinearArgs& args = gemm.args;
  const int stages_of_tile = ceil_div(k_blocks, shape.depth());
  claimed = stages_of_tile >= 2 * kClaimStages ? gemm.claimed : nullptr;
  claim_k_block = claimed ? (stages_of_tile - kClaimStages) * shape.depth() : -1;
  weights = describe_weights(select(args.weight, 0, 0), args.spec, shape.rows() / (1 + paired), shape.depth(),
                             {args.weight.shape[0], row_pitch(args.weight)});
  x_tma = sources ? weights : describe_rows(args.x, x_box_rows);
  // A box is wider than what it is stored to, so the padding of staged rows is dropped.
  const int staged_bytes = staged_pairs(shape) * pair_bytes;
  out_tma = TmaDescriptor(
      args.out.data, std::min(staged_bytes, out_bytes),
      {{std::max(out_bytes / staged_bytes, 1), staged_bytes}, {args.out.shape[0], out_bytes, kStoredRows}, {}},
      /*swizzle=*/false, staging_pitch(shape, pair_bytes));

  const int scale_bytes = info_of(args.spec).block_scales ? kRowScaleBytes + 4 * layout.tokens + kVectorBytes : 0;
  const int staging = shape.rows() / 2 / staged_pairs(shape) * layout.tokens * staging_pitch(shape, pair_bytes);
  const int others = staging + round_up(work_pipeline.shared_memory(), 16) + PipelineLayout::kBarrierBytes;
  pipeline.stage_bytes =
      round_up(layout.weights_offset + shape.weight_bytes() + scale_bytes, PipelineLayout::kAlignment);
  // A pair has one place for its claims, so a lap of its pipeline must end before the next one: see `claim`.
  pipeline.stages = std::min((static_cast<int>(device.shared_memory) - others) / pipeline.stage_bytes,
                             paired ? kClaimStages : PipelineLayout::kMaxStages);
  staging_offset = pipeline.stages * pipeline.stage_bytes;
  work_offset = staging_offset + staging;
  pipeline.barriers_offset = work_offset + round_up(work_pipeline.shared_memory(), 16);
  shared_memory = pipeline.shared_memory();
}

}  // namespace

TileRule sm90a_tile_rule(const WeightSpec& spec, int64_t likely_tokens, const DeviceInfo& device) {
  const TileShape shape = GroupedShapes::at(info_of(spec), GroupedShapes::index_for(spec, INT_MAX));
  const int box = box_rows(shape), most = device.shared_memory < 200 * kKiB ? box : shape.most_tokens();
  return {shape.swapped() ? kWidthStep : kWgmmaM,
          static_cast<int>(clamp<int64_t>(round_up(likely_tokens, box), box, most))};
}

void sm90a_grouped_gemm(Context& context, const GroupedGemm& gemm) {
  auto run = [&]<class Mainloop>() {
    const int work_bytes = sizeof(WorkTileOf<Mainloop>) - (gemm.args.bias ? 0 : sizeof(WorkTileOf<Mainloop>::biases));
    const GroupedParams p(gemm, Mainloop::kShape, work_bytes, context.info());
    const int64_t items = gemm.tiles.most * p.row_tiles.value();
    if (items > INT_MAX / 2) fail(Error::Kind::unsupported, "moe: there may be ", items, " tiles, over 2^30");
    const int cluster = 1 + p.paired;
    const Grid grid{.blocks = cluster * std::min(ceil_div(items, cluster), context.info().sms / cluster),
                    .threads = Mainloop::kShape.threads() + wgmma::kThreads,
                    .shared_memory = p.shared_memory,
                    .cluster = cluster};
    launch<grouped_kernel<Mainloop>>(context, grid, p);
  };
  const int index = GroupedShapes::index_for(gemm.args.spec, gemm.tile_tokens);
  with_format(gemm.args.spec, [&]<class Format>() {
    constexpr int kShapes = Format::kInfo.small_tiles() || Format::kInfo.promotes() ? 2 : 1;
    if constexpr (Format::kInfo.mainloop != MainloopKind::none)
      with_mainloop<Format, GroupedShapes, kShapes>(gemm.args.x.dtype, index, run);
  });
}

}  // namespace wootz
