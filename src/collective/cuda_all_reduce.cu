// For few tokens the bound is one trip over the link, and for many its bandwidth.
//
// A CTA group of blocks has a token's row, and a thread has a vector of it in each turn. CTA groups are as large as the
// card has room for, so that no SM has much to push or poll. A thread sends all its vectors before it waits for any,
// and waits only for the same thread of the other ranks. The sum then goes through the norm and the quantiser in
// registers. Blocks need next to no shared memory and release the next kernel at once, so that it loads its weights
// meanwhile.

#include "collective/all_reduce.h"
#include "collective/exchange.h"
#include "device/cluster.cuh"
#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "device/reduce.cuh"
#include "device/tma.cuh"
#include "epilogue/norm.h"
#include "epilogue/row_writer.cuh"

namespace wootz {

// Reductions over a row that the blocks of a cluster share, or that one block has.
//
// Each warp gives a value for each of its turns, and every block gets them all. They lie in the order of their columns,
// so the result does not depend on how many blocks there are. No memory fence is used, as it would wait for the stores
// to other GPUs.

class ClusterReducer {
 public:
  /// Reductions alternate between two arrays, since a block is never more than one ahead of another.
  static int64_t shared_memory(int64_t values) { return 2 * (Barrier::kBytes + values * sizeof(float)); }

  /// By all threads.
  WOOTZ_DEVICE ClusterReducer(int blocks, int values) : blocks_(blocks), values_(values) {
    if constexpr (kHasClusters) {
      if (blocks == 1) return;
      if (threadIdx.x < 2) barrier(threadIdx.x).init(1), publish_barriers();
      __syncthreads();
      cluster::arrive(), cluster::wait();
    }
  }

  /// By whole warps.
  template <class Combine>
  WOOTZ_DEVICE void give(int index, float value, Combine combine) const {
    value = warp_reduce(value, combine);
    if (blocks_ == 1) {
      if (lane_index() == 0) shared<float>(place(index)) = value;
    } else if constexpr (kHasClusters) {
      if (const int to = lane_index(); to < blocks_)
        cluster::send(cluster::remote(place(index), to), value, cluster::remote(barrier(done_ % 2).address, to));
    }
  }

  /// By all threads, once they have given all. Zero must change nothing.
  template <class Combine>
  WOOTZ_DEVICE float result(Combine combine) {
    if (blocks_ == 1) {
      __syncthreads();
    } else if constexpr (kHasClusters) {
      if (threadIdx.x == 0) barrier(done_ % 2).arrive_expecting(values_ * sizeof(float));
      barrier(done_ % 2).wait(done_ / 2 % 2);
    }
    float value = 0;
#pragma unroll 1
    for (int index = lane_index(); index < values_; index += kWarp) value = combine(value, shared<float>(place(index)));
    ++done_;
    return warp_reduce(value, combine);
  }

 private:
  WOOTZ_DEVICE static Barrier barrier(unsigned side) { return {dynamic_shared_memory() + side * Barrier::kBytes}; }

  WOOTZ_DEVICE SharedAddress place(int index) const {
    return dynamic_shared_memory() + 2 * Barrier::kBytes + (done_ % 2 * values_ + index) * sizeof(float);
  }

  const int blocks_, values_;
  unsigned done_ = 0;
};

namespace {

constexpr int kMaxThreads = 448, kLeastThreads = 64, kBlocksPerSm = 2, kMaxCluster = 8;

struct Shape {
  int cta_groups, group_ctas, threads, turns;

  /// A CTA group that is `fused` must be a cluster.
  Shape(int64_t tokens, int64_t vectors, const DeviceInfo& device, bool fused) {
    cta_groups = std::min(tokens, device.sms);
    group_ctas = std::min(kBlocksPerSm * device.sms / cta_groups, ceil_div(vectors, kLeastThreads));
    if (fused) {
      // Clusters pack badly, so beyond what one turn needs they keep to half the SMs.
      const int roomy = std::max(device.sms / 2 / cta_groups, ceil_div(vectors, kMaxThreads));
      const int most = device.features & feature::clusters ? kMaxCluster : 1;
      group_ctas = std::bit_floor<unsigned>(std::min(group_ctas, std::min(roomy, most)));
    }
    turns = ceil_div(vectors, group_ctas * kMaxThreads);
    threads = round_up(ceil_div(vectors, group_ctas * turns), kWarp);
  }

