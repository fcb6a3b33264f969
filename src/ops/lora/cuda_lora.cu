// LoRA in two launches, with no sort: one shrinks x to the ranks, and one expands that onto y.
//
// A block has a tile of 16 tokens, and multiplies once for each adapter among them. For few tokens it is all latency,
// so operands go straight from global memory to `mma.sync`. A lane takes 8 neighbouring values of both, which permutes
// K alike in the two. Ids cannot be read before the PDL wait, so until then a block guesses its adapter and has
// that brought to L2. The guess is right if there are few adapters and all are in use.

#include <algorithm>
#include <array>

#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/pdl.cuh"
#include "ops/lora/kernels.h"

namespace wootz {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kTileTokens = 16, kTileRanks = 16;
constexpr int kVectorValues = 8, kStepValues = 4 * kVectorValues;
constexpr int kMostSlices = 4;  ///< Of one launch.

struct Slice {
  View<const uint16_t, 3> a{Tensor{}}, b{Tensor{}};
  int64_t width, first_column;
  int rank, first_rank;
  int first_unit;  ///< A unit is a block's work for one tile of tokens.
};

struct Params {
  View<uint16_t> y;
  View<const uint16_t> x;
  Indices ids;
  float* shrunk;  ///< [stored splits, tokens, ranks].
  int64_t tokens, k, adapters;
  int ranks, splits, stored_splits;
  int units, ways;  ///< So many blocks have the same unit, and take turns at its adapters.
  int unit_columns;
  int slice_count;
  Slice slices[kMostSlices];
};

/// A block's place in the work.
class Unit {
 public:
  WOOTZ_DEVICE explicit Unit(const Params& p)
      : first_token(int64_t{blockIdx.x / p.units / p.ways} * kTileTokens),
        slice(slice_of(p, blockIdx.x % p.units)),
        index(blockIdx.x % p.units - slice.first_unit),
        way(blockIdx.x / p.units % p.ways),
        p(p) {}

  /// Calls `body(adapter, members)`, where `members` has a bit for each token of the tile that uses it.
  template <class Body>
  WOOTZ_DEVICE void for_own_adapters(Body body) const {
    const int64_t token = first_token + lane_index();
    const int64_t id = lane_index() < kTileTokens && token < p.tokens ? p.ids[token] : -1;
    uint32_t left = __ballot_sync(~0U, id >= 0 && id < p.adapters);
#pragma unroll 1
    for (int turn = way; left; turn = (turn ? turn : p.ways) - 1) {
      const int64_t adapter = __shfl_sync(~0U, id, __ffs(left) - 1);
      const uint32_t members = __ballot_sync(~0U, id == adapter);
      left &= ~members;
      if (turn == 0) body(adapter, members);
    }
  }

  WOOTZ_DEVICE float* shrunk(int split, int row) const {
    return p.shrunk + (split * p.tokens + first_token + row) * p.ranks + slice.first_rank;
  }

  const int64_t first_token;
  const Slice& slice;
  const int index;  ///< Among the slice's.
  const int way;    ///< Less than the number of adapters.

 private:
  WOOTZ_DEVICE static const Slice& slice_of(const Params& p, int unit) {
    int found = 0;
    for (int i = 1; i < kMostSlices; ++i) found += i < p.slice_count && unit >= p.slices[i].first_unit;
    return p.slices[found];
  }

  const Params& p;
};

/// From value `at` of a row of `width`, with zeros past its end. A row that is not wanted has a width of 0.
template <bool kAligned>
WOOTZ_DEVICE uint4 load_eight(const uint16_t* row, int64_t at, int64_t width) {
  if constexpr (kAligned) return load_vector_if(at < width, row + at, 0);
  return load_vector(reinterpret_cast<const char*>(row), 2 * at, 2 * width, false);
}

/// Tokens g and g + 8, times a row g of the adapter.
template <class T>
WOOTZ_DEVICE void multiply(float (&acc)[4], const uint4 (&tokens)[2], uint4 row) {
  mma<T>(acc, {tokens[0].x, tokens[1].x, tokens[0].y, tokens[1].y}, row.x, row.y);
  mma<T>(acc, {tokens[0].z, tokens[1].z, tokens[0].w, tokens[1].w}, row.z, row.w);
}

/// A unit has a tile of ranks, and one stored split of K. Warps split K, and then a thread adds up one token's one
/// rank.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads) shrink_kernel(const __grid_constant__ Params p) {
  constexpr int kSteps = kLoraSplitColumns / kWarps / kStepValues;
  static_assert(kThreads == kTileTokens * kTileRanks);
  __shared__ __align__(8) float of_warp[kWarps][kTileTokens][kTileRanks];
  const Unit unit(p);
  const int warp = warp_index(), g = lane_index() / 4, t = lane_index() % 4;
  const int first_rank = unit.index / p.stored_splits * kTileRanks, stored = unit.index % p.stored_splits;
  const int own_row = threadIdx.x / kTileRanks, own_rank = threadIdx.x % kTileRanks;
  pdl::release();
  const int64_t own_line = int64_t{stored} * kLoraSplitColumns + own_rank * (kLoraSplitColumns / kTileRanks);
  if (first_rank + own_row < unit.slice.rank && own_line < p.k)
    prefetch_line(unit.slice.a.row(unit.way, first_rank + own_row) + own_line);
  pdl::wait();

