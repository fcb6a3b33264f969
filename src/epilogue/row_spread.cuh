// The launch of a kernel whose results each depend on a few inputs. It is bound by memory, or for few tokens by the
// launch, so a thread takes one vector and even one row spreads over SMs. Only a scale for a whole token makes a block
// take all of its row, twice over.
#pragma once

#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "epilogue/row_writer.cuh"

namespace wootz {

class RowSpread {
 public:
  Recipe recipe;

  static constexpr int most_threads(Writes writes) { return writes == Writes::anything ? kRowThreads : kThreads; }

  /// For vectors of `count` values.
  RowSpread(const Recipe& recipe, int count) : recipe(recipe) {
    const bool whole_rows = recipe.format == Quantization::fp8_token;
    const int64_t vectors = std::max<int64_t>(ceil_div(recipe.width, count), 1);
    threads_ = whole_rows ? static_cast<int>(std::min<int64_t>(round_up(vectors, kWarp), kRowThreads)) : kThreads;
    row_blocks_ = Divisor(whole_rows ? 1 : ceil_div(vectors, threads_));
  }

  Grid grid() const { return {.blocks = recipe.scale_rows * row_blocks_.value(), .threads = threads_}; }

  WOOTZ_DEVICE int64_t token() const { return blockIdx.x / row_blocks_; }

  /// The PDL wait and all that follows it. Whole warps call `compute(column)`, for the vector that begins there.
  template <class Values, Writes kWrites, class Compute>
  WOOTZ_DEVICE void write(Compute compute) const {
    const int64_t token = this->token(), step = blockDim.x * Values::kCount;
    const int64_t first = blockIdx.x % row_blocks_ * step, own = threadIdx.x * Values::kCount;
    pdl::release_and_wait();
    if (kWrites == Writes::anything && token >= recipe.tokens)
      return first == 0 ? write_padding(recipe, token) : void();

    RowWriter<Values, kWrites> writer(recipe, token);
    if (kWrites != Writes::anything) return writer.write(compute(first + own), first + own);
    const int64_t end = writer.measures() ? recipe.width : first + 1;
    Values values;
#pragma unroll 1
    for (int pass = writer.measures() ? 0 : 1; pass < 2; ++pass) {
      const bool kept = pass == 1 && writer.measures() && end <= step;
#pragma unroll 1
      for (int64_t column = first; column < end; column += step) {
        if (!kept) values = compute(column + own);
        pass == 0 ? writer.measure(values) : writer.write(values, column + own);
      }
      if (pass == 0) writer.settle();
    }
  }

 private:
  static constexpr int kThreads = 256, kRowThreads = 1024;

  int threads_;
  Divisor row_blocks_;
};

}  // namespace wootz