  WOOTZ_INLINE int warp_turns() const { return turns * group_ctas * threads / kWarp; }
};

template <class T>
struct Params {
  ExchangeParams exchange;
  Shape shape;
  Divisor group_ctas;
  View<T> sum;
  View<const T> x, residual;
  int tokens, width;
};

template <class T>
struct FinishParams {
  Recipe recipe;
  const T* weight;
  bool normalizes;
  float inverse_width, eps, offset;
};

template <class Values, class T = typename Values::Value>
class Reducer {
 public:
  const int first_token, first_column, step;

  /// Waits for the previous kernel.
  WOOTZ_DEVICE explicit Reducer(const Params<T>& params)
      : first_token(blockIdx.x / params.group_ctas),
        first_column((blockIdx.x % params.group_ctas * blockDim.x + threadIdx.x) * Values::kCount),
        step(params.group_ctas.value() * blockDim.x * Values::kCount),
        p(params),
        part((pdl::release_and_wait(), load(p.x, first_token, first_column))),
        exchange(p.exchange) {}

  /// Over the whole CTA group, including its places past the row's end.
  template <class Visit>
  WOOTZ_DEVICE void for_each_column(Visit visit) const {
#pragma unroll 1
    for (int turn = 0; turn < p.shape.turns; ++turn) visit(first_column + turn * step);
  }

  template <class Visit>
  WOOTZ_DEVICE void for_each_token(Visit visit) const {
#pragma unroll 1
    for (int token = first_token; token < p.tokens; token += p.shape.cta_groups) visit(token);
  }

  template <class Visit>
  WOOTZ_DEVICE void for_each_vector(Visit visit) const {
    for_each_token([&](int token) {
      for_each_column([&](int column) {
        if (column < p.width) visit(token, column);
      });
    });
  }

  WOOTZ_DEVICE void send() {
    if (p.x) {
      for_each_vector([&](int token, int column) {
        const Values own = part;
        const bool last = column + step >= p.width;
        part = load(p.x, last ? token + p.shape.cta_groups : token, last ? first_column : column + step);
        exchange.send(token, column * sizeof(T), bit_cast<remote::Packet>(own));
      });
    }
    if (p.exchange.peers.two_shot)
      for_each_vector([&](int token, int column) { exchange.reduce_share(token, column * sizeof(T)); });
  }

  /// Stores the sum, and gives it. Past the row's end it is zero.
  WOOTZ_DEVICE Values receive(int token, int column) {
    if (column >= p.width) return {};
    const Values residual = load(p.residual, token, column);
    auto total = bit_cast<Values>(exchange.receive(token, column * sizeof(T)));
    for (int i = 0; p.residual && i < Values::kCount; ++i) total[i] = T(float(total[i]) + float(residual[i]));
    total.store(p.sum.row(token), column, p.width);
    return total;
  }

  WOOTZ_DEVICE void end_round() const {
    exchange.report();
    __syncthreads();
    auto* count = reinterpret_cast<uint32_t*>(p.exchange.peers.buffers[p.exchange.peers.rank]);
    if (threadIdx.x == 0) atomicSub(count, blockIdx.x == 0 ? Round::kStep - (gridDim.x - 1) : 1);
  }

 private:
  WOOTZ_DEVICE Values load(const View<const T>& rows, int token, int column) const {
    return Values::load(rows.row(token), column, rows && token < p.tokens ? p.width : 0);
  }

