// The chunked kernel's products on `wgmma`, as cuda_chunked.cu describes them. Here they end only with `wait`.

#include "device/tma.cuh"
#include "device/wgmma.cuh"
#include "ops/delta/chunked.cuh"
#include "ops/delta/kernels.h"

namespace wootz::delta {
namespace {

struct WarpgroupCores {
  static constexpr int kLoaders = 1, kTeams = 3;  ///< The teams that load, and those that multiply.

  WOOTZ_DEVICE static void begin_loader() { wgmma::shrink_to<32>(); }
  WOOTZ_DEVICE static void begin_producer() { wgmma::shrink_to<96>(); }
  WOOTZ_DEVICE static void begin_consumer() { wgmma::grow_to<192>(); }
  WOOTZ_DEVICE static void publish() { publish_shared(); }

  /// Until only the last kPending products are under way.
  template <int kPending, class... Accumulators>
  WOOTZ_DEVICE static void wait(Accumulators&... ended) {
    wgmma::wait<kPending>(), (wgmma::hold(ended), ...);
  }

  template <class T, class Left>
  WOOTZ_DEVICE static void multiply_by_rows(ByToken& with_k, ByToken& with_q, Left left, KeyTile right) {
    Square squares[kMaxDim / 16];
#pragma unroll
    for (int j = 0; j < kMaxDim / 16; ++j) squares[j] = left(j);
    hold(squares);
    const wgmma::Operand keys(right.address);
    auto multiply = [&](ByToken& acc, int first_row) {
      issue<T, /*kAdd=*/false, /*kByColumns=*/false, kMaxDim / 16>(
          acc, [&](int j) { return bit_cast<uint4>(squares[j]); },
          [&](int j) { return keys + (first_row * kLineBytes + KeyTile::depth(j)); });
    };
    multiply(with_k, 0), multiply(with_q, kChunk);
  }

  template <class T>
  WOOTZ_DEVICE static void multiply_keys(float (&acc)[kChunk], KeyTile keys, int /*warp*/) {
    auto operand = [first = wgmma::Operand(keys.address)](int j) { return first + KeyTile::depth(j); };
    issue<T, /*kAdd=*/false, /*kByColumns=*/false, kMaxDim / 16>(acc, operand, operand);
  }

  template <class T, bool kAdd, int kCount, class Tile>
  WOOTZ_DEVICE static void multiply_by_columns(float (&acc)[kCount], Square (&left)[kSquares], Tile right) {
    const wgmma::Operand rows(right.address, Tile::kPanelBytes);
    hold(left);
    if constexpr (kAdd) wgmma::hold(acc);
    issue<T, kAdd, /*kByColumns=*/true, kSquares>(
        acc, [&](int j) { return bit_cast<uint4>(left[j]); }, [&](int j) { return rows + 16 * j * kLineBytes; });
  }

 private:
  template <int kCount>
  WOOTZ_DEVICE static void hold(Square (&squares)[kCount]) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) pin(squares[i / 4][i % 4]);
  }

  template <class T, bool kAdd, bool kByColumns, int kSteps, int kCount, class Left, class Right>
  WOOTZ_DEVICE static void issue(float (&acc)[kCount], Left left, Right right) {
    wgmma::begin();
    wgmma::multiply<T, kAdd, kByColumns>(acc, left(0), right(0));
#pragma unroll
    for (int j = 1; j < kSteps; ++j) wgmma::multiply<T, true, kByColumns>(acc, left(j), right(j));
    wgmma::commit();
  }
};

}  // namespace

void sm90a_chunked(Context& context, const DeltaRuleArgs& args) { launch_chunked<WarpgroupCores>(context, args); }

}  // namespace wootz::delta
