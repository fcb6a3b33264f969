#include "epilogue/lamport.h"

namespace wootz {
namespace {

/// What NVLink carries in the time of a hop.
constexpr int64_t kHopBytes = int64_t{768} * 1024;

/// One shot sends a message ranks - 1 times, and two send 2 * (ranks - 1) / ranks of it.
bool is_worth_two_shots(const Peers& peers, int64_t bytes) {
  if (peers.one_shot_bytes >= 0) return bytes > peers.one_shot_bytes;
  return bytes * (peers.ranks - 1) * (peers.ranks - 2) > kHopBytes * peers.ranks;
}

}  // namespace

LamportBuffer::LamportBuffer(const AllReduceArgs* args) {
  if (!args) return;
  const Peers& peers = args->peers;
  const int64_t panels = ceil_div(row_bytes(args->sum), kLineBytes);
  for (int i = 0; i < peers.ranks; ++i) buffers[i] = static_cast<char*>(peers.buffers[i]);
  rank = static_cast<int>(peers.rank), ranks = static_cast<int>(peers.ranks), owners = Divisor(ranks);
  half_bytes = static_cast<int>((peers.bytes - kHeaderBytes) / 2 / kLineBytes * kLineBytes);
  panel_bytes = static_cast<int>(args->sum.shape[0] * kLineBytes);
  two_shot = is_worth_two_shots(peers, panels * panel_bytes) || ranks * panels * panel_bytes > half_bytes;
  slot_bytes = static_cast<int>((two_shot ? ceil_div(panels, ranks) : panels) * panel_bytes);
}

}  // namespace wootz