  const Params<T>& p;
  Values part;  ///< The next to be sent.
  Exchange<T> exchange;
};

template <class Values, class T = typename Values::Value>
__global__ void __launch_bounds__(kMaxThreads, kBlocksPerSm) all_reduce_kernel(const __grid_constant__ Params<T> p) {
  warm_parameters(p);
  Reducer<Values> reducer(p);
  reducer.send();
  reducer.for_each_vector([&](int token, int column) { reducer.receive(token, column); });
  reducer.end_round();
}

/// A thread keeps its first vector of a row, and reads any others again.
template <class Values, Writes kWrites, class T = typename Values::Value>
__global__ void __launch_bounds__(kMaxThreads, kBlocksPerSm)
    fused_all_reduce_kernel(const __grid_constant__ Params<T> p, const __grid_constant__ FinishParams<T> f) {
  constexpr int kCount = Values::kCount;
  ClusterReducer cluster_reducer(p.shape.group_ctas, p.shape.warp_turns());
  warm_parameters(p), warm_parameters(f);
  Reducer<Values> reducer(p);
  reducer.send();
  auto weight_at = [&](int column) { return Values::load(f.weight, column, f.weight ? p.width : 0); };
  auto index_of = [](int column) { return column / (kWarp * kCount); };

  reducer.for_each_token([&](int token) {
    RowWriter<Values, kWrites> writer(f.recipe, token);
    const Values first_weight = weight_at(reducer.first_column);
    Values kept;
#pragma unroll 1
    for (int column = reducer.first_column + (p.shape.turns - 1) * reducer.step; column >= 0; column -= reducer.step) {
      Squares squares;
      squares.add<kCount>(kept = reducer.receive(token, column));
      if (f.normalizes) cluster_reducer.give(index_of(column), squares.sum(), Sum{});
    }
    const float scale = f.normalizes ? rsqrtf(cluster_reducer.result(Sum{}) * f.inverse_width + f.eps) : 1;
    auto finished = [&](int column) {
      Values values = kept, weight = first_weight;
      if (column != reducer.first_column)
        values = Values::load(p.sum.row(token), column, p.width), weight = weight_at(column);
      for (int i = 0; i < kCount; ++i)
        values[i] = T(float(values[i]) * scale * (f.weight ? float(weight[i]) + f.offset : 1));
      return values;
    };
    if (writer.measures()) {
      reducer.for_each_column(
          [&](int column) { cluster_reducer.give(index_of(column), writer.largest_of(finished(column)), Max{}); });
      writer.settle(cluster_reducer.result(Max{}));
    }
    reducer.for_each_column([&](int column) { writer.write(finished(column), column); });
  });
  if constexpr (kWrites == Writes::anything) {
    for (int64_t row = p.tokens + blockIdx.x; row < f.recipe.scale_rows; row += gridDim.x) write_padding(f.recipe, row);
  }
  reducer.end_round();
}

template <class T>
void run(Context& context, const AllReduceArgs& args, void* multicast) {
  constexpr int kCount = Exchange<T>::kCount;
  using Aligned = Vector<T, kCount, kVectorBytes>;
  const int tokens = args.sum.shape[0], width = args.sum.shape[1];
  const Shape shape(tokens, ceil_div(width, kCount), context.info(), bool(args.out));
  Params<T> p{ExchangeParams(args), shape, Divisor(shape.group_ctas), args.sum, args.x, args.residual, tokens, width};
  p.exchange.multicast = static_cast<char*>(multicast);
  Grid grid{.blocks = shape.cta_groups * shape.group_ctas, .threads = shape.threads};
  if constexpr (sizeof(T) == 2) {
    if (args.out) {
      const FinishParams<T> f{Recipe(args.out, args.quantizer, tokens, width),
                              data_of<const T>(args.weight),
                              args.normalize != 0,
                              1.0f / width,
                              static_cast<float>(args.eps),
                              static_cast<float>(args.offset)};
      grid.shared_memory = ClusterReducer::shared_memory(shape.warp_turns()), grid.cluster = shape.group_ctas;
      return with_writes(
          f.recipe, [&]<Writes kWrites>() { launch<fused_all_reduce_kernel<Aligned, kWrites>>(context, grid, p, f); });
    }
  }
  if (vectors_fit(kCount, kVectorBytes, width, args.sum, args.x, args.residual))
    return launch<all_reduce_kernel<Aligned>>(context, grid, p);
  launch<all_reduce_kernel<Vector<T, kCount, 0>>>(context, grid, p);
}

}  // namespace

void cuda_all_reduce(Context& context, const AllReduceArgs& args) {
  with_float_type(args.sum.dtype, [&]<class T>() { run<T>(context, args, nullptr); });
}

void cuda_multicast_all_reduce(Context& context, const AllReduceArgs& args) {
  with_float_type(args.sum.dtype, [&]<class T>() { run<T>(context, args, args.peers.multicast); });
}

}  // namespace wootz