  unit.for_own_adapters([&](int64_t adapter, uint32_t members) {
    float total = 0;
#pragma unroll 1
    for (int split = stored; split < p.splits; split += p.stored_splits) {
      uint4 x[kSteps][2], a[kSteps][2];
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int step = i / 2, row = g + i % 2 * 8, rank = first_rank + row;
        const int64_t at =
            int64_t{split} * kLoraSplitColumns + (warp * kSteps + step) * kStepValues + t * kVectorValues;
        x[step][i % 2] = load_eight<kAligned>(p.x.row(unit.first_token + row), at, members >> row & 1 ? p.k : 0);
        a[step][i % 2] = load_eight<kAligned>(unit.slice.a.row(adapter, rank), at, rank < unit.slice.rank ? p.k : 0);
      }
      float acc[2][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) multiply<T>(acc[i % 2], x[i / 2], a[i / 2][i % 2]);

      __syncthreads();
#pragma unroll
      for (int i = 0; i < 8; ++i) of_warp[warp][g + i / 2 % 2 * 8][i / 4 * 8 + 2 * t + i % 2] = acc[i / 4][i % 4];
      __syncthreads();
      float sum = 0;
      for (int other = 0; other < kWarps; ++other) sum += of_warp[other][own_row][own_rank];
      total += sum;
    }
    const bool real = (members >> own_row & 1) && first_rank + own_rank < unit.slice.rank;
    store_if(real, unit.shrunk(stored, own_row) + first_rank + own_rank, total);
  });
}

/// Loading the splits in batches pays memory's latency once.
WOOTZ_DEVICE float add_splits(const Params& p, const Unit& unit, int row, int rank) {
  constexpr int kBatch = 8;
  float total = 0;
#pragma unroll 1
  for (int first = 0; first < p.stored_splits; first += kBatch) {
    float splits[kBatch];
    for (int i = 0; i < kBatch; ++i) splits[i] = first + i < p.stored_splits ? unit.shrunk(first + i, row)[rank] : 0;
    for (const float split : splits) total += split;
  }
  return total;
}

template <bool kAligned>
WOOTZ_DEVICE void store_eight(uint16_t* row, int64_t at, int64_t width, uint4 vector) {
  if constexpr (kAligned) return store_if(at < width, reinterpret_cast<float4*>(row + at), bit_cast<float4>(vector));
  const auto values = bit_cast<std::array<uint16_t, kVectorValues>>(vector);
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) store_if(at + i < width, row + at + i, values[i]);
}

/// A unit has some columns, of which a warp takes 32 at a time. They are dealt to its four `mma` so that a lane ends up
/// with 8 neighbours.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads) expand_kernel(const __grid_constant__ Params p) {
  __shared__ __align__(16) T shrunk[kTileTokens][kMaxLoraRank + kStepValues];  // Padded against bank conflicts.
  const Unit unit(p);
  const Slice& slice = unit.slice;
  const int g = lane_index() / 4, t = lane_index() % 4, depth = round_up(slice.rank, kStepValues);
  const int64_t first = int64_t{unit.index} * p.unit_columns, end = min(first + p.unit_columns, slice.width);
  auto prefetch = [&](int64_t adapter) {
    if (first + threadIdx.x < end) prefetch_line(slice.b.row(adapter, first + threadIdx.x));
  };
  pdl::release();
  prefetch(unit.way);
  pdl::wait();

  unit.for_own_adapters([&](int64_t adapter, uint32_t members) {
    prefetch(adapter);
    __syncthreads();
    const int own_row = threadIdx.x / kTileRanks;
#pragma unroll 1
    for (int rank = threadIdx.x % kTileRanks; rank < depth; rank += kTileRanks)
      shrunk[own_row][rank] = T((members >> own_row & 1) && rank < slice.rank ? add_splits(p, unit, own_row, rank) : 0);
    __syncthreads();

#pragma unroll 1
    for (int64_t column = first + threadIdx.x - lane_index(); column < end; column += kThreads) {
      auto y_row = [&](int half) { return p.y.row(unit.first_token + g + 8 * half) + slice.first_column; };
      auto y_width = [&](int half) { return members >> (g + 8 * half) & 1 ? end : 0; };
      const int64_t own = column + t * kVectorValues;
      uint4 y[2];
      for (int half = 0; half < 2; ++half) y[half] = load_eight<kAligned>(y_row(half), own, y_width(half));

      float acc[4][4] = {};
#pragma unroll 1
      for (int at = t * kVectorValues; at < depth; at += kStepValues) {
        uint4 b[4], tokens[2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int64_t row = column + g / 2 * kVectorValues + 2 * i + g % 2;
          b[i] = load_eight<kAligned>(slice.b.row(adapter, row), at, row < end ? slice.rank : 0);
        }
        for (int half = 0; half < 2; ++half) tokens[half] = *reinterpret_cast<const uint4*>(&shrunk[g + 8 * half][at]);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) multiply<T>(acc[i], tokens, b[i]);
      }

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto before = bit_cast<std::array<T, kVectorValues>>(y[half]);
        const uint4 after = make_vector<T>([&](int i) { return float(before[i]) + acc[i / 2][2 * half + i % 2]; });
        store_eight<kAligned>(y_row(half), own, y_width(half), after);
      }
    }
  });
}

