#include <utility>

#include "collective/all_reduce.h"
#include "core/table.h"
#include "epilogue/lamport.h"
#include "epilogue/quantizer.h"
#include "wootz/norm.h"

namespace wootz {
namespace {

/// Offsets within a buffer then fit 32 bits.
constexpr int64_t kMostMessageBytes = int64_t{1} << 28;
constexpr int64_t kMostTimeoutMs = int64_t{24} * 3600 * 1000;

const Table<AllReduceArgs> kKernels("all_reduce",
                                    {{"cuda_multicast_all_reduce", feature::cuda | feature::clusters,
                                      WOOTZ_IF_CUDA(cuda_multicast_all_reduce),
                                      [](const AllReduceArgs& args) { return args.peers.multicast != nullptr; },
                                      "peers with NVLink multicast", kUnproven},
                                     {"cuda_all_reduce", feature::cuda, WOOTZ_IF_CUDA(cuda_all_reduce)},
                                     {"cpu_all_reduce", feature::cpu, cpu_all_reduce}});

void check_peers(const Check& check, const Peers& peers, const Tensor& x) {
  check.that(peers.ranks >= 1 && peers.ranks <= kMaxRanks, "ranks is ", peers.ranks, ", expected 1 to ", kMaxRanks);
  check.that(peers.rank >= 0 && peers.rank < peers.ranks, "rank is ", peers.rank, ", expected 0 to ", peers.ranks - 1);
  check.that(peers.timeout_ms > 0 && peers.timeout_ms <= kMostTimeoutMs, "timeout_ms is ", peers.timeout_ms,
             ", expected over 0 and at most a day");
  auto aligned = [](const void* address) {
    return reinterpret_cast<uintptr_t>(address) % LamportBuffer::kLineBytes == 0;
  };
  for (int i = 0; i < peers.ranks; ++i) {
    check.that(peers.buffers[i] && aligned(peers.buffers[i]), "the buffer of rank ", i, " has address ",
               peers.buffers[i], ", expected a multiple of 128");
  }
  check.that(aligned(peers.multicast), "multicast is ", peers.multicast, ", expected a multiple of 128");
  const int64_t row = round_up(row_bytes(x), LamportBuffer::kLineBytes * peers.ranks);
  check.that(row == 0 || x.shape[0] <= kMostMessageBytes / row, "x has ", x.shape[0], " rows of ", row,
             " bytes when padded, expected at most 2^28 in all");
  const int64_t needed = peer_buffer_size(x.shape[0] * row), most = peer_buffer_size(kMostMessageBytes);
  check.that(peers.bytes >= needed && peers.bytes <= most, "a buffer has ", peers.bytes, " bytes, expected ", needed,
             " to ", most);
}

void check_reduce(const Check& check, const AllReduceArgs& args) {
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  const int64_t tokens = args.x.shape[0], width = args.x.shape[1];
  const bool quantizes = args.quantizer.format != Quantization::none;
  check.optional("residual", args.residual, args.x.dtype, {tokens, width});
  check.tensor("sum", args.sum, args.x.dtype, {tokens, width});
  check.that(bool(args.out) == (args.normalize || quantizes), "out is ", args.out ? "given" : "absent",
             ", expected it just with a norm or a quantiser");
  if (args.out) check_output(check, args.out, args.quantizer, tokens, width, args.x.dtype);
  check.that(args.normalize || !args.weight, "weight is given, expected it only with a norm");
  check.optional("weight", args.weight, args.x.dtype, {width});
  check.writes("sum", {"x", "residual", "out"}), check.writes("out", {"x", "sum"}), check.writes("scales");
  check.norm(args.eps, args.offset, bool(args.weight));
  check_peers(check, args.peers, args.x);
  check_health(args.peers);
}

/// The kernel's norm has another order of summation than `rms_norm`, which messages of other sizes may get.
bool fuses(const Context& context, const AllReduceArgs& args) {
  const int64_t width = args.sum.shape[1];
  return context.device().is_cuda() && !context.info().batch_invariant && size_of(args.sum.dtype) == 2 &&
         width % 8 == 0 && width <= kMostFusedColumns &&
         rows_aligned(16, args.sum, args.x, args.residual, args.weight) &&
         rows_aligned(8 * size_of(args.out.dtype), args.out);
}

}  // namespace

int64_t peer_buffer_size(int64_t message_bytes) {
  Check("peer_buffer_size", Device::cpu())
      .that(message_bytes >= 0 && message_bytes <= kMostMessageBytes, "message_bytes is ", message_bytes,
            ", expected 0 to 2^28");
  // Each of a buffer's halves holds all ranks' parts of one rank's share, and all the shares' sums.
  return LamportBuffer::kHeaderBytes + 4 * round_up(message_bytes, LamportBuffer::kLineBytes);
}

void check_health(const Peers& peers, bool failed) {
  if (failed || (peers.failed && __atomic_load_n(peers.failed, __ATOMIC_RELAXED))) {
    fail(Error::Kind::peers, "all_reduce: a rank died, made other calls or was over ", peers.timeout_ms,
         " ms late, and the sums since then are NaN");
  }
}

std::optional<AllReduceArgs> checked_reduce(const Check& check, const AllReduceArgs* given, const Tensor& out) {
  if (!given) return std::nullopt;
  AllReduceArgs args = *given;
  args.x = out;
  check_reduce(check.afresh(), args);
  return args;
}

bool takes_peer_stores(const AllReduceArgs& args) {
  return args.x.device.is_cuda() && size_of(args.x.dtype) == 2 && args.x.elements() &&
         row_bytes(args.x) % LamportBuffer::kLineBytes == 0;
}

void finish_reduce(Context& context, AllReduceArgs args, bool sent) {
  if (sent) args.x = {};
  if (args.out && args.sum.elements() && fuses(context, args)) return kKernels.run(context, args);
  const Tensor out = std::exchange(args.out, {});
  if (args.sum.elements()) kKernels.run(context, args);
  if (args.normalize) {
    rms_norm(context, {.out = out,
                       .x = args.sum,
                       .weight = args.weight,
                       .eps = args.eps,
                       .quantizer = args.quantizer,
                       .offset = args.offset});
  } else if (out) {
    quantize(context, {.out = out, .x = args.sum, .quantizer = args.quantizer});
  }
}

void all_reduce(Context& context, const AllReduceArgs& args) {
  check_reduce(Check("all_reduce", context.device()), args);
  finish_reduce(context, args, /*sent=*/false);
}

}  // namespace wootz