/// Numbers the units, of which a slice has `units_of(slice)`.
template <auto kKernel, class Units>
void launch_units(Context& context, Params p, Units units_of) {
  p.units = 0;
  for (Slice& slice : std::span(p.slices, p.slice_count)) {
    slice.first_unit = p.units;
    p.units += static_cast<int>(units_of(slice));
  }
  const int64_t blocks = ceil_div(p.tokens, kTileTokens) * p.units, room = 4 * context.info().sms;
  p.ways =
      static_cast<int>(std::max<int64_t>(std::min({room / blocks, p.adapters, p.tokens, int64_t{kTileTokens}}), 1));
  launch<kKernel>(context, {blocks * p.ways, kThreads}, p);
}

/// Collects slices, and launches them together.
class Batch {
 public:
  explicit Batch(const LoraArgs& args)
      : dtype_(args.x.dtype),
        p{.y = args.y,
          .x = args.x,
          .ids = args.ids,
          .shrunk = data_of<float>(args.workspace),
          .tokens = args.x.shape[0],
          .k = args.x.shape[1],
          .adapters = args.slices[0].a.shape[0],
          .splits = static_cast<int>(lora_splits(args))},
        shrinks_aligned_(rows_aligned(kVectorBytes, args.x) && p.k % kVectorValues == 0),
        expands_aligned_(rows_aligned(kVectorBytes, args.y)) {
    p.stored_splits = p.tokens <= kLoraSplitTokens ? p.splits : 1;
  }

  int size() const { return p.slice_count; }

  void add(const LoraSlice& slice, int64_t first_column) {
    const int rank = static_cast<int>(rank_of(slice));
    p.slices[p.slice_count++] = {slice.a, slice.b, width_of(slice), first_column, rank, p.ranks};
    p.ranks += rank, columns_ += width_of(slice);
    shrinks_aligned_ &= rows_aligned(kVectorBytes, slice.a);
    expands_aligned_ &=
        rows_aligned(kVectorBytes, slice.b) && (rank | width_of(slice) | first_column) % kVectorValues == 0;
  }

  void run(Context& context) {
    // Every unit adds up the splits anew, so there are no more than occupy the card.
    const int64_t steps = ceil_div(p.tokens, kTileTokens) * ceil_div(columns_, kThreads);
    p.unit_columns = kThreads * static_cast<int>(clamp<int64_t>(steps / (8 * context.info().sms), 1, 16));
    auto shrinking = [&](const Slice& slice) { return ceil_div(slice.rank, kTileRanks) * p.stored_splits; };
    auto expanding = [&](const Slice& slice) { return ceil_div(slice.width, p.unit_columns); };
    with_16bit_type(dtype_, [&]<class T>() {
      shrinks_aligned_ ? launch_units<shrink_kernel<T, true>>(context, p, shrinking)
                       : launch_units<shrink_kernel<T, false>>(context, p, shrinking);
      expands_aligned_ ? launch_units<expand_kernel<T, true>>(context, p, expanding)
                       : launch_units<expand_kernel<T, false>>(context, p, expanding);
    });
  }

 private:
  DType dtype_;
  Params p;
  bool shrinks_aligned_, expands_aligned_;
  int64_t columns_ = 0;
};

}  // namespace

void cuda_lora(Context& context, const LoraArgs& args) {
  int64_t column = 0;
  for (int64_t next = 0; next < args.slice_count;) {
    Batch batch(args);
    for (; next < args.slice_count && batch.size() < kMostSlices; column += width_of(args.slices[next++])) {
      if (args.slices[next].b.elements()) batch.add(args.slices[next], column);
    }
    if (batch.size()) batch.run(context);
  }
}

}  // namespace wootz
